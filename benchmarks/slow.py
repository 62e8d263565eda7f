"""A likelihood that sleeps 30 ms, on 16 workers. Each time is for the step and ``pm.sample``."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import stats

import pymc_mhext as mh

WORKERS = 16
SIZE, PRIOR_SD = 3, 3.0
COVARIANCE = 0.1**2 * (0.2 * np.eye(SIZE) + 0.8)
PRECISION = np.linalg.inv(COVARIANCE)


class Problem:
    """Three parameters with correlation 0.8, far narrower than their prior."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def log_likelihood(self, x: np.ndarray) -> np.ndarray:
        time.sleep(self.seconds)
        return np.array(-(x - 1) @ PRECISION @ (x - 1) / 2)

    def log_posterior(self, x: np.ndarray) -> float:
        return float(self.log_likelihood(x) - x @ x / (2 * PRIOR_SD**2))

    def run(self, make_step: Callable[..., Any], tune: int, **options: Any) -> tuple[float, float]:
        """The seconds that one chain of 1,000 draws takes, and its least effective size."""
        began = time.perf_counter()
        with pm.Model():
            op = pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])(self.log_likelihood)
            pm.Potential("likelihood", op(pm.Normal("x", 0, PRIOR_SD, shape=SIZE)))
            step = make_step(**options)
            idata = pm.sample(tune=tune, step=step, chains=1, cores=1, random_seed=1, quiet=True)
        return time.perf_counter() - began, float(az.ess(idata)["x"].min())

    def emcee_rate(self, pool: Executor, steps: int = 500) -> float:
        """Effective draws a second, with a start in the posterior and no burn-in charged."""
        import emcee

        walkers = 2 * WORKERS  # It moves half of them at a time, which just fills the pool.
        start = np.random.default_rng(1).multivariate_normal(np.ones(SIZE), COVARIANCE, walkers)
        state = emcee.State(start, random_state=np.random.RandomState(1).get_state())
        sampler = emcee.EnsembleSampler(walkers, SIZE, self.log_posterior, pool=pool)
        began = time.perf_counter()
        sampler.run_mcmc(state, steps)
        seconds = time.perf_counter() - began
        # So short a run understates the autocorrelation time, which favours emcee.
        return walkers * steps / sampler.get_autocorr_time(tol=0).max() / seconds


def independent(**options: Any) -> mh.IndependentMH:
    proposal = stats.multivariate_t(np.ones(SIZE), 1.2 * COVARIANCE, df=5)
    return mh.IndependentMH(proposal=proposal, **options)


def rows(seconds: float = 0.03) -> Iterator[tuple[str, float, str]]:
    """A label, a ratio, and what it is a ratio to. The goals are 10, 4, 2 and under 1.05."""
    slow = Problem(seconds)
    for make_step in independent, mh.AdaptiveMH:
        Problem(0).run(make_step, 100)  # Compiling would count against whichever ran first.

    with ThreadPoolExecutor(WORKERS) as pool, TemporaryDirectory() as folder:
        alone, pooled = (slow.run(independent, 1000, executor=e)[0] for e in (None, pool))
        yield "IndependentMH on 16 workers, speed", alone / pooled, "no executor"

        paths = (Path(folder, str(number)) for number in itertools.count())
        plain, saved = [], []
        for _ in range(3):  # In turns, so that a busy spell slows both.
            plain.append(slow.run(mh.AdaptiveMH, 1000, executor=pool))
            saved.append(slow.run(mh.AdaptiveMH, 1000, executor=pool, checkpoint=next(paths)))
        pooled, effective = np.median(plain, axis=0)
        alone, _ = slow.run(mh.AdaptiveMH, 1000)
        yield "AdaptiveMH on 16 workers, speed", alone / pooled, "no executor"
        if find_spec("emcee"):
            lead = effective / pooled / slow.emcee_rate(pool)
            yield "AdaptiveMH on 16 workers, ESS per second", lead, "emcee on the same pool"
        cost = np.median(saved, axis=0)[0] / pooled
        yield "AdaptiveMH on 16 workers with a checkpoint, time", cost, "no checkpoint"
