"""Weighted samples of a posterior, and pooling them into one of a manageable size."""

from dataclasses import dataclass

import numpy as np

from pymc_mhext.arrays import Floats

_POINTS, _POINTS_AN_ELEMENT = 1500, 80  # In a pool. More would slow the fit and hardly better it.


@dataclass(frozen=True)
class Sample:
    """Points from the posterior, which together are worth ``ess`` independent draws."""

    points: Floats
    weights: Floats  # They sum to one.
    ess: float
    logps: Floats | None = None  # The target's log density at each point, where it is known.

    @classmethod
    def of_draws(cls, points: Floats, ess: float) -> Sample:
        return cls(points, np.full(len(points), 1 / len(points)), ess)

    @classmethod
    def of_candidates(cls, points: Floats, log_weights: Floats, logqs: Floats) -> Sample:
        """Importance weights, truncated as Ionides (2008) does, so that no one decides the fit."""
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
    ess = sum(sample.ess for sample in samples)
    known = [sample for sample in samples if sample.logps is not None]
    if sum(sample.ess for sample in known) > 0.7 * ess:
        samples, ess = known, sum(sample.ess for sample in known)
    points = np.concatenate([sample.points for sample in samples])
    weights = np.concatenate([sample.weights * sample.ess / ess for sample in samples])
    # Light points survive in proportion to their weight, which keeps the sample unbiased.
    most = _POINTS + _POINTS_AN_ELEMENT * points.shape[1]
    floor = (1 if len(points) > most else 0.1) / most
    survives = np.diff(
        np.floor(np.cumsum(np.minimum(weights / floor, 1)) + rng.random()), prepend=0
    )
    weights = np.maximum(weights, floor)[survives > 0]
    weights /= weights.sum()
    logps = np.concatenate([s.logps for s in known])[survives > 0] if samples is known else None
    return Sample(points[survives > 0], weights, min(ess, 1 / (weights @ weights)), logps)
