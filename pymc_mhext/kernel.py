"""The Metropolis-Hastings transition, and the loop that turns transitions into draws.

Nothing here knows the model or the proposal: both arrive as addresses of compiled routines. So the
loop is compiled once, on first use, and cached for every later model.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, njit, types

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.native.cache import cached_njit
from pymc_mhext.native.numerics import pick
from pymc_mhext.native.routine import GENERATOR, Rng, call, compiled, load, store, uniform
from pymc_mhext.stats import Column, Kind, Reason, Tally, Weight

# These allocate nothing, so Numba can skip reference counting, which would double their cost.
inner = njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)

COLUMNS = len(Column)
GAUGE = -1  # As its index, this asks a routine for the density of `y`, with no draw.
MOVE = np.dtype(
    [(name, np.int64) for name in ("address", "context", "reverse", "index", "kind", "tally_row")]
    + [(name, np.float64) for name in ("width", "narrowest", "widest", "goal", "turns", "last")]
    + [(name, np.float64) for name in ("proposed", "accepted", "distance")]
)

type Matrix = Floats
type Table = Integers
type Moves = Any  # Records of dtype MOVE.
type Tallies = Any


class Counter(IntEnum):
    """The elements of ``State.counters``."""

    TIME = 0  # Transitions since the chain began.
    POSITION = 1  # Transitions since the block began.
    CALLS = 2
    NANS = 3
    STALE = 4  # Whether the chain has moved since `values` was written.


class State(NamedTuple):
    """A chain, as the compiled code sees it."""

    size: int  # `current[:size]` is the step's to move. The model's other variables follow.
    current: Floats
    candidate: Floats
    density: Floats  # Log density and log Jacobian at `current`, never evaluated twice.
    stages: Table  # Routines whose sum is the log density, cheapest first.
    first_costly: int
    moves: Moves
    shares: Matrix  # Cumulative probabilities of the moves, out of a trap and in one; or none.
    gauge: Table  # The routine that tells a trap, if any: see `move.Trap`.
    trap_level: float
    schedule: Integers  # The order of the moves, if they have no shares.
    rng: Rng
    noise: Rng  # For a likelihood that draws random numbers.
    counters: Integers
    nan_example: Floats
    inverse_scale: Floats  # Standardises the distance moved.
    converters: Table  # Routines from PyMC's values to the state and back, unless the same.
    given: Floats  # PyMC's values, as it handed them over.
    values: Floats  # PyMC's values for `current`.
    steps: int  # Transitions in a draw.
    log: Matrix  # A row for each transition: the columns, the current state and the candidate.
    draw_states: Matrix
    draw_values: Matrix
    draw_scalars: Matrix  # Acceptance, and the last Hastings term.
    draw_tallies: Tallies
    draw_weights: Matrix


_COMPILED_TYPES = {
    int: types.int64,
    float: types.float64,
    Floats: types.float64[::1],
    Integers: types.int64[::1],
    Matrix: types.float64[:, ::1],
    Table: types.int64[:, ::1],
    Moves: from_dtype(MOVE)[::1],
    Tallies: types.float32[:, :, ::1],
    Rng: GENERATOR,
}
_STATE = types.NamedTuple([_COMPILED_TYPES[kind] for kind in State.__annotations__.values()], State)


@inner
def transition(chain: State, log: Floats) -> tuple[int, float]:
    """Propose, then accept or reject. Fills ``log``, and returns the move and its own density."""
    x, y = chain.current, chain.candidate
    logp_x, log_jacobian_x = chain.density[0], chain.density[1]
    trapped = _is_trap(chain, x, logp_x + log_jacobian_x)
    choice = _choose_move(chain, trapped)
    move = chain.moves[choice]
    _copy(x, y, chain.size)
    forward, reverse = call(move.address, move.context, x, y, chain.rng, move.index, move.width)
    u = uniform(chain.rng)

    same = _equal(x, y, chain.size)
    logp_y, log_jacobian_y = (logp_x, log_jacobian_x) if same else _evaluate(chain, y)
    if move.reverse and math.isfinite(logp_y):
        reverse = call(move.reverse, move.context, y, x, chain.rng, move.index, move.width)[0]
    if math.isfinite(logp_y) and _is_trap(chain, y, logp_y + log_jacobian_y) != trapped:
        reverse += math.log(_share(chain, not trapped, choice) / _share(chain, trapped, choice))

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
    _copy(x, log[COLUMNS:], chain.size)
    _copy(y, log[COLUMNS + chain.size :], chain.size)

    if reason == Reason.ACCEPTED:
        _copy(y, x, chain.size)
        chain.density[0], chain.density[1] = logp_y, log_jacobian_y
    return choice, forward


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


class Loop:
    """A state that was converted for compiled code once, since each conversion takes 20 µs."""

    def __init__(self, state: State) -> None:
        self._alive = (state, np.empty(16 * len(state), dtype=np.int64))
        # Called by its signature, since finding the state's type would take a millisecond.
        _store.compile((types.int64, _STATE))(address := self._alive[1].ctypes.data, state)
        self.advance: Callable[[int, bool], bool] = partial(_advance, address)


@compiled
def _store(address: int, state: State) -> None:
    store(address, state)


@cached_njit(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
def _advance(address: int, transitions: int, new_block: bool) -> bool:
    """Make transitions, writing a draw after every ``steps``. Returns whether any was accepted."""
    chain = load(address, _STATE)
    counters, moved = chain.counters, False
    if new_block:
        counters[Counter.POSITION.value] = 0
        _take_given_point(chain)
    for _ in range(transitions):
        position = counters[Counter.POSITION.value]
        draw, substep = position // chain.steps, position % chain.steps
        log = chain.log[min(position, len(chain.log) - 1)]

        choice, logq = transition(chain, log)

        move = chain.moves[choice]
        counters[Counter.TIME.value] += 1
        counters[Counter.POSITION.value] += 1
        if log[Column.REASON.value] == Reason.ACCEPTED.value:
            counters[Counter.STALE.value] = moved = True
        _learn(chain, move, log)
        if draw < len(chain.draw_states):
            if substep == 0:
                _begin_draw(chain, draw)
            _tally(chain, draw, move, log, logq)
            if substep == chain.steps - 1:
                _end_draw(chain, draw, log)
    return moved


@inner
def _choose_move(chain: State, trapped: bool) -> int:
    shares = chain.shares[int(trapped)]
    if len(shares) == 0:
        return chain.schedule[chain.counters[Counter.TIME.value] % len(chain.schedule)]
    return pick(shares, uniform(chain.rng))


@inner
def _share(chain: State, trapped: bool, choice: int) -> float:
    shares = chain.shares[int(trapped)]
    return shares[choice] - (shares[choice - 1] if choice else 0.0)


@inner
def _is_trap(chain: State, y: Floats, height: float) -> bool:
    if not len(chain.gauge):
        return False
    logq = call(chain.gauge[0, 0], chain.gauge[0, 1], chain.current, y, chain.rng, GAUGE, 0.0)[0]
    return height - logq > chain.trap_level


@inner
def _evaluate(chain: State, x: Floats) -> tuple[float, float]:
    logp, log_jacobian, stages_run = log_density(chain.stages, x, chain.noise)
    chain.counters[Counter.CALLS.value] += stages_run > chain.first_costly
    return logp, log_jacobian


@inner
def _take_given_point(chain: State) -> None:
    """Another step may have moved any variable, and then the cached density no longer holds."""
    if _equal(chain.given, chain.values, len(chain.given)):
        return
    _copy(chain.given, chain.values, len(chain.given))
    _convert(chain, np.int64(0), chain.given, chain.current)
    _copy(chain.current, chain.candidate, len(chain.current))
    chain.density[0], chain.density[1] = _evaluate(chain, chain.current)


@inner
def _convert(chain: State, way: int, source: Floats, result: Floats) -> None:
    if len(chain.converters):
        call(chain.converters[way, 0], chain.converters[way, 1], source, result, chain.rng, 0, 0.0)
    else:
        _copy(source, result, len(source))


@inner
def _learn(chain: State, move: Any, log: Floats) -> None:
    """Keep the move's totals, and while it has a goal, steer its width to that acceptance."""
    reason = log[Column.REASON.value]
    if reason == Reason.SAME_STATE.value:
        return
    accepted = reason == Reason.ACCEPTED.value
    move.proposed += 1
    move.accepted += accepted
    if reason == Reason.NAN_DENSITY.value:
        chain.counters[Counter.NANS.value] += 1
        _copy(chain.candidate, chain.nan_example, len(chain.candidate))
    if accepted:
        for i in range(len(chain.inverse_scale)):
            move.distance += ((chain.current[i] - log[COLUMNS + i]) * chain.inverse_scale[i]) ** 2
    if move.goal > 0:
        # Kesten's rule: the gain falls only when the outcome flips, so a far goal is found fast.
        move.turns += accepted != move.last
        move.last = accepted
        width = move.width * math.exp((accepted - move.goal) * (1 + move.turns) ** -0.65)
        move.width = min(max(width, move.narrowest), move.widest)


