"""Proposals from a mixture of Student-t distributions: independent draws, and guided walks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.special import gammaln

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.move import Move
from pymc_mhext.native.routine import Pair, Rng, Routine, matrix, routine, uniform, vector
from pymc_mhext.proposals.numerics import dot, helper, pick
from pymc_mhext.stats import Kind


@dataclass(frozen=True)
class Mixture:
    """A mixture of multivariate Student-t distributions. The first axis counts components."""

    weights: Floats
    means: Floats
    roots: Floats  # Lower Cholesky factors of the scale matrices.
    dofs: Floats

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
    def within(self) -> Floats:
        """The components' average scale matrix."""
        return np.einsum("k,kij->ij", self.weights, self.roots @ self.roots.mT)

    @cached_property
    def total(self) -> Floats:
        """The scale matrix of the whole, with the spread between the components."""
        offsets = self.means - self.mean
        return self.within + (offsets.T * self.weights) @ offsets

    def distances(self, points: Floats) -> Floats:
        """Squared Mahalanobis distances, with a row for each component."""
        white = (points - self.means[:, None]) @ self.inverse_roots.mT
        return np.einsum("knd,knd->kn", white, white)

    def log_terms(self, distances: Floats) -> Floats:
        """Each component's weighted log density, from ``distances``."""
        dofs = self.dofs[:, None]
        decay = (dofs + self.means.shape[1]) / 2 * np.log1p(distances / dofs)
        return self.log_constants[:, None] - decay

    def logpdf(self, points: Floats) -> Floats:
        terms = self.log_terms(self.distances(points))
        largest = terms.max(axis=0)
        return largest + np.log(np.exp(terms - largest).sum(axis=0))


def blend(*parts: tuple[float, Mixture]) -> Mixture:
    """One mixture from several, each with a weight."""
    weights = np.concatenate([share * part.weights for share, part in parts])
    rest = zip(*((part.means, part.roots, part.dofs) for _, part in parts), strict=True)
    return Mixture(weights / weights.sum(), *map(np.concatenate, rest))


def independence_move(mixture: Mixture, elements: Integers, integers: Flags) -> Move:
    """Draw ``elements`` from the mixture, rounding the integers among them."""
    return Move(_bind(mixture, elements, integers), Kind.INDEPENDENCE)


def guided_walk(mixture: Mixture, elements: Integers, integers: Flags, width: float) -> Move:
    """A walk that would keep the mixture invariant, so that only its misfit causes rejections.

    It shrinks the state towards a nearby component's mean and adds that component's noise: the
    preconditioned Crank-Nicolson step. At width one it forgets the state within the component.
    """
    bound = _bind(mixture, elements, integers)
    return Move(bound, Kind.GUIDED, index=1, width=width, narrowest=1e-4, widest=1.0)


def _bind(mixture: Mixture, elements: Integers, integers: Flags) -> Routine:
    count, size = mixture.means.shape
    arrays = [
        np.array([elements, integers[elements]], dtype=float),
        mixture.means,
        mixture.roots.reshape(-1, size),
        mixture.inverse_roots.reshape(-1, size),
        np.array([mixture.log_constants, mixture.dofs, mixture.log_determinants]),
        np.cumsum(mixture.weights),
        np.empty((5, size)),
        np.empty((3, count)),
    ]
    return Routine(_propose, [np.ascontiguousarray(array) for array in arrays])


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, guided: int, width: float) -> Pair:
    elements, integers = matrix(context, 0)[0], matrix(context, 0)[1]
    means, roots, constants = matrix(context, 1), matrix(context, 2), matrix(context, 4)
    scratch, by_component = matrix(context, 6), matrix(context, 7)
    here, there, white, noise = scratch[0], scratch[1], scratch[2], scratch[3]
    distances, terms, cumulative = by_component[0], by_component[1], by_component[2]
    size = len(here)

    # An integer stands for a point drawn uniformly from its cell, which makes rounding exact.
    for i in range(size):
        here[i] = x[int(elements[i])] + (uniform(rng) - 0.5 if integers[i] else 0.0)
    logq_here = _logpdf(context, here)

    k = pick(cumulative if guided else vector(context, 5), uniform(rng))
    dof, log_share_here, distance_here = constants[1, k], terms[k] - logq_here, distances[k]
    # Given the state, a Student-t's hidden scale has `size` more degrees of freedom.
    step_dof, spread = (dof + size, dof + distance_here) if guided else (dof, dof)
    memory = math.sqrt(1 - width**2)
    scale = width * math.sqrt(spread / (2 * rng.standard_gamma(step_dof / 2)))
    if guided:
        _whiten(context, here, k, white)
    overlap = 0.0
    for i in range(size):
        noise[i] = scale * rng.standard_normal()
        if guided:
            noise[i] += memory * white[i]
            overlap += noise[i] * white[i]
        there[i] = means[k, i] + dot(roots[k * size + i], noise, i + 1)
        y[int(elements[i])] = np.rint(there[i]) if integers[i] else there[i]
    logq_there = _logpdf(context, there)
    if not guided:
        return logq_there, logq_here

    # The step is reversible under the mixture, so the reverse density follows from the forward.
    gap = distances[k] - 2 * memory * overlap + memory**2 * distance_here
    variance = width**2 * spread
    logq_forward = (
        log_share_here
        + math.lgamma((step_dof + size) / 2)
        - math.lgamma(step_dof / 2)
        - size / 2 * math.log(variance * math.pi)
        - constants[2, k]
        - (step_dof + size) / 2 * math.log1p(max(gap, 0.0) / variance)
    )
    return logq_forward, logq_forward + logq_here - logq_there


@helper
def _logpdf(context: int, point: Floats) -> float:
    """Also leaves each component's distance, log density and cumulative share in the scratch."""
    constants, white, by_component = matrix(context, 4), matrix(context, 6)[4], matrix(context, 7)
    distances, terms, cumulative = by_component[0], by_component[1], by_component[2]
    largest, total = -np.inf, 0.0
    for k in range(len(terms)):
        _whiten(context, point, k, white)
        distances[k], dof = dot(white, white, len(white)), constants[1, k]
        terms[k] = constants[0, k] - (dof + len(white)) / 2 * math.log1p(distances[k] / dof)
        largest = max(largest, terms[k])
    for k in range(len(terms)):
        total += math.exp(terms[k] - largest)
        cumulative[k] = total
    return largest + math.log(total)


@helper
def _whiten(context: int, point: Floats, k: int, white: Floats) -> None:
    means, inverse_roots, size = matrix(context, 1), matrix(context, 3), len(point)
    for i in range(size):
        white[i] = point[i] - means[k, i]
    for i in range(size - 1, -1, -1):  # Backwards, so that each row reads only unwhitened values.
        white[i] = dot(inverse_roots[k * size + i], white, i + 1)
