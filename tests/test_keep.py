"""``keep=``: a simulator's output for each draw, with no further call."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from slow_runs import FORK, STEPS, Likelihood, assert_same_run, every_step, sample

import pymc_mhext as mh

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork:DeprecationWarning", "ignore:.*could not be verified"
)
TIMES = np.linspace(0, 1, 5)
MEASURING = 1  # The call that finds the shape, as the step is built.
VERIFYING = 4


class Solver(Likelihood):
    def __call__(self, x):
        extra = super().__call__(x) + ((x - self.datum) ** 2).sum() / 2
        return x[0] + x[1] * TIMES + (extra if self.hook else 0)


def line(solver, free_noise=False):
    with pm.Model(model=None) as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        op = pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])(solver)
        curve = op(pt.stack([a, 1 * b]))
        pm.Normal("y", curve, pm.HalfNormal("sd") if free_noise else 1, observed=TIMES)
    return model, curve, op


def run(kind, solver=None, keep=True, step=(), **options):
    model, curve, _ = line(solver or Solver())
    with model:
        tensors = keep(model, curve) if callable(keep) else {"curve": curve} if keep else None
        return sample(STEPS[kind](keep=tensors, **dict(step)), **options)


def assert_curves(idata, groups=("posterior", "sample_stats")):
    draws, statistics = (idata[group] for group in groups)
    expected = draws["a"].values[..., None] + draws["b"].values[..., None] * TIMES
    np.testing.assert_array_equal(statistics["curve"], expected)


@every_step
def test_it_matches_each_draw_and_changes_neither_draws_nor_calls(kind):
    plain, keeping = Solver(), Solver()
    idata = run(kind, keeping, discard_tuned_samples=False)
    assert_curves(idata)
    assert_curves(idata, ("warmup_posterior", "warmup_sample_stats"))
    expected = run(kind, plain, keep=False).posterior.to_dataset()
    xr.testing.assert_equal(idata.posterior.to_dataset(), expected)
    assert keeping.calls == plain.calls + MEASURING
    mh.report(idata)


def test_it_is_the_same_at_any_cores_and_on_executors(tmp_path):
    expected = run("adaptive")
    assert_same_run(run("adaptive", cores=2, mp_ctx="fork"), expected)
    with ProcessPoolExecutor(2, mp_context=FORK) as forked, ThreadPoolExecutor(2) as threads:
        forked.submit(int).result()  # So the likelihood must be sent.
        for pool in forked, threads:
            assert_same_run(run("adaptive", step={"executor": pool}), expected)


def test_a_resumed_run_has_it_with_no_call(tmp_path):
    step, resumed = {"checkpoint": tmp_path / "run"}, Solver()
    with ThreadPoolExecutor(2) as pool:
        first = run("adaptive", step=step | {"executor": pool})
    assert_same_run(run("adaptive", resumed, step=step), first)
    assert resumed.calls <= MEASURING + VERIFYING


def test_a_checkpoint_that_kept_something_else_costs_one_call_for_each_state_once(tmp_path):
    step, second, third = {"checkpoint": tmp_path / "run"}, Solver(), Solver()
    run("walk", keep=lambda model, curve: {"curve": -curve}, step=step)
    assert_curves(run("walk", second, step=step))
    assert_curves(run("walk", third, step=step))
    assert third.calls <= MEASURING + VERIFYING < second.calls <= 2 * 120 + third.calls


def test_the_current_state_is_never_forgotten(monkeypatch):
    expected = Solver()
    run("walk", expected, step={"steps_per_draw": 9})
    monkeypatch.setattr("pymc_mhext.evaluation.by_products._MOST_BYTES", 0)
    assert_curves(run("walk", solver := Solver(), step={"steps_per_draw": 9}))
    assert solver.calls == expected.calls


def test_a_noisy_simulator_keeps_the_very_output_that_was_accepted(tmp_path):
    def script():
        noisy = Solver(hook=lambda count, x: np.random.default_rng().normal(0, 0.1))
        return run("walk", noisy, step={"record": True, "checkpoint": tmp_path / "run"})

    idata = script()
    last = mh.transitions(idata).query("substep == 1")
    logp = np.where(last.accepted, last.logp_candidate, last.logp_current).reshape(2, -1)
    squares = ((idata.sample_stats["curve"].values - TIMES) ** 2).sum(axis=-1)
    squares += idata.posterior["a"].values ** 2 + idata.posterior["b"].values ** 2
    np.testing.assert_allclose(logp, -(squares + 7 * np.log(2 * np.pi)) / 2)
    assert_same_run(script(), idata)


def test_several_tensors_of_any_type_beside_another_step():
    model, curve, _ = line(Solver(), free_noise=True)
    with model:
        keep = {
            "slope": "b",
            "curve": curve,
            "rises": curve[-1] > curve[0],
            "y": model["y"] - curve,
        }
        idata = sample([mh.RandomWalkMH(["a", "b"], keep=keep), mh.RandomWalkMH(["sd"])])
    kept = idata.sample_stats
    assert_curves(idata)
    np.testing.assert_array_equal(kept["slope"], idata.posterior["b"])
    np.testing.assert_array_equal(kept["rises"], idata.posterior["b"] > 0, strict=True)
    np.testing.assert_allclose(kept["y"], TIMES - kept["curve"].values, atol=1e-12)


def test_two_functions_and_a_failure_of_another_shape():
    def fragile(x):
        return x * np.ones(3) if x < 0.5 else np.full(1, np.nan)

    wrap = pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])
    with pm.Model():
        x = pm.Normal("x")
        first, second = wrap(fragile)(x), wrap(lambda x: -x * np.ones(2))(x)
        pm.Potential("one", -(first**2).sum()), pm.Potential("two", -(second**2).sum())
        idata = sample(mh.RandomWalkMH(keep={"second": second, "first": first}))
        with pytest.raises(ValueError, match="keep each under its own name"):
            mh.RandomWalkMH(keep={"both": first.sum() + second.sum()})
    for name, sign in ("first", 1), ("second", -1):
        assert (idata.sample_stats[name] == sign * idata.posterior["x"]).all()


def test_an_output_that_the_density_ignores_and_a_loop_that_it_shares():
    both = pytensor.wrap_py([pt.dscalar], [pt.dscalar, pt.dscalar])(lambda x: (-(x**2), 2 * x))
    with pm.Model():
        x = pm.Normal("x")
        powers = pytensor.scan(
            pt.mul, outputs_info=x, non_sequences=x, n_steps=2, return_updates=False
        )
        logp, double = both(x)
        pm.Potential("fit", logp - powers[0])
        step = mh.RandomWalkMH(keep={"double": double, "powers": powers})
        idata = sample(step)
    assert step._spec.kept.by_product_size == 3
    assert (idata.sample_stats["double"] == 2 * idata.posterior["x"]).all()
    np.testing.assert_allclose(idata.sample_stats["powers"][..., 1], idata.posterior["x"] ** 3)


def test_a_compiled_model_follows_the_data_of_what_it_keeps():
    with pm.Model():
        x = pm.Normal("x")
        step = mh.RandomWalkMH(keep={"grid": x * pm.Data("scales", np.ones((2, 2)))})
        pm.set_data({"scales": np.full((2, 2), 3.0)})
        idata = sample(step, 500)
        assert (idata.sample_stats["grid"] == 3 * idata.posterior["x"]).all()
        pm.set_data({"scales": np.ones((3, 2))})
        with pytest.raises(ValueError, match="changed the shape"):
            sample(step)


def test_what_could_not_be_right_is_refused():
    model, curve, op = line(Solver(), free_noise=True)
    refusals = [
        (TypeError, "must be a dict", [curve]),
        (TypeError, "must be a tensor", {"curve": "no such name"}),
        (ValueError, "is taken", {"lp": model["a"]}),
        (ValueError, "'sd', which this step does not sample", {"z": curve / model["sd"]}),
        (ValueError, "that the likelihood does not make", {"z": op(curve[:2])}),
        (ValueError, "that the likelihood does not make", {"z": pm.Normal.dist(curve)}),
        (ValueError, "no random variable of the model", {"z": pt.dscalar("stranger")}),
    ]
    for error, message, keep in refusals:
        with pytest.raises(error, match=message):
            mh.RandomWalkMH(["a", "b"], keep=keep, model=model)
    with model:
        first = mh.RandomWalkMH(["a", "b"], keep={"z": "a"})
        with pytest.raises(ValueError, match="Two steps store 'z'"):
            sample([first, mh.RandomWalkMH(["sd"], keep={"z": "sd"})])
        with pytest.raises(ValueError, match="would not match the draws"):
            sample([first, mh.RandomWalkMH()])
