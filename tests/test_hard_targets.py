"""AdaptiveMH with default settings on modes, funnels, ridges and tails with exact answers."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from models import assert_mean, sample
from scipy import special, stats

import pymc_mhext as mh
from pymc_mhext.stats import Weight
from pymc_mhext.warmup import search

normal = stats.norm.logpdf
SCALES = np.geomspace(1e-6, 8, 2001)


def by_quadrature(grid, logp, event):
    """The event's probability, and log Z."""
    log_masses = logp + np.log(np.gradient(grid))
    return special.softmax(log_masses) @ event, special.logsumexp(log_masses)


def narrow_heavy_mode():
    rng = np.random.default_rng(1)
    modes = [(0.3, rng.normal(0, 2, 9), 1.0), (0.7, rng.normal(0, 2, 9), 0.5)]
    x = pm.Normal("x", 0, 3, shape=9)
    parts = [np.log(w) + pm.logp(pm.Normal.dist(m, s), x).sum() for w, m, s in modes]
    pm.Potential("likelihood", pt.logaddexp(*parts))
    log_z = [np.log(w) + normal(m, 0, np.hypot(s, 3)).sum() for w, m, s in modes]
    near = lambda p: np.linalg.norm(p["x"] - modes[1][1], axis=-1) < 3.5  # noqa: E731
    return near, special.softmax(log_z)[1], special.logsumexp(log_z)


def a_thousand_signs():
    pm.Normal("y", abs(pm.Normal("x", 0.7, 2, shape=10)), 0.2, observed=np.full(10, 3.0))
    x = np.linspace(-5, 5, 4001)
    share, _ = by_quadrature(x, normal(x, 0.7, 2) + normal(3, abs(x), 0.2), x < 0)
    return lambda p: (p["x"] < 0).mean(axis=-1), share, None


def prior_against_data():
    x = pm.StudentT("x", nu=4, mu=0, sigma=0.05, shape=2)
    pm.StudentT("y", nu=4, mu=x, sigma=0.05, observed=[0.1, -20])
    return lambda p: p["x"][..., 1] < -10, 0.5, None


def noisy_twins():
    rng = np.random.default_rng(0)
    solve = pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.array(rng.normal(x * x, 0.2)))
    pm.Normal("y", solve(pm.Normal("x", 1, 2)), 0.4, observed=6.0)
    x = np.linspace(-4, 4, 4001)
    logp = normal(x, 1, 2) + normal(6, x**2, np.hypot(0.2, 0.4))
    return lambda p: p["x"] < 0, *by_quadrature(x, logp, x < 0)


def product_in_a_box():
    pm.Normal("y", pm.Uniform("ab", 0.1, 10, shape=2).prod(), 0.002, observed=3.0)
    length = np.log(10 / 0.3)
    return lambda p: p["ab"][..., 0] < 1, np.log(1 / 0.3) / length, np.log(length / 9.9**2)


def turned_banana():
    turn = np.linalg.qr(np.random.default_rng(7).normal(size=(6, 6)))[0]
    z = turn @ pm.Flat("x", shape=6)
    pm.Potential("p", pm.logp(pm.Normal.dist(0, [1, 0.2, 1, 1, 1, 1]), z[1].inc(1 - z[0] ** 2)))
    return lambda p: abs(p["x"] @ turn[0]) > 2, 2 * stats.norm.sf(2), None


def autoregressive_funnel():
    y, t = np.random.default_rng(1).normal(size=12), np.arange(12)
    s = pm.Exponential("s", 1)
    x = pm.AR("x", [0.8], s, init_dist=pm.Normal.dist(0, s / 0.6), steps=11)
    pm.Normal("y", x, 1, observed=y)
    values, vectors = np.linalg.eigh(0.8 ** abs(t[:, None] - t) / 0.36)
    logp = normal(y @ vectors, 0, np.sqrt(1 + np.outer(SCALES**2, values))).sum(axis=1) - SCALES
    return lambda p: p["s"] < 0.02, *by_quadrature(SCALES, logp, SCALES < 0.02)


def cauchy_tails():
    pm.Cauchy("x", 0, 2, shape=3)
    return lambda p: (abs(p["x"]) > 100).mean(axis=-1), 2 * stats.cauchy.sf(50), 0.0


TARGETS = [
    narrow_heavy_mode,
    a_thousand_signs,
    prior_against_data,
    noisy_twins,
    product_in_a_box,
    turned_banana,
    autoregressive_funnel,
    cauchy_tails,
]


