"""Finding the directions along which a sample bends, by projection pursuit (Friedman, 1987).

A triangular map unbends a ridge only where one element leads it. These directions make that so.
"""

import numpy as np
from scipy.optimize import minimize

from pymc_mhext.approximation.mixture import cholesky_from_qr
from pymc_mhext.arrays import Floats, Matrix

_MOST_DIRECTIONS = 4
_STARTS = 4  # For each direction, from the axes of the third moments.
_LEAST_BEND = 0.08  # The share of some direction's variance that a bend must explain,
_OVER_CHANCE = 8.0  # plus this many times what chance would.


def align_bends(points: Matrix, weights: Floats, ess: float) -> tuple[Floats, Matrix] | None:
    """A centre and a whitening matrix whose first rows lead the bends, if there are any."""
    centre = weights @ points
    whiten = np.linalg.inv(cholesky_from_qr(np.sqrt(weights)[:, None] * (points - centre)))
    white, dim = (points - centre) @ whiten.T, len(centre)
    leading: list[Floats] = []
    bent: list[Floats] = []
    rest = np.eye(dim)  # Its rows span the directions that are neither.
    while len(rest) > 1 and len(leading) < _MOST_DIRECTIONS:
        unexplained, direction, follower = _strongest_bend(white @ rest.T, weights)
        if not 1 - unexplained > _LEAST_BEND + _OVER_CHANCE * dim / ess:
            break
        turned = np.linalg.qr(np.column_stack([direction, follower]), mode="complete")[0].T @ rest
        leading.append(turned[0])
        bent.append(turned[1])
        rest = turned[2:]
    return (centre, np.vstack([*leading, *bent, rest]) @ whiten) if leading else None


def _strongest_bend(white: Matrix, weights: Floats) -> tuple[float, Floats, Floats]:
    """The direction whose square best predicts another, that other, and the variance left in it."""
    weighted = white.T * weights

    def log_unexplained(vector: Floats) -> tuple[float, Floats]:
        direction = vector / (length := np.linalg.norm(vector))
        t = white @ direction
        pull, fourth = weighted @ t**2, weighted @ (t**2 * t)
        skew = pull @ direction
        variance = fourth @ direction - 1 - skew**2  # Of the square, apart from its linear part.
        left = max(float(variance + skew**2 - pull @ pull), 1e-300)
        gradient = 4 * (fourth - weighted @ (t * (white @ pull))) / left
        gradient -= (4 * fourth - 6 * skew * pull) / variance
        return float(np.log(left / variance)), (
            gradient - direction * (gradient @ direction)
        ) / length

    moments = np.array([(weighted * column) @ white for column in white.T]).reshape(
        len(weighted), -1
    )
    axes = np.linalg.eigh(moments @ moments.T)[1].T[-_STARTS:]
    starts = sorted(axes, key=lambda axis: log_unexplained(axis)[0])[:2]
    fits = [minimize(log_unexplained, axis, jac=True, method="L-BFGS-B") for axis in starts]
    best = min(fits, key=lambda fit: fit.fun)
    direction = best.x / np.linalg.norm(best.x)
    return float(np.exp(best.fun)), direction, weighted @ (white @ direction) ** 2
