"""ArviZ's summary of a posterior, and the limits that it is held to."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtri

from pymc_mhext.diagnostics.runs import SAMPLE_DIMS

R_HAT_LIMIT = 1.01
_ESS_PER_CHAIN = 100
_FALSE_ALARM = 1e-3


class Mixing(NamedTuple):
    """The diagnostics of the elements that vary. Those of a constant mean nothing."""

    ess: pd.Series  # The smaller of bulk and tail, and zero where ArviZ could not tell.
    r_hat: pd.Series
    chains: int

    @classmethod
    def of(cls, summary: pd.DataFrame, chains: int) -> "Mixing":
        varying = summary[summary["sd"] > 1e-13 * summary["mean"].abs()]
        ess = varying[["ess_bulk", "ess_tail"]].min(axis=1).fillna(0.0)
        return cls(ess, varying["r_hat"], chains)

    @property
    def ess_needed(self) -> int:
        return _ESS_PER_CHAIN * max(self.chains, 2)

    @property
    def too_few(self) -> pd.Series:
        """The ESS where it falls short, worst first."""
        return self.ess[self.ess < self.ess_needed].sort_values()

    @property
    def disagreeing(self) -> pd.Series:
        """R-hat where it is too large, worst first.

        Sound chains with just enough effective draws exceed 1.01 half the time. So where there are
        enough, R-hat must also exceed what chance gives: with m half chains, R-hat squared is
        about 1 + m / ESS times a chi-square over its m - 1 degrees of freedom.
        """
        halves = 2 * self.chains
        spread = chdtri(halves - 1, _FALSE_ALARM / max(len(self.ess), 1)) / (halves - 1)
        by_chance = (self.ess >= self.ess_needed) & (self.r_hat**2 < 1 + spread * halves / self.ess)
        return self.r_hat[(self.r_hat > R_HAT_LIMIT) & ~by_chance].sort_values(ascending=False)


def summarise(posterior: xr.Dataset) -> pd.DataFrame:
    """``az.summary``, unrounded."""
    from arviz_stats import summary  # ArviZ is slow to import, and sampling does not need it.

    # Constant and stuck chains divide by zero. The verdict says so in words.
    with warnings.catch_warnings(action="ignore"):
        return summary(posterior.astype(float), sample_dims=list(SAMPLE_DIMS), round_to="none")


def largest_r_hat(posterior: xr.Dataset) -> float:
    """Over every element, or NaN if ArviZ can compute none."""
    from arviz_stats import rhat

    with warnings.catch_warnings(action="ignore"):
        values = rhat(posterior.astype(float), sample_dims=list(SAMPLE_DIMS)).values()
        return float(np.nanmax(np.concatenate([np.ravel(value) for value in values])))
