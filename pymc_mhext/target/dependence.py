"""Which elements of a variable can affect each element of a graph.

This is sparsity detection by abstract interpretation: each operation maps the dependence of its
inputs to that of its output. An operation with no rule mixes all that it is given, so the answer
may name too much but never too little.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import add

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Second
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat, SearchsortedOp
from pytensor.tensor.math import Argmax
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from scipy import sparse

from pymc_mhext.arrays import Integers
from pymc_mhext.target.example import Example, perform, reads_shape

# An element that depends on more than this links them, which keeps the work linear in the size.
_MOST_ELEMENTS = 32
_SAME_ORDER = (Reshape, SpecifyShape, JoinDims, SplitDims, TypeCastingOp, DeepCopyOp, CheckAndRaise)
_REARRANGING = (DimShuffle, Join, MakeVector, Split, Repeat, ExtractDiag)

type Pattern = sparse.csr_array  # From each element of a tensor, in C order, to the state's.
type Shape = tuple[int, ...]


class Dependence:
    """How some graphs depend on the elements ``span`` of the state.

    ``patterns`` has each graph that depends on them at all, and ``linked`` each that has an
    element which depends on many.
    """

    def __init__(self, example: Example, graphs: Sequence[Variable], span: slice) -> None:
        self._example = example
        size, own = example.size(example.state), np.arange(span.start, span.stop)
        source = sparse.csr_array((np.ones(len(own), bool), (own, own)), shape=(size, size))
        self.patterns: dict[Variable, Pattern] = {example.state: source}
        self.linked: set[Variable] = set()
        self._walk(toposort(graphs))

    def _walk(self, nodes: Iterable[Apply]) -> None:
        for node in nodes:
            if reads_shape(node):
                continue
            if not self.linked.isdisjoint(node.inputs):
                self.linked.update(node.outputs)
            elif not any(given in self.patterns for given in node.inputs):
                continue
            elif isinstance(node.op, OpFromGraph):
                inner = inline_ofg_node(node)
                self._walk(toposort(inner, blockers=node.inputs))
                for output, same in zip(node.outputs, inner, strict=True):
                    if same in self.linked:
                        self.linked.add(output)
                    elif same in self.patterns:
                        self.patterns[output] = self.patterns[same]
            else:
                for output in node.outputs:
                    self._follow(node, output)

    def _follow(self, node: Apply, output: Variable) -> None:
        try:
            parts = {id(part): part for part in self._parts(node, output) if part.nnz}
            if parts:
                self.patterns[output] = _narrow(reduce(add, parts.values()))
        except _Linked:
            self.linked.add(output)

    def _parts(self, node: Apply, output: Variable) -> Iterator[Pattern]:
        """What the output inherits from each input."""
        op, example = node.op, self._example
        for position, given in enumerate(node.inputs):
            if (pattern := self.patterns.get(given)) is None:
                continue
            shape = example.shape(given)
            if isinstance(op, Elemwise) or (isinstance(op, Alloc) and position == 0):
                if position or not isinstance(getattr(op, "scalar_op", None), Second):
                    yield _broadcast(pattern, shape, example.shape(output))
            elif (isinstance(op, SearchsortedOp) and position == 1) or (
                isinstance(op, _SAME_ORDER) and position == 0
            ):
                yield pattern
            elif isinstance(op, _REARRANGING) and self._moves_as_data(node, position):
                yield _take(pattern, self._rearrange(node, position)[output.index])
            elif isinstance(op, CAReduce | Argmax):
                yield _merge(pattern, shape, op.axis)
            elif isinstance(op, CumOp) and op.axis is not None:
                yield _mix(pattern, shape, [op.axis])
            elif isinstance(op, Subtensor | AdvancedSubtensor) and self._has_fixed_shape(node):
                yield self._index(node, position)
            elif isinstance(op, IncSubtensor | AdvancedIncSubtensor) and self._has_fixed_shape(
                node
            ):
                yield self._update(node, position)
            elif _is_product(node):
                yield self._multiply(node, position)
            else:
                yield self._by_batch(node, position, output)

    def _moves_as_data(self, node: Apply, position: int) -> bool:
        fixed = not any(map(self._example.varies, node.inputs[1:]))
        return isinstance(node.op, Join | MakeVector) or (not position and fixed)

    def _rearrange(self, node: Apply, position: int) -> list[Integers]:
        """Run the operation on the input's numbering, which shows where each element goes."""
        example = self._example
        if isinstance(node.op, Join | MakeVector):
            inputs = [np.full(example.shape(given), -1) for given in node.inputs]
        else:
            inputs = [np.empty(0), *map(example.value, node.inputs[1:])]
        inputs[position] = _numbering(example.shape(node.inputs[position]))
        if isinstance(node.op, MakeVector):  # It would cast the numbers to its own type.
            return [np.array(inputs)]
        if isinstance(node.op, Join):
            return [np.concatenate(inputs, axis=node.op.axis)]
        return perform(node, inputs)

    def _has_fixed_shape(self, node: Apply) -> bool:
        """Whether no slice or mask depends on the state."""
        others = set(range(_first_index(node), len(node.inputs))) - set(_index_axes(node))
        return not any(self._example.varies(node.inputs[position]) for position in others)

    def _varying_axes(self, node: Apply) -> dict[int, int]:
        """An index that varies may pick any element along its axis, and is itself an influence."""
        return {p: a for p, a in _index_axes(node).items() if self._example.varies(node.inputs[p])}

    def _pick(self, node: Apply, numbers: Integers | None = None, position: int = 0) -> Integers:
        """For each element that the indices pick, its entry in ``numbers``, or else its place in
        the index at ``position``. An index that varies counts as zero.
        """
        example, axes, first = self._example, self._varying_axes(node), _first_index(node)
        shape = list(example.shape(node.inputs[0]))
        values = [
            np.zeros(example.shape(index), int) if p in axes else example.value(index)
            for p, index in enumerate(node.inputs[first:], first)
        ]
        if numbers is None:
            axis, index = axes[position], node.inputs[position]
            values[position - first] = _numbering(example.shape(index))
            shape[axis] = example.size(index)
            numbers = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
        return np.broadcast_to(numbers, shape)[unflatten_index_variables(values, node.op.idx_list)]

    def _index(self, node: Apply, position: int) -> Pattern:
        pattern, shape = self.patterns[node.inputs[position]], self._example.shape(node.inputs[0])
        if position:
            return _take(pattern, self._pick(node, position=position))
        axes = list(self._varying_axes(node).values())
        return _take(_merge(pattern, shape, axes), self._pick(node, _numbering(_kept(shape, axes))))

    def _update(self, node: Apply, position: int) -> Pattern:
        given, shape = node.inputs[position], self._example.shape(node.inputs[0])
        axes, numbers = list(self._varying_axes(node).values()), _numbering(shape)
        targets = self._pick(node, numbers)
        if position == 0:
            if node.op.set_instead_of_inc and not axes:
                numbers.flat[targets] = -1
            return _take(self.patterns[given], numbers)
        if position == 1:
            sources = np.broadcast_to(_numbering(self._example.shape(given)), np.shape(targets))
        else:
            sources = self._pick(node, position=position)
        return _mix(_scatter(self.patterns[given], sources, targets, numbers.size), shape, axes)

    def _multiply(self, node: Apply, position: int) -> Pattern:
        """A product of matrices, in which a constant zero passes nothing on."""
        example, other = self._example, node.inputs[1 - position]
        pattern, shape = self.patterns[node.inputs[position]], example.shape(node.inputs[position])
        if not example.varies(other):
            nonzero = example.value(other) != 0
            if nonzero.sum() < example.size(other):
                nonzero, same = sparse.csr_array(nonzero), sparse.eye_array(shape[position])
                links = sparse.kron(nonzero, same) if position else sparse.kron(same, nonzero.T)
                return sparse.csr_array(links, dtype=bool) @ pattern
        merged = (1, shape[1]) if position else (shape[0], 1)
        pattern = _merge(pattern, shape, [1 - position])
        return _broadcast(pattern, merged, example.shape(node.outputs[0]))

    def _by_batch(self, node: Apply, position: int, output: Variable) -> Pattern:
        """Anything may be mixed, except along the batch axes of a vectorised operation."""
        example, given = self._example, node.inputs[position]
        batch = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
        shape = example.shape(given)
        pattern = _merge(self.patterns[given], shape, range(batch, len(shape)))
        result = example.shape(output)
        return _broadcast(pattern, shape[:batch] + (1,) * (len(result) - batch), result)


