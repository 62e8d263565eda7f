"""Floors on AdaptiveMH's effective draws for each likelihood call, tuning included.

A tolerance in the chain's own standard errors gets looser as the sampler gets worse, so these are
what notice a lost move or a poorer fit. Each floor is about half the least that several seeds gave.
"""

import logging
import re

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from models import sample

import pymc_mhext as mh
from benchmarks import models as benchmarks


def in_python(log_density, size):
    with pm.Model() as model:
        op = pytensor.wrap_py([pt.dvector], [pt.dscalar])(lambda x: np.asarray(log_density(x)))
        pm.Potential("density", op(pm.Flat("x", shape=size)))
    return model


def weak_hierarchy():
    y = np.random.default_rng(0).normal(0, 1.1, 12)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z", 0, pm.HalfNormal("t", 2), shape=12), 1, observed=y)
    return model


def changepoint():
    counts = np.random.default_rng(1).poisson(np.where(np.arange(60) < 25, 3.0, 1.5))
    with pm.Model() as model:
        rates, change = pm.Exponential("rates", 0.5, shape=2), pm.DiscreteUniform("change", 0, 59)
        pm.Poisson("y", pt.where(np.arange(60) < change, rates[0], rates[1]), observed=counts)
    return model


def saturation():
    dose = np.linspace(0.1, 2, 12)
    y = np.random.default_rng(2).normal(3 * dose / (2.5 + dose), 0.1)
    with pm.Model() as model:
        top, half = pm.Uniform("top", 0, 20), pm.Uniform("half", 0, 20)
        pm.Normal("y", top * dose / (half + dose), 0.1, observed=y)
    return model


def two_modes(x):
    return np.logaddexp(-((x - 3) ** 2).sum() / 2, -((x + 2) ** 2).sum() * 2 + 1)


FLOORS = {
    "skewed": (benchmarks.skewed, 50),
    "logistic": (benchmarks.small_logistic, 55),
    "collinear": (benchmarks.collinear, 37),
    "autoregression": (benchmarks.autoregression, 120),
    "latent Gaussian process": (benchmarks.latent_gp, 4.5),
    "weak hierarchy": (weak_hierarchy, 8),
    "changepoint": (changepoint, 35),
    "saturation": (saturation, 30),
    "banana": (lambda: in_python(lambda x: -(x[0] ** 2 + 9 * (x[1] - x[0] ** 2) ** 2) / 2, 2), 310),
    "two modes": (lambda: in_python(two_modes, 2), 370),
    "heavy tails": (lambda: in_python(lambda x: -2.5 * np.log1p(x**2 / 4).sum(), 7), 85),
    "log gammas": (
        lambda: in_python(lambda x: (2 * x.cumsum() - np.exp(x.cumsum())).sum(), 7),
        155,
    ),
}


def efficiency(build, seed, caplog):
    """The least bulk or tail ESS for each thousand calls, in two chains of 2,000 draws."""
    caplog.clear()
    with caplog.at_level(logging.INFO, "pymc"):
        idata = sample(mh.AdaptiveMH(model=build()), 2000, tune=1000, chains=2, random_seed=seed)
    tuning = re.search(r"Tuning made ([\d,]+) likelihood calls", caplog.text)[1]
    calls = int(tuning.replace(",", ""))
    calls += mh.report(idata).acceptance["proposed"].sum()
    sizes = [az.ess(idata, method=method).to_dataset() for method in ("bulk", "tail")]
    return 1000 * min(float(size.min()) for each in sizes for size in each.values()) / calls


@pytest.mark.parametrize(("build", "floor"), FLOORS.values(), ids=FLOORS)
def test_effective_draws_for_each_call(build, floor, caplog):
    assert efficiency(build, 1, caplog) > floor
