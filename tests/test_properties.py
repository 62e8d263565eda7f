"""Properties that hold for any shape, transform and dtype."""

from types import SimpleNamespace

import models
import numpy as np
import pymc as pm
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from models import Written, gamma, mixed, nested, simplex, walk_by_hand
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pymc_mhext as mh
from pymc_mhext.proposals.handwritten import handwritten
from pymc_mhext.proposals.scipy import frozen
from pymc_mhext.target import Slot

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
shapes = array_shapes(min_dims=0, max_dims=3, max_side=3)
seeds = st.integers(0, 2**32)


def slot_and_states(shape, integer, start):
    variable = pytensor.tensor.tensor("v", dtype="int64" if integer else "float64", shape=shape)
    slot = Slot(variable, start, shape)
    return slot, np.tile(np.arange(slot.span.stop + 1.0), (4, 1))


@quick
@given(shapes, st.booleans(), st.integers(0, 2))
def test_handwritten_proposal_sees_its_variable_in_its_own_shape_and_type(shape, integer, start):
    slot, states = slot_and_states(shape, integer, start)

    def add_one(rng, x):
        assert (x.shape, x.dtype) == (shape, slot.variable.dtype)
        return x + 1

    no_model = SimpleNamespace(layout=None)  # It asks for nothing by name.
    proposal = handwritten(Written(add_one, lambda y, x: y - x), [slot], no_model)
    rng, expected = np.random.default_rng(0), states.copy()
    expected[:, slot.span] += 1
    assert_array_equal(proposal.sample(states, rng), expected)
    assert_array_equal(proposal.logpdf(expected, states, rng), slot.size)


@quick
@given(shapes, st.integers(0, 3), st.booleans(), seeds)
def test_scipy_proposal_fills_any_shape_that_ends_in_its_own(shape, skipped, integer, seed):
    slot, states = slot_and_states(shape, integer, start=1)
    rng = np.random.default_rng(seed)
    means = rng.uniform(1, 100, shape[skipped:])
    distribution = stats.poisson(means) if integer else stats.norm(means)
    proposal = frozen(distribution, [slot])
    candidates = proposal.sample(states, rng)
    logq = (distribution.logpmf if integer else distribution.logpdf)(slot.view(candidates))
    assert (logq > -25).all()  # Each element was drawn with its own parameters.
    assert_allclose(proposal.logpdf(candidates, states, rng), logq.reshape(4, -1).sum(axis=1))
    assert_array_equal(candidates[:, [0, -1]], states[:, [0, -1]])


LOG_DENSITIES = {
    gamma: lambda theta: models.GAMMA.logpdf(theta),
    simplex: lambda w: stats.dirichlet.logpdf(w, models.WEIGHTS),
    nested: lambda x, y: np.log(0.1) + stats.truncnorm.logpdf(y, x, np.inf),
    mixed: lambda angle, bits, cells: (
        stats.vonmises.logpdf(angle, 1, loc=3)
        + stats.bernoulli.logpmf(bits, [0.2, 0.7]).sum()
        + stats.multinomial.logpmf(cells, 12, models.WEIGHTS / 10)
    ),
}


@pytest.mark.parametrize("model", LOG_DENSITIES, ids=lambda model: model.__name__)
@quick
@given(seed=seeds)
def test_natural_state_has_the_textbook_density_and_survives_its_transform(model, seed):
    target, draws = models.target(model), models.exact_draws(model, np.random.default_rng(seed), 2)
    layout = target.layout
    states = np.hstack([draws[slot.name][0].reshape(1, -1) for slot in layout.slots]) * 1.0
    expected = LOG_DENSITIES[model](**{name: value[0] for name, value in draws.items()})
    assert_allclose(target.log_prior(states), expected, atol=1e-6)
    assert_allclose(layout.states_from_values(layout.values_from_states(states)), states, atol=1e-9)


def test_point_keeps_its_dtypes_and_order_in_single_precision():
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        pm.Exponential("rate", 1)
        pm.DiscreteUniform("k", 0, 3)
        start = model.initial_point()
        draws, _ = walk_by_hand(mh.RandomWalkMH(["k", "rate"], scale=2), 5000)
    assert [(k, v.dtype) for k, v in draws.items()] == [(k, v.dtype) for k, v in start.items()]
    assert draws["rate_log__"].dtype == np.float32
    models.assert_mean(np.exp(draws["rate_log__"]), 1)
