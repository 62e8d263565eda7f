"""Densities to draw: a known one that the user gives, or else that of the draws."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pytensor.graph.basic import Variable
from scipy.ndimage import gaussian_filter

from pymc_mhext.arrays import Floats
from pymc_mhext.diagnostics.selection import Element, select
from pymc_mhext.proposals.user import signature_of

MASSES = (0.95, 0.8, 0.5)
_MOST_INTEGERS = 200  # Among more, single values no longer show.


class Known(NamedTuple):
    """A density. A plain function may lack its constant, and mean nothing outside the support."""

    at: Callable[[np.ndarray], Floats]
    is_distribution: bool


def read_marginals(
    density: Any, chosen: list[Element], posterior: xr.Dataset
) -> list[Known | None]:
    """The known density of each element, or None."""
    if not isinstance(density, Mapping):
        if density is not None and len({element.name for element in chosen}) > 1:
            raise ValueError("With several variables, give density as a dict by variable name.")
        return [_read(density, "()->()")] * len(chosen)
    by_name = {getattr(key, "name", key): _read(value, "()->()") for key, value in density.items()}
    labels = {element.label for element in chosen}
    select(posterior, [name for name in by_name if name not in labels])  # Catches a misspelling.
    return [by_name.get(element.label, by_name.get(element.name)) for element in chosen]


def read_joint(density: Any) -> Known | None:
    """The known density of two elements, which takes rows of (x, y)."""
    scalar = hasattr(density, "cdf") and hasattr(density, "ppf")
    if isinstance(density, Mapping) or scalar or getattr(density, "ndim", 1) == 0:
        raise ValueError(
            "Two elements need their joint density: a bivariate distribution, or a function of x "
            "and y. To use one element's own, pick it with var_names and coords."
        )
    if callable(density) and _takes_two(density):
        return _read(lambda point: density(*point), "(2)->()")
    return _read(density, "(2)->()")


def _takes_two(function: Callable[..., Any]) -> bool:
    parameters = signature_of(function).parameters.values()
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) == 2


def _read(density: Any, signature: str) -> Known | None:
    if density is None:
        return None
    if isinstance(density, Variable):
        return Known(partial(_pymc_density, density), is_distribution=True)
    if method := getattr(density, "pdf", getattr(density, "pmf", None)):
        return Known(method, is_distribution=True)
    if not callable(density):
        raise TypeError(f"density must be a distribution or a function, but got {density!r}.")
    return Known(np.vectorize(density, otypes=[float], signature=signature), False)


def _pymc_density(distribution: Variable, x: Floats) -> Floats:
    with pytensor.config.change_flags(cxx=""):  # Or a mixture waits seconds for the C compiler.
        return np.exp(pm.logp(distribution, x).eval(mode="FAST_COMPILE"))


class Grid(NamedTuple):
    """A density that is constant in each cell of a grid, in one or two dimensions."""

    edges: list[Floats]
    heights: Floats

    @classmethod
    def of_draws(cls, draws: list[np.ndarray]) -> Grid:
        """Smoothed along continuous axes, by Scott's rule."""
        finite = np.isfinite(draws).all(axis=0)
        edges, smoothing = [], []
        for values in (column[finite] for column in draws):
            low, lower, upper, high = np.quantile(values * 1.0, [0.005, 0.25, 0.75, 0.995])
            if is_whole(values) and high - low < _MOST_INTEGERS:
                edges.append(np.arange(np.floor(low) - 0.5, np.ceil(high) + 1))
                smoothing.append(0.0)
                continue
            margin = (high - low) / 10 or max(0.5, abs(low) / 100)
            low, high = max(low - margin, values.min()), min(high + margin, values.max())
            edges.append(
                np.linspace(*((low, high) if low < high else (low - margin, low + margin)), 241)
            )
            spread = min(values.std(), (upper - lower) / 1.35) / np.diff(edges[-1])[0]
            smoothing.append(spread * len(values) ** (-1 / (len(draws) + 4)))
        points = np.array([column[finite] for column in draws], dtype=float)
        if len(draws) == 2 and all(smoothing):  # A ridge is narrower than either of its axes.
            narrowing = np.clip(2 * (1 - np.corrcoef(points)[0, 1] ** 2), 0, 1) ** 0.5
            smoothing = [max(narrowing * width, 1.0) for width in smoothing]
        counts = np.histogramdd(points.T, edges)[0]
        return cls(edges, gaussian_filter(counts, smoothing))._normalised()

    @classmethod
    def of_known(cls, known: Known, possible: list[np.ndarray]) -> Grid:
        """``possible`` holds values that are known to be in the support."""
        edges = [
            _edges(values, known.is_distribution, 2000 // 12 ** (len(possible) - 1))
            for values in possible
        ]
        centres = [(e[1:] + e[:-1]) / 2 for e in edges]
        centres = [c.round() if is_whole(v) else c for c, v in zip(centres, possible, strict=True)]
        points = np.stack(np.meshgrid(*centres, indexing="ij"), axis=-1)
        points = points.astype(int if all(map(is_whole, possible)) else float)
        with np.errstate(all="ignore"):
            heights = known.at(points if len(edges) == 2 else points[:, 0])
        heights = np.where(np.isfinite(heights), heights, 0.0)
        if heights.shape != points.shape[:-1] or heights.min() < 0 or not heights.any():
            raise ValueError(
                "density must give one density for each point, not its logarithm, and must be "
                "positive somewhere near the draws."
            )
        return cls(edges, heights)._normalised()

    @property
    def centres(self) -> list[Floats]:
        return [(edges[1:] + edges[:-1]) / 2 for edges in self.edges]

    def level(self, mass: float) -> float:
        """The cells that are at least this high are the smallest region with this mass."""
        order = np.argsort(-self.heights, axis=None)
        enough = np.searchsorted(self._masses().ravel()[order].cumsum(), mass)
        return float(self.heights.ravel()[order[min(int(enough), len(order) - 1)]])

    def intervals(self, mass: float) -> Floats:
        """That region in one dimension, as rows of (low, high)."""
        inside = np.r_[False, self.heights >= self.level(mass), False]
        return self.edges[0][np.flatnonzero(np.diff(inside))].reshape(-1, 2)

    def extent(self, axis: int) -> Floats:
        """The ends of the widest region that is shaded, along one axis."""
        cells = np.nonzero(self.heights >= self.level(max(MASSES)))[axis]
        return self.edges[axis][[cells.min(), cells.max() + 1]]

    def _masses(self) -> Floats:
        return self.heights * np.prod(np.meshgrid(*map(np.diff, self.edges), indexing="ij"), axis=0)

    def _normalised(self) -> Grid:
        return self._replace(heights=self.heights / self._masses().sum())


def is_whole(values: np.ndarray) -> bool:
    """Whether these are the values of an integer variable."""
    return values.dtype.kind in "biu"


def _edges(values: np.ndarray, unbounded: bool, count: int) -> Floats:
    """Fine cells among the values, and ever coarser ones away from them."""
    whole, values = is_whole(values), values[np.isfinite(values)].astype(float)
    low, centre, high = np.quantile(values, [0.05, 0.5, 0.95])
    scale = (high - low) / 2 or 1.0
    # A wrong chain may be far from a distribution's mass.
    ends = np.arcsinh((np.array([values.min(), values.max()]) - centre) / scale)
    ends = np.array([-6.0, 6.0]) if unbounded or ends[0] == ends[1] else ends
    edges = centre + scale * np.sinh(np.linspace(ends[0], ends[1], count * (1 + unbounded)))
    return np.unique(np.r_[edges.round() - 0.5, edges[-1].round() + 0.5]) if whole else edges
