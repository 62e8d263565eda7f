"""Fitting a mixture of Student-t distributions to weighted points, by expectation-maximisation.

The updates are Peel and McLachlan's (2000). Components are added by splitting.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.special import gammaln
from threadpoolctl import ThreadpoolController

from pymc_mhext.approximation.covariance import james_stein_factor, shrinkage_cholesky
from pymc_mhext.approximation.fit_transport import fit_transport
from pymc_mhext.approximation.mixture import Mixture, cholesky_from_qr
from pymc_mhext.approximation.sample import Sample
from pymc_mhext.approximation.transport import TriangularMap
from pymc_mhext.arrays import Floats

_DOFS = np.array([3.0, 4.5, 7.0, 12.0, 25.0])  # None is normal, since a proposal needs tails.
_BULK_SCALE = 1.2  # Heavier tails need a smaller scale to cover the same bulk: by 1 + this / dof.
_ITERATIONS, _SPLITS = 6, 2  # For each refit. The next window goes on from there.
_MOST_COMPONENTS = 64
_WORTH_A_COMPONENT = 0.012  # In mean log density. Each component slows every transition.
_CONVERGED = _WORTH_A_COMPONENT / 8
_FOR_A_COVARIANCE, _FOR_DOFS = 3, 50  # Effective draws: for each element, and in all.
_PRIOR_DRAWS = 2  # What a component's last shape counts for,
_PRIOR_WEIGHT = 5  # and the last weights, so that a mode which went unvisited is not lost.
_HALVES_APART = 0.7  # In standard deviations. With half the variance each, the whole keeps its own.
_FLAT_KURTOSIS = 2.2  # Below it, points lie in two clumps.
_RENYI_ORDER = 1.4  # One would be the plain likelihood.
_LARGEST_SHORTFALL = 4.0  # In log density, so that no single point decides the fit.


_thread_pools = cache(ThreadpoolController)


def one_thread() -> AbstractContextManager:
    """On such small matrices BLAS threads only cost time, and their number changes the rounding."""
    return _thread_pools().limit(limits=1, user_api="blas")


def single_component(mean: Floats, chol: Floats, dof: float = 25.0) -> Mixture:
    """A mixture of one Student-t."""
    return Mixture(
        np.ones(1), mean[None], chol[None], np.array([dof]), TriangularMap.identity(len(mean))
    )


def by_moments(sample: Sample) -> Mixture:
    """One component with the sample's mean and covariance, as far as it shows them."""
    mean = sample.weights @ sample.points
    deviations = np.sqrt(sample.weights)[:, None] * (sample.points - mean)
    if sample.ess < _FOR_A_COVARIANCE * len(mean):
        return single_component(mean, np.diag(np.linalg.norm(deviations, axis=0)))
    return single_component(mean, cholesky_from_qr(deviations))


