"""Non-centred coordinates (Papaspiliopoulos, Roberts and Sköld, 2007), which take a funnel away.

Each member of a hierarchy is replaced by its standardised deviation from what its prior expects.
A move of a prior's parameters in these coordinates carries the members along.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats, Table
from pymc_mhext.moves.reparameterised import Coordinates
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.indices import confine
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, run
from pymc_mhext.target import Layout
from pymc_mhext.target.hierarchy import find_members, parents_of
from pymc_mhext.target.layout import join

_LARGEST_LOG_SCALE = 150.0  # Beyond it a density's squares overflow. No move begins or ends there.


def non_centred(layout: Layout, state: Floats) -> Coordinates | None:
    """Coordinates for the members whose location and scale are finite at a state, if any."""
    members = find_members(layout)
    if not members:
        return None
    parts = [
        [m.location, m.log_scale, m.lags, *([] if m.chol is None else [m.chol])] for m in members
    ]
    graph = confine(join([part for own in parts for part in own]))[0]
    depths: dict[object, int] = {}
    rows, offset = [], 0
    for slot, _, _, _, order, chol in members:
        length = slot.shape[-1] if slot.shape else 1
        depths[slot.variable] = max(depths.get(v, -1) + 1 for v in parents_of(layout, slot))
        has_chol = chol is not None
        rows.append((depths[slot.variable], slot.start, slot.size, length, order, has_chol, offset))
        offset += slot.size * (2 + length * has_chol) + slot.size // length * order
    priors, numbers = compile_graph(layout.state, writes=graph), np.empty(offset)
    priors.over_rows(state[None].copy(), numbers[None])
    finite = [np.isfinite(own).all() for own in np.split(numbers, [row[-1] for row in rows[1:]])]
    if not any(finite):
        return None
    table = np.array(sorted(rows[i] for i in np.flatnonzero(finite)), dtype=np.int64)
    down, up = (Routine(_convert, _Arrays(priors, numbers, table, way)) for way in (False, True))
    return Coordinates(down, up, len(state))


class _Arrays(NamedTuple):
    priors: Routine  # Writes `numbers`: each member's locations, log scales, lags and any factors.
    numbers: Floats
    members: Table  # Its depth, start, size, last axis, order, whether it has factors, and offset.
    to_state: bool


@routine
def _convert(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    priors, numbers, members, to_state = unpack(context, _Arrays)
    state, standard = (y, x) if to_state else (x, y)
    log_jacobian = 0.0
    for m in range(len(members)):
        depth, start, size, length, order, has_chol, offset = members[m]
        # On the way back, a member's prior is known only once its parents are.
        if m == 0 or (to_state and depth != members[m - 1, 0]):
            run(priors, state, numbers, rng, 0, 0.0)
        lags = offset + 2 * size
        chol = lags + size // length * order
        for i in range(size):
            row, t = divmod(i, length)
            mean, log_scale = numbers[offset + i], numbers[offset + size + i]
            for lag in range(order if t >= order else 0):
                mean += numbers[lags + row * order + lag] * state[start + i - 1 - lag]
            for j in range(t if has_chol else 0):
                mean += numbers[chol + i * length + j] * standard[start + i - t + j]
            if to_state:
                state[start + i] = mean + math.exp(log_scale) * standard[start + i]
            else:
                standard[start + i] = (state[start + i] - mean) / math.exp(log_scale)
            usable = abs(log_scale) < _LARGEST_LOG_SCALE and math.isfinite(y[start + i])
            log_jacobian -= log_scale if usable else np.nan
    return log_jacobian, 0.0
