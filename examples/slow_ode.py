"""Fitting an epidemic model that SciPy solves, with a pool of workers and a checkpoint.

Kill this script at any moment and run it again: it continues, and gives the same draws. Each
draw's solution is kept, so the predictions and LOO at the end solve nothing again.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from scipy import stats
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


def build_model(cases: np.ndarray) -> tuple[pm.Model, pt.TensorVariable]:
    """The model, and the solution that its likelihood uses."""
    solver = pytensor.wrap_py(itypes=[pt.dscalar, pt.dscalar], otypes=[pt.dvector])(count_infected)
    with pm.Model(coords={"day": DAYS}) as model:
        transmission = pm.LogNormal("transmission", 0, 0.7)
        recovery = pm.LogNormal("recovery", -1, 0.7)
        pm.Deterministic("R0", transmission / recovery)
        infected = solver(transmission, recovery)
        pm.Poisson("cases", infected, observed=cases, dims="day")
    return model, infected


def plot_predictions(infected: xr.DataArray, cases: np.ndarray, path: Path) -> None:
    counts = infected.copy(data=np.random.default_rng(1).poisson(infected))
    low, high = counts.quantile([0.055, 0.945], ["chain", "draw"])
    figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    axes.fill_between(DAYS, low, high, alpha=0.3, label="89% predictive interval")
    axes.plot(DAYS, infected.mean(["chain", "draw"]), label="posterior mean")
    axes.plot(DAYS, cases, "k.", label="observed")
    axes.set(xlabel="day", ylabel="people ill", xticks=DAYS[::2])
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)
    plt.close(figure)


def main(
    draws: int = 1000,
    chains: int = 4,
    workers: int | None = os.cpu_count(),
    checkpoint: Path = Path("slow_ode.checkpoint"),
    figures: Path = Path(__file__).parent / "figures",
) -> xr.DataTree:
    cases = np.random.default_rng(1).poisson(count_infected(**TRUTH))
    model, solution = build_model(cases)
    with model, ProcessPoolExecutor(workers) as pool:
        # In a Deterministic, the solution would be computed again for each draw, outside the pool.
        step = mh.AdaptiveMH(executor=pool, checkpoint=checkpoint, keep={"infected": solution})
        # The pool is what runs in parallel, so the chains take turns in this process.
        idata = pm.sample(draws, step=step, chains=chains, cores=1, random_seed=1)
    print(mh.report(idata))

    infected = idata.sample_stats["infected"].rename(infected_dim_0="day").assign_coords(day=DAYS)
    plot_predictions(infected, cases, figures / "slow_ode.png")
    pointwise = infected.copy(data=stats.poisson.logpmf(cases, infected))
    idata["log_likelihood"] = xr.Dataset({"cases": pointwise})
    print(az.loo(idata))
    print(f"The data were simulated from {TRUTH}. Delete {checkpoint} to start afresh.")
    return idata


if __name__ == "__main__":  # Spawned workers import this file, and must not run it.
    main()
