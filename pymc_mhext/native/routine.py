"""Calling compiled functions by address, so that one cached loop serves every model.

A *routine* is a Numba function ``(x, y, context, rng, index, width) -> (float, float)``.
``context`` is the address of a table that locates the routine's own arrays. This is the only
module that relies on Numba's internals.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.random.generator_core import next_double

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.native.cache import cached_njit

type Rng = np.random.Generator
type Pair = tuple[float, float]

_VECTOR = types.float64[::1]
_PAIR = types.UniTuple(types.float64, 2)
GENERATOR = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_ARGUMENTS = (_VECTOR, _VECTOR, types.int64, GENERATOR, types.int64, types.float64)
_addresses: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_TABLE_WIDTH = 4  # An address and up to three lengths.

# A routine is only ever called by address, so the wrappers for Python and C would be wasted work.
routine = cached_njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
compiled = cached_njit(error_model="numpy", no_cfunc_wrapper=True)


class Routine:
    """A compiled function bound to its arrays, which stay alive as long as it does.

    Addresses mean nothing in another process, so a routine is never pickled.
    """

    def __init__(self, function: Any, arrays: Sequence[np.ndarray] = (), keep: Any = None) -> None:
        self._alive = (function, arrays, keep)
        self._table = np.zeros((len(arrays), _TABLE_WIDTH), dtype=np.int64)
        for row, array in zip(self._table, arrays, strict=True):
            assert array.flags.c_contiguous
            lengths = array.shape[: _TABLE_WIDTH - 1]
            row[: 1 + len(lengths)] = (array.ctypes.data, *lengths)
        if function not in _addresses:
            function.compile(_ARGUMENTS)
            result = function.overloads[_ARGUMENTS]
            assert result.signature.return_type == _PAIR
            _addresses[function] = result.library.get_pointer_to_function(
                result.fndesc.llvm_func_name
            )
        self.address = _addresses[function]
        self.context = self._table.ctypes.data

    def __reduce__(self) -> Any:
        raise TypeError("A compiled routine cannot be pickled: build it again in the new process.")

    def over_rows(self, xs: Floats, ys: Floats, rng: Rng) -> Floats:
        """Call the routine on each pair of rows, and return the pairs of results."""
        results = np.empty((len(xs), 2))
        _over_rows(self.address, self.context, xs, ys, rng, results)
        return results


def python_routine(function: Callable[[Floats, Floats, Rng], Pair]) -> Routine:
    """Let compiled code call ``function(x, y, rng)``. Its exceptions reach the caller."""
    return Routine(_python_routine, [np.array([id(function)])], keep=function)


def addresses(routines: Sequence[Routine]) -> Integers:
    """One row of address and context for each routine."""
    return np.array([(r.address, r.context) for r in routines], dtype=np.int64).reshape(-1, 2)


@intrinsic
def call(typing: Any, address: Any, context: Any, x: Any, y: Any, rng: Any, i: Any, w: Any) -> Any:
    """Call the routine at an address by Numba's own convention, which carries exceptions."""

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, context, x, y, *rest = values
        convention = target.call_conv
        kind = convention.get_function_type(_PAIR, _ARGUMENTS)
        function = builder.inttoptr(address, kind.as_pointer())
        arguments = (x, y, context, *rest)
        status, result = convention.call_function(builder, function, _PAIR, _ARGUMENTS, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    integer = types.int64
    return _PAIR(integer, integer, _VECTOR, _VECTOR, GENERATOR, integer, types.float64), generate


@intrinsic
def call_python(typing: Any, address: Any, arguments: Any, returns: Any) -> Any:
    """Call the Python object whose ``id`` is given, with none of ``objmode``'s compile time."""
    result_type = returns.instance_type

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        python = target.get_python_api(builder)
        lock = python.gil_ensure()

        def leave_if(failed: Any) -> None:
            with cgutils.if_unlikely(builder, failed):
                python.gil_release(lock)
                target.call_conv.return_exc(builder)

        target.nrt.incref(builder, arguments, values[1])  # Boxing steals a reference.
        boxed = python.from_native_value(arguments, values[1], target.get_env_manager(builder))
        result = python.call(builder.inttoptr(values[0], python.pyobj), boxed)
        python.decref(boxed)
        leave_if(cgutils.is_null(builder, result))
        native = python.to_native_value(result_type, result)
        python.decref(result)
        leave_if(native.is_error)
        python.gil_release(lock)
        return native.value

    return result_type(types.int64, arguments, returns), generate


@intrinsic
def keep_callees_private(typing: Any) -> Any:
    """Make the enclosing function round alike whether it was just compiled or loaded from cache.

    It holds copies of its callees, optimised anew, but would call the originals if the process had
    them. Under ``fastmath`` the two differ in the last bit, and then so does a seeded run.
    """

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        library = target.active_code_library
        optimise = library._optimize_final_module

        def optimise_and_hide() -> None:
            optimise()
            for function in library._final_module.functions:
                if function.linkage.name == "linkonce_odr":
                    function.linkage = "internal"

        library._optimize_final_module = optimise_and_hide
        return target.get_dummy_value()

    return types.none(), generate


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    """View an integer as a pointer."""

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic
def stream_address(typing: Any, bit_generator: Any) -> Any:
    """Where a bit generator keeps its state, which tells it from a copy."""

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.create_struct_proxy(bit_generator)(target, builder, values[0]).state

    return types.uintp(bit_generator), generate


@intrinsic
def _table_entry(typing: Any, context: Any, row: Any, column: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        context, row, column = values
        table = builder.inttoptr(context, context.type.as_pointer())
        offset = builder.add(builder.mul(row, row.type(_TABLE_WIDTH)), column)
        return builder.load(builder.gep(table, [offset]))

    return types.int64(types.int64, types.int64, types.int64), generate


@njit(inline="always")
def locate(context: int, row: int) -> Any:
    """A pointer to the routine's array number ``row``."""
    return pointer(_table_entry(context, row, 0))


@njit(inline="always")
def vector(context: int, row: int) -> Floats:
    """The routine's array number ``row``, as a vector."""
    return carray(locate(context, row), _table_entry(context, row, 1), np.float64)


@njit(inline="always")
def matrix(context: int, row: int) -> Floats:
    """The routine's array number ``row``, as a matrix."""
    shape = (_table_entry(context, row, 1), _table_entry(context, row, 2))
    return carray(locate(context, row), shape, np.float64)


@njit(inline="always")
def integer_table(context: int, row: int) -> Integers:
    """The routine's array number ``row``, as a matrix of integers."""
    shape = (_table_entry(context, row, 1), _table_entry(context, row, 2))
    return carray(locate(context, row), shape, np.int64)


@njit(inline="always")
def uniform(rng: Rng) -> float:
    """The draw that ``rng.random()`` gives, at a fraction of its compile time."""
    return next_double(rng.bit_generator)


@intrinsic
def store(typing: Any, address: Any, value: Any) -> Any:
    """Keep a tuple at an address, in compiled form. Python must keep its members alive."""

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        packed = values[1]
        for position, member in enumerate(value):
            if isinstance(member, types.Array) or member == GENERATOR:
                # With no owner of its own, a member needs no reference counting.
                owner = target.data_model_manager[member].get_field_position("meminfo")
                packed = builder.insert_value(packed, cgutils.voidptr_t(None), [position, owner])
        builder.store(packed, builder.inttoptr(values[0], packed.type.as_pointer()))
        return target.get_dummy_value()

    return types.none(types.int64, value), generate


@intrinsic
def load(typing: Any, address: Any, kind: Any) -> Any:
    """The tuple of this type that was stored at an address."""

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer_type = target.get_value_type(kind.instance_type).as_pointer()
        return builder.load(builder.inttoptr(values[0], pointer_type))

    return kind.instance_type(types.int64, kind), generate


@routine
def _python_routine(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    return call_python(carray(locate(context, 0), 1, np.int64)[0], (x, y, rng), _PAIR)


@cached_njit(nogil=True, no_cfunc_wrapper=True)
def _over_rows(address: int, context: int, xs: Floats, ys: Floats, rng: Rng, out: Floats) -> None:
    for row in range(len(xs)):
        out[row, 0], out[row, 1] = call(address, context, xs[row], ys[row], rng, 0, 1.0)
