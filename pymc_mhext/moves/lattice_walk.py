"""A walk along steps that keep several sums at once, such as the margins of a table.

Now and then it adds up several steps. So it can reach every solution, even from steps that are a
basis of the lattice but no Markov basis (Hara, Aoki and Takemura, 2012).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.kernel.move import Move
from pymc_mhext.moves.normal_walk import LARGEST_INTEGER_STEP
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, uniform
from pymc_mhext.stats import Kind

_FURTHER = 0.15  # The chance of adding one more step.
_SMALLEST = 0.3  # A step size at which nearly every multiple is one.


def lattice_walk(steps: sparse.csr_array, groups: list[Integers]) -> Move:
    """Each step has a number for each group. It is shared out among the group's elements."""
    sizes = np.cumsum([0, *map(len, groups)])
    bounds, places, amounts = (
        a.astype(np.int64) for a in (steps.indptr, steps.indices, steps.data)
    )
    arrays = _Steps(bounds, places, amounts, sizes, np.concatenate(groups))
    move = Move(Routine(_walk, arrays), Kind.TRANSFER)
    move.min_step_size, move.max_step_size = _SMALLEST, LARGEST_INTEGER_STEP
    return move


class _Steps(NamedTuple):
    bounds: Integers  # Of each step, in the next two.
    groups: Integers
    amounts: Integers
    group_bounds: Integers  # Of each group, in the next.
    elements: Integers


@routine
def _walk(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    bounds, groups, amounts, group_bounds, elements = unpack(context, _Steps)
    logq, going = 0.0, True  # Of the choices made. Those with the opposite signs lead back.
    while going:
        step = int(uniform(rng) * (len(bounds) - 1))
        extra = math.floor(-step_size * math.log(1 - uniform(rng)))  # Geometric.
        multiple = 1 + extra if uniform(rng) < 0.5 else -1 - extra
        logq += math.log(-math.expm1(-1 / step_size) / 2 / (len(bounds) - 1)) - extra / step_size
        for i in range(bounds[step], bounds[step + 1]):
            first, size = (
                group_bounds[groups[i]],
                group_bounds[groups[i] + 1] - group_bounds[groups[i]],
            )
            shares = abs(amounts[i]) if size > 1 else 1
            for _ in range(shares):
                y[elements[first + int(uniform(rng) * size)]] += multiple * amounts[i] / shares
            logq -= shares * math.log(size)
        going = uniform(rng) < _FURTHER
        logq += math.log(_FURTHER if going else 1 - _FURTHER)
    return logq, logq
