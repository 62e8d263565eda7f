"""Coordinates that undo PyMC's log and logit transforms, which bend a ridge that was straight."""

import math
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.moves.reparameterised import Coordinates
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine
from pymc_mhext.target import Layout

_FAR = 60.0  # Where a logit has reached its bound to rounding, and a log is past any bound.


def natural_scales(layout: Layout, state: Floats) -> list[Coordinates]:
    """The coordinates in which sums, or else products, of bounded variables are linear."""
    lower, upper = _bounds(layout, state)
    boxed, open_ended = np.isfinite(upper), upper == np.inf
    positive, nothing = boxed & (lower >= 0), np.zeros_like(boxed)
    choices = [(boxed, nothing), (boxed, positive), (boxed | open_ended, nothing)]
    distinct = {(tuple(undone), tuple(logs)): (undone, logs) for undone, logs in choices}
    coordinates = []
    for undone, logs in (pair for pair in distinct.values() if pair[0].any()):
        own = np.flatnonzero(undone), lower[undone], upper[undone], logs[undone]
        down, up = (Routine(function, _Bounds(*own)) for function in (_down, _up))
        coordinates.append(Coordinates(down, up, len(state)))
    return coordinates


def _bounds(layout: Layout, state: Floats) -> tuple[Floats, Floats]:
    """Each element's: zero and infinity if it is a logarithm, and NaN if it is not transformed."""
    lower, upper = np.full((2, layout.size), np.nan)
    for slot, natural in zip(layout.slots, layout.natural_slots, strict=True):
        if layout.exponents[slot.span].all() and slot.size == natural.size:
            ends = np.tile(state, (2, 1))
            ends[:, slot.span] = [[-_FAR], [_FAR]]
            low, high = layout.natural_from_states(ends)[:, natural.span]
            boxed = (low < high) & (high - low < np.exp(_FAR / 2))
            lower[slot.span] = np.where(boxed, low, 0.0)
            upper[slot.span] = np.where(boxed, high, np.inf)
    return lower, upper


class _Bounds(NamedTuple):
    elements: Integers
    lower: Floats
    upper: Floats
    logs: Flags  # Whether to take the log of the natural value.


@routine
def _down(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    elements, lower, upper, logs = unpack(context, _Bounds)
    log_jacobian = 0.0
    for i, element in enumerate(elements):
        value, span = math.exp(x[element]), upper[i] - lower[i]
        log_jacobian += x[element]
        if span < np.inf:
            log_jacobian += math.log(span) - 2 * math.log1p(value)
            value = lower[i] + span * value / (1 + value)
        y[element] = math.log(value) if logs[i] else value
        log_jacobian -= y[element] if logs[i] else 0.0
    return log_jacobian, 0.0


@routine
def _up(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    elements, lower, upper, logs = unpack(context, _Bounds)
    log_jacobian = 0.0
    for i, element in enumerate(elements):
        value = math.exp(x[element]) if logs[i] else x[element]
        if not lower[i] < value < upper[i]:
            return np.nan, 0.0
        y[element] = math.log(value - lower[i])
        log_jacobian += y[element] - (x[element] if logs[i] else 0.0)
        if upper[i] < np.inf:
            y[element] -= math.log(upper[i] - value)
            log_jacobian += math.log((upper[i] - value) / (upper[i] - lower[i]))
    return log_jacobian, 0.0
