"""A stretch of one chain's transitions, and all else that a picture of them needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mhext import stats
from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.diagnostics.runs import (
    SAMPLE_DIMS,
    StepLog,
    element_labels,
    find_label,
    read_posterior,
)
from pymc_mhext.diagnostics.selection import Coords, Element, VarNames, elements, select
from pymc_mhext.diagnostics.steps import summarise_steps
from pymc_mhext.diagnostics.transitions import decided_by_correction, recorded_steps, tabulate
from pymc_mhext.plots.densities import Grid, is_whole, read_joint, read_marginals
from pymc_mhext.plots.proposal import Proposal, Shape, end_points

type Runs = xr.DataTree | Sequence[xr.DataTree] | Mapping[Any, xr.DataTree]
type Limits = list[tuple[float, float]]

_FARTHEST = 0.9  # How far an outlier may stretch an axis, in multiples of the rest.
_MOST_NUMBERS = 40_000  # Of the record, to recover a proposal from.


class View(NamedTuple):
    """What to show of a run: the arguments of ``plot_transitions``."""

    var_names: VarNames
    coords: Coords
    density: Any
    chain: int | None
    start: int | None
    length: int
    tuning: bool


@dataclass(frozen=True)
class Scene:
    """Points are rows of (x, y). With one variable, x counts transitions and y is its value."""

    name: str
    labels: list[str]
    draws: list[np.ndarray]  # Of each element.
    target: Grid | None
    table: pd.DataFrame
    current: Floats
    candidate: Floats
    record: _Record

    @cached_property
    def spread(self) -> Grid:
        """The density of the draws."""
        return Grid.of_draws(self.draws)

    @cached_property
    def decided(self) -> Flags:
        return decided_by_correction(self.table).to_numpy() & self._visible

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

    def beyond(self, limits: Limits) -> Flags:
        """Whether each candidate is off the scale."""
        low, high = np.transpose(limits)
        return ((self.candidate < low) | (self.candidate > high)).any(axis=1)

    def proposal(self, index: int, candidate: bool) -> Shape | None:
        """The proposal around a transition's current point, or around its candidate."""
        row = self.table.iloc[[index]]
        return self.record.proposal(row["step"].item(), row["move"].item()).around(row, candidate)

    def moves_one(self, row: pd.Series) -> bool:
        """Whether a transition changes what is drawn, and nothing else."""
        labels = self.record.steps[row["step"]].labels
        changed = [k for k in labels if row[f"current_{k}"] != row[f"candidate_{k}"]]
        return changed == self.record.shown


@dataclass(frozen=True)
class _Record:
    """A whole chain, from which the proposals are recovered when they are first needed."""

    steps: dict[str, StepLog]
    shown: list[str]
    tuning: bool
    _proposals: dict[tuple[str, str], Proposal] = field(default_factory=dict)

    def proposal(self, name: str, move: str) -> Proposal:
        if (name, move) not in self._proposals:
            step = self.steps[name]
            every = -(
                -step.read(stats.TRANSITIONS)[..., 0].size
                // max(_MOST_NUMBERS // len(step.labels), 2000)
            )
            statistics = step.statistics.isel(draw=slice(None, None, every))
            table = tabulate([replace(step, statistics=statistics)], None)
            steady = not self.tuning and len(summarise_steps(statistics)) == 1
            own = table[table["move"] == move]
            self._proposals[name, move] = Proposal(own, step.labels, self.shown, steady)
        return self._proposals[name, move]


def common_limits(scenes: Sequence[Scene]) -> Limits:
    """Room for the shading and the paths, and for every point but the outliers."""
    limits, flat = [], len(scenes[0].labels) == 1
    for axis in (0, 1):
        points = np.concatenate([np.r_[s.current[:, axis], s.candidate[:, axis]] for s in scenes])
        if flat and axis == 0:
            limits.append((-0.04 * points.max() - 0.2, 1.04 * points.max() + 0.2))
            continue
        grids = [grid for s in scenes for grid in (s.spread, s.target) if grid is not None]
        core = [grid.extent(axis - 2) for grid in grids]
        # A chain that never moved has no scale but that of its candidates.
        still = [s for s in scenes if s.target is None and not np.ptp(s.draws[axis - 2] * 1.0)]
        core += [np.nanquantile(s.candidate[:, axis], [0.1, 0.9]) for s in still]
        core += [np.nanquantile(s.path(len(s.table))[:, axis], [0.1, 0.9]) for s in scenes]
        low, high = np.nanmin(core), np.nanmax(core)
        reach = _FARTHEST * (high - low)
        near = points[(low - reach <= points) & (points <= high + reach)]
        low, high = near.min(initial=low), near.max(initial=high)
        margin = max(0.07 * (high - low), 0.6 * is_whole(scenes[0].draws[axis - 2]))
        limits.append((low - margin, high + margin))
    return limits


