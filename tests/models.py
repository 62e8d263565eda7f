"""Models with known answers. Each new graph takes seconds to compile, so the tests share these."""

from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import stats

from pymc_mhext.target import Layout, Target

GAMMA = stats.gamma(11, scale=1 / 13)
WEIGHTS = np.array([2.0, 3.0, 5.0])
MEANS = np.arange(6.0).reshape(2, 3) / 5


@cache
def gamma():
    with pm.Model() as model:
        pm.Gamma("theta", alpha=11, beta=13)
    return model


@cache
def normal():
    with pm.Model() as model:
        pm.Normal("x", 0, 1)
    return model


@cache
def count():
    with pm.Model() as model:
        pm.Poisson("k", 2)
    return model


@cache
def pair():
    """A bivariate normal with correlation 0.9."""
    with pm.Model() as model:
        pm.Normal("b", 0.9 * pm.Normal("a", 0, 1), np.sqrt(1 - 0.9**2))
    return model


@cache
def matrix():
    with pm.Model() as model:
        pm.Normal("m", MEANS, 1)
    return model


@cache
def simplex():
    with pm.Model() as model:
        pm.Dirichlet("w", WEIGHTS)
    return model


@cache
def nested():
    """The second variable's bound, and so its transform, depends on the first."""
    with pm.Model() as model:
        pm.TruncatedNormal("y", 0, 1, lower=pm.Uniform("x", -5, 5))
    return model


@cache
def mixed():
    """An angle, binary variables, and counts with a fixed sum."""
    with pm.Model() as model:
        pm.VonMises("angle", 3.0, 1.0)
        pm.Bernoulli("bits", [0.2, 0.7])
        pm.Multinomial("cells", 12, WEIGHTS / 10)
    return model


def exact_draws(model, rng, size):
    """Independent draws from one of the models above, made without PyMC."""
    a, x = rng.normal(size=size), rng.uniform(-5, 5, size)
    return {
        gamma: lambda: {"theta": GAMMA.rvs(size, random_state=rng)},
        normal: lambda: {"x": a},
        count: lambda: {"k": rng.poisson(2, size)},
        pair: lambda: {"a": a, "b": rng.normal(0.9 * a, np.sqrt(1 - 0.9**2))},
        matrix: lambda: {"m": rng.normal(MEANS, 1, (size, 2, 3))},
        simplex: lambda: {"w": rng.dirichlet(WEIGHTS, size)},
        nested: lambda: {"x": x, "y": stats.truncnorm.rvs(x, np.inf, random_state=rng)},
        mixed: lambda: {
            "angle": rng.vonmises(3.0, 1.0, size),
            "bits": rng.random((size, 2)) < [0.2, 0.7],
            "cells": rng.multinomial(12, WEIGHTS / 10, size),
        },
    }[model]()


@cache
def target(model, space="natural"):
    """The compiled density of all of a model's variables."""
    return Target(Layout(model(), model().free_RVs, space))


def black_box(log_likelihood):
    """A standard normal prior on ``x``, and a likelihood in Python. All share one graph."""
    with pm.Model() as model:
        op = pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])(log_likelihood)
        pm.Potential("likelihood", op(pm.Normal("x", 0, 1)))
    return model


def sample(step, draws=200, **options):
    """``pm.sample`` on the model of a step, or of a list of steps."""
    first = step[0] if isinstance(step, list) else getattr(step, "methods", [step])[0]
    defaults = {"tune": 200, "chains": 1, "cores": 1, "random_seed": 1, "progressbar": False}
    defaults |= {"model": first.model, "compute_convergence_checks": False}
    return pm.sample(draws, step=step, **defaults | options)


def walk_by_hand(step, draws, *, tune=0, start=None, seed=1):
    """One chain's points and statistics, for tests to which ``pm.sample`` would add only time."""
    step.setup_chain(np.random.default_rng(seed), tune, draws)
    point, points, statistics = start or step.model.initial_point(), [], []
    for _ in range(tune + draws):
        point, [row] = step.step(point)
        points.append(point)
        statistics.append(row)
    return {name: np.array([p[name] for p in points[tune:]]) for name in point}, statistics[tune:]


def assert_mean(draws, expected):
    """Within five Monte Carlo standard errors."""
    draws = np.atleast_2d(np.asarray(draws, dtype=float))
    error = float(az.mcse(draws, method="mean"))
    assert abs(draws.mean() - expected) < 5 * error, f"{draws.mean()} ± {error}, not {expected}"


def assert_moments(draws, mean, sd):
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, sd**2)


class Written:
    """A hand-written proposal from its two functions."""

    def __init__(self, sample, logpdf=None):
        self.sample, self.logpdf = sample, logpdf


def log_normal_pdf(x, mean, sd):
    return -(((x - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))


LOG_NORMAL_WALK = Written(
    lambda rng, x: x * np.exp(0.5 * rng.normal(size=np.shape(x))),
    lambda y, x: log_normal_pdf(np.log(y), np.log(x), 0.5) - np.log(y),
)
