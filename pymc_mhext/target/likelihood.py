"""The costly part of a log density: what is counted, journalled and sent to workers."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from pymc_mhext.arrays import Floats, Integers, Table
from pymc_mhext.kernel.transition import log_densities, log_density
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.python_ops import are_thread_safe, python_ops
from pymc_mhext.native.routine import Pair, Rng, Routine, addresses, call, routine

# For routines whose noise, if any, no chain depends on. A new generator would cost 60 µs a call.
IDLE_RNG = np.random.default_rng(0)
_one_at_a_time = threading.Lock()  # Not one for each likelihood, since two may share a solver.


class Evaluation(NamedTuple):
    """The result of one likelihood call."""

    value: float
    outputs: bytes = b""  # Its by-products, as float64.
    noise: str = ""  # The state in which it left a chain's noise generator, as JSON.


class Likelihood:
    """A sum of expressions of the state, each run only if those before it are positive.

    Each may have a vector of ``outputs`` that it computes on the way. The kernel cannot then use
    the ``routines`` itself, since they write those. It pickles as its graphs alone, so a worker
    compiles nothing else of the model.
    """

    def __init__(
        self, state: Variable, summands: Sequence[Variable], outputs: Sequence[Variable | None] = ()
    ) -> None:
        self._graphs, self.summands = (state, summands, outputs), summands
        self.parts, self.output_size = [], 0
        for summand, output in zip_longest(summands, outputs):
            self.parts.append(
                compile_graph(state, returns=[summand], writes=output, at=self.output_size)
            )
            self.output_size += 0 if output is None else output.type.shape[0]
        # As one stage, the sum is rounded alike in the kernel, in a worker and in a checkpoint.
        several = len(self.parts) > 1
        self.routines = [Routine(_sum, _Summands(addresses(self.parts)))] if several else self.parts
        self._thread_safe = are_thread_safe(python_ops(summands))
        self.draws_noise = any(isinstance(v.type, RandomType) for v in graph_inputs(summands))

    def __call__(self, state: Floats) -> float:
        """The value at a state, with fresh random numbers if it draws any."""
        return self.evaluate(state).value

    def evaluate(self, state: Floats, rng: Rng | None = None) -> Evaluation:
        """The value and the outputs. Any noise comes from ``rng``, or else is fresh."""
        rng = rng or (np.random.default_rng() if self.draws_noise else IDLE_RNG)
        outputs, value = np.empty((1, self.output_size)), 0.0
        with nullcontext() if self._thread_safe else _one_at_a_time:
            for whole in self.routines:  # One, unless the model has no likelihood.
                value += whole.over_rows(state[None].copy(), outputs, rng)[0, 0]
        return Evaluation(float(value), outputs.tobytes())

    def __reduce__(self) -> Any:
        return type(self), self._graphs


def run_stages(stages: Integers, states: Floats) -> Floats:
    """For each row, the log density, the log Jacobian and the number of stages that ran."""
    out = np.empty((len(states), 3))
    log_densities(IDLE_RNG, stages, np.ascontiguousarray(states), out)
    return out


def agree(first: float, second: float) -> bool:
    """Whether two log densities differ by no more than rounding."""
    return bool(np.isclose(first, second, rtol=1e-11, atol=1e-9, equal_nan=True))


class _Summands(NamedTuple):
    stages: Table


@routine
def _sum(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    total = 0.0
    for address, part in unpack(context, _Summands).stages:
        total += call(address, part, x, y, rng, 0, 0.0)[0]
        if not total > -np.inf:
            break
    return total, 0.0


def as_one_stage(stages: Table) -> Routine:
    """A routine for the log density and the log Jacobian of these stages together."""
    return Routine(_all_stages, _Summands(stages))


@routine
def _all_stages(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    return log_density(unpack(context, _Summands).stages, x, rng)[:2]
