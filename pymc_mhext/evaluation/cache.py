"""Likelihood values that were computed before the chain asked for them."""

import json
import math
import time
from collections import Counter, deque
from collections.abc import Iterable

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.evaluation.by_products import ByProducts
from pymc_mhext.evaluation.journal import JournalWriter
from pymc_mhext.evaluation.remote import Failure
from pymc_mhext.evaluation.workers import Call, Workers
from pymc_mhext.native.routine import Pair, Rng, python_routine
from pymc_mhext.target.likelihood import Evaluation, Likelihood


class EvaluationCache:
    """Stands in for the likelihood, and answers from a checkpoint or from workers when it can.

    The calls at a point are handed out once each, in the order they began. So a chain sees what it
    would have computed itself, and a noisy likelihood stays a fresh, unbiased estimate.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        workers: Workers | None,
        journal: JournalWriter | None,
        by_products: ByProducts | None,
    ) -> None:
        self.workers, self.journal, self._likelihood = workers, journal, likelihood
        self.by_products = by_products
        self.current = np.empty(0)  # The chain's own array, whose by-products must stay.
        self.routine = python_routine(self._take)
        self._calls: dict[bytes, list[Call]] = {}
        self._needed: deque[bytes] = deque()  # These two hold points whose calls have not begun.
        self._guessed: deque[bytes] = deque()
        self.stored = self.computed = 0
        self.surprised = False  # Whether the chain has needed a point that was not requested.
        for point, value, noise in journal.stored() if journal else ():
            self._calls.setdefault(point, []).append(Call(point, Evaluation(value, noise=noise)))
            self.stored += 1

    def peek(self, point: bytes, skip: int) -> float | None:
        """The value that the chain will get at a point after ``skip`` earlier visits, if known."""
        calls = self._calls.get(point, [])
        outcome = calls[skip].outcome if skip < len(calls) else None
        return outcome.value if isinstance(outcome, Evaluation) else None

    def request(self, states: Floats | Iterable[bytes], guesses: Iterable[bytes] = ()) -> None:
        """Say what the workers should do next. ``guesses`` go only to those that would be idle."""
        if self.workers is None:
            return
        self.surprised = False
        visits: Counter[bytes] = Counter()
        for waiting, points in (self._needed, map(bytes, states)), (self._guessed, guesses):
            waiting.clear()
            for point in points:
                visits[point] += 1
                if visits[point] > len(self._calls.get(point, ())):
                    waiting.append(point)
        self._begin(self._needed, self.workers.depth)

    def close(self) -> None:
        """Stop the queued work, and save what has finished."""
        if self.workers is not None:
            self.workers.abandon(self._report)
        if self.journal is not None:
            self.journal.flush()

    def _take(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        point = x.tobytes()
        value, outputs, noise = self._answer(point, rng)
        if noise:  # A resumed chain must go on with the noise that it would have had.
            rng.bit_generator.state = json.loads(noise)
        if self.by_products is not None and math.isfinite(value):
            self.by_products.add(point, value, outputs, self.current)
        return value, 0.0

    def _answer(self, point: bytes, rng: Rng) -> Evaluation:
        if point not in self._calls:
            if self.workers is None:
                return self._compute(point, rng)
            self._begin_at_once(point)
        call = self._calls[point][0]
        if self.workers is not None:
            self._wait_for(call, self.workers)
        self._calls[point].pop(0)
        if not self._calls[point]:
            del self._calls[point]
        # A guess may fail at a point that is never needed, so an error waits for its turn.
        if isinstance(call.outcome, Failure):
            raise call.outcome.error
        assert call.outcome is not None
        return call.outcome

    def _compute(self, point: bytes, rng: Rng) -> Evaluation:
        began = time.perf_counter()
        evaluation = saved = self._likelihood.evaluate(np.frombuffer(point), rng)
        if self.journal is not None and self._likelihood.draws_noise:
            saved = evaluation._replace(noise=json.dumps(rng.bit_generator.state))
        self._report(point, saved, time.perf_counter() - began)
        self._save_if_due()
        return evaluation

    def _wait_for(self, call: Call, workers: Workers) -> None:
        workers.collect(wait=False)
        self._begin(self._needed, workers.depth)
        while call.outcome is None:
            self._begin(self._guessed, workers.width)
            self._save_if_due()  # While the workers are busy, waiting for the disk is free.
            workers.collect(wait=True)
            self._begin(self._needed, workers.depth)

    def _begin_at_once(self, point: bytes) -> None:
        for waiting in self._needed, self._guessed:
            if point in waiting:
                waiting.remove(point)
                break
        else:
            self.surprised = True
        self._begin(deque([point]), float("inf"))

    def _begin(self, waiting: deque[bytes], most_in_flight: float) -> None:
        assert self.workers is not None
        while waiting and self.workers.busy < most_in_flight:
            call = Call(waiting.popleft(), report=self._report)
            self.workers.submit(call)
            self._calls.setdefault(call.point, []).append(call)

    def _report(self, point: bytes, evaluation: Evaluation, seconds: float) -> None:
        self.computed += 1
        if self.journal is not None:
            self.journal.add(point, evaluation, seconds)

    def _save_if_due(self) -> None:
        if self.journal is not None and self.journal.due:
            self.journal.flush()
