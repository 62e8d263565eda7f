"""A variable that never moved is a problem, unless it is certain."""

from functools import cache, partial

import numpy as np
import pymc as pm
import pytest
from reader_runs import draws_only, sample
from scipy import signal

import pymc_mhext as mh
from pymc_mhext.stats import Stillness
from pymc_mhext.steps.certainty import judge_stillness


def certain(log_density, states, frozen, integers, seed=0, budget=50_000):
    size = np.arange(states.shape[1])
    rng = np.random.default_rng(seed)
    found = judge_stillness(log_density, states, size < frozen, size < integers, rng, budget)
    return found == Stillness.CERTAIN


def with_integers(values, continuous):
    return np.c_[np.tile(values, (len(continuous), 1)), continuous].astype(float)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("gap", "links", "tightness"), [(20, 1, 1), (1e6, 1, 1), (20, 8, 1e-3)])
def test_an_integer_that_others_hold_in_place_is_not_certain(gap, links, tightness, seed):
    def log_density(s):
        chained = ((np.diff(s[:, 1:]) / tightness) ** 2).sum(axis=1)
        return -((s[:, 1] - gap * s[:, 0]) ** 2 + chained) / 2

    noise = np.random.default_rng(seed).normal(size=(32, links)) * [1, *[tightness] * (links - 1)]
    assert not certain(log_density, with_integers([2], 2 * gap + noise.cumsum(1)), 1, 1, seed)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("log_odds", "expected"), [(2, False), (9, True), (500, True)])
def test_the_verdict_follows_the_marginal_odds(log_odds, expected, seed):
    def log_density(s):
        return -log_odds * abs(s[:, 0]) - ((s[:, 1:] - 0.5 * s[:, :1]) ** 2).sum(axis=1) / 2

    states = with_integers([0], np.random.default_rng(seed).normal(size=(32, 3)))
    assert certain(log_density, states, 1, 1, seed) == expected
    assert not certain(log_density, states, 1, 1, seed, budget=100)