def _index_axes(node: Apply) -> dict[int, int]:
    """For each input of an indexing node that is an integer index, the axis that it picks from."""
    axes, axis, first = {}, 0, _first_index(node)
    for entry in node.op.idx_list:
        if isinstance(entry, slice):
            axis += 1
        elif (index := node.inputs[first + entry]).type.dtype == "bool":
            axis += index.type.ndim
        else:
            axes[first + entry], axis = axis, axis + 1
    return axes


def _first_index(node: Apply) -> int:
    return 2 if isinstance(node.op, IncSubtensor | AdvancedIncSubtensor) else 1


class _Linked(Exception):
    """An element depends on too many others."""


def _narrow(pattern: Pattern) -> Pattern:
    if np.diff(pattern.indptr).max(initial=0) > _MOST_ELEMENTS:
        raise _Linked
    return pattern


def _is_product(node: Apply) -> bool:
    name = type(getattr(node.op, "core_op", node.op)).__name__
    return name in ("Dot", "StructuredDot") and all(given.type.ndim == 2 for given in node.inputs)


def _numbering(shape: Sequence[int]) -> Integers:
    return np.arange(math.prod(shape)).reshape(shape)


def _take(pattern: Pattern, sources: Integers) -> Pattern:
    """The pattern of a tensor whose elements are copies of these. -1 is a copy of none."""
    sources = np.ravel(sources)
    if np.array_equal(sources, np.arange(pattern.shape[0])):
        return pattern
    copies = np.flatnonzero(sources >= 0)
    if len(copies) == len(sources):
        return pattern[sources]
    return _scatter(pattern, sources[copies], copies, len(sources))


def _scatter(pattern: Pattern, sources: Integers, targets: Integers, size: int) -> Pattern:
    links = (np.ones(np.size(sources), bool), (np.ravel(targets), np.ravel(sources)))
    return _narrow(sparse.csr_array(links, shape=(size, pattern.shape[0])) @ pattern)


def _broadcast(pattern: Pattern, shape: Shape, result: Shape) -> Pattern:
    if shape == result:
        return pattern
    return _take(pattern, np.broadcast_to(_numbering(shape), result))


def _merge(pattern: Pattern, shape: Shape, axes: Sequence[int] | None) -> Pattern:
    """The pattern of a reduction over these axes, or over all."""
    kept = _kept(shape, range(len(shape)) if axes is None else axes)
    if math.prod(kept) == math.prod(shape):
        return pattern
    targets = np.broadcast_to(_numbering(kept), shape)
    return _scatter(pattern, _numbering(shape), targets, math.prod(kept))


def _mix(pattern: Pattern, shape: Shape, axes: Sequence[int]) -> Pattern:
    return _broadcast(_merge(pattern, shape, axes), _kept(shape, axes), shape)


def _kept(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))
