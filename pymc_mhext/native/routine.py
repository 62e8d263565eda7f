"""Calling compiled functions by address, so that one cached loop serves every model.

A *routine* is a Numba function ``(x, y, context, rng, index, step_size) -> (float, float)``.
``context`` is the address of its own arrays, which it reads by name with ``unpack``.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.random.generator_core import next_double

from pymc_mhext.arrays import Floats, Integers, Table
from pymc_mhext.native.cache import cached_njit
from pymc_mhext.native.packing import GENERATOR, Packed, Rng, unpack

type Pair = tuple[float, float]

_VECTOR = types.float64[::1]
_PAIR = types.UniTuple(types.float64, 2)
_ARGUMENTS = (_VECTOR, _VECTOR, types.int64, GENERATOR, types.int64, types.float64)
_addresses: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_NO_DRAWS = np.random.default_rng(0)  # For routines that draw nothing.

# A routine is only ever called by address, so the wrappers for Python and C would be wasted work.
routine = cached_njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
compiled = cached_njit(error_model="numpy", no_cfunc_wrapper=True)


class Callee(NamedTuple):
    """A routine, as another one sees it."""

    address: int
    context: int


class Pointers(NamedTuple):
    """The addresses of objects whose types only their routine knows."""

    addresses: Integers


class Routine:
    """A compiled function bound to a ``NamedTuple`` of arrays, which live as long as it does.

    Generated code gives a plain list instead, and finds each array with ``locate``. Addresses mean
    nothing in another process, so a routine is never pickled.
    """

    packed_as = Callee

    def __init__(self, function: Any, arrays: Any = (), keep: Any = None) -> None:
        self._alive = (function, arrays, keep)
        self.data_size = 0  # How many numbers generated code reads, as a guide to its cost.
        if not hasattr(arrays, "_fields"):
            self.data_size = sum(array.size for array in arrays)
            arrays = Pointers(np.array([array.ctypes.data for array in arrays], dtype=np.int64))
        self._packed = Packed(arrays)
        if function not in _addresses:
            function.compile(_ARGUMENTS)
            result = function.overloads[_ARGUMENTS]
            assert result.signature.return_type == _PAIR
            _addresses[function] = result.library.get_pointer_to_function(
                result.fndesc.llvm_func_name
            )
        self.address = _addresses[function]
        self.context = self._packed.address

    def __reduce__(self) -> Any:
        raise TypeError("A compiled routine cannot be pickled: build it again in the new process.")

    def over_rows(
        self, xs: Floats, ys: Floats, rng: Rng = _NO_DRAWS, step_size: float = 1.0
    ) -> Floats:
        """Call the routine on each pair of rows, and return the pairs of results."""
        results = np.empty((len(xs), 2))
        _over_rows(self.address, self.context, xs, ys, rng, step_size, results)
        return results


def python_routine(function: Callable[[Floats, Floats, Rng], Pair]) -> Routine:
    """Let compiled code call ``function(x, y, rng)``. Its exceptions reach the caller."""
    return Routine(_python_routine, Pointers(np.array([id(function)])), keep=function)


def addresses(routines: Sequence[Routine]) -> Table:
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


@njit(inline="always")
def locate(context: int, row: int) -> Any:
    """A pointer to the array with this number, in a routine that was given a plain list."""
    return pointer(unpack(context, Pointers).addresses[row])


@njit(inline="always")
def run(callee: Routine, x: Floats, y: Floats, rng: Rng, index: int, step_size: float) -> Pair:
    """Call a routine that is a field of a packed tuple."""
    return call(callee.address, callee.context, x, y, rng, index, step_size)


@njit(inline="always")
def uniform(rng: Rng) -> float:
    """The draw that ``rng.random()`` gives, at a fraction of its compile time."""
    return next_double(rng.bit_generator)


@routine
def _python_routine(
    x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float
) -> Pair:
    return call_python(unpack(context, Pointers).addresses[0], (x, y, rng), _PAIR)


@cached_njit(nogil=True, no_cfunc_wrapper=True)
def _over_rows(
    address: int, context: int, xs: Floats, ys: Floats, rng: Rng, step_size: float, out: Floats
) -> None:
    for row in range(len(xs)):
        out[row, 0], out[row, 1] = call(address, context, xs[row], ys[row], rng, 0, step_size)
