"""Undocumented behaviour of PyMC that the steps rely on. A release that changes any fails here."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from models import pair, sample
from pymc.step_methods.compound import BlockedStep, StepMethodState

from pymc_mhext.steps.host import Message, Messenger


class Spy(BlockedStep):
    """Stands still, and notes what PyMC asks of it."""

    _state_class = StepMethodState

    def __init__(self, vars, *, model, calls, name):
        self.vars, self.model, self.calls, self.name = vars, model, calls, name
        self.rng, self.tune = np.random.default_rng(0), True
        self.stats_dtypes_shapes = {name: (np.float32, [2, 3])}
        self.stats_dtypes = [{name: np.dtype((np.float32, (2, 3)))}]

    def _progressbar_config(self, n_chains=1):
        self.calls.append(("run", self.name, n_chains))
        return [], {}

    def setup_chain(self, rng, tune, draws):
        super().setup_chain(rng, tune, draws)
        self.calls.append(("setup", self.name, tune, draws, self.rng.bit_generator.seed_seq))

    def step(self, point):
        self.calls.append(("step", self.name, point))
        return point, [Messenger().attach({self.name: np.ones((2, 3))}, [Message("a message", 30)])]


def run_spies(**options):
    calls, model = [], pair()
    steps = [Spy([model.rvs_to_values[model[n]]], model=model, calls=calls, name=n) for n in "ba"]
    return sample(steps, 3, tune=2, chains=2, **options), calls


@pytest.fixture(scope="module")
def run():
    return run_spies()


def test_order_of_calls(run):
    turn = [("step", "b"), ("step", "a")]
    chain = [("setup", "b"), ("setup", "a"), *5 * turn]
    assert [call[:2] for call in run[1]] == [("run", "b"), ("run", "a"), *2 * chain]


def test_step_is_told_the_size_of_the_run(run):
    assert {call[2] for call in run[1] if call[0] == "run"} == {2}
    assert {call[2:4] for call in run[1] if call[0] == "setup"} == {(2, 3)}


def test_seed_identifies_the_chain_and_then_the_step(run):
    seeds = [call[4] for call in run[1] if call[0] == "setup"]
    assert len({str(seed.entropy) for seed in seeds}) == 1
    assert [seed.spawn_key for seed in seeds] == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_start_is_the_default_point_with_no_jitter(run):
    for call in run[1]:
        if call[0] == "step":
            assert list(call[2].items()) == list(pair().initial_point().items())


def test_statistic_may_be_an_array(run):
    stored = run[0].sample_stats["a"]
    assert (stored.shape, stored.dtype) == ((2, 3, 2, 3), np.float32)


@pytest.mark.parametrize("cores", [1, 2])
def test_message_is_logged_but_not_stored(cores, caplog):
    idata, _ = run_spies(cores=cores, mp_ctx="fork")
    assert "a message" in caplog.text
    assert "warning" not in idata.sample_stats


def test_logp_is_silently_wrong_for_shared_noise():
    candidate = pt.zeros(3) + pm.Normal.dist()
    impossible = pm.logp(candidate, np.arange(3.0)).sum().eval(mode="FAST_COMPILE")
    assert np.isfinite(impossible)


def test_simplex_transform_projects_without_complaint():
    transform = pm.distributions.transforms.simplex
    back = transform.backward(transform.forward(pt.as_tensor([1.0, 3.0])))
    np.testing.assert_allclose(back.eval(mode="FAST_COMPILE"), [0.25, 0.75])
