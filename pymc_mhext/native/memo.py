"""Recognising a graph that this process has compiled before.

Rewriting a graph takes a tenth of a second even when its machine code is cached, and each new step
on a model, as in a comparison or a notebook cell that is run again, would repeat it.
"""

from collections.abc import Hashable, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pytensor.compile.ops import FromFunctionOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

_USERS_CODE = (FromFunctionOp, CustomDistRV, SimulatorRV)
_MOST_BYTES = 2**22  # Larger data is not worth keeping alive.


def graph_key(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Hashable | None:
    """Equal for two graphs only if they compute the same from the same data. None if unsure."""
    numbers = {variable: number for number, variable in enumerate(inputs)}
    parts: list[Any] = [tuple(variable.type for variable in inputs)]

    def number(variable: Variable) -> int:
        if variable not in numbers:
            numbers[variable] = len(numbers)
            parts.append((type(variable), variable.type, _content(variable)))
        return numbers[variable]

    try:
        for node in toposort(outputs, blockers=inputs):
            _require_library(node.op)
            parts.append((node.op, *map(number, node.inputs), *(out.type for out in node.outputs)))
            for output in node.outputs:
                numbers[output] = len(numbers)
        parts.append(tuple(map(number, outputs)))
        hash(key := tuple(parts))
    except TypeError:
        return None
    return key


def _require_library(op: Op) -> None:
    """A user's operations may compare equal, or stay the same object, while their data differs."""
    for part in (op, getattr(op, "core_op", op), getattr(op, "scalar_op", op)):
        module = type(part).__module__
        if module.partition(".")[0] not in ("pytensor", "pymc") or isinstance(part, _USERS_CODE):
            raise TypeError(op)
        if isinstance(part, HasInnerGraph):
            for node in toposort(part.inner_outputs):
                _require_library(node.op)


def _content(variable: Variable) -> Hashable:
    if isinstance(variable.type, RandomType):
        return None
    if isinstance(variable, SharedVariable):
        value = variable.get_value(borrow=True)
    elif isinstance(variable, Constant):
        value = variable.data
    else:
        raise TypeError(variable)
    if value is None:
        return None
    if not isinstance(variable.type, DenseTensorType) and not np.isscalar(value):
        raise TypeError(variable)
    if (array := np.asarray(value)).nbytes > _MOST_BYTES:
        raise TypeError(variable)
    return array.shape, array.dtype, sha256(array.tobytes()).digest()
