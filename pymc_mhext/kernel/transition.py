"""The Metropolis-Hastings accept rule (Hastings, 1970). Every transition of every step is here."""

import math
from typing import Any

import numpy as np

from pymc_mhext.arrays import Floats, Matrix, Table
from pymc_mhext.kernel.state import (
    COLUMNS,
    LOG_JACOBIAN,
    Counter,
    Kernel,
    State,
    copy,
    equal,
    inner,
)
from pymc_mhext.native.cache import cached_njit
from pymc_mhext.native.routine import Rng, call, uniform
from pymc_mhext.stats import Column, Reason


@inner
def transition(state: State, kernel: Kernel, move: Any, step_size: float, log: Floats) -> float:
    """Propose, then accept or reject. Fills ``log``, and returns the move's own log density."""
    x, y, size = state.current, state.candidate, kernel.size
    logp_x, log_jacobian_x = state.density[0], state.density[1]
    copy(x, y, size)
    forward, reverse = call(move.address, move.context, x, y, state.rng, move.index, step_size)
    u = uniform(state.rng)

    same = equal(x, y, size)
    if not same:
        logp_y, log_jacobian_y = evaluate(state, kernel, y)
    elif forward == np.inf:
        same, logp_y, log_jacobian_y = False, -np.inf, 0.0
    else:
        logp_y, log_jacobian_y = logp_x, log_jacobian_x
    if move.reverse and math.isfinite(logp_y):
        reverse = call(move.reverse, move.context, y, x, state.rng, move.index, step_size)[0]

    # A move in a transformed space has this density on the variables' own scale.
    logq_forward = forward - log_jacobian_y
    logq_reverse = reverse - log_jacobian_x
    log_hastings = logq_reverse - logq_forward
    log_ratio = logp_y - logp_x + log_hastings

    if same:
        reason, accept_prob = Reason.SAME_STATE, 0.0  # There is no move to accept.
    elif logp_y == -np.inf:
        reason, accept_prob, log_ratio = Reason.ZERO_DENSITY, 0.0, -np.inf
    elif not (logp_y < np.inf and log_ratio < np.inf):
        reason, accept_prob = Reason.NAN_DENSITY, 0.0
    else:
        accept_prob = math.exp(min(0.0, log_ratio))
        reason = Reason.ACCEPTED if u < accept_prob else Reason.REJECTED

    row = (float(reason.value), float(move.kind), logp_x, logp_y, logq_forward, logq_reverse)
    for column, value in enumerate(row + (log_hastings, log_ratio, accept_prob, u)):  # noqa: RUF005
        log[column] = value
    log[Column.MOVE.value] = move.tally_row
    log[LOG_JACOBIAN] = log_jacobian_x
    copy(x, log[COLUMNS:], size)
    copy(y, log[COLUMNS + size :], size)

    if reason == Reason.ACCEPTED:
        copy(y, x, size)
        state.density[0], state.density[1] = logp_y, log_jacobian_y
    return forward


@inner
def evaluate(state: State, kernel: Kernel, x: Floats) -> tuple[float, float]:
    """The log density and log Jacobian, with a count of the calls that reach the likelihood."""
    logp, log_jacobian, stages_run = log_density(kernel.stages, x, state.noise)
    state.counters[Counter.CALLS.value] += stages_run > kernel.first_costly
    return logp, log_jacobian


@inner
def log_density(stages: Table, x: Floats, noise: Rng) -> tuple[float, float, int]:
    """Log density, log Jacobian and stages run. No stage runs where an earlier one gave zero."""
    logp = log_jacobian = 0.0
    for stage in range(len(stages)):
        term, jacobian = call(stages[stage, 0], stages[stage, 1], x, x, noise, 0, 0.0)
        logp += term
        log_jacobian += jacobian
        if not logp > -np.inf:
            return logp, log_jacobian if math.isfinite(log_jacobian) else 0.0, stage + 1
    return logp, log_jacobian, len(stages)


@cached_njit(nogil=True, no_cfunc_wrapper=True)
def log_densities(noise: Rng, stages: Table, xs: Matrix, out: Matrix) -> None:
    """For each row of ``xs``, fill a row of ``out`` with the results of ``log_density``."""
    for row in range(len(xs)):
        out[row, 0], out[row, 1], out[row, 2] = log_density(stages, xs[row], noise)
