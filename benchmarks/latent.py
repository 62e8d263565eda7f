"""Hundreds of latent variables: against JAGS and PyMC's Gibbs step, and as they grow."""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

import pymc_mhext as mh
from benchmarks.effective import require_agreement
from benchmarks.jags import PROGRAM, JagsModel, timed_jags
from benchmarks.timing import Row, Timed, timed

_DRAWS = 3000


def mixture(size: int = 400) -> tuple[pm.Model, JagsModel]:
    rng = np.random.default_rng(0)
    y = np.where(rng.random(size) < 0.35, rng.normal(2, 0.7, size), rng.normal(4.2, 1, size))
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", [2, 4], 0.4)
        z, sd = pm.Categorical("z", w, shape=size), pm.Gamma("sd", 4, 4, shape=2)
        pm.Normal("y", mu[z], sd[z], observed=y)
    code = """
        w ~ ddirch(c(1, 1))
        for (k in 1:2) { mu[k] ~ dnorm(2 * k, 6.25); sd[k] ~ dgamma(4, 4); t[k] <- sd[k]^-2 }
        for (i in 1:length(y)) { z[i] ~ dcat(w); y[i] ~ dnorm(mu[z[i]], t[z[i]]) }"""
    return model, JagsModel(code, {"y": y}, {})


def capture_recapture() -> tuple[pm.Model, JagsModel]:
    """Animals that are marked on one occasion and looked for on five more."""
    rng, shape = np.random.default_rng(1), (150, 5)
    y = (np.cumprod(rng.random(shape) < 0.75, axis=1) & (rng.random(shape) < 0.4)).astype(int)
    with pm.Model() as model:
        survival, capture = pm.Uniform("survival"), pm.Uniform("capture")
        alive = pm.Bernoulli("alive", 0.5, shape=shape, initval=np.ones(shape, int))
        before = pt.concatenate([pt.ones((shape[0], 1)), alive[:, :-1]], axis=1)
        pm.Potential("survives", pm.logp(pm.Bernoulli.dist(survival * before), alive))
        pm.Bernoulli("y", capture * alive, observed=y)
    code = """
        survival ~ dunif(0, 1); capture ~ dunif(0, 1)
        for (i in 1:150) {
          alive[i, 1] ~ dbern(survival)
          for (t in 2:5) { alive[i, t] ~ dbern(survival * alive[i, t - 1]) }
          for (t in 1:5) { y[i, t] ~ dbern(capture * alive[i, t]) } }"""
    return model, JagsModel(code, {"y": y}, {"alive": np.ones(shape, int)})


def repeated_counts() -> tuple[pm.Model, JagsModel]:
    rng = np.random.default_rng(2)
    y = rng.binomial(rng.poisson(6, (120, 1)), 0.55, (120, 4))
    with pm.Model() as model:
        n = pm.Poisson("n", pm.Gamma("rate", 2, 0.25), initval=y.max(axis=1), shape=120)
        pm.Binomial("y", n[:, None], pm.Uniform("p"), observed=y)
    code = """
        rate ~ dgamma(2, 0.25); p ~ dunif(0, 1)
        for (i in 1:120) { n[i] ~ dpois(rate); for (j in 1:4) { y[i, j] ~ dbin(p, n[i]) } }"""
    return model, JagsModel(code, {"y": y}, {"n": y.max(axis=1)})


def random_intercepts() -> tuple[pm.Model, JagsModel]:
    rng = np.random.default_rng(3)
    x = rng.normal(size=250)
    y = rng.binomial(12, expit(0.7 * x + rng.normal(-0.4, 0.8, 250)))
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("mean", 0, 2), pm.Exponential("sd", 1), shape=250)
        pm.Binomial("y", 12, logit_p=u + pm.Normal("slope", 0, 2) * x, observed=y)
    code = """
        mean ~ dnorm(0, 0.25); slope ~ dnorm(0, 0.25); sd ~ dexp(1)
        for (i in 1:250) { u[i] ~ dnorm(mean, sd^-2)
                           y[i] ~ dbin(ilogit(u[i] + slope * x[i]), 12) }"""
    return model, JagsModel(code, {"y": y, "x": x}, {})


# Each model, and the parameters whose effective draws count.
MODELS = {
    "mixture, 400 labels": (mixture, ["w", "mu", "sd"]),
    "capture-recapture, 750 states": (capture_recapture, ["survival", "capture"]),
    "repeated counts, 120 unbounded": (repeated_counts, ["rate", "p"]),
    "logistic, 250 random intercepts": (random_intercepts, ["mean", "slope", "sd"]),
}


def timed_on(
    build: object, names: list[str], make_step: object, draws: int, **options: object
) -> Timed:
    seconds, posterior = timed(lambda: build()[0], make_step, draws, **options)
    return Timed(seconds, posterior[names])


def against_jags() -> Iterator[Row]:
    ratios = []
    for label, (build, names) in MODELS.items():
        ours = timed_on(build, names, mh.AdaptiveMH, _DRAWS)
        peer = timed_jags(build()[1], names, _DRAWS)
        require_agreement(ours, peer)
        ratios.append(ours.effective_rate / peer.effective_rate)
        yield f"ESS/s: {label}", ratios[-1], "JAGS"
    yield "**ESS/s: geometric mean**", np.exp(np.log(ratios).mean()), "JAGS"


def rows() -> Iterator[Row]:
    if PROGRAM:
        yield from against_jags()
    else:
        print("Skipped the rows against JAGS: install it, or name it in $JAGS.", file=sys.stderr)

    def beside_nuts(step: type) -> Timed:
        build, names = MODELS["mixture, 400 labels"]
        return timed_on(build, names, lambda: step([pm.modelcontext(None)["z"]]), 600, tune=200)

    ours, peer = beside_nuts(mh.AdaptiveMH), beside_nuts(pm.CategoricalGibbsMetropolis)
    ratio = ours.effective_rate / peer.effective_rate
    yield "ESS/s: 400 labels beside NUTS", ratio, "`pm.CategoricalGibbsMetropolis`"

    few, many = (timed_on(partial(mixture, n), [], mh.AdaptiveMH, 500) for n in (1000, 10_000))
    yield "Time: 10,000 labels", many.seconds / few.seconds, "1,000 labels"
