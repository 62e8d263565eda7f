"""Keeping every index inside its array, which PyTensor's Numba code leaves to chance.

There are two layers. ``confine`` is for a density, where an index may stray because the candidate
is impossible anyway: it reads a harmless element instead, and says so. ``BOUNDS_REWRITE`` runs on
every compiled graph, and makes whatever is left raise.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional.op import IfElse
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.graph.traversal import toposort, walk
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from pymc_mhext.native.cache import stamp

_STAMP = stamp(__file__)
_UNCHECKED = (AdvancedSubtensor, AdvancedIncSubtensor)  # Numba itself checks a single index.
_INDEXING = (Subtensor, IncSubtensor, *_UNCHECKED)


class OutOfRangeError(IndexError):
    """Compiled code raises this with a description and the index, since it cannot format text."""

    def __str__(self) -> str:
        return (
            f"The index {self.args[1]} is out of range{self.args[0]}. Indices count from zero, and "
            "a variable that serves as one needs zero density beyond the array's end."
        )


class Stray(NamedTuple):
    """An index that may be out of range. Its expression is such a value, or else zero."""

    label: str
    value: Variable


def confine(graph: Variable, context: str = "") -> tuple[Variable, list[Stray]]:
    """Make each index that depends on an input read element zero when it is out of range.

    Pass the strays to ``require_in_range``. An index that is fixed raises, when the graph is
    compiled if the array's length is known by then. The context ends the error's first sentence.
    """
    [confined], strays = _confine_all([graph], context)
    return confined, strays


def require_in_range(logp: Variable, strays: Iterable[Stray]) -> Variable:
    """The log density, which raises if an index strays where that density is not zero."""
    possible = pt.neq(logp, -np.inf)
    for label, value in strays:
        logp = _Require(label)(logp, value * possible)
    return logp


def raise_for_fixed_strays(graph: FunctionGraph) -> None:
    """Raise now what a rewritten graph would raise on every call."""
    for node in graph.apply_nodes:
        if isinstance(node.op, _Require) and (stray := int(getattr(node.inputs[1], "data", 0))):
            raise OutOfRangeError(node.op.label, stray)


def _confine_all(graphs: Sequence[Variable], context: str) -> tuple[list[Variable], list[Stray]]:
    new: dict[Variable, Variable] = {}
    strays: list[Stray] = []
    moving: set[Variable] = set()
    # `ifelse` may be what keeps an index in range, and a branch that is not taken never runs.
    eager = set(walk(graphs, _eager_inputs))
    for node in toposort(graphs):
        roots = (v for v in node.inputs if v.owner is None)
        moving.update(v for v in roots if not isinstance(v, Constant | SharedVariable))
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
        inputs, runs = [new.get(v, v) for v in node.inputs], not eager.isdisjoint(node.outputs)
        for place, axis in _doubtful_indices(node):
            label = _describe(node, place, axis) + context
            safe, value = _Confine()(pt.cast(inputs[place], "int64"), _length(inputs[0], axis))
            if runs and node.inputs[place] in moving:
                strays.append(Stray(label, value))
            else:
                safe = _Require(label)(safe, value)
            inputs[place] = safe
        if runs and isinstance(node.op, Scan) and (loop := _confine_loop(node.op, inputs, context)):
            new.update(zip(node.outputs, loop[0], strict=True))
            strays += loop[1]
        elif inputs != node.inputs:
            new.update(zip(node.outputs, node.op.make_node(*inputs).outputs, strict=True))
    return [new.get(graph, graph) for graph in graphs], strays


def _eager_inputs(variable: Variable) -> list[Variable] | None:
    node = variable.owner
    return node and (node.inputs[:1] if isinstance(node.op, IfElse) else node.inputs)


def _confine_loop(
    op: Scan, inputs: list[Variable], context: str
) -> tuple[list[Variable], list[Stray]] | None:
    """The loop's outputs and strays, which it hands out as further outputs. None if it has none."""
    inner = op.fgraph.unfreeze()
    results, strays = _confine_all(inner.outputs, context)
    if not strays:
        return None
    info, count = op.info, len(strays)
    after = info.n_untraced_sit_sot  # Scan keeps its inputs and outputs in order of their kind.
    at = len(results) - after - info.as_while
    results[at:at] = [stray.value for stray in strays]
    at = len(inputs) - info.n_non_seqs
    inputs = [*inputs[:at], *inputs[:1] * count, *inputs[at:]]
    loop = Scan(inner.inputs, results, replace(info, n_nit_sot=info.n_nit_sot + count))
    outputs = list(loop.make_node(*inputs).outputs)
    at = len(outputs) - after - count
    # The zero is for a loop of no steps.
    histories = [pt.concatenate([[0], outputs.pop(at)]) for _ in strays]
    worst = [history[abs(history).argmax()] for history in histories]
    return outputs, [Stray(s.label, value) for s, value in zip(strays, worst, strict=True)]


def _indices(node: Apply) -> Iterator[tuple[int, int]]:
    """For each index but the slices, its place among the inputs, and its axis in the array."""
    op, axis = node.op, 0
    if isinstance(op, Blockwise):
        op, axis = op.core_op, op.batch_ndim(node)
    if not isinstance(op, _INDEXING):
        return
    batch, first = axis, 2 if isinstance(op, IncSubtensor | AdvancedIncSubtensor) else 1
    for entry in op.idx_list:
        if isinstance(entry, slice):
            axis += 1
            continue
        yield first + entry, axis
        index = node.inputs[first + entry]
        axis += index.ndim - batch if index.dtype == "bool" else 1


