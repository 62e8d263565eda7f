"""A likelihood that sleeps 30 ms, on 16 workers. Each time is for the step and ``pm.sample``."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import stats

import pymc_mhext as mh

WORKERS, DRAWS = 16, 500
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

    def run(self, make_step: Callable[..., Any], tune: int, **options: Any) -> float:
        """The seconds that one chain takes."""
        began = time.perf_counter()
        with pm.Model():
            op = pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])(self.log_likelihood)
            pm.Potential("likelihood", op(pm.Normal("x", 0, PRIOR_SD, shape=SIZE)))
            step = make_step(**options)
            pm.sample(DRAWS, tune=tune, step=step, chains=1, cores=1, random_seed=1, quiet=True)
        return time.perf_counter() - began


def independent(**options: Any) -> mh.IndependentMH:
    proposal = stats.multivariate_t(np.ones(SIZE), 1.2 * COVARIANCE, df=5)
    return mh.IndependentMH(proposal=proposal, **options)


def rows(seconds: float = 0.03) -> Iterator[tuple[str, float, str]]:
    """A label, a ratio, and what it is a ratio to."""
    slow = Problem(seconds)
    for make_step in independent, mh.AdaptiveMH:
        Problem(0).run(make_step, 100)  # Compiling would count against whichever ran first.

    with ThreadPoolExecutor(WORKERS) as pool, TemporaryDirectory() as folder:
        alone, pooled = (slow.run(independent, 100, executor=e) for e in (None, pool))
        yield "IndependentMH on 16 workers, speed", alone / pooled, "no executor"

        alone, pooled = (slow.run(mh.AdaptiveMH, 1000, executor=e) for e in (None, pool))
        yield "AdaptiveMH on 16 workers, speed", alone / pooled, "no executor"
        saved = slow.run(mh.AdaptiveMH, 1000, executor=pool, checkpoint=Path(folder, "run"))
        yield "AdaptiveMH on 16 workers with a checkpoint, time", saved / pooled, "no checkpoint"
