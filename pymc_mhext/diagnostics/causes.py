"""What a run's statistics say about its proposals: the causes of poor mixing, and the cures."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import xarray as xr

from pymc_mhext import stats
from pymc_mhext.advice import tails_too_light, width_factor
from pymc_mhext.diagnostics.acceptance import METROPOLIS, MoveTotals
from pymc_mhext.diagnostics.runs import StepLog, find_steps, plain_name
from pymc_mhext.moves.normal_walk import best_acceptance
from pymc_mhext.stats import Evidence, Weight

_FEWEST_CANDIDATES = 50
# Outside the first range a walk loses about half of its efficiency, and outside the second, most.
_GOOD_ACCEPTANCE = (0.15, 0.7)
_BEARABLE_ACCEPTANCE = (0.08, 0.88)


class Finding(NamedTuple):
    """Something to tell the user. A problem fails the run, and a note does not."""

    text: str
    is_problem: bool = True


def find_causes(
    statistics: xr.Dataset | None, totals: list[MoveTotals], slow: bool
) -> Iterator[Finding]:
    """If the chains were ``slow`` to mix, a mere inefficiency becomes a problem."""
    if statistics is None:
        return
    logs = {step.name: step for step in find_steps(statistics)}
    for name, group in groupby(totals, key=lambda move: move.step):
        moves = list(group)
        yield from _nans(name, moves)
        yield from _stuck(name, moves, statistics["chain"].to_numpy())
        kinds = {move.move for move in moves}
        if kinds == {"independence"}:
            yield from _independence(logs[name], moves[0], slow)
        elif "independence" in kinds:
            if slow:
                yield _poor_fit(name)
        else:
            for move in moves:
                yield from _width(move, slow)
    yield from _divergences(statistics)


def _nans(name: str, moves: list[MoveTotals]) -> Iterator[Finding]:
    if count := sum(move.nans for move in moves):
        yield Finding(
            f"The density was NaN at {count:,} candidates of step {name}. They were rejected, so "
            "the posterior leaves that region out. Fix the likelihood there, or exclude the region "
            "in the prior. With record=True, transitions() lists them under reason 'nan_density'."
        )


def _stuck(name: str, moves: list[MoveTotals], chains: np.ndarray) -> Iterator[Finding]:
    stuck = chains[np.sum([move.accepted for move in moves], axis=0) == 0]
    if len(stuck):
        where = f"chain{'s' * (len(stuck) > 1)} {', '.join(map(str, stuck))}"
        yield Finding(
            f"Step {name} never moved in {where}. Unless the posterior really is a single point "
            "there, check the start and the proposal."
        )


def _independence(step: StepLog, move: MoveTotals, slow: bool) -> Iterator[Finding]:
    weights = step.read(stats.WEIGHTS).reshape(-1, len(Weight))
    # Beside other steps the target changes from draw to draw, so weights cannot be compared.
    if weights[0, Weight.EVIDENCE] != Evidence.PARTIAL_STEP and tails_too_light(weights):
        yield Finding(
            f"The proposal of step {step.name} has tails that are too light: the posterior has "
            f"mass where it seldom draws, and the chain sticks there ({move.acceptance:.1%} "
            "accepted). Centre it on the posterior and widen it, or use a Student t."
        )
    elif move.acceptance < _BEARABLE_ACCEPTANCE[0]:
        yield Finding(
            f"Step {step.name} accepted only {move.acceptance:.1%} of its candidates: the proposal "
            "is too wide, or off centre. Fit one to a pilot run with "
            "IndependentMH(proposal=idata), or use AdaptiveMH.",
            is_problem=slow,
        )


def _poor_fit(name: str) -> Finding:
    return Finding(
        f"Step {name} learns its proposals while tuning. A larger tune gives it a better fit, and "
        "a larger steps_per_draw gives more effective draws.",
        is_problem=False,
    )


def _width(move: MoveTotals, slow: bool) -> Iterator[Finding]:
    rate = move.acceptance
    if move.move not in ("walk", "element", METROPOLIS) or move.proposed.sum() < _FEWEST_CANDIDATES:
        return
    # Only a normal walk of a known width can be judged by its acceptance alone. A flip of a
    # binary variable may be accepted always or hardly ever, and be at its best.
    judged = move.move == "walk" and np.isfinite(move.width)
    if _GOOD_ACCEPTANCE[0] <= rate <= _GOOD_ACCEPTANCE[1] or not (slow or judged):
        return
    factor = width_factor(rate, move.dimension)
    if move.move == METROPOLIS:
        cure = f"Tune it for longer, or multiply its scaling by about {_rough(factor)}."
    elif np.isfinite(move.width):
        cure = f"Multiply its width by about {_rough(factor)}, from {move.width:.3g} to "
        cure += f"{_rough(move.width * factor)}, or pass adapt=True."
    else:
        cure = f"Make its steps about {_rough(factor)} times as long, or if they are learned, "
        cure += "tune for longer."
    yield Finding(
        f"The width of step {move.step} is too {'small' if factor > 1 else 'large'}: it accepted "
        f"{rate:.1%} of its candidates, and about {best_acceptance(move.dimension):.0%} is best. "
        f"{cure}",
        is_problem=slow or not _BEARABLE_ACCEPTANCE[0] <= rate <= _BEARABLE_ACCEPTANCE[1],
    )


def _divergences(statistics: xr.Dataset) -> Iterator[Finding]:
    if count := sum(int(v.sum()) for k, v in statistics.items() if plain_name(k) == "diverging"):
        yield Finding(
            f"A Hamiltonian step diverged {count:,} times, so the draws may be biased. Raise "
            "target_accept, or reparameterise the model."
        )


def _rough(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"
