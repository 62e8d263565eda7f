"""Whole runs of pm.sample, against answers known by algebra or quadrature."""

import runpy
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from models import (
    Written,
    assert_mean,
    assert_moments,
    black_box,
    gamma,
    log_normal_pdf,
    nested,
    normal,
    pair,
    sample,
)
from scipy import special, stats

import pymc_mhext as mh


def log_normal_walk(x):
    return pm.LogNormal.dist(pt.log(x), 0.5)


def draws_and_acceptance(step, name, draws=10_000, **options):
    idata = sample(step, draws, tune=1000, **options)
    return idata.posterior[name], idata.sample_stats[f"{step.name}_acceptance"]


@pytest.mark.parametrize(
    ("kind", "options", "start", "acceptance"),
    [
        (mh.IndependentMH, {"proposal": pm.Normal.dist(1, 0.5**0.5)}, 3, 0.4109),
        (mh.RandomWalkMH, {"scale": 0.1**0.5}, 5, 0.6361),
        (mh.RandomWalkMH, {"proposal": log_normal_walk}, 1, 0.5625),
    ],
    ids=["independence", "normal walk", "log-normal walk"],
)
def test_gamma(kind, options, start, acceptance, caplog):
    step = kind(model=gamma(), **options)
    theta, accepted = draws_and_acceptance(step, "theta", 100_000, initvals={"theta": start})
    assert_moments(theta, 0.84615, 0.25512)
    assert_mean(accepted, acceptance)
    assert step.name not in caplog.text


def test_gamma_with_the_proposal_that_fails_is_reported(caplog):
    step = mh.IndependentMH(proposal=stats.norm(3, 0.5**0.5), model=gamma())
    _, accepted = draws_and_acceptance(step, "theta", 100_000, initvals={"theta": 3})
    assert_mean(accepted, 0.0044)
    assert caplog.text.count("hardly moved") == 1
    assert "unlike the posterior" in caplog.text


def test_gamma_without_the_hastings_term_is_another_gamma():
    step = mh.RandomWalkMH(proposal=log_normal_walk, symmetric=True, check=False, model=gamma())
    assert_moments(draws_and_acceptance(step, "theta")[0], 10 / 13, 10**0.5 / 13)


def test_logistic_regression():
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "logistic_regression.py")
    step = mh.RandomWalkMH(scale=0.55, jitter=False, model=example["build_model"]())
    idata = sample(step, 50_000, tune=10_000)
    intercept, slope = idata.posterior["intercept"], idata.posterior["slope"]
    assert_mean(idata.sample_stats[f"{step.name}_acceptance"], 0.6287)
    assert_moments(intercept, 0.14157, 0.67579)
    assert_moments(slope, 2.01950, 0.78301)
    # So rare an event may not occur at all, which leaves no standard error to estimate.
    assert (slope > 0).mean() > 0.999
    probability = special.expit(intercept + slope)
    assert_mean(probability, 0.8626)
    assert_mean(probability < 0.6083, 0.025)
    assert_mean(probability > 0.9885, 0.025)


def test_independence_proposal_off_centre():
    step = mh.IndependentMH(proposal=stats.norm(1, 2), model=normal())
    assert_moments(draws_and_acceptance(step, "x")[0], 0, 1)


def test_acceptance_of_a_normal_walk():
    assert_mean(draws_and_acceptance(mh.RandomWalkMH(scale=2.4, model=normal()), "x")[1], 0.4423)


@pytest.mark.parametrize("space", ["natural", "unconstrained"])
def test_walk_in_each_space(space):
    with pm.Model():
        pm.Gamma("g", alpha=3, beta=2)
        step = mh.RandomWalkMH(scale=1.5, space=space)
    assert_moments(draws_and_acceptance(step, "g")[0], 1.5, 0.75**0.5)


def test_autoregressive_proposal():
    model = black_box(lambda x: log_normal_pdf(1, x, 1))
    step = mh.RandomWalkMH(proposal=lambda x: pm.Normal.dist(0.8 * x, 0.6), model=model)
    assert_moments(draws_and_acceptance(step, "x")[0], 0.5, 0.5**0.5)


@pytest.mark.parametrize(
    "options",
    [{}, {"proposal": Written(lambda rng, x: rng.normal(x, 1.5)), "symmetric": True}],
    ids=["tuned", "hand-written"],
)
def test_noisy_likelihood(options):
    noise = np.random.default_rng(1)
    model = black_box(lambda x: log_normal_pdf(1, x, 1) + noise.normal(-(1.5**2) / 2, 1.5))
    x, _ = draws_and_acceptance(mh.RandomWalkMH(model=model, **options), "x")
    assert_moments(x, 0.5, 0.5**0.5)
    assert (
        np.mean(np.diff(x) ** 2) > 0.05
    )  # WarmupResult must not mistake noise for too wide a step.


@pytest.mark.parametrize("blocked", [True, False])
def test_bound_that_depends_on_a_parent(blocked):
    step = mh.RandomWalkMH(scale={"x": 4, "y": 1}, blocked=blocked, model=nested())
    posterior = sample(step, 10_000).posterior
    assert_mean(posterior["x"], 0)
    assert_mean(posterior["y"], 1.5065)


def test_one_step_for_each_coordinate():
    posterior = sample(mh.RandomWalkMH(blocked=False, model=pair()), 10_000).posterior
    assert_mean(posterior["a"] * posterior["b"], 0.9)
    assert_mean((posterior["a"] - posterior["b"]) ** 2, 2 * (1 - 0.9))


def test_proposal_that_misses_part_of_the_support():
    with gamma(), pytest.raises(ValueError, match=r"'theta'.*zero density"):
        mh.IndependentMH(proposal=stats.uniform(0, 1))


def test_misspelt_name_lists_the_valid_ones():
    with pair(), pytest.raises(ValueError, match=r"'c'.*'a', 'b'"):
        mh.IndependentMH(proposal={"a": stats.norm(), "c": stats.norm()})