def refit(
    mixture: Mixture, sample: Sample, transport: bool = True, modes: int = 1
) -> tuple[Mixture, float]:
    """Improve a mixture, and its map if allowed, and add components while they help.

    Also returns a score, by which fits to one sample can be compared. Components are charged for in
    it, beyond one for each of the ``modes`` that are known without the sample.
    """
    dim = sample.points.shape[1]
    if transport:
        new = fit_transport(sample.points, sample.weights, sample.ess)
        if new.conditioners and new.conditioners[:1] != mixture.transport.conditioners[:1]:
            # The old components described the bends that this map takes out.
            mixture = replace(single_component(np.zeros(dim), np.eye(dim)), transport=new)
        else:
            mixture = mixture.under(new)
    images, log_jacobians = mixture.transport.apply(sample.points)
    logps = None if sample.logps is None else sample.logps - log_jacobians
    sample = replace(sample, points=images, logps=logps)
    mixture, score = _maximise(mixture, sample)
    # Akaike's penalty, for one component's parameters.
    penalty = (dim * (dim + 3) / 2 + 2) / sample.ess
    for _ in range(_SPLITS if penalty < 1 else 0):
        count = len(mixture.weights)
        if (added := min(max(1, count // 3), _MOST_COMPONENTS - count)) < 1:
            break
        larger, larger_score = _maximise(_split(mixture, sample, added), sample)
        if not larger_score > score + max(added * penalty, _WORTH_A_COMPONENT):
            break
        mixture, score = larger, larger_score
    charge = penalty * max(len(mixture.weights) - modes, 0)
    return mixture, score + float(sample.weights @ log_jacobians) - charge


def _expect(mixture: Mixture, sample: Sample) -> tuple[Floats, Floats, Floats, float]:
    """Each component's whitened points, distances and weighted responsibilities, and a score."""
    white = mixture.whiten(sample.points)
    distances = np.einsum("knd,knd->kn", white, white)
    terms = mixture.log_terms(distances)
    largest = terms.max(axis=0)
    responsibilities = np.exp(terms - largest)
    totals = responsibilities.sum(axis=0)
    logq, weights = largest + np.log(totals), sample.weights
    score = weights @ logq
    if sample.logps is not None:
        # A chain sticks where the fit is too low, so those points count for more. This minimises
        # a Renyi divergence, where the plain likelihood would give up the tails.
        shortfall = sample.logps - logq
        shortfall -= weights @ shortfall
        weights = weights * np.exp((_RENYI_ORDER - 1) * np.minimum(shortfall, _LARGEST_SHORTFALL))
        score -= np.log(weights.sum()) / (_RENYI_ORDER - 1)
        weights /= weights.sum()
    return white, distances, responsibilities * (weights / totals), float(score)


def _maximise(anchor: Mixture, sample: Sample) -> tuple[Mixture, float]:
    """Iterate from the anchor, which also serves as a prior for components with few points."""
    mixture, dim = anchor, sample.points.shape[1]
    white, distances, responsibilities, score = _expect(mixture, sample)
    for iteration in range(_ITERATIONS):
        dofs = mixture.dofs[:, None]
        precision_weights = responsibilities * (dofs + dim) / (dofs + distances)
        masses, totals = (
            responsibilities.sum(axis=1) + 1e-300,
            precision_weights.sum(axis=1) + 1e-300,
        )
        counts = masses * sample.ess
        centres = (precision_weights[:, None] @ white)[:, 0] / totals[:, None]
        centred, trust = white - centres[:, None], (counts / (counts + _PRIOR_DRAWS))[:, None, None]
        scatters = (centred.mT * (precision_weights / totals[:, None])[:, None]) @ centred
        scatters = trust * scatters + (1 - trust) * np.eye(dim)
        centres *= trust[:, 0] * np.array(
            [james_stein_factor(c, 1 / n) for c, n in zip(centres, counts, strict=True)]
        )
        chols = [
            shrinkage_cholesky(s, count + _PRIOR_DRAWS)
            for s, count in zip(scatters, counts, strict=True)
        ]
        weights = counts + _PRIOR_WEIGHT * anchor.weights
        mixture = Mixture(
            weights / weights.sum(),
            anchor.means + (anchor.chols @ centres[:, :, None])[..., 0],
            anchor.chols @ np.array(chols),
            mixture.dofs,
            mixture.transport,
        )
        previous = score
        _, distances, responsibilities, score = _expect(mixture, sample)
        if iteration == 0 and sample.ess > _FOR_DOFS:
            mixture = _choose_dofs(mixture, distances, responsibilities)
            _, distances, responsibilities, score = _expect(mixture, sample)
        elif score < previous + _CONVERGED:
            break
    return mixture, score


def _choose_dofs(mixture: Mixture, distances: Floats, responsibilities: Floats) -> Mixture:
    """For each component, the degrees of freedom that fit its distances best."""
    dim, grid = mixture.means.shape[1], _DOFS[:, None]
    scales = (1 + _BULK_SCALE / mixture.dofs) / (1 + _BULK_SCALE / grid)
    decay = (np.log1p(distances / (grid * scales)[..., None]) * responsibilities).sum(axis=-1)
    shape = gammaln((grid + dim) / 2) - gammaln(grid / 2) - dim / 2 * np.log(grid * scales)
    best = (shape * responsibilities.sum(axis=1) - (grid + dim) / 2 * decay).argmax(axis=0)
    stretch = np.sqrt(scales[best, np.arange(len(best))])[:, None, None]
    return replace(mixture, chols=mixture.chols * stretch, dofs=_DOFS[best])


def _split(mixture: Mixture, sample: Sample, count: int) -> Mixture:
    """Halve the components whose points are least normal, along the direction where they are."""
    white, distances, responsibilities, _ = _expect(mixture, sample)
    dim, masses = white.shape[-1], responsibilities.sum(axis=1) + 1e-300
    responsibilities = responsibilities / masses[:, None]
    # Skew, a bend and a funnel all show in how the spread changes along some direction.
    tamed = white / np.sqrt(1 + distances / (4 * dim + 8))[..., None]
    tamed -= responsibilities[:, None] @ tamed
    options = []
    for k, (points, share) in enumerate(zip(tamed, responsibilities, strict=True)):
        weighted = points.T * share
        moments = np.array([(weighted * column) @ points for column in points.T]).reshape(dim, -1)
        skews, directions = np.linalg.eigh(moments @ moments.T)
        # Two equal modes have no skew, but their fourth moment is low.
        _, axes = np.linalg.eigh((weighted * (points**2).sum(axis=1)) @ points)
        along = points @ axes[:, 0]
        flatness = max(0.0, _FLAT_KURTOSIS - share @ along**4 / ((share @ along**2) ** 2 + 1e-300))
        direction = directions[:, -1] if skews[-1] / 2 > flatness**2 else axes[:, 0]
        options.append((masses[k] * max(skews[-1] / 2, flatness**2), k, direction))
    options = sorted(options, key=lambda option: -option[0])[:count]

    order = np.append(np.arange(len(masses)), [k for _, k, _ in options])
    weights, means, chols = mixture.weights[order], mixture.means[order], mixture.chols[order]
    for new, (_, k, direction) in enumerate(options, len(masses)):
        weights[[k, new]] /= 2
        means[[k, new]] += np.outer([_HALVES_APART, -_HALVES_APART], chols[k] @ direction)
        narrower = np.eye(dim) - np.outer(direction, direction) / 2
        chols[[k, new]] = chols[k] @ np.linalg.cholesky(narrower)
    return Mixture(weights, means, chols, mixture.dofs[order], mixture.transport)
