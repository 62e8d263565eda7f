"""Fitting a normal to the density's gradients, by score matching (Hyvärinen, 2005).

For a normal target the fit is exact from any states that span the space, however autocorrelated.
Moments would need far more independent draws than the covariance has entries.
"""

import numpy as np

from pymc_mhext.approximation.bfgs import Density
from pymc_mhext.approximation.mixture import cholesky_from_qr
from pymc_mhext.arrays import Floats

_NUDGE = 0.02  # In standard deviations.
_NUMBERS_AT_ONCE = 2**18


def measure_gradients(density: Density, states: Floats, chol: Floats) -> Floats:
    """At each state, the slope along each column of ``chol``. A row has NaN if a probe failed."""
    nudges = np.vstack([np.zeros(len(chol)), _NUDGE * chol.T])
    logps = []
    for batch in np.array_split(
        states, min(len(states), 1 + len(states) * nudges.size // _NUMBERS_AT_ONCE)
    ):
        points = (batch[:, None] + nudges).reshape(-1, states.shape[1])
        logps.append(density(points).reshape(len(batch), -1))
    found = np.concatenate(logps)
    found[~np.isfinite(found)] = np.nan
    return (found[:, 1:] - found[:, :1]) / _NUDGE


def match_scores(points: Floats, gradients: Floats, chol: Floats) -> tuple[Floats, Floats]:
    """The mean and Cholesky factor that minimise the Fisher divergence, starting from ``chol``.

    The covariance is the geometric mean of the points' covariance and the gradients' inverse one.
    """
    centre, pull = points.mean(axis=0), gradients.mean(axis=0)
    white = np.linalg.solve(chol, (points - centre).T).T
    # Where the states say nothing, this leaves the earlier fit as it was.
    prior = np.eye(len(chol)) * 0.05
    spread, steepness = (rows.T @ rows + prior for rows in (white, gradients - pull))
    factor = np.linalg.cholesky(spread)
    values, vectors = np.linalg.eigh(factor.T @ steepness @ factor)
    white_chol = factor @ vectors * np.maximum(values, 1e-12 * values[-1]) ** -0.25
    step = white_chol.T @ pull  # Newton's, in standard deviations.
    step /= max(1.0, np.linalg.norm(step) / np.sqrt(len(step)))
    directions = (chol @ white_chol).T
    return centre + step @ directions, cholesky_from_qr(directions)
