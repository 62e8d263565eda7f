"""Transfers between integers, which keep any sums of them that the density may hold fixed."""

from itertools import combinations

import numpy as np

from pymc_mhext.approximation.lattice import null_steps
from pymc_mhext.arrays import Flags, Floats, Integers, Table
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.discrete import transfers
from pymc_mhext.moves.lattice_walk import lattice_walk
from pymc_mhext.moves.normal_walk import BEST_STEP, best_acceptance
from pymc_mhext.stats import Kind, Unsettled
from pymc_mhext.target import Layout
from pymc_mhext.target.sums import find_sums
from pymc_mhext.target.variables import keeps_sum
from pymc_mhext.warmup.adapter import Adapter, Survey, WindowSummary
from pymc_mhext.warmup.partners import categories
from pymc_mhext.warmup.probes import probe

_HELD = 6.0  # A fall in log density on both sides, at which an integer hardly moves alone.
_MOST_COMBINED = 4  # Sums. Of more, only each one, all but one, and all are tried.
_MOST_GROUPS = 1000  # Finding the steps between groups takes the square of their number.
SMALLEST_SPREAD = 0.5
_FEWEST_STATES = 2  # For each element, to tell the dimension of their span.


class Transfers(Adapter):
    """Moves that keep each combination of the sums, since it is not known which are fixed.

    Elements with the same weight in every sum form a group, and trade with each other. A walk on
    the lattice trades between the groups.
    """

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        return [MoveInfo(Kind.TRANSFER, 2)] * bool(layout.integers.sum() > 1)

    def init(self, survey: Survey) -> None:
        chain, layout = self.chain, self.chain.layout
        self._groups: dict[bytes, tuple[Integers, list[Move]]] = {}
        integers = np.flatnonzero(layout.integers)
        self._unexplained = integers[:0]
        if len(integers) < 2:
            return
        sums, given = find_sums(layout, chain.current), _multinomial_sums(layout)
        for chosen in _combinations(len(sums)):
            self._keep(integers, np.vstack([given, *(sums[i] for i in chosen)]), given)
        # What else holds integers in place may be a sum that the graph does not show.
        loose = integers[~np.vstack([given, *sums]).any(axis=0)]
        if len(loose) > 1 and not chain.noisy and 4 * len(loose) < survey.spare_calls() / 4:
            self._unexplained = held = loose[self._are_held(loose)]
            if len(held) > 1 and not categories(chain)[held].all() and self._can_trade(held):
                self._add_group(held)
        for move in self.moves:
            move.target_accept = best_acceptance(1) * survey.adapts

    def update(self, window: WindowSummary) -> None:
        for group, moves in self._groups.values():
            resize(moves, transfers(group, np.maximum(window.spread[group], SMALLEST_SPREAD)))
        moving = self._unexplained[~window.still[self._unexplained]]
        confined = len(moving) > 1 and self._is_confined(moving, window.states)
        self.unsettled = Unsettled.CONFINED if confined else Unsettled(0)

    def _keep(self, integers: Integers, weights: Table, given: Table) -> None:
        columns, labels = np.unique(weights.T, axis=0, return_inverse=True)
        used = np.flatnonzero(columns.any(axis=1))
        groups = [integers[labels == label] for label in used]
        for label, group in zip(used, groups, strict=True):
            if len(group) > 1 and not (given == (labels == label)).all(axis=1).any():
                self._add_group(group)
        if 1 < len(groups) <= _MOST_GROUPS:
            steps = null_steps(np.ascontiguousarray(columns[used].T), self.chain.rng)
            self.moves += [lattice_walk(steps, groups)] if steps.shape[0] else []

    def _add_group(self, group: Integers) -> None:
        if group.tobytes() not in self._groups:
            self._groups[group.tobytes()] = group, (moves := transfers(group, np.ones(len(group))))
            self.moves += moves

    def _are_held(self, elements: Integers) -> Flags:
        chain, state = self.chain, self.chain.current
        logps = probe(chain.logps, state, (elements, state[elements] + [[-1], [1]]))
        return logps.max(axis=0) < chain.log_density - _HELD

    def _can_trade(self, held: Integers) -> bool:
        """Whether one unit can pass from some element to another, other than as a swap."""
        chain, state = self.chain, self.chain.current
        up, down = np.append(held, held), np.append(np.roll(held, 1), np.roll(held, -1))
        logps = probe(chain.logps, state, (up, state[up] + 1), (down, state[down] - 1))
        return bool((logps > chain.log_density - _HELD)[state[up] + 1 != state[down]].any())

    def _is_confined(self, moving: Integers, states: Floats) -> bool:
        """Whether these kept more than their sum fixed, which may be the moves' doing alone."""
        values, layout = states[:, moving], self.chain.layout
        if np.ptp(values.sum(axis=1)) or len(values) < _FEWEST_STATES * len(moving):
            return False
        slots = [s for s in layout.slots if ((s.start <= moving) & (moving < s.span.stop)).any()]
        arrays = [slot.view(states[-1]) for slot in slots]
        held = states[-1, self._unexplained]
        ordering = all(map(_is_permutation, arrays)) or _is_permutation(held)
        beyond = moving[:1], np.array([held.min() - 1, held.max() + 1])
        if (
            ordering
            and probe(self.chain.target.log_prior, self.chain.current, beyond).max() == -np.inf
        ):
            return False  # Swaps reach every permutation.
        only_swapped = not np.ptp((values**2).sum(axis=1))
        if only_swapped and not categories(self.chain)[moving].all() and np.ptp(values) > 1:
            return True
        return bool(np.linalg.matrix_rank(values - values[0]) < len(moving) - 1)


def resize(moves: list[Move], resized: list[Move]) -> None:
    """Give transfers new spreads. Each keeps its identity, and what has been learned about it."""
    for move, new in zip(moves, resized, strict=True):
        if move.kind == Kind.TRANSFER:
            move.routine, move.min_step_size = new.routine, new.min_step_size
            move.step_size = min(max(move.step_size, 1.0), BEST_STEP)


def _multinomial_sums(layout: Layout) -> Table:
    rows = np.full(layout.size, -1)
    for slot in layout.slots:
        if keeps_sum(slot.variable):
            rows[slot.span] = slot.start + np.arange(slot.size) // slot.shape[-1]
    return (np.unique(rows[rows >= 0])[:, None] == rows[layout.integers]).astype(np.int64)


def _combinations(count: int) -> list[tuple[int, ...]]:
    sizes = range(1, count + 1) if count <= _MOST_COMBINED else (1, count - 1, count)
    return [chosen for size in sizes for chosen in combinations(range(count), size)]


def _is_permutation(array: Floats) -> bool:
    """Whether, along some axis, every line holds consecutive values once each."""
    lines = (np.diff(np.sort(array, axis), axis=axis) for axis in range(array.ndim))
    return any(steps.size and (steps == 1).all() for steps in lines)
