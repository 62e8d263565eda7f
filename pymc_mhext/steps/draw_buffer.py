"""Handing a chain's draws to PyMC one at a time, while making them in blocks."""

from collections.abc import Callable, Iterator
from itertools import compress
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from pymc_mhext.arrays import Point
from pymc_mhext.chain import Block, Chain
from pymc_mhext.steps.data_watch import DataWatch
from pymc_mhext.steps.health import Health
from pymc_mhext.steps.output import Draw, Output, Stats, StatsWithMessage
from pymc_mhext.steps.start import noisy_beside_others
from pymc_mhext.warmup.windows import Tuner, Window


class _Unsettled(NamedTuple):
    """A block that is being handed out."""

    block: Block
    before: Any  # The chain's snapshot.
    remaining: Iterator[int]


class DrawBuffer:
    """One chain of one ``pm.sample`` call.

    A step that moves every variable makes draws ahead, and hands them out for as long as it is
    given back its own last point. If another step moves that point, it rewinds and stops doing so.
    """

    def __init__(
        self, chain: Chain, output: Output, tuner: Tuner, tune: int, draws: int, data: DataWatch
    ) -> None:
        self.chain, self._output = chain, output
        self._data = data or None
        self.ready: Iterator[Draw] = iter(())
        self.expected = b""  # The last point handed out, if more draws may be ready.
        self._windows = self._schedule(tuner, draws)
        self._window: Window | None = None
        self._left = 0  # Draws of the window that are not yet made.
        self._to_go = tune + draws
        self._ahead = chain.layout.covers_model
        self._unsettled: _Unsettled | None = None
        self._one_draw: Callable[[Point], tuple[Point, Stats]] | None = None
        self._health, self._note = Health(chain, output.name, output.learns), ""

    @property
    def finished(self) -> bool:
        return self._to_go <= 0

    def next(self, point: Point) -> tuple[Point, Stats]:
        """The draw that follows ``point``."""
        if self._data is not None:
            self._data.glance()
        if self.expected and _as_bytes(point) == self.expected:
            for point, statistics, self.expected in self.ready:  # noqa: B020
                return point, statistics
        return self.draw(point)

    def draw(self, point: Point) -> tuple[Point, Stats]:
        """The next draw, when none is ready or ``point`` is not the last one handed out."""
        if self._one_draw is not None and self._left and self._to_go > 1:
            self._left -= 1
            self._to_go -= 1
            return self._one_draw(point)

        self._settle()
        if self._window is not None:
            self._take(point)
        while self._window is None or not self._left:
            self._window = next(self._windows)
            self._left = self._window.draws
        point, statistics = self._first_of_block(point, self._window)
        if not self._ahead:
            self._settle()
            self._one_draw = self._output.one_at_a_time(
                self.chain, self._window, self._health.statistics
            )
        message, level, self._note = self._note, "info", ""
        if not self._to_go:
            self._settle()
            if self._data is not None:
                self._data.require_unchanged()
            if self.chain.cache is not None:
                self.chain.cache.close()
            closing, level = self._health.closing_message()
            message = f"{message} {closing}".strip()
        if message:
            return point, StatsWithMessage(statistics, message, level)
        return point, statistics

    def _schedule(self, tuner: Tuner, draws: int) -> Iterator[Window]:
        tuning = yield from tuner
        self.chain.reset_totals()
        self._note = self._health.end_tuning(tuning)
        while True:  # Once, unless `step` is called by hand beyond the end.
            yield from self._health.windows(draws or 1000, tuning.steps)

    def _take(self, point: Point) -> None:
        values = self.chain.layout.flatten(point)
        if not np.array_equal(values, self.chain.given):
            if self.chain.noisy:
                raise noisy_beside_others()
            self._ahead = False
            self.chain.sync(values)

    def _first_of_block(self, point: Point, window: Window) -> tuple[Point, Stats]:
        chain, steps = self.chain, window.steps
        # The last draw is made alone, since it carries the verdict on all the others.
        size = min(self._left, max(1, self._to_go - 1)) if self._ahead else 1
        if steps:
            log = self._output.needs_log(window)
            size = min(size, chain.block_size(steps, log))
            before = chain.snapshot() if size > 1 else None
            block = chain.run(size, steps, log, promised=(self._left - size) * self._ahead)
        else:
            before, block = None, chain.repeat_current_draw(size)
        size = len(block.values)
        self._left -= size
        self._to_go -= size
        self._unsettled = _Unsettled(block, before, iter(range(1, size + 1)))
        draws = self._output.draws(block, point, chain.current, self._health.statistics)
        self.ready = compress(draws, self._unsettled.remaining)
        point, statistics, expected = next(self.ready)
        self.expected = expected if size > 1 else b""
        return point, statistics

    def _settle(self) -> None:
        """Count the draws that were handed out, and take back any that were not."""
        if self._unsettled is None or self._window is None:
            return
        (block, before, remaining), self._unsettled = self._unsettled, None
        self.ready, self.expected = iter(()), b""
        unused = length_hint(remaining)
        self._left += unused
        self._to_go += unused
        if unused and before is not None:
            self.chain.restore(before)
            used, log = len(block.values) - unused, self._output.needs_log(self._window)
            block = self.chain.run(used, self._window.steps, log)
        if self._window.history is not None:
            self._window.history.add(block)
        self._health.observe(block, self._ahead)


def _as_bytes(point: Point) -> bytes | None:
    try:
        return b"".join(point.values())
    except TypeError:  # Another step has left a value that is not a contiguous array.
        return None
