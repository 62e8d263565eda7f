"""Fitting a mixture of Student-t distributions to weighted points, by expectation-maximisation."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import gammaln
from threadpoolctl import ThreadpoolController

from pymc_mhext.approximation.covariance import james_stein_factor, shrinkage_cholesky
from pymc_mhext.approximation.fit_transport import fit_transport
from pymc_mhext.approximation.mixture import Mixture, blend, cholesky_from_qr
from pymc_mhext.approximation.transport import TriangularMap
from pymc_mhext.arrays import Floats

_DOFS = np.array([3.0, 4.5, 7.0, 12.0, 25.0])
_ITERATIONS = 6
_SPLITS = 2
_MOST_POINTS = 1500
_MOST_COMPONENTS = 64
_WORTH_A_COMPONENT = 0.012  # In mean log density. Each component slows every transition.
_FOR_A_COVARIANCE = 3  # Effective draws for each element.
_HALVES_APART = 0.7  # In standard deviations. With half the variance each, the whole keeps its own.
_DEFENCE = 0.09
_CAUTION = 0.4
_LARGEST_SHORTFALL = 4.0


_thread_pools = cache(ThreadpoolController)


def one_thread() -> AbstractContextManager:
    """On such small matrices BLAS threads only cost time, and their number changes the rounding."""
    return _thread_pools().limit(limits=1, user_api="blas")


@dataclass(frozen=True)
class Sample:
    """Points from the posterior, which together are worth ``ess`` independent draws."""

    points: Floats
    weights: Floats  # They sum to one.
    ess: float
    logps: Floats | None = None  # The target's log density at each point, where it is known.

    @classmethod
    def of_draws(cls, points: Floats, size: float) -> "Sample":
        return cls(points, np.full(len(points), 1 / len(points)), size)

    @classmethod
    def of_candidates(cls, points: Floats, log_weights: Floats, logqs: Floats) -> "Sample":
        """Importance weights, truncated so that no single candidate decides the fit."""
        possible = log_weights > -np.inf
        points, log_weights, logqs = points[possible], log_weights[possible], logqs[possible]
        if not len(points):
            return cls(points, log_weights, 0.0)
        weights = np.exp(log_weights - log_weights.max())
        weights = np.minimum(weights, weights.mean() * np.sqrt(len(weights)))
        weights /= weights.sum()
        return cls(points, weights, 1 / (weights @ weights), log_weights + logqs)


def pool(samples: list[Sample], rng: np.random.Generator) -> Sample:
    """One sample of a manageable number of points, in which each counts by its effective size."""
    size = sum(sample.ess for sample in samples)
    known = [sample for sample in samples if sample.logps is not None]
    if sum(sample.ess for sample in known) > 0.7 * size:
        samples, size = known, sum(sample.ess for sample in known)
    points = np.concatenate([sample.points for sample in samples])
    weights = np.concatenate([sample.weights * sample.ess / size for sample in samples])
    # Light points survive in proportion to their weight, which keeps the sample unbiased.
    most = _MOST_POINTS + 80 * points.shape[1]
    floor = (1 if len(points) > most else 0.1) / most
    survives = np.diff(
        np.floor(np.cumsum(np.minimum(weights / floor, 1)) + rng.random()), prepend=0
    )
    weights = np.maximum(weights, floor)[survives > 0]
    weights /= weights.sum()
    logps = np.concatenate([s.logps for s in known])[survives > 0] if samples is known else None
    return Sample(points[survives > 0], weights, min(size, 1 / (weights @ weights)), logps)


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
    size = sample.points.shape[1]
    if transport:
        new = fit_transport(sample.points, sample.weights, sample.ess)
        if new.conditioners and new.conditioners[:1] != mixture.transport.conditioners[:1]:
            # The old components described the bends that this map takes out.
            mixture = replace(single_component(np.zeros(size), np.eye(size)), transport=new)
        else:
            mixture = mixture.under(new)
    images, log_jacobians = mixture.transport.apply(sample.points)
    logps = None if sample.logps is None else sample.logps - log_jacobians
    sample = replace(sample, points=images, logps=logps)
    mixture, score = _maximise(mixture, sample)
    # Akaike's penalty, for one component's parameters.
    penalty = (size * (size + 3) / 2 + 2) / sample.ess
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


def with_defensive_components(mixture: Mixture, modes: Mixture | None = None) -> Mixture:
    """Add wide, heavy-tailed components, which bound the weights where the fit is too light."""
    size, transport = mixture.means.shape[1], mixture.transport
    cover = modes or _overall(mixture)
    wider = (1 + 1.5 / np.sqrt(1 + size)) * cover.chols
    cover = replace(cover, chols=wider, dofs=np.full(len(cover.dofs), 4.0), untransformed=True)
    parts = [(1 - _DEFENCE, mixture), (_DEFENCE, cover)]
    if transport.shaping.any():
        # In many dimensions a Student-t seldom goes far along any one, and these need it most.
        chol = np.where(transport.shaping, 1.9, 1.0)[:, None] * mixture.total_chol
        parts.append((_DEFENCE, single_component(mixture.mean, chol, 12.0)))
    return blend(*parts)


def _overall(mixture: Mixture) -> Mixture:
    """One linearised component that spans the whole mixture."""
    if not mixture.transport.conditioners:
        return single_component(mixture.linearised.mean, mixture.linearised.total_chol)
    noise = np.random.default_rng(0).standard_normal((1000, len(mixture.mean)))
    points = mixture.transport.apply(mixture.mean + noise @ mixture.total_chol.T, inverse=True)[0]
    centre = points.mean(axis=0)
    return single_component(centre, cholesky_from_qr(points - centre) / np.sqrt(len(points)))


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
        weights = weights * np.exp(_CAUTION * np.minimum(shortfall, _LARGEST_SHORTFALL))
        score -= np.log(weights.sum()) / _CAUTION
        weights /= weights.sum()
    return white, distances, responsibilities * (weights / totals), float(score)


def _maximise(anchor: Mixture, sample: Sample) -> tuple[Mixture, float]:
    """Iterate from the anchor, which also serves as a prior for components with few points."""
    mixture, size = anchor, sample.points.shape[1]
    white, distances, responsibilities, score = _expect(mixture, sample)
    for iteration in range(_ITERATIONS):
        dofs = mixture.dofs[:, None]
        precision_weights = responsibilities * (dofs + size) / (dofs + distances)
        masses, totals = (
            responsibilities.sum(axis=1) + 1e-300,
            precision_weights.sum(axis=1) + 1e-300,
        )
        counts = masses * sample.ess
        centres = (precision_weights[:, None] @ white)[:, 0] / totals[:, None]
        centred, trust = white - centres[:, None], (counts / (counts + 2))[:, None, None]
        scatters = (centred.mT * (precision_weights / totals[:, None])[:, None]) @ centred
        scatters = trust * scatters + (1 - trust) * np.eye(size)
        centres *= trust[:, 0] * np.array(
            [james_stein_factor(c, 1 / n) for c, n in zip(centres, counts, strict=True)]
        )
        chols = [
            shrinkage_cholesky(s, count + 2) for s, count in zip(scatters, counts, strict=True)
        ]
        weights = counts + 5 * anchor.weights  # A mode that went unvisited is not lost.
        mixture = Mixture(
            weights / weights.sum(),
            anchor.means + (anchor.chols @ centres[:, :, None])[..., 0],
            anchor.chols @ np.array(chols),
            mixture.dofs,
            mixture.transport,
        )
        previous = score
        _, distances, responsibilities, score = _expect(mixture, sample)
        if iteration == 0 and sample.ess > 50:
            mixture = _choose_dofs(mixture, distances, responsibilities)
            _, distances, responsibilities, score = _expect(mixture, sample)
        elif score < previous + _WORTH_A_COMPONENT / 8:
            break
    return mixture, score


def _choose_dofs(mixture: Mixture, distances: Floats, responsibilities: Floats) -> Mixture:
    """For each component, the degrees of freedom that fit its distances best."""
    size, grid = mixture.means.shape[1], _DOFS[:, None]
    # Heavier tails need a smaller scale to cover the same bulk.
    scales = (1 + 1.2 / mixture.dofs) / (1 + 1.2 / grid)
    decay = (np.log1p(distances / (grid * scales)[..., None]) * responsibilities).sum(axis=-1)
    shape = gammaln((grid + size) / 2) - gammaln(grid / 2) - size / 2 * np.log(grid * scales)
    best = (shape * responsibilities.sum(axis=1) - (grid + size) / 2 * decay).argmax(axis=0)
    stretch = np.sqrt(scales[best, np.arange(len(best))])[:, None, None]
    return replace(mixture, chols=mixture.chols * stretch, dofs=_DOFS[best])


def _split(mixture: Mixture, sample: Sample, count: int) -> Mixture:
    """Halve the components whose points are least normal, along the direction where they are."""
    white, distances, responsibilities, _ = _expect(mixture, sample)
    size, masses = white.shape[-1], responsibilities.sum(axis=1) + 1e-300
    responsibilities = responsibilities / masses[:, None]
    # Skew, a bend and a funnel all show in how the spread changes along some direction.
    tamed = white / np.sqrt(1 + distances / (4 * size + 8))[..., None]
    tamed -= responsibilities[:, None] @ tamed
    options = []
    for k, (points, share) in enumerate(zip(tamed, responsibilities, strict=True)):
        weighted = points.T * share
        moments = np.array([(weighted * column) @ points for column in points.T]).reshape(size, -1)
        skews, directions = np.linalg.eigh(moments @ moments.T)
        # Two equal modes have no skew, but their fourth moment is low.
        _, axes = np.linalg.eigh((weighted * (points**2).sum(axis=1)) @ points)
        along = points @ axes[:, 0]
        flatness = max(0.0, 2.2 - share @ along**4 / ((share @ along**2) ** 2 + 1e-300))
        direction = directions[:, -1] if skews[-1] / 2 > flatness**2 else axes[:, 0]
        options.append((masses[k] * max(skews[-1] / 2, flatness**2), k, direction))
    options = sorted(options, key=lambda option: -option[0])[:count]

    order = np.append(np.arange(len(masses)), [k for _, k, _ in options])
    weights, means, chols = mixture.weights[order], mixture.means[order], mixture.chols[order]
    for new, (_, k, direction) in enumerate(options, len(masses)):
        weights[[k, new]] /= 2
        means[[k, new]] += np.outer([_HALVES_APART, -_HALVES_APART], chols[k] @ direction)
        narrower = np.eye(size) - np.outer(direction, direction) / 2
        chols[[k, new]] = chols[k] @ np.linalg.cholesky(narrower)
    return Mixture(weights, means, chols, mixture.dofs[order], mixture.transport)
