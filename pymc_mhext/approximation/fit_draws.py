"""A mixture for the draws of an earlier run, from nothing, which leaves none of their modes out."""

import warnings
from contextlib import suppress

import numpy as np
from scipy.cluster.vq import kmeans2

from pymc_mhext.approximation.mixture import Mixture, blend
from pymc_mhext.approximation.mixture_em import by_moments, one_thread, refit
from pymc_mhext.approximation.sample import Sample

_CLUSTERS = (4, 16, 96)
_FEWEST_POINTS = 4  # Distinct ones, in a cluster.
_UNCOVERED = 3.0  # The gain in log density for which a cluster gets its own component.


def fit_draws(sample: Sample) -> Mixture:
    """Split components while that helps. Then add one for each cluster that is still left out.

    Splitting alone passes over a light mode far away, and stalls among many equal ones.
    """
    mixture, count = by_moments(sample), 0
    with one_thread(), np.errstate(all="ignore"):
        while len(mixture.weights) > count:
            count, mixture = len(mixture.weights), refit(mixture, sample)[0]
        for clusters in _CLUSTERS:
            if parts := _left_out(mixture, sample, clusters):
                rest = max(1 - sum(share for share, _ in parts), 1 / len(sample.points))
                larger = blend((rest, mixture.linearised), *parts)
                mixture = refit(larger, sample, transport=False)[0]
    return mixture


def _left_out(mixture: Mixture, sample: Sample, clusters: int) -> list[tuple[float, Mixture]]:
    """The share and a component of each cluster that the mixture gives far too little density."""
    points, parts = sample.points, []
    if clusters * _FEWEST_POINTS > len(np.unique(points, axis=0)):
        return []
    with warnings.catch_warnings(action="ignore"):  # Of an empty cluster.
        labels = kmeans2(points / points.std(axis=0), clusters, minit="++", rng=0)[1]
    logqs = mixture.logpdf(points)
    for label in np.unique(labels):
        own, share = np.unique(points[labels == label], axis=0), np.mean(labels == label)
        if len(own) < _FEWEST_POINTS:
            continue
        with suppress(np.linalg.LinAlgError):
            # One half judges what the other has fitted, or few points would always win.
            half = by_moments(Sample.of_draws(own[::2], len(own) / 2))
            gain = np.median(half.logpdf(own[1::2])) - np.median(logqs[labels == label])
            if gain + np.log(share) > _UNCOVERED:
                parts.append((share, by_moments(Sample.of_draws(own, len(own)))))
    return parts
