"""The density of small random models against PyMC's own, in and out of the support."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.link.basic import PerformLinker

from pymc_mhext.native import graphs
from pymc_mhext.native.routine import python_routine
from pymc_mhext.target import Layout, Target
from pymc_mhext.target.likelihood import run_stages

ROWS = 30  # Enough for the rewrites that use vector instructions.
ORDERED = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 0, 1]}


class Recipe:
    """Adds variables to a model, with parameters that are random functions of earlier ones."""

    def __init__(self, rng):
        self.rng, self.scalars, self.labels = rng, [], []

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def real(self):
        if not self.scalars or self.rng.random() < 0.2:
            return pt.constant(self.rng.normal(), dtype="float64")
        if self.labels and self.rng.random() < 0.5:
            return pt.constant(self.rng.normal(size=3))[self.choose(self.labels)].mean()
        return self.choose([pt.tanh, lambda x: x / 4])(self.choose(self.scalars))

    def positive(self):
        return self.choose([pt.exp, pt.softplus, lambda x: 0.5 + x * x])(self.real())

    def unit(self):
        return pt.sigmoid(self.real())

    def three(self):
        return pt.stack([self.real(), self.real(), 0.0])

    def weights(self):
        return pt.special.softmax(self.three(), axis=0)

    def covariance(self):
        return self.positive() * (np.eye(3) + self.unit() * np.ones((3, 3)))

    def rows(self):
        """A linear predictor, from data that is constant, shared or looked up by group."""
        if self.rng.random() < 0.4:
            return self.three()[self.rng.integers(3, size=ROWS)]
        x = self.rng.normal(size=ROWS)
        return self.real() + self.real() * (pm.Data("x", x) if self.rng.random() < 0.5 else x)

    def add(self, variable):
        self.scalars.append(variable.ravel()[-1].astype("float64"))

    def label(self, variable):
        self.labels.append(variable)
        return variable

    def counts(self, high):
        return self.rng.integers(high, size=ROWS)

    def reals(self, *shape):
        return self.rng.normal(size=shape or ROWS)


PRIORS = [
    lambda r, name: pm.Normal(name, r.real(), r.positive(), shape=2),
    lambda r, name: pm.Normal(name, r.real(), shape=3, **ORDERED),
    lambda r, name: pm.StudentT(name, 1 + r.positive(), mu=r.real()),
    lambda r, name: pm.HalfCauchy(name, r.positive()),
    lambda r, name: pm.Gamma(name, r.positive(), r.positive()),
    lambda r, name: pm.Gamma(name, 2, r.positive(), default_transform=None),
    lambda r, name: pm.Weibull(name, r.positive(), r.positive()),
    lambda r, name: pm.Beta(name, r.positive(), r.positive()),
    lambda r, name: pm.Uniform(name, -r.positive(), r.positive()),
    lambda r, name: pm.Pareto(name, 2, r.positive()),
    lambda r, name: pm.TruncatedNormal(name, r.real(), 1, lower=r.real()),
    lambda r, name: pm.Dirichlet(name, pt.exp(r.three())),
    lambda r, name: pm.ZeroSumNormal(name, r.positive(), shape=3),
    lambda r, name: pm.MvNormal(name, r.three(), r.covariance()),
    lambda r, name: pm.MvNormal(name, r.three(), tau=r.covariance()),
    lambda r, name: pm.NormalMixture(name, r.weights(), r.three(), r.positive()),
    lambda r, name: pm.GaussianRandomWalk(name, r.real(), init_dist=pm.Normal.dist(), steps=2),
    lambda r, name: pm.Poisson(name, r.positive()),
    lambda r, name: pm.NegativeBinomial(name, r.positive(), r.positive(), shape=2),
    lambda r, name: r.label(pm.Bernoulli(name, r.unit(), shape=2)),
    lambda r, name: r.label(pm.Binomial(name, 2, r.unit())),
    lambda r, name: r.label(pm.DiscreteUniform(name, 0, 2)),
    lambda r, name: r.label(pm.Categorical(name, r.weights(), shape=2)),
]
LIKELIHOODS = [
    lambda r: pm.Normal("y", r.rows(), r.positive(), observed=r.reals()),
    lambda r: pm.Normal("y", r.rows(), observed=np.r_[np.nan, r.reals(ROWS - 1)]),
    lambda r: pm.LogNormal("y", r.rows(), r.positive(), observed=np.exp(r.reals())),
    lambda r: pm.Bernoulli("y", logit_p=r.rows(), observed=r.counts(2)),
    lambda r: pm.Binomial("y", 5, pt.sigmoid(r.rows()), observed=r.counts(6)),
    lambda r: pm.Poisson("y", pt.exp(r.rows()), observed=r.counts(6)),
    lambda r: pm.ZeroInflatedPoisson("y", r.unit(), pt.exp(r.rows()), observed=r.counts(3)),
    lambda r: pm.Categorical("y", r.weights(), observed=r.counts(3)),
    lambda r: pm.OrderedLogistic("y", r.rows(), [-1, 1], observed=r.counts(3), compute_p=False),
    lambda r: pm.Censored("y", pm.Normal.dist(r.rows()), 0, None, observed=r.reals().clip(0)),
    lambda r: pm.NormalMixture("y", r.weights(), r.three(), r.positive(), observed=r.reals()),
    lambda r: pm.MvStudentT("y", nu=4, scale=r.covariance(), observed=r.reals(4, 3)),
    lambda r: pm.KroneckerNormal(
        "y", np.zeros(6), [r.covariance(), np.eye(2)], observed=r.reals(6)
    ),
    lambda r: pm.Potential("y", -(pt.linalg.inv(r.covariance()).sum() ** 2)),
    lambda r: pm.Potential("y", -pt.log(pt.linalg.det(r.covariance()))),
    lambda r: pm.Potential("y", pt.switch(r.real() > -3, -r.positive(), -np.inf)),
]


def random_model(rng):
    recipe = Recipe(rng)
    with pm.Model() as model:
        for name in "abc":
            recipe.add(recipe.choose(PRIORS)(recipe, name))
        recipe.choose(LIKELIHOODS)(recipe)
    return model


def pymc_density(model, layout, values):
    """By PyTensor's Python code, which checks bounds: a stray index marks a point as impossible."""
    own = layout.variables if layout.space == "natural" else []
    terms = [model.logp([v], jacobian=v not in own) for v in [*model.basic_RVs, *model.potentials]]
    function = pm.compile(
        model.value_vars, sum(terms), mode="FAST_COMPILE", on_unused_input="ignore"
    )
    for row in values:
        try:
            yield function(
                **{s.name: s.view(row).astype(s.variable.dtype) for s in layout.value_slots}
            )
        except IndexError:
            yield -np.inf


