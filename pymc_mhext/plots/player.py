"""The frames of ``animate``. This module needs Matplotlib, so it is imported only on use."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes

from pymc_mhext.plots import backdrop, terms
from pymc_mhext.plots.backdrop import ACCEPTED, REJECTED
from pymc_mhext.plots.canvas import Canvas, Key
from pymc_mhext.plots.densities import is_whole
from pymc_mhext.plots.proposal import Shape
from pymc_mhext.plots.scene import Limits, Scene, common_limits

_FROM = ("#222222", "#9750b8")  # The colours of the proposal from x, and from y.
_ICONS = {
    "minus": "slower",
    "fast-backward": "first",
    "step-backward": "&lsaquo;",
    "play fa-flip-horizontal": "&#9668;",
    "pause": "pause",
    "play": "&#9658;",
    "step-forward": "&rsaquo;",
    "fast-forward": "last",
    "plus": "faster",
}
_STEMS = ("q(y|x)", "q(x|y)")


class Player(FuncAnimation):
    """An animation that a notebook shows with controls, and that saves a GIF with Pillow alone."""

    def __init__(self, scenes: list[Scene], fps: float, figure_kwargs: Mapping[str, Any]) -> None:
        flat, limits = len(scenes[0].labels) == 1, common_limits(scenes)
        widths = {"transitions": 4.2, "proposal": 1.9, "density": 1.2, "terms": 2.6}
        widths = widths if flat else {"transitions": 5.5, "terms": 3}
        size = (11, 0.5 + 3.4 * len(scenes)) if flat else (9.5, 0.7 + 4.6 * len(scenes))
        options = {"width_ratios": list(widths.values()), **figure_kwargs}
        canvas = Canvas(range(len(scenes)), list(widths), size, "matplotlib", options)
        keys = backdrop.keys(scenes, limits)
        keys |= {"proposal from x": Key(_FROM[0]), "from y": Key(_FROM[1])}
        canvas.legend(keys)
        self._rows = [
            _Row(canvas, *pair, limits) for pair in zip(canvas.panels, scenes, strict=True)
        ]
        self._figure = figure = canvas.panels[0, 0].figure
        self._show(1)
        # Lay the figure out once, so that the axes hold still as the title changes.
        figure.draw_without_rendering()
        with plt.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            figure.set_layout_engine(None)  # Even the engine "none" costs a draw for each frame.
        frames = 2 * min(len(scene.table) for scene in scenes)
        super().__init__(figure, self._show, frames=frames, interval=1000 / fps)
        if plt.get_backend().endswith("inline"):
            plt.close(figure)  # Or else a notebook shows a still beside the player.

    def save(self, filename: Any, writer: Any = None, *args: Any, **kwargs: Any) -> None:
        if writer is None and Path(filename).suffix.lower() == ".gif":
            writer = "pillow"
        super().save(filename, writer, *args, **kwargs)

    def _post_draw(self, *args: Any) -> None:
        if not self._figure.canvas.is_saving():  # Saving a frame draws it anyway.
            super()._post_draw(*args)  # type: ignore[misc]

    def _repr_html_(self) -> str:
        # Matplotlib fetches its buttons' icons from the web, and without it they are blank.
        page = re.sub(r"<link[^>]*font-awesome[^>]*>", "", self.to_jshtml(default_mode="once"))
        page = re.sub(r'<i class="fa fa-([^"]+)">', lambda m: _ICONS.get(m[1], m[1]) + "<i>", page)
        style = (
            "<style>.animation img { max-width: 100% } .anim-buttons button { width: auto }</style>"
        )
        return page + style

    def _show(self, frame: int) -> list[Any]:
        for row in self._rows:
            row.show(frame // 2, judged=bool(frame % 2))
        return []


class _Row:
    """The panels of one run. Each frame replaces all that the last one drew."""

    def __init__(
        self, canvas: Canvas, panels: Sequence[Axes], scene: Scene, limits: Limits
    ) -> None:
        self._canvas, self._panels, self._scene, self._limits = canvas, panels, scene, limits
        backdrop.draw_backdrop(canvas, panels[0], scene, limits)
        if len(scene.labels) == 1:
            backdrop.draw_marginal(canvas, panels[2], scene, limits)
            canvas.limit(panels[1], "y", limits[1], is_whole(scene.draws[0]))
            canvas.hide_ticks(panels[1], "y")
            canvas.label(panels[1], "proposal, q")
        terms.prepare(panels[-1])
        self._lasting = {artist for panel in panels for artist in panel.get_children()}

    def show(self, index: int, judged: bool) -> None:
        scene, main = self._scene, self._panels[0]
        for panel in self._panels:
            for artist in set(panel.get_children()) - self._lasting:
                artist.remove()
        row = scene.table.iloc[index]
        backdrop.draw_transitions(self._canvas, main, scene, self._limits, index + judged)
        ends = np.array([scene.current[index], scene.candidate[index]])
        colour = (ACCEPTED if row["accepted"] else REJECTED) if judged else "black"
        main.plot(*backdrop.to_edge(ends, self._limits).T, "--", color=colour, linewidth=1)
        for name, point, own in zip("xy", backdrop.to_edge(ends, self._limits), _FROM, strict=True):
            main.plot(*point, "o", color=own, markersize=8, fillstyle="none")
            shift = (-14, 7) if name == "x" else (8, 7)
            main.annotate(f"${name}$", point, shift, textcoords="offset points", color=own, size=13)
        shapes = [scene.proposal(index, candidate) for candidate in (False, True)[: 1 + judged]]
        if len(scene.labels) == 1:
            self._draw_curves(shapes, ends[:, 1], row)
        else:
            self._draw_outlines(shapes, ends)
        prefix = f"{scene.name}: t" if scene.name else "T"
        title = f"{prefix}ransition {index + 1}, {row['move']} move in draw {row['draw']}"
        main.set_title(title, loc="left", fontsize="medium", parse_math=False)
        terms.draw(self._panels[-1], row if judged else None, bool(scene.decided[index]))

    def _draw_curves(self, shapes: list[Shape | None], ends: np.ndarray, row: pd.Series) -> None:
        """The proposal from x and from y, each with a stem where it meets the other point."""
        panel, top = self._panels[1], 0.0
        for side, shape in enumerate(shapes):
            # The bars of an integer's two proposals stand side by side.
            shift = (0.2 - 0.4 * side) * (shape is not None and shape.discrete)
            colour, origin, end = _FROM[side], ends[side], ends[1 - side]
            panel.plot(0, origin, ">", color=colour, markersize=7, clip_on=not self._inside(origin))
            if shape is not None:
                values, density = shape.points.T
                top = max(top, density[self._inside(values)].max(initial=0))
                if shift:
                    panel.barh(values + shift, density, 0.4, color=colour, alpha=0.4)
                else:
                    panel.fill_betweenx(values, density, color=colour, alpha=0.1, linewidth=0)
                    panel.plot(density, values, color=colour, linewidth=1.2)
            elif side == 0 or math.isfinite(row["logp_candidate"]):
                note, place = f"from {'xy'[side]}: shape not known", (0.03, 0.95 - 0.06 * side)
                panel.annotate(note, place, xycoords="axes fraction", color=colour, size="x-small")
            if (height := self._stem(shapes, side, end, row)) > 0:
                style: Any = {"color": colour, "linewidth": 2.5, "markevery": [1], "markersize": 4}
                panel.plot([0, height], [end + shift] * 2, "o-", **style)
                label: Any = {"textcoords": "offset points", "va": "center", "size": "small"}
                label["bbox"] = terms.BEHIND_TEXT
                offset = (5, 7 if end >= origin else -7)
                panel.annotate(_STEMS[side], (height, end + shift), offset, color=colour, **label)
                top = max(top, height)
        panel.set_xlim(0, 1.45 * top or 1)

    def _stem(self, shapes: list[Shape | None], side: int, end: float, row: pd.Series) -> float:
        """The density that the Hastings term used, if it belongs on this axis. Otherwise zero."""
        logqs, shape = row[["logq_forward", "logq_reverse"]].to_numpy(float), shapes[side]
        if not (self._scene.moves_one(row) and logqs.any() and self._inside(end)):
            return 0.0
        if shape is not None and shape.exact:
            return float(np.interp(end, shape.points[:, 0], shape.points[:, 1], 0, 0))
        # Beside a shape, a logged density that lacks its constant would be out of scale.
        alone = not any(shapes) and math.isfinite(row["logp_candidate"])
        return math.exp(min(logqs[side], 700)) if alone else 0.0

    def _draw_outlines(self, shapes: list[Shape | None], ends: np.ndarray) -> None:
        for shape, origin, colour in zip(shapes, ends, _FROM, strict=False):
            if shape is not None and shape.exact:
                self._panels[0].plot(*shape.points.T, color=colour, linewidth=1.1)
            elif shape is not None:
                dots = np.where(np.isnan(shape.points), origin, shape.points)
                self._panels[0].plot(*dots.T, ".", color=colour, markersize=3, alpha=0.55)

    def _inside(self, values: Any) -> Any:
        return (self._limits[1][0] <= values) & (values <= self._limits[1][1])
