"""Integers that cannot change alone: flips with partners, swaps, and transfers that keep sums."""

import itertools
from dataclasses import replace
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from battery import assert_invariant, drive_moves, exact_points, make_chain
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse, stats
from scipy.special import softmax

import pymc_mhext as mh
from pymc_mhext.approximation.lattice import null_steps
from pymc_mhext.approximation.parabolas import fit_normals
from pymc_mhext.moves.flip import Scan, flip
from pymc_mhext.moves.lattice_walk import lattice_walk
from pymc_mhext.moves.normal_walk import element_walks
from pymc_mhext.moves.swap import any_swap, listed_swap
from pymc_mhext.native.routine import python_routine
from pymc_mhext.target import Layout, Target
from pymc_mhext.target.sums import find_sums
from pymc_mhext.warmup.expansion import expand, other_reals
from pymc_mhext.warmup.partners import find_units

X = np.random.default_rng(0).normal(size=(60, 8))
X[:, 1] = X[:, 0] + 0.02 * X[:, 1]  # Twins,
X[:, 2] += 3  # and one that leans on the intercept.
Y = np.random.default_rng(1).normal(2 * X[:, 0] + 0.3 * X[:, 2] + 0.3 * X[:, 3])
MODELS = np.array(list(itertools.product([0, 1], repeat=8)))
TABLE = np.array([[4, 0, 2, 1], [1, 5, 0, 3], [2, 2, 6, 0]])


def require(name, condition):
    pm.Potential(name, pt.switch(pt.all(condition), 0, -np.inf))


