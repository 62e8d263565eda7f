"""The costly part of a log density: what is counted, journalled and sent to workers."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_mhext.arrays import Floats, Integers, Table
from pymc_mhext.kernel.transition import log_densities, log_density
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.python_ops import are_thread_safe, python_ops
from pymc_mhext.native.routine import Pair, Rng, Routine, addresses, routine

_one_at_a_time = threading.Lock()  # Not one for each likelihood, since two may share a solver.


class Likelihood:
    """A sum of expressions of the state, each run only if those before it are positive.

    It pickles as its graphs alone, so a worker compiles nothing else of the model.
    """

    def __init__(self, state: Variable, summands: Sequence[Variable]) -> None:
        self._graphs = (state, summands)
        self.parts = [compile_graph(state, returns=[summand]) for summand in summands]
        # As one stage, the sum is rounded alike in the kernel, in a worker and in a checkpoint.
        several = len(self.parts) > 1
        self.routines = [Routine(_sum, _Summands(addresses(self.parts)))] if several else self.parts
        self._stages = addresses(self.routines)
        self._thread_safe = are_thread_safe(python_ops(summands))

    def __call__(self, state: Floats, seed: int | None = None) -> float:
        """The value at a state. If it draws random numbers, they are fresh unless seeded."""
        with nullcontext() if self._thread_safe else _one_at_a_time:
            return float(run_stages(self._stages, state[None].copy(), seed)[0, 0])

    def __reduce__(self) -> Any:
        return type(self), self._graphs


def run_stages(stages: Integers, states: Floats, seed: int | None = None) -> Floats:
    """For each row, the log density, the log Jacobian and the number of stages that ran."""
    out = np.empty((len(states), 3))
    log_densities(np.random.default_rng(seed), stages, np.ascontiguousarray(states), out)
    return out


def agree(first: float, second: float) -> bool:
    """Whether two log densities differ by no more than rounding."""
    return bool(np.isclose(first, second, rtol=1e-11, atol=1e-9, equal_nan=True))


class _Summands(NamedTuple):
    stages: Table


@routine
def _sum(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    return log_density(unpack(context, _Summands).stages, x, rng)[0], 0.0
