"""The recipes, run from their page, against exact answers."""

import re
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from models import assert_mean, assert_moments
from scipy import special, stats

import pymc_mhext as mh

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


@pytest.fixture(scope="module")
def page():
    names = {"__name__": "__main__"}
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pm, "sample", partial(pm.sample, random_seed=1, **quiet))
        for snippet in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S):
            exec(snippet, names)
    return names


def assert_matches_grid(draws, grids, logp):
    weights = special.softmax(logp)
    for own, grid in zip(draws, grids, strict=True):
        mean = np.sum(weights * grid)
        assert_moments(own, mean, np.sqrt(np.sum(weights * (grid - mean) ** 2)))


@pytest.mark.parametrize("name", ["gibbs", "mala", "rankings", "two_modes", "shares", "laplace"])
def test_each_run_is_clean(page, name):
    assert mh.report(page[name]).problems == []


def test_gibbs(page):
    mu, tau = np.meshgrid(np.linspace(0, 7, 400), np.linspace(1e-3, 4, 400))
    logp = stats.norm.logpdf(mu, 0, 10) + stats.gamma.logpdf(tau, 2)
    logp += stats.norm.logpdf(page["y"][:, None, None], mu, tau**-0.5).sum(axis=0)
    run = page["gibbs"]
    assert_matches_grid([run.posterior["mu"], run.posterior["tau"]], [mu, tau], logp)
    assert (mh.report(run).acceptance["acceptance"] == 1).all()


def test_mala(page):
    design, run = page["design"], page["mala"]
    cov = np.linalg.inv(design.T @ design + np.eye(50))
    for i, mean in enumerate(cov @ design.T @ page["response"]):
        assert_moments(run.posterior["beta"][..., i], mean, cov[i, i] ** 0.5)
    assert mh.report(run).acceptance["acceptance"].item() == pytest.approx(0.57, abs=0.08)


def test_swap(page):
    orders = np.array(list(permutations(range(5))))
    draws = np.moveaxis(page["rankings"].posterior["rank"].values, -1, 0)
    assert_matches_grid(draws, orders.T, -0.4 * abs(orders - np.arange(5)).sum(axis=1))


def test_small_steps_and_long_jumps(page):
    x = page["two_modes"].posterior["x"]
    assert_mean(x > 0, 0.7)
    assert_moments(abs(x), 5, 0.5)


def test_simplex(page):
    exact = stats.dirichlet([31, 21, 10, 2])
    for i in range(4):
        assert_moments(
            page["shares"].posterior["w"][..., i], exact.mean()[i], exact.var()[i] ** 0.5
        )


def test_laplace(page):
    axis = np.linspace(-4, 4, 401)
    a, b = np.meshgrid(axis, axis)
    chance = special.expit(a + b * page["dose"][:, None, None])
    logp = stats.binom.logpmf(page["cured"][:, None, None], 10, chance).sum(axis=0)
    logp += stats.norm.logpdf([a, b], 0, 2.5).sum(axis=0)
    run = page["laplace"]
    assert_matches_grid(np.moveaxis(run.posterior["b"].values, -1, 0), [a, b], logp)
    estimate, error = mh.log_evidence(run)[:2]
    assert abs(estimate - special.logsumexp(logp) - 2 * np.log(0.02)) < 5 * error
