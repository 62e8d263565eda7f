"""A grid of panels on one of ArviZ's plotting backends."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import xarray as xr

GREY = "#8a8a8a"


class Canvas:
    """A ``PlotCollection``, its panels by row and column, and the backend that draws on them."""

    def __init__(
        self,
        rows: Sequence[str],
        columns: Sequence[str],
        inches: tuple[float, float],
        backend: str | None,
        figure_kwargs: Mapping[str, Any] | None,
    ) -> None:
        from arviz_plots import PlotCollection

        self.backend = _choose_backend(backend)
        self.draw = import_module(f"arviz_plots.backend.{self.backend}")
        options = dict(figure_kwargs or {})
        if self.backend == "matplotlib":
            options = {"figsize": inches, "layout": "constrained", **options}
        elif "figsize" not in options:
            options |= {"figsize": [int(100 * side) for side in inches], "figsize_units": "dots"}
        grid = xr.DataArray(
            np.zeros((len(rows), len(columns))), coords={"row": list(rows), "column": list(columns)}
        )
        self.collection = PlotCollection.grid(
            grid.to_dataset(name="panel"),
            rows=["row"],
            cols=["column"],
            backend=self.backend,
            figure_kwargs=options,
        )
        self.panels = self.collection.viz["plot"].to_numpy()
        if self.backend == "matplotlib" and len(columns) > 2:
            for panel in self.panels.flat:
                panel.locator_params(axis="x", nbins=5)  # Long draw numbers would overlap.

    def colours(self, count: int) -> list[Any]:
        """The style's colours, which ArviZ also gives to chains in this order."""
        return list(self.draw.get_default_aes("color", count, {}))

    def label(self, panel: Any, x: str = "", y: str = "", title: str = "") -> None:
        for text, write in [(x, self.draw.xlabel), (y, self.draw.ylabel), (title, self.draw.title)]:
            if text:
                write(text, panel)

    def histogram(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Densities and bin edges. Integers get bins of whole numbers."""
        finite = values[np.isfinite(values)].astype(float)
        low, high = np.quantile(finite, [0.001, 0.999]) if len(finite) else (0.0, 0.0)
        bins = int(np.clip(np.sqrt(len(finite)) / 2, 10, 60))
        if values.dtype.kind in "biu":
            width = np.ceil((high - low + 1) / 60)
            edges = np.arange(np.floor(low) - 0.5, np.ceil(high) + width, width)
        else:
            margin = (high - low) / 10 or max(0.5, abs(low) / 100)
            edges = np.linspace(max(low - margin, finite.min(initial=low)), high + margin, bins + 1)
        return np.histogram(finite, edges)[0] / (max(len(finite), 1) * np.diff(edges)), edges

    def legend(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        """One line of keys above the panels. The other backends have no free-standing legend."""
        if self.backend == "matplotlib" and entries:
            self.draw.legend(
                self.collection,
                list(entries.values()),
                list(entries),
                loc="outside upper center",
                ncols=min(len(entries), 7),
                frameon=False,
            )


def require_matplotlib() -> None:
    """Raise an error that says how to install it."""
    if find_spec("matplotlib") is None:
        raise ImportError('Plotting needs Matplotlib: pip install "pymc-mhext[plot]".')


def _choose_backend(backend: str | None) -> str:
    from arviz_base import rcParams

    chosen = backend or rcParams["plot.backend"]
    if chosen not in ("matplotlib", "bokeh", "plotly", "none"):
        raise ValueError(f"backend must be 'matplotlib', 'bokeh' or 'plotly', not {chosen!r}.")
    # With no library installed ArviZ falls back on "none", and silently draws nothing.
    if chosen == "matplotlib" or (chosen == "none" and backend is None):
        require_matplotlib()
    return chosen
