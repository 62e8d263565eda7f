"""Proposals from a mixture of Student-t distributions: independent draws, and guided walks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.special import gammaln

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.kernel import GAUGE
from pymc_mhext.move import Move
from pymc_mhext.native.numerics import dot, helper, pick
from pymc_mhext.native.routine import (
    Pair,
    Rng,
    Routine,
    keep_callees_private,
    matrix,
    routine,
    uniform,
    vector,
)
from pymc_mhext.proposals.warp import Warp, WarpArrays, find_warp, map_point
from pymc_mhext.stats import Kind

_GUIDED = 1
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
        images, log_jacobians = self.warp.apply(points)
        bare = np.reshape(self.bare, (-1, 1))
        white = self.whiten(np.where(bare[:, None], points, images))
        terms = self.log_terms(np.einsum("knd,knd->kn", white, white))
        return np.logaddexp.reduce(terms + np.where(bare, 0.0, log_jacobians))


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


def independence_move(mixture: Mixture, elements: Integers, integers: Flags) -> Move:
    """Draw ``elements`` from the mixture, rounding the integers among them."""
    return Move(_bind(mixture, elements, integers), Kind.INDEPENDENCE)


def guided_walk(mixture: Mixture, elements: Integers, integers: Flags, width: float) -> Move:
    """A walk that would keep the mixture invariant, so that only its misfit causes rejections.

    It shrinks the state towards a nearby component's mean and adds that component's noise: the
    preconditioned Crank-Nicolson step. At width one it forgets the state within the component.
    """
    bound = _bind(mixture, elements, integers)
    return Move(bound, Kind.GUIDED, index=_GUIDED, width=width, narrowest=1e-4, widest=1.0)


def _bind(mixture: Mixture, elements: Integers, integers: Flags) -> Routine:
    count, size = mixture.means.shape
    warped = np.ones(count) - mixture.bare
    volume = warped * mixture.warp.log_volume
    arrays = [
        np.array([elements, integers[elements]], dtype=float),
        mixture.means,
        mixture.roots.reshape(-1, size),
        mixture.inverse_roots.reshape(-1, size),
        np.array(
            [
                mixture.log_constants + volume,
                mixture.dofs,
                mixture.log_determinants - volume,
                warped,
            ]
        ),
        np.cumsum(mixture.weights),
        # The state is one of the last two points seen, so what is known about both is kept.
        np.full((2 * (2 + count), size), np.nan),  # Each point, its image, and that whitened.
        np.empty((2 * 3, count)),  # Distances, shares, and cumulative shares.
        np.empty(2 + 2 * size),  # The two log densities, and room to work.
        *mixture.warp.arrays,
    ]
    return Routine(_propose, [np.ascontiguousarray(array) for array in arrays])


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    keep_callees_private()
    elements, integers = matrix(context, 0)[0], matrix(context, 0)[1]
    means, roots, inverses = matrix(context, 1), matrix(context, 2), matrix(context, 3)
    constants, points, by_component = matrix(context, 4), matrix(context, 6), matrix(context, 7)
    (count, size), warp = means.shape, find_warp(context, 9)
    logqs, state, noise = vector(context, 8), vector(context, 8)[2:], vector(context, 8)[2 + size :]

    # An integer stands for a point drawn uniformly from its cell, which makes rounding exact.
    first, second, draws, guided = True, True, index != GAUGE, index == _GUIDED
    for i in range(size):
        state[i] = x[int(elements[i])] + (uniform(rng) - 0.5 if integers[i] and draws else 0.0)
        first &= state[i] == points[0, i]
        second &= state[i] == points[2 + count, i]
    old, new = int(second), 1 - int(second)
    here, there = points[old * (2 + count) :], points[new * (2 + count) :]
    about_here, about_there = by_component[3 * old :], by_component[3 * new :]
    if not (first or second):
        for i in range(size):
            here[0, i] = state[i]
        logqs[old] = _logpdf(means, inverses, constants, warp, here, about_here)[0]
    if not draws:
        stays, known = True, True
        for i in range(size):
            state[i] = y[int(elements[i])]
            stays &= state[i] == here[0, i]
            known &= state[i] == there[0, i]
        if not (stays or known):
            for i in range(size):
                there[0, i] = state[i]
            logqs[new] = _logpdf(means, inverses, constants, warp, there, about_there)[0]
        return logqs[old if stays else new], 0.0

    k = pick(about_here[2] if guided else vector(context, 5), uniform(rng))
    dof, warped, distance_here = constants[1, k], int(constants[3, k]), about_here[0, k]
    # Given the state, a Student-t's hidden scale has `size` more degrees of freedom.
    step_dof, spread = (dof + size, dof + distance_here) if guided else (dof, dof)
    memory = math.sqrt(1 - width**2)
    scale = width * math.sqrt(spread / (2 * rng.standard_gamma(step_dof / 2)))
    stride = 0.0
    for i in range(size):
        noise[i] = scale * rng.standard_normal()
        stride += noise[i] ** 2
        if guided:
            noise[i] += memory * here[2 + k, i]
    for i in range(size):
        there[warped, i] = means[k, i] + dot(roots[k * size + i], noise, i + 1)
    if warped:
        map_point(warp, there[1], there[0], np.bool_(True))
    for i in range(size):
        y[int(elements[i])] = np.rint(there[0, i]) if integers[i] else there[0, i]
    logqs[new], log_slope = _logpdf(means, inverses, constants, warp, there, about_there)
    if not guided:
        return logqs[new], logqs[old]

    # The step is reversible under the mixture, so the reverse density follows from the forward.
    variance = width**2 * spread
    logq_forward = (
        math.log(about_here[1, k] / about_here[2, count - 1])
        + warped * log_slope
        + math.lgamma((step_dof + size) / 2)
        - math.lgamma(step_dof / 2)
        - size / 2 * math.log(variance * math.pi)
        - constants[2, k]
        - (step_dof + size) / 2 * math.log1p(stride / variance)
    )
    return logq_forward, logq_forward + logqs[old] - logqs[new]


@helper
def _logpdf(
    means: Floats,
    inverses: Floats,
    constants: Floats,
    warp: WarpArrays,
    rows: Floats,
    about: Floats,
) -> Pair:
    """The log density at ``rows[0]``, and the warp's part in it. Fills ``rows`` and ``about``."""
    count, size = means.shape
    largest, total, log_slope = -np.inf, 0.0, map_point(warp, rows[0], rows[1], np.bool_(False))
    for k in range(count):
        white, dof, warped = rows[2 + k], constants[1, k], int(constants[3, k])
        for i in range(size):
            white[i] = rows[warped, i] - means[k, i]
        for i in range(size - 1, -1, -1):  # Backwards, so each row reads only unwhitened values.
            white[i] = dot(inverses[k * size + i], white, i + 1)
        about[0, k] = dot(white, white, size)
        about[1, k] = constants[0, k] - (dof + size) / 2 * math.log1p(about[0, k] / dof)
        about[1, k] += warped * log_slope
        largest = max(largest, about[1, k])
    for k in range(count):
        about[1, k] = math.exp(about[1, k] - largest)
        total += about[1, k]
        about[2, k] = total
    return largest + math.log(total), log_slope
