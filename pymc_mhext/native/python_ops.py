"""Operations that only Python can run, inside an otherwise compiled graph."""

from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pymc.distributions.simulator import SimulatorRV
from pymc.ode import DifferentialEquation
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import applys_between
from pytensor.link.jax.ops import JAXOp
from pytensor.link.numba.dispatch import basic as dispatch
from pytensor.link.numba.dispatch.optimize.scalar_minimize import minimize_options
from pytensor.link.numba.dispatch.optimize.scalar_root import root_options
from pytensor.link.numba.dispatch.random import numba_core_rv_funcify
from pytensor.scalar.basic import ScalarType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.optimize import MinimizeScalarOp, RootScalarOp, ScipyWrapperOp
from pytensor.tensor.random.op import RandomVariableWithCoreShape
from pytensor.tensor.type import DenseTensorType

from pymc_mhext.native.cache import stamp
from pymc_mhext.native.routine import call_python

_STAMP = stamp(__file__)
# Each of these calls one PyTensor function of its own, which keeps its inputs between calls.
_SOLVERS = (DifferentialEquation, ScipyWrapperOp)
_WRAPPERS = (FromFunctionOp, JAXOp, *_SOLVERS)


def python_ops(outputs: Iterable[Variable]) -> set[Op]:
    """The operations of a density graph that run the user's own Python code."""
    return {op for node in applys_between([], list(outputs)) for op in _user_code(node.op)}


def are_thread_safe(ops: Iterable[Op]) -> bool:
    """Whether threads may run these at once, as far as the libraries' own operations go."""
    return not any(isinstance(op, _SOLVERS) for op in ops)


def _user_code(op: Op) -> set[Op]:
    if isinstance(op, Blockwise):
        return _user_code(op.core_op)
    is_foreign = type(op).__module__.partition(".")[0] not in ("pytensor", "pymc")
    if isinstance(op, _WRAPPERS) and not _has_numba_version(op):
        return {op}
    if isinstance(op, HasInnerGraph):
        return python_ops(op.inner_outputs)
    if isinstance(op, SimulatorRV) or (is_foreign and not _has_numba_version(op)):
        return {op}
    return set()


def _has_numba_version(op: Op) -> bool:
    if isinstance(op, RootScalarOp):  # Numba has only some of SciPy's methods.
        return root_options(op) is not None
    if isinstance(op, MinimizeScalarOp):
        return minimize_options(op) is not None
    registries = (dispatch.numba_funcify, dispatch.numba_funcify_and_cache_key)
    return any(r.dispatch(type(op)) is not r.dispatch(object) for r in registries)


def route_through_python(graph: FunctionGraph) -> dict[Variable, Callable[..., Any]]:
    """Replace each node that Numba cannot run by a call through a new input, a callable's ``id``.

    PyTensor's own fallback would make the whole graph uncacheable, which costs seconds a run.
    """
    callables: dict[Variable, Callable[..., Any]] = {}
    for node in graph.toposort():
        inputs, outputs, template = node.inputs, node.outputs, node
        if isinstance(node.op, RandomVariableWithCoreShape):
            [template] = node.op.fgraph.apply_nodes
            if _can_draw_in_numba(template):
                continue
            inputs, outputs = inputs[1:], outputs[1:]
            # The draw advances the generator in place, so the next generator is the same one.
            graph.replace(node.outputs[0], inputs[0])
        elif _has_numba_version(node.op):
            continue
        if all(isinstance(output.type, DenseTensorType | ScalarType) for output in outputs):
            handle = pt.lscalar()
            callables[handle] = _Perform(template, len(outputs))
            call = _CallPython().make_node(handle, inputs, outputs)
            graph.add_input(handle)
            graph.replace_all(zip(outputs, call.outputs, strict=True))
    return callables


def _can_draw_in_numba(node: Apply) -> bool:
    try:
        numba_core_rv_funcify(node.op, node)
    except NotImplementedError:
        return False
    return True


class _Perform:
    """Runs a node's ``perform``, and gives the results exactly the types that it declared."""

    def __init__(self, node: Apply, kept: int) -> None:
        self.node, self.kept = node, kept

    def __call__(self, *inputs: Any) -> tuple[np.ndarray, ...]:
        node = self.node
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        # User code may keep or change what it is given, and these are views of the chain's state.
        node.op.perform(node, [x.copy() if type(x) is np.ndarray else x for x in inputs], storage)
        results = []
        for output, [value] in zip(node.outputs[-self.kept :], storage[-self.kept :], strict=True):
            array = np.array(value, dtype=output.type.dtype, order="C")
            if value is None or not _fits(array.shape, output.type.shape):
                found = "None" if value is None else f"an array of shape {array.shape}"
                raise TypeError(f"{node.op} returned {found}, but it declares {output.type}.")
            results.append(array[()] if isinstance(output.type, ScalarType) else array)
        return tuple(results)


def _fits(shape: tuple[int, ...], declared: tuple[int | None, ...]) -> bool:
    """Compiled code trusts a declared length, and would read past the end of a shorter array."""
    return shape == declared or (
        len(shape) == len(declared)
        and all(want in (None, n) for n, want in zip(shape, declared, strict=True))
    )


class _CallPython(Op):
    __props__ = ()

    def make_node(self, handle: Variable, inputs: list[Variable], like: list[Variable]) -> Apply:
        return Apply(self, [handle, *inputs], [output.type() for output in like])

    def perform(self, *args: Any) -> None:
        raise NotImplementedError("This operation exists only in compiled graphs.")


@dispatch.register_funcify_and_cache_key(_CallPython)
def _compile_call(op: _CallPython, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    returns = numba.types.Tuple([dispatch.get_numba_type(out.type, "C") for out in node.outputs])

    def one_result(handle: Any, *inputs: Any) -> Any:
        return call_python(handle.item(), inputs, returns)[0]

    def all_results(handle: Any, *inputs: Any) -> Any:
        return call_python(handle.item(), inputs, returns)

    function = one_result if len(node.outputs) == 1 else all_results
    kinds = sha256(str(returns).encode()).hexdigest()[:16]
    return dispatch.numba_njit(function), f"{kinds}_{_STAMP}"
