"""What a chain tells its user: what tuning chose, and at the end, what went wrong."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np

from pymc_mhext.advice import tails_too_light, width_factor
from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.state import Counter
from pymc_mhext.stats import Kind
from pymc_mhext.target.propriety import IMPROPER, has_run_away
from pymc_mhext.warmup.windows import WarmupResult

_FEWEST_PROPOSALS = 100
_HARDLY = 0.02
_MANY_STEPS = 8
_tuned_states: WeakKeyDictionary[Chain, Floats] = WeakKeyDictionary()


def summarise_tuning(chain: Chain, tuning: WarmupResult) -> str:
    """The line that lets a user budget likelihood calls. Empty if nothing was chosen."""
    _tuned_states[chain] = chain.current.copy()
    if not tuning.choices:
        return ""
    return (
        f"Tuning made {chain.calls:,} likelihood calls and chose {tuning.choices}. Each draw now "
        f"makes {tuning.steps} transition(s), each of at most one call."
    )


def summarise_chain(
    chain: Chain, tuning: WarmupResult | None, weights: list[Floats]
) -> tuple[str, str]:
    """One message for the whole chain, and its log level. Empty if there is nothing to say."""
    chain.update_moves()
    problems = list(dict.fromkeys(_problems(chain, tuning, weights)))
    notes = []
    if chain.ledger is not None and chain.ledger.stored:
        notes.append(
            f"The checkpoint held {chain.ledger.stored:,} likelihood values for this chain, and "
            f"{chain.ledger.computed:,} more were computed."
        )
    return " ".join([*problems, *notes]), "warn" if problems else "info"


def _problems(chain: Chain, tuning: WarmupResult | None, weights: list[Floats]) -> Iterator[str]:
    layout = chain.layout
    if nans := chain.counters[Counter.NANS]:
        yield (
            f"The log density was NaN at {nans:,} candidates, such as "
            f"{layout.describe(chain.nan_example)}. They were rejected, as if their density were "
            "zero. If it is not, fix the likelihood there."
        )
    if tuning is not None and tuning.doubt:
        yield tuning.doubt
    learned = tuning is not None and bool(tuning.choices)
    if not learned and has_run_away(layout, chain.current):
        yield IMPROPER
    elif tuning is not None and not tuning.doubt and (slow := _poor_acceptance(chain, learned)):
        yield slow
    elif weights and len(chain.moves) == 1 and tails_too_light(np.concatenate(weights)):
        yield (
            "The proposal's tails are lighter than the posterior's, so the chain seldom reaches "
            "them and then sticks there. Use a wider proposal, or a heavier-tailed one such as a "
            "Student-t."
        )


def _poor_acceptance(chain: Chain, learned: bool) -> str:
    if not any(move.proposed for move in chain.moves):
        stuck = chain.counters[Counter.TIME] > _FEWEST_PROPOSALS
        return "The chain never moved: every candidate equalled the current state." * bool(stuck)
    # Integers that move well must not hide continuous variables that do not.
    walks = [move for move in chain.moves if move.kind == Kind.WALK]
    swept = all(move.kind in (Kind.WALK, Kind.ELEMENT, Kind.TRANSFER) for move in chain.moves)
    moves = walks if walks and swept else chain.moves
    proposed = sum(move.proposed for move in moves)
    if proposed < _FEWEST_PROPOSALS:
        return ""
    acceptance = sum(move.accepted for move in moves) / proposed
    if _HARDLY <= acceptance <= 1 - _HARDLY:
        return ""
    opening = f"The chain hardly moved: it accepted {acceptance:.2%} of its candidates."
    kinds = {move.kind for move in moves}
    row = next(row for row in chain.tallies if row.kind in kinds)
    if kinds == {Kind.WALK} and np.isfinite(row.width):
        return (
            f"{opening} Its steps are too {'large' if acceptance < 0.5 else 'small'}: multiply the "
            f"scale by about {width_factor(acceptance, row.dimension):.2g}, or pass adapt=True."
        )
    if acceptance > 0.5:
        # A good independence or autoregressive proposal accepts nearly everything too.
        return f"{opening} Propose larger steps." * (kinds == {Kind.WALK} and _diffused(chain))
    if kinds == {Kind.INDEPENDENCE}:
        return (
            f"{opening} The proposal is unlike the posterior: centre it there and make it a "
            "little wider in every direction, or use AdaptiveMH."
        )
    if learned:
        return f"{opening} Unless its integers are nearly certain, raise tune or reparametrise."
    return f"{opening} Propose smaller steps, or raise tune."


def _diffused(chain: Chain) -> bool:
    """Whether the chain ended many typical steps away from where tuning left it."""
    size, accepted = chain.layout.size, sum(move.accepted for move in chain.moves)
    journey = (chain.current[:size] - _tuned_states[chain][:size]) * chain.inverse_scale[:size]
    step = sum(move.squared_jump for move in chain.moves) / accepted
    return bool(journey @ journey > _MANY_STEPS**2 * step)
