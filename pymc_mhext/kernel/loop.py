"""The loop that turns transitions into draws, and keeps their statistics.

The model and the proposals arrive as addresses of compiled routines. So the loop is compiled once,
on first use, and cached for every later model.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.kernel.state import (
    COLUMNS,
    Buffers,
    Counter,
    Kernel,
    State,
    UnitRecords,
    copy,
    equal,
    inner,
)
from pymc_mhext.kernel.step_size import adapt_step_size, choose_step_size
from pymc_mhext.kernel.transition import evaluate, transition
from pymc_mhext.native.cache import cached_njit
from pymc_mhext.native.numerics import pick
from pymc_mhext.native.packing import Packed, unpack
from pymc_mhext.native.routine import call, uniform
from pymc_mhext.stats import Column, Kind, Reason, Tally, Weight

_LONGEST_JUMP = 9.0  # Squared. Without a cap, one jump into a heavy tail would outweigh all others.


class Parts(NamedTuple):
    """All that the loop needs."""

    state: State
    kernel: Kernel
    buffers: Buffers


class Loop:
    """``advance(transitions, new_block)`` runs the chain, and returns whether it moved."""

    def __init__(self, parts: Parts) -> None:
        self._packed = Packed(parts)
        self.advance: Callable[[int, bool], bool] = partial(_advance, self._packed.address)


@cached_njit(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
def _advance(address: int, transitions: int, new_block: bool) -> bool:
    state, kernel, buffers = unpack(address, Parts)
    counters, moved = state.counters, False
    if new_block:
        counters[Counter.POSITION.value] = 0
        _take_given_point(state, kernel)
    for _ in range(transitions):
        position = counters[Counter.POSITION.value]
        draw, substep = position // kernel.steps, position % kernel.steps
        log = buffers.log[min(position, len(buffers.log) - 1)]
        move = state.moves[_choose_move(state, kernel)]
        step_size, before = choose_step_size(move, state.rng), state.density[0] + state.density[1]

        logq = transition(state, kernel, move, step_size, log)

        counters[Counter.TIME.value] += 1
        counters[Counter.POSITION.value] += 1
        reason, gain = log[Column.REASON.value], state.density[0] + state.density[1] - before
        accepted = reason == Reason.ACCEPTED.value
        if accepted:
            counters[Counter.STALE.value] = moved = True
            _add_jump(state, kernel, move, log[COLUMNS:], gain)
        elif reason == Reason.NAN_DENSITY.value:
            counters[Counter.NANS.value] += 1
            copy(state.candidate, state.nan_example, len(state.candidate))
        tries, successes = _count(move, reason)
        move.chosen += 1
        move.proposed += tries
        move.accepted += successes
        if tries and move.target_accept > 0 and step_size == move.step_size:
            adapt_step_size(move, accepted, log[Column.LOG_RATIO.value])
        if draw < len(buffers.states):
            if substep == 0:
                _begin_draw(buffers, draw)
            _tally(buffers, draw, move, log, logq, tries, successes)
            if substep == kernel.steps - 1:
                _end_draw(state, kernel, buffers, draw, log)
    return moved


@inner
def _choose_move(state: State, kernel: Kernel) -> int:
    turn = state.counters[Counter.TIME.value] % len(kernel.order) if len(kernel.order) > 1 else 0
    if kernel.order[turn] >= 0:
        return kernel.order[turn]
    return pick(kernel.cumulative_probs, uniform(state.rng))


@inner
def _count(move: Any, reason: float) -> tuple[float, float]:
    """How many candidates a transition tried, and how many it accepted."""
    accepted = 1.0 * (reason == Reason.ACCEPTED.value)
    if move.units and move.kind == Kind.ELEMENT.value:  # It stands for a transition of each.
        counts = unpack(move.units, UnitRecords).records[-1]
        return counts.proposed, accepted * counts.accepted
    return 1.0 * (reason != Reason.SAME_STATE.value), accepted


@inner
def _take_given_point(state: State, kernel: Kernel) -> None:
    """Another step may have moved any variable, and then the cached density no longer holds."""
    if equal(state.given, state.values, len(state.given)):
        return
    copy(state.given, state.values, len(state.given))
    _convert(state, kernel, np.int64(0), state.given, state.current)
    copy(state.current, state.candidate, len(state.current))
    state.density[0], state.density[1] = evaluate(state, kernel, state.current)


@inner
def _convert(state: State, kernel: Kernel, way: int, source: Floats, result: Floats) -> None:
    table = kernel.converters
    if len(table):
        call(table[way, 0], table[way, 1], source, result, state.rng, 0, 0.0)
    else:
        copy(source, result, len(source))


@inner
def _add_jump(state: State, kernel: Kernel, move: Any, before: Floats, gain: float) -> None:
    """Moves that are judged by one element all write to the first row, which nobody reads."""
    jumps, total = state.jumps[move.jump_row], 0.0
    for i in range(kernel.size):
        jump = ((state.current[i] - before[i]) * kernel.inverse_scale[i]) ** 2
        jumps[i] += min(jump, _LONGEST_JUMP)
        total += jump
    jumps[kernel.size] += min((gain * kernel.inverse_scale[kernel.size]) ** 2, _LONGEST_JUMP)
    move.squared_jump += total


@inner
def _begin_draw(buffers: Buffers, draw: int) -> None:
    tallies, weights = buffers.tallies[draw], buffers.weights[draw]
    for row in range(len(tallies)):
        for column in (Tally.PROPOSED.value, Tally.ACCEPTED.value, Tally.NAN.value):
            tallies[row, column] = 0
    weights[Weight.COUNT.value] = weights[Weight.LOGQ_OF_LARGEST.value] = 0
    weights[Weight.LOG_SUM.value] = weights[Weight.LOG_LARGEST.value] = -np.inf
    weights[Weight.LOG_OF_STATE.value] = np.nan


@inner
def _tally(
    buffers: Buffers, draw: int, move: Any, log: Floats, logq: float, tries: float, successes: float
) -> None:
    reason = log[Column.REASON.value]
    tally, weights = buffers.tallies[draw, move.tally_row], buffers.weights[draw]
    tally[Tally.PROPOSED.value] += tries
    tally[Tally.ACCEPTED.value] += successes
    tally[Tally.NAN.value] += reason == Reason.NAN_DENSITY.value
    if move.kind != Kind.INDEPENDENCE.value:
        return
    weights[Weight.COUNT.value] += 1
    own = log[Column.LOGP_CURRENT.value] - log[Column.LOGQ_REVERSE.value]
    weights[Weight.LOG_OF_STATE.value] = own
    log_weight = log[Column.LOGP_CANDIDATE.value] - log[Column.LOGQ_FORWARD.value]
    if math.isfinite(log_weight):
        total = weights[Weight.LOG_SUM.value]
        larger, gap = max(total, log_weight), abs(total - log_weight)
        weights[Weight.LOG_SUM.value] = larger + math.log1p(math.exp(-gap))
        if log_weight > weights[Weight.LOG_LARGEST.value]:
            weights[Weight.LOG_LARGEST.value] = log_weight
            weights[Weight.LOGQ_OF_LARGEST.value] = logq


@inner
def _end_draw(state: State, kernel: Kernel, buffers: Buffers, draw: int, log: Floats) -> None:
    if state.counters[Counter.STALE.value]:
        _convert(state, kernel, np.int64(1), state.current, state.values)
        copy(state.values, state.given, len(state.values))
        state.counters[Counter.STALE.value] = False
    copy(state.current, buffers.states[draw], kernel.size)
    copy(state.values, buffers.values[draw], buffers.values.shape[1])
    tallies, proposed, accepted = buffers.tallies[draw], 0.0, 0.0
    for row in range(len(tallies)):
        proposed += tallies[row, Tally.PROPOSED.value]
        accepted += tallies[row, Tally.ACCEPTED.value]
    buffers.scalars[draw, 0] = accepted / proposed
    buffers.scalars[draw, 1] = log[Column.LOG_HASTINGS.value]
