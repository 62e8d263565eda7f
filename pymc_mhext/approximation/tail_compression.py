"""Shortening a proposal's tails beyond the region that tuning has seen.

Heavy tails would reach values such as e**37, where a simulator may hang and where some of PyMC's
densities are rounding noise that a chain never leaves. Beyond a bound, a draw's distance from it
is replaced by that distance's logarithm. The map is invertible, so the proposal stays exact.
"""

import numpy as np

from pymc_mhext.arrays import Floats, Matrix
from pymc_mhext.native.numerics import helper

_STRAIGHT = 30.0  # From here on the map is linear again, or it would overflow.


def compression_beyond(low: Floats, high: Floats) -> Floats:
    """Rows: where each element's tails begin to shrink, below and above, and over what length."""
    span = high - low
    return np.array([low - span / 10, high + span / 10, span / 8])


def no_compression(size: int) -> Floats:
    """Bounds that change nothing."""
    return np.repeat([[-np.inf], [np.inf], [1.0]], size, axis=1)


def release(
    x: Floats, low: Floats, high: Floats, length: Floats, inverse: bool
) -> tuple[Floats, Floats]:
    """The draw that is pulled in to ``x``, or the reverse, and the log slope of the former map."""
    inside = np.minimum(np.maximum(x, low), high)
    distance = abs(x - inside) / length
    log_slope = np.minimum(np.log1p(distance) if inverse else distance, _STRAIGHT)
    if inverse:
        result = log_slope + (distance - np.expm1(log_slope)) * np.exp(-log_slope)
    else:
        result = np.expm1(log_slope) + (distance - log_slope) * np.exp(log_slope)
    return inside + np.copysign(length * result, x - inside), log_slope


_release = helper(release)


@helper
def compress_element(bounds: Matrix, i: int, value: float, inverse: bool) -> tuple[float, float]:
    """``release`` for one element, in compiled code."""
    if bounds[0, i] <= value <= bounds[1, i]:
        return value, 0.0
    return _release(value, bounds[0, i], bounds[1, i], bounds[2, i], inverse)
