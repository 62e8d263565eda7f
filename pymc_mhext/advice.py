"""From a step's statistics to the cause of poor mixing, and its cure.

A chain's closing warning and ``report`` both come from ``diagnose``, so they never disagree.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.moves.normal_walk import best_acceptance
from pymc_mhext.stats import Kind, Unsettled
from pymc_mhext.weights import few_dominate, tails_too_light

HARDLY = 0.02  # A chain that accepts, or rejects, a smaller share is slow whatever its ESS.
FEWEST_CANDIDATES = 100  # For an acceptance to mean something.
# Outside the first range a walk loses about half of its efficiency, and outside the second, most.
_GOOD_ACCEPTANCE = (0.15, 0.7)
_BEARABLE_ACCEPTANCE = (0.08, 0.88)
_SHORTEST_INTEGER_STEP = 2.0  # A narrower walk already proposes little but the nearest values.
_LONG_STEP = 0.15  # Steps that are too short have smaller Hastings terms than this.

TOGETHER = (
    "Change it together with the variables that hold it in place, by a joint proposal or with "
    "AdaptiveMH on all of them, or sum it out of the model."
)
_UNSETTLED = {
    Unsettled.UNTUNED: "With tune=0 step {} learned nothing, so it mixes slowly. Raise tune.",
    Unsettled.IMPROPER: (
        "The posterior may be improper: step {} found that the density does not fall off in some "
        "direction. Give the flat variables proper priors."
    ),
    Unsettled.TUNE_TOO_SHORT: "Tuning ended before step {} mixed well. Raise tune.",
    Unsettled.CALLS_TOO_FEW: (
        "max_tuning_calls ended tuning before step {} mixed well. Raise max_tuning_calls, or "
        "leave it out."
    ),
    Unsettled.SEARCH_CUT_SHORT: (
        "max_tuning_calls cut short the search of step {} for modes, so the draws may leave one "
        "out, and R-hat would not show it. Raise max_tuning_calls, or leave it out."
    ),
    Unsettled.MODES_LEFT: (
        "The search of step {} was still finding new modes when it ended, so the draws probably "
        "leave some out. If they are copies of each other, keep one with an ordering or a sign "
        "constraint. If not, narrow the priors to the region that matters."
    ),
    Unsettled.CONFINED: (
        "A constraint ties some integers of step {} together, and its moves may reach only some "
        "of the values that satisfy it. Write the constraint as a weighted sum in PyTensor, or "
        "give RandomWalkMH a proposal that keeps it."
    ),
}


class Finding(NamedTuple):
    """Something to tell the user. A problem fails the run, and a note does not."""

    text: str
    is_problem: bool = True


class MoveTotals(NamedTuple):
    """One row of a step's tallies, summed over draws. PyMC's steps count once a draw."""

    kind: Kind | str  # PyMC's moves have names alone.
    proposed: Floats  # By chain.
    accepted: Floats
    nans: int = 0
    dimension: int = 1
    width: float = np.nan


METROPOLIS = "metropolis"  # The move of `pm.Metropolis`, a walk on one element at a time.


@dataclass(frozen=True)
class StepSummary:
    """What one step did in some chains."""

    name: str
    moves: Sequence[MoveTotals]
    chains: Sequence[object] = ()  # Their labels, which a chain does not know of itself.
    weights: Floats | None = None  # Rows of `stats.Weight`, if the target was the same for all.
    hastings: float = 0.0  # The mean size of the Hastings term.
    has_integers: bool = False
    certain: Flags | bool = False  # By chain: its variables need not move.
    too_short: bool = False  # Whether there were too few transitions to judge by.
    nan_example: str = ""
    learns: bool = False
    unsettled: Unsettled = Unsettled(0)  # noqa: RUF009 (It is immutable.)
    modes: int = 0
    missed_share: float = np.nan


def acceptance(moves: Sequence[MoveTotals]) -> float:
    """The share of all these moves' candidates that was accepted, or NaN if there were none."""
    proposed = sum(move.proposed.sum() for move in moves)
    return float(sum(move.accepted.sum() for move in moves) / proposed) if proposed else np.nan


