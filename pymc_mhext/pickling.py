"""Pickling what the standard tools cannot: ``pytensor.wrap_py`` functions, and awkward errors."""

import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
from pytensor.compile.ops import FromFunctionOp


def dumps(value: Any) -> bytes:
    """Like ``cloudpickle.dumps``, for ``pickle.loads``."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # PyTensor pickles these by name, which fails for closures, notebooks and remote workers.
        if isinstance(value, FromFunctionOp):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def portable(error: Exception, dump: Callable[[Any], bytes]) -> Exception:
    """The error if it would survive a trip to another process, or else one that repeats it."""
    note = "In a worker:\n" + "".join(traceback.format_exception(error))
    try:
        pickle.loads(dump(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