def interpret(x, *, returns=(), writes=None, at=0):
    """``compile_graph`` with all its rewrites, but run by Python, since Numba takes seconds."""
    graph, arguments = graphs._rewrite({x: "x"}, [*returns] if writes is None else [writes])
    thunk, inputs, outputs = PerformLinker().accept(graph).make_thunk()

    def call(state, out, rng):
        for container, value in zip(inputs, [state.copy(), *arguments[1:]], strict=True):
            container.value = value
        thunk()
        results = [container.value for container in outputs]
        if writes is not None:
            out[at:] = results.pop()
        return tuple(map(float, [*results, 0, 0][:2]))

    return python_routine(call)


def check(seed, wild_points):
    rng = np.random.default_rng(seed)
    model = random_model(rng)
    variables = list(rng.permutation(np.array(model.free_RVs, dtype=object)))[: rng.integers(2, 5)]
    layout = Layout(model, variables, ("natural", "unconstrained")[seed % 2])
    with pytensor.config.change_flags(on_opt_error="raise"):
        target = Target(layout)
    assert_allclose(layout.default_values, layout.flatten(model.initial_point()), atol=1e-12)
    integers = np.concatenate([[slot.integer] * slot.size for slot in layout.value_slots])

    steps = rng.normal(size=(30, len(integers))) * np.repeat([0.3, 0.7, 1.5], 10)[:, None]
    values = layout.default_values + np.where(integers, steps.round(), steps)
    expected = np.array(list(pymc_density(model, layout, values)))
    found = run_stages(target.stages, layout.states_from_values(values))[:, :2].sum(axis=1)
    possible = expected > -1e4  # Further out, PyMC's Python code underflows.
    assert possible.any()
    assert_allclose(found[possible], expected[possible], rtol=1e-6, atol=1e-6)
    assert not (found[~possible] > -30).any()

    # A search goes anywhere at all. Nothing may raise there, or read outside an array.
    shape = (wild_points, layout.state.type.shape[0])
    wild = (rng.normal(size=shape) * 10.0 ** rng.choice([0, 0, 0, 1, 2, 3, 9, 300], shape)).round()
    run_stages(target.stages, wild)
    layout.values_from_states(wild)
    layout.natural_from_states(wild)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_compiled_density_is_the_models():
    check(0, wild_points=2000)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(2, 9))
def test_rewritten_density_is_the_models(seed, monkeypatch):
    for module in ("density", "layout", "likelihood"):
        monkeypatch.setattr(f"pymc_mhext.target.{module}.compile_graph", interpret)
    check(seed, wild_points=0)
