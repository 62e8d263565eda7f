"""Mistakes that would give a wrong posterior are refused or reported, and right code is not."""

import math

import models
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from models import (
    LOG_NORMAL_WALK,
    Written,
    assert_mean,
    black_box,
    count,
    gamma,
    matrix,
    mixed,
    normal,
    pair,
    sample,
    simplex,
    walk_by_hand,
)
from models import log_normal_pdf as logpdf
from scipy import special, stats

import pymc_mhext as mh
from pymc_mhext.proposals.checks import check_moves
from pymc_mhext.proposals.dispatch import independence_proposals, walk_proposals
from pymc_mhext.proposals.weighted import UserMove


def check(model, proposal, walk=True, symmetric=False):
    target = models.target(model)
    if walk:
        proposals = walk_proposals(proposal, target, symmetric)
    else:
        proposals = independence_proposals(proposal, target.layout)
    check_moves([UserMove(proposals, symmetric=symmetric)], target, walk)


def positive_normal(rng, x):
    while (y := rng.normal(x, 0.5)) <= 0:
        pass
    return y


def reflecting(rng, k):
    return abs(k + 2 * rng.integers(2) - 1)


def one_away(y, k):
    return 0.0 if abs(y - k) == 1 else -np.inf


def log_dirichlet(y, w):
    return np.sum(20 * w * np.log(y) - special.gammaln(20 * w + 1))


ONE_WIDER = np.array([[1, 1.2, 1], [1, 1, 1]])

# Each has a model, a sample method, its right logpdf, and a wrong one.
WALKS = {
    "variance as standard deviation": (
        normal,
        lambda rng, x: rng.normal(x, 0.5**0.5),
        lambda y, x: logpdf(y, x, 0.5**0.5) + 100,
        lambda y, x: logpdf(y, x, 0.5),
    ),
    "a tenth too wide": (
        normal,
        lambda rng, x: rng.normal(x, 1),
        lambda y, x: logpdf(y, x, 1),
        lambda y, x: logpdf(y, x, 1.1),
    ),
    "one element of six too wide": (
        matrix,
        lambda rng, x: rng.normal(x, 1),
        lambda y, x: logpdf(y, x, 1),
        lambda y, x: logpdf(y, x, ONE_WIDER),
    ),
    "missing 1/x, however small the step": (
        gamma,
        lambda rng, x: x * math.exp(rng.normal(0, 0.01)),
        lambda y, x: logpdf(math.log(y), math.log(x), 0.01) - math.log(y),
        lambda y, x: logpdf(math.log(y), math.log(x), 0.01),
    ),
    "truncation's normaliser dropped": (
        gamma,
        positive_normal,
        lambda y, x: logpdf(y, x, 0.5) - special.log_ndtr(x / 0.5),
        lambda y, x: logpdf(y, x, 0.5),
    ),
    "varying width's normaliser dropped": (
        normal,
        lambda rng, x: rng.normal(x, 1 + x**2),
        lambda y, x: logpdf(y, x, 1 + x**2),
        lambda y, x: -(((y - x) / (1 + x**2)) ** 2) / 2,
    ),
    "sometimes staying put": (
        normal,
        lambda rng, x: x if rng.random() < 0.3 else rng.normal(x, 1),
        lambda y, x: math.log(0.3) if y == x else math.log(0.7) + logpdf(y, x, 1),
        lambda y, x: logpdf(y, x, 2),
    ),
    "Dirichlet's normaliser dropped": (
        simplex,
        lambda rng, w: rng.dirichlet(20 * w + 1),
        log_dirichlet,
        lambda y, w: 20 * w * np.log(y),
    ),
    "uniform without its edges": (
        gamma,
        lambda rng, x: rng.uniform(x / 2, 2 * x),
        lambda y, x: -math.log(x) if x / 2 < y < 2 * x else -np.inf,
        lambda y, x: -math.log(x),
    ),
    "reflection at zero": (
        count,
        reflecting,
        lambda y, k: one_away(y, k) + (k > 0) * math.log(0.5),
        one_away,
    ),
    "uneven steps": (
        count,
        lambda rng, k: k + (1 if rng.random() < 0.6 else -1),
        lambda y, k: one_away(y, k) + math.log(0.6 if y > k else 0.4),
        one_away,
    ),
}
INDEPENDENT = {
    "variance as standard deviation": (
        gamma,
        lambda rng: rng.normal(1, 0.5**0.5),
        lambda x: -((x - 1) ** 2),
        lambda x: logpdf(x, 1, 0.5),
    ),
    "missing 1/x": (
        gamma,
        lambda rng: rng.lognormal(0, 0.3),
        lambda x: logpdf(math.log(x), 0, 0.3) - math.log(x),
        lambda x: logpdf(math.log(x), 0, 0.3),
    ),
    "most draws out of bounds": (
        gamma,
        lambda rng: rng.normal(-2, 1),
        lambda x: logpdf(x, -2, 1),
        lambda x: logpdf(x, -2, 1.3),
    ),
    "rate as scale": (gamma, lambda rng: rng.exponential(2), lambda x: -x / 2, lambda x: -2 * x),
    "heavy tails": (
        normal,
        lambda rng: rng.standard_cauchy(),
        lambda x: -math.log1p(x**2),
        lambda x: -2 * math.log1p(x**2 / 3),
    ),
    "correlation ignored": (
        pair,
        lambda rng: np.cumsum(rng.normal(size=2)),
        lambda x: logpdf(x, np.array([0, x[0]]), 1),
        lambda x: logpdf(x, 0, np.sqrt([1, 2])),
    ),
}


