"""Accepted and rejected candidates over the posterior."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from pymc_mhext.diagnostics.selection import Coords, VarNames
from pymc_mhext.plots.scene import ACCEPTED, REJECTED, draw_backdrop, read_scene


def plot_transitions(
    idata: xr.DataTree,
    var_names: VarNames = None,
    *,
    coords: Coords = None,
    chain: int | None = None,
    start: int | None = None,
    count: int = 60,
    tuning: bool = False,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Draw a chain's path, and the candidates that it rejected, over the posterior.

    One element is drawn against time, and two against each other. The shading holds 50%, 80% and
    95% of the posterior draws.

    Parameters
    ----------
    idata : DataTree
        The result of ``pm.sample``, with a step that was given ``record=True``.
    var_names, coords : optional
        Pick one or two elements, as in ArviZ. By default, the first two that were recorded.
    chain, start : int, optional
        The labels of the chain, and of the draw to begin at. The first of each by default.
    count : int, default 60
        How many transitions to show.
    tuning : bool, default False
        Show tuning draws, which needs ``pm.sample(discard_tuned_samples=False)``.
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
    ...     idata = pm.sample(500, chains=2, step=mh.RandomWalkMH(scale=0.6, record=True))
    >>> plots = mh.plot_transitions(idata, count=40)
    """
    scene = read_scene(idata, var_names, coords, chain, start, count, tuning)
    canvas = draw_backdrop(scene, backend, figure_kwargs or {})
    draw, panel = canvas.draw, canvas.panels[0, 0]
    draw.line(*scene.spurs(count).T, panel, color=REJECTED, width=0.7, alpha=0.45)
    draw.line(*scene.path(count).T, panel, color=ACCEPTED, width=1.4)
    cross = "x" if canvas.backend == "matplotlib" else "C1"
    draw.scatter(*scene.candidate[scene.rejected].T, panel, color=REJECTED, marker=cross, size=26)
    draw.scatter(*scene.candidate[scene.accepted].T, panel, color=ACCEPTED, size=22)
    square = "s" if canvas.backend == "matplotlib" else "square"
    draw.scatter(*scene.current[:1].T, panel, color="black", marker=square, size=36)
    return canvas.collection
