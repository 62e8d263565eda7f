"""A chain's transitions, one at a time."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from pymc_mhext.diagnostics.selection import Coords, VarNames
from pymc_mhext.plots.canvas import require_matplotlib
from pymc_mhext.plots.scene import Runs, View, read_scenes


def animate(
    idata: Runs,
    var_names: VarNames = None,
    *,
    coords: Coords = None,
    density: Any = None,
    chain: int | None = None,
    start: int | None = None,
    count: int = 30,
    tuning: bool = False,
    fps: float = 2,
    path: str | PathLike[str] | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Play ``plot_transitions``: each candidate is proposed in one frame, and judged in the next.

    The first frame shows the proposal around the current point. The second adds the proposal around
    the candidate, the target term, the Hastings term and the outcome. A proposal's shape is
    recovered from the record, and is left out where the record does not bear it out.

    Parameters
    ----------
    idata, var_names, coords, density, chain, start, count, tuning, figure_kwargs
        As in ``plot_transitions``.
    fps : float, default 2
        Frames a second.
    path : str or path, optional
        Also save the animation there, such as ``"chain.gif"``.

    Returns
    -------
    matplotlib.animation.FuncAnimation
        A notebook shows it as a player. Its ``save`` method writes a file.

    Examples
    --------
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     idata = pm.sample(500, chains=2, cores=1, step=mh.RandomWalkMH(scale=0.6, record=True))
    >>> player = mh.animate(idata, count=3, path="chain.gif")
    """
    require_matplotlib()
    from pymc_mhext.plots.player import Player

    if not fps > 0:
        raise ValueError(f"fps must be positive, but got {fps}.")
    scenes = read_scenes(idata, View(var_names, coords, density, chain, start, count, tuning))
    player = Player(scenes, fps, figure_kwargs or {})
    if path is not None:
        player.save(path)
    return player
