"""What runs in an executor's worker."""

import gc
import os
import pickle
import random
import socket
import threading
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

from pymc_mhext import pickling
from pymc_mhext.arrays import Floats
from pymc_mhext.target.likelihood import Evaluation, Likelihood

_HOST = socket.gethostname()
_LIKELIHOODS_KEPT = 8
_LONGEST_PAUSE = 0.05  # Seconds that a worker waits before it asks for the likelihood again.


class Task(NamedTuple):
    """One likelihood call."""

    token: str  # Names the likelihood.
    serial: int  # Dask would merge tasks that are equal.
    point: bytes
    noisy: bool
    payload: bytes | None  # The pickled likelihood, if a worker has asked for it.
    refusals: int  # How many tasks have come back to ask for it.


class Answer(NamedTuple):
    """A task's outcome: an ``Evaluation``, the user's error, or None to ask for the payload."""

    process: str
    thread: int
    outcome: Any
    seconds: float


class WorkerLikelihood:
    """A likelihood whose noise is this process's own.

    A fork or a pickle gives every worker a copy of the same random streams. The same noise would
    then come up for one candidate after another, and bias the chain.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood, self._lock = likelihood, threading.Lock()
        self._copied: dict[Any, bytes] | None = None  # Generators that no call has yet drawn from.

    def __call__(self, state: Floats, noisy: bool) -> Evaluation:
        if not noisy:
            return self._likelihood.evaluate(state)
        with self._lock:
            if self._copied is None:
                kinds = (np.random.BitGenerator, np.random.RandomState, random.Random)
                found = (item for item in gc.get_objects() if issubclass(type(item), kinds))
                self._copied = {generator: _position(generator) for generator in found}
        while True:  # Any call may be the first to draw from one, and is then made again.
            reseeded = len(self._copied)
            evaluation = self._likelihood.evaluate(state)
            with self._lock:
                for generator in [g for g, at in self._copied.items() if _position(g) != at]:
                    _reseed(generator)
                    del self._copied[generator]
                if len(self._copied) == reseeded:
                    return evaluation


# Two caches of what a task would otherwise have to carry. Threads, and processes that are forked
# later, find the likelihood among those offered. Other workers keep the last few they were sent.
offered: weakref.WeakValueDictionary[str, WorkerLikelihood] = weakref.WeakValueDictionary()
_received: dict[str, WorkerLikelihood] = {}
_receiving = threading.Lock()


def process_name() -> str:
    """A name that no other process of a cluster has."""
    return f"{_HOST}:{os.getpid()}"


def evaluate(task: Task) -> Answer:
    """Do a task. Only a failure of the worker itself is raised."""
    likelihood, began = offered.get(task.token) or _receive(task), time.perf_counter()
    outcome: Any = None
    if likelihood is None:
        # Waiting ever longer keeps this worker from spinning until the payload reaches it.
        time.sleep(min(_LONGEST_PAUSE, 2e-4 * task.refusals))
    else:
        try:
            outcome = likelihood(np.frombuffer(task.point), task.noisy)
        except Exception as error:
            outcome = Failure(error)
    return Answer(process_name(), threading.get_ident(), outcome, time.perf_counter() - began)


class Failure:
    """An error in the user's code. Pickled as it is, some would break the pool."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __getstate__(self) -> bytes:
        return pickling.dumps(pickling.portable(self.error, pickling.dumps))

    def __setstate__(self, state: bytes) -> None:
        self.error = pickle.loads(state)


def _receive(task: Task) -> WorkerLikelihood | None:
    with _receiving:
        if task.token not in _received and task.payload is not None:
            try:
                _received[task.token] = WorkerLikelihood(pickle.loads(task.payload))
            except (ImportError, AttributeError) as error:
                raise ValueError(
                    f"A worker could not load the likelihood: {error}. Install the same packages "
                    "and modules on every worker."
                ) from error
            for old in list(_received)[:-_LIKELIHOODS_KEPT]:
                del _received[old]
        return _received.get(task.token)


def _position(generator: Any) -> bytes:
    if isinstance(generator, np.random.RandomState):
        # It makes normal draws in pairs, and hands out the second without touching its stream.
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator.getstate())


def _reseed(generator: Any) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(
            np.random.RandomState(type(generator._bit_generator)()).get_state(False)
        )
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)().state
    else:
        generator.seed()
