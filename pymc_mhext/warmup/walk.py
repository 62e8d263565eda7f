"""WarmupResult a normal walk: the width of each element first, then the covariance."""

from collections.abc import Iterator, Sequence

import numpy as np

from pymc_mhext.approximation.covariance import effective_size, regularised_cholesky
from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.discrete import redraws, transfers
from pymc_mhext.moves.normal_walk import best_acceptance, element_walks, joint_walk
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout
from pymc_mhext.target.variables import count_categories, keeps_sum
from pymc_mhext.warmup.windows import History, Tuner, WarmupResult, Window, run_unrecorded

BEST_STEP = 2.38  # In standard deviations, divided by the root of the dimension.
_LONGEST_REHEARSAL = 300_000
NOISY_GOAL = 0.1
_FEWEST_MOVES = 5
_MOST_REDRAWN = 30  # Among more categories, a uniform draw is too seldom accepted.


class NormalSweep:
    """A joint normal step on the continuous elements, then a step on each integer in turn."""

    def __init__(
        self,
        chain: Chain,
        scales: Floats,
        chol: Floats | None = None,
        redraw_categories: bool = False,
    ) -> None:
        self._chain, layout = chain, chain.layout
        self._continuous = np.flatnonzero(~layout.integers)
        self._root = scales[self._continuous] if chol is None else chol
        self._joint = self._joint_walk(self._root)
        self._integer_moves = integer_walks(layout, scales, redraw_categories)
        self._measured = False  # Whether the root has come from the spread of some states.
        self.length = sweep_length(layout)
        chain.set_moves([*self._joint, *self._integer_moves])

    def fixed(self, tune: int, sweeps: int) -> Tuner:
        """Leave the walk exactly as it was given."""
        yield Window(tune, sweeps * self.length)
        return WarmupResult(sweeps * self.length)

    def tuned(self, tune: int, sweeps: int, may_rehearse: bool) -> Tuner:
        """Learn the walk. A rehearsal makes up for ``tune`` being short, where calls are cheap."""
        steps, size = sweeps * self.length, len(self._continuous)
        wanted = min(2000 + 250 * size**2, _LONGEST_REHEARSAL) // self.length
        if may_rehearse and size > 1 and 0 < tune * sweeps < wanted:
            thinning = max(1, size // 2)
            run_unrecorded(self._chain, self._learn(wanted // thinning, thinning * self.length))
            yield from self._steer(Window(tune, steps), self._joint)
        elif tune:
            yield from self._learn(tune, steps)
        moves = [*self._joint, *self._integer_moves]
        for move in moves:
            move.target_accept = 0.0
        self._chain.set_moves(moves)
        return WarmupResult(steps)

    def _learn(self, draws: int, steps: int) -> Iterator[Window]:
        size = len(self._continuous)
        first, last = draws // 5, draws // 10
        needs_spread = size > 1 or (size == 1 and self._chain.noisy)
        if needs_spread and first * steps >= 5 * size * self.length:
            yield from self._find_widths(Window(first, steps))
            remaining, length = draws - first - last, max(10, draws // 25)
            seen = np.empty((0, size))
            while remaining:
                length = remaining if remaining < 2 * length else length
                history = History()
                yield from self._steer(Window(length, steps, history), self._joint)
                seen = np.vstack([seen[len(seen) // 2 :], history.states[:, self._continuous]])
                self._refit(seen)
                remaining, length = remaining - length, int(1.3 * length)
            draws = last
        yield from self._steer(Window(draws, steps), self._joint)

    def _find_widths(self, window: Window) -> Iterator[Window]:
        """One element at a time finds widths that differ by many orders of magnitude."""
        layout, size = self._chain.layout, len(self._continuous)
        widths = self._root if self._root.ndim == 1 else np.linalg.norm(self._root, axis=1)
        if size > 1:
            singles = element_walks(self._continuous, widths, layout.integers, layout.angles)
        else:
            singles = [joint_walk(self._continuous, np.ones(1), layout.angles, widths[0])]
        yield from self._steer(window, singles)
        self._root = np.diag([move.step_size / np.sqrt(size) for move in singles])
        self._joint = self._joint_walk(self._root)

    def _goal(self, move: Move) -> float:
        if not self._chain.noisy:
            return best_acceptance(len(self._continuous) if move in self._joint else 1)
        # Noise rejects even the smallest step, so steering would shrink the walk for ever. A low
        # goal finds the order of magnitude, and the spread of the states does the rest.
        return 0.0 if move in self._joint else NOISY_GOAL

    def _steer(self, window: Window, continuous: Sequence[Move]) -> Iterator[Window]:
        """Run a window while widths adapt. The continuous moves take turns to open a sweep."""
        moves = [*continuous, *self._integer_moves]
        for move in moves:
            move.target_accept = self._goal(move)
        rest = list(range(len(continuous), len(moves)))
        schedule = [
            index for conditioner in range(len(continuous)) for index in (conditioner, *rest)
        ]
        self._chain.set_moves(moves, order=schedule or rest)
        yield window
        self._chain.update_moves()

    def _refit(self, states: Floats) -> None:
        ideal = BEST_STEP / np.sqrt(states.shape[1])
        previous = self._root * self._joint[0].step_size / ideal
        if self._chain.noisy and np.count_nonzero(np.diff(states[:, 0])) < _FEWEST_MOVES:
            # One lucky estimate can hold a chain still at any width, so this proves little.
            self._root = self._root / (1 if self._measured else 2)
        else:
            self._measured = True
            self._root = ideal * regularised_cholesky(states, effective_size(states), previous)
        self._joint = self._joint_walk(self._root)

    def _joint_walk(self, chol: Floats) -> list[Move]:
        if not len(self._continuous):
            return []
        return [joint_walk(self._continuous, chol, self._chain.layout.angles)]


def sweep_length(layout: Layout) -> int:
    """The transitions in one sweep."""
    return int(layout.integers.sum()) + (not layout.integers.all())


def sweep_tallies(layout: Layout, fixed_scales: Floats | None) -> list[MoveInfo]:
    """The kinds of move that a sweep makes. One that is tuned has no fixed scales."""

    def width(elements: Flags) -> float:
        return np.nan if fixed_scales is None else np.exp(np.log(fixed_scales[elements]).mean())

    continuous, summed = ~layout.integers, layout.summed
    alone, rows = layout.integers & ~summed, []
    if continuous.any():
        rows.append(MoveInfo(Kind.WALK, int(continuous.sum()), width(continuous)))
    if alone.any() or (fixed_scales is None and continuous.sum() > 1):
        rows.append(MoveInfo(Kind.ELEMENT, 1, width(alone)))
    if summed.any():
        rows.append(MoveInfo(Kind.TRANSFER, 2))
    return rows


def integer_walks(layout: Layout, widths: Floats, redraw_categories: bool = False) -> list[Move]:
    """One move for each integer element: a rounded step, or a transfer where the sum is fixed.

    Categories have no order, so a tuned step could settle on one and never reach a distant other.
    """
    moves = []
    for slot in layout.slots:
        if keeps_sum(slot.variable):
            moves += transfers(slot, widths[slot.span])
        elif redraw_categories and 0 < (count := count_categories(slot.variable)) <= _MOST_REDRAWN:
            moves += redraws(slot, count)
        elif slot.integer:
            elements = np.arange(slot.start, slot.span.stop)
            moves += element_walks(elements, widths[slot.span], layout.integers, layout.angles)
    return moves
