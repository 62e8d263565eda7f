"""A stretch of one chain's transitions, ready to draw over the posterior."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mhext import stats
from pymc_mhext.arrays import Floats
from pymc_mhext.diagnostics.explain import find_label
from pymc_mhext.diagnostics.runs import SAMPLE_DIMS, StepLog, element_labels, read_posterior
from pymc_mhext.diagnostics.selection import Coords, Element, VarNames, elements, select
from pymc_mhext.diagnostics.transitions import recorded_steps, tabulate
from pymc_mhext.plots.canvas import GREY, Canvas
from pymc_mhext.stats import Column, Reason

ACCEPTED = "#1f6fb4"
REJECTED = "#d1492e"
_MASSES = (0.95, 0.8, 0.5)
_FARTHEST = 1.5  # How far a rejected candidate may stretch an axis, in multiples of the rest.


@dataclass(frozen=True)
class Scene:
    """Points are rows of (x, y). With one variable, x counts transitions and y is its value."""

    labels: list[str]
    posterior: list[np.ndarray]  # The draws of each element.
    table: pd.DataFrame
    current: Floats
    candidate: Floats

    @property
    def accepted(self) -> np.ndarray:
        return self.table["accepted"].to_numpy() & self._visible

    @property
    def rejected(self) -> np.ndarray:
        return ~self.table["accepted"].to_numpy() & self._visible

    @property
    def _visible(self) -> np.ndarray:
        """Whether each candidate differs from the current point in what is drawn."""
        return (self.candidate != self.current)[:, -len(self.labels) :].any(axis=1)

    def path(self, count: int) -> Floats:
        """Where the chain was before and after each of the first transitions."""
        after = np.where(self.accepted[:, None], self.candidate, self.current)
        if len(self.labels) == 1:
            after[:, 0] = self.candidate[:, 0]
        return np.hstack([self.current, after])[:count].reshape(-1, 2)

    def spurs(self, count: int) -> Floats:
        """A broken line from the chain to each rejected candidate among the first transitions."""
        segments = np.hstack([self.current, self.candidate, np.full_like(self.current, np.nan)])
        return segments[:count][self.rejected[:count]].reshape(-1, 2)

    def limits(self, axis: int) -> tuple[float, float]:
        """Room for the path and the posterior, and for all but the wildest candidates."""
        near = self.path(len(self.table))[:, axis]
        if axis == 1 or len(self.labels) == 2:
            draws = self.posterior[axis - 2].astype(float)
            near = np.append(near, np.nanquantile(draws, [0.001, 0.999]))
        reach = _FARTHEST * (np.nanmax(near) - np.nanmin(near)) or np.inf
        far = self.candidate[:, axis]
        far = far[(far > np.nanmin(near) - reach) & (far < np.nanmax(near) + reach)]
        low, high = np.nanmin([*near, *far]), np.nanmax([*near, *far])
        margin = (0.04 if len(self.labels) == 1 else 0.08) * (high - low) or 1.0
        return low - margin, high + margin


def read_scene(
    idata: xr.DataTree,
    var_names: VarNames,
    coords: Coords,
    chain: int | None,
    start: int | None,
    count: int,
    tuning: bool,
) -> Scene:
    """The first ``count`` transitions of a chain from the draw ``start``."""
    if count < 1:
        raise ValueError(f"count must be at least 1, but got {count}.")
    if set(SAMPLE_DIMS) & set(coords or {}):
        raise ValueError("Pick the chain and the draws with chain, start and count, not coords.")
    steps, posterior = recorded_steps(idata, tuning), read_posterior(idata)
    chosen = _choose(posterior, steps, var_names, coords)
    columns = [_column(element, posterior, steps) for element in chosen]
    table = tabulate(_stretch(steps, chain, start, count), posterior)
    current, candidate = (
        table[[f"{side}_{column}" for column in columns]].to_numpy(dtype=float, copy=True)
        for side in (stats.CURRENT, stats.CANDIDATE)
    )
    # A row has no value for another step's variable, which is where that step left it, or will
    # find it.
    elsewhere = np.isnan(current)
    after = pd.DataFrame(np.where(table[["accepted"]], candidate, current)).groupby(table["draw"])
    held = after.ffill().fillna(pd.DataFrame(current).groupby(table["draw"]).bfill()).to_numpy()
    current[elsewhere] = candidate[elsewhere] = held[elsewhere]

    rows = np.flatnonzero(~elsewhere.all(axis=1))[:count]
    if not len(rows):
        raise ValueError("The chain made no transition from that draw on.")
    current, candidate = current[rows], candidate[rows]
    if len(chosen) == 1:
        time = np.arange(len(rows))
        current, candidate = np.c_[time, current], np.c_[time + 1, candidate]
    draws = [posterior[element.name].sel(element.where).to_numpy().ravel() for element in chosen]
    return Scene([element.label for element in chosen], draws, table.iloc[rows], current, candidate)


def draw_backdrop(scene: Scene, backend: str | None, figure_kwargs: Mapping[str, Any]) -> Canvas:
    """The axes, the legend and the posterior. The transitions belong on the first panel."""
    if len(scene.labels) == 1:
        options = {"width_ratios": [5, 1], **figure_kwargs}
        canvas = Canvas(["chain"], ["transitions", "posterior"], (9, 4), backend, options)
        _marginal(canvas, scene)
    else:
        canvas = Canvas(["chain"], ["transitions"], (6.5, 5.5), backend, figure_kwargs)
        _joint(canvas, scene)
    panel = canvas.panels[0, 0]
    canvas.label(panel, *["transition", *scene.labels][-2:])
    canvas.draw.xlim(scene.limits(0), panel)
    canvas.draw.ylim(scene.limits(1), panel)
    canvas.legend(
        {
            "start": {"color": "black", "marker": "s", "linestyle": "none"},
            "accepted": {"color": ACCEPTED, "marker": "o"},
            "rejected": {"color": REJECTED, "marker": "x", "linestyle": "none"},
            "posterior": {"color": GREY, "alpha": 0.4, "width": 8},
        }
    )
    return canvas


def _marginal(canvas: Canvas, scene: Scene) -> None:
    [draws], (panel, side) = scene.posterior, canvas.panels[0]
    for mass in _MASSES:
        low, high = np.nanquantile(draws.astype(float), [(1 - mass) / 2, (1 + mass) / 2])
        x = np.array(scene.limits(0))
        canvas.draw.fill_between_y(
            x, np.full(2, low), np.full(2, high), panel, color=GREY, alpha=0.12
        )
    heights, edges = canvas.histogram(draws)
    canvas.draw.line(np.r_[0, heights.repeat(2), 0], edges.repeat(2), side, color=GREY)
    canvas.draw.xlim((0, 1.1 * heights.max()), side)
    canvas.draw.ylim(scene.limits(1), side)
    canvas.draw.remove_ticks(side, axis="y")
    canvas.label(side, "density")


def _joint(canvas: Canvas, scene: Scene) -> None:
    from arviz_stats.base import array_stats

    (x, y), panel = scene.posterior, canvas.panels[0, 0]
    smooth = all(len(np.unique(v[:5000])) > 50 and v.dtype.kind == "f" for v in (x, y))
    if smooth and abs(np.corrcoef(x, y)[0, 1]) < 0.9999:
        density, xs, ys, levels = array_stats.kde2d(x, y, hdi_probs=_MASSES)
        for level in levels:
            top = 2 * density.max()
            canvas.draw.contourf(
                xs, ys, density, panel, levels=[level, top], color=GREY, alpha=0.14
            )
    else:
        every = slice(None, None, -(-len(x) // 2000))
        canvas.draw.scatter(x[every], y[every], panel, color=GREY, alpha=0.1, size=60, width=0)


def _choose(
    posterior: xr.Dataset, steps: list[StepLog], var_names: VarNames, coords: Coords
) -> list[Element]:
    """One or two elements: those asked for, or else the first that were recorded."""
    moved = {name for step in steps for name in step.variables}
    recorded = [str(name) for name in posterior.data_vars if name in moved]
    selected = select(posterior, recorded if var_names is None else var_names, coords)
    for name in selected.data_vars:
        if name not in moved:
            raise ValueError(f"{name!r} was not recorded. These were: {', '.join(sorted(moved))}.")
    chosen = list(islice(elements(selected), 3))
    if len(chosen) > 2 and var_names is not None:
        raise ValueError(
            "Transitions are drawn in one or two dimensions. Pick at most two elements with "
            "var_names and coords."
        )
    return chosen[:2]


def _column(element: Element, posterior: xr.Dataset, steps: list[StepLog]) -> str:
    """The record knows an element by its position, and the posterior by its labels."""
    step = next(step for step in steps if element.name in step.variables)
    shape = step.read(stats.CURRENT, element.name).shape[3:]
    if shape != posterior[element.name].shape[2:]:
        raise ValueError(
            f"The posterior holds only part of {element.name!r}, so it no longer lines up with the "
            "record. Pass the whole run, and pick elements with coords."
        )
    index = tuple(posterior.get_index(dim).get_loc(label) for dim, label in element.where.items())
    return next(label for label, i in element_labels(element.name, shape) if i == index)


def _stretch(
    steps: list[StepLog], chain: int | None, start: int | None, count: int
) -> list[StepLog]:
    """The fewest draws in which every step makes ``count`` transitions."""
    statistics = steps[0].statistics
    row = 0 if chain is None else find_label(statistics, "chain", chain)
    first = 0 if start is None else find_label(statistics, "draw", start)
    reasons = [step.read(stats.TRANSITIONS)[row, first:, :, Column.REASON] for step in steps]
    made = np.min([(r > Reason.NONE).sum(axis=1).cumsum() for r in reasons], axis=0)
    draws = slice(first, first + int(np.searchsorted(made, count)) + 1)
    return [replace(step, statistics=statistics.isel(chain=[row], draw=draws)) for step in steps]
