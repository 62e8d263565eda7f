"""Pickling what the standard tools cannot: ``pytensor.wrap_py`` functions, and awkward errors."""

import io
import pickle
import traceback
from annotationlib import Format, get_annotations
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import cloudpickle
from pytensor.compile.ops import FromFunctionOp


def dumps(value: Any) -> bytes:
    """Like ``cloudpickle.dumps``, for ``pickle.loads``."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def send_functions_by_value(value: Any) -> None:
    """Make the next cloudpickler that meets this value treat it as ``dumps`` would."""

    def reduce_once(op: Any, protocol: int) -> Any:
        del op.__reduce_ex__
        return _by_value(op)

    pickler = _Pickler(io.BytesIO())
    pickler.dump(value)
    for op in pickler.ops:
        vars(op)["__reduce_ex__"] = partial(reduce_once, op)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.ops: list[FromFunctionOp] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FromFunctionOp):
            self.ops.append(value)
            return _by_value(value)
        if isinstance(value, FunctionType):
            _settle_annotations(value)
        return super().reducer_override(value)


def _settle_annotations(function: FunctionType) -> None:
    """cloudpickle evaluates them, and they may name what only a type checker imports."""
    try:
        get_annotations(function)
    except NameError:
        function.__annotations__ = get_annotations(function, format=Format.STRING)


def _by_value(op: FromFunctionOp) -> Any:
    # PyTensor pickles these by name, which fails for closures, notebooks and remote workers.
    state = {name: value for name, value in vars(op).items() if name != "__reduce_ex__"}
    return object.__new__, (type(op),), state


def portable(error: Exception, dump: Callable[[Any], bytes]) -> Exception:
    """The error if it would survive a trip to another process, or else one that repeats it."""
    note = "In a worker:\n" + "".join(traceback.format_exception(error))
    try:
        pickle.loads(dump(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
