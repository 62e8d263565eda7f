"""The benchmarks' models, on simulated data. Each call builds a new one."""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def logistic_data(rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    design = (rng.normal(size=(rows, size)) + rng.normal(size=(rows, 1))) / np.sqrt(2)
    return design, rng.logistic(size=rows) < design @ rng.normal(size=size) / np.sqrt(size)


def small_logistic(in_python: bool = False) -> pm.Model:
    """An intercept, a slope and twenty rows."""
    x = np.linspace(-2.5, 2.5, 20)
    y = np.random.default_rng(1).logistic(size=20) < 1.5 * x

    @pytensor.wrap_py(itypes=[pt.dscalar, pt.dscalar], otypes=[pt.dscalar])
    def log_likelihood(intercept: np.ndarray, slope: np.ndarray) -> np.ndarray:
        return np.array(-np.logaddexp(0, (1 - 2 * y) * (intercept + slope * x)).sum())

    with pm.Model() as model:
        intercept, slope = pm.Normal("intercept", 0, 2.5), pm.Normal("slope", 0, 2.5)
        if in_python:
            pm.Potential("y", log_likelihood(intercept, slope))
        else:
            pm.Bernoulli("y", logit_p=intercept + slope * x, observed=y)
    return model


def logistic(rows: int, size: int) -> pm.Model:
    """Correlated predictors."""
    design, y = logistic_data(rows, size)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=design @ pm.Normal("beta", 0, 2.5, shape=size), observed=y)
    return model


def skewed() -> pm.Model:
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[0, 2, 1])
    return model


def collinear() -> pm.Model:
    """Six nearly equal predictors, on scales from 0.01 to 1,000."""
    rng = np.random.default_rng(2)
    scales = 10.0 ** np.arange(-2, 4)
    design = (rng.normal(size=(200, 1)) + 0.05 * rng.normal(size=(200, 6))) * scales
    y = design @ (rng.normal(size=6) / scales) + rng.normal(size=200)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 1000, shape=6)
        pm.Normal("y", design @ beta, pm.HalfNormal("sigma", 5), observed=y)
    return model


def autoregression() -> pm.Model:
    """Three lags and Student-t noise."""
    rng, y = np.random.default_rng(3), np.zeros(300)
    for t in range(3, len(y)):
        y[t] = 0.2 + y[t - 3 : t] @ [-0.2, 0.3, 0.7] + 0.5 * rng.standard_t(5)
    lags = np.lib.stride_tricks.sliding_window_view(y[:-1], 3)
    with pm.Model() as model:
        mean = pm.Normal("level", 0, 5) + lags @ pm.Normal("weights", 0, 1, shape=3)
        pm.StudentT("y", nu=5, mu=mean, sigma=pm.HalfNormal("sigma", 2), observed=y[3:])
    return model


def latent_gp() -> pm.Model:
    """Eleven counts from a Gaussian process: a curved ridge in thirteen dimensions."""
    x = np.linspace(-10, 10, 11)
    counts = np.random.default_rng(4).poisson(np.exp(3 + 1.3 * np.sin(x / 3)))
    with pm.Model() as model:
        length, height = pm.Gamma("length", 20, 4), pm.HalfNormal("height", 2)
        cov = height**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * length**2)) + 1e-8 * np.eye(11)
        latent = pt.linalg.cholesky(cov) @ pm.Normal("z", shape=11)
        pm.Poisson("y", pt.exp(latent), observed=counts)
    return model


def hierarchical(size: int, centred: bool = False) -> pm.Model:
    """Group means from ten rows each, and three shared parameters."""
    rng, groups = np.random.default_rng(5), np.arange(size - 3).repeat(10)
    y = rng.normal(1, 1, size - 3)[groups] + 1.5 * rng.normal(size=len(groups))
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2)
        if centred:
            means = pm.Normal("means", mu, tau, shape=size - 3)
        else:
            means = mu + tau * pm.Normal("z", shape=size - 3)
        pm.Normal("y", means[groups], pm.HalfNormal("sigma", 2), observed=y)
    return model


POSTERIORS: dict[str, Callable[[], pm.Model]] = {
    "Poisson rate, 1 parameter": skewed,
    "logistic, 2 parameters": small_logistic,
    "autoregression, 5 parameters": autoregression,
    "collinear regression, 7 parameters": collinear,
    "logistic, 10 parameters, 1,000 rows": lambda: logistic(1000, 10),
    "latent Gaussian process, 13 parameters": latent_gp,
}
