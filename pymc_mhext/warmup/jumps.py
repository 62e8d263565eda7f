"""Jumps that change one factor's mode and leave the other elements alone."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from pymc_mhext.approximation.mixture import blend, cholesky_from_qr
from pymc_mhext.approximation.mixture_em import single_component
from pymc_mhext.approximation.modes import NEGLIGIBLE
from pymc_mhext.kernel.move import MoveInfo
from pymc_mhext.moves.mixture import independence_move
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout
from pymc_mhext.warmup.adapter import Adapter, Survey

_DOF = 7.0  # A Laplace approximation's tails are too light.
_FLATTENING = 2.0  # The other factors move, and with them each place's mass.


class Jumps(Adapter):
    """For each factor, a draw of its elements from a mixture with a component at each place."""

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        return [MoveInfo(Kind.JUMP, 1)] * bool(layout.size > 1 and not layout.integers.all())

    def init(self, survey: Survey) -> None:
        layout, modes = self.chain.layout, survey.search.every_mode
        for columns, labels, gains in survey.search.factors if self.infos(layout) else ():
            assert gains is not None
            elements, firsts = survey.fitted[columns], np.unique(labels, return_index=True)[1]
            chols = [cholesky_from_qr(modes[k].chol[columns].T) for k in firsts]
            masses = gains + [np.log(np.diag(chol)).sum() for chol in chols]
            if np.sort(masses)[-2] < masses.max() - NEGLIGIBLE:
                continue
            parts = [
                single_component(modes[k].point[elements], chol, _DOF)
                for k, chol in zip(firsts, chols, strict=True)
            ]
            mixture = blend(*zip(softmax(masses / _FLATTENING) + 1e-300, parts, strict=True))
            move = independence_move(mixture, elements, layout.integers)
            element = elements[0] if len(elements) == 1 else -1
            self.moves.append(replace(move, kind=Kind.JUMP, element=element))
