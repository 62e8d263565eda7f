"""The values that each element of an integer variable can take."""

from typing import NamedTuple

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.target.layout import Slot
from pymc_mhext.target.structure import Structure
from pymc_mhext.target.variables import count_categories, family, is_integer

_FURTHEST_LABEL = 64  # A prior that allows this value, or its negative, is taken to be unbounded.
_FURTHEST_COUNT = 2048
# These have one peak, so a sum over their values may stop once its terms are negligible.
_COUNTS = {"poisson", "negative_binomial", "geometric", "binomial"}


class Support(NamedTuple):
    """Consecutive values, from each element's ``lowest``."""

    lowest: Floats
    length: float  # Infinite for a count.
    certain: bool  # Or else it was found by trial, and other parameters might widen it.


def find_support(structure: Structure, slot: Slot) -> Support | None:
    """The values to sum a variable over. None if they cannot be told."""
    variable, model = slot.variable, structure.target.layout.model
    if categories := count_categories(variable):
        return Support(np.zeros(slot.size), categories, certain=True)
    parents = set(model.free_RVs) & set(ancestors(variable.owner.inputs, blockers=model.free_RVs))
    name = family(variable).removeprefix("truncated_")
    if name == "discrete_uniform" and isinstance(variable.owner.op, RandomVariable):
        return None if parents else _uniform_support(slot)
    may_end = name not in _COUNTS or (name == "binomial" and not any(map(is_integer, parents)))
    if may_end:
        own, values = structure.prior_terms(slot), np.arange(-_FURTHEST_LABEL, _FURTHEST_LABEL + 1)
        allowed = values[[_allows(structure, slot, value, own).any() for value in values.tolist()]]
        if len(allowed) and abs(allowed).max() < _FURTHEST_LABEL:
            return Support(np.full(slot.size, float(allowed[0])), float(np.ptp(allowed) + 1), False)
    return _count_support(structure, slot) if name in _COUNTS else None


def _uniform_support(slot: Slot) -> Support:
    node = slot.variable.owner
    lower, upper = (bound.eval(mode="FAST_COMPILE") for bound in node.op.dist_params(node))
    lowest = np.broadcast_to(lower, slot.shape).ravel().astype(float)
    return Support(lowest, float(np.max(upper - lower) + 1), certain=True)


def _count_support(structure: Structure, slot: Slot) -> Support | None:
    """Begin at the first value that the data allow, unless another integer may have a say."""
    if sum(map(is_integer, structure.target.layout.model.free_RVs)) > 1:
        return Support(np.zeros(slot.size), np.inf, certain=False)
    alone = structure.touches[:, slot.span].sum(axis=1) == 1
    lowest = np.full(slot.size, np.nan)
    for value in range(_FURTHEST_COUNT):
        lowest[np.isnan(lowest) & _allows(structure, slot, value, alone)] = value
        if not np.isnan(lowest).any():
            return Support(lowest, np.inf, certain=False)
    return None


def _allows(structure: Structure, slot: Slot, value: int, judges: Flags) -> Flags:
    """For each element, whether these of its terms are finite when all elements have this value."""
    state = structure.example.copy()
    state[slot.span] = value
    refuses = judges & ~np.isfinite(structure.evaluate(state[None])[0])
    return ~(refuses @ structure.touches)[slot.span]
