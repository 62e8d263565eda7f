"""All three steps through the rest of PyMC. Each corner works, or gives a clear error."""

import warnings
from functools import cache
from types import SimpleNamespace

import arviz as az
import distributed  # noqa: F401 (Importing it changes how exceptions are pickled.)
import numpy as np
import psutil
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
import zarr
from pymc.backends.zarr import ZarrTrace
from pymc.sampling.parallel import ParallelSamplingError
from scipy import stats
from slow_runs import (
    STEPS,
    Likelihood,
    as_op,
    assert_moments,
    assert_same_run,
    black_box,
    every_step,
    run,
    sample,
)

import pymc_mhext as mh

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
HALF = 0.5**0.5
ORDERED = ([-(np.pi**-0.5), np.pi**-0.5], (1 - 1 / np.pi) ** 0.5)  # Two sorted standard normals.


def step_for_anything(kind, steps_per_draw=30, **options):
    """All three in one space, so that they share each model's compiled density."""
    if kind == "independent":
        options |= {"proposal": stats.t(5, 0, 0.9), "space": "unconstrained", "check": False}
    elif kind == "adaptive":
        options |= {"max_tuning_calls": None}
    return STEPS[kind](steps_per_draw=steps_per_draw, **options)


def posterior(kind, **options):
    return sample(step_for_anything(kind, **options), 1000, tune=300).posterior


def location(datum=1.0):
    """The posterior of ``mu`` is N(datum / 2, 1 / 2)."""
    with pm.Model(model=None) as model:
        mu = pm.Normal("mu", 0, 1)
        pm.Deterministic("twice", 2 * mu)
        pm.Normal("y", mu, 1, observed=pm.Data("datum", datum))
    return model


@cache
def plain_run(kind):
    with location():
        return sample(STEPS[kind]())


@every_step
def test_forked_chains_equal_those_of_one_process(kind):
    with location():
        idata = sample(STEPS[kind](), cores=2, mp_ctx="fork")
    assert_same_run(idata, plain_run(kind))
    assert not np.array_equal(*idata.posterior["mu"])


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_pickled_chains_equal_those_of_one_process(method, tmp_path):
    """Closures, a lambda and a checkpoint, in processes that inherit nothing."""

    def script(**options):
        with black_box(lambda x: np.array(-((x - datum) ** 2).sum() / 2)):
            drift = mh.RandomWalkMH(proposal=lambda x: pm.Normal.dist(x / 2, 1), record=True)
            steps = [STEPS["adaptive"](checkpoint=tmp_path / str(len(options)))]
            return sample([*steps, STEPS["independent"](), STEPS["walk"](), drift], **options)

    datum = 1.0
    expected = script()
    assert_same_run(script(cores=2, mp_ctx=method), expected)


@every_step
def test_one_step_is_reused_and_follows_set_data(kind):
    with location():
        step = STEPS[kind]()
        sample(step, random_seed=2, tune=17)
        assert_same_run(sample(step), plain_run(kind))
        pm.set_data({"datum": 2.0})
        in_workers = sample(step, cores=2, mp_ctx="fork")
        idata = sample(step, 1000)
    with location(2.0):
        assert_same_run(in_workers, sample(STEPS[kind]()))
    assert_moments(idata.posterior["mu"], 1, HALF)


def test_new_data_of_another_length_is_followed_unless_it_resizes_a_variable():
    with pm.Model():
        data = pm.Data("data", np.ones(1))
        pm.Normal("y", pm.Normal("mu", 0, 1), 1, observed=data)
        step = STEPS["walk"]()
        pm.set_data({"data": np.ones(3)})
        assert_moments(sample(step, 1000).posterior["mu"], 0.75, 0.5)
    with pm.Model():
        pm.Normal("x", pm.Data("means", np.zeros(1)), 1)
        step = STEPS["walk"]()
        pm.set_data({"means": np.zeros(2)})
        with pytest.raises(ValueError, match="changed the shape of a variable"):
            sample(step)


@every_step
@pytest.mark.parametrize("addition", ["potential", "observation"])
def test_a_model_that_changed_after_the_step_was_built_is_refused(kind, addition):
    with location() as model:
        step = STEPS[kind]()
        if addition == "potential":
            pm.Potential("late", 2 * model["mu"])
        else:
            pm.Normal("late", model["mu"], observed=3.0)
        with pytest.raises(ValueError, match="Build the step after the whole model"):
            sample(step)


