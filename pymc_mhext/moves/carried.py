"""Coordinates in which random effects follow the top-level parameters.

Each effect is measured from a centre, and in a scale, that depend on those parameters as its
posterior does. This is partial non-centring (Papaspiliopoulos, Roberts and Sköld, 2007), with
weights that are learned. A move of the parameters in these coordinates carries the effects along.
"""

from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats, Integers, Matrix
from pymc_mhext.kernel.state import inner
from pymc_mhext.moves.reparameterised import Coordinates
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine
from pymc_mhext.native.vector_math import exp


class Carriage(NamedTuple):
    """How the effects follow the parameters. The warm-up changes its numbers in place."""

    parameters: Integers  # Places in the state,
    effects: Integers
    origin: Floats  # and typical values there.
    centres: Floats
    shifts: Matrix  # For each parameter, the slope of each effect's centre
    stretches: Matrix  # and of its log scale.

    @classmethod
    def at_rest(cls, parameters: Integers, effects: Integers) -> Carriage:
        """One that moves no effect."""
        shifts, stretches = np.zeros((2, len(parameters), len(effects)))
        origin, centres = np.zeros(len(parameters)), np.zeros(len(effects))
        return cls(parameters, effects, origin, centres, shifts, stretches)


def carried(carriage: Carriage, places: Integers) -> Coordinates:
    """The state's elements in the order of ``places``, with the effects standardised."""
    positions = np.argsort(places)[carriage.effects]
    arrays = _Arrays(carriage, places, positions, *np.zeros((2, len(positions))))
    return Coordinates(Routine(_down, arrays), Routine(_up, arrays), len(places))


class _Arrays(NamedTuple):
    carriage: Carriage
    places: Integers
    positions: Integers  # Of the effects, among the coordinates.
    shift: Floats
    scale: Floats


@routine
def _down(x: Floats, u: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    carriage, places, positions, shift, scale = unpack(context, _Arrays)
    for i, place in enumerate(places):
        u[i] = x[place]
    log_jacobian = _follow(carriage, x, shift, scale)
    for i, centre in enumerate(carriage.centres):
        u[positions[i]] = centre + (u[positions[i]] - centre - shift[i]) / scale[i]
    return log_jacobian, 0.0


@routine
def _up(u: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    carriage, places, positions, shift, scale = unpack(context, _Arrays)
    for i, place in enumerate(places):
        y[place] = u[i]
    log_jacobian = _follow(carriage, y, shift, scale)
    for i, centre in enumerate(carriage.centres):
        y[carriage.effects[i]] = centre + shift[i] + scale[i] * (u[positions[i]] - centre)
    return log_jacobian, 0.0


@inner
def _follow(carriage: Carriage, x: Floats, shift: Floats, scale: Floats) -> float:
    """Fill in each effect's shift and scale at a state, and return log |du/dx|."""
    shift[:] = 0.0
    scale[:] = 0.0
    for row, parameter in enumerate(carriage.parameters):
        change = x[parameter] - carriage.origin[row]
        shifts, stretches = carriage.shifts[row], carriage.stretches[row]
        for i in range(len(shift)):
            shift[i] += change * shifts[i]
            scale[i] += change * stretches[i]
    log_jacobian = -scale.sum()
    for i in range(len(scale)):
        scale[i] = exp(scale[i])
    return log_jacobian
