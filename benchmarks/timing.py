"""Timing a whole call."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr

type Row = tuple[str, float, str]  # What was measured, the ratio, and what it is a ratio to.
type MakeStep = Callable[[], Any]

QUIET = {"chains": 2, "cores": 1, "progressbar": False, "compute_convergence_checks": False}


class Timed(NamedTuple):
    seconds: float
    posterior: xr.Dataset

    @property
    def effective_rate(self) -> float:
        return least_ess(self.posterior) / self.seconds


def least_ess(posterior: xr.Dataset) -> float:
    """The lowest bulk or tail effective sample size of any element."""
    sizes = (az.ess(posterior, method=method) for method in ("bulk", "tail"))
    return float(min(np.min(values.values) for size in sizes for values in size.data_vars.values()))


def timed(build: Callable[[], pm.Model], make_step: MakeStep, draws: int, **options: Any) -> Timed:
    """Building the step and calling ``pm.sample``, on a new model, after a short warm-up run."""
    with build():
        pm.sample(10, step=make_step(), **QUIET | options | {"tune": 10})
    with build():
        began = time.perf_counter()
        idata = pm.sample(
            draws, step=make_step(), random_seed=1, **QUIET | {"tune": 1000} | options
        )
        return Timed(time.perf_counter() - began, idata.posterior.to_dataset())


def nutpie(build: Callable[[], pm.Model], draws: int) -> Timed:
    return timed(build, lambda: None, draws, nuts_sampler="nutpie")
