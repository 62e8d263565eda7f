"""Logistic regression on twenty points, by four samplers and by quadrature.

The posterior has no closed form, but with two parameters a fine grid gives the exact answer.
"""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from matplotlib.lines import Line2D
from scipy import special, stats

import pymc_mhext as mh

X = np.array([-25, -20, -15, -10, -5, 0, 0, 5, 10, 15, 20, 25, -12, 7, 18, -3, 11, -22, 2, 22]) / 10
Y = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0, 1])
PRIOR_SD = 2.5
CHAINS = 4
WALK = "RandomWalkMH, sd 0.55"


def build_model() -> pm.Model:
    with pm.Model() as model:
        intercept = pm.Normal("intercept", 0, PRIOR_SD)
        slope = pm.Normal("slope", 0, PRIOR_SD)
        pm.Bernoulli("y", logit_p=intercept + slope * X, observed=Y)
    return model


def sample_all(draws: int) -> dict[str, xr.DataTree]:
    with build_model():
        steps = {
            WALK: mh.RandomWalkMH(scale=0.55, jitter=False),
            "RandomWalkMH, tuned": mh.RandomWalkMH(),
            "IndependentMH, Student-t": mh.IndependentMH(
                proposal=stats.multivariate_t(loc=[0, 2], shape=0.5, df=5)
            ),
            "pm.Metropolis": pm.Metropolis(),
        }
        options = {"chains": CHAINS, "cores": 1, "random_seed": 1, "progressbar": False}
        return {
            label: pm.sample(draws, tune=draws // 5, step=step, **options)
            for label, step in steps.items()
        }


def exact_posterior() -> xr.DataArray:
    """The posterior probability of each cell of a fine grid."""
    intercept, slope = np.linspace(-5, 5, 401), np.linspace(-2, 10, 481)
    a, b = np.meshgrid(intercept, slope, indexing="ij")
    log_likelihood = special.log_expit((2 * Y - 1) * (a[..., None] + b[..., None] * X)).sum(axis=-1)
    mass = special.softmax(log_likelihood - (a**2 + b**2) / (2 * PRIOR_SD**2))
    return xr.DataArray(mass, coords={"intercept": intercept, "slope": slope})


def quantities(values: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """What the table reports, for draws or for grid points."""
    intercept, slope = values["intercept"], values["slope"]
    probability = special.expit(intercept + slope)
    return xr.Dataset({"intercept": intercept, "slope": slope, "P(y=1 | x=1)": probability})


def summarise(runs: dict[str, xr.DataTree], mass: xr.DataArray) -> pd.DataFrame:
    exact = {}
    for name in ("intercept", "slope", "P(y=1 | x=1)"):
        weighted = quantities(mass)[name].broadcast_like(mass).weighted(mass)
        exact[name] = {"exact mean": weighted.mean().item(), "exact sd": weighted.std().item()}
    tables = {
        label: az.summary(quantities(idata.posterior), round_to="none").join(pd.DataFrame(exact).T)
        for label, idata in runs.items()
    }
    return pd.concat(tables)[
        ["mean", "exact mean", "mcse_mean", "sd", "exact sd", "ess_bulk", "r_hat"]
    ]


def plot_posterior_and_curves(idata: xr.DataTree, mass: xr.DataArray) -> plt.Figure:
    figure, (joint, fit) = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
    intercept, slope = (idata.posterior[name].to_numpy().ravel() for name in ("intercept", "slope"))

    shown = slice(None, None, max(1, len(slope) // 5000))
    joint.scatter(intercept[shown], slope[shown], s=5, alpha=0.25, linewidths=0)
    ranked = np.sort(mass, axis=None)[::-1]
    shares = {ranked[np.searchsorted(ranked.cumsum(), p)]: f"{p:.0%}" for p in (0.99, 0.9, 0.5)}
    contours = joint.contour(
        mass["intercept"], mass["slope"], mass.T, list(shares), colors="k", linewidths=1
    )
    joint.set(xlabel="intercept", ylabel="slope", xlim=(-2.7, 3), ylim=(-0.3, 5.7))
    joint.clabel(contours, fmt=shares, manual=[(0.1, 4.9), (0.1, 3.7), (0.1, 2.6)])
    dot = Line2D([], [], marker=".", linestyle="", label="draws")
    joint.legend(handles=[dot, Line2D([], [], color="k", label="exact")], frameon=False)
    joint.set_title("Joint posterior")

    x = np.linspace(-3, 3, 121)
    curves = special.expit(intercept[shown, None] + slope[shown, None] * x)
    bundle = fit.plot(x, curves[:: max(1, len(curves) // 150)].T, "C0", alpha=0.12, linewidth=0.8)
    band = fit.plot(x, np.quantile(curves, [0.025, 0.975], axis=0).T, "k--", linewidth=1)
    [mean] = fit.plot(x, curves.mean(axis=0), "k")
    [data] = fit.plot(X, Y, "o", color="C3", markeredgecolor="white")
    fit.legend(
        [data, Line2D([], [], color=bundle[0].get_color(), alpha=0.5), mean, band[0]],
        ["data", "one curve per draw", "posterior mean", "95% interval"],
        loc="lower right",
        bbox_to_anchor=(1, 0.12),
        frameon=False,
    )
    fit.set(xlabel="$x$", ylabel=r"$P(y = 1 \mid x)$", xlim=(-3, 3), title="Predictive curves")
    for ax in (joint, fit):
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def plot_traces(runs: dict[str, xr.DataTree]) -> plt.Figure:
    opening = {
        f"{label}\n{name}": idata.posterior[name][:2, :500]
        for name in ("intercept", "slope")
        for label, idata in runs.items()
    }
    traces = az.plot_trace(
        xr.DataTree.from_dict({"posterior": xr.Dataset(opening)}),
        backend="matplotlib",
        col_wrap=len(runs),
        visuals={"trace": {"width": 0.7}},
        figure_kwargs={"figsize": (13, 5.5), "sharey": "row", "layout": "constrained"},
    )
    figure = traces.viz["figure"].item()
    figure.suptitle("The first draws of two chains, after burn-in")
    return figure


def main(draws: int = 12_500, figures: Path = Path(__file__).parent / "figures") -> pd.DataFrame:
    runs, mass = sample_all(draws), exact_posterior()
    table = summarise(runs, mass)
    print(f"\nLogistic regression, from {CHAINS} chains of {draws:,} draws")
    print(table.round(4).round({"ess_bulk": 0}).to_string())
    accepted = np.mean(np.diff(runs[WALK].posterior["slope"]) != 0)
    print(f"The walk accepted {accepted:.1%} of its candidates.")
    figures.mkdir(exist_ok=True)
    plot_posterior_and_curves(runs[WALK], mass).savefig(figures / "logistic.png", dpi=150)
    plot_traces(runs).savefig(figures / "logistic_trace.png", dpi=150)
    print(f"Saved logistic.png and logistic_trace.png in {figures}")
    return table


if __name__ == "__main__":
    main()
