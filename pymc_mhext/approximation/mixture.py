"""A mixture of Student-t distributions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.sparse.csgraph import connected_components
from scipy.special import gammaln

from pymc_mhext.approximation.tail_compression import release
from pymc_mhext.approximation.transport import TriangularMap
from pymc_mhext.arrays import Flags, Floats

_OVERLAP = 3.0  # In one component's standard deviations, to another's mean.
_NUDGE = 0.05  # In standard deviations, to linearise a map.


@dataclass(frozen=True)
class Mixture:
    """A mixture of multivariate Student-t distributions, of the points' images under a map.

    The first axis of each array counts the components.
    """

    weights: Floats
    means: Floats
    chols: Floats  # Lower Cholesky factors of the scale matrices.
    dofs: Floats
    transport: TriangularMap
    untransformed: Flags | bool = False  # Components that ignore the map, in case it is wrong.
    compression: Floats | None = None  # Pulls in every component's draws, last of all.

    @cached_property
    def inverse_chols(self) -> Floats:
        return np.array([dtrtri(chol, lower=1)[0] for chol in self.chols])

    @cached_property
    def log_determinants(self) -> Floats:
        return np.log(np.diagonal(self.chols, axis1=1, axis2=2)).sum(axis=1)

    @cached_property
    def log_constants(self) -> Floats:
        """Each component's weighted log density at its own mean."""
        size, dofs = self.means.shape[1], self.dofs
        shape = gammaln((dofs + size) / 2) - gammaln(dofs / 2) - size / 2 * np.log(dofs * np.pi)
        return np.log(self.weights) + shape - self.log_determinants

    @cached_property
    def mean(self) -> Floats:
        return self.weights @ self.means

    @cached_property
    def within_chol(self) -> Floats:
        """The Cholesky factor of the components' average scale matrix."""
        if len(self.weights) == 1:
            return self.chols[0]
        return cholesky_from_qr(
            np.concatenate(np.sqrt(self.weights)[:, None, None] * self.chols.mT)
        )

    @cached_property
    def total_chol(self) -> Floats:
        """The same for the whole, with the spread between the components."""
        offsets = np.sqrt(self.weights)[:, None] * (self.means - self.mean)
        return cholesky_from_qr(np.vstack([self.within_chol.T, offsets]))

    @cached_property
    def linearised(self) -> Mixture:
        """About the same distribution, of the points themselves."""
        return self.under(TriangularMap.identity(self.means.shape[1]))

    def merged(self) -> Mixture:
        """A component for each set of overlapping ones, with no map."""
        plain = self.linearised
        near = np.linalg.norm(plain.whiten(plain.means), axis=-1) < _OVERLAP
        count, labels = connected_components(near, directed=False)
        parts = []
        for rows in np.arange(count)[:, None] == labels:
            share, arrays = plain.weights[rows].sum(), (plain.means, plain.chols, plain.dofs)
            means, chols, dofs = (array[rows] for array in arrays)
            own = Mixture(plain.weights[rows] / share, means, chols, dofs, plain.transport)
            mean, chol = own.mean[None], own.total_chol[None]
            parts.append((share, Mixture(np.ones(1), mean, chol, own.dofs[:1], plain.transport)))
        return blend(*parts)

    def under(self, transport: TriangularMap) -> Mixture:
        """About the same distribution, under another map."""
        return replace(self.pushed(lambda points: transport.apply(points)[0]), transport=transport)

    def pushed(self, function: Callable[[Floats], Floats]) -> Mixture:
        """About the distribution of a function of its draws, with no map."""
        count, dim = self.means.shape
        nudges = np.concatenate([np.zeros((count, 1, dim)), _NUDGE * self.chols.mT], axis=1)
        images = (self.means[:, None] + nudges).reshape(-1, dim)
        values = function(self.transport.apply(images, inverse=True)[0]).reshape(count, -1, dim)
        chols = np.array([cholesky_from_qr((rows[1:] - rows[0]) / _NUDGE) for rows in values])
        return Mixture(self.weights, values[:, 0], chols, self.dofs, TriangularMap.identity(dim))

    def whiten(self, images: Floats) -> Floats:
        """Mapped points as each component sees them, with a block of rows for each."""
        return (images - self.means[:, None]) @ self.inverse_chols.mT

    def log_terms(self, distances: Floats) -> Floats:
        """Each component's weighted log density, from squared distances after ``whiten``."""
        dofs = self.dofs[:, None]
        decay = (dofs + self.means.shape[1]) / 2 * np.log1p(distances / dofs)
        return self.log_constants[:, None] - decay

    def logpdf(self, points: Floats) -> Floats:
        log_slopes = np.zeros_like(points)
        if self.compression is not None:
            low, high, length = self.compression
            points, log_slopes = release(points, low, high, length, inverse=False)
        images, log_jacobians = self.transport.apply(points)
        untransformed = np.reshape(self.untransformed, (-1, 1))
        white = self.whiten(np.where(untransformed[:, None], points, images))
        terms = self.log_terms(np.einsum("knd,knd->kn", white, white))
        return np.logaddexp.reduce(
            terms + np.where(untransformed, 0.0, log_jacobians)
        ) + log_slopes.sum(axis=1)


def cholesky_from_qr(directions: Floats) -> Floats:
    """The Cholesky factor of ``directions.T @ directions``, which may be too ill-posed to form."""
    upper = np.linalg.qr(directions, mode="r")
    return upper.T * np.sign(np.diag(upper))


def blend(*parts: tuple[float, Mixture]) -> Mixture:
    """One mixture from several, each with a weight. They share the first one's map."""
    weights = np.concatenate([share * part.weights for share, part in parts])
    rest = zip(*((part.means, part.chols, part.dofs) for _, part in parts), strict=True)
    means, chols, dofs = map(np.concatenate, rest)
    untransformed = np.concatenate(
        [np.broadcast_to(part.untransformed, len(part.dofs)) for _, part in parts]
    )
    return Mixture(
        weights / weights.sum(), means, chols, dofs, parts[0][1].transport, untransformed
    )
