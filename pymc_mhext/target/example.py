"""The shapes and the constants of a graph, found without compiling it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from pymc_mhext.arrays import Floats


class Example:
    """The graphs of a state, at one value of it. Only what is asked for is computed."""

    def __init__(self, state: Variable, value: Floats) -> None:
        self.state = state
        self._values: dict[Variable, Any] = {state: value}
        self._varies: dict[Variable, bool] = {state: True}

    def varies(self, variable: Variable) -> bool:
        """Whether another state could give another value."""
        if variable not in self._varies:
            for node in toposort([variable], blockers=self._varies):
                varies = not reads_shape(node) and any(map(self._varies.get, node.inputs))
                self._varies.update(dict.fromkeys(node.outputs, varies))
        return self._varies.get(variable, False)

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """The variable's shape."""
        static = getattr(variable.type, "shape", ())
        if None not in static:
            return static
        if variable not in self._values and isinstance(producer(variable), Elemwise):
            shapes = [self.shape(given) for given in variable.owner.inputs]
            self._values[variable] = _Unread(np.broadcast_shapes(*shapes))
        known = self._values.get(variable)
        return np.shape(self.value(variable) if known is None else known)

    def size(self, variable: Variable) -> int:
        """How many elements the variable has."""
        return int(np.prod(self.shape(variable)))

    def value(self, variable: Variable) -> Any:
        """The variable's value."""
        if variable.owner is None and variable is not self.state:
            return variable.data if isinstance(variable, Constant) else variable.get_value()
        if isinstance(self._values.get(variable, _Unread(())), _Unread):
            node = variable.owner
            if reads_shape(node):
                values = perform(node, [np.broadcast_to(0, self.shape(node.inputs[0]))])
            elif isinstance(node.op, OpFromGraph):
                values = [self.value(output) for output in inline_ofg_node(node)]
            else:
                values = perform(node, [self.value(given) for given in node.inputs])
            self._values.update(zip(node.outputs, values, strict=True))
        return self._values[variable]


class _Unread:
    """A value of which only the shape has been needed."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape


def perform(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Run one node in Python."""
    outputs: list[list[Any]] = [[None] for _ in node.outputs]
    with np.errstate(all="ignore"):
        node.op.perform(node, list(inputs), outputs)
    return [value for [value] in outputs]


def producer(variable: Variable) -> Any:
    """The operation that made a variable, or None."""
    return variable.owner.op if variable.owner else None


def reads_shape(node: Apply) -> bool:
    """Whether a node looks only at the shape of its input."""
    return isinstance(node.op, Shape | Shape_i)
