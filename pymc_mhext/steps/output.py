"""Turning the kernel's blocks into the points and statistics that PyMC's trace stores."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import repeat
from operator import setitem
from typing import Any

import numpy as np

from pymc_mhext import stats
from pymc_mhext.arrays import Floats, Point
from pymc_mhext.chain import Block, Chain
from pymc_mhext.kernel.state import COLUMNS
from pymc_mhext.stats import Column, Kind, Reason, Tally, Weight, stat_name
from pymc_mhext.steps.host import RESERVED_STATISTICS, Stats
from pymc_mhext.steps.spec import SamplerSpec
from pymc_mhext.target.kept import KeptTensors
from pymc_mhext.warmup.windows import Window

type Draw = tuple[Point, Stats, bytes]


class Output:
    """The statistics of one step. ``rows`` transitions of each draw are recorded."""

    def __init__(self, name: str, spec: SamplerSpec, rows: int) -> None:
        layout, tallies, learns = spec.target.layout, spec.tallies, spec.learns
        self.name, self.layout, self.rows, self.evidence = name, layout, rows, spec.evidence()
        self.learns, self.kept = learns, spec.kept
        self.order = 0  # The step's place among those of the chain.
        self.has_weights = any(row.kind == Kind.INDEPENDENCE for row in tallies)
        kinds: list[tuple[str, Any, tuple[int, ...]]] = [
            (stats.ACCEPTANCE, np.float64, ()),
            (stats.LOG_HASTINGS, np.float64, ()),
            (stats.MOVES, np.float32, (len(tallies), len(Tally))),
        ]
        if self.has_weights:
            kinds.append((stats.WEIGHTS, np.float64, (len(Weight),)))
        if rows:
            kinds.append((stats.TRANSITIONS, np.float64, (rows, COLUMNS)))
            for side in (stats.CURRENT, stats.CANDIDATE):
                for slot in layout.natural_slots:
                    kinds.append((stat_name(side, slot.name), np.float64, (rows, *slot.shape)))
        self.names = [stat_name(name, key) for key, _, _ in kinds]  # Those that a draw computes.
        kinds += [
            (stat_name(stats.STILLNESS, s.name), np.int32, ()) for s in layout.slots if s.integer
        ]
        if learns:
            kinds.append((stats.WARMUP, np.float32, (len(stats.Warmup),)))
        self.shapes = {stat_name(name, key): (dtype, list(shape)) for key, dtype, shape in kinds}
        if self.kept is not None:
            if taken := self.kept.shapes.keys() & {*self.shapes, *RESERVED_STATISTICS}:
                raise ValueError(
                    f"{min(taken)!r} is taken in sample_stats. Keep it by another name."
                )
            self.shapes |= {k: (self.kept.dtypes[k], list(s)) for k, s in self.kept.shapes.items()}
        self.bytes_per_draw = sum(
            np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in self.shapes.values()
        )
        self._own = {slot.name: slot for slot in layout.value_slots[: len(layout.slots)]}

    def draws(self, block: Block, point: Point, chain: Chain, constants: Stats) -> list[Draw]:
        """Each draw's point, statistics, and point as bytes. ``point`` has the other variables."""
        count = len(block.values)
        dtypes = {slot.name: slot.variable.dtype for slot in self.layout.value_slots}
        fields = [(name, dtypes[name], np.shape(value)) for name, value in point.items()]
        packed = np.empty(count, dtype=fields)
        variables = []
        for name, value in point.items():
            packed[name] = self._own[name].view(block.values) if name in self._own else value
            variables.append(_rows(packed[name].copy()))
        columns: list[Any] = [*block.scalars.T.tolist(), block.tallies.copy()]
        if self.has_weights:
            block.weights[:, Weight.EVIDENCE] = self.evidence
            columns.append(block.weights.copy())
        if self.rows:
            columns += self._record(block.log, chain.current)
        named = dict(zip(self.names, columns, strict=True))
        named |= {name: repeat(value) for name, value in constants.items()}
        if self.kept is not None:
            named |= _kept_values(self.kept, block, chain)
        points = _as_dicts(dict(zip(point, variables, strict=True)), count)
        statistics = _as_dicts(named, count)
        as_bytes = packed.view(f"V{packed.itemsize}").tolist()
        return list(zip(points, statistics, as_bytes, strict=True))

    def needs_log(self, window: Window) -> bool:
        """Whether the kernel must keep each transition of this window."""
        return bool(self.rows) or (window.history is not None and window.history.every > 0)

    def one_at_a_time(
        self, chain: Chain, window: Window, constants: Stats
    ) -> Callable[[Point], tuple[Point, Stats]]:
        """A function that makes one draw at the least cost, for a step that takes turns."""
        steps, history = window.steps, window.history
        if steps:
            block = Block(*(array[:1] for array in chain.buffers(steps, self.needs_log(window))))
        else:
            block = chain.repeat_current_draw(1)
        block.weights[:, Weight.EVIDENCE] = self.evidence
        inputs = [(slot.name, slot.view(chain.given)) for slot in self.layout.value_slots]
        outputs = [(n, s.view(block.values[0]), s.variable.dtype) for n, s in self._own.items()]
        scalars, tallies, weights = block.scalars[0], block.tallies[0], block.weights[0]
        acceptance_key, hastings_key, moves_key, *other_keys = self.names
        weights_key = other_keys.pop(0) if self.has_weights else None

        def draw(point: Point) -> tuple[Point, Stats]:
            for name, view in inputs:
                view[...] = point[name]
            if steps and chain.advance(steps):
                point = point.copy()
                for name, view, dtype in outputs:
                    point[name] = view.astype(dtype)
            acceptance, hastings = scalars.tolist()
            row = {acceptance_key: acceptance, hastings_key: hastings, moves_key: tallies.copy()}
            if constants:
                row |= constants
            if weights_key:
                row[weights_key] = weights.copy()
            if other_keys:
                for key, [value] in zip(
                    other_keys, self._record(block.log, chain.current), strict=True
                ):
                    row[key] = value
            if history is not None:
                history.add(block)
            return point, row

        return draw

    def _record(self, log: Floats, state: Floats) -> list[Floats]:
        count, size = len(log), self.layout.size
        if not log.shape[1]:
            log = np.full((count, self.rows, COLUMNS + 2 * size), np.nan)
            log[..., Column.REASON] = Reason.NONE
        columns = [log[..., :COLUMNS].copy()]
        columns[0][..., Column.STEP_ORDER] = self.order
        states = np.tile(state, (count * self.rows, 1))
        for side in (log[..., COLUMNS : COLUMNS + size], log[..., COLUMNS + size :]):
            states[:, :size] = side.reshape(-1, size)
            natural = self.layout.natural_from_states(states).reshape(count, self.rows, -1)
            columns += [slot.view(natural).copy() for slot in self.layout.natural_slots]
        return columns


def _kept_values(kept: KeptTensors, block: Block, chain: Chain) -> dict[str, np.ndarray]:
    cache, by_products = chain.cache, np.empty(0)
    if cache is not None and cache.by_products is not None:
        # A chain with a cache makes one draw at a time, so the block holds only its current state.
        by_products = cache.by_products.at(chain.current, cache.journal, chain.noisy)
    return kept.values(chain.complete(block.states), by_products)


def _as_dicts(columns: dict[str, Iterable[Any]], count: int) -> list[dict[str, Any]]:
    # Filled a column at a time and in C, since at a few microseconds a draw this is a real cost.
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in columns.items():
        deque(map(setitem, rows, repeat(name), column), maxlen=0)
    return rows


def _rows(array: np.ndarray) -> Any:
    # Iterating over a vector gives scalars, and PyMC's compiled functions need arrays.
    return array if array.ndim > 1 else map(array.__getitem__, zip(range(len(array)), repeat(...)))
