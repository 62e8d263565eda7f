"""Coordinates for a regression: each element on a scale of its own, and all of them whitened."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from pymc_mhext.approximation.mixture import cholesky_from_qr
from pymc_mhext.arrays import Flags, Floats, Integers, Matrix
from pymc_mhext.native.numerics import dot, helper

_BETTER_SCALE = 4.0  # The gain in log likelihood for which a scale is changed.
_MOST_SINGLES = 12  # Elements. With more, a trial for each would take too long.


class Scale(IntEnum):
    """Functions of an element. A likelihood is often simpler in a value than in its logit."""

    SAME = 0
    EXPIT = 1  # A logit's value,
    LOG_EXPIT = 2  # and the logarithm of that.
    EXP = 3  # A logarithm's value.


class Frame(NamedTuple):
    """Coordinates in which a cloud of points, on some scales, is white."""

    scales: Integers
    centre: Floats
    whiten: Matrix  # Lower triangular.

    @classmethod
    def of(cls, cloud: Floats, scales: Integers) -> Frame:
        rescaled = _rescaled(cloud, scales)
        centre = rescaled.mean(axis=0)
        chol = cholesky_from_qr((rescaled - centre) / np.sqrt(len(cloud)))
        return cls(scales, centre, np.ascontiguousarray(np.linalg.inv(chol)))

    def __call__(self, points: Floats) -> Floats:
        return (_rescaled(points, self.scales) - self.centre) @ self.whiten.T


def choose_scales(
    loss: Callable[[Integers], float], best: Integers, logs: Flags, logits: Flags
) -> Integers:
    """Try each scale on all the elements that it suits, and if they are few, on each alone."""
    suited = {
        Scale.SAME: logs | logits,
        Scale.EXPIT: logits,
        Scale.LOG_EXPIT: logits,
        Scale.EXP: logs,
    }
    singles = np.eye(len(best) * (1 < len(best) <= _MOST_SINGLES), dtype=bool)
    least = loss(best) if suited[Scale.SAME].any() else 0.0
    for elements in [True, *singles]:
        for scale, allowed in suited.items():
            trial = np.where(elements & allowed, scale, best)
            if (trial != best).any() and (found := loss(trial)) < least - _BETTER_SCALE:
                best, least = trial, found
    return best


def _rescaled(points: Floats, scales: Integers) -> Floats:
    return np.choose(scales, [points, expit(points), log_expit(points), np.exp(points)])


@helper
def whiten_point(frame: Frame, x: Floats, white: Floats) -> None:
    """Fill ``white`` with a point's coordinates."""
    scales, centre, whiten = frame
    for i in range(len(white)):
        value = x[i]
        if scales[i] == Scale.EXP.value:
            value = math.exp(value)
        elif scales[i] != Scale.SAME.value:
            odds = math.exp(-value)
            value = 1 / (1 + odds) if scales[i] == Scale.EXPIT.value else -math.log1p(odds)
        white[i] = value - centre[i]
    for i in range(len(white) - 1, -1, -1):  # Backwards, so each row reads only unwhitened values.
        white[i] = dot(whiten[i], white, i + 1)
