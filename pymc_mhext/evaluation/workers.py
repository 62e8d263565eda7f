"""Evaluating the likelihood through a ``concurrent.futures.Executor``."""

import itertools
import math
import pickle
import queue
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_mhext import pickling
from pymc_mhext.evaluation import remote
from pymc_mhext.evaluation.remote import Answer, Failure, Task
from pymc_mhext.target.likelihood import Evaluation, Likelihood, agree

_FIRST_GUESS = 16  # Of the size of a pool that does not tell it.
_PATIENCE = 0.1  # Seconds. An endless wait would miss a Ctrl-C that came just as it began.

type Report = Callable[[bytes, Evaluation, float], None]  # Told a call's point, result and seconds.


@dataclass(eq=False, slots=True)
class Call:
    """One call of the likelihood, whose outcome is None until it has finished."""

    point: bytes
    outcome: Evaluation | Failure | None = None
    report: Report | None = None


class Workers:
    """The calls in flight on an executor. A worker is sent the likelihood only when it asks."""

    def __init__(self, executor: Executor, likelihood: Likelihood) -> None:
        self._executor, self._likelihood = executor, likelihood
        self._token = uuid.uuid4().hex
        self._offer = remote.offered[self._token] = remote.WorkerLikelihood(likelihood)
        self._refusals = 0
        self._pending: dict[Future, tuple[Call, Task]] = {}
        self._deliveries: dict[str, Future] = {}
        self._finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._serial = itertools.count()
        self._size: int | None = getattr(executor, "_max_workers", None)
        self._seen: set[tuple[str, int]] = set()
        self._compared = self._noisy = False

    @property
    def busy(self) -> int:
        """How many calls are running or queued."""
        return len(self._pending)

    @property
    def width(self) -> int:
        """How many calls can run at once. If that is unknown, one more than has been seen."""
        return self._size or len(self._seen) + 1

    @property
    def depth(self) -> int:
        """How many calls to have in flight, so that no worker waits for its next."""
        return 2 * (self._size or max(self.width, _FIRST_GUESS))

    def submit(self, call: Call, payload: bytes | None = None) -> Future:
        """Begin a call. ``collect`` will give it its outcome."""
        task = Task(
            self._token, next(self._serial), call.point, self._noisy, payload, self._refusals
        )
        try:
            future = self._executor.submit(remote.evaluate, task)
        except BrokenExecutor:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"The executor takes no more work ({error}). Call pm.sample inside its `with` "
                "block, before it is shut down."
            ) from error
        self._pending[future] = call, task
        future.add_done_callback(self._finished.put)
        return future

    def collect(self, wait: bool) -> None:
        """Take in the calls that have finished, after waiting for one if asked to."""
        while wait or not self._finished.empty():
            try:
                future, wait = self._finished.get(timeout=_PATIENCE), False
            except queue.Empty:
                continue
            if future in self._pending:
                self._take_in(*self._pending.pop(future), future.result())

    def abandon(self, report: Report) -> None:
        """Report what one chain's calls have found, and cancel the rest of them."""
        for future, (call, task) in list(self._pending.items()):
            if call.report != report:
                continue
            del self._pending[future]
            if not future.cancel() and future.done() and future.exception() is None:
                answer = future.result()
                if isinstance(answer.outcome, Evaluation) and self._is_trusted(task, answer):
                    report(call.point, answer.outcome, answer.seconds)

    def _take_in(self, call: Call, task: Task, answer: Answer) -> None:
        self._seen.add((answer.process, answer.thread))
        if answer.outcome is None:
            self._refusals += 1
            self._deliver(call, answer.process)
            return
        if isinstance(answer.outcome, Evaluation):
            if not (self._compared or self._is_trusted(task, answer)):
                self._compare(call.point, answer.outcome.value)
            if not self._is_trusted(task, answer):
                self.submit(call)
                return
            if call.report is not None:
                call.report(call.point, answer.outcome, answer.seconds)
        call.outcome = answer.outcome

    def _is_trusted(self, task: Task, answer: Answer) -> bool:
        if answer.process == remote.process_name() or not math.isfinite(answer.outcome.value):
            return True
        # Until workers are told that the likelihood is noisy, they may all draw the same noise.
        return self._compared and task.noisy == self._noisy

    def _compare(self, point: bytes, there: float) -> None:
        here, again = (self._likelihood(np.frombuffer(point)) for _ in range(2))
        self._noisy = not agree(here, again)
        if not (self._noisy or math.isclose(there, here, rel_tol=1e-6, abs_tol=1e-6)):
            raise ValueError(
                f"The executor's workers give a log likelihood of {there} where this process "
                f"gives {here}. They hold other code or data: start a new pool."
            )
        self._compared = True

    def _deliver(self, call: Call, process: str) -> None:
        # No task can be addressed to a worker. But one that asked is idle, so it is likely next.
        if process in self._deliveries and not self._deliveries[process].done():
            self.submit(call)
        else:
            self._deliveries[process] = self.submit(call, self._payload)

    @cached_property
    def _payload(self) -> bytes:
        try:
            return pickling.dumps(self._likelihood)
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"The likelihood cannot be sent to the executor's workers: {error}. Create that "
                "object inside the likelihood function, or use a ThreadPoolExecutor."
            ) from error