@pytest.mark.parametrize(
    ("walk", "case"),
    [
        *(pytest.param(True, case, id=f"walk: {name}") for name, case in WALKS.items()),
        *(pytest.param(False, case, id=name) for name, case in INDEPENDENT.items()),
    ],
)
def test_logpdf_must_be_the_density_of_sample(walk, case):
    model, draw, right, wrong = case
    check(model, Written(draw, right), walk)
    with pytest.raises(ValueError, match="logpdf"):
        check(model, Written(draw, wrong), walk)


def test_steps_check_by_default_and_name_the_variable():
    wrong = Written(lambda rng, x=1: rng.normal(x, 2), lambda y, x=1: logpdf(y, x, 4))
    for kind in (mh.RandomWalkMH, mh.IndependentMH):
        with pytest.raises(ValueError, match=r"'theta'.*not the density"):
            kind(proposal=wrong, model=gamma())
        kind(proposal=wrong, model=gamma(), check=False)


def test_constant_logpdf_will_do_for_symmetric_integer_steps():
    check(count, Written(lambda rng, k: k + 2 * rng.integers(2) - 1, lambda y, k: math.log(0.5)))


@pytest.mark.parametrize(
    ("model", "draw", "message"),
    [
        (gamma, lambda rng, x: max(0.5, rng.normal(x)), "point mass"),
        (gamma, lambda rng, x: round(rng.normal(x), 1), "point mass"),
        (gamma, lambda rng, x: stats.norm.rvs(x), "same generator"),
        (gamma, lambda rng, x: np.nan, "draws NaN"),
        (matrix, lambda rng, x: x + rng.normal(), "only 1 of 6 dimensions"),
        (simplex, lambda rng, x: rng.normal(x), 'space="unconstrained"'),
    ],
)
def test_draws_that_have_no_density_are_refused(model, draw, message):
    with pytest.raises(ValueError, match=message):
        check(model, Written(draw, lambda y, x: logpdf(y, x, 1)))


@pytest.mark.parametrize(
    "proposal",
    [LOG_NORMAL_WALK, Written(lambda rng, x: x + x * rng.normal(), lambda y, x: logpdf(y, x, x))],
)
def test_walk_that_keeps_to_one_sign_is_refused_where_both_matter(proposal):
    check(gamma, proposal)
    with pytest.raises(ValueError, match="cannot cross zero"):
        check(normal, proposal)


def test_walk_may_be_degenerate_at_the_default_start():
    proposal = Written(
        lambda rng, x: rng.normal(x, abs(x) ** 0.5), lambda y, x: logpdf(y, x, abs(x) ** 0.5)
    )
    check(normal, proposal)


@pytest.mark.parametrize(
    ("model", "proposal"),
    [
        (gamma, LOG_NORMAL_WALK),
        (gamma, lambda x: x * pt.exp(pm.Normal.dist(0, 0.5))),
        (gamma, Written(lambda rng, x: max(0.5, rng.normal(x)))),
        (count, Written(reflecting)),
    ],
    ids=["hand-written", "derived", "clipped", "reflecting"],
)
def test_false_claim_of_symmetry_is_refused(model, proposal):
    with pytest.raises(ValueError, match="not symmetric"):
        check(model, proposal, symmetric=True)


def test_swap_is_symmetric():
    check(pair, Written(lambda rng, x: x[::-1]), symmetric=True)


@pytest.mark.parametrize(
    ("model", "proposal", "message"),
    [
        (matrix, lambda x: x + pm.Normal.dist(0, 1), "shares 1 random number"),
        (matrix, lambda x: x + pm.Normal.dist(0, 1, shape=3), "shares 3 random number"),
        (pair, lambda a, b: (a + (z := pm.Normal.dist()), b + z), "shares 1 random number"),
        (gamma, lambda x: pt.clip(pm.Normal.dist(x, 1), 0.1, 5), "point mass"),
        (gamma, lambda x: pt.maximum(pm.Normal.dist(x, 1), 0.1), "point mass"),
        (gamma, lambda x: pm.Censored.dist(pm.Normal.dist(x, 1), lower=0.1), "point mass"),
        (gamma, lambda x: pm.Normal.dist(x, pm.Exponential.dist(1)), "can derive"),
        (count, lambda k: k + 2 * pm.Bernoulli.dist(0.5) - 1, "symmetric=True"),
    ],
)
def test_expression_without_a_derivable_density_is_refused(model, proposal, message):
    with pytest.raises(ValueError, match=message):
        walk_proposals(proposal, models.target(model), symmetric=False)


