"""Tempering the top of a density, so that its draws go further and still stay around the modes."""

import math
from typing import NamedTuple

import numpy as np

from pymc_mhext.approximation.surrogate import typical_depth
from pymc_mhext.arrays import Floats
from pymc_mhext.native.numerics import helper
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, keep_callees_private, routine, run

_HEAT = 2.5  # Draws lie about two of their standard deviations deeper than they would.
_REACH = 3.0  # In typical depths. Were all flattened, a low plateau might outweigh the modes.


class Tempering(NamedTuple):
    """Flattens a log density as far as ``reach`` below the ``top``, and shifts the rest."""

    top: float
    reach: float
    flattening: float

    @classmethod
    def below(cls, top: float, dim: int) -> Tempering:
        return cls(top, _REACH * typical_depth(dim), 1 - 1 / (1 + _HEAT / math.sqrt(dim + 1)))

    def __call__(self, logps: Floats) -> Floats:
        return _temper(self, logps)

    def of(self, density: Routine) -> Routine:
        """The same for a routine."""
        return Routine(_tempered, _Arrays(density, self))


def _temper(tempering: Tempering, logps: Floats) -> Floats:
    return logps + tempering.flattening * np.minimum(tempering.top - logps, tempering.reach)


_temper_one = helper(_temper)


class _Arrays(NamedTuple):
    density: Routine
    tempering: Tempering


@routine
def _tempered(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    keep_callees_private()
    density, tempering = unpack(context, _Arrays)
    return _temper_one(tempering, run(density, x, x, rng, 0, 0.0)[0]), 0.0
