"""Efficiency and acceptance against a walk's width."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_mhext.plots.canvas import GREY, Canvas

_PANELS = {"ess": "effective sample size", "acceptance": "acceptance"}


def plot_scan(
    table: pd.DataFrame,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Draw ESS and acceptance against width. A dashed line marks the width with the most ESS.

    Parameters
    ----------
    table : DataFrame
        The result of ``scan_scale``.
    backend : {"matplotlib", "bokeh", "plotly"}, optional
        ArviZ's ``rcParams["plot.backend"]`` by default.
    figure_kwargs : dict, optional
        For the backend's figure, such as ``figsize``.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     table = mh.scan_scale([0.06, 0.6, 6], draws=500, chains=2, cores=1)
    >>> plots = mh.plot_scan(table)
    """
    if not (
        isinstance(table, pd.DataFrame)
        and set(_PANELS) <= set(table.columns)
        and pd.api.types.is_numeric_dtype(table.index)
    ):
        raise TypeError("plot_scan takes the table that scan_scale returns.")
    table = table.sort_index()
    widths, ticks = table.index.to_numpy(), _ticks(table)
    canvas = Canvas(["walk"], list(_PANELS), (9, 3.4), backend, figure_kwargs)
    draw, [colour] = canvas.draw, canvas.colours(1)
    for (column, name), panel in zip(_PANELS.items(), canvas.panels[0], strict=True):
        values = table[column].to_numpy()
        draw.line(widths, values, panel, color=colour)
        draw.scatter(widths, values, panel, color=colour)
        draw.vline(table["ess"].idxmax(), panel, color=GREY, linestyle="C1", width=1)
        draw.xscale(panel, "log")
        draw.xticks(ticks, [f"{width:.3g}" for width in ticks], panel)
        draw.ylim((0, 1.1 * max(values.max(), 1) if column == "ess" else 1.02), panel)
        canvas.label(panel, "width", name)
    return canvas.collection


def _ticks(table: pd.DataFrame) -> list[float]:
    """The widths whose labels have room, with the best served first."""
    room, ticks = np.ptp(np.log(table.index.to_numpy())) / 9, list[float]()
    for width in table["ess"].sort_values(ascending=False).index:
        if all(abs(np.log(width / tick)) > room for tick in ticks):
            ticks.append(width)
    return sorted(ticks)
