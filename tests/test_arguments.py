"""Each way of giving an argument means the same, and a bad one is named with its fix."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from models import (
    LOG_NORMAL_WALK,
    Written,
    count,
    gamma,
    matrix,
    pair,
    sample,
    simplex,
    walk_by_hand,
)
from scipy import stats

import pymc_mhext as mh

A, B = pair()["a"], pair()["b"]
COV = np.array([[1, 0.5], [0.5, 4]])
SWAPPED = pd.DataFrame(COV[::-1, ::-1], index=["b", "a"], columns=["b", "a"])
ELEMENTS = [f"m[{row}, {column}]" for row in range(2) for column in range(3)]


def draws(model, *variables, **options):
    return walk_by_hand(mh.RandomWalkMH(*variables, model=model(), **options), 30)[0]


@pytest.mark.parametrize(
    "variables", [["a", "b"], (A, B), [A, "b"], pair().value_vars, {"b", "a"}, pd.Index(["a", "b"])]
)
def test_ways_to_give_the_variables(variables):
    np.testing.assert_equal(draws(pair, variables, scale=[1, 2]), draws(pair, scale=[1, 2]))


@pytest.mark.parametrize(
    "options",
    [
        {"scale": np.array([1, 2])},
        {"scale": {"b": 2, A: 1}},
        {"scale": pd.Series({"b": 2, "a": 1})},
        {"scale": pd.Series([1, 2])},
        {"cov": [[1, 0], [0, 4]]},
    ],
)
def test_ways_to_give_a_scale(options):
    np.testing.assert_equal(draws(pair, [A, B], **options), draws(pair, scale=(1, 2)))


def test_labelled_covariance_is_put_in_the_order_of_the_variables():
    np.testing.assert_equal(draws(pair, cov=SWAPPED), draws(pair, cov=COV))


def test_scale_may_be_a_column_of_a_summary():
    scale = np.arange(1, 7) / 10
    expected = draws(matrix, scale=scale.reshape(2, 3))
    np.testing.assert_equal(draws(matrix, scale=pd.Series(scale, index=ELEMENTS)), expected)


def test_keys_of_a_dict_choose_the_variables():
    assert [v.name for v in mh.RandomWalkMH(scale={"b": 1}, model=pair()).vars] == ["b"]


def test_proposal_sees_copies_flattened_in_the_order_of_vars():
    def double_the_first(rng, x):
        x[0] *= 2
        return x

    proposal = Written(double_the_first)
    step = mh.RandomWalkMH(
        ["b", "a"], proposal=proposal, symmetric=True, check=False, record=True, model=pair()
    )
    [row] = mh.transitions(sample(step, 1, tune=0, initvals={"a": 1, "b": 3})).itertuples()
    assert (row.current_a, row.current_b, row.candidate_a, row.candidate_b) == (1, 3, 1, 6)


def returning(value):
    return Written(lambda rng, x: value, lambda y, x: 0.0)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (pair, {"vars": "c"}, ValueError, "'c'.*'a', 'b'"),
        (pair, {"vars": ["a", A]}, ValueError, "'a' is given more than once"),
        (pair, {"vars": []}, ValueError, "at least one"),
        (pair, {"vars": 0.5}, TypeError, "scale=0.5"),
        (pair, {"vars": "a", "scale": {"b": 1}}, ValueError, "covers 'b'.*'a'"),
        (pair, {"scale": 1, "cov": COV}, ValueError, "not scale and cov"),
        (pair, {"scale": {"a": 1, "b": -1}}, ValueError, "'b' must be positive"),
        (pair, {"scale": np.nan}, ValueError, "positive and finite"),
        (pair, {"scale": "wide"}, TypeError, "must be a number"),
        (matrix, {"scale": [1, 2]}, ValueError, r"'m' has shape \(2,\).*\(2, 3\)"),
        (pair, {"cov": np.eye(3)}, ValueError, r"must have shape \(2, 2\)"),
        (pair, {"cov": [[1, 2], [2, 1]]}, ValueError, "positive definite"),
        (pair, {"cov": [[1, 0.5], [0, 1]]}, ValueError, "symmetric"),
        (simplex, {"scale": 0.1}, ValueError, "'w'.*space=\"unconstrained\""),
        (gamma, {"space": "log"}, ValueError, '"natural" or "unconstrained"'),
        (gamma, {"steps_per_draw": 0}, ValueError, "at least 1"),
        (gamma, {"steps_per_draw": 1.5}, TypeError, "whole number"),
        (gamma, {"name": "a/b"}, ValueError, "name must be"),
        (gamma, {"scal": 1}, TypeError, "scal"),
        (gamma, {"proposal": LOG_NORMAL_WALK, "adapt": True}, ValueError, "adapt=True"),
        (gamma, {"proposal": stats.norm()}, TypeError, "belongs in IndependentMH"),
        (gamma, {"proposal": pm.Normal.dist()}, TypeError, "belongs in IndependentMH"),
        (gamma, {"proposal": Written(lambda rng: 1, abs)}, TypeError, r"sample\(rng, current\)"),
        (gamma, {"proposal": Written(lambda rng, x: x)}, TypeError, "no logpdf.*symmetric=True"),
        (gamma, {"proposal": returning(None)}, TypeError, "returned None from sample"),
        (gamma, {"proposal": returning([1, 2])}, ValueError, r"'theta' has shape \(2,\)"),
        (count, {"proposal": returning(0.5)}, TypeError, "integer 'k'"),
        (gamma, {"proposal": lambda x: stats.norm()}, TypeError, "PyMC distribution"),
        (gamma, {"proposal": lambda x: float(x)}, TypeError, "symbolic values"),
        (pair, {"proposal": lambda a: pm.Normal.dist(a)}, TypeError, "2 argument"),
        (matrix, {"proposal": lambda m: pm.Normal.dist(m[0])}, ValueError, r"'m' has shape \(3,\)"),
        (count, {"proposal": lambda k: pm.Normal.dist(k)}, TypeError, "'k' is an integer"),
    ],
)
def test_bad_walk(model, options, error, message):
    with pytest.raises(error, match=message):
        mh.RandomWalkMH(model=model(), **options)


@pytest.mark.parametrize(
    ("model", "proposal", "error", "message"),
    [
        (gamma, None, TypeError, "'theta' must be a PyMC distribution"),
        (gamma, lambda x: pm.Normal.dist(x), TypeError, "belongs in RandomWalkMH"),
        (gamma, LOG_NORMAL_WALK, TypeError, "belongs in RandomWalkMH"),
        (gamma, stats.norm, TypeError, "Freeze"),
        (gamma, stats.norm(0, -1), ValueError, "'theta' cannot be drawn"),
        (gamma, stats.poisson(1), TypeError, "'theta' is continuous"),
        (count, stats.norm(), TypeError, "'k' is an integer"),
        (count, pm.Normal.dist(), TypeError, "'k' is an integer"),
        (pair, stats.multivariate_normal(np.zeros(3)), ValueError, r"must have shape \(2,\)"),
        (pair, A, TypeError, "model's own variable"),
        (pair, pm.Normal.dist(A), ValueError, "depends on a variable that it moves"),
    ],
)
def test_bad_independence_proposal(model, proposal, error, message):
    with pytest.raises(error, match=message):
        mh.IndependentMH(proposal=proposal, model=model())


def test_observed_variable_is_refused():
    with pm.Model(), pytest.raises(ValueError, match="'y' is observed"):
        mh.RandomWalkMH(pm.Normal("y", pm.Normal("x"), observed=1))


def test_two_steps_cannot_share_a_name():
    steps = [mh.RandomWalkMH(scale=1, name="same", model=gamma()) for _ in range(2)]
    with pytest.raises(ValueError, match="Two steps are named 'same'"):
        sample(steps)
