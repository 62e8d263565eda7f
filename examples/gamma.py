"""Six ways to sample Gamma(shape 11, rate 13), beside the exact answer.

Four are right. One has a proposal so far from the target that it hardly moves, and says so. The
last gives an asymmetric proposal to pm.Metropolis, which applies no Hastings correction: its
diagnostics look healthy, and it samples Gamma(10, 13).
"""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from scipy import stats

import pymc_mhext as mh

SHAPE, RATE = 11, 13
EXACT = stats.gamma(SHAPE, scale=1 / RATE)
CHAINS = 4
FAR = "IndependentMH, N(3, 0.71)"
UNCORRECTED = "pm.Metropolis, log-normal walk"
FAULTS = {FAR: "(too far away: it hardly moves)", UNCORRECTED: "(no Hastings term: wrong answer)"}


class LogNormalMetropolis(pm.Metropolis):
    """pm.Metropolis with the proposal x * exp(0.5 z). Its accept rule is untouched."""

    def astep(self, q0):
        self.proposal_dist = lambda rng: q0.data * np.expm1(0.5 * rng.normal())
        self.scaling = np.ones(1)
        return super().astep(q0)


def sample_all(draws: int) -> dict[str, xr.DataTree]:
    def sample(step, start: float) -> xr.DataTree:
        options = {"chains": CHAINS, "cores": 1, "random_seed": 1, "progressbar": False}
        return pm.sample(draws, step=step, initvals={"theta": start}, **options)

    with pm.Model():
        pm.Gamma("theta", alpha=SHAPE, beta=RATE)
        near = mh.IndependentMH(proposal=pm.Normal.dist(1, 0.5**0.5))
        far = mh.IndependentMH(proposal=stats.norm(3, 0.5**0.5))  # SciPy's serve as well.
        normal = mh.RandomWalkMH(scale=0.1**0.5)
        log_normal = mh.RandomWalkMH(proposal=lambda x: pm.LogNormal.dist(pt.log(x), 0.5))
        runs = {
            "IndependentMH, N(1, 0.71)": sample(near, 3),
            "RandomWalkMH, normal walk": sample(normal, 5),
            "RandomWalkMH, log-normal walk": sample(log_normal, 1),
            FAR: sample(far, 3),
            "pm.Metropolis, its own walk": sample(pm.Metropolis(), 1),
        }
    with pm.Model():
        # With no transform, pm.Metropolis proposes on theta's own scale, as the steps above do.
        pm.Gamma("theta", alpha=SHAPE, beta=RATE, default_transform=None)
        runs[UNCORRECTED] = sample(LogNormalMetropolis(), 1)
    return runs


def summarise(runs: dict[str, xr.DataTree]) -> pd.DataFrame:
    rows = {"exact": pd.Series({"mean": EXACT.mean(), "sd": EXACT.std()})}
    for label, idata in runs.items():
        rows[label] = az.summary(idata, round_to="none").loc["theta"]
        rows[label]["acceptance"] = np.mean(np.diff(idata.posterior["theta"]) != 0)
    return pd.DataFrame(rows).T[["mean", "mcse_mean", "sd", "acceptance", "ess_bulk", "r_hat"]]


def plot_histograms(runs: dict[str, xr.DataTree], table: pd.DataFrame) -> plt.Figure:
    figure, axes = plt.subplots(
        2, 3, figsize=(11, 6), sharex=True, sharey=True, layout="constrained"
    )
    grid = np.linspace(0.1, 1.9, 181)
    for ax, (label, idata) in zip(axes.flat, runs.items(), strict=True):
        theta, row = idata.posterior["theta"].to_numpy().ravel(), table.loc[label]
        colour = "#eab3a6" if label in FAULTS else "#a9c6e3"
        ax.hist(theta, bins=grid[::4], density=True, color=colour)
        ax.plot(grid, EXACT.pdf(grid), "k", label=f"target, mean {EXACT.mean():.3f}")
        facts = (
            f"mean {row['mean']:.3f} ± {row['mcse_mean']:.3f}\naccepts {row['acceptance']:.1%}\n"
            f"ESS {row['ess_bulk']:,.0f}\nR-hat {row['r_hat']:.2f}"
        )
        ax.text(0.98, 0.96, facts, transform=ax.transAxes, ha="right", va="top", size="small")
        ax.set_title(f"{label}\n{FAULTS[label]}" if label in FAULTS else label, size="medium")
        ax.spines[["top", "right"]].set_visible(False)
    wrong = stats.gamma(SHAPE - 1, scale=1 / RATE)
    axes[1, 2].plot(grid, wrong.pdf(grid), "C3--", label=f"Gamma(10, 13), mean {wrong.mean():.3f}")
    figure.legend(handles=axes[1, 2].lines, loc="outside upper center", ncols=2, frameon=False)
    plt.setp(axes[1], xlabel=r"$\theta$", xlim=(grid[0], grid[-1]))
    plt.setp(axes[:, 0], ylabel="density")
    return figure


def plot_traces(runs: dict[str, xr.DataTree]) -> plt.Figure:
    opening = {label: idata.posterior["theta"][:2, :500] for label, idata in runs.items()}
    traces = az.plot_trace(
        xr.DataTree.from_dict({"posterior": xr.Dataset(opening)}),
        backend="matplotlib",
        col_wrap=3,
        visuals={"trace": {"width": 0.7}},
        figure_kwargs={"figsize": (11, 5.5), "sharey": True, "layout": "constrained"},
    )
    figure = traces.viz["figure"].item()
    figure.suptitle("The first draws of two chains, after burn-in")
    figure.supylabel(r"$\theta$")
    return figure


def main(draws: int = 25_000, figures: Path = Path(__file__).parent / "figures") -> pd.DataFrame:
    runs = sample_all(draws)
    table = summarise(runs)
    print(f"\nGamma({SHAPE}, {RATE}), from {CHAINS} chains of {draws:,} draws")
    print(table.round(4).round({"ess_bulk": 0}).to_string(na_rep=""))
    figures.mkdir(exist_ok=True)
    plot_histograms(runs, table).savefig(figures / "gamma.png", dpi=150)
    plot_traces(runs).savefig(figures / "gamma_trace.png", dpi=150)
    print(f"Saved gamma.png and gamma_trace.png in {figures}")
    return table


if __name__ == "__main__":
    main()
