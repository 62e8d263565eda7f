"""ArviZ's R-hat and ESS (Vehtari et al., 2021), and the limits that they are held to."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtri

from pymc_mhext.arrays import Floats
from pymc_mhext.diagnostics.runs import SAMPLE_DIMS
from pymc_mhext.diagnostics.selection import elements

R_HAT_LIMIT = 1.01
_ESS_PER_CHAIN = 100
_FALSE_ALARM = 1e-3
_ROUNDING = 1e-13
_RARE = 0.05  # Of the draws. Tail ESS vouches for no rarer event of any other element either.


class Mixing(NamedTuple):
    """How well each element mixed.

    ``table`` has a row for each: its ``variable``, ``mean``, ``sd``, ``ess_bulk``, ``ess_tail`` and
    ``r_hat``; whether it is ``constant``, or ``frozen`` in every chain but at different values; and
    its ``importance``, which is under 1 where it is nearly certain.
    """

    table: pd.DataFrame
    chains: int

    @classmethod
    def of(cls, posterior: xr.Dataset) -> Mixing:
        parts = []
        # Stuck chains divide by zero. The verdict says so in words.
        with warnings.catch_warnings(action="ignore"):
            for name, variable in posterior.items():
                draws = variable.to_numpy().reshape(*variable.shape[:2], -1)
                draws = np.ascontiguousarray(np.moveaxis(draws, -1, 0), dtype=float)
                parts.append(_diagnose(draws).assign(variable=name))
        table = pd.concat(parts).set_axis([element.label for element in elements(posterior)])
        return cls(table, posterior.sizes["chain"])

    @property
    def moving(self) -> pd.DataFrame:
        """The rows of the elements that move. The diagnostics of the others mean nothing."""
        return self.table[~self.table["constant"] & ~self.table["frozen"]]

    @property
    def ess_needed(self) -> int:
        return _ESS_PER_CHAIN * max(self.chains, 2)

    @property
    def ess(self) -> pd.Series:
        """The smaller of bulk and tail, and zero where ArviZ could not tell."""
        return self.moving[["ess_bulk", "ess_tail"]].min(axis=1).fillna(0.0)

    @property
    def too_few(self) -> pd.Series:
        """The ESS where it falls short."""
        return self.ess[self.ess < self.ess_needed * self.moving["importance"]]

    @property
    def r_hat(self) -> pd.Series:
        """Where an element is nearly certain, the variance between chains counts for less."""
        return np.sqrt(1 + (self.moving["r_hat"] ** 2 - 1) * self.moving["importance"])

    @property
    def disagreeing(self) -> pd.Series:
        """R-hat where it is too large.

        Sound chains with just enough effective draws exceed 1.01 half the time. So where there are
        enough, R-hat must also exceed what chance gives: with m half chains, R-hat squared is
        about 1 + m / ESS times a chi-square over its m - 1 degrees of freedom.
        """
        halves, ess, r_hat = 2 * self.chains, self.ess, self.r_hat
        ess = ess / self.moving["importance"]
        spread = chdtri(halves - 1, _FALSE_ALARM / max(len(ess), 1)) / (halves - 1)
        by_chance = (ess >= self.ess_needed) & (r_hat**2 < 1 + spread * halves / ess)
        return self.moving["r_hat"][(r_hat > R_HAT_LIMIT) & ~by_chance]


def is_constant(spread: Any, mean: Any) -> Any:
    """Whether a spread is no more than rounding."""
    return (spread <= _ROUNDING * abs(mean)) & np.isfinite(mean)


def _diagnose(draws: Floats) -> pd.DataFrame:
    """The table of one variable, from its draws by element, chain and draw."""
    from arviz_base import rcParams
    from arviz_stats.base import array_stats  # It is slow to import, and sampling needs none.

    lowest, highest = draws.min(axis=2), draws.max(axis=2)
    mean, low, high = draws.mean(axis=(1, 2)), lowest.min(axis=1), highest.max(axis=1)
    constant = is_constant(high - low, mean)
    still = is_constant(highest - lowest, mean[:, None]).all(axis=1) & (draws.shape[2] > 1)
    diagnostics, importance = np.full((3, len(draws)), np.nan), np.ones(len(draws))
    for i in np.flatnonzero(~constant & ~still & np.isfinite(mean)):
        x = draws[i]
        if ((x == low[i]) | (x == high[i])).all():
            # Ranks and tails of two values say what the values do, at a fifth of the cost.
            ess = array_stats.ess(x, method="mean")
            diagnostics[:, i] = ess, ess, array_stats.rhat(x, method="split")
        else:
            tail = array_stats.ess(x, method="tail", prob=rcParams["stats.ci_prob"])
            diagnostics[:, i] = array_stats.ess(x), tail, array_stats.rhat(x)
        if len(draws) > 1:
            importance[i] = _importance(x)
    columns = dict(zip(["ess_bulk", "ess_tail", "r_hat"], diagnostics, strict=True))
    columns |= {"constant": constant, "frozen": still & ~constant, "importance": importance}
    return pd.DataFrame({"mean": mean, "sd": draws.std(axis=(1, 2), ddof=1), **columns})


def _importance(draws: Floats) -> float:
    """The share of the usual ESS that tells how often an element leaves its one usual value.

    Among hundreds of labels, some leave it a few times in a run, and their ESS and R-hat are noise.
    """
    share = min(np.mean(draws != np.median(draws)), _RARE)
    return float(share * (1 - share) / (_RARE * (1 - _RARE)))


def summarise(posterior: xr.Dataset) -> pd.DataFrame:
    """``az.summary``, unrounded."""
    from arviz_stats import summary

    with warnings.catch_warnings(action="ignore"):
        return summary(posterior.astype(float), sample_dims=list(SAMPLE_DIMS), round_to="none")


def largest_r_hat(posterior: xr.Dataset) -> float:
    """Over every element, or NaN if ArviZ can compute none."""
    from arviz_stats import rhat

    with warnings.catch_warnings(action="ignore"):
        values = rhat(posterior.astype(float), sample_dims=list(SAMPLE_DIMS)).values()
        return float(np.nanmax(np.concatenate([np.ravel(value) for value in values])))
