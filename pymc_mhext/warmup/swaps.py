"""Swaps, for integers whose values are easier to exchange than to change one at a time."""

import numpy as np

from pymc_mhext.arrays import Floats, Integers, Table
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.swap import any_swap, listed_swap
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout
from pymc_mhext.warmup.adapter import Adapter, Survey, WindowSummary
from pymc_mhext.warmup.partners import categories
from pymc_mhext.warmup.probes import probe

_PAIRS = 16  # For each element, in a list of pairs.
_TRIED, _MOST_TRIED = 4, 2000  # Pairs that are tried at first: for each element, and in all.
_EASIER = 0.5  # What a swap must gain, in log density, over its two changes made singly.
_MOST_CORRELATED = 1000  # Elements whose correlations are all measured.


class Swaps(Adapter):
    """For each pool of like integers, a swap of any two, and one of two that vary together."""

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        return [MoveInfo(Kind.SWAP, 2)] * bool((layout.integers & ~layout.summed).sum() > 1)

    def init(self, survey: Survey) -> None:
        chain, layout = self.chain, self.chain.layout
        self._listed: list[tuple[Integers, Move]] = []
        free = layout.integers & ~layout.summed
        if survey.units is not None:
            free[survey.units.integers] = False  # A flip swaps these, with their partners.
        if free.sum() < 2:
            return
        counts = categories(chain)
        for pool in (np.flatnonzero(free & (counts == count)) for count in np.unique(counts[free])):
            pairs = self._neighbours(pool)
            if self._helps(pairs, min(_TRIED * len(pool), survey.spare_calls() / 24)):
                self.moves += [any_swap(pool), listed_swap(pairs)]
                self._listed.append((pool, self.moves[-1]))

    def update(self, window: WindowSummary) -> None:
        for pool, move in self._listed:
            pool = pool[~window.still[pool]]
            if 2 < len(pool) <= _MOST_CORRELATED:
                # A high power lets a few real rivals stand out from the noise in all other pairs.
                weights = np.minimum(np.corrcoef(window.states[:, pool].T), 0) ** 4
                if weights.any():
                    move.routine = listed_swap(pool[self._draw_pairs(weights)]).routine

    def _draw_pairs(self, weights: Floats) -> Table:
        size, probs = len(weights), weights.ravel() / weights.sum()
        return np.column_stack(
            np.divmod(self.chain.rng.choice(size**2, _PAIRS * size, p=probs), size)
        )

    def _neighbours(self, pool: Integers) -> Table:
        """Random pairs. In an array of several dimensions, the two differ along one axis only."""
        rng = self.chain.rng
        pairs = rng.choice(pool, (_PAIRS * len(pool), 2))
        for slot in self.chain.layout.slots:
            rows = np.flatnonzero((slot.start <= pairs[:, 0]) & (pairs[:, 0] < slot.span.stop))
            if len(slot.shape) > 1 and len(rows):
                places = np.array(np.unravel_index(pairs[rows, 0] - slot.start, slot.shape))
                axes = rng.integers(len(slot.shape), size=len(rows))
                places[axes, np.arange(len(rows))] = rng.integers(np.array(slot.shape)[axes])
                pairs[rows, 1] = slot.start + np.ravel_multi_index(tuple(places), slot.shape)
        return pairs

    def _helps(self, pairs: Table, tries: float) -> bool:
        chain, state = self.chain, self.chain.current
        pairs = np.unique(np.sort(pairs[state[pairs[:, 0]] != state[pairs[:, 1]]]), axis=0)
        first, second = chain.rng.permutation(pairs)[: int(min(tries, _MOST_TRIED))].T
        changes = (first, state[second]), (second, state[first])
        singly = sum(probe(chain.logps, state, change) for change in changes) - chain.log_density
        return bool((probe(chain.logps, state, *changes) > singly + _EASIER).any())
