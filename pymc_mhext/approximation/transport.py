"""A triangular transport map (Parno and Marzouk, 2018), which straightens a posterior.

Element by element, it subtracts a polynomial in earlier elements, which unbends a ridge; divides by
the exponential of another, which closes a funnel; and raises each tail to a power, as Yeo and
Johnson (2000) do. That last step is for heavy tails, and for the one exponential tail that PyMC's
log and logit transforms give many variables. A small mixture can then fit what is left.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Matrix, Table
from pymc_mhext.native.numerics import helper
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, keep_callees_private, routine

_STRAIGHT = 1000.0  # Beyond so many scales, a tail's power gives way to a line.
_LOG_STRAIGHT = math.log1p(_STRAIGHT)
_HEAVIEST_EXPONENTIAL = 0.3  # No exponential tail needs a lower power.
_HEAVY_POWER = 0.6  # A tail that needs a power below this is heavy.


class MapArrays(NamedTuple):
    """A ``TriangularMap`` for compiled code."""

    numbers: Matrix
    order: Table
    factors: Table
    coefficients: Floats
    values: Floats  # Room for the list that the factors index.


class _Direction(NamedTuple):
    arrays: MapArrays
    inverse: bool


@dataclass(frozen=True)
class TriangularMap:
    """The map. A polynomial's term is a coefficient times three factors.

    A factor is an index into a list of the standardised elements, the same clipped, and a one.
    """

    numbers: Floats  # Rows: each element's centre, scale, two powers, and two clipping bounds.
    order: Table  # Rows: an element, where its shift's terms end, and where its scale's do.
    factors: Table = field(default_factory=lambda: np.zeros((0, 3), dtype=np.int64))
    coefficients: Floats = field(default_factory=lambda: np.zeros(0))
    conditioners: tuple[int, ...] = ()  # The elements that the polynomials are in.

    @classmethod
    def standardising(cls, centres: Floats, scales: Floats) -> TriangularMap:
        """A map that is linear in each element."""
        order = np.zeros((len(centres), 3), dtype=np.int64)
        order[:, 0] = range(len(centres))
        return cls(np.vstack([centres, scales, np.ones((4, len(centres)))]), order)

    @classmethod
    def identity(cls, size: int) -> TriangularMap:
        return cls.standardising(np.zeros(size), np.ones(size))

    @cached_property
    def arrays(self) -> MapArrays:
        values = np.ones(2 * len(self.order) + 1)
        return MapArrays(self.numbers, self.order, self.factors, self.coefficients, values)

    @cached_property
    def log_volume(self) -> float:
        """The constant that ``map_point`` leaves out of the log Jacobian."""
        return -float(np.log(self.numbers[1]).sum())

    @property
    def shaping(self) -> Flags:
        """Which elements shape the others, or have a heavy tail."""
        return np.isin(range(len(self.order)), self.conditioners) | (
            self.numbers[2:4] < _HEAVY_POWER
        ).any(axis=0)

    @property
    def power_tails(self) -> Flags:
        """Whether each element's lower and upper tail falls as slowly as a power does."""
        return self.numbers[2:4] < _HEAVIEST_EXPONENTIAL

    def apply(self, points: Floats, inverse: bool = False) -> tuple[Floats, Floats]:
        """Map each row. Also return the log Jacobian of the forward map there."""
        results = np.empty(points.shape)
        bound = Routine(_map_row, _Direction(self.arrays, inverse))
        pairs = bound.over_rows(np.ascontiguousarray(points), results)
        return results, pairs[:, 0] + self.log_volume


def yeo_johnson(distance: Floats, power: Floats, inverse: bool) -> tuple[Floats, Floats]:
    """((1 + distance)**power - 1) / power or its inverse, and the log slope of the former.

    Far out it continues as a straight line, or a heavy-tailed draw would overflow.
    """
    if inverse:
        log_base = np.minimum(np.log1p(power * distance) / power, _LOG_STRAIGHT)
        near = np.expm1(log_base)
    else:
        near = np.minimum(distance, _STRAIGHT)
        log_base = np.log1p(near)
    image = np.expm1(power * log_base) / power
    slope, log_slope = (1 + power * image) / (1 + near), (power - 1) * log_base
    if inverse:
        return near + (distance - image) / slope, log_slope
    return image + (distance - near) * slope, log_slope


_yeo_johnson = helper(yeo_johnson)


@helper
def map_point(transport: MapArrays, source: Floats, result: Floats, inverse: bool) -> float:
    """Fill ``result``, and return the forward log Jacobian, less ``TriangularMap.log_volume``."""
    numbers, order, factors, coefficients, values = transport
    size, term, log_jacobian = len(order), 0, 0.0
    for row in range(size):
        i, shift, log_scale = order[row, 0], 0.0, 0.0
        while term < order[row, 2]:
            product = values[factors[term, 0]] * values[factors[term, 1]] * values[factors[term, 2]]
            if term < order[row, 1]:
                shift += coefficients[term] * product
            else:
                log_scale += coefficients[term] * product
            term += 1
        scale = math.exp(log_scale) if log_scale else 1.0
        value = source[i]
        if not inverse:
            values[i] = (value - numbers[0, i]) / numbers[1, i]
            value = (values[i] - shift) / scale
        power = numbers[2, i] if value < 0 else numbers[3, i]
        if power != 1:
            bent, log_slope = _yeo_johnson(abs(value), power, inverse)
            value, log_jacobian = math.copysign(bent, value), log_jacobian + log_slope
        if inverse:
            values[i] = shift + scale * value
            value = numbers[0, i] + numbers[1, i] * values[i]
        result[i], values[size + i] = value, min(max(values[i], numbers[4, i]), numbers[5, i])
        log_jacobian -= log_scale
    return log_jacobian


@routine
def _map_row(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    keep_callees_private()
    arrays, inverse = unpack(context, _Direction)
    return map_point(arrays, x, y, inverse), 0.0
