"""Fitting an epidemic model that SciPy solves, with a pool of workers and a checkpoint.

Kill this script at any moment and run it again: it continues, and gives the same draws.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from scipy.integrate import solve_ivp

import pymc_mhext as mh

POPULATION = 1000
DAYS = np.arange(1.0, 22.0)
TRUTH = {"transmission": 1.1, "recovery": 0.35}  # Rates a day, from which the data are simulated.


def count_infected(transmission: float, recovery: float) -> np.ndarray:
    """How many are ill on each day, by the SIR model, from three cases on day zero."""

    def rates(day: float, state: np.ndarray) -> list[float]:
        susceptible, infected = state
        infections = transmission * susceptible * infected / POPULATION
        return [-infections, infections - recovery * infected]

    solution = solve_ivp(rates, (0, DAYS[-1]), [POPULATION - 3, 3], t_eval=DAYS, rtol=1e-5)
    if not solution.success:
        return np.full(len(DAYS), np.nan)  # The candidate is rejected, and you are told.
    return np.maximum(solution.y[1], 1e-6)


def build_model(cases: np.ndarray) -> pm.Model:
    solver = pytensor.wrap_py(itypes=[pt.dscalar, pt.dscalar], otypes=[pt.dvector])(count_infected)
    with pm.Model(coords={"day": DAYS}) as model:
        transmission = pm.LogNormal("transmission", 0, 0.7)
        recovery = pm.LogNormal("recovery", -1, 0.7)
        pm.Deterministic("R0", transmission / recovery)
        # In a Deterministic, the solution would be computed again for each draw, outside the pool.
        pm.Poisson("cases", solver(transmission, recovery), observed=cases, dims="day")
    return model


def main(
    draws: int = 1000,
    chains: int = 4,
    workers: int | None = os.cpu_count(),
    checkpoint: Path = Path("slow_ode.checkpoint"),
) -> xr.DataTree:
    cases = np.random.default_rng(1).poisson(count_infected(**TRUTH))
    with build_model(cases), ProcessPoolExecutor(workers) as pool:
        step = mh.AdaptiveMH(executor=pool, checkpoint=checkpoint)
        # The pool is what runs in parallel, so the chains take turns in this process.
        idata = pm.sample(draws, step=step, chains=chains, cores=1, random_seed=1)
    print(mh.report(idata))
    print(f"The data were simulated from {TRUTH}. Delete {checkpoint} to start afresh.")
    return idata


if __name__ == "__main__":  # Spawned workers import this file, and must not run it.
    main()
