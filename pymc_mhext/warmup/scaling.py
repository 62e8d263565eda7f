"""The scaling moves of a centred hierarchy."""

from pymc_mhext.kernel.move import MoveInfo
from pymc_mhext.moves.normal_walk import best_acceptance
from pymc_mhext.moves.scaling import rescaling
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout
from pymc_mhext.target.hierarchy import find_groups
from pymc_mhext.warmup.adapter import Adapter, Survey


class Scaling(Adapter):
    """One move for each hierarchy."""

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        return [MoveInfo(Kind.SCALING, 1 + len(g.fixed_location)) for g in find_groups(layout)[:1]]

    def init(self, survey: Survey) -> None:
        self.moves = [rescaling(group) for group in find_groups(self.chain.layout)]
        for move in self.moves:
            move.target_accept = best_acceptance(1)
