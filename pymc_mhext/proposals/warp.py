"""Bending the tails of single coordinates, so that a mixture can fit what is left.

PyMC's log and logit transforms give many variables one exponential tail. A multivariate Student-t
can cover that only by being too wide in every direction.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.native.routine import Pair
from pymc_mhext.proposals.numerics import helper


class Warp(NamedTuple):
    """For each coordinate, a power law on either side of a centre, where its slope is one.

    A power of one changes nothing, and one half makes an exponential tail normal.
    """

    centres: Floats
    scales: Floats
    lower_powers: Floats
    upper_powers: Floats

    @classmethod
    def identity(cls, size: int) -> "Warp":
        return cls(np.zeros(size), *np.ones((3, size)))

    def apply(self, points: Floats, inverse: bool = False) -> tuple[Floats, Floats]:
        """The images of the rows, and the log slope of each element."""
        images, log_slopes = points.copy(), np.zeros_like(points)
        for i in np.flatnonzero((self.lower_powers != 1) | (self.upper_powers != 1)):
            offsets = (points[:, i] - self.centres[i]) / self.scales[i]
            powers = np.where(offsets < 0, self.lower_powers[i], self.upper_powers[i])
            bent, log_slopes[:, i] = bend(abs(offsets), powers, inverse)
            images[:, i] = self.centres[i] + self.scales[i] * np.copysign(bent, offsets)
        return images, log_slopes


def bend(distance: Floats, power: Floats, inverse: bool) -> tuple[Floats, Floats]:
    """((1 + distance)**power - 1) / power or its inverse, and the log slope of the former."""
    if inverse:
        log_base = np.log1p(power * distance) / power
        return np.expm1(log_base), (power - 1) * log_base
    log_base = np.log1p(distance)
    return np.expm1(power * log_base) / power, (power - 1) * log_base


_compiled_bend = helper(bend)


@helper
def warp_element(warp: Floats, i: int, value: float, inverse: bool) -> Pair:
    """``Warp.apply`` for one number, with the warp as a matrix."""
    offset = (value - warp[0, i]) / warp[1, i]
    power = warp[2, i] if offset < 0 else warp[3, i]
    if power == 1:
        return value, 0.0
    bent, log_slope = _compiled_bend(abs(offset), power, inverse)
    return warp[0, i] + warp[1, i] * math.copysign(bent, offset), log_slope
