"""Pickling models whose likelihood is a ``pytensor.wrap_py`` function."""

import io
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
