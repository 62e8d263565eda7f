"""Normal walks: on all the continuous elements together, or on one element."""

import math

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.move import Move
from pymc_mhext.native.numerics import LOG_ROOT_TAU, dot, helper, log_rounded_normal
from pymc_mhext.native.routine import (
    Pair,
    Rng,
    Routine,
    keep_callees_private,
    matrix,
    routine,
    vector,
)
from pymc_mhext.stats import Kind

_WIDEST_ANGLE = 2 * math.pi  # Any wider is no different, and tuning would widen it for ever.


def joint_walk(elements: Integers, root: Floats, angles: Flags, width: float = 1.0) -> Move:
    """Step by ``width * root @ z``. ``root`` is lower triangular, or a vector for a diagonal."""
    diagonal = root if root.ndim == 1 else np.diag(root)
    arrays = [
        elements.astype(float),
        np.ascontiguousarray(root.reshape(len(root), -1)),
        angles[elements].astype(float),
        np.array([np.log(diagonal).sum()]),
        np.empty(len(elements)),
    ]
    move = Move(Routine(_joint_walk, arrays), Kind.WALK, width=width)
    if angles[elements].all():
        move.widest = max(width, _WIDEST_ANGLE / diagonal.min())
    return move


def element_walks(elements: Integers, widths: Floats, integers: Flags, angles: Flags) -> list[Move]:
    """A walk for each of these elements alone. An integer's steps are rounded."""
    shared = Routine(_element_walk, [integers.astype(float), angles.astype(float)])
    moves = []
    for element, width in zip(elements, widths, strict=True):
        move = Move(shared, Kind.ELEMENT, index=element, width=width)
        if integers[element]:
            move.narrowest, move.widest = 0.8, 1e12  # Any narrower, and most steps round to zero.
        elif angles[element]:
            move.widest = _WIDEST_ANGLE
        moves.append(move)
    return moves


def best_acceptance(dimension: int) -> float:
    """The most efficient acceptance for a normal walk: 0.44 in one dimension, 0.234 in many."""
    return 0.234 + 0.206 / dimension


@helper
def _wrap(angle: float) -> float:
    return (angle + math.pi) % math.tau - math.pi


@routine
def _joint_walk(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    keep_callees_private()
    elements, root, angles = vector(context, 0), matrix(context, 1), vector(context, 2)
    log_determinant, z = vector(context, 3)[0], vector(context, 4)
    for row in range(len(z)):
        z[row] = rng.standard_normal()
        step = root[row, 0] * z[row] if root.shape[1] == 1 else dot(root[row], z, row + 1)
        element = int(elements[row])
        y[element] += width * step
        if angles[row] and abs(y[element]) > math.pi:
            y[element] = _wrap(y[element])
    logq = -dot(z, z, len(z)) / 2 - len(z) * (LOG_ROOT_TAU + math.log(width)) - log_determinant
    return logq, logq


@routine
def _element_walk(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    z = rng.standard_normal()
    if vector(context, 0)[index]:
        step = np.rint(width * z)
        logq = log_rounded_normal(step, width)
    else:
        step = width * z
        logq = -z * z / 2 - LOG_ROOT_TAU - math.log(width)
    y[index] += step
    if vector(context, 1)[index] and abs(y[index]) > math.pi:
        y[index] = _wrap(y[index])
    return logq, logq
