"""Taking a log density apart into the elementwise terms that it adds up.

These terms only ever shape a proposal. So they may be finite where the density is zero.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as scalar
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.math import Any as AnyOf
from pytensor.tensor.reshape import JoinDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_mhext.target.example import Example, producer

_SAME_ELEMENTS = (
    DimShuffle | Reshape | JoinDims | SpecifyShape | TypeCastingOp | Join | MakeVector
    | ScalarFromTensor | TensorFromScalar
)  # fmt: skip


def split_sums(example: Example, totals: Sequence[Variable]) -> list[list[Variable]]:
    """For each total, tensors whose elements add up to it wherever it is finite."""
    if any(hasattr(variable.type, "dims") for variable in ancestors(totals)):
        totals = rewrite_graph(list(totals), include=["lower_xtensor"], clone=True)
    return [_Splitter(example).split(total) for total in _unguarded(example, totals)]


class _Splitter:
    def __init__(self, example: Example) -> None:
        self._example = example
        self._found: dict[Variable, list[Variable] | None] = {}

    def split(self, total: Variable) -> list[Variable]:
        parts = self._hidden(total)
        return [total] if parts is None else parts

    def _hidden(self, total: Variable) -> list[Variable] | None:
        """The terms inside a tensor, or None if its own elements are the finest to be had."""
        if total not in self._found:
            varies = self._example.varies(total)
            self._found[total] = self._open(total) if varies and total.owner else None
        return self._found[total]

    def _open(self, total: Variable) -> list[Variable] | None:
        op, inputs, size = _operation(total), total.owner.inputs, self._example.size
        if isinstance(op, Sum):
            return self.split(inputs[0])
        if isinstance(op, Dot) and size(total) == 1:
            return [inputs[0] * inputs[1].T]
        if isinstance(op, _SAME_ELEMENTS | scalar.Cast) and total.type.dtype.startswith("float"):
            addends = inputs if isinstance(op, Join | MakeVector) else inputs[:1]
            return self._add(total, [(addend, 1) for addend in addends])
        if isinstance(op, Alloc):
            return self._add(total, [(inputs[0], 1)])
        if isinstance(op, scalar.Add):
            return self._add(total, [(addend, 1) for addend in inputs])
        if isinstance(op, scalar.Sub | scalar.Neg):
            return self._add(total, [*[(first, 1) for first in inputs[:-1]], (inputs[-1], -1)])
        if isinstance(op, scalar.Mul | scalar.TrueDiv):
            return self._scale(total, divide=isinstance(op, scalar.TrueDiv))
        if isinstance(op, scalar.Switch):
            return self._unswitch(total)
        return None

    def _add(self, total: Variable, addends: list[tuple[Variable, int]]) -> list[Variable] | None:
        size, joins = self._example.size, isinstance(producer(total), Join | MakeVector)
        separate = joins or (len(addends) > 1 and size(total) == 1)
        if not separate and all(self._hidden(addend) is None for addend, _ in addends):
            return None
        parts = []
        for addend, sign in addends:
            weight = sign * (1 if joins else size(total) // max(size(addend), 1))
            parts += [part if weight == 1 else weight * part for part in self.split(addend)]
        return parts

    def _scale(self, total: Variable, divide: bool) -> list[Variable] | None:
        """A sum times a single number."""
        inputs = total.owner.inputs
        for position, factor in enumerate(inputs[:1] if divide else inputs):
            others = inputs[:position] + inputs[position + 1 :]
            if all(self._example.size(other) == 1 for other in others) and self._hidden(factor):
                weight = pt.mul(*(other.reshape(()) for other in others))
                return [part / weight if divide else part * weight for part in self.split(factor)]
        return None

    def _unswitch(self, total: Variable) -> list[Variable] | None:
        """A sum that is -inf unless a condition holds: each part of the condition is a term."""
        condition, *branches = total.owner.inputs
        for holds, (value, other) in ((True, branches), (False, branches[::-1])):
            if self._example.varies(other) or not np.all(self._example.value(other) == -np.inf):
                continue
            tests = list(_conjuncts(condition, holds))
            if self._hidden(value) or any(self._example.size(t) > 1 for t in tests):
                if self._example.size(total) > 1 and not self._hidden(value):
                    return None
                parts = self._add(total, [(value, 1)]) or [value]
                return [*parts, *(pt.switch(test, 0.0, -np.inf) for test in tests)]
        return None


def _conjuncts(condition: Variable, holds: bool = True) -> Iterator[Variable]:
    """Tensors that are all true exactly if the condition is all true, or else all false."""
    op = _operation(condition)
    if condition.type.dtype == "bool" and isinstance(op, scalar.Invert):
        yield from _conjuncts(condition.owner.inputs[0], not holds)
    elif condition.type.dtype == "bool" and isinstance(
        op, (All | scalar.AND if holds else AnyOf | scalar.OR) | MakeVector | DimShuffle
    ):
        for part in condition.owner.inputs:
            yield from _conjuncts(part, holds)
    elif isinstance(op, ScalarFromTensor):
        yield from _conjuncts(condition.owner.inputs[0], holds)
    else:
        yield condition if holds else pt.eq(condition, 0)


def _unguarded(example: Example, totals: Sequence[Variable]) -> list[Variable]:
    """The same graphs with no check that raises, or that ties elements together."""
    new: dict[Variable, Variable] = {}
    for node in toposort(totals):
        inputs = [new.get(given, given) for given in node.inputs]
        if isinstance(node.op, CheckAndRaise):
            outputs = [_check_elementwise(example, node, inputs)]
        elif isinstance(node.op, Scan) and (mapped := _vectorise(example, node.op, inputs)):
            outputs = mapped
        elif inputs != node.inputs:
            outputs = node.clone_with_new_inputs(inputs, strict=False).outputs
        else:
            continue
        new.update(zip(node.outputs, outputs, strict=True))
    return [new.get(total, total) for total in totals]


def _check_elementwise(example: Example, node: Apply, inputs: list[Variable]) -> Variable:
    """One bad parameter makes all of PyMC's terms -inf. Here it spoils only its own."""
    value, *conditions = inputs
    if not isinstance(node.op, CheckParameterValue) or not value.type.dtype.startswith("float"):
        return value
    for test in (test for condition in conditions for test in _conjuncts(condition)):
        if example.varies(test) and test.type.ndim == value.type.ndim and example.size(test) > 1:
            lengths = zip(example.shape(test), example.shape(value), strict=True)
            if all(own in (1, length) for own, length in lengths):
                value = pt.switch(test, value, np.array(-np.inf, value.type.dtype))
    return value


def _vectorise(example: Example, scan: Scan, inputs: list[Variable]) -> list[Variable]:
    """A loop whose steps do not feed each other, as arrays. Nothing for any other loop."""
    info = scan.info
    if info.as_while or len(scan.inner_outputs) != info.n_nit_sot or example.varies(inputs[0]):
        return []
    steps = int(example.value(inputs[0]))
    outer = [
        *(sequence[:steps] for sequence in scan.outer_seqs(inputs)),
        *scan.outer_non_seqs(inputs),
    ]
    inner = scan.fgraph.unfreeze()
    results = _unguarded(example, inner.outputs)
    outputs = vectorize_graph(results, dict(zip(inner.inputs, outer, strict=True)))
    ranks = zip(outputs, results, strict=True)
    return outputs if all(many.type.ndim > one.type.ndim for many, one in ranks) else []


def _operation(variable: Variable) -> Any:
    op = producer(variable)
    if hasattr(op, "core_op") and not op.batch_ndim(variable.owner):
        return op.core_op
    return op if isinstance(op, Sum | All | AnyOf) else getattr(op, "scalar_op", op)
