"""Gaussian process regression about a quadratic trend (Rasmussen and Williams, 2006, ch. 2 and 5).

The kernel is 1 / (1 + r**2), which needs no exponential. Its metric is a whole matrix, chosen by
restricted maximum likelihood, so it finds the few directions in which a ridge bends. Scikit-learn
has neither a trend nor such a metric, and its predictions cannot be called from compiled code.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.lapack import dpotri
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from pymc_mhext.arrays import Floats, Matrix
from pymc_mhext.native.numerics import dot, helper
from pymc_mhext.native.routine import Pair

_FIRST_LENGTH, _FIRST_LOG_NOISE = 5.0, -14.0  # The length is in radii of the points' cloud.
_LOG_NOISE_RANGE = (-25.0, 0.0)  # Of the variance, beside the kernel's. Less would be rounding.
_LOG_METRIC_RANGE = (-14.0, 3.0)
_TREND_PRECISION = 1e-7  # Beside the kernel's: all but none, yet any points give a solution.
_SETTLED = 1e-3  # A relative gain in that likelihood which is not worth another step.
_EVALUATIONS = 15  # Of the likelihood, in each fit. The next fit goes on from where this ends.
_TUNING_POINTS = 300  # Beyond those that the trend uses up. The cost grows with the cube.
_NOISE_UNIT = 3.0  # Of the log noise, which gives the optimiser slopes of like size.
_LINE_EVALUATIONS = 5
_FOLDS = 5
_ISOTROPY = 0.02  # The precision of the metric's log eigenvalues, for each squared dimension.


class Hyperparameters(NamedTuple):
    """The matrix logarithm of the kernel's metric, and the log variance of a unit of noise."""

    log_metric: Floats
    log_noise: float

    @classmethod
    def first(cls, dim: int) -> Hyperparameters:
        return cls(-np.log(dim * _FIRST_LENGTH**2) * np.eye(dim), _FIRST_LOG_NOISE)

    def moved(self, old_from_new: Floats) -> Hyperparameters:
        """The same metric, for points that this matrix takes to those that it was for."""
        _, lengths, axes = np.linalg.svd(self.root @ old_from_new)
        scales = np.clip(2 * np.log(lengths), *_LOG_METRIC_RANGE)
        return self._replace(log_metric=(axes.T * scales) @ axes)

    @property
    def root(self) -> Floats:
        """A matrix whose product with a point makes the metric Euclidean."""
        values, vectors = np.linalg.eigh(self.log_metric)
        return np.ascontiguousarray((vectors * np.exp(values / 2)).T)


class ProcessArrays(NamedTuple):
    """A ``GaussianProcess`` for compiled code."""

    trends: Matrix
    root: Matrix
    nodes: Matrix  # A row for each dimension, which lets the sums use vector instructions.
    weights: Matrix
    kernel: Floats  # Room for its value at each node.


@dataclass(frozen=True)
class GaussianProcess:
    """The posterior mean, as a function of points that are about standard normal.

    That is the first row of ``trends`` and ``weights``. Each further row is how the mean would
    change if one fold of the data were left out. Their spread is a jackknife estimate of the error,
    whose cost is linear in the number of points, where the posterior variance's is quadratic.
    """

    hyperparameters: Hyperparameters
    points: Floats
    trends: Floats  # The coefficients of ``quadratic_terms``.
    weights: Floats

    @cached_property
    def arrays(self) -> ProcessArrays:
        root, room = self.hyperparameters.root, np.empty(len(self.points))
        return ProcessArrays(self.trends, root, root @ self.points.T, self.weights, room)


def tune_process(
    points: Floats, values: Floats, noise: Floats, start: Hyperparameters
) -> Hyperparameters:
    """Improve the hyperparameters, on the first few hundred rows."""
    dim = points.shape[1]
    rows = slice(count_terms(dim) + _TUNING_POINTS)
    found = minimize(
        _loss,
        np.append(start.log_metric, start.log_noise / _NOISE_UNIT),
        args=(points[rows], values[rows], noise[rows]),
        method="L-BFGS-B",
        jac=True,
        bounds=[(None, None)] * dim**2 + [np.divide(_LOG_NOISE_RANGE, _NOISE_UNIT)],
        options={"maxfun": _EVALUATIONS, "maxls": _LINE_EVALUATIONS, "ftol": _SETTLED},
    )
    scales, axes, log_noise = _unravel(found.x, dim)
    return Hyperparameters((axes * scales) @ axes.T, log_noise)


def fit_process(
    points: Floats, values: Floats, noise: Floats, given: Hyperparameters
) -> GaussianProcess:
    """Regress values whose errors have standard deviations in proportion to ``noise``."""
    fit = _solve(points, values, noise, given.root, given.log_noise)
    precision, known = _precision(fit)
    # Leaving values out is the same as moving them to where the others would predict them.
    shifts = np.zeros((_FOLDS, len(points)))
    for k, shift in enumerate(shifts):
        fold = slice(k, None, _FOLDS)
        shift[fold] = np.linalg.solve(precision[fold, fold], fit.weights[fold])
    trends = np.vstack([fit.trend, _backward(fit.terms_chol, (shifts @ known).T).T])
    weights = np.vstack([fit.weights, shifts @ precision])
    return GaussianProcess(given, points, np.ascontiguousarray(trends), weights)


def misfit(points: Floats, values: Floats, noise: Floats, given: Hyperparameters) -> float:
    """Minus the log restricted likelihood, by which views of the same values can be compared."""
    return _solve(points, values, noise, given.root, given.log_noise).loss


def count_terms(dim: int) -> int:
    """How many coefficients a quadratic has."""
    return (dim + 1) * (dim + 2) // 2


