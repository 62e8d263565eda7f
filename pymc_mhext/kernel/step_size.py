"""A move's step size: varying it at random, and adapting it by stochastic approximation.

The adaptation is Robbins and Monro's, with Kesten's (1958) rule that the gain falls only when the
outcome flips, so that a size which is far off is found quickly.
"""

import math
from typing import Any

from pymc_mhext.kernel.state import inner
from pymc_mhext.native.routine import Rng, uniform

_GAIN_DECAY = 0.65  # Between 0.5 and 1, as the theory requires.
_STILL_CLIMBING = 10.0  # In equilibrium, a log ratio exceeds t with probability under exp(-t).
# One size suits the bulk, but neither a funnel's neck nor a heavy tail.
_VARIED_SHARE = 0.3
_LOG_SMALLEST, _LOG_LARGEST = -5.0, 1.0


@inner
def choose_step_size(move: Any, rng: Rng) -> float:
    """The move's own, or sometimes a log-uniform multiple. The state has no part in the choice."""
    u = uniform(rng) / _VARIED_SHARE if move.multiscale else 1.0
    if u >= 1:
        return move.step_size
    step_size = move.step_size * math.exp(_LOG_SMALLEST + u * (_LOG_LARGEST - _LOG_SMALLEST))
    return min(max(step_size, move.min_step_size), move.max_step_size)


@inner
def adapt_step_size(move: Any, accepted: bool, log_ratio: float) -> None:
    """Learn from one outcome, and its log acceptance ratio."""
    move.sign_changes += accepted != move.last_outcome
    move.last_outcome = accepted
    factor = math.exp((accepted - move.target_accept) * (1 + move.sign_changes) ** -_GAIN_DECAY)
    if accepted and log_ratio > _STILL_CLIMBING:
        # On a long slope half the steps are accepted at any size, so the rate says nothing.
        move.sign_changes, factor = 0, 2.0
    move.step_size = min(max(move.step_size * factor, move.min_step_size), move.max_step_size)