def test_a_spike_is_not_certain_for_being_tall():
    def log_density(s):
        sd = np.where(s[:, 0] == 1, 1.0, 1e-6)
        return np.where(np.isin(s[:, 0], [0, 1]), -np.log(sd) - (s[:, 1] / sd) ** 2 / 2, -np.inf)

    spike = 1e-6 * np.random.default_rng(0).normal(size=(32, 1))
    assert not certain(log_density, with_integers([0], spike), 1, 1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("penalty", [100.0, np.inf])
@pytest.mark.parametrize(("signal", "expected"), [(0, False), (30, True)])
def test_indicators_with_a_fixed_sum(penalty, signal, expected, seed):
    def log_density(s):
        logp = np.where(s.sum(axis=1) == 3, 0, -penalty) + signal * s[:, :3].sum(axis=1)
        return np.where(np.isin(s, [0, 1]).all(axis=1), logp, -np.inf)

    states = np.tile(np.arange(8) < 3, (32, 1)).astype(float)
    assert certain(log_density, states, 8, 8, seed) == expected


@cache
def coupled():
    """``gap`` ties the integer to x, and ``noise`` blurs an observation of it."""
    with pm.Model() as model:
        k = pm.Poisson("k", 2)
        pm.Normal("x", pm.Data("gap", 20.0) * k, 1)
        pm.Normal("y", k, pm.Data("noise", 100.0), observed=2)
        pm.Deterministic("fixed", 0 * k + 7)
    return model


def run(gap, noise, apart=False, **options):
    with coupled():
        pm.set_data({"gap": gap, "noise": noise})
        step = [mh.RandomWalkMH("k"), mh.RandomWalkMH("x")] if apart else mh.RandomWalkMH()
        return sample(step, 2000, tune=500, quiet=False, progressbar=False, **options)


@pytest.mark.parametrize("apart", [False, True])
def test_a_stuck_integer_is_a_problem_and_a_certain_one_is_none(apart, caplog):
    idata = run(0.1, 0.05, apart)
    verdict = mh.report(idata)
    assert verdict.ok
    assert "k never moved, and is certain" in verdict.notes[0]
    assert "never moved" not in caplog.text
    assert mh.report(idata.isel(draw=slice(None, None, 2), missing_dims="ignore"), "k").ok

    verdict = mh.report(run(20.0, 100.0, apart, initvals={"k": 3, "x": 60.0}))
    assert any(text.startswith("k never moved in any chain") for text in verdict.problems)
    assert "times as long" not in str(verdict)


def test_one_element_of_an_array_that_moves():
    with pm.Model():
        k = pm.Poisson("k", 2, shape=3)
        pm.Normal("x", pm.Data("gap", 0.1) * k[1], 1)
        pm.Normal("y", k[1], pm.Data("noise", 0.05), observed=2)
        step = mh.RandomWalkMH()
        assert mh.report(sample(step, 3000)).ok
        pm.set_data({"gap": 20.0, "noise": 100.0})
        verdict = mh.report(sample(step, 3000, initvals={"k": [2, 3, 2], "x": 60.0}))
    assert verdict.problems[0].startswith("k[1] never moved, though another value")


@pytest.mark.parametrize("seed", range(5))
def test_a_tall_but_narrow_rival_does_not_make_an_element_stuck(seed):
    def log_density(s, narrow):
        sd = np.where(s[:, 0] == 1, narrow, 1.0)
        logp = -(((s[:, 1] - 9 * narrow * s[:, 0]) / sd) ** 2) / 2
        return np.where(np.isin(s[:, 0], [0, 1]), logp, -np.inf)

    rng, first = np.random.default_rng(seed), np.array([True, False])
    states = with_integers([0], np.sort(rng.normal(size=32))[::-1, None])
    for narrow, stuck in [(1.0, True), (1e-3, False)]:
        density = partial(log_density, narrow=narrow)
        found = judge_stillness(density, states, first, first, rng, 50_000, whole=False)
        assert (found == Stillness.STUCK) == stuck


def test_pymcs_gibbs_steps_alone():
    with pm.Model():
        pm.Bernoulli("b", 0.3)
        pm.Bernoulli("stuck", 1.0)
        idata = sample(pm.BinaryGibbsMetropolis(pm.modelcontext(None).free_RVs), 600)
        table = mh.compare({"gibbs": None}, draws=100, tune=10, chains=2, cores=1)
    assert mh.report(idata, "b").ok
    assert "Every draw of stuck is the same" in mh.report(idata).problems[0]
    assert np.isnan(table.acceptance.item())


def labels(rng, odds):
    """Sticky labels, which are 1 with probabilities from near a half to next to never."""
    latent = signal.lfilter([0.8], [1, -0.6], rng.normal(size=(4, 1000, len(odds))), axis=1)
    return (latent > odds).astype(int)


def test_hundreds_of_labels_fit_on_a_screen_and_the_rare_ones_fail_no_run():
    rng = np.random.default_rng(0)
    z = labels(rng, np.linspace(0, 6, 500))
    z[0, 100:130, -1] = 1  # One long excursion, which gives an R-hat of 1.03.
    draws = {"z": z, "mu": rng.normal(size=(4, 1000, 2))}
    verdict = mh.report(draws_only(**draws))
    assert verdict.ok
    lines = str(verdict).splitlines()
    assert len(lines) < 15
    assert [line.split()[0] for line in lines if line.startswith(("mu", "z"))] == [
        "mu[0]",
        "mu[1]",
        "z",
    ]

    z[:2, :, 300:], z[2:, :, 300:] = 0, 1
    draws["mu"][0] += 1
    text = str(mh.report(draws_only(z=z[..., 280:], mu=draws["mu"])))
    assert "200 of the 220 in z: each is stuck" in text
    assert "disagree about mu[" in text
