"""Second moments from short, autocorrelated chains."""

import numpy as np
from scipy.linalg import solve_triangular

from pymc_mhext.arrays import Floats

_BATCHES = 25


def autocorrelation_times(states: Floats) -> Floats:
    """For each column, by how much autocorrelation inflates the variance of its mean.

    A rough figure from batch means, for steering the tuning. ArviZ gives the one to report.
    """
    length = max(1, len(states) // _BATCHES)
    used = states[len(states) % length :]
    batch_means = used.reshape(-1, length, states.shape[1]).mean(axis=1)
    variance = used.var(axis=0)
    varies = variance > (1e-12 * abs(used[0])) ** 2
    ratio = batch_means.var(axis=0) / np.where(varies, variance, 1.0)
    # The ratio saturates at one as the time approaches the length of a batch.
    times = length * ratio / np.maximum(1 - ratio, 1 / _BATCHES)
    return np.where(varies, np.maximum(times, 1.0), len(states))


def effective_size(states: Floats) -> float:
    """About how many independent draws the states are worth, for a typical column."""
    return len(states) / float(np.median(autocorrelation_times(states)))


def regularised_root(states: Floats, size: float, previous: Floats) -> Floats:
    """The Cholesky factor of the states' covariance, shrunk towards an earlier one."""
    white = solve_triangular(previous, (states - states.mean(axis=0)).T, lower=True)
    return previous @ shrunk_root(white @ white.T / len(states), size)


def shrunk_root(covariance: Floats, size: float) -> Floats:
    """Shrink a covariance from ``size`` independent draws towards the identity, and factor it.

    The variances are trusted sooner than the correlations, which are kept to the extent that they
    stand out from sampling noise.
    """
    count = len(covariance)
    variances = np.diag(covariance)
    trust = size / (size + 2)
    scales = np.sqrt(trust * variances + (1 - trust) * np.minimum(1.0, 100 * variances + 0.01))
    correlation = covariance / np.sqrt(np.outer(variances, variances) + 1e-300)
    np.fill_diagonal(correlation, 0.0)
    signal = (correlation**2).sum()
    noise = (((1 - correlation**2) ** 2).sum() - count) / size
    kept = np.clip(1 - noise / (signal + 1e-300), 0.0, 1 - 1 / (size + 2) ** 2)
    return scales[:, None] * np.linalg.cholesky(kept * correlation + np.eye(count))
