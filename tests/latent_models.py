"""Models with arrays of latent variables, whose posteriors can be summed or drawn from exactly."""

from functools import cache
from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

GRID = (np.arange(2000) + 0.5) / 2000  # For a parameter with a uniform prior.


class Enumerated:
    """A posterior on ``GRID`` and some cases, from the log joint density of each in each unit."""

    def __init__(self, log_joint):
        self._log_joint = log_joint  # By grid point, unit and case.
        marginal = special.logsumexp(log_joint, axis=2).sum(axis=1)
        self.log_evidence = special.logsumexp(marginal) - np.log(len(GRID))
        self.weights = special.softmax(marginal)
        self.mean = self.weights @ GRID
        self.cases = np.einsum("g,guc->uc", self.weights, special.softmax(log_joint, axis=2))

    def draw(self, rng, count):
        """The parameter, and each unit's case."""
        points = rng.choice(len(GRID), count, p=self.weights)
        log_joint = self._log_joint[points]
        return GRID[points], (log_joint + rng.gumbel(size=log_joint.shape)).argmax(axis=2)


SEEN = np.array([0, 0, 0, 1, 2, 3, 0, 5])
PRESENT, ANIMALS = np.array(list(product([0, 1], range(40)))).T


@cache
def abundance():
    """Zero-inflated counts, of which a share is seen: two arrays, one of them unbounded."""
    with pm.Model() as model:
        present = pm.Bernoulli("present", 0.6, initval=np.ones(8, int), shape=8)
        animals = pm.Poisson("animals", pm.Deterministic("rate", 4.0 * present), initval=SEEN + 1)
        pm.Binomial("seen", animals, pm.Uniform("p"), observed=SEEN)
    return model


@cache
def abundance_posterior():
    prior = stats.bernoulli.logpmf(PRESENT, 0.6) + stats.poisson.logpmf(ANIMALS, 4 * PRESENT)
    return Enumerated(prior + stats.binom.logpmf(SEEN[:, None], ANIMALS, GRID[:, None, None]))


def abundance_draws(rng, count):
    p, cases = abundance_posterior().draw(rng, count)
    return {"p": p, "present": PRESENT[cases], "animals": ANIMALS[cases]}


SIGNAL = np.array([0.3, -0.4, 1.2, 0.9, 1.6, 0.2, 0.5])
PATHS = np.array(list(product(range(2), repeat=7)))


@cache
def hidden_chain():
    """The chain is a ``Potential`` that the user has summed."""
    with pm.Model() as model:
        stay, z = pm.Uniform("stay"), pm.Categorical("z", [0.5, 0.5], shape=7)
        table = pt.stack([[stay, 1 - stay], [0.3, 0.7]])
        pm.Potential("chain", pt.log(table[z[:-1], z[1:]]).sum())
        pm.Normal("y", z, 0.8, observed=SIGNAL)
    return model


@cache
def hidden_chain_posterior():
    tables = np.array([[[stay, 1 - stay], [0.3, 0.7]] for stay in GRID])
    chain = np.log(tables[:, PATHS[:, :-1], PATHS[:, 1:]]).sum(axis=2) + 7 * np.log(0.5)
    return Enumerated((chain + stats.norm.logpdf(SIGNAL, PATHS, 0.8).sum(axis=1))[:, None])


def hidden_chain_draws(rng, count):
    stay, cases = hidden_chain_posterior().draw(rng, count)
    return {"stay": stay, "z": PATHS[cases[:, 0]]}


@cache
def shifted():
    """Each count moves a skewed variable by many of its widths, and that one moves another."""
    with pm.Model() as model:
        m, k = pm.Normal("m"), pm.Poisson("k", 1.0, shape=7)
        pm.Logistic("b", pm.Gumbel("a", m + 3 * k, 1.0), 0.5)
    return model


def shifted_draws(rng, count):
    m, k = rng.normal(size=count), rng.poisson(1.0, (count, 7))
    a = rng.gumbel(m[:, None] + 3 * k)
    return {"m": m, "k": k, "a": a, "b": rng.logistic(a, 0.5)}


EFFECTS = np.random.default_rng(0).normal(3, 2, 400)


@cache
def hierarchy():
    with pm.Model() as model:
        u = pm.Normal("u", pm.Flat("m"), pm.Uniform("tau", 0, 5), shape=len(EFFECTS))
        pm.Normal("y", u, 1, observed=EFFECTS)
    return model


def hierarchy_means():
    """Of ``tau`` and of each effect."""
    variance, deviations = 1 + (5 * GRID) ** 2, EFFECTS - EFFECTS.mean()
    log_marginal = -((len(EFFECTS) - 1) * np.log(variance) + deviations @ deviations / variance) / 2
    weights = special.softmax(log_marginal)
    return weights @ (5 * GRID), EFFECTS - deviations * (weights @ (1 / variance))
