"""Drawing a scene on any backend: the shading, the axes, and the transitions over them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_mhext.plots.canvas import GREY, Canvas, Key
from pymc_mhext.plots.densities import MASSES, Grid, is_whole
from pymc_mhext.plots.scene import Limits, Scene

ACCEPTED = "#1f6fb4"
REJECTED = "#d1492e"
DECIDED = "#e6a100"
TARGET = "#2e8b57"
_MOST_DOTS = 60


def keys(scenes: Sequence[Scene], limits: Limits) -> dict[str, Key]:
    """The legend of what these scenes show."""
    entries = {
        "start": Key("black", "square"),
        "accepted": Key(ACCEPTED, "dot"),
        "rejected": Key(REJECTED, "cross"),
    }
    if any(scene.decided.any() for scene in scenes):
        entries["decided by the correction"] = Key(DECIDED, "ring")
    if any(scene.beyond(limits).any() for scene in scenes):
        entries["off the scale"] = Key(GREY, "diamond")
    entries["draws"] = Key(GREY, "band")
    if scenes[0].target is not None:
        entries["target"] = Key(TARGET, "band")
    return entries


def draw_backdrop(canvas: Canvas, panel: Any, scene: Scene, limits: Limits) -> None:
    """The axes, and the shading of the target if it is known, or else of the draws."""
    shaded, colour = (scene.spread, GREY) if scene.target is None else (scene.target, TARGET)
    if len(scene.labels) == 1:
        for low, high in np.vstack([shaded.intervals(mass) for mass in MASSES]):
            band = np.full(2, low), np.full(2, high)
            canvas.draw.fill_between_y(np.array(limits[0]), *band, panel, color=colour, alpha=0.11)
    else:
        _shade(canvas, panel, shaded, colour, [is_whole(draws) for draws in scene.draws])
        if scene.target is not None:
            x, y = (draws[:: -(-len(draws) // 1500)] for draws in scene.draws)
            canvas.marks(panel, np.c_[x, y], "dot", GREY, size=5, alpha=0.4)
    canvas.label(panel, *["transition", *scene.labels][-2:])
    whole = [True, *map(is_whole, scene.draws)][-2:]
    for axis, ends, integers in zip("xy", limits, whole, strict=True):
        canvas.limit(panel, axis, ends, integers)


def draw_marginal(canvas: Canvas, panel: Any, scene: Scene, limits: Limits) -> None:
    """On its side: a histogram of the draws, and the target if it is known."""
    [draws] = scene.draws
    heights, edges = canvas.histogram(draws, limits[1])
    canvas.bars(panel, edges, heights, GREY, alpha=0.45)
    top = heights.max()
    if scene.target is not None:
        values, density = scene.target.centres[0], scene.target.heights
        shown = (limits[1][0] <= values) & (values <= limits[1][1])
        top = max(top, min(density[shown].max(), 3 * top))
        if is_whole(draws) and shown.sum() < _MOST_DOTS:
            canvas.marks(panel, np.c_[density, values][shown], "dot", TARGET, size=20)
        else:
            canvas.draw.line(density[shown], values[shown], panel, color=TARGET, width=1.8)
    canvas.limit(panel, "x", (0, 1.15 * top or 1))
    tick = float(f"{0.8 * top:.1g}")  # There is room for no more.
    canvas.draw.xticks([0, tick], ["0", f"{tick:g}"], panel)
    canvas.limit(panel, "y", limits[1], is_whole(draws))
    canvas.hide_ticks(panel, "y")
    canvas.label(panel, "probability" if is_whole(draws) else "density")


def draw_transitions(canvas: Canvas, panel: Any, scene: Scene, limits: Limits, count: int) -> None:
    """The first ``count`` of the scene's transitions."""
    candidates = scene.candidate[:count]
    canvas.draw.line(*scene.spurs(count).T, panel, color=REJECTED, width=0.7, alpha=0.45)
    canvas.draw.line(*scene.path(count).T, panel, color=ACCEPTED, width=1.4)
    at_edge = to_edge(candidates, limits)
    canvas.marks(panel, at_edge[scene.beyond(limits)[:count]], "diamond", GREY, size=30)
    canvas.marks(panel, at_edge[scene.decided[:count]], "ring", DECIDED, size=150)
    canvas.marks(panel, candidates[scene.rejected[:count]], "cross", REJECTED, size=26)
    canvas.marks(panel, candidates[scene.accepted[:count]], "dot", ACCEPTED, size=22)
    canvas.marks(panel, to_edge(scene.current[:1], limits), "square", "black", size=36)


def to_edge(points: np.ndarray, limits: Limits) -> np.ndarray:
    """Bring points that are off the scale to just inside it."""
    low, high = np.transpose(limits)
    return np.clip(points, low + (high - low) / 60, high - (high - low) / 60)


def _shade(canvas: Canvas, panel: Any, grid: Grid, colour: str, whole: list[bool]) -> None:
    axes, heights = grid.centres, grid.heights
    for axis in np.flatnonzero(whole):  # An integer's cell is flat, and ends sharply.
        edges = grid.edges[axis]
        axes[axis] = np.c_[edges[:-1] + 0.01, edges[1:] - 0.01].ravel()
        heights = heights.repeat(2, axis=axis)
    for mass in MASSES:
        canvas.region(
            panel, axes[0], axes[1], heights, grid.level(mass) * (1 - 1e-9), colour, alpha=0.13
        )
