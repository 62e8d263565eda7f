"""Gathering elements into the independent units of a block proposal."""

import numpy as np

from pymc_mhext.arrays import Integers
from pymc_mhext.kernel.state import MOVE
from pymc_mhext.moves.block import Units
from pymc_mhext.moves.normal_walk import LARGEST_INTEGER_STEP, SMALLEST_INTEGER_STEP
from pymc_mhext.target import Slot
from pymc_mhext.target.structure import Structure
from pymc_mhext.target.variables import count_categories

_LARGEST_UNIT = 8  # A sweep takes five evaluations for each element of a unit.
_FEWEST_UNITS = 7


def is_small(groups: Integers) -> bool:
    """Whether these numbered groups are small enough, and many enough, to be units."""
    sizes = np.bincount(groups)
    return int(sizes.max()) <= _LARGEST_UNIT and len(sizes) >= _FEWEST_UNITS


def continuous_units(structure: Structure, elements: Integers) -> Units:
    """The independent groups of these elements."""
    return _units(structure, elements, structure.components(elements), elements[:0], 0)


def integer_units(structure: Structure, slot: Slot, elements: Integers) -> Units:
    """A unit for each of these elements of a variable, of which no two may share a term."""
    return _units(structure, elements[:0], elements[:0], elements, count_categories(slot.variable))


def paired_units(structure: Structure, slot: Slot, continuous: Integers) -> Units | None:
    """Each element of an integer variable, with the continuous ones that are tied to it alone."""
    integers = np.arange(slot.start, slot.span.stop)
    groups = structure.components(np.concatenate([integers, continuous]))
    own, theirs = groups[: slot.size], groups[slot.size :]
    paired = np.isin(own, theirs)
    if np.bincount(own).max() > 1 or not paired.any() or not is_small(theirs):
        return None
    numbers = np.full(groups.max() + 1, -1)
    numbers[own[paired]] = np.arange(paired.sum())
    members = numbers[theirs] >= 0
    categories = count_categories(slot.variable)
    return _units(
        structure, continuous[members], numbers[theirs[members]], integers[paired], categories
    )


def _units(
    structure: Structure,
    continuous: Integers,
    groups: Integers,
    integers: Integers,
    categories: int,
) -> Units:
    count = len(integers) or groups.max() + 1
    sizes, order = np.bincount(groups, minlength=count), np.argsort(groups, kind="stable")
    present = np.arange(sizes.max()) < sizes[:, None]
    table = np.zeros(present.shape, dtype=np.int64)
    table[present] = continuous[order]
    members = np.concatenate([continuous, integers])
    walks = np.zeros(len(integers) + 1, dtype=MOVE)
    walks["step_size"], walks["multiscale"] = 1.0, True
    walks["min_step_size"], walks["max_step_size"] = SMALLEST_INTEGER_STEP, LARGEST_INTEGER_STEP
    return Units(
        continuous=np.where(present, table, table[:, :1]),
        directions=np.eye(sizes.max()) * present[:, None],
        integers=integers,
        categories=categories,
        walks=walks,
        owners=structure.owners(members, np.concatenate([groups, np.arange(len(integers))])),
    )
