"""Finding centred hierarchies: variables whose prior scale is another variable."""

from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.scalar.basic import Cast
from pytensor.tensor.elemwise import DimShuffle

from pymc_mhext.arrays import Floats
from pymc_mhext.target.layout import Layout, Slot
from pymc_mhext.target.variables import family

# The last two parameters of each are its location and its scale.
_LOCATION_SCALE = {"normal", "t", "laplace", "cauchy", "logistic"}


class Group(NamedTuple):
    """Places in the state: of the members, their log scale, and their location if it moves."""

    members: slice
    log_scale: int
    location: int | None
    fixed_location: Floats


def find_groups(layout: Layout) -> list[Group]:
    """The hierarchies, in the simplest form, that lie wholly among a layout's own variables."""
    scalars = {slot.variable: slot for slot in layout.slots if slot.size == 1}
    groups = []
    for slot in layout.slots:
        node = slot.variable.owner
        if family(slot.variable) not in _LOCATION_SCALE or layout.transform(slot.variable):
            continue
        location, scale = map(_source, node.op.dist_params(node)[-2:])
        if scale not in scalars or not layout.is_log(scalars[scale]):
            continue
        if isinstance(location, Constant):
            groups.append(
                Group(slot.span, scalars[scale].start, None, _spread(location.data, slot))
            )
        elif location in scalars and layout.transform(location) is None:
            places = scalars[scale].start, scalars[location].start
            groups.append(Group(slot.span, *places, _spread(0.0, slot)))
    return groups


def _source(variable: Variable) -> Variable:
    """Look through broadcasts and casts."""
    while variable.owner is not None:
        op = variable.owner.op
        if not isinstance(getattr(op, "scalar_op", op), DimShuffle | Cast):
            break
        variable = variable.owner.inputs[0]
    return variable


def _spread(value: Floats | float, slot: Slot) -> Floats:
    return np.broadcast_to(value, slot.shape).flatten().astype(float)