@cache
def run(target):
    with pm.Model() as model:
        answer = target()
    return model, sample(mh.AdaptiveMH(model=model), 1000, tune=1000, chains=4), *answer


def draws(idata):
    return {name: values.to_numpy() for name, values in idata.posterior.items()}


@pytest.mark.parametrize("target", TARGETS)
def test_a_default_run_is_right_and_clean(target):
    _, idata, event, probability, log_z = run(target)
    assert mh.report(idata).problems == []
    assert_mean(event(draws(idata)), probability)
    if log_z is not None:
        estimate, error = mh.log_evidence(idata)
        assert abs(estimate - log_z) < 4.5 * error


def test_the_evidence_is_refused_among_more_modes_than_the_fit_holds():
    with pytest.raises(ValueError, match="weights are unreliable"):
        mh.log_evidence(run(a_thousand_signs)[1])


def test_the_evidence_counts_mass_that_only_other_moves_reached():
    idata = run(narrow_heavy_mode)[1].copy(deep=True)
    before = mh.log_evidence(idata)
    [weights] = (v.values for name, v in idata.sample_stats.items() if name.endswith("weights"))
    weights[:, ::50, Weight.LOG_OF_STATE] = np.inf
    after = mh.log_evidence(idata)
    assert after.estimate - before.estimate == pytest.approx(0.02, abs=0.002)
    assert after.standard_error > 0.02


def test_weights_with_a_heavy_tail_are_a_problem():
    idata = run(narrow_heavy_mode)[1].copy(deep=True)
    [weights] = (v.values for name, v in idata.sample_stats.items() if name.endswith("weights"))
    ranks = np.random.default_rng(0).permutation(4000).reshape(4, 1000) + 0.5
    weights[..., Weight.LOG_SUM] = weights[..., Weight.LOG_LARGEST] = -1.2 * np.log(ranks)
    assert any("heavy tail" in problem for problem in mh.report(idata).problems)


def test_a_search_cut_short_names_the_cap_and_the_advice_works():
    model, _, event, probability, _ = run(narrow_heavy_mode)
    capped = sample(mh.AdaptiveMH(model=model, max_tuning_calls=4000), 1000, tune=1000, chains=4)
    assert any("max_tuning_calls cut short" in problem for problem in mh.report(capped).problems)
    raised = sample(mh.AdaptiveMH(model=model, max_tuning_calls=10**5), 1000, tune=1000, chains=4)
    assert mh.report(raised).ok
    assert_mean(event(draws(raised)), probability)


def test_a_start_loses_no_mode_that_its_run_held():
    """Needles in a black box, which no search would find."""
    rng = np.random.default_rng(0)
    centres, shares = rng.normal(0, 20, (4, 7)), np.array([0.01, 0.25, 0.25, 0.49])

    def log_density(x):
        return np.array(np.logaddexp.reduce(np.log(shares) - ((x - centres) ** 2).sum(axis=1) * 50))

    with pm.Model():
        density = pytensor.wrap_py([pt.dvector], [pt.dscalar])(log_density)
        pm.Potential("density", density(pm.Flat("x", shape=7)))
        held = rng.normal(centres[rng.choice(4, (2, 1000), p=shares)], 0.1)
        step = mh.AdaptiveMH(start=xr.Dataset({"x": (("chain", "draw", "i"), held)}))
    x = sample(step, 2000, tune=1000, chains=2).posterior["x"].to_numpy()
    for centre, share in zip(centres, shares, strict=True):
        assert_mean(np.linalg.norm(x - centre, axis=-1) < 1, share)


def test_tempering_finds_the_summit_that_climbs_miss(monkeypatch):
    with pm.Model() as model:
        turn = np.linalg.qr(np.random.default_rng(7).normal(size=(6, 6)))[0]
        z = turn @ pm.Normal("x", 0, 10, shape=6) - 3
        pm.Potential("rugged", (60 * pt.cos(2 * np.pi * z) - 8 * z**2).sum())

    def at_the_summit():
        x = sample(mh.AdaptiveMH(model=model), 100).posterior["x"].to_numpy()
        return (abs(x @ turn.T - 3) < 0.5).all(axis=-1).mean()

    assert at_the_summit() > 0.9
    monkeypatch.setattr(search.ModeSearch, "_anneal", lambda *_: None)
    assert at_the_summit() == 0
