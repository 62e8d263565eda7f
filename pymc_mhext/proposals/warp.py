"""An invertible map that straightens a posterior, so that a small mixture can fit what is left.

Element by element, it subtracts a polynomial in earlier elements, which unbends a ridge; divides by
the exponential of another, which closes a funnel; and raises each tail to a power. That last step
is for PyMC's log and logit transforms, which give many variables one exponential tail.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numba import njit

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.native.numerics import helper
from pymc_mhext.native.routine import (
    Pair,
    Rng,
    Routine,
    integer_table,
    keep_callees_private,
    matrix,
    routine,
)

type WarpArrays = tuple[Floats, Integers, Integers, Floats]

_LOG_STRAIGHT = math.log1p(10.0)
_UNUSED_RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Warp:
    """The map. A polynomial's term is a coefficient times three factors.

    A factor is an index into a list of the standardised elements, the same clipped, and a one.
    """

    numbers: Floats  # Rows: each element's centre, scale, two powers, and two clipping bounds.
    order: Integers  # Rows: an element, where its shift's terms end, and where its scale's do.
    factors: Integers = field(default_factory=lambda: np.zeros((0, 3), dtype=np.int64))
    coefficients: Floats = field(default_factory=lambda: np.zeros(0))
    leads: tuple[int, ...] = ()  # The elements that the polynomials are in.

    @classmethod
    def standardising(cls, centres: Floats, scales: Floats) -> "Warp":
        """A map that is linear in each element."""
        order = np.zeros((len(centres), 3), dtype=np.int64)
        order[:, 0] = range(len(centres))
        return cls(np.vstack([centres, scales, np.ones((4, len(centres)))]), order)

    @classmethod
    def identity(cls, size: int) -> "Warp":
        return cls.standardising(np.zeros(size), np.ones(size))

    @cached_property
    def arrays(self) -> list[np.ndarray]:
        """The arguments of ``map_point``."""
        work = np.ones((2, max(2 * len(self.order) + 1, len(self.coefficients))))
        work[1, : len(self.coefficients)] = self.coefficients
        return [self.numbers, self.order, self.factors, work]

    @cached_property
    def log_volume(self) -> float:
        """The constant that ``map_point`` leaves out of the log Jacobian."""
        return -float(np.log(self.numbers[1]).sum())

    @property
    def shaping(self) -> Flags:
        """Which elements shape the others, or have a heavy tail."""
        return np.isin(range(len(self.order)), self.leads) | (self.numbers[2:4] < 0.6).any(axis=0)

    def apply(self, points: Floats, inverse: bool = False) -> tuple[Floats, Floats]:
        """Map each row. Also return the log Jacobian of the forward map there."""
        results = np.empty(points.shape)
        bound = Routine(_map_row, [*self.arrays, np.array([[inverse]], dtype=np.int64)])
        pairs = bound.over_rows(np.ascontiguousarray(points), results, _UNUSED_RNG)
        return results, pairs[:, 0] + self.log_volume


def bend(distance: Floats, power: Floats, inverse: bool) -> tuple[Floats, Floats]:
    """((1 + distance)**power - 1) / power or its inverse, and the log slope of the former.

    Far out it continues as a straight line, or a heavy-tailed draw would map to absurd values.
    """
    if inverse:
        log_base = np.minimum(np.log1p(power * distance) / power, _LOG_STRAIGHT)
    else:
        log_base = np.minimum(np.log1p(distance), _LOG_STRAIGHT)
    near, image, log_slope = (
        np.expm1(log_base),
        np.expm1(power * log_base) / power,
        (power - 1) * log_base,
    )
    if inverse:
        return near + (distance - image) * np.exp(-log_slope), log_slope
    return image + (distance - near) * np.exp(log_slope), log_slope


_bend = helper(bend)


@njit(inline="always")
def find_warp(context: int, first: int) -> WarpArrays:
    """``Warp.arrays``, which begin at this place among a routine's."""
    order, factors = integer_table(context, first + 1), integer_table(context, first + 2)
    return matrix(context, first), order, factors, matrix(context, first + 3)


@helper
def map_point(warp: WarpArrays, source: Floats, result: Floats, inverse: bool) -> float:
    """Fill ``result``, and return the forward log Jacobian, less ``Warp.log_volume``."""
    numbers, order, factors, work = warp
    values, size, term, log_jacobian = work[0], len(order), 0, 0.0
    for row in range(size):
        i, shift, log_scale = order[row, 0], 0.0, 0.0
        while term < order[row, 2]:
            product = values[factors[term, 0]] * values[factors[term, 1]] * values[factors[term, 2]]
            if term < order[row, 1]:
                shift += work[1, term] * product
            else:
                log_scale += work[1, term] * product
            term += 1
        scale = math.exp(log_scale) if log_scale else 1.0
        value = source[i]
        if not inverse:
            values[i] = (value - numbers[0, i]) / numbers[1, i]
            value = (values[i] - shift) / scale
        power = numbers[2, i] if value < 0 else numbers[3, i]
        if power != 1:
            bent, log_slope = _bend(abs(value), power, inverse)
            value, log_jacobian = math.copysign(bent, value), log_jacobian + log_slope
        if inverse:
            values[i] = shift + scale * value
            value = numbers[0, i] + numbers[1, i] * values[i]
        result[i], values[size + i] = value, min(max(values[i], numbers[4, i]), numbers[5, i])
        log_jacobian -= log_scale
    return log_jacobian


@routine
def _map_row(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    keep_callees_private()
    return map_point(find_warp(context, 0), x, y, integer_table(context, 4)[0, 0] != 0), 0.0
