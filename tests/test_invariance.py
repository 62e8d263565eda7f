"""Every kind of proposal and of variable through the battery, and faults that it must catch."""

from functools import cache

import models
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from battery import (
    STANDARD_ERRORS,
    assert_invariant,
    drive_moves,
    drive_step,
    exact_points,
    measure,
)
from models import LOG_NORMAL_WALK, Written, count, gamma, matrix, mixed, nested, pair, simplex
from scipy import stats

from pymc_mhext import IndependentMH, RandomWalkMH
from pymc_mhext.proposals.dispatch import independence_proposals, walk_proposals
from pymc_mhext.proposals.user import joint_move
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout

FREE = "unconstrained"
EXPONENTIAL = Written(lambda rng: rng.exponential(), lambda x: -x)
PLUS_OR_MINUS = Written(lambda rng, k: k + 2 * rng.integers(2) - 1)
SHRINK = Written(
    lambda rng, x: rng.normal(x / 2, 0.7), lambda y, x: models.log_normal_pdf(y, x / 2, 0.7)
)
DIRICHLET_WALK = Written(
    lambda rng, w: rng.dirichlet(10 * w + 1), lambda y, w: stats.dirichlet.logpdf(y, 10 * w + 1)
)
FOR_MIXED = {
    "angle": stats.vonmises(0.5, loc=2),
    "bits": stats.bernoulli(0.5),
    "cells": stats.multinomial(12, [0.3, 0.3, 0.4]),
}

STEPS = {
    "positive, tuned": (gamma, RandomWalkMH, {}),
    "positive, scale": (gamma, RandomWalkMH, {"scale": 0.5}),
    "positive, scale in log space": (gamma, RandomWalkMH, {"scale": 0.5, "space": FREE}),
    "positive, adapted scale": (gamma, RandomWalkMH, {"scale": 100, "adapt": True}),
    "positive, expression": (
        gamma,
        RandomWalkMH,
        {"proposal": lambda x: x * pt.exp(pm.Normal.dist(0, 0.5))},
    ),
    "positive, hand-written walk": (gamma, RandomWalkMH, {"proposal": LOG_NORMAL_WALK}),
    "positive, hand-written in log space": (
        gamma,
        RandomWalkMH,
        {"proposal": SHRINK, "space": FREE},
    ),
    "positive, PyMC": (gamma, IndependentMH, {"proposal": pm.Normal.dist(1, 0.5**0.5)}),
    "positive, SciPy in log space": (gamma, IndependentMH, {"proposal": stats.t(4), "space": FREE}),
    "positive, newer SciPy": (gamma, IndependentMH, {"proposal": stats.Normal(mu=1, sigma=0.6)}),
    "positive, hand-written": (gamma, IndependentMH, {"proposal": EXPONENTIAL}),
    "count, tuned": (count, RandomWalkMH, {}),
    "count, tiny scale": (count, RandomWalkMH, {"scale": 0.01}),
    "count, symmetric": (count, RandomWalkMH, {"proposal": PLUS_OR_MINUS, "symmetric": True}),
    "count, rounded expression": (
        count,
        RandomWalkMH,
        {"proposal": lambda k: k + pt.round(pm.Normal.dist(0.5, 2))},
    ),
    "count, SciPy": (count, IndependentMH, {"proposal": stats.nbinom(2, 0.4)}),
    "pair, learned covariance": (pair, RandomWalkMH, {}),
    "pair, cov": (pair, RandomWalkMH, {"cov": [[1, 0.8], [0.8, 2]]}),
    "pair, one draw given the other": (
        pair,
        RandomWalkMH,
        {"proposal": lambda a, b: (z := pm.Normal.dist(a / 2, 1), pm.Normal.dist(z, 0.6))},
    ),
    "pair, one distribution for both": (
        pair,
        RandomWalkMH,
        {"proposal": lambda a, b: pm.Normal.dist(pt.stack([a, b]) / 2, 0.7)},
    ),
    "pair, hand-written for both": (pair, RandomWalkMH, {"proposal": SHRINK}),
    "pair, dict": (pair, RandomWalkMH, {"proposal": {"b": SHRINK, "a": SHRINK}}),
    "pair, multivariate": (pair, IndependentMH, {"proposal": stats.multivariate_t([0, 0], df=4)}),
    "matrix, scale by column": (matrix, RandomWalkMH, {"scale": [0.5, 0.6, 0.7]}),
    "matrix, hand-written": (matrix, RandomWalkMH, {"proposal": SHRINK}),
    "matrix, scalar PyMC": (matrix, IndependentMH, {"proposal": pm.Normal.dist(0.5, 1.3)}),
    "matrix, SciPy": (matrix, IndependentMH, {"proposal": stats.matrix_normal(models.MEANS, 1.5)}),
    "simplex, tuned": (simplex, RandomWalkMH, {}),
    "simplex, hand-written": (simplex, RandomWalkMH, {"proposal": DIRICHLET_WALK}),
    "simplex, SciPy": (simplex, IndependentMH, {"proposal": stats.dirichlet([1, 1, 1])}),
    "moving bound, scale": (nested, RandomWalkMH, {"scale": {"x": 1.5, "y": 1}}),
    "moving bound, tuned": (nested, RandomWalkMH, {}),
    "angle and integers, tuned": (mixed, RandomWalkMH, {}),
    "angle and integers, scale": (mixed, RandomWalkMH, {"scale": 1.5}),
    "angle and integers, dict": (mixed, IndependentMH, {"proposal": FOR_MIXED}),
}


