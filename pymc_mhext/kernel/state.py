"""A chain as compiled code sees it: what changes, what is fixed, and where results go."""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import njit

from pymc_mhext.arrays import Floats, Integers, Matrix, Table
from pymc_mhext.native.packing import Rng
from pymc_mhext.stats import Column

# The kernel allocates nothing, so Numba can skip reference counting, which would double its cost.
inner = njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)

COLUMNS = len(Column)
AT_RANDOM = -1
LOG_JACOBIAN = Column.STEP_ORDER.value  # The kernel logs the state's here, until the step writes.
# A `Move`, with its routines as addresses, and its rows in the tallies and in `State.jumps`.
MOVE = np.dtype(
    [(name, np.int64) for name in ("address", "context", "reverse", "tally_row", "jump_row")]
    + [(name, np.int64) for name in ("index", "kind", "multiscale", "units")]
    + [(name, np.float64) for name in ("step_size", "min_step_size", "max_step_size")]
    + [(name, np.float64) for name in ("target_accept", "sign_changes", "last_outcome")]
    + [(name, np.float64) for name in ("chosen", "proposed", "accepted", "squared_jump")]
)

type Moves = Annotated[Any, MOVE, 1]
type Tallies = Annotated[Any, np.float32, 3]


class Counter(IntEnum):
    """The elements of ``State.counters``."""

    TIME = 0  # Transitions since the chain began.
    POSITION = 1  # Transitions since the block began.
    CALLS = 2
    NANS = 3
    STALE = 4  # Whether the chain has moved since `values` was written.


class UnitRecords(NamedTuple):
    """What a move's ``units`` is the address of, unless it is zero."""

    records: Moves


class State(NamedTuple):
    """Everything that transitions change. Its arrays are written in place."""

    current: Floats  # The step's own variables, and then the model's others.
    candidate: Floats
    density: Floats  # Log density and log Jacobian at `current`, never evaluated twice.
    given: Floats  # PyMC's values, as it handed them over.
    values: Floats  # PyMC's values for `current`.
    nan_example: Floats
    counters: Integers
    moves: Moves
    jumps: Matrix  # For each joint move, its squared jumps in each element and in the log density.
    rng: Rng
    noise: Rng  # For a likelihood that draws random numbers.


class Kernel(NamedTuple):
    """What stays fixed while the loop runs."""

    size: int  # How many elements are the step's to move.
    stages: Table  # Routines whose sum is the log density, cheapest first.
    first_costly: int
    order: Integers  # In which the moves take turns. For each `AT_RANDOM` in it, one is picked
    cumulative_probs: Floats  # by these.
    inverse_scale: Floats  # Standardises the jumps in each element, and in the log density.
    converters: Table  # Routines from PyMC's values to the state and back, unless the same.
    steps: int  # Transitions in a draw.


class Buffers(NamedTuple):
    """Where the loop writes. All but the first have a row for each draw."""

    log: Matrix  # A row for each transition: the columns, the current state and the candidate.
    states: Matrix
    values: Matrix
    scalars: Matrix  # Acceptance, and the last Hastings term.
    tallies: Tallies
    weights: Matrix


@inner
def copy(source: Floats, destination: Floats, count: int) -> None:
    for i in range(count):
        destination[i] = source[i]


@inner
def equal(a: Floats, b: Floats, count: int) -> bool:
    for i in range(count):  # noqa: SIM110 (Numba compiles no generator expressions.)
        if a[i] != b[i]:
            return False
    return True
