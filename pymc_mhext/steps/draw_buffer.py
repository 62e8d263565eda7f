"""Handing a chain's draws to PyMC one at a time, while making them in blocks."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pymc_mhext.arrays import Point
from pymc_mhext.chain import Block, Chain
from pymc_mhext.steps.data_watch import DataWatch
from pymc_mhext.steps.health import Health
from pymc_mhext.steps.host import Message, Messenger, Stats
from pymc_mhext.steps.output import Draw, Output
from pymc_mhext.steps.start import noisy_beside_others
from pymc_mhext.warmup.windows import Tuner, Window


class _Pending(NamedTuple):
    """A block that is being handed out."""

    block: Block
    before: Any  # The chain's snapshot.


class DrawBuffer:
    """The draws of one chain.

    A step that moves every variable makes draws ahead, and hands them out for as long as it is
    given back its own last point. If another step moves that point, it rewinds and stops doing so.
    """

    def __init__(
        self,
        chain: Chain,
        tuner: Tuner,
        tune: int,
        draws: int,
        output: Output,
        data: DataWatch,
        messenger: Messenger,
    ) -> None:
        self._chain, self._tuner, self._draws = chain, tuner, draws
        self._output, self._data, self._messenger = output, data or None, messenger
        self._health = Health(chain, output.name, output.learns)
        self._messages: list[Message] = []
        self._kept_windows: Iterator[Window] | None = None  # None until the tuner has finished.
        self._window = Window(0, 0)
        self._left = 0  # Draws of the window that are not yet made,
        self._to_go = tune + draws  # and of the whole chain.
        self._ahead = chain.layout.covers_model
        self._pending: _Pending | None = None
        self._ready: list[Draw] = []  # The pending draws that PyMC has not had, the next one last.
        self._last_point = b""
        self._one_draw: Callable[[Point], tuple[Point, Stats]] | None = None

    @property
    def finished(self) -> bool:
        return self._to_go <= 0

    def next(self, point: Point) -> tuple[Point, Stats]:
        """The draw that follows ``point``. The first two cases take about a microsecond."""
        if self._data is not None:
            self._data.glance()
        if self._ready and _as_bytes(point) == self._last_point:
            point, statistics, self._last_point = self._ready.pop()
            return point, statistics
        if self._one_draw is not None and self._left and self._to_go > 1:
            self._left -= 1
            self._to_go -= 1
            return self._one_draw(point)
        return self._refill(point)

    def _refill(self, point: Point) -> tuple[Point, Stats]:
        if self._window.draws:
            self._commit_or_rewind()
            self._sync(point)
        with self._chain.progress.watching(self._kept_windows is None):
            while not self._left:
                self._window = self._next_window()
                self._left = self._window.draws
            self._make_block(point)
        point, statistics, self._last_point = self._ready.pop()
        if not self._ahead and self._output.kept is None:
            self._commit_or_rewind()
            constants = self._health.statistics
            self._one_draw = self._output.one_at_a_time(self._chain, self._window, constants)
        if not self._to_go:
            self._finish()
        messages, self._messages = self._messages, []
        return point, self._messenger.attach(statistics, messages)

    def _next_window(self) -> Window:
        """Resume the tuner, which may search or refit before it asks for more draws."""
        if self._kept_windows is None:
            try:
                window = next(self._tuner)
            except StopIteration as end:
                self._chain.reset_totals()
                self._messages += self._health.end_tuning(end.value)
                self._kept_windows = self._after_tuning(end.value.steps)
            else:
                to_come = (self._to_go - self._draws) * window.steps
                self._chain.progress.update(expected_calls=self._chain.calls + to_come)
                return window
        return next(self._kept_windows)

    def _after_tuning(self, steps: int) -> Iterator[Window]:
        while True:  # Once, unless `step` is called by hand beyond the end.
            yield from self._health.windows(self._draws or 1000, steps)

    def _sync(self, point: Point) -> None:
        """Go to where another step has left the point, if one has moved it."""
        chain = self._chain
        values = chain.layout.flatten(point)
        if not np.array_equal(values, chain.given):
            if chain.noisy:
                raise noisy_beside_others()
            own = slice(chain.layout.value_size)
            if self._output.kept is not None and not np.array_equal(values[own], chain.given[own]):
                raise ValueError(
                    f"Another step moves the variables of {self._output.name!r}, so what it keeps "
                    "would not match the draws. Give those variables to this step alone."
                )
            self._ahead = False
            chain.sync(values)

    def _make_block(self, point: Point) -> None:
        chain, steps = self._chain, self._window.steps
        # The last draw is made alone, since it carries the verdict on all the others.
        size = min(self._left, max(1, self._to_go - 1)) if self._ahead else 1
        if steps:
            log = self._output.needs_log(self._window)
            size = min(size, chain.block_size(steps, log))
            before = chain.snapshot() if size > 1 else None
            block = chain.run(size, steps, log, promised=(self._left - size) * self._ahead)
        else:
            before, block = None, chain.repeat_current_draw(size)
        self._left -= len(block.values)
        self._to_go -= len(block.values)
        self._pending = _Pending(block, before)
        self._ready = self._output.draws(block, point, chain, self._health.statistics)[::-1]

    def _commit_or_rewind(self) -> None:
        """Count the draws that were handed out, and take back any that were not."""
        if self._pending is None:
            return
        (block, before), unused = self._pending, len(self._ready)
        self._pending, self._ready = None, []
        self._left += unused
        self._to_go += unused
        if unused and before is not None:
            self._chain.restore(before)
            log = self._output.needs_log(self._window)
            block = self._chain.run(len(block.values) - unused, self._window.steps, log)
        if self._window.history is not None:
            self._window.history.add(block)
        self._health.observe(block, self._ahead)

    def _finish(self) -> None:
        self._commit_or_rewind()
        self._chain.progress.rest()
        if self._data is not None:
            self._data.require_unchanged()
        if self._chain.cache is not None:
            self._chain.cache.close()
        self._messages += self._health.closing_messages()


def _as_bytes(point: Point) -> bytes | None:
    try:
        return b"".join(point.values())
    except TypeError:  # Another step has left a value that is not a contiguous array.
        return None
