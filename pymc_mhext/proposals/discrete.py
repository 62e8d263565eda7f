"""Moves that only integers have: choosing a category afresh, and moving counts between cells."""

import math
from dataclasses import replace

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.move import Move
from pymc_mhext.native.numerics import log_rounded_normal, pick
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, uniform, vector
from pymc_mhext.stats import Kind
from pymc_mhext.target import Slot


def redraws(slot: Slot, categories: int) -> list[Move]:
    """For each element, a uniform draw from its categories.

    The current one is among them. Staying put is free, and always flipping would be periodic.
    """
    first = weighted_redraw(slot.start, 0, np.ones(categories))
    return [replace(first, index=slot.start + i) for i in range(slot.size)]


def weighted_redraw(element: int, lowest: float, weights: Floats) -> Move:
    """Draw one element afresh: ``lowest + i`` in proportion to ``weights[i]``."""
    arrays = [np.array([float(lowest)]), np.cumsum(weights), np.log(weights / weights.sum())]
    return Move(Routine(_redraw, arrays), Kind.ELEMENT, index=element, narrowest=1.0, widest=1.0)


def transfers(slot: Slot, spread: Floats) -> list[Move]:
    """For each element, a move of counts to or from another on its last axis, keeping their sum.

    ``spread`` is each element's standard deviation. Partners are chosen in proportion to it.
    """
    moves = []
    for row, scales in enumerate(np.ascontiguousarray(spread).reshape(-1, slot.shape[-1])):
        first = slot.start + row * len(scales)
        shared = Routine(_transfer, [np.array([float(first)]), scales, np.cumsum(scales)])
        moves += [
            Move(shared, Kind.TRANSFER, index=i, narrowest=0.8 / scale, widest=1e12)
            for i, scale in enumerate(scales)
        ]
    return moves


@routine
def _redraw(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    lowest, logqs = vector(context, 0)[0], vector(context, 2)
    old, new = int(x[index] - lowest), pick(vector(context, 1), uniform(rng))
    y[index] = lowest + new
    return logqs[new], logqs[old] if 0 <= old < len(logqs) else -np.inf


@routine
def _transfer(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    first, scales, cumulative = int(vector(context, 0)[0]), vector(context, 1), vector(context, 2)
    partner = pick(cumulative, uniform(rng))
    scale = max(0.8, width * min(scales[index], scales[partner]))
    amount = np.rint(scale * rng.standard_normal())
    y[first + index] += amount
    y[first + partner] -= amount
    logq = math.log(scales[partner] / cumulative[-1]) + log_rounded_normal(amount, scale)
    return logq, logq
