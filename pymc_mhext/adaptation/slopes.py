"""Fitting a normal distribution to the density's slopes, where there are too few draws for moments.

For a normal target the fit is exact from any states that span the space, however autocorrelated.
Moments would need far more independent draws than the covariance has entries.
"""

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.proposals.mixture import lower_root

_NUDGE = 0.02  # In standard deviations.
_NUMBERS_AT_ONCE = 2**18


def measure_slopes(chain: Chain, states: Floats, root: Floats) -> Floats:
    """At each state, the slope along each column of ``root``. A row has NaN if a probe failed."""
    nudges = np.vstack([np.zeros(len(root)), _NUDGE * root.T])
    heights = []
    for batch in np.array_split(
        states, min(len(states), 1 + len(states) * nudges.size // _NUMBERS_AT_ONCE)
    ):
        points = (batch[:, None] + nudges).reshape(-1, states.shape[1])
        heights.append(chain.evaluate(points).sum(axis=1).reshape(len(batch), -1))
    found = np.concatenate(heights)
    found[~np.isfinite(found)] = np.nan
    return (found[:, 1:] - found[:, :1]) / _NUDGE


def match_slopes(points: Floats, slopes: Floats, root: Floats) -> tuple[Floats, Floats]:
    """The mean and Cholesky factor that minimise the Fisher divergence, starting from ``root``.

    The covariance is the geometric mean of the points' covariance and the slopes' inverse one.
    """
    centre, pull = points.mean(axis=0), slopes.mean(axis=0)
    white = np.linalg.solve(root, (points - centre).T).T
    # Where the states say nothing, this leaves the earlier fit as it was.
    prior = np.eye(len(root)) * 0.05
    spread, steepness = (rows.T @ rows + prior for rows in (white, slopes - pull))
    factor = np.linalg.cholesky(spread)
    values, vectors = np.linalg.eigh(factor.T @ steepness @ factor)
    white_root = factor @ vectors * np.maximum(values, 1e-12 * values[-1]) ** -0.25
    step = white_root.T @ pull  # Newton's, in standard deviations.
    step /= max(1.0, np.linalg.norm(step) / np.sqrt(len(step)))
    directions = (root @ white_root).T
    return centre + step @ directions, lower_root(directions)
