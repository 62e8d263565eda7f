"""A verdict on a run, in plain words."""

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import xarray as xr

from pymc_mhext.advice import diagnose
from pymc_mhext.diagnostics.convergence import Mixing, summarise
from pymc_mhext.diagnostics.runs import find_group, read_posterior
from pymc_mhext.diagnostics.selection import VarNames, select
from pymc_mhext.diagnostics.steps import acceptance_table, summarise_steps
from pymc_mhext.diagnostics.symptoms import LARGE, find_symptoms, format_r_hat

_WIDTH = 88
_MOST_ROWS = 20
_FORMATS = {
    "mean": "{:.4g}".format,
    "sd": "{:.4g}".format,
    "mcse_mean": "{:.2g}".format,
    "ess_bulk": "{:.0f}".format,
    "ess_tail": "{:.0f}".format,
    "r_hat": format_r_hat,
}


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What ``report`` found. Print it, or show it in a notebook.

    Attributes
    ----------
    problems : list of str
        Each reason to distrust the run, with the next step. Causes come before symptoms.
    notes : list of str
        Remarks that do not fail the run.
    summary : DataFrame
        ``az.summary``, unrounded.
    acceptance : DataFrame
        The number of candidates and the share accepted, by step and move.
    """

    problems: list[str]
    notes: list[str]
    acceptance: pd.DataFrame
    _posterior: xr.Dataset
    _mixing: Mixing

    @cached_property
    def summary(self) -> pd.DataFrame:
        """It takes seconds on hundreds of elements, and the verdict needs only part of it."""
        return summarise(self._posterior)

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def __repr__(self) -> str:
        remarks = [
            textwrap.fill(remark, _WIDTH, initial_indent="- ", subsequent_indent="  ")
            for remark in self._remarks()
        ]
        tables = [table.to_string(max_rows=_MOST_ROWS) for table in self._tables()]
        return "\n\n".join(["\n".join([self._headline(), *remarks]), *tables])

    def _repr_html_(self) -> str:
        remarks = "".join(f"<li>{html.escape(remark)}</li>" for remark in self._remarks())
        tables = "".join(table.to_html(max_rows=_MOST_ROWS) for table in self._tables())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{self._headline()}</b></p>'
            f"<ul>{remarks}</ul>{tables}</div>"
        )

    def _headline(self) -> str:
        if self.ok:
            return "No problem found."
        return f"{len(self.problems)} problem{'s' * (len(self.problems) > 1)} found."

    def _remarks(self) -> list[str]:
        return [*self.problems, *(f"Note: {note}" for note in self.notes)]

    def _tables(self) -> Iterator[pd.DataFrame]:
        table = self._mixing.table
        large = table.groupby("variable")["mean"].transform("size") > LARGE
        if not large.all():
            yield self._parameters(table[~large])
        if large.any():
            arrays = table[large].groupby("variable", sort=False)
            yield pd.DataFrame({name: _array(rows) for name, rows in arrays}).T
        if len(self.acceptance):
            yield self.acceptance.round(4)

    def _parameters(self, rows: pd.DataFrame) -> pd.DataFrame:
        from arviz_stats.base import array_stats

        errors = []
        for name, own in rows.groupby("variable", sort=False):
            draws = self._posterior[name].to_numpy().astype(float)
            by_element = draws.reshape(*draws.shape[:2], -1).transpose(2, 0, 1)
            moving = own["ess_bulk"].notna()
            errors += [
                float(array_stats.mcse(x)) if moves else None
                for x, moves in zip(by_element, moving, strict=True)
            ]
        rows = rows.assign(mcse_mean=errors)
        columns = {key: rows[key].map(form, na_action="ignore") for key, form in _FORMATS.items()}
        return pd.DataFrame(columns, dtype=object).fillna("-")


def _array(rows: pd.DataFrame) -> dict[str, str]:
    """One line on a large array. Its nearly certain elements have no ESS or R-hat worth showing."""
    settled = rows["constant"] | (rows["importance"] < 1)
    judged = rows[~settled & ~rows["frozen"]]
    ess, r_hat = judged[["ess_bulk", "ess_tail"]].min(axis=None), judged["r_hat"].max()
    return {
        "elements": f"{len(rows):,}",
        "near_constant": f"{settled.sum():,}",
        "stuck_apart": f"{rows['frozen'].sum():,}",
        "means": f"{rows['mean'].min():.3g} to {rows['mean'].max():.3g}",
        "lowest_ess": f"{ess:.0f}" if ess > 0 else "-",
        "highest_r_hat": format_r_hat(r_hat) if r_hat > 0 else "-",
    }


def report(idata: xr.DataTree, var_names: VarNames = None) -> Report:
    """Judge a run of any sampler, and say what to change if it is bad.

    No diagnostic can see a mode that every chain missed.

    Parameters
    ----------
    idata : DataTree
        The result of ``pm.sample``.
    var_names : str or list, optional
        The variables whose R-hat and ESS are judged. All of them by default.

    Returns
    -------
    Report
        With ``ok``, ``problems``, ``notes``, ``summary`` and ``acceptance``.

    Examples
    --------
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     idata = pm.sample(500, chains=2, cores=1, step=mh.RandomWalkMH(scale=0.01))
    >>> verdict = mh.report(idata)
    >>> verdict.ok
    False
    >>> "too small" in verdict.problems[0]
    True
    """
    posterior = select(read_posterior(idata), var_names)
    statistics = find_group(idata, "sample_stats")
    if statistics is not None:  # The posterior alone may have been sliced.
        statistics = statistics.sel(chain=posterior["chain"])
    steps, mixing = summarise_steps(statistics), Mixing.of(posterior)
    slow = len(mixing.too_few) > 0 or mixing.table["frozen"].any() or mixing.moving.empty
    findings = [finding for step in steps for finding in diagnose(step, slow)]
    explained = any(finding.is_problem for finding in findings)
    findings += find_symptoms(posterior, statistics, mixing, explained)
    return Report(
        [finding.text for finding in findings if finding.is_problem],
        [finding.text for finding in findings if not finding.is_problem],
        acceptance_table(steps),
        posterior,
        mixing,
    )
