"""Handing a chain's draws to PyMC one at a time, while making them in blocks."""

from collections.abc import Callable, Iterator
from itertools import compress, count
from operator import length_hint

import numpy as np

from pymc_mhext.adaptation.windows import Tuner, Window
from pymc_mhext.arrays import Floats, Point
from pymc_mhext.chain import Block, Chain
from pymc_mhext.kernel import Counter
from pymc_mhext.stats import Tally, Weight
from pymc_mhext.steps.output import Draw, Output, Stats, StatsWithMessage
from pymc_mhext.steps.start import noisy_beside_others

_WEIGHTS_KEPT = 200_000  # Enough to judge a proposal's tails.


class Run:
    """One chain of one ``pm.sample`` call.

    A step that moves every variable makes draws ahead, and hands them out for as long as it is
    given back its own last point. If another step moves that point, it rewinds and stops doing so.
    """

    def __init__(
        self,
        chain: Chain,
        output: Output,
        tuner: Tuner,
        lengths: tuple[int, int],
        order: int,
        on_tuned: Callable[[int], str],
        on_finished: Callable[["Run"], tuple[str, str]],
    ) -> None:
        self.chain, self._output, self._order = chain, output, order
        self._on_tuned, self._on_finished = on_tuned, on_finished
        self.ready: Iterator[Draw] = iter(())
        self.expected = b""
        self.weights: list[Floats] = []
        self.steps = 0  # Transitions in each draw after tuning.
        self._windows = self._schedule(tuner, *lengths)
        self._window = Window(0, 0)
        self._left = 0  # Draws of the window that are not yet made.
        self._to_go = sum(lengths)
        self._ahead = chain.layout.covers_model
        self._unsettled: tuple[Block, object, Iterator[int]] | None = None
        self._note = ""
        self._inputs = [(slot.name, slot.view(chain.given)) for slot in chain.layout.value_slots]
        self._single: Callable[[Point], tuple[Point, Stats]] | None = None

    def draw(self, point: Point) -> tuple[Point, Stats]:
        """The next draw, when none is ready or ``point`` is not the last one handed out."""
        if self._single is not None and self._left > 1:
            self._left -= 1
            self._to_go -= 1
            return self._single(point)
        self._settle()
        while not self._left:
            self._single = None
            self._window = next(self._windows)
            self._left = self._window.draws
        self._load(point)
        block = self._make_block()
        self._left -= len(block.values)
        self._to_go -= len(block.values)

        point = {name: np.asarray(value) for name, value in point.items()}
        draws = self._output.draws(block, point, self.chain.current, self._order)
        self.ready = compress(draws, self._unsettled[2]) if self._unsettled else draws
        point, statistics, self.expected = next(self.ready)
        message, level, self._note = self._note, "info", ""
        if not self._to_go:
            self._settle()
            closing, level = self._on_finished(self)
            message = " ".join(filter(None, [message, closing]))
        return point, StatsWithMessage(statistics, message, level) if message else statistics

    def _schedule(self, tuner: Tuner, tune: int, draws: int) -> Iterator[Window]:
        self.steps = yield from tuner
        self.chain.reset_totals()
        self._note = self._on_tuned(self.steps)
        for _ in count():  # Once, unless `step` is called by hand beyond the end.
            yield Window(max(draws, 1), self.steps)

    def _load(self, point: Point) -> None:
        chain = self.chain
        if chain.noisy:
            if not np.array_equal(chain.layout.flatten(point), chain.given):
                raise noisy_beside_others()
        elif self.expected:  # At the first draw, the chain may have left the start already.
            for name, view in self._inputs:
                view[...] = point[name]

    def _make_block(self) -> Block:
        chain, (_, steps, history) = self.chain, self._window
        if not steps:
            return self._stand_still()
        log = bool(self._output.rows) or (history is not None and history.with_candidates)
        # The last draw is made alone, since it carries the verdict on all the others.
        size = max(1, min(chain.block_size(steps, log), self._left, self._to_go - 1))
        reloads = chain.counters[Counter.RELOADS]
        if not self._ahead:
            size = 1
        saved = chain.snapshot() if size > 1 else None
        block = chain.run(size, steps, log, promised=(self._left - size) * self._ahead)
        if size == 1 and chain.counters[Counter.RELOADS] > reloads:
            self._ahead = False
        self._unsettled = (block, saved, iter(range(1, size + 1)))
        if not (self._ahead or log or history):
            self._single = self._one_at_a_time(steps)
        return block

    def _settle(self) -> None:
        """Count the draws that were handed out, and take back any that were not."""
        if self._unsettled is None:
            return
        (block, saved, remaining), self._unsettled = self._unsettled, None
        if unused := length_hint(remaining):
            self._ahead, self.ready = False, iter(())
            self._left += unused
            self._to_go += unused
            self.chain.restore(saved)
            used, steps = len(block.values) - unused, self._window.steps
            block = self.chain.run(used, steps, log=bool(block.log.shape[1]))
        if self._window.history is not None:
            self._window.history.add(block)
        if self.steps and self._ahead and sum(map(len, self.weights[-1:])) < _WEIGHTS_KEPT:
            self.weights.append(block.weights.copy())

    def _stand_still(self) -> Block:
        chain = self.chain
        chain.buffers(1, False)
        chain.advance(0)
        return chain.still(min(self._left, 4096) if self._ahead else 1)
