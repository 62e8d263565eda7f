"""A costly likelihood's surrogate: its regression, the move that it screens, and whole runs."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import arviz as az
import models
import numpy as np
import pymc as pm
import pytest
from battery import STANDARD_ERRORS, assert_invariant, drive_moves, exact_points, measure
from scipy import stats
from scipy.optimize import check_grad
from slow_runs import as_op

import pymc_mhext as mh
from pymc_mhext.approximation import gaussian_process
from pymc_mhext.approximation.gaussian_process import Hyperparameters
from pymc_mhext.approximation.mixture_em import single_component
from pymc_mhext.approximation.profile import known_ends
from pymc_mhext.approximation.surrogate import Evaluations, Surrogate
from pymc_mhext.kernel.move import Move
from pymc_mhext.moves.mixture import independence_move
from pymc_mhext.moves.screened import Screen, screened
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Routine, routine, run
from pymc_mhext.stats import Kind
from pymc_mhext.target.likelihood import as_one_stage


def regress(log_density, points):
    plain = np.zeros(points.shape[1], dtype=bool)
    surrogate = Surrogate(
        as_one_stage(np.empty((0, 2), dtype=np.int64)), points[None], plain, plain
    )
    data = Evaluations(points, np.zeros(len(points)), log_density(points))
    for _ in range(3):
        density = surrogate.fit(data, tune=True)
    return density


def test_the_gradient_of_the_hyperparameters_loss():
    rng = np.random.default_rng(0)
    points, metric = rng.normal(size=(40, 3)), rng.normal(0, 0.3, (3, 3))
    data = points, np.sin(points).sum(axis=1), rng.uniform(1, 2, 40)
    upper = np.triu_indices(3)

    def loss(free):
        matrix = np.zeros((3, 3))
        matrix[upper] = free[:-1]
        value, slope = gaussian_process._loss(np.append(matrix + matrix.T, free[-1]), *data)
        return value, np.append(2 * slope[:-1].reshape(3, 3)[upper], slope[-1])

    start = np.append((metric - np.eye(3))[upper], -2.0)
    assert check_grad(lambda x: loss(x)[0], lambda x: loss(x)[1], start, epsilon=1e-6) < 1e-4


def test_each_fold_is_the_fit_without_its_points():
    rng = np.random.default_rng(0)
    points, given = rng.normal(size=(50, 2)), Hyperparameters(-np.eye(2), -6.0)
    values, noise, kept = np.sin(2 * points).sum(axis=1), np.ones(50), np.arange(50) % 5 != 1
    whole = gaussian_process.fit_process(points, values, noise, given)
    part = gaussian_process.fit_process(points[kept], values[kept], noise[kept], given)
    np.testing.assert_allclose(whole.trends[0] - whole.trends[2], part.trends[0], atol=1e-6)
    np.testing.assert_allclose((whole.weights[0] - whole.weights[2])[kept], part.weights[0], 1e-5)


def test_the_regression_finds_a_bend_that_follows_no_axis():
    rng = np.random.default_rng(0)
    turn = stats.ortho_group.rvs(6, random_state=rng)
    white = rng.normal(size=(1200, 6))
    bent = white + np.outer(white[:, 0] ** 2, np.eye(6)[1])

    def log_density(points):
        x = points @ turn.T
        return -((x - np.outer(x[:, 0] ** 2, np.eye(6)[1])) ** 2).sum(axis=1) / 2

    seen, fresh = np.split(bent @ turn, [200])
    errors = regress(log_density, seen).over_rows(fresh, fresh)[:, 0] - log_density(fresh)
    assert np.quantile(abs(errors), 0.9) < 0.05


class Wrapped(NamedTuple):
    move: Routine


@routine
def uncorrected(x, y, context, rng, index, step_size):
    run(unpack(context, Wrapped).move, x, y, rng, index, step_size)
    return 0.0, 0.0


@pytest.fixture(scope="module")
def poorly_screened():
    """A surrogate with the wrong shape, and a screen that meets both its floor and its bound."""
    points = np.random.default_rng(0).normal(size=(60, 2))
    surrogate = regress(lambda x: -((x - 0.4) ** 2).sum(axis=1), points)
    mixture = single_component(np.zeros(2), 1.3 * np.eye(2), 5)
    move = independence_move(mixture, np.arange(2), np.zeros(2, dtype=bool))
    draws = np.zeros((200_000, 2))
    logqs = move.routine.over_rows(draws.copy(), draws, np.random.default_rng(1))[:, 0]
    log_ratios = surrogate.over_rows(draws, draws)[:, 0] - logqs
    screen = Screen.for_draws(log_ratios, np.quantile(log_ratios, 0.9), 0.3, 100)
    return screened(move, surrogate, screen)


def test_a_screened_move_keeps_the_target_by_its_hastings_term(poorly_screened):
    draws = models.exact_draws(models.pair, np.random.default_rng(0), 4000)
    starts, target = exact_points(models.pair(), draws), models.target(models.pair)
    assert_invariant(drive_moves(target, [poorly_screened]), starts)
    bare = Move(Routine(uncorrected, Wrapped(poorly_screened.routine)), Kind.INDEPENDENCE)
    assert measure(drive_moves(target, [bare]), starts).drift > STANDARD_ERRORS


def test_a_screened_move_reports_a_normalised_density(poorly_screened):
    axis = np.linspace(-25, 25, 501)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    logqs = poorly_screened.routine.over_rows(grid, grid.copy(), np.random.default_rng(0))[:, 1]
    assert np.exp(logqs).sum() * 0.1**2 == pytest.approx(1, abs=0.01)


def test_a_screen_never_takes_more_tries_than_allowed():
    log_ratios = np.random.default_rng(0).normal(0, 8, 5000)
    for log_bound in 10, 30, 1e6:
        screen = Screen.for_draws(log_ratios, log_bound, 0.01, 50)
        assert np.exp(-screen.log_rate) < 51


class Fit:
    """Two parameters, uniform on (0, 2), and a likelihood in Python that counts its calls."""

    def __init__(self, log_likelihood):
        self.log_likelihood, self.calls = log_likelihood, 0

        def counted(x):
            self.calls += 1
            return np.asarray(log_likelihood(*x), dtype=float)

        with pm.Model() as self.model:
            pm.Potential("likelihood", as_op(counted)(pm.Uniform("x", 0, 2, shape=2)))

    def sample(self, draws=1000, **options):
        self.calls = 0
        quiet = {"progressbar": False, "compute_convergence_checks": False}
        with self.model:
            step = mh.AdaptiveMH(**options)
            return pm.sample(draws, step=step, chains=2, cores=1, random_seed=1, **quiet)

    def assert_exact(self, idata):
        """Against quadrature: the evidence, and each parameter's first two moments."""
        axis = (np.arange(1000) + 0.5) / 500
        grid = np.array(np.meshgrid(axis, axis))
        density = np.nan_to_num(np.exp(self.log_likelihood(*grid)))
        estimate, error = mh.log_evidence(idata)
        assert abs(estimate - np.log(density.mean())) < 5 * error < 0.25
        draws = np.moveaxis(idata.posterior["x"].values, -1, 0)
        for values, exact in zip([*draws, *draws**2], [*grid, *grid**2], strict=True):
            assert abs(values.mean() - np.average(exact, weights=density)) < 5 * az.mcse(values)


