"""Has the chain converged? Dispersed starts, R-hat, ESS, thinning, and a missed mode.

R-hat compares chains with each other, so it can only see a mode that at least one of them found.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_mhext as mh

CHAINS = 4
WEIGHTS, CENTRES = np.array([0.3, 0.7]), np.array([-10.0, 10.0])


def sample(step: object, draws: int, starts: np.ndarray) -> xr.DataTree:
    """One chain from each start. The first half of each is tuning, and is not in the posterior."""
    return pm.sample(
        draws,
        tune=draws,
        step=step,
        chains=len(starts),
        initvals=[{"x": start} for start in starts],
        discard_tuned_samples=False,
        cores=1,
        random_seed=1,
        quiet=True,
    )


def judge(idata: xr.DataTree, exact: float) -> dict[str, float]:
    verdict = mh.report(idata)
    x = verdict.summary.loc["x"]
    return {
        "mean": x["mean"],
        "mcse": x["mcse_mean"],
        "exact mean": exact,
        "R-hat": x["r_hat"],
        "ESS per chain": x["ess_bulk"] / CHAINS,
        "passes": verdict.ok,
    }


def main(draws: int = 25_000, figures: Path = Path(__file__).parent / "figures") -> pd.DataFrame:
    with pm.Model():
        pm.Normal("x", 0, 1)
        starts = np.random.default_rng(1).normal(0, 3, CHAINS)
        normal = sample(mh.RandomWalkMH(scale=2), draws, starts)
    with pm.Model():
        pm.NormalMixture("x", w=WEIGHTS, mu=CENTRES, sigma=1)
        shared = sample(mh.RandomWalkMH(scale=2), draws, np.full(CHAINS, 9.0))
        dispersed = sample(mh.RandomWalkMH(scale=2), draws, np.linspace(-15, 15, CHAINS))

    rows = {
        "normal": judge(normal, 0.0),
        "normal, every 10th draw": judge(normal.isel(draw=slice(None, None, 10)), 0.0),
        "two modes, one start": judge(shared, WEIGHTS @ CENTRES),
        "two modes, dispersed starts": judge(dispersed, WEIGHTS @ CENTRES),
    }
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(f"A walk of width 2, {CHAINS} chains of {draws:,} draws")
    print(table.round(4).to_string())
    print(f"\nOne effective draw takes {draws / table['ESS per chain']['normal']:.1f} transitions.")
    print("Thinning saves memory, but its Monte Carlo error is larger.")
    print("Chains from one start pass every check with the wrong mean. Dispersed starts show it.")

    figures.mkdir(exist_ok=True)
    mh.plot_diagnostics(normal, density=pm.Normal.dist(0, 1)).savefig(figures / "converged.png")
    both_modes = pm.NormalMixture.dist(w=WEIGHTS, mu=CENTRES, sigma=1)
    mh.plot_diagnostics(dispersed, density=both_modes).savefig(figures / "two_modes.png")
    return table


if __name__ == "__main__":
    main()
