"""When is MCMC the tool? Direct, importance and Markov sampling as the dimension grows.

Sample directly if you can. Importance sampling beats a walk in a few dimensions, but its
efficiency falls exponentially with the dimension, and a walk's only as 1 / d. Then there is what a
plain chain does not give: a normalising constant, such as the volume of a ball.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

import pymc_mhext as mh

TARGET, PROPOSAL = stats.norm(2, 1.5), stats.norm(0, 3)
OPTIONS = {"cores": 1, "random_seed": 1, "quiet": True}


def effective_draws(dimension: int, draws: int) -> dict[str, float]:
    """The ESS of each method for a mean of N(2, 1.5) in every coordinate."""
    x = PROPOSAL.rvs((draws, dimension), random_state=1)
    weights = special.softmax((TARGET.logpdf(x) - PROPOSAL.logpdf(x)).sum(axis=1))
    mean_square_weight = PROPOSAL.expect(
        lambda x: np.exp(2 * (TARGET.logpdf(x) - PROPOSAL.logpdf(x)))
    )
    with pm.Model():
        pm.Normal("x", TARGET.mean(), TARGET.std(), shape=dimension)
        widths = np.array([1, 2.38 * TARGET.std()]) / np.sqrt(dimension)
        runs = [
            pm.sample(draws, chains=1, step=mh.RandomWalkMH(scale=width), **OPTIONS)
            for width in widths
        ]
    narrow, best = (mh.report(idata).summary["ess_bulk"].mean() for idata in runs)
    return {
        "direct": draws,
        "importance": 1 / (weights @ weights),
        "importance, exact": draws / mean_square_weight**dimension,
        "walk, width 1/sqrt(d)": narrow,
        "walk, best width": best,
    }


def ball_volume(dimension: int, draws: int) -> dict[str, float]:
    """With a uniform prior on the cube and a likelihood of 1 in the ball, Z is the ball's share."""
    with pm.Model():
        x = pm.Uniform("x", -1, 1, shape=dimension)
        pm.Potential("inside", pm.math.switch((x**2).sum() < 1, 0, -np.inf))
        # A point of the ball has this variance in each coordinate.
        step = mh.IndependentMH(proposal=pm.Normal.dist(0, (dimension + 2) ** -0.5))
        log_z, error = mh.log_evidence(pm.sample(draws, chains=4, step=step, **OPTIONS))
    cube, points = 2.0**dimension, np.random.default_rng(1).uniform(-1, 1, (4 * draws, dimension))
    exact = math.pi ** (dimension / 2) / math.gamma(dimension / 2 + 1)
    return {
        "chance of a hit": exact / cube,
        "by counting hits": cube * np.mean((points**2).sum(axis=1) < 1),
        "by log_evidence": cube * math.exp(log_z),
        "standard error": cube * math.exp(log_z) * error,
        "exact": exact,
    }


def main(
    draws: int = 9000,
    figures: Path = Path(__file__).parent / "figures",
    dimensions: Sequence[int] = (1, 2, 5, 10, 20, 50),
    balls: Sequence[int] = (3, 20),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    ess = pd.DataFrame(
        [effective_draws(d, draws) for d in dimensions], pd.Index(dimensions, name="d")
    )
    print(f"Effective draws out of {draws:,}")
    print(ess.to_string(float_format="{:.4g}".format))
    volumes = pd.DataFrame([ball_volume(d, draws) for d in balls], pd.Index(balls, name="d"))
    print(f"\nThe volume of the unit ball, from {4 * draws:,} points")
    print(volumes.to_string(float_format="{:.4g}".format))

    figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
    ess[["direct", "importance", "walk, best width"]].plot(ax=ax, marker="o", logy=True)
    ax.set(xlabel="dimension", ylabel=f"effective draws out of {draws:,}")
    figures.mkdir(exist_ok=True)
    figure.savefig(figures / "dimension.png")
    return ess, volumes


if __name__ == "__main__":
    main()
