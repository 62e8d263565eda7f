"""Compiling a PyTensor graph to a routine."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import collect_default_updates
from pytensor.compile.aliasing import add_supervisor_to_fgraph
from pytensor.compile.io import In
from pytensor.compile.mode import NUMBA
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabase
from pytensor.graph.traversal import graph_inputs
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

from pymc_mhext.native.cache import stamp
from pymc_mhext.native.folding import fold
from pymc_mhext.native.indices import BOUNDS_REWRITE, raise_for_fixed_strays
from pymc_mhext.native.linear_algebra import LINEAR_ALGEBRA_REWRITE
from pymc_mhext.native.mixtures import MIXTURE_REWRITE
from pymc_mhext.native.products import PRODUCT_REWRITE, is_tall_factor
from pymc_mhext.native.python_ops import route_through_python
from pymc_mhext.native.routine import Routine, keep_callees_private, locate, stream_address
from pymc_mhext.native.vector_math import VECTOR_REWRITES

_MODE = NUMBA.including("random_make_inplace", "local_check_parameter_to_ninf_switch").register(
    LINEAR_ALGEBRA_REWRITE, BOUNDS_REWRITE, MIXTURE_REWRITE, PRODUCT_REWRITE, *VECTOR_REWRITES
)
_SMALL = 8  # Arrays up to this size may be shapes or axes, which the compiler needs to see.
_STAMP = stamp(__file__)  # Generated code does not show what it calls, or how it is compiled.


def compile_graph(
    x: Variable,
    y: Variable | None = None,
    *,
    returns: Sequence[Variable] = (),
    writes: Variable | None = None,
    at: int = 0,
) -> Routine:
    """A routine that returns up to two scalars, and may write a vector into ``y[at:]``.

    The values that ``pm.Data`` holds now are compiled in. Every random node draws from the
    routine's generator. An index that is out of range raises, unless it was given to ``confine``.
    """
    outputs = [pt.cast(scalar, "float64") for scalar in returns]
    outputs += [] if writes is None else [writes]
    scalars = len(returns)
    named = {x: "x"} if y is None else {x: "x", y: "y"}
    graph, arguments = _rewrite(named, outputs)
    callables = route_through_python(graph)
    arguments += [np.array(id(function)) for function in callables.values()]
    arguments += _lift_constants(graph)

    arrays: list[np.ndarray] = []
    for position, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray):
            view = f"locate(context, {len(arrays)}), {argument.shape}, np.{argument.dtype}"
            arguments[position] = f"carray({view})"
            arrays.append(argument)
    lines = [f"out = graph({', '.join(arguments)})"]
    if len(outputs) > scalars:
        lines += [
            f"if {at} + len(out[{scalars}]) > len(y):",
            "    raise IndexError('An expression has more elements than the variables it is for.')",
            f"for i in range(len(out[{scalars}])):",
            f"    y[{at} + i] = out[{scalars}][i]",
        ]
    for position in range(len(outputs), len(graph.outputs)):
        # A graph that drew from a copy of the generator would repeat its draws for ever.
        lines += [
            f"if stream(out[{position}].bit_generator) != stream(rng.bit_generator):",
            "    raise NotImplementedError('This distribution cannot share a random generator.')",
        ]
    pair = [f"out[{i}].item()" if i < scalars else "0.0" for i in range(2)]
    lines.append(f"return {', '.join(pair)}")
    return Routine(_link(graph, lines), arrays, keep=callables)


def _rewrite(
    named: dict[Variable, str], outputs: list[Variable]
) -> tuple[FunctionGraph, list[Any]]:
    """Optimise the graph. Also return what to pass for each input: a name or an array."""
    inputs: dict[Variable, Any] = dict(named)
    replacements = {}
    outputs = [*outputs, *collect_default_updates(outputs).values()]
    for shared in graph_inputs(outputs):
        if not isinstance(shared, SharedVariable):
            continue
        if isinstance(shared.type, RandomType):
            replacements[shared] = shared.type()
            inputs[replacements[shared]] = "rng"
            continue
        value = shared.get_value()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim == 0:
            # As an input, a new value of this scalar needs no new machine code.
            replacements[shared] = shared.type()
            inputs[replacements[shared]] = value
        else:
            replacements[shared] = shared.type.make_constant(value)
    graph = FunctionGraph(list(inputs), fold(outputs, replacements), clone=False)
    specs = [In(v, mutable=isinstance(v.type, RandomType)) for v in graph.inputs]
    add_supervisor_to_fgraph(graph, specs, accept_inplace=True)
    with pytensor.config.change_flags(mode=_MODE, traceback__limit=0):
        _rewriter(_count_rewrites(_MODE.optdb)).rewrite(graph)
    raise_for_fixed_strays(graph)
    return graph, list(inputs.values())


@lru_cache(maxsize=1)
def _rewriter(registered: int) -> Any:
    """Assembling it is slow, and needed again only when an import has registered more rewrites."""
    return _MODE.optimizer


def _count_rewrites(database: RewriteDatabase) -> int:
    members = (member for name in database._names for member in database.__db__[name])
    return sum(_count_rewrites(m) if isinstance(m, RewriteDatabase) else 1 for m in members)


def _lift_constants(graph: FunctionGraph) -> list[np.ndarray]:
    """Turn large constants into inputs, so that new data reuses the cached machine code."""
    constants = {
        variable: None
        for node in graph.toposort()
        for variable in node.inputs
        if isinstance(variable, Constant)
        and isinstance(variable.type, DenseTensorType)
        and variable.data.size > _SMALL
    }
    arrays = []
    for constant in constants:
        turned = is_tall_factor(graph, constant)
        graph.add_input(stand_in := (constant.T if turned else constant).type())
        graph.replace(constant, stand_in.T if turned else stand_in)
        arrays.append(np.array(constant.data.T if turned else constant.data, order="C"))
    return arrays


def _link(graph: FunctionGraph, lines: list[str]) -> Any:
    function, key = numba_funcify_and_cache_key(graph)
    source = "\n    ".join(["def entry(x, y, context, rng, index, width):", "private()", *lines])
    if key is not None:
        settings = f"{key}{source}{pytensor.config.numba__fastmath}{pytensor.__version__}"
        key = sha256((settings + _STAMP).encode()).hexdigest()
    # As a function of its own, the whole graph would go through LLVM twice.
    function = numba.njit(function.py_func, inline="always")
    names = {"graph": function, "carray": numba.carray, "locate": locate, "np": np}
    names |= {"stream": stream_address, "private": keep_callees_private}
    entry = compile_numba_function_src(source, "entry", globals() | names, cache_key=key)
    cache = key is not None and pytensor.config.numba__cache
    return numba.njit(entry, cache=cache, no_cpython_wrapper=True, no_cfunc_wrapper=True)
