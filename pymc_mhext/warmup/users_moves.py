"""Warming up the user's own moves, which learn nothing but a step size."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.proposals.trial import suppress_user_errors
from pymc_mhext.proposals.user import UserProposal, joint_move
from pymc_mhext.proposals.weighted import UserMove
from pymc_mhext.stats import Kind
from pymc_mhext.warmup.adapter import Adapter
from pymc_mhext.warmup.move_probabilities import Selection
from pymc_mhext.warmup.schedule import Schedule
from pymc_mhext.warmup.windows import Tuner, WarmupResult

# Step sizes that are tried for a limit. A proposal that has one has it near 1, as a correlation,
# a probability and a whole step do.
_LADDER = 2.0 ** np.arange(-4, 5)
_DRAWS = 16


def tune_users_moves(chain: Chain, given: Sequence[UserMove], tune: int, steps: int) -> Tuner:
    """Adapt each step size throughout tuning, and then freeze it."""
    moves = [_make_move(chain, move, variant) for variant, move in enumerate(given)]
    probs = np.array([move.weight for move in given]) if len(given) > 1 else None
    tuned = [move for move in moves if move.target_accept and tune]
    schedule = Schedule(chain, Selection(probs), draws=tune, steps=steps)
    yield from schedule.finish([Adapter(chain, moves)], steps, average=bool(tuned))
    sizes = ", ".join(f"{move.step_size:.3g}" for move in tuned)
    return WarmupResult(steps, sizes and f"step_size = {sizes}")


def _make_move(chain: Chain, given: UserMove, variant: int) -> Move:
    own = [p.for_chain(chain.rng, chain.counters) if p.for_chain else p for p in given.proposals]
    move = joint_move(own, Kind.WALK, given.symmetric)
    move.variant, move.target_accept = variant, given.target_accept
    move.step_size = given.step_size or 1.0
    for proposal in own if given.target_accept else ():
        if proposal.step_size is not None:
            _limit_step_size(move, proposal, chain)
    return move


def _limit_step_size(move: Move, proposal: UserProposal, chain: Chain) -> None:
    """Keep to the sizes that work: ``sqrt(1 - step_size**2)`` fails above 1, an integer step below.

    No outcome would bring the size back from a range where every candidate equals the state.
    """
    states, rng = np.tile(chain.current, (_DRAWS, 1)), np.random.default_rng(0)
    whole, works = chain.layout.integers[proposal.span].all(), []
    for size in _LADDER:
        with suppress_user_errors():
            trying = replace(proposal, step_size=size)
            drawn = trying.sample(states, rng)
            usable = np.isfinite(drawn).all(axis=1) & ((drawn != states).any(axis=1) | ~whole)
            if trying.logq is not None:
                # An integer needs a way back too.
                to, start = (states, drawn) if whole else (drawn, states)
                usable &= trying.logpdf(to, start, rng) > -np.inf
            works += [size] * bool(usable.any())
    if works and works[-1] < _LADDER[-1]:
        move.max_step_size = min(move.max_step_size, works[-1])
    if works and whole:
        move.min_step_size = max(move.min_step_size, works[0])
    move.step_size = min(max(move.step_size, move.min_step_size), move.max_step_size)
