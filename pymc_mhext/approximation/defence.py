"""Defensive mixtures (Hesterberg, 1995), which bound the weights where a fit is too light."""

from dataclasses import replace

import numpy as np

from pymc_mhext.approximation.mixture import Mixture, blend, cholesky_from_qr
from pymc_mhext.approximation.mixture_em import single_component

_SHARE = 0.09  # Of the candidates, which is about what it costs where the fit is good.
_WIDENING, _DOF = 1.5, 4.0  # The former shrinks with the dimension, or no draw would be of use.
_SHAPING_WIDENING, _SHAPING_DOF = 1.9, 12.0
_SPANNING_DRAWS = 1000


def with_defensive_components(mixture: Mixture, modes: Mixture | None = None) -> Mixture:
    """Add wide, heavy-tailed components: at each mode, or else one for the whole."""
    dim, transport = mixture.means.shape[1], mixture.transport
    cover = modes or _overall(mixture)
    wider = (1 + _WIDENING / np.sqrt(1 + dim)) * cover.chols
    cover = replace(cover, chols=wider, dofs=np.full(len(cover.dofs), _DOF), untransformed=True)
    parts = [(1 - _SHARE, mixture), (_SHARE, cover)]
    if transport.shaping.any():
        # In many dimensions a Student-t seldom goes far along any one, and these need it most.
        chol = np.where(transport.shaping, _SHAPING_WIDENING, 1.0)[:, None] * mixture.total_chol
        parts.append((_SHARE, single_component(mixture.mean, chol, _SHAPING_DOF)))
    return blend(*parts)


def _overall(mixture: Mixture) -> Mixture:
    """One linearised component that spans the whole mixture."""
    if not mixture.transport.conditioners:
        return single_component(mixture.linearised.mean, mixture.linearised.total_chol)
    noise = np.random.default_rng(0).standard_normal((_SPANNING_DRAWS, len(mixture.mean)))
    points = mixture.transport.apply(mixture.mean + noise @ mixture.total_chol.T, inverse=True)[0]
    centre = points.mean(axis=0)
    return single_component(centre, cholesky_from_qr(points - centre) / np.sqrt(len(points)))
