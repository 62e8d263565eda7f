"""Accepted and rejected candidates over the draws or the target."""

from collections.abc import Mapping
from typing import Any

from pymc_mhext.diagnostics.selection import Coords, VarNames
from pymc_mhext.plots import backdrop
from pymc_mhext.plots.canvas import Canvas
from pymc_mhext.plots.scene import Runs, View, common_limits, read_scenes


def plot_transitions(
    idata: Runs,
    var_names: VarNames = None,
    *,
    coords: Coords = None,
    density: Any = None,
    chain: int | None = None,
    start: int | None = None,
    count: int = 60,
    tuning: bool = False,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Draw a chain's path, and the candidates that it rejected.

    One element is drawn against time, and two against each other. The shading holds 50%, 80% and
    95% of the target if ``density`` is given, or else of the draws. A ring marks each transition
    whose outcome the Hastings correction decided.

    Parameters
    ----------
    idata : DataTree, or a list or dict of them
        The result of ``pm.sample``, with a step that was given ``record=True``. Several runs
        are drawn side by side, titled by the dict's keys.
    var_names, coords : optional
        Pick one or two elements, as in ArviZ. By default, the first two that were recorded.
    density : optional
        The target, so that a wrong chain looks wrong: a PyMC or frozen SciPy distribution, or a
        function that returns the density up to a constant. For two elements, their joint density.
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
    ...     idata = pm.sample(500, chains=2, cores=1, step=mh.RandomWalkMH(scale=0.6, record=True))
    >>> plots = mh.plot_transitions(idata, density=pm.Gamma.dist(11, 13), count=40)
    """
    scenes = read_scenes(idata, View(var_names, coords, density, chain, start, count, tuning))
    flat, limits, many = len(scenes[0].labels) == 1, common_limits(scenes), len(scenes) > 1
    widths = ([4, 1] if flat else [1]) * len(scenes)
    size = (6.2 * len(scenes) if many else 9, 4.2) if flat else (1.5 + 5.2 * len(scenes), 5.8)
    options = {"width_ratios": widths, **(figure_kwargs or {})}
    canvas = Canvas(["chain"], range(len(widths)), size, backend, options)
    for scene, panels in zip(scenes, canvas.panels.reshape(len(scenes), -1), strict=True):
        backdrop.draw_backdrop(canvas, panels[0], scene, limits)
        backdrop.draw_transitions(canvas, panels[0], scene, limits, count)
        canvas.label(panels[0], title=scene.name)
        if flat:
            backdrop.draw_marginal(canvas, panels[1], scene, limits)
    canvas.legend(backdrop.keys(scenes, limits))
    return canvas.collection
