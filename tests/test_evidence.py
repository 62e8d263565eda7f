from functools import cache

import models
import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reader_runs import gamma_run, sample
from scipy import special, stats

import pymc_mhext as mh
from pymc_mhext.stats import Weight

X = [-2.5, -2, -1.5, -1, -0.5, 0, 0, 0.5, 1, 1.5, 2, 2.5, -1.2, 0.7, 1.8, -0.3, 1.1, -2.2, 0.2, 2.2]
Y = [0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0, 1]
LOG_Z = -10.01156


@cache
def logistic_run():
    with pm.Model():
        beta = pm.Normal("beta", 0, 2.5, shape=2)
        pm.Bernoulli("y", logit_p=beta[0] + beta[1] * np.array(X), observed=Y)
        proposal = pm.StudentT.dist(5, mu=[0.1, 2.0], sigma=0.8)
        return sample(mh.IndependentMH(proposal=proposal, steps_per_draw=5), 20_000, chains=1)


def shifted(idata, by):
    """The run, with each chain's log weights raised."""
    idata = idata.copy(deep=True)
    weights = idata.sample_stats["independent_theta_weights"].to_numpy()
    weights[..., [Weight.LOG_SUM, Weight.LOG_LARGEST]] += np.reshape(by, (-1, 1, 1))
    return idata


def test_the_logistic_model():
    estimate, error = mh.log_evidence(logistic_run())
    assert abs(estimate - LOG_Z) < 5 * error < 0.01


def test_the_standard_error_covers():
    parts = [logistic_run().isel(draw=slice(i, None, 100)) for i in range(100)]
    estimates, errors = np.transpose([mh.log_evidence(part) for part in parts])
    assert np.std((estimates - LOG_Z) / errors) == pytest.approx(1, abs=5 / np.sqrt(200))


def test_it_is_the_mean_weight_of_every_candidate():
    table = mh.transitions(gamma_run())
    log_weights = table.logp_candidate - table.logq_forward
    estimate, error = mh.log_evidence(gamma_run())
    assert estimate == pytest.approx(special.logsumexp(log_weights) - np.log(len(table)))
    assert error == pytest.approx(stats.sem(np.exp(log_weights - estimate), ddof=0))


def test_a_heavy_tail_widens_the_error_and_a_heavier_one_is_refused():
    quantiles = np.random.default_rng(0).permutation(np.arange(1, 4001) / 4001).reshape(2, -1)

    def pareto(shape):
        idata = gamma_run().copy(deep=True)
        weights = idata.sample_stats["independent_theta_weights"].to_numpy()
        weights[..., Weight.LOG_SUM] = weights[..., Weight.LOG_LARGEST] = -shape * np.log(quantiles)
        return mh.log_evidence(idata)

    estimate, error = pareto(0.6)
    assert error > 1.2 * stats.sem(np.ravel(quantiles**-0.6)) / np.exp(estimate)
    assert abs(estimate + np.log(1 - 0.6)) < 2 * error
    with pytest.raises(ValueError, match="Pareto shape"):
        pareto(0.78)


def test_adaptive_chains_weigh_both_modes_or_are_refused():
    with pm.Model():
        pm.NormalMixture("x", w=[0.3, 0.7], mu=[-5, 5], sigma=1)
        idata = sample(mh.AdaptiveMH(), 500, tune=1000)
    estimate, error = mh.log_evidence(idata)
    assert abs(estimate) < 5 * error < 0.1
    idata.posterior["x"].to_numpy()[0] += 100
    with pytest.raises(ValueError, match="chains disagree"):
        mh.log_evidence(idata)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(-1e5, 1e5))
def test_any_size_of_evidence(offset):
    estimate, error = mh.log_evidence(gamma_run())
    assert mh.log_evidence(shifted(gamma_run(), offset)) == pytest.approx(
        (estimate + offset, error)
    )


def test_a_perfect_proposal_and_a_potential():
    with models.black_box(lambda x: np.array(-3.0)):
        idata = sample(mh.IndependentMH(proposal=stats.norm(0, 1)), 200)
    assert mh.log_evidence(idata) == pytest.approx((-3, 0), abs=1e-7)


def test_chains_that_disagree_are_refused():
    with pytest.raises(ValueError, match="estimates disagree"):
        mh.log_evidence(shifted(gamma_run(), [0, 0.3]))


def flat():
    with pm.Model() as model:
        pm.Potential("likelihood", -(pm.Flat("x") ** 2))
    return model


def ordered():
    with pm.Model() as model:
        pm.Normal("x", [-1, 1], transform=pm.distributions.transforms.ordered)
    return model


def normal(sd):
    return lambda: mh.IndependentMH(proposal=stats.norm(0, sd))


def one_each():
    return [mh.IndependentMH(name, proposal=stats.norm(0, 2)) for name in "ab"]


def handwritten():
    return mh.IndependentMH(proposal=models.Written(lambda rng: rng.normal(), lambda x: -x * x / 2))


@pytest.mark.parametrize(
    ("model", "step", "reason"),
    [
        (models.normal, lambda: mh.RandomWalkMH(scale=2), "no independence moves"),
        (models.pair, one_each, "only some of the variables"),
        (flat, normal(2), "improper prior"),
        (ordered, normal(2), "prior is not known to be normalised"),
        (models.normal, handwritten, "proposal .* is not known to be normalised"),
        (models.normal, normal(0.35), "tails are too light"),
        (models.normal, normal(100), "carry all the weight"),
    ],
)
def test_refusals_give_the_reason(model, step, reason):
    with model():
        idata = sample(step())
    with pytest.raises(ValueError, match=reason):
        mh.log_evidence(idata)
