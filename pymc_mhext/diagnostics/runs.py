"""Reading the groups of a ``DataTree``, and finding this package's steps in its statistics."""

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pymc_mhext import stats
from pymc_mhext.stats import Column, Kind, Tally, Weight, stat_name

SAMPLE_DIMS = ("chain", "draw")
_ZARR_PREFIX = re.compile(r"^sampler_\d+__")


def find_group(idata: xr.DataTree, name: str) -> xr.Dataset | None:
    """A group with ``chain`` and ``draw`` as its first dimensions, or None if there is none."""
    if not isinstance(idata, xr.DataTree):
        raise TypeError(
            f"Expected the DataTree that pm.sample returns, but got {type(idata).__name__}."
        )
    if name in idata.children:
        group = idata[name].to_dataset()
    elif name == "posterior" and "draw" in idata.dims:
        group = idata.to_dataset()  # The posterior alone, as `az.thin` returns it.
    else:
        return None
    if name.endswith("sample_stats") and not group.data_vars:
        return None  # PyMC's Gibbs steps keep no statistics.
    # Selecting one chain or one draw leaves its label, but takes the dimension away.
    group = group.expand_dims([dim for dim in SAMPLE_DIMS if dim not in group.dims])
    return group.transpose(*SAMPLE_DIMS, ...)


def read_posterior(idata: xr.DataTree) -> xr.Dataset:
    """The draws, of which there must be some."""
    posterior = find_group(idata, "posterior")
    if posterior is None:
        raise ValueError(
            "This DataTree has no posterior group. Pass the whole result of pm.sample."
        )
    if not (posterior.sizes["chain"] and posterior.sizes["draw"]):
        raise ValueError("This run has no draws.")
    return posterior


def element_labels(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each element's label, such as ``beta[0]``, and its index."""
    for index in np.ndindex(shape):
        yield (f"{name}[{', '.join(map(str, index))}]" if index else name), index


def move_labels(kinds: Sequence[Kind | str]) -> list[str]:
    """A name for each of a step's moves. Those of one kind are numbered, from 1."""
    names = [kind.name.lower() if isinstance(kind, Kind) else kind for kind in kinds]
    return [
        f"{name} {names[: i + 1].count(name)}" if names.count(name) > 1 else name
        for i, name in enumerate(names)
    ]


def find_label(group: xr.Dataset, dim: str, label: int | None) -> int:
    """The position of a chain or a draw, given its label. With none, the first."""
    if label is None:
        return 0
    try:
        operator.index(label)
    except TypeError:
        raise TypeError(f"{dim} must be an integer, but got {label!r}.") from None
    labels = group[dim].to_numpy()
    [positions] = np.nonzero(labels == label)
    if not len(positions):
        shown = labels if len(labels) <= 5 else [*labels[:3], "...", labels[-1]]
        raise ValueError(
            f"{dim}={label} is out of range: this run's {dim}s are {', '.join(map(str, shown))}."
        )
    return int(positions[0])


def plain_name(statistic: object) -> str:
    """The name that the step gave a statistic, without the prefix that ``ZarrTrace`` adds."""
    return _ZARR_PREFIX.sub("", str(statistic))


@dataclass(frozen=True)
class StepLog:
    """The statistics of one step. Every array begins with the axes ``chain`` and ``draw``."""

    name: str
    statistics: xr.Dataset
    keys: dict[str, str]  # From the suffix of each statistic to its name in the dataset.

    def read(self, *suffix: str) -> np.ndarray:
        return self.statistics[self.keys["_".join(suffix)]].to_numpy()

    @property
    def weights(self) -> np.ndarray:
        """With NaN in any column that the run's release did not store."""
        stored = self.read(stats.WEIGHTS)
        return np.pad(
            stored, [(0, 0), (0, 0), (0, len(Weight) - stored.shape[-1])], constant_values=np.nan
        )

    @property
    def recorded(self) -> bool:
        return stats.TRANSITIONS in self.keys

    @property
    def order(self) -> int:
        """A recorded step's place among the steps of a draw."""
        return int(self.statistics[self.keys[stats.TRANSITIONS]][0, 0, 0, Column.STEP_ORDER])

    @property
    def kinds(self) -> list[Kind]:
        """The kind of move in each row of the step's tallies."""
        codes = self.statistics[self.keys[stats.MOVES]][0, 0, :, Tally.KIND].to_numpy()
        return [Kind(int(code)) for code in codes]

    @property
    def stillness(self) -> dict[str, np.ndarray]:
        """For each integer variable of the step, its code of ``stats.Stillness`` by chain."""
        prefix = f"{stats.STILLNESS}_"
        return {
            key.removeprefix(prefix): self.read(key).max(axis=1)
            for key in self.keys
            if key.startswith(prefix)
        }

    @property
    def labels(self) -> list[str]:
        """The recorded elements, such as ``beta[0]``."""
        shapes = {name: self.read(stats.CURRENT, name).shape[3:] for name in self.variables}
        return [label for name, shape in shapes.items() for label, _ in element_labels(name, shape)]

    @property
    def variables(self) -> list[str]:
        """The variables whose transitions were recorded."""
        names = [key.removeprefix(f"{stats.CURRENT}_") for key in self.keys]
        return [
            name
            for name, key in zip(names, self.keys, strict=True)
            if name != key and stat_name(stats.CANDIDATE, name) in self.keys
        ]


def find_steps(statistics: xr.Dataset | None) -> list[StepLog]:
    """The steps of this package that wrote these statistics, by name."""
    if statistics is None or not (statistics.sizes["chain"] and statistics.sizes["draw"]):
        return []
    keys = {plain_name(key): str(key) for key in statistics.data_vars}
    steps = []
    for name in sorted(keys):
        step = name.removesuffix(f"_{stats.MOVES}")
        # A variable called "moves" also gives a statistic with that ending.
        if step != name and stat_name(step, stats.LOG_HASTINGS) in keys:
            prefix = f"{step}_"
            own = {k.removeprefix(prefix): key for k, key in keys.items() if k.startswith(prefix)}
            steps.append(StepLog(step, statistics, own))
    return steps
