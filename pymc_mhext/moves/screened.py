"""An independence proposal whose draws are screened by a surrogate, at no call of the likelihood.

A draw y from q is kept with probability s(y) / (M q(y)), as in Tierney's (1994) rejection sampling
chain. That probability is held between a floor and one, so the proposal is the surrogate s where q
covers it, and keeps the heavy tails of q where s says that there is nothing.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from pymc_mhext.arrays import Floats
from pymc_mhext.kernel.move import Move
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, run, uniform

_FAR = 1e15  # In log density.


class Screen(NamedTuple):
    """How likely a draw is to be kept, given its log s - log q."""

    log_bound: float  # Log M.
    log_floor: float
    log_rate: float  # Of keeping draws, which is the proposal's constant,
    rate_error: float  # and the standard error of that estimate.

    @classmethod
    def for_draws(
        cls, log_ratios: Floats, log_bound: float, defence: float, most_tries: float
    ) -> Screen:
        """From draws of q. The bound is lowered if it would take too many tries to pass.

        About the share ``defence`` of the draws that are kept will owe that to the floor.
        """
        log_ratios = np.where(log_ratios < np.inf, log_ratios, -np.inf)

        def spare_rate(log_bound: float) -> float:
            return np.exp(np.minimum(log_ratios - log_bound, 0.0)).mean() - 1 / most_tries

        if not spare_rate(log_bound) >= 0:
            lowest = max(np.sort(log_ratios)[-int(len(log_ratios) / most_tries) - 2], -_FAR)
            has_root = spare_rate(lowest) > 0 and log_bound < _FAR
            log_bound = brentq(spare_rate, lowest, log_bound, xtol=0.01) if has_root else lowest
        log_floor = np.log(defence * (max(spare_rate(log_bound), 0) + 1 / most_tries))
        kept = np.exp(np.clip(log_ratios - log_bound, log_floor, 0.0))
        error = kept.std() / kept.mean() / np.sqrt(len(kept))
        return cls(log_bound, log_floor, np.log(kept.mean()), error)

    def log_chances(self, log_ratios: Floats) -> Floats:
        return np.clip(log_ratios - self.log_bound, self.log_floor, 0.0)


def screened(move: Move, surrogate: Routine, screen: Screen) -> Move:
    """Repeat an independence move until the screen keeps its draw."""
    arrays = _Arrays(move.routine, surrogate, screen)
    return replace(move, routine=Routine(_propose, arrays))


class _Arrays(NamedTuple):
    move: Routine
    surrogate: Routine
    screen: Screen


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    move, surrogate, screen = unpack(context, _Arrays)
    while True:
        forward, reverse = run(move, x, y, rng, index, step_size)
        log_ratio = run(surrogate, y, y, rng, 0, 0.0)[0] - forward
        log_chance = min(max(log_ratio - screen.log_bound, screen.log_floor), 0.0)
        if not uniform(rng) >= math.exp(log_chance):
            break
    log_ratio = run(surrogate, x, x, rng, 0, 0.0)[0] - reverse
    reverse += min(max(log_ratio - screen.log_bound, screen.log_floor), 0.0)
    return forward + log_chance - screen.log_rate, reverse - screen.log_rate
