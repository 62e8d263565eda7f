"""An occupancy model: which sites hold a species that is easy to miss?

Each of 400 sites has a hidden indicator. AdaptiveMH sums them out of its proposal, and still
returns them, so the number of occupied sites and each site's probability come with no further work.
"""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

import pymc_mhext as mh

SITES, VISITS = 400, 4
TRUTH = {"intercept": -0.2, "slope": 1.3, "detection": 0.3}


def survey() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each site's wetness, whether it is occupied, and on how many visits the species was seen."""
    rng = np.random.default_rng(7)
    wetness = rng.normal(size=SITES)
    occupied = rng.random(SITES) < expit(TRUTH["intercept"] + TRUTH["slope"] * wetness)
    return wetness, occupied, rng.binomial(VISITS, occupied * TRUTH["detection"])


def main(draws: int = 2000, figures: Path = Path("figures")) -> pd.DataFrame:
    wetness, occupied, sightings = survey()
    with pm.Model():
        intercept, slope = pm.Normal("intercept", 0, 1.5), pm.Normal("slope", 0, 1.5)
        # A site where the species was seen cannot be empty, so start them all as occupied.
        z = pm.Bernoulli("z", logit_p=intercept + slope * wetness, initval=np.ones(SITES, int))
        pm.Binomial("sightings", VISITS, z * pm.Beta("detection", 1, 1), observed=sightings)
        pm.Deterministic("sites", z.sum())
        idata = pm.sample(
            draws,
            step=mh.AdaptiveMH(),
            chains=4,
            cores=1,
            random_seed=1,
            quiet=True,
            compute_convergence_checks=False,
        )

    truth = TRUTH | {"sites": occupied.sum()}
    table = az.summary(idata, var_names=list(truth), round_to="none")
    table = table[["mean", "sd", "ess_bulk", "r_hat"]].assign(truth=pd.Series(truth))
    print(table.round(3).to_string())
    print(f"\nThe species was seen at {(sightings > 0).sum()} of the {SITES} sites.")
    evidence = mh.log_evidence(idata)
    print(f"log evidence: {evidence.estimate:.3f} ± {evidence.standard_error:.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    chance, seen = idata.posterior["z"].mean(("chain", "draw")).values, sightings > 0
    left.plot(wetness[seen], chance[seen], "|", label="seen")
    left.plot(wetness[~seen], chance[~seen], ".", label="never seen")
    left.set(xlabel="Wetness", ylabel="Probability that the site is occupied")
    left.legend(loc="center left")
    sites = idata.posterior["sites"].values.ravel()
    right.hist(sites, np.arange(sites.min(), sites.max() + 3, 2) - 0.5, label="posterior")
    right.axvline(seen.sum(), color="C1", label="seen")
    right.axvline(occupied.sum(), color="k", label="truth")
    right.set(xlabel="Occupied sites", yticks=[])
    right.legend()
    figures.mkdir(exist_ok=True)
    figure.savefig(figures / "occupancy.png")
    return table


if __name__ == "__main__":
    main()
