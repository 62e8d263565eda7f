"""Evaluating the likelihood through a ``concurrent.futures.Executor``."""

import itertools
import os
import pickle
import queue
import socket
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from functools import cached_property

import numpy as np

from pymc_mhext import pickling
from pymc_mhext.target import Layout, Target

# Threads, and processes forked later, find the target here and need nothing sent.
_built_here: weakref.WeakValueDictionary[str, Target] = weakref.WeakValueDictionary()
_received: dict[str, Target] = {}
_TARGETS_KEPT = 8


class Workers:
    """A queue of points on an executor. A worker is sent the model only when it asks for it."""

    def __init__(self, executor: Executor, target: Target) -> None:
        self._executor, self._layout = executor, target.layout
        self._token = uuid.uuid4().hex
        _built_here[self._token] = target
        self._pending: dict[Future, bytes] = {}
        self._deliveries: dict[str, Future] = {}
        self._finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._serial = itertools.count()

    def keep_busy_with(self, points: list[bytes]) -> None:
        """Make the queue hold these points, cancelling what is no longer wanted."""
        unqueued = Counter(points)
        for future, point in list(self._pending.items()):
            if unqueued[point] > 0:
                unqueued[point] -= 1
            elif future.cancel():
                del self._pending[future]
        for point in points:
            if unqueued[point] > 0:
                unqueued[point] -= 1
                self._submit(point)

    def ensure_queued(self, point: bytes) -> None:
        """Queue a point unless it is on its way."""
        if point not in self._pending.values():
            self._submit(point)

    def results(self, wait: bool) -> Iterator[tuple[bytes, float | BaseException, float]]:
        """Each finished point, with its log likelihood or its error, and the seconds it took."""
        while wait or not self._finished.empty():
            future, wait = self._finished.get(), False
            if (point := self._pending.pop(future, None)) is None:
                continue
            if error := future.exception():
                yield point, error, 0.0
            elif isinstance(answer := future.result(), str):
                self._deliver_model(worker=answer)
                self._submit(point)
            else:
                yield point, *answer

    def _submit(self, point: bytes) -> None:
        # Dask would merge tasks whose arguments are equal, hence the serial number.
        future = self._executor.submit(_evaluate, self._token, point, next(self._serial))
        self._pending[future] = point
        future.add_done_callback(self._finished.put)

    def _deliver_model(self, worker: str) -> None:
        # No task can be addressed to a worker. But one with no model is idle, so it is likely next.
        if delivery := self._deliveries.get(worker):
            if not delivery.done():
                return
            delivery.result()  # Raises what went wrong on the worker.
        self._deliveries[worker] = self._executor.submit(
            _receive, self._token, self._payload, next(self._serial)
        )

    @cached_property
    def _payload(self) -> bytes:
        layout = self._layout
        try:
            return pickling.dumps((layout.model, layout.variables, layout.space))
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(
                f"The model cannot be sent to the executor's workers: {error}. Create that object "
                "inside the likelihood function, or use a ThreadPoolExecutor."
            ) from error


def _evaluate(token: str, point: bytes, serial: int) -> tuple[float, float] | str:
    """The log likelihood and its cost, or this worker's name if it has no model yet."""
    target = _built_here.get(token) or _received.get(token)
    if target is None:
        time.sleep(0.02)  # Leaves the rest of the queue to workers that can do it.
        return f"{socket.gethostname()}:{os.getpid()}"
    began = time.perf_counter()
    return target.log_likelihood(np.frombuffer(point)), time.perf_counter() - began


def _receive(token: str, payload: bytes, serial: int) -> None:
    if token not in _received:
        _received[token] = Target(Layout(*pickle.loads(payload)))
    for old in list(_received)[:-_TARGETS_KEPT]:
        del _received[old]
