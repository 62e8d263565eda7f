"""AdaptiveMH with default settings on hard targets, its budget, and fits to earlier runs."""

import logging
from functools import cache

import arviz as az
import models
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from models import GAMMA, assert_mean, assert_moments, black_box, gamma, sample, walk_by_hand
from scipy import stats

import pymc_mhext as mh


def draws_of(model, seed=1, draws=2000, **options):
    """One chain of PyMC's values, at its default number of tuning draws."""
    return walk_by_hand(mh.AdaptiveMH(model=model, **options), draws, tune=1000, seed=seed)[0]


def python_target(log_density, size, seed=1, **options):
    """Draws from any density on a flat prior. Targets of one size share their compiled code."""
    with pm.Model() as model:
        op = pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])(log_density)
        pm.Potential("density", op(pm.Flat("x", shape=size)))
    return draws_of(model, seed, **options)["x"]


class Counted:
    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return -((x - 1) ** 2) / 2

    def model(self):
        return black_box(lambda x: self(x))


@cache
def earlier_run():
    return sample(mh.RandomWalkMH(model=gamma()), 1000, chains=2)


@pytest.mark.parametrize("gap", [5, 25])
def test_every_chain_finds_both_modes(gap):
    def log_density(x):
        return np.logaddexp(
            np.log(0.3) - (x[0] + gap) ** 2 / 2, np.log(0.7) - (x[0] - gap) ** 2 / 2
        )

    for seed in range(6):
        assert_mean(python_target(log_density, 1, seed, draws=1000)[:, 0], 0.4 * gap)


def test_correlated_scales_over_six_orders_of_magnitude():
    sds, precision = 10.0 ** np.arange(-3, 4), np.linalg.inv(0.9 + 0.1 * np.eye(7))
    x = python_target(lambda x: -(x / sds) @ precision @ (x / sds) / 2, 7, draws=4000)
    np.testing.assert_allclose(x.std(axis=0), sds, rtol=0.1)


def test_extreme_scales_from_a_start_far_away():
    means, sds = np.array([3.0, -1e9]), np.array([1e-6, 1e6])
    x = python_target(lambda x: -(((x - means) / sds) ** 2).sum() / 2, 2)
    for column in ((x - means) / sds).T:
        assert_moments(column, 0, 1)


def test_two_curved_modes():
    x = python_target(lambda x: -(x.prod() ** 2 + x @ x - 6 * x.sum()) / 2, 2, draws=4000)
    for column in x.T:
        assert_moments(column, 1.4586, 1.2336)
    assert_mean(((x - 1.4586) / 1.2336).prod(axis=1), -0.7596)


def test_a_curved_ridge():
    x = python_target(lambda x: -((x[0] - 1) ** 2 + ((x[1] - x[0] ** 2) / 0.2) ** 2) / 2, 2)
    assert_moments(x[:, 0], 1, 1)
    assert_mean(x[:, 1], 2)


def test_a_funnel():
    with pm.Model() as model:
        pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, 3) / 2), shape=9)
    v = draws_of(model, draws=4000)["v"]
    assert_moments(v, 0, 3)
    assert az.ess(v[None]) > 200


def test_a_badly_scaled_and_collinear_regression():
    rng = np.random.default_rng(0)
    design = (rng.normal(size=(100, 1)) + 0.01 * rng.normal(size=(100, 7))) * 10.0 ** np.arange(7)
    y = design[:, 0] + rng.normal(size=100)
    beta = python_target(lambda beta: -((y - design @ beta) ** 2).sum() / 2, 7)
    sds = np.linalg.norm(np.linalg.pinv(design), axis=1)
    for column, mean, sd in zip(beta.T, np.linalg.pinv(design) @ y, sds, strict=True):
        assert_moments(column, mean, sd)


def test_a_hundred_counts():
    with pm.Model() as model:
        pm.Poisson("k", 5, shape=100)
    k = draws_of(model, draws=500)["k"]
    for column in k.T[::10]:
        assert_mean(column, 5)
    assert_mean(((k - 5) ** 2).mean(axis=1), 5)


def test_counts_of_any_size_from_a_start_far_away():
    with pm.Model() as model:
        pm.Poisson("k", [1, 100, 10_000], initval=np.array([500, 0, 3]))
    for column, mean in zip(draws_of(model)["k"].T, [1, 100, 10_000], strict=True):
        assert_moments(column, mean, np.sqrt(mean))


def test_a_lopsided_multinomial():
    with pm.Model() as model:
        pm.Multinomial("k", 1000, np.append(np.ones(25), 1000) / 1025)
    k = draws_of(model, draws=1000)["k"]
    assert_mean(k[:, 0], 0.9756)
    assert_mean(k[:, -1], 975.6)


