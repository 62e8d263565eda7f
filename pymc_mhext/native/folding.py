"""Constant folding in one pass, before PyTensor's rewrites.

Half of a typical density checks or transforms parameters that are constants. PyTensor would fold
that too, but only after trying dozens of rewrites on each node, several times over.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scalar.basic import Switch
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.shape import Shape
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.subtensor import Subtensor

_FOLDED = (Elemwise, DimShuffle, CAReduce, MakeVector, Subtensor, ScalarFromTensor)
_MOST_OPERANDS = 31  # Of a NumPy ufunc.


def fold(
    outputs: Sequence[Variable],
    replacements: dict[Variable, Variable],
    ops: tuple[type[Op], ...] = _FOLDED,
) -> list[Variable]:
    """A copy of the graph with its inputs replaced. It shares no node with the original."""
    new = dict(replacements)
    with np.errstate(all="ignore"):
        for node in toposort(outputs):
            inputs = [new.get(variable, variable) for variable in node.inputs]
            if isinstance(node.op, Elemwise):
                inputs = _forbid_broadcast_of_data(node, inputs)
            if (simpler := _simplify(node, inputs, ops)) is not None:
                new[node.outputs[0]] = simpler
            else:
                new.update(
                    zip(node.outputs, node.clone_with_new_inputs(inputs).outputs, strict=True)
                )
    return [new.get(output, output) for output in outputs]


def evaluate(outputs: Sequence[Variable]) -> list[np.ndarray] | None:
    """The values of expressions of constants and data, or None if folding does not find them."""
    data = (v for v in graph_inputs(outputs) if isinstance(v, TensorSharedVariable))
    folded = fold(outputs, {v: pt.constant(v.get_value()) for v in data}, (*_FOLDED, Alloc))
    return [v.data for v in folded] if all(isinstance(v, Constant) for v in folded) else None


def _forbid_broadcast_of_data(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """PyMC refuses to stretch data of one row to many. Made a constant, it would be stretched."""
    for old, new in zip(node.inputs, list(inputs), strict=True):
        for axis, lengths in enumerate(zip(old.type.shape, new.type.shape, strict=True)):
            if lengths != (None, 1) or not (names := _one_row_data(old)):
                continue
            if rows := {v.type.shape[axis] for v in inputs} - {None, 1}:
                raise ValueError(
                    f"The data {names} has length 1 where {rows.pop()} is needed, and PyMC does "
                    "not broadcast data. Give pm.set_data all the arrays that share this length."
                )
            inputs = [pt.specify_broadcastable(variable, axis) for variable in inputs]
    return inputs


def _one_row_data(variable: Variable) -> str:
    data = (v for v in graph_inputs([variable]) if isinstance(v, TensorSharedVariable))
    return ", ".join(repr(v.name) for v in data if 1 in v.get_value(borrow=True).shape)


def _simplify(node: Apply, inputs: list[Any], ops: tuple[type[Op], ...]) -> Variable | None:
    op: Any = node.op
    output = node.outputs[0]
    if isinstance(op, Shape) and None not in inputs[0].type.shape:
        return pt.constant(inputs[0].type.shape, dtype="int64")
    if isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf:
        holds = _conjoin([_as_tensor(condition) for condition in inputs[1:]])
        if _is_true(holds):
            return inputs[0]
        return pt.switch(holds, inputs[0], np.full([1] * output.ndim, -np.inf, dtype=output.dtype))
    if isinstance(op, Alloc) and _has_shape(inputs[0], inputs[1:]):
        return inputs[0]
    if not isinstance(op, ops) or len(node.outputs) > 1:
        return None
    if all(isinstance(v, Constant) for v in inputs) and len(inputs) < _MOST_OPERANDS:
        return _perform(node, inputs)
    if isinstance(op, CAReduce) and inputs[0].type == output.type and not output.ndim:
        return inputs[0]
    if isinstance(op, All) and isinstance(inputs[0].owner_op, MakeVector) and not output.ndim:
        return _conjoin(inputs[0].owner.inputs)
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, Switch):
        return _known_branch(output, *inputs)
    return None


def _perform(node: Apply, inputs: list[Any]) -> Variable | None:
    op: Any = node.op
    output, copy, storage = node.outputs[0], node.clone_with_new_inputs(inputs), [[None]]
    op.prepare_node(copy, None, None, "py")
    try:
        op.perform(copy, [variable.data for variable in inputs], storage)
    except IndexError:  # Left for `raise_for_fixed_strays`, which can say where it is.
        return None
    if isinstance(op, ScalarFromTensor):
        return output.type.make_constant(storage[0][0])
    return pt.constant(np.asarray(storage[0][0], dtype=output.dtype))


def _has_shape(value: Variable, lengths: list[Variable]) -> bool:
    return value.type.shape == tuple(v.data if isinstance(v, Constant) else -1 for v in lengths)


def _as_tensor(scalar: Any) -> Variable:
    if isinstance(scalar.owner_op, ScalarFromTensor):
        return scalar.owner.inputs[0]
    return pt.constant(scalar.data) if isinstance(scalar, Constant) else pt.as_tensor(scalar)


def _known_branch(output: Variable, condition: Variable, *branches: Variable) -> Variable | None:
    if not isinstance(condition, Constant) or condition.data.any() != condition.data.all():
        return None
    branch = branches[0] if condition.data.any() else branches[1]
    # The other operands must not be what gives the result its shape.
    shapes = zip(branch.type.shape, *(v.type.shape for v in (condition, *branches)), strict=True)
    whole = all(own != 1 or set(every) == {1} for own, *every in shapes)
    same_data = condition.type.shape == branch.type.shape or condition.data.size == 1
    return branch if whole and same_data and branch.dtype == output.dtype else None


def _conjoin(conditions: Sequence[Variable]) -> Variable:
    doubtful = [condition.astype("bool") for condition in conditions if not _is_true(condition)]
    return reduce(pt.and_, doubtful) if doubtful else pt.constant(True)


def _is_true(condition: Variable) -> bool:
    return isinstance(condition, Constant) and bool(np.all(condition.data))
