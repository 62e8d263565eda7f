"""Finding the weighted sums of integers that a density looks at, any of which it may hold fixed."""

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.distribution import DiracDeltaRV
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)
from pytensor.tensor.type import TensorType

from pymc_mhext.arrays import Floats, Table
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.indices import confine
from pymc_mhext.target.layout import Layout, Slot, join

_ADDING = (ps.Add, ps.Sub, ps.EQ, ps.NEQ, Sum, Dot, CumOp, IncSubtensor, AdvancedIncSubtensor)
_ARRANGING = (ps.Neg, ps.Cast, ps.Identity, TypeCastingOp, DimShuffle, Reshape, SpecifyShape)
_GATHERING = (Alloc, ExtractDiag, Join, MakeVector, Subtensor, AdvancedSubtensor)
_MOST_ENTRIES = 2**22  # Of a matrix of weights.
_DENOMINATORS = np.arange(1, 101)  # That may make a row of weights whole.


def find_sums(layout: Layout, state: Floats) -> list[Table]:
    """For each expression, whole weights with a row for each sum and a column for each integer.

    The graph suggests the expressions, and their values at ``state`` and near it give the weights.
    """
    if not (expressions := list(_largest_linear(layout))):
        return []
    graphs = confine(join(parts := layout.substitute(expressions)))[0]
    sizes = [int(_size(layout, part, state)) for part in parts]
    integers = np.flatnonzero(layout.integers)
    if len(integers) * max(sum(sizes), len(state)) > _MOST_ENTRIES:
        return []
    states = np.tile(state, (len(integers) + 1, 1))
    states[np.arange(len(integers)), integers] += 1
    values = np.empty((len(states), sum(sizes)))
    compile_graph(layout.state, writes=graphs).over_rows(states, values)
    blocks = np.split((values[:-1] - values[-1]).T, np.cumsum(sizes)[:-1])
    return [rows for rows in map(_whole_rows, blocks) if len(rows)]


def in_equations(layout: Layout) -> set[Variable]:
    """The variables in any sum of integers that the density tests for equality."""
    sums = [expression for expression, tested in _largest_linear(layout).items() if tested]
    return set(layout.variables).intersection(ancestors(sums, blockers=layout.variables))


def is_constrained(layout: Layout, slot: Slot) -> bool:
    """Whether something besides the data may rule out a change in one element alone."""
    return slot.variable in in_equations(layout).union(ancestors(layout.model.potentials))


def _size(layout: Layout, expression: Variable, state: Floats) -> int:
    if None not in expression.type.shape:
        return np.prod(expression.type.shape, dtype=int)
    return expression.size.eval(
        {layout.state: state}, mode="FAST_COMPILE", on_unused_input="ignore"
    )


def _largest_linear(layout: Layout) -> dict[Variable, bool]:
    """Sums of the step's integers that feed something not linear, and whether that is ``==``."""
    model = layout.model
    # Whether each linear expression has added anything up.
    linear = {slot.variable: False for slot in layout.slots if slot.integer}
    random = set(model.free_RVs)
    found: dict[Variable, bool] = {}
    for node in toposort([*model.basic_RVs, *model.potentials]):
        inputs = [variable for variable in node.inputs if variable in random]
        if not inputs or isinstance(node.op, Shape | Shape_i):
            continue
        random.update(node.outputs)
        op = getattr(node.op, "scalar_op", None) or getattr(node.op, "core_op", node.op)
        op = node.op if isinstance(node.op, Sum) else op
        if not (all(v in linear for v in inputs) and _is_linear(node, op, inputs)):
            for variable in filter(linear.get, inputs):
                found[variable] = found.get(variable) or isinstance(op, DiracDeltaRV)
            continue
        joins = isinstance(op, _ADDING) and (len(inputs) > 1 or not isinstance(op, ps.ScalarOp))
        adds = joins or any(linear[v] for v in inputs)
        if not isinstance(op, ps.EQ | ps.NEQ):
            linear[node.outputs[0]] = adds
        elif any(linear[v] for v in inputs):
            found[inputs[0] - inputs[1] if len(inputs) > 1 else inputs[0]] = True
    return {v: tested for v, tested in found.items() if isinstance(v.type, TensorType)}


def _is_linear(node: Apply, op: object, inputs: list[Variable]) -> bool:
    if isinstance(op, ps.Mul | Dot):
        return len(inputs) == 1
    if isinstance(op, ps.TrueDiv | Subtensor | AdvancedSubtensor | Alloc | Reshape):
        return inputs == node.inputs[:1]
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor):
        return set(inputs) <= set(node.inputs[:2])
    return isinstance(op, _ADDING + _ARRANGING + _GATHERING)


def _whole_rows(weights: Floats) -> Table:
    """The distinct rows that have several weights, in ratios of small whole numbers."""
    weights = weights[np.isfinite(weights).all(axis=1)]
    weights = np.where(abs(weights) > 1e-9, weights, 0.0)
    weights = weights[np.count_nonzero(weights, axis=1) > 1]
    weights /= np.where(weights != 0, abs(weights), np.inf).min(axis=1, keepdims=True)
    rows = [np.zeros((0, weights.shape[1]))]
    for denominator in _DENOMINATORS if len(weights) else ():
        scaled = denominator * weights
        whole = (abs(scaled - np.rint(scaled)) < 1e-6).all(axis=1)
        rows.append(np.rint(scaled[whole]))
        weights = weights[~whole]
    return np.unique(np.vstack(rows), axis=0).astype(np.int64)
