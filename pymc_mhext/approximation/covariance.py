"""Second moments from short, autocorrelated chains."""

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.linalg import solve_triangular

from pymc_mhext.arrays import Floats

_LOCAL_ESCAPE = 0.02  # About how often a local move frees a state that is stuck.
_NUMBERS_AT_ONCE = 2**17  # The transforms take ten times the memory of their input.


def autocorrelation_times(states: Floats) -> Floats:
    """For each column, by how much autocorrelation inflates the variance of its mean.

    A quick figure for steering the tuning. ArviZ gives the one to report.
    """
    count = len(states)
    if states.size > _NUMBERS_AT_ONCE and states.shape[1] > 1:
        return np.concatenate(
            [autocorrelation_times(half) for half in np.array_split(states, 2, 1)]
        )
    centred = (states - states.mean(axis=0)).T
    length = next_fast_len(count + count // 2, real=True)
    spectrum = rfft(centred / (abs(centred).max(axis=1, keepdims=True) + 1e-300), length)
    covariances = irfft(spectrum.real**2 + spectrum.imag**2, length)[:, : max(2, count // 2)]
    correlations = covariances[:, 1:] / (covariances[:, :1] + 1e-300)
    # Sum each column's correlations until they first sink into their own noise.
    clear = np.logical_and.accumulate(correlations > 1 / np.sqrt(count), axis=1)
    times = 1 + 2 * (correlations * clear).sum(axis=1)
    return np.where((states != states[0]).any(axis=0), times, count)


def independence_time(points: Floats, log_weights: Floats, share: float) -> float:
    """The longest autocorrelation time of a chain whose moves are mostly these candidates' kind.

    A state that is left with probability a is repeated, which inflates its part of any variance
    by 2 / a - 1. The weights give each a, with much less noise than the chain's own history.
    """
    order = np.argsort(log_weights)
    points, weights = points[order], np.exp(log_weights[order] - log_weights.max())
    heavier = np.arange(len(weights))[::-1]
    leaving = (np.cumsum(weights) / (weights + 1e-300) + heavier) / len(weights)
    repeats = 2 / (share * leaving + _LOCAL_ESCAPE) - 1
    points, repeats, weights = (array[weights > 0] for array in (points, repeats, weights))
    squares = (points - np.average(points, axis=0, weights=weights)) ** 2
    variances = np.average(squares, axis=0, weights=weights)
    parts = weights[:, None] * np.minimum(squares, 6 * variances)
    return float((repeats @ parts / (parts.sum(axis=0) + 1e-300)).max())


def effective_size(states: Floats) -> float:
    """About how many independent draws the states are worth, for a typical column."""
    return len(states) / float(np.median(autocorrelation_times(states)))


def regularised_cholesky(states: Floats, ess: float, previous: Floats) -> Floats:
    """The Cholesky factor of the states' covariance, shrunk towards an earlier one."""
    white = solve_triangular(previous, (states - states.mean(axis=0)).T, lower=True)
    return previous @ shrinkage_cholesky(white @ white.T / len(states), ess)


def james_stein_factor(estimates: Floats, noise: float) -> Floats:
    """How much of each estimate to keep, if all should be zero and each has this variance."""
    squares = estimates**2 + 1e-300
    # James and Stein's factor for them all, unless one is clear on its own.
    return np.maximum(1 - noise * np.minimum(0.8 / squares.mean(), 4 / squares), 0.0)


def shrinkage_cholesky(covariance: Floats, ess: float) -> Floats:
    """Shrink a covariance from ``ess`` independent draws towards the identity, and factor it.

    Variances and correlations are each kept to the extent that they stand out from sampling noise.
    """
    count = len(covariance)
    variances = np.diag(covariance)
    trust = ess / (ess + 2)
    scales = np.sqrt(trust * variances + (1 - trust) * np.minimum(1.0, 100 * variances + 0.01))
    scales **= james_stein_factor(np.log(scales), 0.5 / ess)
    correlation = covariance / np.sqrt(np.outer(variances, variances) + 1e-300)
    np.fill_diagonal(correlation, 0.0)
    signal = (correlation**2).sum()
    noise = (((1 - correlation**2) ** 2).sum() - count) / ess
    kept = np.clip(1 - noise / (signal + 1e-300), 0.0, 1 - 1 / (ess + 2) ** 2)
    return scales[:, None] * np.linalg.cholesky(kept * correlation + np.eye(count))


def independence_loss(log_targets: Floats, log_proposals: Floats) -> float:
    """The autocorrelation time of an independence chain, less one.

    The arguments are log weights, which make one sample stand for the target or for the proposal.
    """
    p, q = (np.exp(w - np.logaddexp.reduce(w)) for w in (log_targets, log_proposals))
    if not (alive := p > 0).any():
        return 2 / _LOCAL_ESCAPE
    leaving = np.fmin(q, np.outer(q[alive] / p[alive], p)).sum(axis=1)
    return float(2 * p[alive] @ (1 / (leaving + _LOCAL_ESCAPE) - 1 / (1 + _LOCAL_ESCAPE)))