@inner
def _begin_draw(chain: State, draw: int) -> None:
    tallies, weights = chain.draw_tallies[draw], chain.draw_weights[draw]
    for row in range(len(tallies)):
        for column in (Tally.PROPOSED.value, Tally.ACCEPTED.value, Tally.NAN.value):
            tallies[row, column] = 0
    weights[Weight.COUNT.value] = weights[Weight.LOGQ_OF_LARGEST.value] = 0
    weights[Weight.LOG_SUM.value] = weights[Weight.LOG_LARGEST.value] = -np.inf


@inner
def _tally(chain: State, draw: int, move: Any, log: Floats, logq: float) -> None:
    reason = log[Column.REASON.value]
    tally, weights = chain.draw_tallies[draw, move.tally_row], chain.draw_weights[draw]
    tally[Tally.PROPOSED.value] += reason != Reason.SAME_STATE.value
    tally[Tally.ACCEPTED.value] += reason == Reason.ACCEPTED.value
    tally[Tally.NAN.value] += reason == Reason.NAN_DENSITY.value
    if move.kind != Kind.INDEPENDENCE.value:
        return
    weights[Weight.COUNT.value] += 1
    log_weight = log[Column.LOGP_CANDIDATE.value] - log[Column.LOGQ_FORWARD.value]
    if math.isfinite(log_weight):
        total = weights[Weight.LOG_SUM.value]
        larger, gap = max(total, log_weight), abs(total - log_weight)
        weights[Weight.LOG_SUM.value] = larger + math.log1p(math.exp(-gap))
        if log_weight > weights[Weight.LOG_LARGEST.value]:
            weights[Weight.LOG_LARGEST.value] = log_weight
            weights[Weight.LOGQ_OF_LARGEST.value] = logq


@inner
def _end_draw(chain: State, draw: int, log: Floats) -> None:
    if chain.counters[Counter.STALE.value]:
        _convert(chain, np.int64(1), chain.current, chain.values)
        _copy(chain.values, chain.given, len(chain.values))
        chain.counters[Counter.STALE.value] = False
    _copy(chain.current, chain.draw_states[draw], chain.size)
    _copy(chain.values, chain.draw_values[draw], chain.draw_values.shape[1])
    tallies, proposed, accepted = chain.draw_tallies[draw], 0.0, 0.0
    for row in range(len(tallies)):
        proposed += tallies[row, Tally.PROPOSED.value]
        accepted += tallies[row, Tally.ACCEPTED.value]
    chain.draw_scalars[draw, 0] = accepted / proposed
    chain.draw_scalars[draw, 1] = log[Column.LOG_HASTINGS.value]


@inner
def _copy(source: Floats, destination: Floats, count: int) -> None:
    for i in range(count):
        destination[i] = source[i]


@inner
def _equal(a: Floats, b: Floats, count: int) -> bool:
    for i in range(count):  # noqa: SIM110 (Numba compiles no generator expressions.)
        if a[i] != b[i]:
            return False
    return True
