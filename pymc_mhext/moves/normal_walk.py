"""Random-walk Metropolis with normal steps: on several elements together, or on one alone."""

import math
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers, Matrix
from pymc_mhext.kernel.move import Move
from pymc_mhext.native.numerics import LOG_ROOT_TAU, dot, helper, log_rounded_normal
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, keep_callees_private, routine
from pymc_mhext.stats import Kind

BEST_STEP = 2.38  # In standard deviations, over the root of the dimension (Gelman et al., 1996).
SMALLEST_INTEGER_STEP = 0.8  # Any smaller, and most steps round to zero.
LARGEST_INTEGER_STEP = 1e12  # Sums of such steps stay exact in floating point.
_LARGEST_TURN = 2 * math.pi  # Any larger is no different, and adaptation would grow it for ever.


def joint_walk(elements: Integers, chol: Floats, angles: Flags, step_size: float = 1.0) -> Move:
    """Step by ``step_size * chol @ z``. ``chol`` is lower triangular, or a diagonal as a vector."""
    diagonal = chol if chol.ndim == 1 else np.diag(chol)
    matrix, noise = np.ascontiguousarray(chol.reshape(len(chol), -1)), np.empty(len(elements))
    arrays = _Joint(elements, matrix, angles[elements], np.log(diagonal).sum(), noise)
    move = Move(Routine(_joint_walk, arrays), Kind.WALK, step_size=step_size)
    if angles[elements].all():
        move.max_step_size = max(step_size, _LARGEST_TURN / diagonal.min())
    return move


def element_walks(elements: Integers, sizes: Floats, integers: Flags, angles: Flags) -> list[Move]:
    """A walk for each of these elements alone. An integer's steps are rounded."""
    shared, moves = Routine(_element_walk, _Single(integers, angles)), []
    for element, step_size in zip(elements, sizes, strict=True):
        move = Move(shared, Kind.ELEMENT, index=element, element=element, step_size=step_size)
        if integers[element]:
            move.min_step_size, move.max_step_size = SMALLEST_INTEGER_STEP, LARGEST_INTEGER_STEP
        elif angles[element]:
            move.max_step_size = _LARGEST_TURN
        moves.append(move)
    return moves


def best_acceptance(dimension: int) -> float:
    """The most efficient acceptance for a normal walk: 0.44 in one dimension, 0.234 in many."""
    return 0.234 + 0.206 / dimension


class _Joint(NamedTuple):
    elements: Integers
    chol: Matrix  # One column, if it is diagonal.
    angles: Flags
    log_determinant: float
    noise: Floats


class _Single(NamedTuple):
    integers: Flags
    angles: Flags


@helper
def _wrap(angle: float) -> float:
    return (angle + math.pi) % math.tau - math.pi


@routine
def _joint_walk(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    keep_callees_private()
    elements, chol, angles, log_determinant, z = unpack(context, _Joint)
    for row, element in enumerate(elements):
        z[row] = rng.standard_normal()
        step = chol[row, 0] * z[row] if chol.shape[1] == 1 else dot(chol[row], z, row + 1)
        y[element] += step_size * step
        if angles[row] and abs(y[element]) > math.pi:
            y[element] = _wrap(y[element])
    logq = -dot(z, z, len(z)) / 2 - len(z) * (LOG_ROOT_TAU + math.log(step_size)) - log_determinant
    return logq, logq


@routine
def _element_walk(
    x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float
) -> Pair:
    integers, angles = unpack(context, _Single)
    z = rng.standard_normal()
    if integers[index]:
        step = np.rint(step_size * z)
        logq = log_rounded_normal(step, step_size)
    else:
        step = step_size * z
        logq = -z * z / 2 - LOG_ROOT_TAU - math.log(step_size)
    y[index] += step
    if angles[index] and abs(y[index]) > math.pi:
        y[index] = _wrap(y[index])
    return logq, logq