@every_step
def test_no_tuning(kind):
    with location():
        assert_moments(sample(STEPS[kind](), 2000, tune=0).posterior["mu"], 0.5, HALF)


@every_step
def test_warmup_var_names_and_a_callback_leave_the_draws_alone(kind):
    seen = []
    with location():
        idata = sample(
            STEPS[kind](),
            discard_tuned_samples=False,
            var_names=["twice"],
            callback=lambda trace, draw: seen.append(draw.point["mu"]),
            progressbar=True,
        )
    assert list(idata.posterior) == ["twice"]
    np.testing.assert_array_equal(idata.posterior["twice"], plain_run(kind).posterior["twice"])
    every_draw = np.hstack([idata.warmup_posterior["twice"], idata.posterior["twice"]])
    np.testing.assert_array_equal(2 * np.reshape(seen, (2, 120)), every_draw)


@every_step
def test_zarr_trace(kind, tmp_path):
    with location():
        options = {"record": True, "steps_per_draw": 2}
        trace = ZarrTrace(store=zarr.storage.LocalStore(tmp_path), draws_per_chunk=10)
        stored = sample(STEPS[kind](**options), 10, tune=10, chains=1, trace=trace)
        expected = sample(STEPS[kind](**options), 10, tune=10, chains=1)
    np.testing.assert_array_equal(stored.posterior["mu"], expected.posterior["mu"])
    assert mh.transitions(stored).equals(mh.transitions(expected))


@every_step
@pytest.mark.filterwarnings("ignore:PyTensor could not link to a BLAS")
def test_the_c_backend(kind, pytestconfig):
    with pytensor.config.change_flags(linker="cvm", cxx=pytestconfig.c_compiler), location():
        idata = sample(STEPS[kind](), backend="c", var_names=["mu"])
    np.testing.assert_array_equal(idata.posterior["mu"], plain_run(kind).posterior["mu"])


@every_step
def test_float32(kind):
    with pytensor.config.change_flags(floatX="float32"), pm.Model():
        pm.Gamma("s", 4, 4)
        draws = posterior(kind, steps_per_draw=3)["s"]
    assert draws.dtype == np.float32
    assert_moments(draws, 1, 0.5)


@cache
def constrained():
    with pm.Model() as model:
        pm.LKJCholeskyCov("lkj", n=2, eta=2, sd_dist=pm.Gamma.dist(4, 4), compute_corr=False)
        pm.ZeroSumNormal("zero_sum", shape=3)
        pm.Normal(
            "ordered", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
        )
    return model


@every_step
@pytest.mark.slow
def test_lkj_zero_sum_and_ordered_variables(kind):
    with constrained():
        draws = posterior(kind, steps_per_draw=100)
    # The factor begins with a standard deviation, and then the other one times the correlation.
    assert_moments(draws["lkj"][..., :2], [1, 0], 0.5)
    assert_moments(draws["zero_sum"], 0, (2 / 3) ** 0.5)
    assert_moments(draws["ordered"], *ORDERED)


@every_step
def test_pymc_dims(kind):
    with pm.Model(coords={"site": ["a", "b"]}):
        rate = pmd.Gamma("rate", 4, 4, dims="site")
        pmd.Potential("tilt", -rate * pmd.Data("exposure", np.array([0.0, 4.0]), dims="site"))
        draws = posterior(kind)["rate"]
    assert draws.dims == ("chain", "draw", "site")
    assert_moments(draws, [1, 0.5], [0.5, 0.25])


