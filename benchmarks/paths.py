"""Draws per second down each path that users take, and what a gradient buys.

Each row is a single timing of a whole call, with the building of its steps.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from scipy import stats

import pymc_mhext as mh
from benchmarks.models import logistic_data, small_logistic
from benchmarks.timing import MakeStep, Row, timed

DRAWS = 50_000  # In each of two chains.


class WrittenWalk:
    def sample(self, rng: np.random.Generator, current: np.ndarray) -> np.ndarray:
        return 0.9 * current + 0.6 * rng.standard_normal(2)

    def logpdf(self, candidate: np.ndarray, current: np.ndarray) -> float:
        step = candidate - 0.9 * current
        return -step @ step / (2 * 0.6**2)


def shrink(*values: Any) -> Any:
    return [pm.Normal.dist(0.9 * x, 0.6) for x in values]


def jump(*values: Any) -> Any:
    return [pm.Normal.dist(x, 3) for x in values]


def tuned(*values: Any, step_size: Any) -> Any:
    return [pm.Normal.dist(x, step_size) for x in values]


def langevin(x: Any, *, gradient: Any, step_size: Any) -> Any:
    return pm.Normal.dist(x + step_size**2 / 2 * gradient, step_size)


def langevin_pair(a: Any, b: Any, *, gradient: Any, step_size: Any) -> Any:
    pairs = zip((a, b), gradient, strict=True)
    return [langevin(x, gradient=own, step_size=step_size) for x, own in pairs]


BY_NAME = {
    "intercept": lambda intercept, slope: pm.Normal.dist(0.1 * slope, 0.8),
    "slope": lambda slope, intercept: pm.Normal.dist(2 + 0.1 * intercept, 1),
}
MIXTURE = [(0.8, shrink), (0.2, jump)]


def walk(proposal: Any, **options: Any) -> MakeStep:
    return partial(mh.RandomWalkMH, proposal=proposal, **options)


def in_turns(proposal: Any) -> MakeStep:
    """One step for each variable, as `pm.Metropolis` makes."""
    return walk(proposal, blocked=False)


PATHS: dict[str, MakeStep] = {
    "normal walk": partial(mh.RandomWalkMH, scale=0.55),
    "normal walk, tuned": mh.RandomWalkMH,
    "AdaptiveMH": mh.AdaptiveMH,
    "independence, PyMC": lambda: mh.IndependentMH(proposal=pm.StudentT.dist(5, mu=1, sigma=1.5)),
    "independence, SciPy": partial(mh.IndependentMH, proposal=stats.t(5, 1, 1.5)),
    "function": walk(shrink),
    "function, record=True": walk(shrink, record=True),
    "object in NumPy": walk(WrittenWalk()),
    "weighted list": walk(MIXTURE),
    "other variables by name": walk(BY_NAME),
    "step_size": walk(tuned),
    "gradient and step_size": walk(langevin_pair),
    "normal walk, beside another step": partial(mh.RandomWalkMH, scale=1.5, blocked=False),
    "weighted list, beside another step": in_turns(MIXTURE),
    "other variables by name, beside another step": in_turns(BY_NAME),
    "step_size, beside another step": in_turns(tuned),
    "gradient and step_size, beside another step": in_turns(langevin),
}


def regression() -> pm.Model:
    """Fifty coefficients of correlated predictors, and 500 rows."""
    design, _ = logistic_data(500, 50)
    rng = np.random.default_rng(2)
    y = rng.normal(design @ rng.normal(size=50))
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("beta", shape=50), 1, observed=y)
    return model


def rows() -> Iterator[Row]:
    peer = timed(small_logistic, pm.Metropolis, DRAWS).seconds
    for label, make_step in PATHS.items():
        ratio = peer / timed(small_logistic, make_step, DRAWS).seconds
        yield f"Draws/s: {label}", ratio, "`pm.Metropolis`"
    mala, plain = (timed(regression, step, DRAWS) for step in (walk(langevin), mh.RandomWalkMH))
    ratio = mala.effective_rate / plain.effective_rate
    yield "Effective draws/s: MALA, 50 coefficients", ratio, "the tuned normal walk"
