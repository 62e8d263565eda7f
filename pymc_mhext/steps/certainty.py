"""Telling an integer that is certain from one that is stuck.

Neither ever moves. A stuck one is held in place by other variables, which would follow it if it
did move. So force it to a neighbouring value, let the others follow, and measure how much the
density would then gain by putting it back. If the mean gain is g, the neighbour has at most
exp(-g) of the present value's probability (the Gibbs-Bogoliubov inequality).
"""

from collections.abc import Callable

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.stats import Stillness

type LogDensity = Callable[[Floats], Floats]

_LEAST_GAIN = np.log(100)  # A neighbour with under 1% is within the error of a clean run.
_MOST_TRIALS = 8  # Neighbours that are followed up, side by side.
_SWEEPS = 16  # In a round: enough for step sizes to grow a hundredfold, and for a steady mean.
_TYPICAL_STEP = 4.0  # In standard deviations: where the followers' step sizes settle.
_BATCH = 256  # States, which bounds the memory.


def judge_stillness(
    log_density: LogDensity,
    states: Floats,
    frozen: Flags,
    integers: Flags,
    rng: np.random.Generator,
    budget: float,
    whole: bool = True,
    tied: bool = False,
) -> int:
    """Whether the elements ``frozen`` are right to have one value in all these states of a chain.

    The result is a code of ``Stillness``, with a stuck element's index in the state. It takes at
    most ``budget`` evaluations of ``log_density``. Unless the elements are a ``whole`` variable,
    those that the chain could change alone are just nearly certain, and are passed over. Where a
    constraint has them ``tied`` together, that no neighbour is possible proves nothing.
    """
    state, elements = states[-1], np.flatnonzero(frozen)
    forced, shifts = elements.repeat(2), np.tile([-1.0, 1.0], len(elements))
    trials, continuous = min(_MOST_TRIALS, len(forced)), np.count_nonzero(~integers)
    cost = trials * (_SWEEPS * (continuous + 2) + 2 * np.count_nonzero(integers))
    rounds = int((budget - len(forced)) / cost)
    if rounds < 2:
        return Stillness.UNKNOWN
    logps, limit = [], log_density(state[None])[0] - _LEAST_GAIN
    for part in np.array_split(np.arange(len(forced)), 1 + len(forced) // _BATCH):
        logps.append(log_density(_shifted(state, forced[part], shifts[part])))
        if whole and logps[-1].max() > limit:
            return Stillness.UNKNOWN
    # The likeliest neighbours, and others at random: the worst may be those that are held hardest.
    at_once = np.concatenate(logps)
    if tied and np.isneginf(at_once).all():
        return Stillness.UNKNOWN
    order = np.argsort(-at_once)[np.count_nonzero(at_once > limit) :]
    chosen = np.r_[order[: trials // 2], rng.permutation(order[trials // 2 :])[: trials // 2]]
    followers = _Followers(log_density, states, integers, forced[chosen], shifts[chosen], rng)
    before = None
    for _ in range(rounds if len(chosen) else 0):
        heights, gains = followers.run(frozen)
        # At equilibrium, the log density of d elements varies by the root of d / 2.
        if before is not None and (heights <= before + 1 + np.sqrt(continuous)).all():
            if (gains >= _LEAST_GAIN).all():
                return Stillness.CERTAIN
            masses = heights + followers.log_narrowing() - log_density(states).mean()
            rivals = chosen[(masses > -_LEAST_GAIN / 2) & (gains < _LEAST_GAIN / 2)]
            if not len(rivals):
                break
            return Stillness.STUCK + int(forced[rivals[at_once[rivals].argmin()]])  # Held hardest.
        if whole and (gains < _LEAST_GAIN).any():
            break
        before = heights
    return Stillness.UNKNOWN


def _shifted(state: Floats, elements: Integers, shifts: Floats) -> Floats:
    rows = np.tile(state, (len(elements), 1))
    rows[np.arange(len(rows)), elements] += shifts
    return rows


class _Followers:
    """Adaptive Metropolis-within-Gibbs chains, each with one element held at a forced value."""

    def __init__(
        self,
        log_density: LogDensity,
        states: Floats,
        integers: Flags,
        forced: Integers,
        shifts: Floats,
        rng: np.random.Generator,
    ) -> None:
        self._log_density, self._states, self._rng = log_density, states, rng
        self._integers, self._forced = integers, forced
        self._rows = _shifted(states[-1], forced, shifts)
        self._logps = log_density(self._rows)
        self._continuous = np.flatnonzero(~integers)
        spread = states[:, self._continuous].std(axis=0)
        self._step_sizes = np.outer([*np.where(spread > 0, spread, 1.0), 1.0], np.ones(len(forced)))
        self._first_step_sizes = self._step_sizes.copy()

    def run(self, frozen: Flags) -> tuple[Floats, Floats]:
        """Each chain's mean log density over a round, and mean gain from restoring ``frozen``."""
        self._sweep_integers()
        heights, restored = [], []
        for _ in range(_SWEEPS if len(self._continuous) else 1):
            self._sweep_continuous()
            heights.append(self._logps.copy())
            restored.append(self._log_density(np.where(frozen, self._states[-1], self._rows)))
        possible = np.ma.masked_invalid(heights)  # A value that stays impossible loses all.
        gains = (np.array(restored) - possible).mean(axis=0)
        lost = np.isneginf(restored).any(axis=0) & ~np.ma.getmaskarray(possible)[-1]
        return possible.mean(axis=0).filled(-np.inf), np.where(lost, -np.inf, gains.filled(np.inf))

    def log_narrowing(self) -> Floats:
        """The log volume that each chain has lost. Step sizes show it only where it is tenfold."""
        ratios = self._step_sizes[:-1] / self._first_step_sizes[:-1]
        return np.log(
            ratios / _TYPICAL_STEP, where=ratios < 0.1 * _TYPICAL_STEP, out=0 * ratios
        ).sum(axis=0)

    def _sweep_integers(self) -> None:
        for element in np.flatnonzero(self._integers):
            for shift in (-1, 1):
                steps = np.zeros_like(self._rows)
                steps[self._forced != element, element] = shift
                self._try(steps)

    def _sweep_continuous(self) -> None:
        count = len(self._rows)
        for axis, step_size in enumerate(self._step_sizes if len(self._continuous) else []):
            direction = np.zeros_like(self._rows)
            if axis < len(self._continuous):
                direction[:, self._continuous[axis]] = 1
            else:  # A difference of two states follows the posterior's correlations.
                first, second = self._rng.choice(self._states, (2, count))
                direction = (first - second) * ~self._integers
            accepted = self._try(direction * (step_size * self._rng.normal(size=count))[:, None])
            # From zero density there is no slope to follow, so look ever further.
            step_size *= np.where(accepted, 2.5, np.where(self._logps > -np.inf, 0.7, 1.3))

    def _try(self, steps: Floats) -> Flags:
        logps = self._log_density(self._rows + steps)
        accepted = logps > self._logps - self._rng.exponential(size=len(logps))
        self._rows[accepted] += steps[accepted]
        self._logps[accepted] = logps[accepted]
        return accepted