@cache
def starts(model):
    return exact_points(model(), models.exact_draws(model, np.random.default_rng(1), 4000))


@pytest.mark.parametrize(("model", "kind", "options"), STEPS.values(), ids=STEPS)
def test_step_keeps_the_distribution(model, kind, options):
    step = kind(model=model(), check=False, **options)
    assert_invariant(drive_step(step, tune=200), starts(model))


@pytest.mark.parametrize("name", ["x", "y"])
def test_partial_step_keeps_the_joint_distribution(name):
    step = RandomWalkMH(name, scale=2, model=nested())
    assert_invariant(drive_step(step), starts(nested), moving=[f"{name}_interval__"])


def gamma_move(proposal, kind=Kind.WALK, symmetric=False):
    target = models.target(gamma)
    if kind == Kind.WALK:
        return joint_move(walk_proposals(proposal, target, False), kind, symmetric)
    return joint_move(independence_proposals(proposal, target.layout), kind, symmetric)


@pytest.mark.parametrize("order", [{"probs": np.array([1.0, 3.0])}, {"order": [0, 1, 1]}])
def test_several_moves_keep_the_distribution(order):
    moves = [gamma_move(LOG_NORMAL_WALK), gamma_move(EXPONENTIAL, Kind.INDEPENDENCE)]
    assert_invariant(drive_moves(models.target(gamma), moves, **order), starts(gamma))


@pytest.mark.parametrize(
    "fault",
    [
        (LOG_NORMAL_WALK, Kind.WALK, True),
        (EXPONENTIAL, Kind.INDEPENDENCE, True),
        (Written(LOG_NORMAL_WALK.sample, lambda y, x: LOG_NORMAL_WALK.logpdf(x, y)),),
        (Written(EXPONENTIAL.sample, lambda x: x), Kind.INDEPENDENCE),
    ],
    ids=["walk, dropped", "independence, dropped", "walk, flipped", "independence, flipped"],
)
def test_battery_catches_a_wrong_hastings_term(fault):
    drive = drive_moves(models.target(gamma), [gamma_move(*fault)], transitions=10)
    assert measure(drive, starts(gamma)).drift > STANDARD_ERRORS


def test_battery_catches_a_missing_jacobian(monkeypatch):
    monkeypatch.setattr(Layout, "log_jacobian", lambda self, variable: None)
    step = RandomWalkMH(scale=0.5, space=FREE, model=gamma())
    assert measure(drive_step(step, draws=10), starts(gamma)).drift > STANDARD_ERRORS


def test_battery_catches_a_chain_that_stands_still():
    with pytest.raises(AssertionError, match="moved from only"):
        assert_invariant(drive_step(RandomWalkMH(scale=1e4, model=gamma())), starts(gamma))