def _doubtful_indices(node: Apply) -> Iterator[tuple[int, int]]:
    """Those of integers that are neither checked already nor plainly in range."""
    for place, axis in _indices(node):
        index, length = node.inputs[place], node.inputs[0].type.shape[axis]
        while index.owner and isinstance(index.owner.op, ScalarFromTensor):
            [index] = index.owner.inputs
        if index.dtype == "bool" or isinstance(index.owner_op, _Confine | _Require):
            continue
        if isinstance(index, Constant):
            if length is not None and not _first_stray(np.asarray(index.data), length):
                continue
            # Measuring a loop's history would keep PyTensor from shortening it.
            if length is None and isinstance(node.op, Subtensor) and _is_history(node.inputs[0]):
                continue
        yield place, axis


def _is_history(array: Variable) -> bool:
    op = array.owner_op
    return isinstance(op, Scan) or (
        isinstance(op, Subtensor) and _is_history(array.owner.inputs[0])
    )


def _length(array: Variable, axis: int) -> Variable:
    length = array.type.shape[axis]
    return array.shape[axis] if length is None else pt.constant(length, dtype="int64")


def _describe(node: Apply, place: int, axis: int) -> str:
    length = node.inputs[0].type.shape[axis]
    size = "" if length is None else f" of length {length}"
    array, index = _name(node.inputs[0]) or "an array", _name(node.inputs[place]) or "a constant"
    return f" for an axis{size}, where {array} is indexed by {index}"


def _name(variable: Variable) -> str:
    sources = walk([variable], lambda v: None if v.name or not v.owner else v.owner.inputs)
    names = ", ".join(sorted({repr(v.name) for v in sources if v.name}))
    return f"a function of {names}" if names and not variable.name else names


@graph_rewriter
def _check_bounds(graph: FunctionGraph) -> None:
    for node in graph.toposort():
        inputs = list(node.inputs)
        if isinstance(node.op, Scan):
            for sequence in node.op.outer_seqs(inputs):
                long_enough = inputs[0] <= _length(sequence, 0)
                inputs[0] = _require(inputs[0], long_enough, "A scan's sequence is too short.")
        elif isinstance(getattr(node.op, "core_op", node.op), _UNCHECKED):
            for place, axis in _doubtful_indices(node):
                index = seen = pt.cast(inputs[place], "int64")
                if isinstance(inputs[place], Constant) and (data := inputs[place].data).size:
                    index, seen = inputs[place], np.array([data.min(), data.max()], dtype="int64")
                inputs[place] = _Require("")(index, _Confine()(seen, _length(inputs[0], axis))[1])
            for place, axis in _indices(node):
                if (mask := inputs[place]).dtype == "bool" and not isinstance(node.op, Blockwise):
                    fits = pt.eq(mask.shape, inputs[0].shape[axis : axis + mask.ndim]).all()
                    inputs[place] = _require(mask, fits, "A mask does not match its array's shape.")
        for place, checked in enumerate(inputs):
            graph.change_node_input(node, place, checked, import_missing=True, check=False)


def _require(value: Variable, holds: Variable, message: str) -> Variable:
    return CheckAndRaise(IndexError, message)(value, holds)


# After the rewrites that make or move indices, and before loops are fused.
BOUNDS_REWRITE = (_check_bounds, 48.3)


def _first_stray(index: np.ndarray, length: int) -> int:
    if not index.size:
        return 0
    low, high = int(index.min()), int(index.max())
    return (high or 1) if high >= length else low if low < -length else 0


class _Confine(Op):
    """From indices and a length: indices that are safe, and a stray value or else zero."""

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, index: Any, length: Variable) -> Apply:
        index = pt.as_tensor(index)
        return Apply(self, [index, length], [index.type(), pt.lscalar()])

    def infer_shape(self, node: Apply, shapes: Any) -> Any:
        return [shapes[0], ()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False, False], [False, False]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        index, length = inputs
        outputs[0][0] = np.where((index >= -length) & (index < length), index, 0)
        outputs[1][0] = np.array(_first_stray(index, int(length)), dtype="int64")


@register_funcify_and_cache_key(_Confine)
def _compile_confine(op: _Confine, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    def confine_indices(index: Any, length: Any) -> Any:
        n, low, high = length.item(), 0, -1
        for i in index.flat:
            low, high = min(low, i), max(high, i)
        if low >= -n and high < n:
            return index, np.array(0)
        if n == 0:
            raise IndexError("An empty array cannot be indexed.")
        safe = index.copy()
        flat = safe.reshape(safe.size)
        for place in range(len(flat)):
            if not -n <= flat[place] < n:
                flat[place] = 0
        return safe, np.array(high if high >= n else low)

    return numba_njit(confine_indices), f"confine_{_STAMP}"


class _Require(Op):
    """Passes on its first input, unless the second is a stray index."""

    __props__ = ("label",)
    view_map = {0: [0]}  # noqa: RUF012

    def __init__(self, label: str) -> None:
        self.label = label

    def make_node(self, value: Variable, stray: Variable) -> Apply:
        return Apply(self, [value, stray], [value.type()])

    def infer_shape(self, node: Apply, shapes: Any) -> Any:
        return shapes[:1]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [cotangents[0], disconnected_type()]

    def do_constant_folding(self, graph: FunctionGraph, node: Apply) -> bool:
        return not getattr(node.inputs[1], "data", 1)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        if inputs[1]:
            raise OutOfRangeError(self.label, int(inputs[1]))
        outputs[0][0] = inputs[0]


@register_funcify_and_cache_key(_Require)
def _compile_require(op: _Require, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    label = op.label

    def require(value: Any, stray: Any) -> Any:
        if stray.item():
            raise OutOfRangeError(label, stray.item())
        return value

    return numba_njit(require), sha256((label + _STAMP).encode()).hexdigest()
