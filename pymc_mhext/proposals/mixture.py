"""A mixture of Student-t distributions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.special import gammaln

from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.proposals.fence import release
from pymc_mhext.proposals.warp import Warp

_NUDGE = 0.05  # In standard deviations, to linearise a warp.


@dataclass(frozen=True)
class Mixture:
    """A mixture of multivariate Student-t distributions, of the points' images under a warp.

    The first axis of each array counts the components.
    """

    weights: Floats
    means: Floats
    roots: Floats  # Lower Cholesky factors of the scale matrices.
    dofs: Floats
    warp: Warp
    bare: Flags | bool = False  # Components of the points themselves, in case the warp is wrong.
    fence: Floats | None = None  # Pulls in every component's draws, last of all.

    @cached_property
    def inverse_roots(self) -> Floats:
        return np.array([dtrtri(root, lower=1)[0] for root in self.roots])

    @cached_property
    def log_determinants(self) -> Floats:
        return np.log(np.diagonal(self.roots, axis1=1, axis2=2)).sum(axis=1)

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
    def within_root(self) -> Floats:
        """The Cholesky factor of the components' average scale matrix."""
        if len(self.weights) == 1:
            return self.roots[0]
        return lower_root(np.concatenate(np.sqrt(self.weights)[:, None, None] * self.roots.mT))

    @cached_property
    def total_root(self) -> Floats:
        """The same for the whole, with the spread between the components."""
        offsets = np.sqrt(self.weights)[:, None] * (self.means - self.mean)
        return lower_root(np.vstack([self.within_root.T, offsets]))

    @cached_property
    def unwarped(self) -> "Mixture":
        """About the same distribution, of the points themselves."""
        return self.rewarped(Warp.identity(self.means.shape[1]))

    def rewarped(self, warp: Warp) -> "Mixture":
        """About the same distribution, under another warp."""
        count, size = self.means.shape
        nudges = np.concatenate([np.zeros((count, 1, size)), _NUDGE * self.roots.mT], axis=1)
        points = self.warp.apply((self.means[:, None] + nudges).reshape(-1, size), inverse=True)[0]
        images = warp.apply(points)[0].reshape(count, -1, size)
        roots = np.array([lower_root((rows[1:] - rows[0]) / _NUDGE) for rows in images])
        return Mixture(self.weights, images[:, 0], roots, self.dofs, warp)

    def whiten(self, images: Floats) -> Floats:
        """Warped points as each component sees them, with a block of rows for each."""
        return (images - self.means[:, None]) @ self.inverse_roots.mT

    def log_terms(self, distances: Floats) -> Floats:
        """Each component's weighted log density, from squared distances after ``whiten``."""
        dofs = self.dofs[:, None]
        decay = (dofs + self.means.shape[1]) / 2 * np.log1p(distances / dofs)
        return self.log_constants[:, None] - decay

    def logpdf(self, points: Floats) -> Floats:
        log_slopes = np.zeros_like(points)
        if self.fence is not None:
            low, high, length = self.fence
            points, log_slopes = release(points, low, high, length, inverse=False)
        images, log_jacobians = self.warp.apply(points)
        bare = np.reshape(self.bare, (-1, 1))
        white = self.whiten(np.where(bare[:, None], points, images))
        terms = self.log_terms(np.einsum("knd,knd->kn", white, white))
        return np.logaddexp.reduce(terms + np.where(bare, 0.0, log_jacobians)) + log_slopes.sum(
            axis=1
        )


def lower_root(directions: Floats) -> Floats:
    """The Cholesky factor of ``directions.T @ directions``, which may be too ill-posed to form."""
    upper = np.linalg.qr(directions, mode="r")
    return upper.T * np.sign(np.diag(upper))


def blend(*parts: tuple[float, Mixture]) -> Mixture:
    """One mixture from several, each with a weight. All but bare ones share the first's warp."""
    weights = np.concatenate([share * part.weights for share, part in parts])
    rest = zip(*((part.means, part.roots, part.dofs) for _, part in parts), strict=True)
    means, roots, dofs = map(np.concatenate, rest)
    bare = np.concatenate([np.broadcast_to(part.bare, len(part.dofs)) for _, part in parts])
    return Mixture(weights / weights.sum(), means, roots, dofs, parts[0][1].warp, bare)
