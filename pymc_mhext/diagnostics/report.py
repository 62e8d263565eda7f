"""A verdict on a run, in plain words."""

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mhext.diagnostics.acceptance import acceptance_table, move_totals
from pymc_mhext.diagnostics.causes import Finding, find_causes
from pymc_mhext.diagnostics.convergence import R_HAT_LIMIT, Mixing, summarise
from pymc_mhext.diagnostics.runs import find_group, read_posterior
from pymc_mhext.diagnostics.selection import VarNames, select

_WIDTH = 88
_MOST_ROWS = 20
_FORMATS = {
    "mean": "{:.4g}".format,
    "sd": "{:.4g}".format,
    "mcse_mean": "{:.2g}".format,
    "ess_bulk": "{:.0f}".format,
    "ess_tail": "{:.0f}".format,
    "r_hat": "{:.3f}".format,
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
    summary: pd.DataFrame
    acceptance: pd.DataFrame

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
        return f"<div><p><b>{self._headline()}</b></p><ul>{remarks}</ul>{tables}</div>"

    def _headline(self) -> str:
        if self.ok:
            return "No problem found."
        return f"{len(self.problems)} problem{'s' * (len(self.problems) > 1)} found."

    def _remarks(self) -> list[str]:
        return [*self.problems, *(f"Note: {note}" for note in self.notes)]

    def _tables(self) -> Iterator[pd.DataFrame]:
        yield pd.DataFrame({name: self.summary[name].map(form) for name, form in _FORMATS.items()})
        if len(self.acceptance):
            yield self.acceptance.round(4)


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
    ...     idata = pm.sample(500, chains=2, step=mh.RandomWalkMH(scale=0.01))
    >>> verdict = mh.report(idata)
    >>> verdict.ok
    False
    >>> "too small" in verdict.problems[0]
    True
    """
    posterior = select(read_posterior(idata), var_names)
    statistics = find_group(idata, "sample_stats")
    summary, totals = summarise(posterior), move_totals(statistics)
    mixing = Mixing.of(summary, posterior.sizes["chain"])
    slow = len(mixing.too_few) > 0 or mixing.ess.empty
    findings = [
        *find_causes(statistics, totals, slow),
        *_unusable_draws(summary, mixing),
        *_disagreement(mixing),
        *_too_few_draws(mixing),
    ]
    return Report(
        problems=[finding.text for finding in findings if finding.is_problem],
        notes=[finding.text for finding in findings if not finding.is_problem],
        summary=summary,
        acceptance=acceptance_table(totals),
    )


def _unusable_draws(summary: pd.DataFrame, mixing: Mixing) -> Iterator[Finding]:
    finite = np.isfinite(summary["mean"])
    if not finite.all():
        yield Finding(
            f"Some draws of {_list(summary.index[~finite])} are NaN or infinite. Check how they "
            "are computed, and that the posterior is proper."
        )
    constant = summary.index[finite].difference(mixing.ess.index, sort=False)
    if len(constant):
        # Beside variables that move, it is most likely fixed by design, like a matrix's diagonal.
        yield Finding(
            f"Every draw of {_list(constant)} is the same, so R-hat and ESS say nothing there.",
            is_problem=mixing.ess.empty,
        )


def _disagreement(mixing: Mixing) -> Iterator[Finding]:
    if mixing.chains == 1:
        yield Finding(
            "A single chain cannot show that it has converged: R-hat needs others to compare it "
            "with. Sample with chains=4."
        )
    elif len(r_hat := mixing.disagreeing):
        yield Finding(
            f"The chains disagree about {_list(r_hat.index)}: R-hat reaches {r_hat.iloc[0]:.3f}, "
            f"and should be under {R_HAT_LIMIT}. Run them for longer. If plot_diagnostics shows "
            "them settled in different places, the posterior has several modes: "
            "AdaptiveMH(start=idata) moves between those that were found."
        )
    elif mixing.r_hat.max() > R_HAT_LIMIT:
        yield Finding(
            f"R-hat reaches {mixing.r_hat.max():.3f}. That is over {R_HAT_LIMIT}, but no more than "
            "chance gives with this many effective draws. A longer run would settle it.",
            is_problem=False,
        )


def _too_few_draws(mixing: Mixing) -> Iterator[Finding]:
    if len(ess := mixing.too_few):
        times = np.ceil(1.2 * mixing.ess_needed / max(ess.iloc[0], 1))
        yield Finding(
            f"Too few effective draws of {_list(ess.index)}: the ESS is as low as "
            f"{ess.iloc[0]:.0f}, and {mixing.ess_needed} are needed. Improve the proposal, or "
            f"multiply draws or steps_per_draw by at least {times:.0f}."
        )


def _list(labels: pd.Index) -> str:
    shown = ", ".join(map(str, labels[:3]))
    return f"{shown} and {len(labels) - 3} more" if len(labels) > 3 else shown
