"""Moving a hierarchy's scale together with its members, as the non-centred form would."""

import math
from typing import NamedTuple

from pymc_mhext.arrays import Floats
from pymc_mhext.kernel.move import Move
from pymc_mhext.native.numerics import LOG_ROOT_TAU
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine
from pymc_mhext.stats import Kind
from pymc_mhext.target.hierarchy import Group


def rescaling(group: Group) -> Move:
    """Step the log scale, and stretch the members about their location by the same factor.

    It goes up and down a funnel's neck at any depth, where every other move must crawl.
    """
    location = -1 if group.location is None else group.location
    bound = Routine(_rescale, _Members(group.members.start, location, group.fixed_location))
    return Move(bound, Kind.SCALING, index=group.log_scale, max_step_size=5.0)


class _Members(NamedTuple):
    first: int
    location: int
    fixed_location: Floats


@routine
def _rescale(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    first, location, fixed = unpack(context, _Members)
    z = rng.standard_normal()
    y[index] += step_size * z
    for i in range(len(fixed)):
        centre = fixed[i] if location < 0 else x[location]
        y[first + i] = centre + (x[first + i] - centre) * math.exp(step_size * z)
    logq = -z * z / 2 - LOG_ROOT_TAU - math.log(step_size)
    return logq, logq + len(fixed) * step_size * z  # The stretch's Jacobian.
