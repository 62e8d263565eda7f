"""A move for each element alone (Metropolis-within-Gibbs): slow, but it needs no fit."""

from collections.abc import Sequence

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.discrete import redraws, transfers
from pymc_mhext.moves.normal_walk import BEST_STEP, best_acceptance, element_walks
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout, Slot
from pymc_mhext.target.variables import count_categories, keeps_sum
from pymc_mhext.warmup.adapter import Adapter, Survey, WindowSummary
from pymc_mhext.warmup.transfers import SMALLEST_SPREAD, resize

# Noise rejects even the smallest step, so a usual target would shrink it for ever. A low one finds
# the order of magnitude, and the spread of the states does the rest.
NOISY_ACCEPTANCE = 0.1
MOST_REDRAWN = 30  # Among more categories, a uniform draw is too seldom accepted.
_SETTLED = 4.0  # Sign changes to credit a step size that comes from a fit.


class SingleSite(Adapter):
    """One move for each element, in the order of the state."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain, _moves(chain.layout, np.ones(chain.layout.size)))
        for move in self.moves:
            move.target_accept = NOISY_ACCEPTANCE if chain.noisy else best_acceptance(1)
            move.multiscale = not chain.layout.integers[move.element]

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        alone = [MoveInfo(Kind.ELEMENT, 1)] * (not layout.summed.all())
        return alone + [MoveInfo(Kind.TRANSFER, 2)] * bool(layout.summed.any())

    @property
    def conditional_scales(self) -> Floats:
        """About each element's standard deviation when the others are held still."""
        return np.array([move.step_size for move in self.moves]) / BEST_STEP

    def init(self, survey: Survey) -> None:
        if survey.first_fit is None:
            return
        inverse = np.linalg.inv(survey.first_fit.linearised.within_chol)
        for element, scale in zip(survey.fitted, 1 / np.linalg.norm(inverse, axis=0), strict=True):
            move = self.moves[element]
            move.step_size = min(max(BEST_STEP * scale, move.min_step_size), move.max_step_size)
            move.sign_changes, move.target_accept = _SETTLED, best_acceptance(1) * survey.adapts

    def update(self, window: WindowSummary) -> None:
        """A transfer's partners are chosen by their spread."""
        if self.chain.layout.summed.any():
            resize(self.moves, _moves(self.chain.layout, window.spread[:-1].clip(SMALLEST_SPREAD)))


def integer_walks(
    layout: Layout, scales: Floats, redraw_categories: bool = False, skip: Sequence[Slot] = ()
) -> list[Move]:
    """One move for each integer element: a rounded step, or a transfer where the sum is fixed.

    Categories have no order, so a tuned step could settle on one and never reach a distant other.
    """
    moves = []
    for slot in (slot for slot in layout.slots if slot not in skip):
        if keeps_sum(slot.variable):
            for cells in np.arange(slot.start, slot.span.stop).reshape(-1, slot.shape[-1]):
                moves += transfers(cells, scales[cells])
        elif redraw_categories and 0 < (count := count_categories(slot.variable)) <= MOST_REDRAWN:
            moves += redraws(slot, count)
        elif slot.integer:
            elements = np.arange(slot.start, slot.span.stop)
            moves += element_walks(elements, scales[slot.span], layout.integers, layout.angles)
    return moves


def _moves(layout: Layout, scales: Floats) -> list[Move]:
    continuous = np.flatnonzero(~layout.integers)
    moves = element_walks(continuous, scales[continuous], layout.integers, layout.angles)
    moves += integer_walks(layout, scales, redraw_categories=True)
    return sorted(moves, key=lambda move: move.element)
