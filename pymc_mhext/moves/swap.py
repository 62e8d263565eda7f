"""Exchanging the values of integers, which keeps a permutation, or the number that are on."""

import math
from typing import NamedTuple

from pymc_mhext.arrays import Floats, Integers, Table
from pymc_mhext.kernel.move import Move
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, uniform
from pymc_mhext.stats import Kind

_ROTATING = 0.1  # The share that take three. Where some places are barred, pairs may not be enough.
_TRIES = 64  # For values that differ, of which there may be few.


def any_swap(elements: Integers) -> Move:
    """Swap any two of these elements whose values differ, or now and then rotate three."""
    return Move(Routine(_swap_any, _Pool(elements)), Kind.SWAP)


def listed_swap(pairs: Table) -> Move:
    """Swap the elements in one of these rows."""
    return Move(Routine(_swap_listed, _Pairs(pairs)), Kind.SWAP)


class _Pool(NamedTuple):
    elements: Integers


class _Pairs(NamedTuple):
    pairs: Table


@routine
def _swap_any(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    elements = unpack(context, _Pool).elements
    size, rotates = len(elements), uniform(rng) < _ROTATING
    # A swap leaves as many pairs that differ as there were, so a try fails as often either way.
    logq = math.log(_ROTATING * 3 / size**3 if rotates else (1 - _ROTATING) * 2 / size**2)
    for _ in range(1 if rotates else _TRIES):
        a, b = elements[int(uniform(rng) * size)], elements[int(uniform(rng) * size)]
        c = elements[int(uniform(rng) * size)] if rotates else b
        if rotates and a != b and b != c and c != a:
            y[a], y[b], y[c] = x[b], x[c], x[a]
        elif not rotates and x[a] != x[b]:
            y[a], y[b] = x[b], x[a]
            break
    return logq, logq


@routine
def _swap_listed(
    x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float
) -> Pair:
    pairs = unpack(context, _Pairs).pairs
    row = int(uniform(rng) * len(pairs))
    y[pairs[row, 0]], y[pairs[row, 1]] = x[pairs[row, 1]], x[pairs[row, 0]]
    return -math.log(len(pairs)), -math.log(len(pairs))
