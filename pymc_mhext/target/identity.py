"""Telling whether a model, or its data, is still what it was."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
import scipy.sparse
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType


def density_sources(model: pm.Model) -> list[Variable]:
    """Everything that the model's density is made from."""
    observations = [model.rvs_to_values[variable] for variable in model.observed_RVs]
    return [*model.basic_RVs, *model.potentials, *observations]


def mutable_data(graphs: Iterable[Variable]) -> list[SharedVariable]:
    """The inputs that ``pm.set_data`` can change."""
    shared = (v for v in ancestors(list(graphs)) if isinstance(v, SharedVariable))
    return [variable for variable in shared if not isinstance(variable.type, RandomType)]


def digest(values: Iterable[Any]) -> str:
    """A hash of arrays and strings that is the same in every process."""
    hasher = hashlib.sha256()
    for value in values:
        if scipy.sparse.issparse(value):
            value = np.array(scipy.sparse.find(value))
        array = np.asarray(value)
        if array.dtype != object:  # Slices and None, whose effects show elsewhere in a graph.
            hasher.update(str(array.shape).encode() + array.tobytes())
    return hasher.hexdigest()


def data_digest(data: Iterable[SharedVariable]) -> str:
    """A hash of the values that these variables hold now."""
    return digest(variable.get_value(borrow=True) for variable in data)


def model_digest(model: pm.Model) -> str:
    """A hash of the density's operations, constants and data. It depends on PyMC's version."""
    sources = density_sources(model)
    parts: list[Any] = [data_digest(mutable_data(sources))]
    for variable in ancestors(sources):
        if isinstance(variable, Constant):
            parts.append(variable.data)
        elif variable.owner:
            parts.append(type(getattr(variable.owner.op, "scalar_op", variable.owner.op)).__name__)
    return digest(parts)
