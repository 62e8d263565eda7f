"""Handing a ``NamedTuple`` to compiled code as one address.

``Packed`` checks each field against its annotation, once, and lays the fields out as 64-bit words.
``unpack`` rebuilds the tuple inside a compiled function at no cost. The arrays are not copied.
A field may be a number, a type of ``arrays``, a generator, a routine or another such tuple.
"""

import ctypes
import struct
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

type Rng = np.random.Generator

GENERATOR = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_SIMPLE = {int: types.int64, float: types.float64, bool: types.boolean, Rng: GENERATOR}
# Numba's names for the parts of a bit generator, and NumPy's.
_GENERATOR_PARTS = {
    "state_address": "state_address",
    "state": "state",
    "fnptr_next_uint64": "next_uint64",
    "fnptr_next_uint32": "next_uint32",
    "fnptr_next_double": "next_double",
    "bit_generator": "bit_generator",
}


class Packed:
    """A tuple at ``address``. Its members stay alive as long as this does."""

    def __init__(self, value: Any) -> None:
        self.value = value
        kind = _compiled_type(value.__class__)
        self._words = np.array([*_words(value, kind, "")], dtype=np.int64)
        self.address = self._words.ctypes.data


@intrinsic
def unpack(typing: Any, address: Any, kind: Any) -> Any:
    """The tuple of this class that was packed at an address."""
    result = _compiled_type(kind.instance_class)

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.inttoptr(values[0], values[0].type.as_pointer())
        words = (builder.load(builder.gep(first, [cgutils.intp_t(i)])) for i in count())
        return _assemble(target, builder, result, words)

    return result(types.int64, kind), generate


@cache
def _compiled_type(annotation: Any) -> Any:
    if annotation in _SIMPLE:
        return _SIMPLE[annotation]
    if hasattr(annotation, "__value__"):
        dtype, rank = annotation.__value__.__metadata__
        return types.Array(from_dtype(np.dtype(dtype)), rank, "C")
    fields = getattr(annotation, "packed_as", annotation)
    members = [_compiled_type(member) for member in fields.__annotations__.values()]
    return types.NamedTuple(members, fields)


@cache
def _dtype(kind: Any) -> np.dtype:
    return kind.dtype.dtype if isinstance(kind.dtype, types.Record) else np.dtype(kind.dtype.name)


def _words(value: Any, kind: Any, name: str) -> Iterator[int]:
    if isinstance(kind, types.Array):
        fits = isinstance(value, np.ndarray) and value.flags.c_contiguous
        if not (fits and value.dtype == _dtype(kind) and value.ndim == kind.ndim):
            raise TypeError(f"{name} must be a contiguous {kind}, not {value!r:.80}.")
        yield value.ctypes.data
        yield from value.shape
    elif isinstance(kind, types.NamedTuple):
        for field, member in zip(kind.fields, kind.types, strict=True):
            yield from _words(getattr(value, field), member, field)
    elif kind is GENERATOR:
        yield from (id(value), id(value.bit_generator))
        for part in _GENERATOR_PARTS.values():
            yield ctypes.cast(getattr(value.bit_generator.ctypes, part), ctypes.c_void_p).value or 0
    else:
        yield (
            struct.unpack("q", struct.pack("d", value))[0] if kind is types.float64 else int(value)
        )


def _assemble(target: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    """The mirror of ``_words``. Nothing has an owner, so nothing needs reference counting."""
    if isinstance(kind, types.Array):
        array = target.make_array(kind)(target, builder)
        data = builder.inttoptr(next(words), array.data.type)
        shape = [next(words) for _ in range(kind.ndim)]
        strides = [cgutils.intp_t(_dtype(kind).itemsize)]
        for length in shape[:0:-1]:
            strides.insert(0, builder.mul(strides[0], length))
        sizes = {"shape": shape, "strides": strides, "itemsize": strides[-1]}
        target.populate_array(array, data=data, meminfo=None, **sizes)
        return array._getvalue()
    if isinstance(kind, types.NamedTuple):
        members = [_assemble(target, builder, member, words) for member in kind.types]
        return target.make_tuple(builder, kind, members)
    if kind is GENERATOR:
        generator = cgutils.create_struct_proxy(kind)(target, builder)
        bits_kind = target.data_model_manager[kind].get_member_fe_type("bit_generator")
        bits = cgutils.create_struct_proxy(bits_kind)(target, builder)
        for owner in generator, bits:
            owner.parent = builder.inttoptr(next(words), cgutils.voidptr_t)
        for part in _GENERATOR_PARTS:
            setattr(bits, part, next(words))
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()
    if kind is types.boolean:
        return cgutils.is_not_null(builder, next(words))
    return builder.bitcast(next(words), target.get_value_type(kind))
