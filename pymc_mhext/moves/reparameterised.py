"""Making a move in other coordinates, where the target has a simpler shape."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.kernel.move import Move
from pymc_mhext.kernel.state import copy, equal
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, run


class Coordinates(NamedTuple):
    """A map from states x to points u and back, as two routines.

    Each writes its second argument, which begins as a copy of its first as far as that reaches.
    Both return log |du/dx|. Where u leaves part of x out, ``up`` draws that part, and both return
    its log probability instead. ``up`` returns NaN for a u that stands for no state.
    """

    down: Routine
    up: Routine
    length: int  # Of u.

    def from_states(self, states: Floats) -> tuple[Floats, Floats]:
        """For each row, its u and log |du/dx|."""
        return _map_rows(self.down, states, self.length)

    def to_states(self, points: Floats) -> tuple[Floats, Floats]:
        """For each row, its x and log |du/dx|, where the two have one length."""
        return _map_rows(self.up, points, self.length)


def reparameterised(move: Move, coordinates: Coordinates | None) -> Move:
    """A move of the state, from a move of the coordinates."""
    if coordinates is None:
        return move
    here, there = np.zeros((2, coordinates.length))
    arrays = _Arrays(coordinates.down, coordinates.up, move.routine, here, there)
    return replace(move, routine=Routine(_propose, arrays))


class _Arrays(NamedTuple):
    down: Routine
    up: Routine
    move: Routine
    here: Floats
    there: Floats


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    down, up, move, here, there = unpack(context, _Arrays)
    shared = min(len(x), len(here))
    copy(x, here, shared)
    log_jacobian_x = run(down, x, here, rng, 0, 0.0)[0]
    copy(here, there, len(here))
    forward, reverse = run(move, here, there, rng, index, step_size)
    stays = equal(here, there, len(here))
    if not (stays and forward == np.inf) and math.isfinite(log_jacobian_x):
        if stays:
            return forward + log_jacobian_x, reverse + log_jacobian_x
        copy(there, y, shared)
        log_jacobian_y = run(up, there, y, rng, 0, 0.0)[0]
        if math.isfinite(log_jacobian_y):
            return forward + log_jacobian_y, reverse + log_jacobian_x
    copy(x, y, len(x))
    return np.inf, reverse + log_jacobian_x


def _map_rows(function: Routine, rows: Floats, length: int) -> tuple[Floats, Floats]:
    results = np.zeros((len(rows), length))
    results[:, : rows.shape[1]] = rows[:, :length]
    pairs = function.over_rows(np.ascontiguousarray(rows), results)
    return results, pairs[:, 0]
