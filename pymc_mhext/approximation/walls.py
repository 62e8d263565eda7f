"""Where a likelihood is zero or undefined, as a product of a few logistic regressions."""

import math

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from pymc_mhext.approximation.gaussian_process import quadratic, quadratic_terms
from pymc_mhext.arrays import Flags, Floats, Matrix
from pymc_mhext.native.numerics import helper

_WALLS, _WALL_EVALUATIONS = 4, 100
_WALL_PRECISION, _BEND_PRECISION = 0.002, 0.3  # Of the coefficients. Most walls are flat.
_WALL_MARGIN = 1.0  # In log odds. Doubt counts as inside: a wasted call is better than hidden mass.


def fit_walls(white: Floats, inside: Flags) -> Floats:
    """A few quadratics, each the log odds of being on the right side of one wall."""
    usable = np.isfinite(white).all(axis=1)
    white, inside, dim = white[usable], inside[usable], white.shape[1]
    terms = quadratic_terms(white)
    walls = np.zeros((min(_WALLS, int((~inside).sum())), terms.shape[1]))
    if not len(walls):
        return walls
    # At first each faces the outside point that the others explain least.
    outward = white[~inside] / np.linalg.norm(white[~inside], axis=1, keepdims=True)
    facing = [outward.mean(axis=0)]
    for wall in walls:
        facing.append(outward[(outward @ np.transpose(facing)).max(axis=1).argmin()])
        wall[0], wall[1 : dim + 1] = 2.0, -facing[-1]
    ridge = np.where(np.arange(terms.shape[1]) > dim, _BEND_PRECISION, _WALL_PRECISION)

    def loss(flat: Floats) -> tuple[float, Floats]:
        walls = flat.reshape(-1, len(ridge))
        log_odds = walls @ terms.T
        log_inside = np.minimum(log_expit(log_odds).sum(axis=0), -1e-12)
        fit = np.where(inside, log_inside, np.log(-np.expm1(log_inside))).sum()
        slopes = np.where(inside, 1.0, -1 / np.expm1(-log_inside)) * expit(-log_odds)
        return (ridge * walls**2).sum() / 2 - fit, (ridge * walls - slopes @ terms).ravel()

    options = {"maxfun": _WALL_EVALUATIONS}
    return minimize(loss, walls.ravel(), method="L-BFGS-B", jac=True, options=options).x.reshape(
        walls.shape
    )


@helper
def log_chance_inside(walls: Matrix, white: Floats) -> float:
    """That a point is on the right side of every wall."""
    total = 0.0
    for k in range(len(walls)):
        log_odds = quadratic(walls[k], white) + _WALL_MARGIN
        total += min(log_odds, 0.0) - math.log1p(math.exp(-abs(log_odds)))
    return total
