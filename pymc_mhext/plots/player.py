"""The frames of ``animate``. This module needs Matplotlib, so it is imported only on use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.animation import FuncAnimation

from pymc_mhext.plots.scene import ACCEPTED, REJECTED, Scene, draw_backdrop

_OUTCOMES = {
    "accepted": "u = {u:.2f} is lower: accept",
    "rejected": "u = {u:.2f} is not lower: reject",
    "zero_density": "outside the support: reject",
    "nan_density": "the density is NaN: reject",
    "same_state": "the candidate is the current point",
}


class Player(FuncAnimation):
    """An animation that a notebook shows with controls, and that saves a GIF with Pillow alone."""

    def __init__(self, scene: Scene, fps: float, figure_kwargs: Mapping[str, Any]) -> None:
        self._scene = scene
        self._axes = axes = draw_backdrop(scene, "matplotlib", figure_kwargs).panels[0, 0]
        [self._spurs] = axes.plot([], [], color=REJECTED, linewidth=0.7, alpha=0.45)
        [self._path] = axes.plot([], [], color=ACCEPTED, linewidth=1.4)
        [self._rejected] = axes.plot([], [], "x", color=REJECTED, markersize=5)
        [self._accepted] = axes.plot([], [], "o", color=ACCEPTED, markersize=5)
        axes.plot(*scene.current[0], "s", color="black")
        [self._pending] = axes.plot([], [], "o--", markevery=[1], markersize=10, fillstyle="none")
        self._show(1)
        # Lay the figure out once, so that the axes hold still as the title changes.
        axes.figure.draw_without_rendering()
        axes.figure.set_layout_engine("none")
        super().__init__(axes.figure, self._show, frames=2 * len(scene.table), interval=1000 / fps)
        if plt.get_backend().endswith("inline"):
            plt.close(axes.figure)  # Or else a notebook shows a still beside the player.

    def save(self, filename: Any, writer: Any = None, *args: Any, **kwargs: Any) -> None:
        if writer is None and Path(filename).suffix.lower() == ".gif":
            writer = "pillow"
        super().save(filename, writer, *args, **kwargs)

    def _repr_html_(self) -> str:
        return self.to_jshtml(default_mode="once")

    def _show(self, frame: int) -> list[Any]:
        scene, (index, judged) = self._scene, divmod(frame, 2)
        done, row = index + judged, scene.table.iloc[index]
        self._spurs.set_data(*scene.spurs(done).T)
        self._path.set_data(*scene.path(done).T)
        self._rejected.set_data(*scene.candidate[:done][scene.rejected[:done]].T)
        self._accepted.set_data(*scene.candidate[:done][scene.accepted[:done]].T)
        self._pending.set_data(*zip(scene.current[index], scene.candidate[index], strict=True))
        colour = ACCEPTED if row["accepted"] else REJECTED
        self._pending.set_color(colour if judged else "black")
        title = f"Draw {row['draw']}: acceptance probability {row['accept_prob']:.2f}"
        if judged:
            title += ", " + _OUTCOMES[row["reason"]].format(u=row["u"])
        self._axes.set_title(title, loc="left", fontsize="medium")
        return []
