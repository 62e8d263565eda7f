"""Ordinary uses of a step that could go wrong without a word."""

import random
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import numpy as np
import pymc as pm
import pytest
from models import assert_mean, black_box, normal, sample, walk_by_hand
from scipy import stats
from slow_runs import FORK, Likelihood, assert_same_run, run

import pymc_mhext as mh

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def turn():
    with pm.Model() as model:
        pm.Uniform("angle", 0, 2 * np.pi)
    return model


class Lopsided(stats.rv_continuous):
    """Uniform by its density, but not by its draws."""

    def _pdf(self, x):
        return np.full_like(x, 1 / (2 * np.pi))

    def _rvs(self, size=None, random_state=None):
        return 2 * np.pi * random_state.beta(1, 1.5, size)


class Unnormalised(Lopsided):
    def _pdf(self, x):
        return np.ones_like(x)

    def _rvs(self, size=None, random_state=None):
        return random_state.uniform(0, 2 * np.pi, size)


@pytest.mark.parametrize(
    "proposal",
    [
        stats.vonmises(1, loc=np.pi),
        stats.vonmises(20),
        stats.vonmises_line(1, loc=np.pi),
        stats.wrapcauchy(0.3, loc=1),
        Lopsided(a=0, b=2 * np.pi)(),
    ],
)
def test_a_scipy_density_that_is_not_that_of_the_draws_is_refused(proposal, turn):
    with pytest.raises(ValueError, match=r"misses part|not the density|values that it draws"):
        mh.IndependentMH(proposal=proposal, model=turn)


def test_a_wrapped_family_on_its_own_turn_is_exact(turn):
    idata = sample(mh.IndependentMH(proposal=stats.wrapcauchy(0.3), model=turn), 2000)
    assert_mean(idata.posterior["angle"], np.pi)


def test_a_subclass_with_no_constant_samples_but_gives_no_evidence(turn):
    step = mh.IndependentMH(proposal=Unnormalised(a=0, b=2 * np.pi)(), model=turn)
    idata = sample(step, 1000)
    assert_mean(idata.posterior["angle"], np.pi)
    with pytest.raises(ValueError, match="normalis"):
        mh.log_evidence(idata)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: np.random.normal(),  # noqa: NPY002
        pytest.param(lambda x: random.gauss(), marks=pytest.mark.slow),
        lambda x: np.random.normal() if x[0] > 1 else np.random.default_rng().normal(),  # noqa: NPY002
    ],
    ids=["numpy", "random", "sometimes"],
)
def test_forked_workers_do_not_share_a_global_stream(draw, tmp_path, monkeypatch):
    def noise(count, x):
        with open(tmp_path / "noise", "a") as log:
            print(value := draw(x), file=log)
        return 0.3 * value

    for spare in range(2):  # With and without half of a pair of normal draws in hand.
        np.random.seed(0), random.seed(0)  # noqa: NPY002
        [(np.random.normal(), random.gauss()) for _ in range(spare)]  # noqa: NPY002
        with ProcessPoolExecutor(3, mp_context=FORK) as pool:
            run("independent", Likelihood(hook=noise, seconds=0.001), executor=pool, chains=1)
        values = (tmp_path / "noise").read_text().split()
        (tmp_path / "noise").unlink()
        # Only calls made to find out about the noise, whose values are discarded, share a stream.
        assert len(set(values[len(values) // 4 :])) > len(values[len(values) // 4 :]) - 4 > 150


@pytest.mark.filterwarnings("ignore:.*could not be verified")
def test_a_checkpoint_changes_no_draw_of_a_seeded_simulator(tmp_path):
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Simulator("y", lambda rng, mu, size: rng.normal(mu, 1, size), mu, observed=[1.0, 2.0])
    plain = sample(mh.RandomWalkMH(model=model), 100)
    step = mh.RandomWalkMH(model=model, checkpoint=tmp_path / "run")
    sample(step, 30)
    assert_same_run(sample(step, 100), plain)


@pytest.mark.parametrize("make", [normal, lambda: black_box(lambda x: -(x**2))])
def test_a_step_pickled_with_its_model_samples_that_model(make):
    step = mh.RandomWalkMH(model=make())
    copy, model = cloudpickle.loads(cloudpickle.dumps((step, step.model)))
    assert_same_run(sample(copy, model=model), sample(step))


def test_a_checkpoint_path_is_never_read_as_a_uri(tmp_path, monkeypatch):
    """On a Windows share it would be ``file://server/...``, which SQLite refuses."""
    monkeypatch.setattr(type(tmp_path), "as_uri", lambda path: f"file://server{path}")
    run("walk", checkpoint=tmp_path / "run", draws=5)
    assert (tmp_path / "run").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": 100}, r"RandomWalkMH takes no 'tune'\. Pass it to pm\.sample"),
        ({"S": 1.0}, r"pm\.Metropolis.*scale="),
        ({"recrod": True}, "Did you mean 'record'"),
        ({"xyz": True}, "Its keywords are scale, .*checkpoint"),
        *(
            ({name: "False"}, f"{name} must be True or False")
            for name in ("record", "jitter", "check", "symmetric", "adapt", "blocked")
        ),
    ],
)
def test_a_wrong_keyword_is_named(options, message):
    with pytest.raises(TypeError, match=message):
        mh.RandomWalkMH(model=normal(), **options)


def test_a_second_positional_argument_is_named():
    with pytest.raises(TypeError, match="AdaptiveMH takes only `vars` by position"):
        mh.AdaptiveMH("a", "b")


def test_integers_that_cannot_move_start_apart():
    with pm.Model():
        pm.Normal("x", 20 * pm.Poisson("k", 2), 1)
        bits = pm.Bernoulli("bits", 0.5, shape=8, initval=np.arange(8) < 3)
        pm.Potential("three", pm.math.switch(pm.math.eq(bits.sum(), 3), 0, -np.inf))
        pm.Normal("y", 40 * pm.Bernoulli("flag", 0.5), 1)
        steps = [mh.RandomWalkMH(names) for names in (["k", "x"], ["bits"], ["flag", "y"])]
    for step, name in zip(steps, ("k", "bits", "flag"), strict=True):
        ends = [walk_by_hand(step, 1, tune=100, seed=seed)[0][name] for seed in range(20)]
        assert np.unique(ends, axis=0, return_counts=True)[1].max() <= 16


@pytest.fixture(scope="module")
def with_data():
    with pm.Model() as model:
        pm.Normal("b", pm.Normal("a", pm.Data("centre", np.zeros(2)).sum()))
    return model


@pytest.mark.parametrize("names", [["a", "b"], ["a"]], ids=["alone", "beside another"])
@pytest.mark.parametrize("in_place", [False, True])
def test_data_that_changes_during_a_chain_is_an_error(names, in_place, with_data):
    centre = with_data["centre"]
    centre.set_value(np.zeros(2))
    steps = [mh.RandomWalkMH(names, model=with_data), mh.RandomWalkMH(["b"], model=with_data)]
    steps = steps[: 3 - len(names)]

    def change(trace, draw):
        if draw.draw_idx == 300 and in_place:
            centre.get_value(borrow=True)[:] = 1
        elif draw.draw_idx == 300:
            centre.set_value(np.ones(2))

    sample(steps, callback=lambda trace, draw: centre.set_value(np.zeros(2)))  # That is no change.
    with pytest.raises(ValueError, match="'centre' changed in the middle of a chain"):
        sample(steps, callback=change)