def test_an_index_is_never_out_of_range_and_staying_put_is_free():
    calls = []

    @pytensor.wrap_py(itypes=[pt.lscalar], otypes=[pt.dscalar])
    def mean(i):
        calls.append(int(i))
        return np.array([1.0, 2.0][i])

    with pm.Model():
        pm.Normal("y", mean(pm.DiscreteUniform("i", 0, 1)), 1, observed=2.0)
        step = mh.AdaptiveMH(record=True, max_tuning_calls=300)
    idata = sample(step, 3000)
    assert_mean(idata.posterior["i"], 0.6225)
    assert set(calls) == {0, 1}
    table = mh.transitions(idata)
    stayed = table["candidate_i"] == table["current_i"]
    assert stayed.any()
    assert not table["accepted"][stayed].any()
    assert len(calls) <= 300 + np.count_nonzero(~stayed)


@pytest.mark.parametrize("family", [pm.Flat, pm.HalfFlat])
def test_an_improper_target_ends_and_says_so(family, caplog):
    with pm.Model():
        family("x")
        sample(mh.AdaptiveMH())
    assert "may be improper" in caplog.text


def test_nan_is_counted_and_shown(caplog):
    model = black_box(lambda x: np.where(x > 1, np.nan, 0.0))
    idata = sample(mh.AdaptiveMH(model=model), 2000)
    assert_mean(idata.posterior["x"], stats.truncnorm(-np.inf, 1).mean())
    assert caplog.text.count("was NaN at") == 1
    assert "such as x = " in caplog.text


def test_a_noisy_likelihood():
    rng = np.random.default_rng(0)
    x = draws_of(black_box(lambda x: -((x - 1) ** 2) / 2 + rng.normal(-0.5, 1)), draws=4000)["x"]
    assert_moments(x, 0.5, np.sqrt(0.5))


def test_one_step_for_each_coordinate():
    steps = [mh.AdaptiveMH(name, model=models.pair()) for name in "ab"]
    posterior = sample(steps, 3000, tune=500).posterior
    assert_mean(posterior["a"] * posterior["b"], 0.9)


def test_tuning_stops_spending_once_settled_and_logs_its_calls(caplog):
    caplog.set_level(logging.INFO, "pymc")
    spent = []
    for tune in 1000, 10_000:
        counted = Counted()
        sample(mh.AdaptiveMH(model=counted.model(), steps_per_draw=1), 100, tune=tune)
        spent.append(counted.calls - 100)
        assert f"Tuning made {spent[-1]:,} likelihood calls" in caplog.text
    assert spent[1] < 2 * spent[0] < 5000


@pytest.mark.parametrize("cap", [5, 40, 300])
def test_the_cap_on_tuning_calls(cap):
    counted = Counted()
    draws_of(counted.model(), draws=50, steps_per_draw=1, max_tuning_calls=cap)
    assert 50 < counted.calls <= cap + 50


def test_recording_never_changes_the_draws():
    plain, recorded = (draws_of(models.pair(), steps_per_draw=3, record=r) for r in (False, True))
    np.testing.assert_array_equal(plain["a"], recorded["a"])
    with pytest.raises(ValueError, match="fixed number"):
        mh.AdaptiveMH(model=models.pair(), record=True, steps_per_draw="auto")


def test_an_earlier_run_as_a_start_or_as_a_proposal():
    for step in (
        mh.AdaptiveMH(model=gamma(), start=earlier_run()),
        mh.IndependentMH(model=gamma(), proposal=earlier_run()),
    ):
        idata = sample(step, 3000, tune=0)
        assert_moments(idata.posterior["theta"].values, GAMMA.mean(), GAMMA.std())
        assert idata.sample_stats[f"{step.name}_acceptance"].mean() > 0.7


def test_an_earlier_run_that_does_not_fit_is_refused():
    posterior = earlier_run().posterior.to_dataset()
    faults = {
        "no posterior draws of 'theta'": posterior.rename(theta="phi"),
        r"shape \(2,\)": posterior.expand_dims(extra=2),
        "never change": posterior * 0 + 1,
        "within this model's bounds": -posterior,
    }
    for message, run in faults.items():
        with pytest.raises(ValueError, match=message):
            mh.AdaptiveMH(model=gamma(), start=run)
    with pytest.raises(TypeError, match="initvals"):
        mh.AdaptiveMH(model=gamma(), start={"theta": 1.0})