def regression(slab, spike=0, count=None):
    with pm.Model() as model:
        on = pm.Bernoulli("on", 0.5, shape=8, initval=np.arange(8) // 5)
        b = pm.Normal("b", 0, pt.where(on, slab, spike) if spike else slab, shape=8)
        if count:
            require("count", pt.eq(on.sum(), count))
        pm.Normal("y", pm.Normal("a", 0, 5) + X @ (b if spike else on * b), 1, observed=Y)
    return model


def model_probs(slab, spike=0, count=None):
    covariances = (np.eye(60) + 25 + X * np.where(on, slab, spike) ** 2 @ X.T for on in MODELS)
    logps = [-np.linalg.slogdet(c)[1] / 2 - Y @ np.linalg.solve(c, Y) / 2 for c in covariances]
    return softmax(np.where(count is None or MODELS.sum(axis=1) == count, logps, -np.inf))


def sample(model, seed=1, draws=1000, **options):
    quiet = {"progressbar": False, "compute_convergence_checks": False, "random_seed": seed}
    with model:
        return pm.sample(draws, step=mh.AdaptiveMH(**options), chains=2, cores=1, **quiet)


def assert_means(idata, name, expected):
    draws = idata.posterior[name].to_numpy().reshape(2, -1, np.size(expected)) * 1.0
    assert min(az.ess(d, method="mean") for d in np.moveaxis(draws, 2, 0) if d.std()) > 400
    errors = np.maximum(draws.std(axis=(0, 1)), 0.05) / np.sqrt(400)
    assert (abs(draws.mean(axis=(0, 1)) - np.ravel(expected)) < 4 * errors).all()
    assert mh.report(idata).ok


def unconstrained(model):
    return Target(Layout(model, model.free_RVs, "unconstrained"))


def expansion_of(target):
    layout = target.layout
    walks = element_walks(np.arange(1), np.ones(1), layout.integers, layout.angles)
    chain = make_chain(target, walks)
    units = find_units(chain, np.full(layout.size, 0.3), np.inf)
    return expand(chain, units, other_reals(chain, units), chain.current)


@cache
def selection():
    """A target, exact draws from it, and its expansion."""
    rng, model, draws = np.random.default_rng(0), regression(2.0), {"on": [], "a": [], "b": []}
    for on in rng.choice(MODELS, 2500, p=model_probs(2.0)):
        design = np.column_stack([np.ones(60), X * on])
        covariance = np.linalg.inv(design.T @ design + np.diag([1 / 25, *[1 / 4] * 8]))
        a, *b = rng.multivariate_normal(covariance @ design.T @ Y, covariance, method="cholesky")
        for name, value in zip(draws, [on, a, b], strict=True):
            draws[name].append(value)
    target = unconstrained(model)
    return target, exact_points(model, draws), expansion_of(target)


def poor_flip(target, expansion, updates, reach=0.0):
    """With a wrong expansion, which the accept rule must make up for."""
    count, members = len(expansion.lowest), len(expansion.bounds) - 1
    wrong = expansion._replace(
        hessian=0.8 * expansion.hessian,
        gradient=0.8 * expansion.gradient,
        means=expansion.means + 0.5,
        peaks=expansion.peaks + np.arange(expansion.peaks.shape[1]) / 2,
    )
    mates = (1 - np.eye(count, members)).cumsum(axis=1)
    alone, paired = np.arange(count) != 5, np.full(count, 0.5)
    scan = Scan(np.arange(count), np.full(count, reach), alone, paired, mates)
    return flip(wrong, scan, target.stages[: target.first_costly], updates)


def without_hastings(move):
    def propose(x, y, rng):
        move.routine.over_rows(x[None], y[None], rng)
        return 0.0, 0.0

    return replace(move, routine=python_routine(propose))


@pytest.mark.parametrize("updates", [1, 2, 11])
def test_flips_keep_a_selection(updates):
    target, starts, expansion = selection()
    drive = drive_moves(target, [poor_flip(target, expansion, updates)], transitions=200 // updates)
    assert_invariant(drive, starts, least_moved=0.05)


def test_flips_need_their_hastings_term():
    target, starts, expansion = selection()
    drive = drive_moves(target, [without_hastings(poor_flip(target, expansion, 1))], transitions=40)
    with pytest.raises(AssertionError, match="the distribution changed"):
        assert_invariant(drive, starts[:1000], least_moved=0)


@pytest.mark.parametrize("updates", [1, 5])
def test_flips_carry_what_a_count_shifts_beyond_their_tables(updates):
    with pm.Model() as model:
        pm.StudentT("x", 4, mu=20 * pm.Poisson("k", [2, 600]), sigma=1)
    rng, target = np.random.default_rng(0), unconstrained(model)
    k = rng.poisson([2, 600], (3000, 2))
    starts = exact_points(model, {"k": k, "x": 20 * k + rng.standard_t(4, k.shape)})
    move = poor_flip(target, expansion_of(target), updates, reach=3.0)
    assert_invariant(drive_moves(target, [move], transitions=60), starts)


def test_the_expansion_of_a_linear_model_is_exact():
    _, _, expansion = selection()
    design = np.column_stack([X, np.ones(60)])
    np.testing.assert_allclose(expansion.hessian[8:, 8:], -design.T @ design, atol=1e-6)
    np.testing.assert_allclose(expansion.gradient[8:], design.T @ Y, atol=1e-6)
    np.testing.assert_allclose(expansion.precisions[8:16], 1 / 4)
    assert (expansion.active[8:16] == [0, 1]).all()


def test_parabolas_find_far_and_narrow_peaks():
    modes, scales = np.array([0, 1e4, -3, 50]), np.array([1e-6, 1, 1e4, 0.1])
    found = fit_normals(
        lambda i, x: stats.t(30, modes[i], scales[i]).logpdf(x), np.zeros(4), np.ones(4)
    )
    assert (abs(found[0] - modes) < 0.1 * scales).all()
    np.testing.assert_allclose(found[1], scales, rtol=0.1)


@cache
def margins():
    with pm.Model() as model:
        z = pm.Poisson("z", 3, shape=(3, 4), initval=TABLE)
        require("rows", pt.eq(z.sum(axis=1), TABLE.sum(axis=1)))
        pm.DiracDelta("columns", z.sum(axis=0), observed=TABLE.sum(axis=0))
    return model


def test_a_lattice_walk_keeps_a_table():
    target = unconstrained(margins())
    weights = np.vstack(find_sums(target.layout, target.layout.default_values))
    steps = null_steps(weights, np.random.default_rng(0))
    assert steps.shape[0] >= 18  # Every pair of rows with every pair of columns.
    tables = stats.random_table(TABLE.sum(axis=1), TABLE.sum(axis=0), seed=0).rvs(2000)
    drive = drive_moves(target, [lattice_walk(steps, list(np.arange(12)[:, None]))], transitions=40)
    assert_invariant(drive, exact_points(margins(), {"z": tables}))


@pytest.mark.parametrize(
    "make",
    [
        lambda: any_swap(np.arange(4)),
        lambda: listed_swap(np.array([[0, 1], [0, 1], [1, 2], [3, 0]])),
        lambda: lattice_walk(sparse.csr_array([[2, -1]]), [np.arange(3), np.array([3])]),
    ],
    ids=["any", "listed", "groups"],
)
def test_symmetric_moves_keep_unequal_counts(make):
    with pm.Model() as model:
        pm.Poisson("z", rates := [1, 2, 2.5, 4])
    starts = exact_points(model, {"z": np.random.default_rng(0).poisson(rates, (3000, 4))})
    assert_invariant(drive_moves(unconstrained(model), [make()], transitions=20), starts)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    arrays(np.int64, st.tuples(st.integers(1, 3), st.integers(2, 6)), elements=st.integers(-9, 9))
)
def test_steps_keep_the_sums_and_span_all_that_do(weights):
    steps = null_steps(weights, np.random.default_rng(0)).toarray()
    assert not (steps @ weights.T).any()
    free = weights.shape[1] - np.linalg.matrix_rank(weights)
    assert (np.linalg.matrix_rank(steps) if len(steps) else 0) == free


def test_sums_are_read_across_variables_and_through_weights():
    with pm.Model() as model:
        a, b = pm.Poisson("a", 3, shape=3), pm.Poisson("b", 3)
        require("equal", pt.eq(a[:2].sum(), 2 * b))
        pm.Normal("mean", (a * [0.5, 0.75, 0]).mean(), 1, observed=1)
        pm.Normal("product", a[0] * b + pm.Normal("x") * a[1], 1, observed=1)
    layout = Layout(model, model.free_RVs, "unconstrained")
    sums = find_sums(layout, layout.default_values)
    assert sorted(rows.tolist() for rows in sums) == [[[1, 1, 0, -2]], [[2, 3, 0, 0]]]


@pytest.mark.parametrize(
    "prior",
    [
        {"slab": 100.0},
        {"slab": 10.0, "spike": 1e-4},
        pytest.param({"slab": 1e4, "count": 3}, marks=pytest.mark.slow),
    ],
    ids=["vague", "spike", "three"],
)
def test_inclusion_probabilities(prior):
    assert_means(sample(regression(**prior)), "on", model_probs(**prior) @ MODELS)


@pytest.mark.slow
def test_indicators_written_one_by_one():
    with pm.Model() as model:
        on = pm.Deterministic("on", pt.stack([pm.Bernoulli(f"on{i}", 0.5) for i in range(8)]))
        b = pm.Normal("b", 0, 1e4, shape=8)
        pm.Normal("y", pm.Normal("a", 0, 5) + X @ (on * b), 1, observed=Y)
    assert_means(sample(model), "on", model_probs(1e4) @ MODELS)


def test_beside_another_step_every_draw_tries_every_indicator():
    with regression(1.0):
        steps = [mh.AdaptiveMH("on", record=True, steps_per_draw=12), mh.AdaptiveMH(["a", "b"])]
        idata = pm.sample(200, tune=100, step=steps, chains=1, random_seed=1, progressbar=False)
    table = mh.transitions(idata).query("move == 'element'")
    tried = [table[f"current_on[{i}]"] != table[f"candidate_on[{i}]"] for i in range(8)]
    # One turn in ten proposes to stay. Picks at random would miss an element in over a quarter.
    assert np.mean([element.groupby(table["draw"]).any() for element in tried]) > 0.88


def test_a_selection_in_python_takes_few_calls_and_counts_each():
    calls = []

    def loglike(effects):
        calls.append(1)
        return np.array(-((Y - X @ effects[1:] - effects[0]) ** 2).sum() / 2)

    with pm.Model() as model:
        effects = pm.Bernoulli("on", 0.5, shape=8) * pm.Normal("b", 0, 100, shape=8)
        effects = pt.concatenate([pm.Normal("a", 0, 5)[None], effects])
        pm.Potential("y", pytensor.wrap_py([pt.dvector], [pt.dscalar])(loglike)(effects))
    assert_means(sample(model), "on", model_probs(100.0) @ MODELS)
    assert len(calls) < 50_000
    calls.clear()
    sample(model, draws=2, steps_per_draw=1, max_tuning_calls=3000)
    assert len(calls) < 3100


def test_a_flip_is_recorded_and_explained():
    idata = sample(regression(100.0), draws=50, record=True)
    table = mh.transitions(idata)
    row = table[(table["move"] == "flip") & table["accepted"]].iloc[0]
    assert "flip move" in str(mh.explain(idata, chain=int(row["chain"]), draw=int(row["draw"])))


def test_a_table_with_fixed_margins():
    expected = np.outer(TABLE.sum(axis=1), TABLE.sum(axis=0)) / TABLE.sum()
    assert_means(sample(margins()), "z", expected)


@pytest.mark.slow
def test_a_permutation():
    y, orders = (
        np.array([3.0, 0, 1, 6, 2, 4.5, 3]),
        np.array(list(itertools.permutations(range(7)))),
    )
    with pm.Model() as model:
        order = pm.DiscreteUniform("order", 0, 6, shape=7, initval=np.arange(7))
        require("distinct", pt.eq(pt.sort(order), np.arange(7)))
        pm.Normal("y", order, 1.5, observed=y)
    expected = softmax(-((orders - y) ** 2).sum(axis=1) / 4.5) @ orders
    assert_means(sample(model), "order", expected)


@pytest.mark.parametrize(
    ("holds", "cause"),
    [(lambda z: z.sum() == 28, None), (lambda z: z @ z == 140, "may reach only some")],
    ids=["sum", "squares"],
)
def test_a_constraint_in_python_is_kept_or_reported(holds, cause):
    density = pytensor.wrap_py([pt.lvector], [pt.dscalar])(lambda z: np.where(holds(z), 0, -np.inf))
    with pm.Model() as model:
        pm.Potential("holds", density(pm.Poisson("z", np.arange(3, 10), initval=np.arange(1, 8))))
    idata = sample(model, draws=200 if cause else 1000)
    if cause:
        assert cause in str(mh.report(idata).problems)
    else:
        assert_means(idata, "z", np.arange(3, 10) * 28 / 42)


def test_integers_that_no_move_can_change_are_not_called_certain():
    with pm.Model() as model:
        square = (np.arange(3)[:, None] + np.arange(3)) % 3
        z = pm.DiscreteUniform("z", 0, 2, shape=(3, 3), initval=square)
        require("latin", pt.eq((z**2).sum(0), 5) & pt.eq((z**2).sum(1), 5))
    assert "never moved" in str(mh.report(sample(model, draws=200)).problems)