LIKELIHOODS = {
    "ridge against the bounds": lambda a, b: -(((a * b - 0.6) / 0.03) ** 2) / 2,
    "two modes": lambda a, b: np.logaddexp(
        -((a - 0.4) ** 2 + (b - a) ** 2) / 0.005, -((a - 1.5) ** 4 + (b - 0.7) ** 2) / 0.001
    ),
    "undefined beyond a wall": lambda a, b: np.where(
        a + b < 2.1, -((a - 1.2) ** 2 + (b - 1) ** 2) / 0.05, np.nan
    ),
}


@pytest.mark.filterwarnings("ignore:The density was NaN")
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_smooth_likelihood_costs_about_a_call_for_each_independent_draw(name, caplog):
    fit = Fit(LIKELIHOODS[name])
    with caplog.at_level(logging.INFO, "pymc"):
        idata = fit.sample()
    assert "screened by a surrogate" in caplog.text
    fit.assert_exact(idata)
    assert az.ess(idata)["x"].min() > 1200
    assert fit.calls < 2000 + 2500


def test_the_climb_to_an_end_follows_a_thin_bent_ridge_beyond_the_known_points():
    def log_density(points):
        return -(points[:, 0] ** 2 + ((points[:, 1] - points[:, 0] ** 2) / 0.1) ** 2) / 2

    along, across = np.random.default_rng(0).normal(size=(2, 200))
    cloud = np.column_stack([along / 3, along**2 / 9 + across / 10])
    with np.errstate(all="ignore"):
        ends, advances = known_ends(cloud, log_density(cloud)).climb(log_density)
    assert ends.points[0, 0] > 3 and ends.points[2, 0] < -3
    assert (log_density(ends.points) > -12).all()
    assert (advances[[0, 2]] > 3).all()


def test_a_rough_likelihood_is_left_to_the_other_moves(caplog):
    fit = Fit(lambda a, b: 2.5 * np.sin(97 * a) * np.sin(89 * b) - (a - 1) ** 2 - (b - 1) ** 2)
    with caplog.at_level(logging.INFO, "pymc"):
        idata = fit.sample()
    assert "screened by a surrogate" not in caplog.text
    fit.assert_exact(idata)


def test_workers_a_checkpoint_and_the_length_of_a_run_change_no_draw(tmp_path):
    fit = Fit(LIKELIHOODS["ridge against the bounds"])
    plain = fit.sample(60).posterior["x"]
    with ThreadPoolExecutor(4) as pool:
        pooled = fit.sample(60, executor=pool, checkpoint=tmp_path / "run.sqlite").posterior["x"]
    np.testing.assert_array_equal(pooled, plain)
    resumed = fit.sample(40, checkpoint=tmp_path / "run.sqlite").posterior["x"]
    np.testing.assert_array_equal(resumed, plain[:, :40])
    assert fit.calls < 20


def test_an_earlier_run_saves_the_search_and_a_cap_is_kept(caplog):
    fit = Fit(LIKELIHOODS["two modes"])
    earlier, afresh = fit.sample(), fit.calls
    with caplog.at_level(logging.INFO, "pymc"):
        fit.assert_exact(fit.sample(start=earlier))
    assert "screened by a surrogate" in caplog.text
    assert fit.calls < afresh
    for cap in 150, 500:
        fit.sample(5, start=earlier, max_tuning_calls=cap, steps_per_draw=1)
        assert fit.calls <= cap + 2 * (5 + 15)