def quadratic_terms(points: Floats) -> Floats:
    """For each row: one, the elements, and their products in the order that ``quadratic`` reads."""
    first, second = np.tril_indices(points.shape[1])
    return np.hstack([np.ones((len(points), 1)), points, points[:, first] * points[:, second]])


@helper
def quadratic(coefficients: Floats, point: Floats) -> float:
    """The product of the coefficients with a point's ``quadratic_terms``."""
    total, start = coefficients[0], 1 + len(point)
    for i in range(len(point)):
        total += point[i] * (coefficients[1 + i] + dot(coefficients[start:], point, i + 1))
        start += i + 1
    return total


@helper
def predict(process: ProcessArrays, point: Floats) -> Pair:
    """The posterior mean at a point, and its standard error."""
    trends, root, nodes, weights, kernel = process
    for k in range(len(kernel)):
        kernel[k] = 1.0
    for i in range(len(point)):
        coordinate, row = dot(root[i], point, len(point)), nodes[i]
        for k in range(len(kernel)):
            kernel[k] += (row[k] - coordinate) ** 2
    for k in range(len(kernel)):
        kernel[k] = 1 / kernel[k]
    mean = variance = 0.0
    for i in range(len(weights)):
        value = quadratic(trends[i], point) + dot(weights[i], kernel, len(kernel))
        mean, variance = (mean, variance + value**2) if i else (value, 0.0)
    return mean, math.sqrt(variance)


class _Solution(NamedTuple):
    kernel: Floats
    chol: Floats  # Of the kernel matrix with its noise.
    terms: Floats  # The trend's, after solving by that factor,
    terms_chol: Floats  # and the factor of their Gram matrix.
    trend: Floats
    weights: Floats
    squares: float  # Of the whitened residuals.

    @property
    def freedom(self) -> int:
        return max(len(self.weights) - len(self.trend), 1)

    @property
    def loss(self) -> float:
        """Minus the log restricted likelihood, at the kernel's best variance."""
        diagonals = np.append(np.diag(self.chol), np.diag(self.terms_chol))
        return self.freedom / 2 * np.log(self.squares) + np.log(abs(diagonals)).sum()


def _solve(
    points: Floats, values: Floats, noise: Floats, root: Floats, log_noise: float
) -> _Solution:
    """Generalised least squares for the trend, and the kernel's weights for what it leaves."""
    nodes = points @ root.T
    kernel = 1 / (1 + cdist(nodes, nodes, "sqeuclidean"))
    covariance = kernel.copy()
    covariance[np.diag_indices(len(noise))] += np.exp(log_noise) * noise**2
    chol = cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
    white = _forward(chol, np.column_stack([quadratic_terms(points), values]))
    terms, target = white[:, :-1], white[:, -1]
    # By QR, since the terms' Gram matrix would square a condition number that is already large.
    ridge = np.sqrt(_TREND_PRECISION) * np.eye(terms.shape[1], white.shape[1])
    upper = np.linalg.qr(np.vstack([white, ridge]), mode="r")
    terms_chol = upper[:-1, :-1].T
    trend = _backward(terms_chol, upper[:-1, -1])
    weights = _backward(chol, target - terms @ trend)
    return _Solution(kernel, chol, terms, terms_chol, trend, weights, upper[-1, -1] ** 2 + 1e-300)


def _precision(fit: _Solution) -> tuple[Floats, Floats]:
    """The matrix that turns values into weights, and a root of what the trend takes from it."""
    precision = dpotri(fit.chol, lower=1)[0]
    precision += np.tril(precision, -1).T
    known = _backward(fit.chol, _forward(fit.terms_chol, fit.terms.T).T)
    precision -= known @ known.T
    return precision, known


def _loss(flat: Floats, points: Floats, values: Floats, noise: Floats) -> tuple[float, Floats]:
    """Minus the log posterior of the hyperparameters, for each residual, and its gradient."""
    dim = points.shape[1]
    scales, axes, log_noise = _unravel(flat, dim)
    fit = _solve(points, values, noise, (axes * np.exp(scales / 2)).T, log_noise)
    free, unevenness = fit.freedom, scales - scales.mean()
    precision = _ISOTROPY * dim**2
    loss = fit.loss + precision * (unevenness**2).sum() / 2

    # Twice the loss's derivative in each entry of the covariance matrix.
    slopes = _precision(fit)[0]
    slopes -= np.outer(fit.weights, fit.weights * (free / fit.squares))
    by_noise = np.diag(slopes) @ noise**2 * np.exp(log_noise) / 2
    slopes *= fit.kernel
    slopes *= fit.kernel
    turned = points @ axes
    by_metric = turned.T @ slopes @ turned - (turned.T * slopes.sum(axis=1)) @ turned
    # The derivative of a matrix exponential, on its own axes (Daleckii and Krein).
    half_gaps = np.maximum(abs(scales[:, None] - scales) / 2, 1e-9)
    by_metric *= np.exp((scales[:, None] + scales) / 2) * np.sinh(half_gaps) / half_gaps
    by_metric += np.diag(precision * unevenness)
    return loss / free, np.append(axes @ by_metric @ axes.T, _NOISE_UNIT * by_noise) / free


def _unravel(flat: Floats, dim: int) -> tuple[Floats, Floats, float]:
    """The log metric's eigenvalues and eigenvectors, and the log noise."""
    scales, axes = np.linalg.eigh(flat[:-1].reshape(dim, dim))
    return np.clip(scales, *_LOG_METRIC_RANGE), axes, _NOISE_UNIT * flat[-1]


def _forward(chol: Floats, right: Floats) -> Floats:
    return solve_triangular(chol, right, lower=True, check_finite=False)


def _backward(chol: Floats, right: Floats) -> Floats:
    return solve_triangular(chol, right, lower=True, trans=1, check_finite=False)
