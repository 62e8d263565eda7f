"""Moves that only integers have: choosing a category afresh, and moving counts between cells."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.kernel.move import Move
from pymc_mhext.moves.normal_walk import LARGEST_INTEGER_STEP, SMALLEST_INTEGER_STEP
from pymc_mhext.native.numerics import first_above, log_rounded_normal, pick
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, uniform
from pymc_mhext.stats import Kind
from pymc_mhext.target import Slot

_STAYING = 0.1  # Staying put is free, and always flipping would be periodic.


def redraws(slot: Slot, categories: int) -> list[Move]:
    """For each element, a uniform draw from its other categories (Liu, 1996)."""
    first = Move(Routine(_other, _Categories(categories)), Kind.ELEMENT)
    first.min_step_size = first.max_step_size = 1.0  # It has no step size.
    return [replace(first, index=i, element=i) for i in range(slot.start, slot.span.stop)]


def weighted_redraw(element: int, edges: Floats, weights: Floats) -> Move:
    """Draw one element afresh: a bin by its weight, and any value from ``edges[i]`` to the next."""
    with np.errstate(divide="ignore"):
        table = _Table(edges, np.cumsum(weights), np.log(weights / weights.sum() / np.diff(edges)))
    move = Move(Routine(_redraw, table), Kind.ELEMENT, index=element, element=element)
    move.min_step_size = move.max_step_size = 1.0  # It has no step size.
    return move


def transfers(elements: Integers, spread: Floats) -> list[Move]:
    """For each of these elements, a move of counts to or from another, which keeps their sum.

    ``spread`` is each element's standard deviation. Partners are chosen in proportion to it.
    """
    shared, moves = Routine(_transfer, _Cells(elements, spread, np.cumsum(spread))), []
    for i, (element, scale) in enumerate(zip(elements, spread, strict=True)):
        move = Move(shared, Kind.TRANSFER, index=i, element=element)
        move.min_step_size, move.max_step_size = SMALLEST_INTEGER_STEP / scale, LARGEST_INTEGER_STEP
        moves.append(move)
    return moves


class _Categories(NamedTuple):
    number: int


class _Table(NamedTuple):
    edges: Floats
    cumulative: Floats
    logqs: Floats


class _Cells(NamedTuple):
    elements: Integers
    scales: Floats
    cumulative: Floats


@routine
def _other(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    count, u = unpack(context, _Categories).number, uniform(rng)
    if u < _STAYING or count < 2:
        return math.log(_STAYING), math.log(_STAYING)
    y[index] = (x[index] + 1 + math.floor((count - 1) * uniform(rng))) % count
    logq = math.log((1 - _STAYING) / (count - 1))
    return logq, logq


@routine
def _redraw(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    edges, cumulative, logqs = unpack(context, _Table)
    new = pick(cumulative, uniform(rng))
    y[index], count = edges[new], edges[new + 1] - edges[new]
    if count > 1:
        y[index] += math.floor(count * uniform(rng))
    if not edges[0] <= x[index] < edges[-1]:
        return logqs[new], -np.inf
    return logqs[new], logqs[first_above(edges, x[index]) - 1]


@routine
def _transfer(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    elements, scales, cumulative = unpack(context, _Cells)
    partner = pick(cumulative, uniform(rng))
    scale = max(SMALLEST_INTEGER_STEP, step_size * min(scales[index], scales[partner]))
    amount = np.rint(scale * rng.standard_normal())
    y[elements[index]] += amount
    y[elements[partner]] -= amount
    logq = math.log(scales[partner] / cumulative[-1]) + log_rounded_normal(amount, scale)
    return logq, logq
