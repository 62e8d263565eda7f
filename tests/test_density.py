"""The compiled density is the model's, stays inside its arrays, and refuses what it must."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.conditional.op import ifelse
from pytensor.graph.replace import graph_replace
from pytensor.tensor import optimize
from scipy import special, stats

import pymc_mhext as mh
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.stats import Evidence
from pymc_mhext.target import Layout, Target
from pymc_mhext.target.likelihood import run_stages
from pymc_mhext.target.point_masses import require_no_point_masses
from pymc_mhext.target.variables import prior_normalisation

QUIET = {"chains": 1, "progressbar": False, "compute_convergence_checks": False, "random_seed": 1}
TRANSITIONS = np.array([[0.8, 0.2], [0.3, 0.7]])
SIGNAL = np.array([-0.4, 1.1, 0.9])
WILD = (-(10**9), -3, -1, 2, 10**9)


@pytensor.config.change_flags(on_opt_error="raise")
def target_of(model, space="unconstrained"):
    return Target(Layout(model, model.free_RVs, space))


def density(target, *states):
    return run_stages(target.stages, np.array(states, dtype=float))[:, :2].sum(axis=1)


@pytest.mark.parametrize("held", [np.array, lambda labels: pm.Data("g", labels)])
@pytest.mark.parametrize("size", [{"shape": 3}, {"dims": "group"}])
def test_fixed_index_past_the_end_is_an_error_when_the_step_is_built(held, size):
    with pm.Model(coords={"group": list("abc")}):
        a = pm.Normal("a", **size)
        pm.Normal("y", a[held([0, 2, 1, 2]) + 1], observed=np.zeros(4))
        with pytest.raises(IndexError, match=r"index 3 .* 'a' is indexed by .* density of 'y'"):
            mh.RandomWalkMH()


def test_unbounded_index_is_named_once_it_strays_with_positive_density():
    with pm.Model() as model:
        k = pm.Poisson("k", 1, shape=2)
        pm.Normal("y", 0, pt.constant([1.0, 2.0, 3.0], name="spread")[k], observed=[0.0, 1.0])
    target = target_of(model)
    expected = stats.poisson(1).logpmf([0, 2]).sum() + stats.norm(0, [1, 3]).logpdf([0, 1]).sum()
    assert_allclose(density(target, [0, 2], [-1, 10**9]), [expected, -np.inf])
    with pytest.raises(IndexError, match=r"index 1000000000 .* 3, .*'spread' is indexed by 'k'"):
        density(target, [0, 10**9])


def by_table(name):
    def logp(z):
        steps = pt.log(TRANSITIONS)[z[:-1], z[1:]].sum()
        return pt.switch(((z >= 0) & (z < 2)).all(), np.log(0.5) + steps, -np.inf)

    start = np.zeros(3, dtype=int)
    return pm.CustomDist(name, logp=logp, dtype="int64", shape=3, initval=start)


def by_loop(name):
    def logp(z):
        def step(before, after):
            return pt.log(TRANSITIONS)[before, after]

        steps = pytensor.scan(step, sequences=[z[:-1], z[1:]], return_updates=False).sum()
        return pt.switch(((z >= 0) & (z < 2)).all(), np.log(0.5) + steps, -np.inf)

    start = np.zeros(3, dtype=int)
    return pm.CustomDist(name, logp=logp, dtype="int64", shape=3, initval=start)


def by_extras(name):
    extras = pytest.importorskip("pymc_extras.distributions")
    first = pm.Categorical.dist([0.5, 0.5])
    return extras.DiscreteMarkovChain(name, P=TRANSITIONS, init_dist=first, shape=3)


@pytest.mark.parametrize(
    "chain", [by_table, pytest.param(by_loop, marks=pytest.mark.slow), by_extras]
)
def test_hidden_markov_chain_has_its_density_and_none_out_of_range(chain):
    with pm.Model() as model:
        pm.Normal("y", pt.constant([-1.0, 1.0])[chain("z")], observed=SIGNAL)
    target, paths = target_of(model), np.array(list(np.ndindex(2, 2, 2)))
    prior = 0.5 * TRANSITIONS[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    expected = np.log(prior) + stats.norm(2 * paths - 1).logpdf(SIGNAL).sum(axis=1)
    assert_allclose(density(target, *paths), expected)
    impossible = [np.roll([wild, 0, 1], shift) for wild in WILD for shift in range(3)]
    assert (density(target, *impossible) == -np.inf).all()


def test_labels_whose_prior_is_python_code_may_stray():
    weights = pytensor.wrap_py([pt.dscalar], [pt.dvector])(lambda a: special.softmax([0, a]))
    with pm.Model() as model:
        z = pm.Categorical("z", weights(pm.Normal("a")), shape=3)
        pm.Normal("y", pt.constant([-1.0, 1.0])[z], observed=SIGNAL)
    found = density(target_of(model), [0, 0, 1, 1], *([0, 0, wild, 1] for wild in WILD))
    expected = stats.norm.logpdf([0, *SIGNAL - [-1, 1, 1]]).sum() + 3 * np.log(0.5)
    assert_allclose(found, [expected, *[-np.inf] * len(WILD)])


@pytest.mark.parametrize("space", ["natural", "unconstrained"])
def test_bound_that_is_looked_up_by_an_integer(space):
    table, weights = np.array([1.0, 2.0, 5.0]), np.array([0.5, 0.3, 0.2])
    with pm.Model():
        x = pm.Uniform("x", 0, pt.constant(table)[pm.Categorical("k", weights)])
        pm.Normal("y", x, observed=1.5)
        idata = pm.sample(20_000, step=mh.RandomWalkMH(space=space), **QUIET)
    mass = weights / table * (stats.norm.cdf(table - 1.5) - stats.norm.cdf(-1.5))
    error = pm.stats.mcse(idata, var_names="k")["k"]
    assert abs(idata.posterior["k"].mean() - mass @ [0, 1, 2] / mass.sum()) < 5 * error < 0.15


def test_potential_or_branch_may_keep_an_index_in_range():
    table = pt.constant([1.0, 2.0])
    with pm.Model() as model:
        k, j = pm.Poisson("k", 1), pm.Poisson("j", 1)
        pm.Normal("x", table[k] + ifelse(j < 2, table[j], pt.constant(np.float64(7))))
        pm.Potential("short", pt.switch(k < 2, 0, -np.inf))
    expected = stats.poisson(1).logpmf([1, 5]).sum() + stats.norm.logpdf(9)
    assert_allclose(density(target_of(model), [1, 5, 0], [2, 0, 0]), [expected, -np.inf])


def _in_loop(x, k):
    return pytensor.scan(lambda i: x[pt.stack([i, i])], sequences=[k], return_updates=False)


UNSAFE = {
    "write": lambda x, k: x[k].inc(1.0),
    "loop": _in_loop,
    "batch": lambda x, k: pt.vectorize(lambda a, i: a[i], "(n),(m)->(m)")(pt.stack([x, x]), k),
    "mask": lambda x, k: x[pt.ones(k[0] + 1) > 0],
    "steps": lambda x, k: pytensor.scan(
        lambda a, total: a + total, [x], [x[0]], n_steps=k[0] + 1, return_updates=False
    ),
}


@pytest.mark.parametrize("expression", UNSAFE.values(), ids=UNSAFE)
def test_no_compiled_graph_leaves_its_arrays(expression):
    x, rng = pt.dvector(shape=(3,)), np.random.default_rng(0)
    graph = expression(x, x[:2].astype("int64")).sum()
    function, safe, stray = compile_graph(x, returns=[graph]), [[2.0, 1, 5]], [[1e6, 1, 5]]
    expected = graph.eval({x: safe[0]}, mode="FAST_COMPILE")
    assert_allclose(function.over_rows(*[np.array(safe)] * 2, rng)[0, 0], expected)
    with pytest.raises(IndexError):
        function.over_rows(*[np.array(stray)] * 2, rng)


def clipped(lower):
    return pm.CustomDist("x", dist=lambda size: pt.clip(pm.Normal.dist(size=size), lower, np.inf))


def spike_and_slab():
    def random(p, rng=None, size=None):
        return rng.normal(size=size) * (rng.random(size) < p)

    def logp(x, p):
        return pt.switch(pt.eq(x, 0), pt.log(1 - p), pt.log(p) + pm.logp(pm.Normal.dist(), x))

    pm.CustomDist("x", pm.Beta("p", 2, 2), random=random, logp=logp, shape=2)


def wrapped(dist, *parameters, shift=0.0):
    return pm.CustomDist("x", dist=lambda size: shift + dist.dist(*parameters, size=size))


GAPPY = np.array([1.0, np.nan, 0.5])
ATOMS = {
    "censored": lambda: pm.Censored("x", pm.Normal.dist(), lower=-6, upper=None),
    "imputed": lambda: pm.Censored("x", pm.Normal.dist(), lower=0, upper=None, observed=GAPPY),
    "hurdle": lambda: pm.HurdleGamma("x", psi=0.6, alpha=2, beta=1),
    "imputed hurdle": lambda: pm.HurdleLogNormal("x", psi=0.6, mu=0, sigma=1, observed=GAPPY),
    "dirac": lambda: pm.Mixture("x", [0.5, 0.5], [pm.DiracDelta.dist(0.0), pm.Normal.dist()]),
    "seldom clipped": lambda: clipped(-6),
    "rounded": lambda: pm.CustomDist(
        "x", dist=lambda size: pm.Normal.dist(0, 1e4, size=size).round()
    ),
    "hand-written": spike_and_slab,
}
NO_ATOMS = {
    "gamma": lambda: pm.Gamma("x", 0.001, 1),
    "custom gamma": lambda: wrapped(pm.Gamma, 0.001, 1),
    "shifted gamma": lambda: wrapped(pm.Gamma, 0.001, 1, shift=5.0),
    "custom beta": lambda: wrapped(pm.Beta, 0.05, 0.05),
    "uncensored": lambda: pm.Censored("x", pm.Normal.dist(shape=2), lower=None, upper=None),
    "counts": lambda: pm.HurdlePoisson("x", psi=0.6, mu=2),
    "clipped parameter": lambda: pm.CustomDist(
        "x", pm.Normal("s"), dist=lambda s, size: pm.Normal.dist(pt.clip(s, 0, 1), size=size)
    ),
    "observed": lambda: pm.Censored("x", pm.Normal.dist(pm.Normal("m")), 0, None, observed=0.0),
}


@pytest.mark.filterwarnings("ignore:Data in")
@pytest.mark.parametrize("build", ATOMS.values(), ids=ATOMS)
def test_point_mass_is_refused_with_the_indicator_form(build):
    with pm.Model():
        build()
        with pytest.raises(ValueError, match=r"(?s)'x(_unobserved)?' puts mass.*pm.Bernoulli"):
            mh.AdaptiveMH()


@pytest.mark.parametrize("build", NO_ATOMS.values(), ids=NO_ATOMS)
def test_rounding_and_counts_are_no_point_masses(build):
    with pm.Model() as model:
        build()
    require_no_point_masses(Layout(model, model.free_RVs, "unconstrained"))


def test_new_model_gets_its_own_density_though_its_graph_looks_the_same():
    weights = np.arange(12.0)
    for _ in range(2):
        with pm.Model() as model:
            x = pm.Flat("x")
            steps = pytensor.scan(
                lambda i, x: x * pt.constant(weights)[i],
                [pt.arange(2)],
                None,
                [x],
                return_updates=False,
            )
            pm.Potential("p", steps.sum())
        assert_allclose(density(target_of(model), [1]), weights[:2].sum())
        weights[:] = weights[::-1].copy()


def test_step_follows_data_that_only_a_custom_density_holds():
    with pm.Model():
        centre = pm.Data("centre", 0.0)
        pm.CustomDist("x", logp=lambda x: -((x - centre) ** 2) / 2)
        step = mh.RandomWalkMH()
        pm.sample(10, tune=10, step=step, **QUIET)
        pm.set_data({"centre": 10.0})
        assert abs(pm.sample(2000, step=step, **QUIET).posterior["x"].mean() - 10) < 0.3


def test_data_of_a_simulators_epsilon_is_followed():
    with pm.Model() as model:
        epsilon = pm.Data("epsilon", 1.0)
        simulate = lambda rng, m, size: rng.normal(m, 1, size)  # noqa: E731
        pm.Simulator("y", simulate, pm.Normal("m"), epsilon=epsilon, observed=SIGNAL)
    assert epsilon in target_of(model).data


@pytest.mark.parametrize("held", [np.array, lambda y: pm.Data("observations", y)])
def test_one_row_of_data_is_not_broadcast_against_many(held):
    with pm.Model():
        x = pm.Data("x", np.ones((3, 2)))
        pm.Normal("y", pm.Normal("a") + x @ pm.Normal("b", shape=2), observed=held(SIGNAL))
        pm.set_data({"x": [[2.0, 1.0]]})
        with pytest.raises(ValueError, match="'x' has length 1 where 3 is needed"):
            mh.RandomWalkMH()


RING = np.array([[0, 1, 1], [1, 0, 1], [1, 1, 0]])
NORMALISED = {
    "car": (lambda: pm.CAR("x", np.zeros(3), RING, 0.5, 1), False),
    "observed car": (
        lambda: pm.CAR("x", np.zeros(3), RING, 0.5, pm.HalfNormal("t"), observed=SIGNAL),
        False,
    ),
    "own density": (
        lambda: pm.CustomDist(
            "x", dist=lambda size: pm.Normal.dist(size=size), logp=lambda x: -x * x
        ),
        False,
    ),
    "nested": (lambda: wrapped(pm.CAR, np.zeros(3), RING, 0.5, 1), False),
    "bare simplex": (lambda: wrapped(pm.Dirichlet, np.ones(3)), False),
    "derived density": (lambda: wrapped(pm.Gamma, 2, 1, shift=1.0), True),
    "truncated": (lambda: pm.Truncated("x", pm.StudentT.dist(3), lower=0), True),
    "mixture": (lambda: pm.NormalMixture("x", [0.5, 0.5], [0, 1], 1), True),
}


@pytest.mark.parametrize(("build", "valid"), NORMALISED.values(), ids=NORMALISED)
def test_evidence_is_vouched_for_only_with_every_constant(build, valid):
    with pm.Model() as model:
        build()
    assert (prior_normalisation(model) == Evidence.VALID) == valid


@pytest.mark.parametrize("solver", ["root", "minimize"])
def test_solver_with_long_vectors_inside_is_python_code(solver):
    with pm.Model() as model:
        a, u = pm.Flat("a"), pt.dvector("u", shape=(16,))
        gap = pt.exp(u) - a
        solution, _ = getattr(optimize, solver)(gap if solver == "root" else gap @ gap, u)
        pm.Potential("p", graph_replace(solution, {u: pt.zeros(16)}).mean())
    target = target_of(model)
    assert target.calls_python
    assert_allclose(density(target, [2]), np.log(2), rtol=1e-4)


def test_ode_solver_is_python_code_and_safe_on_threads():
    times, rates = np.arange(1.0, 4), np.linspace(0.1, 2, 40)
    decay = pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y[0], times, n_states=1, n_theta=1)
    with pm.Model() as model:
        pm.Potential("p", decay(y0=[1.0], theta=[pm.Flat("rate")]).sum())
    target = target_of(model)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(target.log_likelihood, rates[:, None]))
    assert target.calls_python
    assert_allclose(found, np.exp(-np.outer(rates, times)).sum(axis=1), rtol=1e-5)


def test_linear_algebra_of_a_bad_matrix_does_not_raise():
    x = pt.dvector(shape=(4,))
    matrix = x.reshape((2, 2))
    parts = [pt.linalg.inv(matrix)[0, 0], pt.linalg.det(matrix), pt.linalg.eigh(matrix)[0][1]]
    rows, found = np.array([[2, 1, 1, 2], [1, 1, 1, 1], [np.inf, 1, 1, np.nan]]), np.empty((3, 3))
    compile_graph(x, writes=pt.stack(parts)).over_rows(rows, found)
    assert_allclose(found, [[2 / 3, 3, 3], [np.nan, 0, 2], [np.nan] * 3])


def test_mixture_agrees_with_scipy_where_components_vanish():
    x, data = pt.dvector(shape=(6,)), np.linspace(-40, 40, 30)
    terms = pt.log(x[:3]) + pm.logp(pm.Normal.dist(x[3:]), data[:, None])
    weights = [[0.2, 0.3, 0.5], [0, 0, 1], [1, 0, 0], [0, 0, 0], [np.nan, 1, 1], [1, np.inf, 1]]
    rows, found = np.hstack([weights, [[-5, 0, 5]] * 6]), np.empty((6, 30))
    compile_graph(x, writes=pt.logsumexp(terms, axis=-1)).over_rows(rows, found)
    with np.errstate(all="ignore"):
        each = np.log(weights)[:, None] + stats.norm([-5, 0, 5]).logpdf(data[:, None])
        assert_allclose(found, special.logsumexp(each, axis=-1), rtol=1e-13)
