"""Compiled routines: calls by address, graphs, Python inside them, and vector arithmetic."""

import pickle
import sys
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.graph.traversal import toposort
from scipy import special, stats

from pymc_mhext.arrays import Floats
from pymc_mhext.native import vector_math
from pymc_mhext.native.folding import fold
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import (
    Routine,
    python_routine,
    routine,
    uniform,
)
from pymc_mhext.native.routine import run as run_routine

X = pt.dvector("x", shape=(2,))


class Factors(NamedTuple):
    factors: Floats


class Inner(NamedTuple):
    routine: Routine


@routine
def _scale_and_draw(x, y, context, rng, index, step_size):
    factors = unpack(context, Factors).factors
    y[0] = x[0] * factors[index] * step_size
    return uniform(rng), float(len(factors))


@routine
def _forward(x, y, context, rng, index, step_size):
    return run_routine(unpack(context, Inner).routine, x, y, rng, 1, 10.0)


def through_another(inner):
    return Routine(_forward, Inner(inner))


def run(function, xs, seed=0):
    xs = np.array(xs, dtype=float, ndmin=2)
    ys = np.zeros_like(xs)
    return function.over_rows(xs, ys, np.random.default_rng(seed)), ys


def test_call_by_address_passes_every_argument():
    results, ys = run(
        through_another(Routine(_scale_and_draw, Factors(np.arange(5.0, 8)))), [[1], [2]]
    )
    assert_array_equal(ys, [[60], [120]])
    assert_array_equal(results, np.c_[np.random.default_rng(0).random(2), [3, 3]])


@pytest.mark.parametrize("wrong", [np.arange(3), np.ones((3, 1)), np.ones(6)[::2], [1.0]])
def test_an_array_of_the_wrong_type_or_rank_is_refused(wrong):
    with pytest.raises(TypeError, match="factors must be a contiguous"):
        Routine(_scale_and_draw, Factors(wrong))


def test_python_shares_the_generator_and_leaks_no_references():
    held = np.random.default_rng(0)
    function = through_another(python_routine(lambda x, y, rng: (rng.random(), x[0])))
    xs = np.ones((1000, 1))
    before = sys.getrefcount(held), sys.getrefcount(xs)
    results = function.over_rows(xs, xs, held)
    assert (sys.getrefcount(held), sys.getrefcount(xs)) == before
    assert_array_equal([*results[:, 0], held.random()], np.random.default_rng(0).random(1001))


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()])
def test_exception_crosses_compiled_frames_intact(error):
    def fail(x, y, rng):
        raise error

    with pytest.raises(type(error)) as caught:
        run(through_another(python_routine(fail)), [0])
    assert caught.value is error


def test_routine_refuses_to_carry_its_address_to_another_process():
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(Routine(_scale_and_draw, Factors(np.ones(1))))


def test_cached_code_never_keeps_old_data():
    data, shift = pytensor.shared(np.zeros(20)), pytensor.shared(0.0)
    for seed in (1, 2):
        data.set_value(values := np.random.default_rng(seed).normal(size=20))
        shift.set_value(float(seed))
        function = compile_graph(X, returns=[(data * X[0] + shift).max()])
        assert_allclose(run(function, [3, 0])[0][0, 0], (3 * values + seed).max())


def test_random_nodes_share_one_generator_even_when_python_draws():
    draws = pt.stack([pm.Normal.dist(X[0]), pm.SkewNormal.dist(mu=X[1], alpha=3)])
    function, xs = compile_graph(X, writes=draws), np.zeros((500, 2))
    ys = run(function, xs)[1]
    assert_array_equal(run(function, xs)[1], ys)
    assert len(np.unique([ys, run(function, xs, seed=1)[1]])) == 2 * ys.size
    assert stats.kstest(ys[:, 0], stats.norm.cdf).pvalue > 1e-6
    assert stats.kstest(ys[:, 1], stats.skewnorm(3).cdf).pvalue > 1e-6


def python_graph(function):
    op = pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])(function)
    return compile_graph(X, returns=[op(X)])


def test_python_op_may_change_its_input_and_return_any_number():
    def clobber(x):
        x[0] = 7
        return int(x.sum())

    xs = np.ones((1, 2))
    assert python_graph(clobber).over_rows(xs, xs, np.random.default_rng(0))[0, 0] == 8
    assert_array_equal(xs, 1)


@pytest.mark.parametrize(("result", "message"), [(None, "returned None"), (np.ones(2), r"\(2,\)")])
def test_python_op_with_the_wrong_result_is_named(result, message):
    with pytest.raises(TypeError, match=message):
        run(python_graph(lambda x: result), [0, 0])


_SIZES = np.r_[np.geomspace(5e-324, 1e308, 2000), np.linspace(0, 750, 2000), np.linspace(0, 2, 999)]
ARGUMENTS = np.r_[_SIZES, -_SIZES, np.inf, -np.inf, np.nan]
REFERENCES = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "softplus_excess": lambda x: np.log1p(np.exp(-abs(x))),
}


def test_log_gamma_of_whole_numbers_inside_and_beyond_its_table():
    counts = np.r_[np.arange(-3.0, 5000), 1e9]
    assert_allclose([vector_math.log_gamma(x) for x in counts], special.gammaln(counts), rtol=1e-14)


@pytest.mark.parametrize("name", REFERENCES)
def test_vector_math_agrees_with_numpy_over_the_whole_range(name):
    with np.errstate(all="ignore"):
        expected = REFERENCES[name](ARGUMENTS)
    found = [vector_math.FUNCTIONS[name](x) for x in ARGUMENTS]
    assert_allclose(found, expected, rtol=1e-15, atol=2e-323)


@pytest.mark.parametrize("dtype", [bool, int, np.float32])
def test_a_design_matrix_of_any_type_is_held_as_floats_by_columns(dtype):
    design = np.random.default_rng(0).integers(3, size=(12, 2)).astype(dtype)
    routine = compile_graph(X, writes=pt.dot(design, X))
    points, found = np.array([[0.3, -2], [5, 40]]), np.empty((2, 12))
    routine.over_rows(points, found)
    assert_allclose(found, points @ design.T)
    [held] = routine._alive[1]
    assert (held.shape, held.dtype) == ((2, 12), np.float64)


def test_folding_leaves_no_check_of_a_constant_parameter_and_no_resizing():
    [folded] = fold([pm.logp(pm.Normal.dist(1, 2, shape=2), X)], {})
    assert not {"Switch", "Alloc"} & {str(node.op) for node in toposort([folded])}
    found = folded.eval({X: [0.5, 3]}, mode="FAST_COMPILE")
    assert_allclose(found, -((np.array([0.5, 3]) - 1) ** 2) / 8 - np.log(8 * np.pi) / 2)


def test_rewritten_likelihood_agrees_with_scipy():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=20), rng.integers(2, size=20)
    logp = pm.logp(pm.Bernoulli.dist(logit_p=X[0] + X[1] * x), y).sum()
    points = np.array([[0, 0], [0.3, -2], [5, 40], [-800, 1]])
    expected = special.log_expit((2 * y - 1) * (points[:, :1] + points[:, 1:] * x)).sum(axis=1)
    assert_allclose(run(compile_graph(X, returns=[logp]), points)[0][:, 0], expected, rtol=1e-13)
