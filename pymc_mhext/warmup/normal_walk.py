"""The normal walk of ``RandomWalkMH``: adaptive Metropolis (Haario, Saksman and Tamminen, 2001).

Each element finds its own step size first, since they may differ by many orders of magnitude.
"""

from collections.abc import Sequence

import numpy as np

from pymc_mhext.approximation.covariance import effective_size, regularised_cholesky
from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.normal_walk import BEST_STEP, best_acceptance, element_walks, joint_walk
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout, Slot
from pymc_mhext.warmup.adapter import Adapter, WindowSummary
from pymc_mhext.warmup.schedule import Schedule, Windows
from pymc_mhext.warmup.single_site import NOISY_ACCEPTANCE, integer_walks
from pymc_mhext.warmup.windows import Tuner, WarmupResult

# Shares of the tuning: one element at a time, the first window of the covariance, and all of them.
_SINGLES, _FIRST_WINDOW, _COVARIANCE = 0.2, 0.03, 0.7
_SINGLE_TRIES = 5  # For each element. With fewer, only the overall step size is adapted.
# Unseen transitions: a base, more for each entry of the covariance, and the most.
_UNSEEN, _UNSEEN_AN_ENTRY, _MOST_UNSEEN = 2000, 250, 300_000
_FEWEST_MOVES = 5  # In a window whose spread is believed, where the likelihood is noisy.


class NormalSweep:
    """A joint normal step on the continuous elements, then a step on each integer in turn.

    The steps of the integers in ``swept`` are made by ``arrays``, many to a transition.
    """

    def __init__(
        self,
        chain: Chain,
        scales: Floats,
        chol: Floats | None,
        redraw_categories: bool,
        swept: Sequence[Slot] = (),
        arrays: Sequence[Move] = (),
    ) -> None:
        self._chain, layout = chain, chain.layout
        self._joint = _Covariance(chain, scales[~layout.integers] if chol is None else chol)
        self._integers = Adapter(chain, integer_walks(layout, scales, redraw_categories, swept))
        self._arrays = Adapter(chain, arrays)
        self._adapters = [self._joint, self._integers, self._arrays]
        self.length = sum(len(adapter.moves) for adapter in self._adapters)

    def fixed(self, tune: int, steps: int) -> Tuner:
        """Leave the walk exactly as it was given."""
        yield from Schedule(self._chain, draws=tune).finish(self._adapters, steps)
        return WarmupResult(steps)

    def tuned(self, tune: int, steps: int, cheap: bool) -> Tuner:
        """Learn the walk. Where calls are ``cheap``, unseen ones make up for a short ``tune``."""
        chain, dim = self._chain, len(self._joint.elements)
        for move in self._integers.moves:
            move.target_accept = self._single_acceptance
        for move in self._joint.moves:
            move.target_accept = 0.0 if chain.noisy else best_acceptance(dim)
        self._aim_arrays(self._single_acceptance)
        schedule = Schedule(chain, draws=tune, steps=steps)
        unseen = min(_UNSEEN + _UNSEEN_AN_ENTRY * dim**2, _MOST_UNSEEN)
        if cheap and dim > 1 and 0 < tune * steps < unseen:
            yield from self._learn(Schedule(chain, unseen=unseen), unseen)
        elif dim > 1 or (dim and chain.noisy):
            yield from self._learn(schedule, tune * steps)
        yield from schedule.finish(self._adapters, steps)
        self._aim_arrays(0.0)
        return WarmupResult(steps)

    def _aim_arrays(self, acceptance: float) -> None:
        for move in self._arrays.moves:
            assert move.units is not None
            move.units["target_accept"] = acceptance

    @property
    def _single_acceptance(self) -> float:
        return NOISY_ACCEPTANCE if self._chain.noisy else best_acceptance(1)

    def _learn(self, schedule: Schedule, transitions: int) -> Windows[None]:
        layout, joint = self._chain.layout, self._joint
        if _SINGLES * transitions < _SINGLE_TRIES * (len(joint.elements) + self.length - 1):
            return
        singles = element_walks(joint.elements, joint.scales, layout.integers, layout.angles)
        for move in singles:
            move.target_accept = self._single_acceptance
        yield from schedule.window(
            [Adapter(self._chain, singles), *self._adapters[1:]], _SINGLES * transitions
        )
        joint.use(np.diag([move.step_size / np.sqrt(len(singles)) for move in singles]))
        first = max(int(_FIRST_WINDOW * transitions), 10 * self.length)
        yield from schedule.expand(self._adapters, first, total=_COVARIANCE * transitions)


class _Covariance(Adapter):
    """The joint walk, whose covariance follows the later states."""

    def __init__(self, chain: Chain, chol: Floats) -> None:
        super().__init__(chain)
        self.elements = np.flatnonzero(~chain.layout.integers)
        self._seen, self._measured = np.empty((0, len(self.elements))), False
        if len(self.elements):
            self.use(chol)

    @property
    def scales(self) -> Floats:
        return self._chol if self._chol.ndim == 1 else np.linalg.norm(self._chol, axis=1)

    def use(self, chol: Floats) -> None:
        move = joint_walk(self.elements, chol, self.chain.layout.angles)
        move.target_accept = self.moves[0].target_accept if self.moves else 0.0
        self._chol, self.moves = chol, [move]

    def update(self, window: WindowSummary) -> None:
        # The earlier half goes, since the chain may not yet have been in equilibrium.
        seen = np.vstack([self._seen[len(self._seen) // 2 :], window.states[:, self.elements]])
        self._seen, ideal = seen, BEST_STEP / np.sqrt(len(self.elements))
        if self.chain.noisy and np.count_nonzero(np.diff(seen[:, 0])) < _FEWEST_MOVES:
            # One lucky estimate can hold a chain still at any step size, so this proves little.
            self.use(self._chol / (1 if self._measured else 2))
        else:
            self._measured, previous = True, self._chol * self.moves[0].step_size / ideal
            self.use(ideal * regularised_cholesky(seen, effective_size(seen), previous))


def sweep_length(layout: Layout) -> int:
    """The transitions in one sweep."""
    return int(layout.integers.sum()) + (not layout.integers.all())


def sweep_infos(layout: Layout, fixed_scales: Floats | None) -> list[MoveInfo]:
    """The kinds of move that a sweep makes. One that is tuned has no fixed scales."""

    def width(elements: Flags) -> float:
        return np.nan if fixed_scales is None else np.exp(np.log(fixed_scales[elements]).mean())

    continuous, summed = ~layout.integers, layout.summed
    alone, rows = layout.integers & ~summed, []
    if continuous.any():
        rows.append(MoveInfo(Kind.WALK, int(continuous.sum()), width(continuous)))
    if alone.any() or (fixed_scales is None and continuous.any()):
        rows.append(MoveInfo(Kind.ELEMENT, 1, width(alone)))
    if summed.any():
        rows.append(MoveInfo(Kind.TRANSFER, 2))
    return rows
