"""The cure for funnels: step a prior's parameter, and carry its members along.

Beside moves of the centred form, this interweaves the two forms (Yu and Meng, 2011).
"""

from dataclasses import replace

import numpy as np

from pymc_mhext.arrays import Flags
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.non_centred import non_centred
from pymc_mhext.moves.reparameterised import Coordinates, reparameterised
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout
from pymc_mhext.target.hierarchy import parents_of
from pymc_mhext.warmup.adapter import Adapter, Survey
from pymc_mhext.warmup.single_site import SingleSite

_FEW = 16  # With more parameters, each move is judged by its own element alone.
# Carried members never object, so a longer step could reach values at which a density is only
# rounding error, as a beta's is at a concentration of 1e16.
_LARGEST_LOG_STEP = 3.0
# Deep in a neck the data have no say, and a log scale's tail is exponential whatever the bulk's.
_NECK_STEP = 2.5
_COST = 2.0  # The priors' locations and scales are computed before and after.


class Scaling(Adapter):
    """A move of each element that sets another's prior, in non-centred coordinates."""

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        members = sum(slot.size for slot in layout.slots if parents_of(layout, slot))
        return [MoveInfo(Kind.SCALING, 1 + members)] * bool(_parents(layout).any())

    def init(self, survey: Survey) -> None:
        if survey.non_centred is not None:
            tuned = scaling_moves(self.chain, survey.non_centred)
            self.moves = tuned + [
                replace(move, step_size=_NECK_STEP, target_accept=0.0, multiscale=False)
                for move in tuned
                if self.chain.layout.exponents[move.index]
            ]


def scaling_moves(chain: Chain, coordinates: Coordinates) -> list[Move]:
    """A move for each element that sets another's prior."""
    parents, moves = _parents(chain.layout), []
    cost = 1.0 if chain.target.calls_python else _COST
    for move in (move for move in SingleSite(chain).moves if parents[move.element]):
        element = move.element if parents.sum() > _FEW else -1
        if chain.layout.exponents[move.element]:
            move.max_step_size = _LARGEST_LOG_STEP
        carrying = reparameterised(move, coordinates)
        moves.append(replace(carrying, kind=Kind.SCALING, element=element, cost=cost))
    return moves


def hierarchy_coordinates(chain: Chain) -> Coordinates | None:
    """Non-centred coordinates, if some of the step's variables set the priors of others."""
    return non_centred(chain.layout, chain.current) if _parents(chain.layout).any() else None


def _parents(layout: Layout) -> Flags:
    parents = {parent for slot in layout.slots for parent in parents_of(layout, slot)}
    return (
        layout.mask(lambda slot: slot.variable in parents)
        if parents
        else np.zeros(layout.size, bool)
    )
