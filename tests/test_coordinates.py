"""Moves in other coordinates: non-centred, on the natural scale, and rotated."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from battery import STANDARD_ERRORS, drive_moves, exact_points, measure
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pymc_mhext.approximation.projection_pursuit import align_bends
from pymc_mhext.kernel.move import Move
from pymc_mhext.moves.linear import linear
from pymc_mhext.moves.natural_scale import natural_scales
from pymc_mhext.moves.non_centred import non_centred
from pymc_mhext.moves.normal_walk import joint_walk
from pymc_mhext.moves.reparameterised import reparameterised
from pymc_mhext.native.routine import python_routine
from pymc_mhext.target import Layout, Target

COV = np.array([[1.0, 0.6], [0.6, 2.0]])


@cache
def hierarchy():
    """Every form of member, two levels deep, under a bounded and a positive parameter."""
    with pm.Model() as model:
        rho, s = pm.Uniform("rho", 0.1, 0.9), pm.LogNormal("s", 0, 0.5)
        level = pm.Laplace("level", 3 * rho, pt.sqrt(s))
        pm.GaussianRandomWalk("walk", 0.5, s, init_dist=pm.Normal.dist(level, 2), steps=2)
        pm.AR("series", pt.stack([1.0, rho]), s, constant=True, init_dist=pm.Normal.dist(), steps=2)
        pm.MvNormal("pair", pt.stack([level, 0]), cov=s**2 * COV)
        pm.Exponential("wait", scale=s)
    layout = Layout(model, model.free_RVs, "unconstrained")
    return Target(layout), layout.default_values


@cache
def exact(count=3000):
    """Draws of the hierarchy, and the standard noise that made its members."""
    rng = np.random.default_rng(0)
    rho, s, e = (
        rng.uniform(0.1, 0.9, count),
        rng.lognormal(0, 0.5, count),
        rng.normal(size=(8, count)),
    )
    laplace, wait = rng.laplace(size=count), rng.exponential(size=count)
    level = 3 * rho + np.sqrt(s) * laplace
    second = 1 + rho * e[3] + s * e[4]
    draws = {"rho": rho, "s": s, "level": level, "wait": s * wait}
    draws["walk"] = np.cumsum([level + 2 * e[0], 0.5 + s * e[1], 0.5 + s * e[2]], axis=0).T
    draws["series"] = np.transpose([e[3], second, 1 + rho * second + s * e[5]])
    draws["pair"] = (np.array([level, 0 * level]) + s * (np.linalg.cholesky(COV) @ e[6:])).T
    points = exact_points(hierarchy()[0].layout.model, draws)
    return points, np.vstack([laplace, e, np.log(wait)]).T


@cache
def every_coordinates():
    target, state = hierarchy()
    matrix = np.random.default_rng(0).normal(size=(3, 3)) / 3 + np.eye(3)
    turn = linear(np.arange(3), np.ones(3), matrix, len(state))
    return [non_centred(target.layout, state), *natural_scales(target.layout, state), turn]


def test_non_centring_recovers_the_noise_that_made_each_member():
    (points, noise), layout = exact(), hierarchy()[0].layout
    found = every_coordinates()[0].from_states(np.array(list(map(layout.flatten, points))))[0][
        :, 2:
    ]
    assert_allclose(found / found.std(axis=0), noise / noise.std(axis=0), atol=1e-6)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.floats(-3, 3), min_size=12, max_size=12))
def test_each_is_undone_by_its_inverse_and_knows_its_jacobian(values):
    state = np.array([values])
    assert len(every_coordinates()) == 5
    for coordinates in every_coordinates():
        point, log_jacobian = coordinates.from_states(state)
        back, again = coordinates.to_states(point)
        assert_allclose(back, state, atol=1e-9)
        assert_allclose(again, log_jacobian, atol=1e-9)
        up, down = (coordinates.from_states(state + h * np.eye(12))[0] for h in (1e-6, -1e-6))
        assert_allclose(np.linalg.slogdet((up - down) / 2e-6)[1], log_jacobian, atol=1e-5)


def parameters_walk(coordinates):
    walk = joint_walk(np.arange(2), np.array([0.3, 0.5]), np.zeros(12, dtype=bool))
    return reparameterised(walk, coordinates)


@pytest.mark.parametrize("which", range(5))
def test_a_walk_in_them_keeps_the_target(which):
    drive = drive_moves(
        hierarchy()[0], [parameters_walk(every_coordinates()[which])], transitions=10
    )
    drift, moved = measure(drive, exact()[0])
    assert drift < STANDARD_ERRORS
    assert moved["s_log__"] > 0.5


def test_a_step_of_the_parameters_carries_every_member():
    layout, move = hierarchy()[0].layout, parameters_walk(every_coordinates()[0])
    state = layout.flatten(exact()[0][0])[None]
    move.routine.over_rows(state, candidate := state.copy(), np.random.default_rng(0))
    assert np.isclose(candidate, state).sum() == 1  # The series' first element has no parent.


@pytest.mark.parametrize("which", [0, 3])
def test_the_battery_catches_a_missing_jacobian(which):
    move = parameters_walk(every_coordinates()[which])

    def careless(x, y, rng):
        move.routine.over_rows(x[None], y[None], rng)
        return 0.0, 0.0

    drive = drive_moves(hierarchy()[0], [Move(python_routine(careless), move.kind)], transitions=10)
    assert measure(drive, exact()[0][:1500]).drift > STANDARD_ERRORS


def test_bends_are_found_along_any_direction_and_only_where_they_are():
    rng = np.random.default_rng(0)
    z, turn = rng.normal(size=(2000, 6)), np.linalg.qr(rng.normal(size=(6, 6)))[0]
    weights = np.full(2000, 1 / 2000)
    assert align_bends(z @ turn, weights, 2000) is None
    z[:, 1] = 0.1 * z[:, 1] + z[:, 0] ** 2
    centre, matrix = align_bends(z @ turn, weights, 2000)
    assert abs(np.corrcoef((z @ turn - centre) @ matrix[0], z[:, 0])[0, 1]) > 0.999
