"""Efficiency and acceptance against a walk's width."""

from collections.abc import Mapping
from typing import Any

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
    ...     table = mh.scan_scale([0.06, 0.6, 6], draws=500, chains=2)
    >>> plots = mh.plot_scan(table)
    """
    if not (
        isinstance(table, pd.DataFrame)
        and set(_PANELS) <= set(table.columns)
        and pd.api.types.is_numeric_dtype(table.index)
    ):
        raise TypeError("plot_scan takes the table that scan_scale returns.")
    table = table.sort_index()
    widths = table.index.to_numpy()
    canvas = Canvas(
        ["walk"], list(_PANELS), backend, {"figsize": (9, 3.4), **(figure_kwargs or {})}
    )
    draw, [colour] = canvas.draw, canvas.colours(1)
    for (column, name), panel in zip(_PANELS.items(), canvas.panels[0], strict=True):
        values = table[column].to_numpy()
        draw.line(widths, values, panel, color=colour)
        draw.scatter(widths, values, panel, color=colour)
        draw.vline(table["ess"].idxmax(), panel, color=GREY, linestyle="C1", width=1)
        draw.xscale(panel, "log")
        if len(widths) <= 10:
            draw.xticks(widths, [f"{width:.3g}" for width in widths], panel)
        draw.ylim((0, 1.1 * max(values.max(), 1) if column == "ess" else 1.02), panel)
        canvas.label(panel, "width", name)
    return canvas.collection
