"""Arithmetic that the compiled proposals share."""

import math

from numba import njit

from pymc_mhext.arrays import Floats

LOG_ROOT_TAU = math.log(math.tau) / 2

# Reordering lets sums use vector instructions. Infinities and NaN keep their meaning.
helper = njit(
    error_model="numpy",
    fastmath={"reassoc", "contract"},
    _nrt=False,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)


@helper
def dot(a: Floats, b: Floats, count: int) -> float:
    """The inner product of the first ``count`` elements."""
    total = 0.0
    for i in range(count):
        total += a[i] * b[i]
    return total


@helper
def log_rounded_normal(step: float, width: float) -> float:
    """The log probability that a normal with this standard deviation rounds to ``step``."""
    unit = 1 / (width * math.sqrt(2))
    if unit < 1e-5:  # The difference below would cancel.
        return -((step * unit) ** 2) - LOG_ROOT_TAU - math.log(width)
    return math.log((math.erfc((abs(step) - 0.5) * unit) - math.erfc((abs(step) + 0.5) * unit)) / 2)


@helper
def pick(cumulative: Floats, u: float) -> int:
    """The first index whose cumulative weight exceeds the fraction ``u`` of the total."""
    return first_above(cumulative, u * cumulative[-1])


@helper
def first_above(ascending: Floats, threshold: float) -> int:
    """The first index whose value exceeds the threshold, or else the last."""
    low, high = 0, len(ascending) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if threshold < ascending[middle] else (middle + 1, high)
    return low
