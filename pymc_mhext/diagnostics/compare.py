"""Running several samplers on one model, and tabulating how they did."""

import time
import warnings
from collections.abc import Hashable, Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy.special import ndtri

from pymc_mhext.advice import acceptance
from pymc_mhext.diagnostics.convergence import is_constant, summarise
from pymc_mhext.diagnostics.runs import find_group, read_posterior
from pymc_mhext.diagnostics.steps import summarise_steps
from pymc_mhext.steps.base import MetropolisHastings
from pymc_mhext.steps.random_walk import RandomWalkMH

_FALSE_ALARM = 1e-5
_QUIET = {"progressbar": False, "compute_convergence_checks": False}


def compare(steps: Mapping[Any, Any], **sample_kwargs: Any) -> pd.DataFrame:
    """Run ``pm.sample`` with each step, and set the results side by side.

    It warns if two samplers' means or standard deviations differ by more than their Monte Carlo
    errors allow. One of them is then wrong, or has not converged.

    Parameters
    ----------
    steps : dict
        From a label to anything that ``pm.sample`` takes as ``step``. None is PyMC's own choice.
    **sample_kwargs
        Passed to ``pm.sample``, such as ``draws``, ``chains``, ``random_seed`` and ``model``.

    Returns
    -------
    DataFrame
        By label: ``mean_<var>`` and ``mcse_<var>`` for each element, ``acceptance``, ``ess`` (the
        smallest bulk ESS), ``ess_per_second``, ``r_hat`` (the largest), ``seconds`` and
        ``disagrees_with`` (a tuple of labels).

    Examples
    --------
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     steps = {"short": mh.RandomWalkMH(scale=0.1), "long": mh.RandomWalkMH(scale=0.6)}
    ...     table = mh.compare(steps, draws=2000, chains=2, cores=1)
    >>> table.ess.idxmax()
    'long'
    """
    if not isinstance(steps, Mapping):
        raise TypeError('compare takes a dict from label to step, such as {"walk": step}.')
    if not steps:
        raise ValueError("compare needs at least one step.")
    if "step" in sample_kwargs or not sample_kwargs.get("return_inferencedata", True):
        raise TypeError("compare sets pm.sample's step and return_inferencedata itself.")
    model = pm.modelcontext(sample_kwargs.pop("model", None))
    rows, summaries = [], {}
    for label, step in steps.items():
        idata, seconds = _sample(step, _QUIET | sample_kwargs | {"model": model})
        summaries[label] = summarise(read_posterior(idata))
        rows.append(_row(idata, summaries[label], seconds))
    table = pd.DataFrame(rows, index=pd.Index(list(steps), name="label", tupleize_cols=False))
    table["disagrees_with"] = _disagreements(summaries)
    return table


def scan_scale(
    scales: Iterable[float],
    vars: Any = None,
    *,
    step_kwargs: Mapping[str, Any] | None = None,
    **sample_kwargs: Any,
) -> pd.DataFrame:
    """``compare`` for a normal walk at each of several widths. ``plot_scan`` draws the result.

    Parameters
    ----------
    scales : sequence of float
        The walk's standard deviations.
    vars : variable, name or list, optional
        What the walk moves. All free variables by default.
    step_kwargs : dict, optional
        Passed to ``RandomWalkMH``, such as ``{"space": "unconstrained"}``.
    **sample_kwargs
        Passed to ``pm.sample``.

    Returns
    -------
    DataFrame
        The table of ``compare``, by scale.

    Examples
    --------
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     table = mh.scan_scale([0.06, 0.6, 6], draws=2000, chains=2, cores=1)
    >>> float(table.ess.idxmax())
    0.6
    """
    try:
        widths = [float(scale) for scale in scales]
    except TypeError, ValueError:
        raise TypeError(f"scales must be a sequence of numbers, but got {scales!r}.") from None
    if not widths:
        raise ValueError("scales is empty: give at least one width.")
    with pm.modelcontext(sample_kwargs.get("model")):
        steps = {width: RandomWalkMH(vars, scale=width, **(step_kwargs or {})) for width in widths}
        return compare(steps, **sample_kwargs).rename_axis("scale")


def _sample(step: Any, options: dict[str, Any]) -> tuple[xr.DataTree, float]:
    """The run, and the seconds that it took.

    PyMC's own steps compile during their first draw, so their clock starts after it. Ours may
    spend that draw on a search, which must count.
    """
    parts = step if isinstance(step, list | tuple) else getattr(step, "methods", [step])
    ours = any(isinstance(part, MetropolisHastings) for part in parts)
    if ours or step is None or "callback" in options:
        idata = pm.sample(step=step, **options)
        return idata, float(idata["posterior"].attrs.get("sampling_time", np.nan))
    times: list[float] = []
    idata = pm.sample(step=step, callback=lambda **_: times.append(time.perf_counter()), **options)
    return idata, times[-1] - times[0] or np.nan


def _row(idata: xr.DataTree, summary: pd.DataFrame, seconds: float) -> dict[str, float]:
    varying = summary[~is_constant(summary["sd"], summary["mean"])]
    ess = varying["ess_bulk"].min() if len(varying) else 0.0
    steps = summarise_steps(find_group(idata, "sample_stats"))
    return {
        **summary["mean"].add_prefix("mean_"),
        **summary["mcse_mean"].add_prefix("mcse_"),
        "acceptance": acceptance([move for step in steps for move in step.moves]),
        "ess": ess,
        "ess_per_second": ess / seconds,
        "r_hat": varying["r_hat"].max(),
        "seconds": seconds,
    }


def _disagreements(summaries: Mapping[Hashable, pd.DataFrame]) -> list[tuple[Hashable, ...]]:
    """For each sampler, those whose answers differ from its own. Warns if there are any."""
    rivals: dict[Hashable, list[Hashable]] = {label: [] for label in summaries}
    pairs, messages = list(combinations(summaries, 2)), []
    for first, second in pairs:
        a, b = summaries[first], summaries[second]
        scores = pd.concat({name: _gap(a, b, name) for name in ("mean", "sd")}).dropna()
        if len(scores) and scores.max() > -ndtri(_FALSE_ALARM / (2 * len(scores) * len(pairs))):
            rivals[first].append(second)
            rivals[second].append(first)
            name, element = scores.idxmax()
            messages.append(
                f"{first!r} and {second!r} disagree about the {name} of {element}: "
                f"{a[name][element]:.4g} against {b[name][element]:.4g}, which is "
                f"{scores.max():.0f} standard errors."
            )
    if messages:
        advice = "One of each pair samples the wrong distribution, or has not converged."
        warnings.warn(" ".join([*messages, advice]), stacklevel=3)
    return [tuple(labels) for labels in rivals.values()]


def _gap(a: pd.DataFrame, b: pd.DataFrame, statistic: str) -> pd.Series:
    """The difference between two runs' values of a statistic, in standard errors."""
    variance = sum(run[f"mcse_{statistic}"].fillna(0.0) ** 2 for run in (a, b))
    rounding = 1e-12 * a["mean"].abs()  # All that a constant may differ by.
    return (a[statistic] - b[statistic]).abs() / (np.sqrt(variance) + rounding)