@every_step
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_nested_names_imputed_data_and_custom_dist_then_prediction_and_loo(kind):
    data = np.array([1.0, np.nan, -0.5, 0.7])
    with pm.Model("outer"):
        mu = pm.CustomDist("mu", logp=lambda value: -(value**2) / 2)
        with pm.Model("inner") as inner:
            pm.Normal("y", mu, 1, observed=data)
            # Built in the inner model, a step must still see the outer one's prior.
            step = step_for_anything(kind, vars=[mu, inner["y_unobserved"]])
        idata = sample(step, 1000, tune=300)
        pm.sample_posterior_predictive(
            idata, extend_inferencedata=True, random_seed=1, progressbar=False
        )
        pm.compute_log_likelihood(idata, progressbar=False)
    assert_moments(idata.posterior["outer::mu"], 0.3, 0.5)
    assert_moments(idata.posterior["outer::inner::y_unobserved"], 0.3, 1.25**0.5)
    assert_moments(idata.posterior_predictive["outer::inner::y_observed"], 0.3, 1.25**0.5)
    known = data[~np.isnan(data)]
    exact = stats.norm.logpdf(known, (known.sum() - known) / 3, (4 / 3) ** 0.5)
    loo = az.loo(idata, pointwise=True)
    inverse = np.exp(-idata.log_likelihood["outer::inner::y_observed"])
    error = inverse.azstats.mcse() / inverse.mean(("chain", "draw"))
    assert (abs(loo.elpd_i - exact) < 5 * error).all()


def test_sampling_only_an_inner_model_is_refused():
    with location(), pm.Model("inner"):
        pm.Normal("z", 0, 1)
        with pytest.raises(ValueError, match="sample the outermost"):
            sample(STEPS["walk"]())


@cache
def simulated():
    """The kernel and the noise each add a unit of variance, so ``mu`` is N(1 / 3, 2 / 3)."""
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 1)
        pm.Simulator("y", lambda rng, mu, size: rng.normal(mu, 1, size), mu, observed=np.ones(1))
    return model


@every_step
def test_a_simulator_is_exact_alone_and_refused_beside_another_step(kind):
    with simulated():
        assert_moments(posterior(kind, steps_per_draw=3)["mu"], 1 / 3, (2 / 3) ** 0.5)
        with pytest.raises(ValueError, match="noisy"):
            sample([STEPS[kind](), STEPS["walk"]()])


def test_a_random_variable_from_outside_the_model_is_refused():
    stale = location()["mu"]
    with pm.Model():
        pm.Normal("x", stale, 1)
        with pytest.raises(ValueError, match="'x' depends on a random variable that is not in"):
            mh.RandomWalkMH()


@every_step
@pytest.mark.slow
def test_two_steps_on_one_variable(kind):
    with location():
        idata = sample([STEPS[kind](), STEPS[kind](), pm.Metropolis()], 1000)
    assert_moments(idata.posterior["mu"], 0.5, HALF)
    assert sum(name.endswith("_log_hastings") for name in idata.sample_stats) == 2


@every_step
def test_beside_a_population_sampler_which_copies_and_pickles_steps(kind):
    with location():
        alone, apart = (
            sample([STEPS[kind](), pm.DEMetropolis()], 300, chains=3, cores=cores)
            for cores in (1, 2)
        )
    assert_moments(alone.posterior["mu"], 0.5, HALF)
    np.testing.assert_array_equal(alone.posterior["mu"], apart.posterior["mu"])


@every_step
def test_an_error_in_user_code_reaches_the_user(kind):
    class SolverError(Exception):  # Being local, it cannot be pickled.
        pass

    def fail(count, x):
        if count >= 40:
            raise SolverError("step size underflow")

    with pytest.raises(SolverError, match="underflow"):
        run(kind, Likelihood(hook=fail))
    with pytest.raises(ParallelSamplingError, match="SolverError: step size underflow"):
        run(kind, Likelihood(hook=fail), cores=2, mp_ctx="fork")


@every_step
def test_a_record_too_large_for_memory_is_refused_before_any_call(kind, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**7))
    likelihood, step = Likelihood(), {"record": True, "steps_per_draw": 100}
    with pytest.raises(ValueError, match=r"record=True would need .* for 4 chains"):
        run(kind, likelihood, step=step, chains=4)
    assert likelihood.calls == 0
    assert run(kind, likelihood, step=step, chains=1).posterior.sizes["draw"] == 60


@every_step
@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_a_deterministic_that_holds_the_simulator_is_pointed_out(kind):
    plain, held = Likelihood(), Likelihood()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run(kind, plain)
    with pm.Model():
        x = pm.Normal("x", 0, 1, shape=2)
        pm.Potential("likelihood", pm.Deterministic("fit", as_op(held)(x)).copy())
        with pytest.warns(UserWarning, match="'fit'.*var_names"):
            step = STEPS[kind]()
        sample(step, var_names=["x"])
    assert held.calls == plain.calls