def read_scenes(runs: Runs, view: View) -> list[Scene]:
    """A scene for each run."""
    if view.length < 1:
        raise ValueError(f"count must be at least 1, but got {view.length}.")
    if set(SAMPLE_DIMS) & set(view.coords or {}):
        raise ValueError("Pick the chain and the draws with chain, start and count, not coords.")
    if isinstance(runs, list | tuple):
        runs = {f"run {number}": run for number, run in enumerate(runs, start=1)}
    named = runs if isinstance(runs, dict) else {"": runs}
    scenes = [_read_scene(str(name), run, view) for name, run in named.items()]
    if len({len(scene.labels) for scene in scenes}) != 1:
        raise ValueError(
            "Give at least one run, and the same number of elements in each: pick them with "
            "var_names and coords."
        )
    return scenes


def _read_scene(name: str, idata: Any, view: View) -> Scene:
    """The first transitions of a chain, from the draw ``start``."""
    steps, posterior = recorded_steps(idata, view.tuning), read_posterior(idata)
    chosen = _choose(posterior, steps, view.var_names, view.coords)
    columns = [_column(element, posterior, steps) for element in chosen]
    chain = steps[0].statistics.isel(chain=[find_label(steps[0].statistics, "chain", view.chain)])
    steps = [replace(step, statistics=chain) for step in steps]
    table, rows = _stretch(steps, columns, posterior, view)
    if not len(rows):
        raise ValueError(
            f"From that draw on, the chain never tried to move {' or '.join(columns)}."
        )
    current, candidate = end_points(table, columns)
    # A row has no value for another step's variable, which is where that step left it, or will
    # find it.
    elsewhere = np.isnan(current)
    after = pd.DataFrame(np.where(table[["accepted"]], candidate, current)).groupby(table["draw"])
    held = after.ffill().fillna(pd.DataFrame(current).groupby(table["draw"]).bfill()).to_numpy()
    current[elsewhere] = candidate[elsewhere] = held[elsewhere]

    table, current, candidate = table.iloc[rows], current[rows], candidate[rows]
    draws = [posterior[element.name].sel(element.where).to_numpy().ravel() for element in chosen]
    flat, target = len(chosen) == 1, None
    known = read_marginals(view.density, chosen, posterior)[0] if flat else read_joint(view.density)
    if known is not None:
        seen = np.vstack([current, candidate[np.isfinite(table["logp_candidate"])]]).T
        possible = [
            np.r_[a, b[np.isfinite(b)].astype(a.dtype)] for a, b in zip(draws, seen, strict=True)
        ]
        target = Grid.of_known(known, possible)
    if flat:
        time = np.arange(len(rows))
        current, candidate = np.c_[time, current], np.c_[time + 1, candidate]
    record = _Record({step.name: step for step in steps}, columns, view.tuning)
    labels = [element.label for element in chosen]
    return Scene(name, labels, draws, target, table, current, candidate, record)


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
    steps: list[StepLog], shown: list[str], posterior: xr.Dataset, view: View
) -> tuple[pd.DataFrame, np.ndarray]:
    """A table of whole draws, and its first rows that try to move what is shown."""
    statistics = steps[0].statistics
    first = find_label(statistics, "draw", view.start)
    # Where a candidate equals the state, the record does not say which element was tried.
    only_shown = [step.name for step in steps if set(step.labels) <= set(shown)]
    draws = max(1, view.length // sum(step.read(stats.TRANSITIONS).shape[2] for step in steps))
    while True:
        part = statistics.isel(draw=slice(first, first + draws))
        table = tabulate([replace(step, statistics=part) for step in steps], posterior)
        current, candidate = end_points(table, shown)
        tried = ((current != candidate) & ~np.isnan(current)).any(axis=1)
        rows = np.flatnonzero(tried | table["step"].isin(only_shown))[: view.length]
        if len(rows) == view.length or first + draws >= statistics.sizes["draw"]:
            return table, rows
        draws *= 2