def diagnose(step: StepSummary, slow: bool) -> Iterator[Finding]:
    """Causes and cures. If the chains were ``slow`` to mix, a mere inefficiency is a problem."""
    yield from _nans(step)
    yield from _warmup(step)
    if step.unsettled or step.too_short:
        return  # Its acceptance is then a symptom, or chance.
    if np.all(step.certain) and not acceptance(step.moves) > 0:
        return
    yield from _never_moved(step)
    kinds = Counter(move.kind for move in step.moves)
    if step.learns:
        yield from _learned(step, slow)
    elif set(kinds) == {Kind.INDEPENDENCE}:
        yield from _independence(step, slow)
    else:
        # Among several walks, some are meant to be short and some to be long shots.
        for move in step.moves:
            if kinds[move.kind] == 1 and move.proposed.sum() >= FEWEST_CANDIDATES:
                yield from _step_size(step, move, slow)


def width_factor(acceptance: float, dimension: int) -> float:
    """What to multiply a normal walk's width by, going by its acceptance on a normal target.

    There, a width of w standard deviations is accepted with probability 2 T(-w sqrt(d) / 2), where
    T is Student's distribution function with d degrees of freedom.
    """
    observed = np.clip(acceptance, 1e-4, 1 - 1e-4)
    return float(
        stdtrit(dimension, best_acceptance(dimension) / 2) / stdtrit(dimension, observed / 2)
    )


def name_chains(labels: Sequence[object]) -> str:
    """Such as "chains 0, 2"."""
    return f"chain{'s' * (len(labels) > 1)} {', '.join(map(str, labels))}"


def _nans(step: StepSummary) -> Iterator[Finding]:
    if count := sum(move.nans for move in step.moves):
        where = f", such as {step.nan_example}" if step.nan_example else f" of step {step.name}"
        yield Finding(
            f"The density was NaN at {count:,} candidates{where}. They were rejected, so the "
            "posterior leaves that region out. Fix the likelihood there, or exclude the region in "
            "the prior. With record=True, transitions() lists them under reason 'nan_density'."
        )


def _warmup(step: StepSummary) -> Iterator[Finding]:
    for flag in step.unsettled:
        yield Finding(_UNSETTLED[flag].format(step.name))
    if step.modes and step.missed_share < 1:
        yield Finding(
            f"The search of step {step.name} found {step.modes:,} mode{'s' * (step.modes > 1)}. It "
            f"could have missed one whose basin holds under {_rough(100 * step.missed_share)}% of "
            "the prior.",
            is_problem=False,
        )


def _never_moved(step: StepSummary) -> Iterator[Finding]:
    accepted = np.sum([move.accepted for move in step.moves], axis=0)
    stuck = (accepted == 0) & ~np.asarray(step.certain)
    if not stuck.any():
        return
    where = f" in {name_chains(np.asarray(step.chains)[stuck].tolist())}" if step.chains else ""
    if any(move.proposed[stuck].any() for move in step.moves):
        cause = "it rejected every candidate. Check the start and the proposal"
    else:
        cause = "every candidate equalled the current state. Check the proposal"
    yield Finding(f"Step {step.name} never moved{where}: {cause}.")


def _learned(step: StepSummary, slow: bool) -> Iterator[Finding]:
    proposed = {move.kind: move.proposed.sum() for move in step.moves}
    relies_on_fit = proposed.get(Kind.INDEPENDENCE, 0) > sum(proposed.values()) / 2
    if relies_on_fit and step.weights is not None and few_dominate(step.weights):
        yield Finding(
            f"The importance weights of step {step.name} have a heavy tail: the posterior has mass "
            "where the fitted proposal seldom goes, and the draws may have too little of it. Run "
            "again with AdaptiveMH(start=idata) and a larger tune, or reparameterise the model."
        )
    if slow:
        rate = acceptance(step.moves)
        opening = f"{_opening(step, rate)}." if rate < HARDLY else f"Step {step.name} is slow."
        yield Finding(
            f"{opening} It learns its proposals while tuning, so a larger tune gives it a better "
            "fit. A larger steps_per_draw gives more effective draws.",
            is_problem=rate < HARDLY and not step.has_integers,  # They may be nearly certain.
        )


