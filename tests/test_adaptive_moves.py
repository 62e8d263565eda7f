"""The moves of AdaptiveMH through the battery, with deliberately poor fits."""

from dataclasses import replace

import models
import numpy as np
import pytest
from battery import (
    assert_invariant,
    drive_moves,
    drive_step,
    exact_points,
    make_chain,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from models import count, gamma, mixed, nested, pair, simplex
from scipy import integrate, stats

from pymc_mhext import AdaptiveMH
from pymc_mhext.approximation.defence import with_defensive_components
from pymc_mhext.approximation.fit_draws import fit_draws
from pymc_mhext.approximation.fit_transport import fit_transport
from pymc_mhext.approximation.mixture import Mixture, blend
from pymc_mhext.approximation.mixture_em import single_component
from pymc_mhext.approximation.sample import Sample
from pymc_mhext.approximation.score_matching import match_scores
from pymc_mhext.approximation.transport import TriangularMap
from pymc_mhext.moves.discrete import weighted_redraw
from pymc_mhext.moves.mixture import crank_nicolson, independence_move
from pymc_mhext.stats import Column

BOTH, CONTINUOUS = np.arange(2), np.zeros(2, dtype=bool)
# The second element is shifted by a square of the first, and scaled by its exponential.
WARP = TriangularMap(
    numbers=np.array([[0.2, -0.1], [1.5, 0.7], [0.5, 1.0], [1.3, 0.6], [-2, -2], [2, 2]]),
    order=np.array([[0, 0, 0], [1, 2, 3]]),
    factors=np.array([[0, 4, 4], [2, 2, 4], [2, 4, 4]]),
    coefficients=np.array([1.5, 0.3, 0.4]),
    conditioners=(0,),
)
WARPED = Mixture(
    weights=np.array([0.6, 0.4]),
    means=np.array([[-0.5, 0.2], [0.6, -0.4]]),
    chols=np.array([[[0.6, 0], [0.2, 0.9]], [[0.9, 0], [-0.3, 0.6]]]),
    dofs=np.array([4.0, 12.0]),
    transport=WARP,
)
BARE = replace(single_component(np.ones(2), np.eye(2), 3), untransformed=True)
POOR = replace(
    blend((0.8, WARPED), (0.2, BARE)), compression=np.array([[-1, -2], [1.5, 1], [1.0, 2]])
)


def starts(model, size=4000):
    return exact_points(model(), models.exact_draws(model, np.random.default_rng(0), size))


def funnel_draws(size):
    rng = np.random.default_rng(0)
    v = rng.normal(0, 3, size)
    return np.column_stack([rng.normal(size=(size, 3)) * np.exp(v / 2)[:, None], v])


@pytest.mark.parametrize("width", [None, 0.4, 1.0])
def test_mixture_moves_keep_the_target(width):
    move = independence_move(POOR, BOTH, CONTINUOUS)
    if width:
        move = crank_nicolson(POOR, BOTH, CONTINUOUS, width)
    assert_invariant(drive_moves(models.target(pair), [move]), starts(pair))


@pytest.mark.parametrize("guided", [False, True])
def test_rounded_mixture_moves_keep_a_count(guided):
    arguments = single_component(np.array([3.0]), np.array([[0.9]]), 4), BOTH[:1], np.array([True])
    move = crank_nicolson(*arguments, 0.6) if guided else independence_move(*arguments)
    assert_invariant(drive_moves(models.target(count), [move]), starts(count))


def test_a_weighted_redraw_keeps_a_count():
    move = weighted_redraw(0, np.array([1.0, 2, 4, 5, 8]), np.array([1.0, 5, 1, 9]))  # Never zero.
    assert_invariant(drive_moves(models.target(count), [move]), starts(count))


def test_the_logged_proposal_density_is_the_mixtures():
    chain = make_chain(models.target(pair), [independence_move(POOR, BOTH, CONTINUOUS)])
    [log] = chain.run(1, 200, log=True).log
    np.testing.assert_allclose(log[:, Column.LOGQ_FORWARD], POOR.logpdf(log[:, -2:]))
    np.testing.assert_allclose(log[:, Column.LOGQ_REVERSE], POOR.logpdf(log[:, -4:-2]))


def test_an_unwarped_component_is_scipys_student_t():
    chol, points = WARPED.chols[0], np.random.default_rng(0).normal(size=(20, 2))
    expected = stats.multivariate_t([1, 2], chol @ chol.T, df=5).logpdf(points)
    np.testing.assert_allclose(
        single_component(np.array([1.0, 2]), chol, 5).logpdf(points), expected
    )


def test_a_warped_mixture_integrates_to_one():
    axis = np.sinh(np.linspace(-7, 7, 700))
    grid = np.stack(np.meshgrid(axis, axis), axis=-1)
    density = np.exp(POOR.logpdf(grid.reshape(-1, 2))).reshape(grid.shape[:2])
    assert integrate.trapezoid(integrate.trapezoid(density, axis), axis) == pytest.approx(1, 2e-3)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.tuples(*2 * [st.floats(-60, 60)]))
def test_a_warp_is_undone_by_its_inverse(point):
    points = np.array([point])
    images, forward = WARP.apply(points)
    back, backward = WARP.apply(images, inverse=True)
    np.testing.assert_allclose(back, points, atol=1e-9)
    np.testing.assert_allclose(backward, forward, atol=1e-9)


@pytest.mark.parametrize("model", [gamma, count, nested, simplex, mixed])
def test_the_tuned_step_keeps_the_target(model):
    step = AdaptiveMH(model=model(), steps_per_draw=20)
    assert_invariant(drive_step(step, tune=300, draws=1), starts(model, 2000))


def test_a_warp_closes_a_funnel():
    points = funnel_draws(3000)
    transport = fit_transport(points, np.full(3000, 1 / 3000), 3000)
    images, neck = transport.apply(points)[0], points[:, 3] < -2
    assert transport.conditioners[0] == 3
    np.testing.assert_allclose(images[neck, :3].std(0), images[~neck, :3].std(0), rtol=0.2)


def test_a_fit_takes_as_many_components_as_help():
    rng = np.random.default_rng(0)
    one = rng.normal(size=(2000, 3))
    two = one + np.outer(rng.choice([-4, 4], 2000), [1, 1, 0])
    assert len(fit_draws(Sample.of_draws(one, 2000)).weights) == 1
    fit = with_defensive_components(fit_draws(Sample.of_draws(two, 2000)))
    at_mode, between = fit.logpdf(np.array([[4.0, 4, 0], [0, 0, 0]]))
    assert at_mode > between + 3


def test_slopes_give_a_normal_exactly_from_a_few_crowded_states():
    rng = np.random.default_rng(0)
    chol = np.tril(rng.normal(size=(6, 6))) / 2 + 2 * np.eye(6)
    points = 1 + rng.normal(size=(40, 6)) * 2
    slopes = -(points - 0.5) @ np.linalg.inv(chol @ chol.T)
    mean, found = match_scores(points, slopes, np.eye(6))
    np.testing.assert_allclose(mean, 0.5, atol=0.05)
    np.testing.assert_allclose(found @ found.T, chol @ chol.T, atol=0.2)