def closing_message(step, draws=2000, **options):
    _, statistics = walk_by_hand(step, draws, tune=200, **options)
    warnings = [row.get("warning") for row in statistics]
    messages = [warning.message for warning in warnings if warning and warning.level == "warn"]
    assert len(messages) <= 1
    return "".join(messages)


def normal_walk(width):
    return {"proposal": Written(lambda rng, x: rng.normal(x, width)), "symmetric": True}


@pytest.mark.parametrize(
    ("model", "kind", "options", "advice"),
    [
        (gamma, mh.RandomWalkMH, {"scale": 100}, "too large"),
        (gamma, mh.RandomWalkMH, {"scale": 1e-4}, "too small"),
        (gamma, mh.RandomWalkMH, normal_walk(100), "smaller steps"),
        (pair, mh.RandomWalkMH, normal_walk(1e-4), "larger steps"),
        (gamma, mh.RandomWalkMH, normal_walk(0), "never moved"),
        (gamma, mh.IndependentMH, {"proposal": stats.norm(0.85, 0.1)}, "tails are lighter"),
        (mixed, mh.RandomWalkMH, {"scale": {"angle": 1e-4, "bits": 1, "cells": 1}}, "too small"),
    ],
)
def test_poor_chain_ends_with_one_warning(model, kind, options, advice):
    assert advice in closing_message(kind(model=model(), **options))


def test_proposals_that_accept_everything_by_right_give_no_warning():
    reversible = Written(
        lambda rng, x: rng.normal(0.8 * x, 0.6), lambda y, x: logpdf(y, 0.8 * x, 0.6)
    )
    assert not closing_message(mh.RandomWalkMH(proposal=reversible, model=normal()))
    assert not closing_message(mh.IndependentMH(proposal=stats.norm(), model=normal()))


def test_start_with_zero_density_names_its_cause():
    step = mh.RandomWalkMH(model=black_box(lambda x: 0.0 if x > 1 else -np.inf))
    with pytest.raises(ValueError, match=r"x = 0.*'likelihood' is -inf"):
        sample(step)
    assert (sample(step, initvals={"x": 2}).posterior["x"] > 1).all()


def test_python_runs_only_where_priors_and_constraints_allow():
    @pytensor.wrap_py(itypes=[pt.lscalar, pt.dscalar], otypes=[pt.dscalar])
    def likelihood(i, u):
        assert i in (0, 1)
        assert 0 < u < 0.7
        return logpdf(2, [1, 2][i], 1)

    with pm.Model():
        i, u = pm.Bernoulli("i", 0.5), pm.Uniform("u", 0, 1)
        pm.Potential("likelihood", likelihood(i, u))
        pm.Potential("constraint", pt.switch(u < 0.7, 0, -np.inf))
        draws, _ = walk_by_hand(mh.RandomWalkMH(scale={"i": 2, "u": 0.5}), 10_000)
    assert_mean(draws["i"], 0.6225)


def test_nan_is_a_rejection_that_is_counted_and_reported_once(caplog):
    step = mh.RandomWalkMH(scale=2, record=True, model=black_box(lambda x: np.nan if x > 1 else 0))
    table = mh.transitions(sample(step, 500, tune=0))
    undefined = table.candidate_x > 1
    np.testing.assert_array_equal(table.reason == "nan_density", undefined)
    assert not table.accepted[undefined].any()
    assert caplog.text.count(f"NaN at {undefined.sum()} candidates, such as x = ") == 1


class Mine(Exception):
    pass


def fail_beyond_one(x):
    if x > 1:
        raise Mine("beyond one")
    return 0.0


def test_exception_in_user_code_reaches_the_user():
    walk = Written(lambda rng, x: rng.normal(x) + fail_beyond_one(x))
    density = Written(lambda rng: rng.normal(), lambda x: logpdf(x, 0, 1) + fail_beyond_one(x))
    for make in (
        lambda: mh.RandomWalkMH(model=black_box(fail_beyond_one)),
        lambda: mh.RandomWalkMH(proposal=walk, symmetric=True, model=normal()),
        lambda: mh.IndependentMH(proposal=density, model=normal()),
    ):
        with pytest.raises(Mine, match="beyond one"):
            walk_by_hand(make(), 1000)


def test_noisy_likelihood_is_never_evaluated_again_at_the_current_state():
    noise, seen = np.random.default_rng(1), []
    model = black_box(lambda x: seen.append(float(x)) or noise.normal())
    walk_by_hand(mh.RandomWalkMH(model=model), 300, tune=300)
    after_start = [x for x in seen if x != 0]
    assert len(set(after_start)) == len(after_start) >= 600


def test_noisy_likelihood_is_refused_beside_another_step():
    noise = np.random.default_rng(1)
    with black_box(lambda x: noise.normal()):
        with pytest.raises(ValueError, match="noisy"):
            sample([mh.RandomWalkMH(), mh.RandomWalkMH(scale=1)])
        pm.Normal("other")
        with pytest.raises(ValueError, match="noisy"):
            walk_by_hand(mh.RandomWalkMH("x"), 1)
