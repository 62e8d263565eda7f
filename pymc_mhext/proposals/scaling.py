"""Moving a hierarchy's scale together with its members, as the non-centred form would."""

import math

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.move import Move
from pymc_mhext.native.numerics import LOG_ROOT_TAU
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, vector
from pymc_mhext.stats import Kind
from pymc_mhext.target.hierarchy import Group


def rescaling(group: Group) -> Move:
    """Step the log scale, and stretch the members about their location by the same factor.

    It goes up and down a funnel's neck at any depth, where every other move must crawl.
    """
    location = -1 if group.location is None else group.location
    places = np.array([group.members.start, location], dtype=float)
    bound = Routine(_rescale, [places, group.fixed_location])
    return Move(bound, Kind.SCALING, index=group.log_scale, widest=5.0)


@routine
def _rescale(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    first, location, fixed = (
        int(vector(context, 0)[0]),
        int(vector(context, 0)[1]),
        vector(context, 1),
    )
    z = rng.standard_normal()
    y[index] += width * z
    for i in range(len(fixed)):
        centre = fixed[i] if location < 0 else x[location]
        y[first + i] = centre + (x[first + i] - centre) * math.exp(width * z)
    logq = -z * z / 2 - LOG_ROOT_TAU - math.log(width)
    return logq, logq + len(fixed) * width * z  # The stretch's Jacobian.
