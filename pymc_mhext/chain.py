"""One chain: the kernel's buffers, and the means to drive it from Python."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.evaluation.cache import EvaluationCache
from pymc_mhext.evaluation.prefetch import Prefetcher
from pymc_mhext.evaluation.progress import Progress
from pymc_mhext.kernel.loop import Loop, Parts
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.kernel.state import (
    AT_RANDOM,
    COLUMNS,
    MOVE,
    Buffers,
    Counter,
    Kernel,
    State,
    UnitRecords,
)
from pymc_mhext.kernel.transition import log_densities
from pymc_mhext.native.packing import Packed
from pymc_mhext.native.routine import Routine, addresses
from pymc_mhext.stats import Kind, Tally, Weight
from pymc_mhext.target import Target

_RESPONSE_TIME = 0.05  # Seconds in compiled code before Ctrl-C and the progress bar get a turn.
_BLOCK_NUMBERS, _BLOCK_DRAWS = 2**19, 4096  # Larger blocks fall out of the processor's cache.
_SETTINGS = ("index", "kind", "multiscale", "min_step_size", "max_step_size", "target_accept")
_ADAPTED = ("step_size", "sign_changes")
_TOTALS = ("chosen", "proposed", "accepted", "squared_jump")
_UNBUILT: Any = None


class Block(NamedTuple):
    """Consecutive draws. Each array has one row for each draw."""

    states: Floats
    values: Floats
    scalars: Floats
    tallies: np.ndarray
    weights: Floats
    log: Floats  # Empty along its second axis unless transitions are logged.


class Chain:
    """A Markov chain on a target. Its draws depend on its seed alone, never on the clock."""

    def __init__(
        self,
        target: Target,
        tallies: Sequence[MoveInfo],
        seed: np.random.SeedSequence,
        cache: EvaluationCache | None = None,
    ) -> None:
        self.target, self.layout, self.cache = target, target.layout, cache
        # The kernel has a stream to itself, which lets it be rewound and run ahead.
        self._kernel_rng, self._noise, self.rng = map(np.random.default_rng, seed.spawn(3))
        self.tallies = tallies
        length, values = self.layout.state.type.shape[0], len(self.layout.default_values)
        self.current, self._candidate, self.nan_example = np.zeros((3, length))
        self.given, self._values = np.full((2, values), np.nan)
        self.counters = np.zeros(len(Counter), dtype=np.int64)
        self.progress = Progress()
        self._density = np.zeros(2)
        self._stages = target.stages
        if cache is not None:
            cache.current = self.current
            cheap = target.stages[: target.first_costly]
            self._stages = np.vstack([cheap, addresses([cache.routine])])
        # With no likelihood, the prior is what counts as a call.
        self._first_costly = min(target.first_costly, len(target.stages) - 1)
        self.inverse_scale = np.ones(self.layout.size + 1)  # The last is the log density's.
        self._shape: tuple[int, bool] | None = None
        self.set_moves([])
        self._prefetcher: Prefetcher | None = None
        self._pace = 1  # Transitions that fit in the response time.
        self._paid: list[tuple[Floats, Floats]] | None = None
        self.noisy = False

    @property
    def calls(self) -> int:
        """How often the chain has needed the likelihood."""
        return int(self.counters[Counter.CALLS])

    @property
    def log_density(self) -> float:
        """At the current state, in the state's own space."""
        return float(self._density.sum())

    @property
    def move_probs(self) -> Floats:
        """How often each move is picked, if they are picked at random."""
        return np.diff(self._cumulative_probs, prepend=0.0)

    def evaluate(self, points: Floats) -> Floats:
        """For each row of the step's own variables, the log density and the log Jacobian."""
        return self._run_stages(self.complete(points), 0)

    def log_likelihoods(self, states: Floats) -> Floats:
        """What the likelihood alone adds at each row. It is -inf too where the prior is zero."""
        logps, allowed = np.full(len(states), -np.inf), self.target.log_prior(states) > -np.inf
        logps[allowed] = self._run_stages(states[allowed], self.target.first_costly)[:, 0]
        return logps

    def _run_stages(self, states: Floats, first: int) -> Floats:
        if self.cache is not None:
            self.cache.request(states[self.target.log_prior(states) > -np.inf])
        out, cheap = np.empty((len(states), 3)), self._first_costly - first
        done = 0
        while done < len(states):
            rows, began = slice(done, done + self._pace), time.perf_counter()
            log_densities(self._noise, self._stages[first:], states[rows], out[rows])
            self.counters[Counter.CALLS] += np.count_nonzero(out[rows, 2] > max(cheap, 0))
            done += len(out[rows])
            self._keep_pace(len(out[rows]), began)
        if self._paid is not None:
            self._paid.append((states[:, : self.layout.size], out[:, :2].sum(axis=1)))
        return out[:, :2]

    @contextmanager
    def remembering(self, wanted: bool) -> Iterator[list[tuple[Floats, Floats]]]:
        """Meanwhile, if it is wanted, list the points and log densities that ``evaluate`` sees."""
        paid: list[tuple[Floats, Floats]] = []
        self._paid = paid if wanted else None
        try:
            yield paid
        finally:
            self._paid = None

    def stand_in(self) -> Chain:
        """A chain at this one's state, whose calls are its own. ``set_density`` makes it cheap."""
        seed = np.random.SeedSequence(self.rng.integers(2**63))
        chain = Chain(self.target, self.tallies, seed)
        chain.set_position(self.given)
        return chain

    def set_density(self, density: Routine, point: Floats) -> None:
        """Sample from another density of the state, beginning at this point."""
        self._stand_in_density = density  # It must outlive the use of its address.
        self._stages, self._first_costly = addresses([density]), 0
        self.set_moves([])
        self.set_state(point, self.evaluate(point[None])[0])

    def logps(self, points: Floats) -> Floats:
        """The log density of each row in the state's own space, or -inf where it is not finite."""
        logps = self.evaluate(points).sum(axis=1)
        return np.where(np.isfinite(logps), logps, -np.inf)

    def complete(self, points: Floats) -> Floats:
        """Append the other variables' present values to each row that lacks them."""
        states = np.empty((len(points), len(self.current)))
        states[:] = self.current
        states[:, : points.shape[1]] = points
        return states

    def set_position(self, values: Floats) -> None:
        """Put the chain at PyMC's values. It cannot run until ``set_state`` gives it a density."""
        self.given[:] = self._values[:] = values
        self.current[:] = self._candidate[:] = self.layout.states_from_values(values[None])[0]

    def set_state(self, point: Floats, density: Floats) -> None:
        """Move the step's own variables to a point that ``evaluate`` has seen."""
        if not np.array_equal(point, self.current[: len(point)]):
            self.current[: len(point)] = point
            self.given[:] = self._values[:] = self.layout.values_from_states(self.current[None])[0]
        self._density[:] = density

    def sync(self, values: Floats) -> None:
        """Go to PyMC's values, where another step has left them."""
        self.given[:] = values
        self.buffers(*self._shape or (1, False))
        self.advance(0)

    def set_moves(
        self,
        moves: Sequence[Move],
        *,
        probs: Floats | None = None,
        order: Sequence[int] | None = None,
    ) -> None:
        """From now on pick among these moves: at random by ``probs``, or else in turn.

        With both, each ``AT_RANDOM`` in the order is a pick by ``probs``.
        """
        rows = {kind: [i for i, t in enumerate(self.tallies) if t.kind == kind] for kind in Kind}
        self.moves = list(moves)
        records = self._records = np.zeros(len(moves), dtype=MOVE)
        for name in (*_SETTINGS, *_ADAPTED):
            records[name] = [getattr(move, name) for move in moves]
        records["address"], records["context"] = addresses([move.routine for move in moves]).T
        records["reverse"] = [move.reverse.address if move.reverse else 0 for move in moves]
        self._units = [None if m.units is None else Packed(UnitRecords(m.units)) for m in moves]
        records["units"] = [packed.address if packed else 0 for packed in self._units]
        records["tally_row"] = [rows[move.kind][move.variant] for move in moves]
        joint = np.array([move.element < 0 for move in moves], dtype=bool)
        records["jump_row"] = joint * np.cumsum(joint)
        self._jumps = np.zeros((1 + joint.sum(), self.layout.size + 1))
        totals = np.empty(0) if probs is None else np.cumsum(probs)
        self._cumulative_probs = totals / totals[-1:]
        usual = range(len(moves)) if probs is None else [AT_RANDOM]
        self._order: Integers = np.array(usual if order is None else order, np.int64)
        # The old loop holds the addresses of the old moves, which may now be freed.
        self._shape, self._loop = None, _UNBUILT

    @property
    def joint_jumps(self) -> Floats:
        """For each move of several elements, its squared jumps in each, and in the log density."""
        return self._jumps[1:]

    def update_moves(self) -> None:
        """Bring the moves' step sizes and totals up to date."""
        names = [*_ADAPTED, *_TOTALS]
        for move, values in zip(self.moves, self._records[names].tolist(), strict=True):
            vars(move).update(zip(names, values, strict=True))

    def reset_totals(self) -> None:
        """Count acceptances afresh from here."""
        for name in _TOTALS:
            self._records[name] = 0
        self._jumps[:] = 0

    def block_size(self, steps: int, log: bool) -> int:
        """How many draws to make at once."""
        return max(1, min(self._pace // steps, len(self.buffers(steps, log).states)))

    def run(self, draws: int, steps: int, log: bool, promised: int = 0) -> Block:
        """Make at most ``block_size`` draws. The result is overwritten by the next call.

        ``promised`` further draws are sure to follow, so an executor may begin on them.
        """
        buffers = self.buffers(steps, log)
        self.advance(draws * steps, promised * steps)
        return Block(*(array[:draws] for array in buffers))

    def repeat_current_draw(self, draws: int) -> Block:
        """Up to this many draws that make no transition."""
        block = Block(*(array[:draws] for array in self.buffers(1, False)))
        block.states[:] = self.current[: self.layout.size]
        block.values[:] = self._values[: self.layout.value_size]
        block.scalars[:] = np.nan
        block.tallies[..., [Tally.PROPOSED, Tally.ACCEPTED, Tally.NAN]] = 0
        block.weights[:] = 0
        block.weights[:, [Weight.LOG_SUM, Weight.LOG_LARGEST]] = -np.inf
        block.weights[:, Weight.LOG_OF_STATE] = np.nan
        return block

    def advance(self, transitions: int, promised: int = 0) -> bool:
        """Fill the buffers from the top, starting at ``given``. Returns whether the chain moved."""
        if 2 * transitions <= self._pace and self._prefetcher is None:  # Too few to need timing.
            return self._loop.advance(transitions, True)
        moved = self._loop.advance(0, True)
        while transitions:
            count, began = min(transitions, self._pace), time.perf_counter()
            if self._prefetcher is not None:
                count = self._prefetcher.prepare(transitions, promised)
            moved |= self._loop.advance(count, False)
            self._keep_pace(count, began)
            transitions -= count
        return moved

    def snapshot(self) -> Any:
        """Everything that transitions change."""
        return [array.copy() for array in self._mutable], self._kernel_rng.bit_generator.state

    def restore(self, snapshot: Any) -> None:
        """Go back to a snapshot taken with the same moves."""
        saved, self._kernel_rng.bit_generator.state = snapshot
        for array, values in zip(self._mutable, saved, strict=True):
            array[:] = values

    def buffers(self, steps: int, log: bool) -> Block:
        """The arrays that ``advance`` fills, for draws of this many transitions."""
        if self._shape != (steps, log):
            self._allocate(steps, log)
        return self._buffers

    @property
    def _mutable(self) -> list[np.ndarray]:
        vectors = [self.current, self._candidate, self.nan_example, self.given, self._values]
        units = [move.units for move in self.moves if move.units is not None]
        return [*vectors, *units, self._density, self.counters, self._records, self._jumps]

    def _keep_pace(self, count: int, began: float) -> None:
        # A cache answers some calls at once and others slowly, so its past says nothing.
        if self.cache is None:
            fits = int(count * _RESPONSE_TIME / (time.perf_counter() - began + 1e-9))
            self._pace = max(1, min(fits, max(self._pace, 4 * count)))

    def _allocate(self, steps: int, log: bool) -> None:
        size, row = self.layout.size, COLUMNS + 2 * self.layout.size
        draws = max(1, min(_BLOCK_DRAWS, _BLOCK_NUMBERS // (row * (steps if log else 1))))
        tallies = np.zeros((draws, len(self.tallies), len(Tally)), dtype=np.float32)
        described = [Tally.KIND, Tally.DIMENSION, Tally.WIDTH]
        tallies[..., described] = [(t.kind, t.dimension, t.width) for t in self.tallies]
        buffers = self._buffers = Block(
            states=np.empty((draws, size)),
            values=np.empty((draws, self.layout.value_size)),
            scalars=np.empty((draws, 2)),
            tallies=tallies,
            weights=np.empty((draws, len(Weight))),
            log=np.empty((draws, steps if log else 0, row)),
        )
        state = State(
            current=self.current,
            candidate=self._candidate,
            density=self._density,
            given=self.given,
            values=self._values,
            nan_example=self.nan_example,
            counters=self.counters,
            moves=self._records,
            jumps=self._jumps,
            rng=self._kernel_rng,
            noise=self._noise,
        )
        kernel = Kernel(
            size=size,
            stages=self._stages,
            first_costly=self._first_costly,
            cumulative_probs=self._cumulative_probs,
            order=self._order,
            inverse_scale=self.inverse_scale,
            converters=addresses(self.layout.converters),
            steps=steps,
        )
        rows = buffers.log.reshape(-1, row) if log else np.empty((1, row))
        parts = Parts(state, kernel, Buffers(rows, *buffers[:-1]))
        self._loop, self._shape = Loop(parts), (steps, log)
        if self.cache is not None and self.cache.workers is not None:
            self._prefetcher = Prefetcher(parts, self.cache, self.snapshot, self.restore)