def _independence(step: StepSummary, slow: bool) -> Iterator[Finding]:
    rate = acceptance(step.moves)
    if step.weights is not None and len(step.moves) == 1 and tails_too_light(step.weights):
        yield Finding(
            f"{_opening(step, rate)}. Its proposal is too light where it is unlike the posterior: "
            "its tails are lighter, so the chain seldom reaches them and then sticks there. Centre "
            "it on the posterior and widen it, or use a Student t."
        )
    elif rate < _BEARABLE_ACCEPTANCE[0]:
        yield Finding(
            f"{_opening(step, rate)}. Its proposal is unlike the posterior: too wide, or off "
            "centre. Fit one to a pilot run with IndependentMH(proposal=idata), or use AdaptiveMH.",
            is_problem=slow,
        )


def _step_size(step: StepSummary, move: MoveTotals, slow: bool) -> Iterator[Finding]:
    rate, known = acceptance([move]), bool(np.isfinite(move.width))
    # Only a normal walk of a known width can be judged by its acceptance alone.
    judged = move.kind == Kind.WALK and known
    if _GOOD_ACCEPTANCE[0] <= rate <= _GOOD_ACCEPTANCE[1] or not (slow or judged):
        return
    too_large = rate < _GOOD_ACCEPTANCE[0]
    if not _has_length(step, move, too_large):
        if rate < HARDLY and step.has_integers and not np.all(step.certain):
            yield Finding(
                f"{_opening(step, rate)} to change an integer. That is no fault if the integer is "
                f"nearly certain, and shorter steps cannot help if it is stuck. {TOGETHER}",
                is_problem=False,
            )
        return
    factor = width_factor(rate, move.dimension)
    if move.kind == METROPOLIS:
        cure = f"Tune it for longer, or multiply its scaling by about {_rough(factor)}."
    elif known:
        factor = factor if judged else max(factor, 1 / move.width)
        cure = f"Multiply its width by about {_rough(factor)}, from {move.width:.3g} to "
        cure += f"{_rough(move.width * factor)}, or pass adapt=True."
    else:
        cure = f"Propose {'smaller' if too_large else 'larger'} steps, about {_rough(factor)} "
        cure += "times as long, or if they are learned, raise tune."
    yield Finding(
        f"{_opening(step, rate)}, and about {best_acceptance(move.dimension):.0%} is best. Its "
        f"steps are too {'large' if too_large else 'small'}. {cure}",
        is_problem=slow or not _BEARABLE_ACCEPTANCE[0] <= rate <= _BEARABLE_ACCEPTANCE[1],
    )


def _has_length(step: StepSummary, move: MoveTotals, too_large: bool) -> bool:
    """Whether the move has a length to correct. A flip, a swap or a Gibbs draw has none."""
    if move.kind == Kind.ELEMENT:
        return move.width > (_SHORTEST_INTEGER_STEP if too_large else 0)
    if move.kind == Kind.WALK and not np.isfinite(move.width):
        # A sweep walks on the continuous elements alone, but a user's walk takes the integers too.
        on_integers = step.has_integers and len(step.moves) == 1
        return not on_integers and (too_large or step.hastings < _LONG_STEP)
    return move.kind in (Kind.WALK, METROPOLIS)


def _opening(step: StepSummary, rate: float) -> str:
    if HARDLY <= rate <= 1 - HARDLY or (rate > 0.5 and step.weights is not None):
        return f"Step {step.name} accepted {rate:.1%} of its candidates"
    return f"Step {step.name} hardly moved: it accepted {rate:.2%} of its candidates"


def _rough(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"
