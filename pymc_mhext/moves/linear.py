"""Coordinates that are a linear function of some elements."""

from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats, Integers, Matrix
from pymc_mhext.moves.reparameterised import Coordinates
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine


def linear(elements: Integers, centre: Floats, matrix: Matrix, length: int) -> Coordinates:
    """``matrix @ (x - centre)`` in place of these elements, in a state of this length."""
    log_jacobian, zero = np.linalg.slogdet(matrix)[1], np.zeros(len(centre))
    down = _Affine(elements, centre, np.ascontiguousarray(matrix), zero, log_jacobian)
    up = _Affine(elements, zero, np.ascontiguousarray(np.linalg.inv(matrix)), centre, log_jacobian)
    return Coordinates(Routine(_apply, down), Routine(_apply, up), length)


class _Affine(NamedTuple):
    elements: Integers
    before: Floats
    matrix: Matrix
    after: Floats
    log_jacobian: float


@routine
def _apply(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    elements, before, matrix, after, log_jacobian = unpack(context, _Affine)
    for i, element in enumerate(elements):
        total = 0.0
        for j, other in enumerate(elements):
            total += matrix[i, j] * (x[other] - before[j])
        y[element] = after[i] + total
    return log_jacobian, 0.0