@pytest.mark.parametrize("model", [models.normal, lambda: black_box(lambda x: 0 * x)])
def test_missed_support_is_weighed(model):
    with pytest.raises(ValueError, match="misses part of the posterior's support"):
        mh.IndependentMH(model=model(), proposal=stats.uniform(-3.2, 20))  # It misses 7e-4.
    mh.IndependentMH(model=model(), proposal=stats.uniform(-4.4, 20))  # It misses 5e-6.


def test_a_few_likely_categories_among_many():
    p = np.full(200, 1e-9)
    p[[3, 41, 120, 199]] = 0.25
    with pm.Model() as model:
        pm.Categorical("i", p / p.sum())
    for seed in range(3):
        i = draws_of(model, seed, draws=1000)["i"]
        for category in 3, 41, 120, 199:
            assert_mean(i == category, 0.25)


def test_modes_that_an_integer_and_a_continuous_variable_reach_only_together():
    with pm.Model() as model:
        i = pm.Categorical("i", [0.1, 0.4, 0.3, 0.2])
        pm.Normal("x", pt.as_tensor([-20, 0, 15.0, 40])[i], 1)
    for seed in range(4):
        assert_mean(draws_of(model, seed, draws=1000)["x"], 10.5)


def test_the_fit_covers_both_sides_of_an_angles_cut():
    with pm.Model():
        pm.VonMises("angle", np.pi, 200)
        estimate, error = mh.log_evidence(sample(mh.AdaptiveMH(), 2000, tune=1000, chains=2))
    assert abs(estimate) < 5 * error


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.slow
def test_zero_inflated_counts(size):
    with pm.Model() as model:
        pm.ZeroInflatedPoisson("k", 0.6, 50, shape=size)
    k = draws_of(model, draws=1000)["k"]
    assert_mean(k[:, 0] == 0, 0.4)
    assert_mean(k[:, -1], 30)


def test_a_zero_inflated_count_in_the_billions():
    with pm.Model() as model:
        pm.ZeroInflatedPoisson("k", 0.9, 1e9)
    k = draws_of(model, draws=1000)["k"]
    assert_mean(k == 0, 0.1)
    assert_mean(np.where(k > 0, (k - 1e9) ** 2 / 1e9, 0), 0.9)


def test_a_tuned_walk_comes_down_a_slope_of_ninety_million_integers():
    with pm.Model():
        pm.Poisson("y", pm.DiscreteUniform("k", 0, 2e8), observed=7e6)
        idata = sample(mh.RandomWalkMH(), 2000, tune=1000)
    assert_mean(idata.posterior["k"].to_numpy(), 7e6 + 1)
    assert idata.posterior["k"].std() == pytest.approx(7e6**0.5, rel=0.2)


@pytest.mark.slow
def test_the_neck_of_a_centred_hierarchy():
    y = np.random.default_rng(0).normal(0, 0.6, 15)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z", 0, pm.HalfNormal("t", 2), shape=15), 0.5, observed=y)
    grid = np.linspace(0, 3, 3000, endpoint=False) + 0.0005
    density = stats.norm.pdf(grid, 0, 2) * stats.norm.pdf(y[:, None], 0, np.hypot(grid, 0.5)).prod(
        0
    )
    t = np.exp(draws_of(model, draws=4000)["t_log__"])
    assert_mean(t, np.average(grid, weights=density))
    assert_mean(t < 0.02, np.average(grid < 0.02, weights=density))


def test_a_multinomial_with_an_unknown_total_is_refused():
    with pm.Model():
        pm.Multinomial("k", pm.Poisson("n", 20), [0.2, 0.8])
        for step in mh.AdaptiveMH, mh.RandomWalkMH:
            with pytest.raises(ValueError, match="total of 'k' depends on 'n'"):
                step()


def test_missed_support_that_only_another_steps_variable_opens():
    with pytest.raises(ValueError, match="misses part"):
        mh.IndependentMH(model=models.pair(), proposal={"b": stats.uniform(-2.5, 5)})
    with pm.Model():
        pm.Binomial("k", pm.Poisson("n", 10), 0.9)
        with pytest.raises(ValueError, match=r"misses part.* at k = 1\d,"):
            mh.IndependentMH(proposal={"k": stats.randint(0, 11)})


def test_rounding_noise_at_absurd_values_is_no_mode():
    y = np.random.default_rng(0).standard_t(4, size=300)
    with pm.Model() as model:
        pm.StudentT("y", nu=pm.HalfCauchy("nu", 5), sigma=pm.HalfCauchy("sigma", 1), observed=y)
    for seed in range(8):
        assert np.exp(draws_of(model, seed, draws=500)["nu_log__"]).max() < 1000
