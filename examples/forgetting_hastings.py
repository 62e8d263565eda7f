"""What happens without the Hastings term? A healthy-looking chain on the wrong distribution.

A log-normal walk has q(x | y) / q(y | x) = y / x. Leave that out, and the chain samples p(x) / x,
which turns Gamma(11, 13) into Gamma(10, 13). No convergence diagnostic can tell.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_mhext as mh

SHAPE, RATE = 11, 13


def log_normal_walk(x: pt.TensorVariable) -> pt.TensorVariable:
    return pm.LogNormal.dist(pt.log(x), 0.5)


def main(draws: int = 25_000, figures: Path = Path(__file__).parent / "figures") -> pd.DataFrame:
    options = {"draws": draws, "chains": 4, "cores": 1, "random_seed": 1, "quiet": True}
    with pm.Model():
        pm.Gamma("theta", alpha=SHAPE, beta=RATE)
        try:
            mh.RandomWalkMH(proposal=log_normal_walk, symmetric=True)
        except ValueError as refusal:
            print(f"By default the mistake is refused: {refusal}\n")
        steps = {
            "corrected": mh.RandomWalkMH(proposal=log_normal_walk, record=True),
            "forgotten": mh.RandomWalkMH(
                proposal=log_normal_walk, symmetric=True, check=False, record=True
            ),
        }
        table = mh.compare(steps, **options)  # It warns that the two disagree.
        runs = {label: pm.sample(step=step, **options) for label, step in steps.items()}

    laws = {
        "corrected": stats.gamma(SHAPE, scale=1 / RATE),
        "forgotten": stats.gamma(SHAPE - 1, scale=1 / RATE),
    }
    table["exact mean"] = [law.mean() for law in laws.values()]
    table = table[
        ["mean_theta", "mcse_theta", "exact mean", "acceptance", "r_hat", "disagrees_with"]
    ]
    print(table.round(4).to_string())

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    grid = np.linspace(0.1, 1.9, 200)
    for ax, (label, idata) in zip(axes, runs.items(), strict=True):
        theta = idata.posterior["theta"].to_numpy().ravel()
        ax.hist(theta, bins=grid[::4], density=True, color="0.75", label="draws")
        ax.plot(grid, laws["corrected"].pdf(grid), "k", label="the target, Gamma(11, 13)")
        ax.set(title=f"Hastings term {'kept' if label == 'corrected' else label}", xlabel="theta")
    axes[1].plot(grid, laws["forgotten"].pdf(grid), "C3--", label="Gamma(10, 13)")
    axes[0].set_ylabel("density")
    axes[1].legend(frameon=False, fontsize="small")
    figures.mkdir(exist_ok=True)
    figure.savefig(figures / "forgetting_hastings.png")
    paths = mh.plot_transitions(runs, density=laws["corrected"])
    paths.savefig(figures / "forgetting_hastings_transitions.png")
    return table


if __name__ == "__main__":
    main()
