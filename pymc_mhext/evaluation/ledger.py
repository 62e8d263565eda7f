"""Likelihood values that were computed before the chain asked for them."""

import time
from collections import Counter, defaultdict, deque

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.evaluation.journal import JournalWriter
from pymc_mhext.evaluation.workers import Workers
from pymc_mhext.native.routine import Pair, Rng, python_routine
from pymc_mhext.target import Target


class Ledger:
    """Stands in for the likelihood, and answers from a checkpoint or from workers when it can.

    Each value is handed out once, and never chosen by its size. So a chain sees exactly what it
    would have computed itself, and a noisy likelihood stays a fresh, unbiased estimate.
    """

    def __init__(
        self, target: Target, workers: Workers | None, journal: JournalWriter | None
    ) -> None:
        self.workers, self.journal, self._target = workers, journal, target
        self.routine = python_routine(self._take)
        # A speculative call may fail at a point that is never needed, so errors wait their turn.
        self._values: defaultdict[bytes, deque[float | BaseException]] = defaultdict(deque)
        self.computed = 0
        for point, value in journal.stored() if journal else ():
            self._values[point].append(value)
        self.stored = sum(map(len, self._values.values()))

    def peek(self, point: bytes, skip: int) -> float | None:
        """The value that the chain will get at a point after ``skip`` earlier visits, if known."""
        values = self._values.get(point, ())
        value = values[skip] if skip < len(values) else None
        return None if isinstance(value, BaseException) else value

    def request(self, states: Floats | list[bytes]) -> None:
        """Have the workers evaluate these states, in order, and drop what else is queued."""
        if self.workers is None:
            return
        visits: Counter[bytes] = Counter()
        missing = []
        for point in map(bytes, states):
            visits[point] += 1
            if visits[point] > len(self._values.get(point, ())):
                missing.append(point)
        self.workers.keep_busy_with(missing)

    def collect(self, wait: bool) -> None:
        """Take in what the workers have finished."""
        assert self.workers is not None
        for point, value, seconds in self.workers.results(wait):
            self._store(point, value, seconds)

    def close(self) -> None:
        """Stop the queued work, and save what has finished."""
        if self.workers is not None:
            self.workers.keep_busy_with([])
            self.collect(wait=False)
        if self.journal is not None:
            self.journal.flush()

    def _take(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        point = x.tobytes()
        while not self._values[point]:
            if self.workers is None:
                began = time.perf_counter()
                self._store(point, self._target.log_likelihood(x), time.perf_counter() - began)
            else:
                self.workers.ensure_queued(point)
                self.collect(wait=True)
        value = self._values[point].popleft()
        if not self._values[point]:
            del self._values[point]
        if isinstance(value, BaseException):
            raise value
        return value, 0.0

    def _store(self, point: bytes, value: float | BaseException, seconds: float) -> None:
        self._values[point].append(value)
        if not isinstance(value, BaseException):
            self.computed += 1
            if self.journal is not None:
                self.journal.add(point, value, seconds)

    def check_workers(self, state: Floats, noisy: bool) -> None:
        """Raise if the workers hold other code or data than this process does."""
        if self.workers is None or noisy:
            return
        there, here = self._take(state, state, None)[0], self._target.log_likelihood(state)
        if not np.isclose(there, here, rtol=1e-6):
            raise ValueError(
                f"The executor's workers give a log likelihood of {there} where this process "
                f"gives {here}. They hold other code or data: start a new pool."
            )
