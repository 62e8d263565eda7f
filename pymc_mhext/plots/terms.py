"""One transition's arithmetic as bars, on Matplotlib axes."""

import math
from typing import Any

import numpy as np
import pandas as pd

from pymc_mhext.plots.backdrop import ACCEPTED, DECIDED, REJECTED
from pymc_mhext.plots.canvas import GREY

_NAMES = ["target\np(y) / p(x)", "Hastings\nq(x|y) / q(y|x)", "ratio r"]
_NO_RATIO = {
    "zero_density": ("Rejected", "y is outside\nthe support"),
    "nan_density": ("Rejected", "the density\nis NaN at y"),
    "same_state": ("No move", "y is the\ncurrent point"),
}
_BLANK = (-3, 1)
BEHIND_TEXT = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.8}


def prepare(panel: Any) -> None:
    """What every frame has."""
    panel.set(ylim=(2.7, -0.9), xlabel="logarithm")
    panel.set_yticks(range(len(_NAMES)), _NAMES)
    panel.tick_params(axis="y", labelsize="small", length=0)
    panel.axvline(0, color=GREY, linewidth=0.8)


def draw(panel: Any, row: pd.Series | None, decided: bool) -> None:
    """The two terms end to end, and their sum against log u. With no row, nothing yet."""
    panel.set(title="", xlim=_BLANK)
    if row is None:
        return
    colour = ACCEPTED if row["accepted"] else REJECTED
    if row["reason"] in _NO_RATIO:
        verdict, reason = _NO_RATIO[row["reason"]]
        panel.text(_BLANK[0] / 2, 0.9, reason, ha="center", va="center")
    else:
        _bars(panel, row, [GREY, DECIDED if decided else GREY, colour])
        verdict = "Accepted" if row["accepted"] else "Rejected"
        verdict += " by the correction" if decided else f": u {'<' if row['accepted'] else '>'} r"
    panel.set_title(
        verdict, color=colour, fontsize="medium", weight="bold" if decided else "normal"
    )


def _bars(panel: Any, row: pd.Series, colours: list[str]) -> None:
    target, hastings = row["logp_candidate"] - row["logp_current"], row["log_hastings"]
    log_u = math.log(max(row["u"], 1e-300))
    marks = np.array([target, target + hastings, log_u, -0.5, 0.5])
    low, high = marks[np.isfinite(marks)].min(), marks[np.isfinite(marks)].max()
    low, high = low - (high - low) / 6, high + (high - low) / 6
    total = max(target + hastings, low)  # There may be no way back.
    bars = [(0, target, target), (target, total, hastings), (0, total, target + hastings)]
    for place, ((start, end, value), colour) in enumerate(zip(bars, colours, strict=True)):
        head = min(abs(end - start), (high - low) / 20)
        shape = {"width": 0.36, "head_width": 0.36, "head_length": head, "linewidth": 0}
        panel.arrow(start, place, end - start, 0, color=colour, length_includes_head=True, **shape)
        text = "0" if abs(value) < 1e-9 else f"{value:+.3g}"
        panel.text(
            (start + end) / 2, place - 0.27, text, ha="center", size="small", bbox=BEHIND_TEXT
        )
    panel.plot([log_u] * 2, [-0.6, 2.7], "--", color="black", linewidth=1)
    panel.text(log_u, -0.66, "log u", ha="center", size="small", bbox=BEHIND_TEXT)
    panel.set_xlim(low, high)
