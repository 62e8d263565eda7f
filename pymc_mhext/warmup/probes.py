"""The prior and the likelihood at many states, each of which differs from one in a few elements."""

from collections.abc import Callable

import numpy as np

from pymc_mhext.approximation.parabolas import fit_normals
from pymc_mhext.arrays import Floats, Integers

type LogDensity = Callable[[Floats], Floats]
type Change = tuple[Integers, Floats]  # For each state, an element and its new value.

_BATCH_NUMBERS = 2**16  # Larger batches fall out of the processor's cache.


def probe(log_density: LogDensity, state: Floats, *changes: Change) -> Floats:
    """The log density after each set of changes, which broadcast. It is finite, or else -inf."""
    arrays = np.broadcast_arrays(*(array for change in changes for array in change))
    flat, batch = [array.ravel() for array in arrays], max(1, _BATCH_NUMBERS // len(state))
    logps = np.empty(arrays[0].size)
    for first in range(0, len(logps), batch):
        part = slice(first, first + batch)
        rows = np.tile(state, (len(logps[part]), 1))
        for elements, values in zip(flat[::2], flat[1::2], strict=True):
            rows[np.arange(len(rows)), elements[part]] = values[part]
        logps[part] = log_density(rows)
    return np.where(logps < np.inf, logps, -np.inf).reshape(arrays[0].shape)


def normals_along(
    log_density: LogDensity, state: Floats, first: Change, elements: Integers, widths: Floats
) -> tuple[Floats, Floats]:
    """The mode and standard deviation along each element, after its own ``first`` change."""

    def logp(which: Integers, values: Floats) -> Floats:
        changes = (first[0][which], first[1][which]), (elements[which], values)
        return probe(log_density, state, *changes)

    return fit_normals(logp, state[elements], widths)
