"""The four classic views of a chain."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from pymc_mhext.diagnostics.runs import find_group, read_posterior
from pymc_mhext.diagnostics.selection import Coords, VarNames, elements, restrict, select
from pymc_mhext.plots.canvas import GREY, Canvas, Key
from pymc_mhext.plots.densities import Known, read_marginals

_VIEWS = ("Histogram", "Trace", "Autocorrelation", "Running mean")
_MOST_POINTS = 4000  # Along one line. More would not show, and would be slow to draw.


def plot_diagnostics(
    idata: xr.DataTree,
    var_names: VarNames = None,
    *,
    coords: Coords = None,
    density: Any = None,
    max_lag: int = 50,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """A histogram, trace, autocorrelation and running mean for each element.

    If ``pm.sample`` kept the tuning draws, the trace shows them left of a dashed line. The other
    panels never use them.

    Parameters
    ----------
    idata : DataTree
        The result of ``pm.sample``, with any sampler.
    var_names, coords : optional
        Which variables, and which labels along their dimensions, as in ArviZ.
    density : optional
        A known density to draw over the histogram: a PyMC distribution, a frozen SciPy one, or a
        function that returns the density. Or a dict of those, by variable or element.
    max_lag : int, default 50
        Where the autocorrelation ends.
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
    ...     idata = pm.sample(500, chains=2, cores=1, step=mh.RandomWalkMH(scale=0.6))
    >>> plots = mh.plot_diagnostics(idata, density=pm.Gamma.dist(11, 13))
    """
    from arviz_base import rcParams

    whole = read_posterior(idata)
    posterior = select(whole, var_names, coords)
    if max_lag < 1:
        raise ValueError(f"max_lag must be at least 1, but got {max_lag}.")
    most = max((rcParams["plot.max_subplots"] or 10**9) // len(_VIEWS), 1)
    chosen = list(islice(elements(posterior), most + 1))
    if len(chosen) > most:
        raise ValueError(
            f"At most {most} elements fit. Pick some with var_names and coords, or raise ArviZ's "
            "rcParams['plot.max_subplots']."
        )
    densities = read_marginals(density, chosen, whole)
    tuning = _tuning_draws(idata, posterior)

    size = (13, 0.8 + 2.4 * len(chosen))
    canvas = Canvas([element.label for element in chosen], _VIEWS, size, backend, figure_kwargs)
    colours = canvas.colours(posterior.sizes["chain"])
    for element, known, panels in zip(chosen, densities, canvas.panels, strict=True):
        draws = posterior[element.name].sel(element.where)
        early = tuning[element.name].sel(element.where) if element.name in tuning else None
        _histogram(canvas, panels[0], draws.to_numpy().ravel(), known)
        _trace(canvas, panels[1], draws, early, colours)
        _autocorrelation(canvas, panels[2], draws, max_lag, colours)
        _running_mean(canvas, panels[3], draws, colours)
        canvas.label(panels[0], element.label, "density")
        canvas.label(panels[1], "draw", element.label)
        canvas.label(panels[2], "lag")
        canvas.label(panels[3], "draw")
    for view, panel in zip(_VIEWS, canvas.panels[0], strict=True):
        canvas.label(panel, title=view)

    chains = zip(posterior["chain"].to_numpy(), colours, strict=True)
    keys = {f"chain {chain}": Key(colour) for chain, colour in chains}
    if any(known is not None for known in densities):
        keys["known density"] = Key("black")
    if tuning:
        keys["end of tuning"] = Key("black", "dashes")
    canvas.legend(keys)
    return canvas.collection


def _tuning_draws(idata: xr.DataTree, posterior: xr.Dataset) -> xr.Dataset:
    tuning = find_group(idata, "warmup_posterior")
    if tuning is None or not tuning.sizes["draw"]:
        return xr.Dataset()
    return restrict(tuning, {"chain": posterior["chain"]})


def _histogram(canvas: Canvas, panel: Any, values: np.ndarray, known: Known | None) -> None:
    heights, edges = canvas.histogram(values)
    canvas.draw.hist(heights, edges[:-1], edges[1:], panel, color=GREY, alpha=0.5)
    if known is None:
        return
    grid = np.linspace(edges[0], edges[-1], 200)
    if values.dtype.kind in "biu":
        grid = np.unique(np.linspace(edges[0] + 0.5, edges[-1] - 0.5, 200).round()).astype(int)
        canvas.draw.scatter(grid, known.at(grid), panel, color="black", size=12)
    else:
        canvas.draw.line(grid, known.at(grid), panel, color="black")


def _trace(
    canvas: Canvas, panel: Any, draws: xr.DataArray, early: xr.DataArray | None, colours: list[Any]
) -> None:
    times, values = draws["draw"].to_numpy(), draws.to_numpy()
    if early is not None:
        before = early["draw"].to_numpy()
        times = np.concatenate([before - before[-1] - 1, times])
        values = np.concatenate([early.to_numpy(), values], axis=1)
    _lines(canvas, panel, times, values, colours, width=0.6, alpha=0.75)
    if early is not None:
        canvas.draw.vline(-0.5, panel, color="black", linestyle="C1", width=1)


def _autocorrelation(
    canvas: Canvas, panel: Any, draws: xr.DataArray, max_lag: int, colours: list[Any]
) -> None:
    from arviz_stats.base import array_stats

    correlations = array_stats.autocorr(draws.to_numpy().astype(float))[:, : max_lag + 1]
    canvas.draw.hline(0, panel, color=GREY, width=0.8)
    _lines(canvas, panel, np.arange(correlations.shape[1]), correlations, colours)


def _running_mean(canvas: Canvas, panel: Any, draws: xr.DataArray, colours: list[Any]) -> None:
    values = draws.to_numpy()
    means = values.cumsum(axis=1, dtype=float) / np.arange(1, values.shape[1] + 1)
    # The first few means swing so widely that they would flatten all the rest.
    shown = slice(values.shape[1] // 100, None)
    canvas.draw.hline(values.mean(), panel, color=GREY, width=0.8)
    _lines(canvas, panel, draws["draw"].to_numpy()[shown], means[:, shown], colours)


def _lines(
    canvas: Canvas, panel: Any, x: np.ndarray, chains: np.ndarray, colours: list[Any], **style: Any
) -> None:
    every = slice(None, None, -(-len(x) // _MOST_POINTS))
    for values, colour in zip(chains, colours, strict=True):
        canvas.draw.line(x[every], values[every].astype(float), panel, color=colour, **style)
