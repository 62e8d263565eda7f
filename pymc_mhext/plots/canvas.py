"""A grid of panels on one of ArviZ's plotting backends."""

import html
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

GREY = "#8a8a8a"
_BACKENDS = ("matplotlib", "plotly", "bokeh", "none")
_MARKERS = {  # By backend. ArviZ's own aliases lack a ring, and differ in the rest.
    "dot": ("o", "circle", "circle", "o"),
    "ring": ("o", "circle", "circle", "o"),
    "cross": ("x", "x-thin", "x", "x"),
    "square": ("s", "square", "square", "s"),
    "diamond": ("D", "diamond", "diamond", "D"),
}
_CLEAR = "#00000000"


class Key(NamedTuple):
    """An entry of a legend. Its style is a marker, "line", "dashes" or "band"."""

    colour: Any
    style: str = "line"


class Canvas:
    """A ``PlotCollection``, its panels by row and column, and the backend that draws on them."""

    def __init__(
        self,
        rows: Sequence[Any],
        columns: Sequence[Any],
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
        if self.backend == "plotly":
            margin = {"l": 60, "r": 20, "t": 50, "b": 50}
            self._figure.update_layout(plot_bgcolor="white", margin=margin)  # Grey must show.
            self._figure.update_xaxes(showline=True, linecolor=GREY, zeroline=False)
            self._figure.update_yaxes(showline=True, linecolor=GREY, zeroline=False)
        if self.backend == "bokeh" and "width_ratios" in options:
            # ArviZ gives each panel the width of its neighbour.
            ratios = np.divide(options["width_ratios"], sum(options["width_ratios"]))
            total = options["figsize"][0] * (1 if options.get("figsize_units") == "dots" else 100)
            for row in self.panels:
                for panel, width in zip(row, ratios * total, strict=True):
                    panel.width = int(width)

    @property
    def _figure(self) -> Any:
        return self.collection.viz["figure"].item()

    def colours(self, count: int) -> list[Any]:
        """The style's colours, which ArviZ also gives to chains in this order."""
        return list(self.draw.get_default_aes("color", count, {}))

    def label(self, panel: Any, x: str = "", y: str = "", title: str = "") -> None:
        for text, write in [(x, self.draw.xlabel), (y, self.draw.ylabel), (title, self.draw.title)]:
            if text:
                write(self._plain(text), panel)

    def _plain(self, text: str) -> str:
        """Text that no backend takes for markup."""
        if self.backend == "plotly":
            return html.escape(text, quote=False).replace("$", "&#36;")
        return text.replace("$", r"\$" if self.backend == "matplotlib" else "$\u200b")

    def limit(self, panel: Any, axis: str, ends: tuple[float, float], whole: bool = False) -> None:
        """Fix an axis. A short one of ``whole`` numbers gets no tick between them."""
        if whole and ends[1] - ends[0] < 20:
            every = 1 if ends[1] - ends[0] < 13 else 2
            ticks = list(range(int(np.ceil(ends[0])), int(np.floor(ends[1])) + 1, every))
            getattr(self.draw, f"{axis}ticks")(ticks, list(map(str, ticks)), panel)
        getattr(self.draw, f"{axis}lim")(ends, panel)

    def hide_ticks(self, panel: Any, axis: str) -> None:
        self.draw.set_ticklabel_visibility(panel, axis=axis, visible=False)

    def marks(
        self,
        panel: Any,
        points: np.ndarray,
        marker: str,
        colour: str,
        size: float,
        alpha: float = 1,
    ) -> Any:
        """Mark rows of (x, y). ``size`` is an area in square points."""
        size *= 1 if self.backend == "matplotlib" else 1.8  # The others count pixels.
        size = size**0.5 if self.backend == "bokeh" else size
        style = {"marker": _MARKERS[marker][_BACKENDS.index(self.backend)], "size": size}
        if marker == "ring":
            clear = "rgba(0,0,0,0)" if self.backend == "plotly" else _CLEAR
            style |= {"facecolor": "none" if self.backend == "matplotlib" else clear}
            style |= {"edgecolor": colour, "width": 2.2}
        else:
            style |= {"color": colour, "alpha": alpha, "width": 1.5 if marker == "cross" else 0}
        return self.draw.scatter(*points.T, panel, **style)

    def bars(
        self, panel: Any, edges: np.ndarray, heights: np.ndarray, colour: str, alpha: float
    ) -> None:
        """A histogram on its side."""
        x, y = np.r_[0, heights.repeat(2), 0], edges.repeat(2)
        # One polygon: its outline, closed by a path along the lowest edge that encloses nothing.
        self.draw.fill_between_y(x, np.full_like(y, y[0]), y, panel, color=colour, alpha=alpha)

    def region(
        self,
        panel: Any,
        x: np.ndarray,
        y: np.ndarray,
        heights: np.ndarray,
        level: float,
        colour: str,
        alpha: float,
    ) -> None:
        """Shade where the heights, by x and y, are above a level."""
        if self.backend == "plotly":  # ArviZ masks the rest, which Plotly draws as jagged cells.
            fill = self.draw.core.combine_color_alpha(colour, alpha)
            contours = {"type": "constraint", "operation": "<", "value": level}
            style = {"fillcolor": fill, "line_width": 0, "showlegend": False, "hoverinfo": "skip"}
            panel.add_contour(x=x, y=y, z=heights.T, contours=contours, **style)
        else:
            levels = [level, 2 * heights.max()]
            self.draw.contourf(x, y, heights, panel, levels=levels, color=colour, alpha=alpha)

    def histogram(
        self, values: np.ndarray, within: tuple[float, float] = (-np.inf, np.inf)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Densities and bin edges. Integers get bins of whole numbers."""
        finite = values[np.isfinite(values)].astype(float)
        low, high = np.quantile(finite, [0.001, 0.999]) if len(finite) else (0.0, 0.0)
        low, high = np.clip([low, high], *within)
        bins = int(np.clip(np.sqrt(len(finite)) / 2, 10, 60))
        if values.dtype.kind in "biu":
            width = np.ceil((high - low + 1) / 60)
            edges = np.arange(np.floor(low) - 0.5, np.ceil(high) + width, width)
        else:
            margin = (high - low) / 10 or max(0.5, abs(low) / 100)
            edges = np.linspace(max(low - margin, finite.min(initial=low)), high + margin, bins + 1)
        return np.histogram(finite, edges)[0] / (max(len(finite), 1) * np.diff(edges)), edges

    def legend(self, keys: Mapping[str, Key]) -> None:
        """The keys, outside the panels."""
        panel, nowhere = self.panels[-1, 0], np.full((1, 2), np.nan)
        if self.backend == "none":
            return
        handles = []
        for colour, style in keys.values():
            if style in _MARKERS:
                size = 70 if style == "ring" else 30
                handles.append(self.marks(panel, nowhere, style, colour, size))
            else:
                look = {"width": 8, "alpha": 0.4} if style == "band" else {"width": 1.5}
                extra = {"linestyle": "C1"} if style == "dashes" else {}
                extra |= {"solid_capstyle": "butt"} if self.backend == "matplotlib" else {}
                handles.append(self.draw.line(*nowhere.T, panel, color=colour, **look, **extra))
        if self.backend == "matplotlib":
            columns = len(keys) if len(keys) < self._figure.get_figwidth() else -(-len(keys) // 2)
            options = {
                "frameon": False,
                "fontsize": "small",
                "columnspacing": 1.3,
                "handletextpad": 0.7,
            }
            self._figure.legend(
                handles, list(keys), loc="outside upper center", ncols=min(columns, 10), **options
            )
            for handle in handles:
                handle.remove()
        elif self.backend == "plotly":
            for name, trace in zip(keys, self._figure.data[-len(keys) :], strict=True):
                trace.update(name=name, showlegend=True)
            place = {
                "x": 0.5,
                "xanchor": "center",
                "y": 0,
                "yanchor": "bottom",
                "yref": "container",
            }
            self._figure.update_layout(legend=place | {"orientation": "h", "traceorder": "normal"})
        else:
            from bokeh.models import Legend

            items = [(name, [handle]) for name, handle in zip(keys, handles, strict=True)]
            legend = Legend(items=items, ncols=max(1, panel.width // 130), border_line_color=None)
            legend.update(label_text_font_size="11px", padding=0, margin=2, spacing=8)
            panel.add_layout(legend, "below")


def require_matplotlib() -> None:
    """Raise an error that says how to install it."""
    if find_spec("matplotlib") is None:
        raise ImportError('Plotting needs Matplotlib: pip install "pymc-mhext[plot]".')


def _choose_backend(backend: str | None) -> str:
    from arviz_base import rcParams

    chosen = backend or rcParams["plot.backend"]
    if chosen not in _BACKENDS:
        raise ValueError(f"backend must be 'matplotlib', 'bokeh' or 'plotly', not {chosen!r}.")
    # With no library installed ArviZ falls back on "none", and silently draws nothing.
    if chosen == "matplotlib" or (chosen == "none" and backend is None):
        require_matplotlib()
    return chosen
