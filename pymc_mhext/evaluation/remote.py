"""What runs in an executor's worker."""

import gc
import itertools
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
from pymc_mhext.target.likelihood import Likelihood

_HOST = socket.gethostname()
_LIKELIHOODS_KEPT = 8

# Threads, and processes forked later, find the likelihood here and need nothing sent.
offered: weakref.WeakValueDictionary[str, Likelihood] = weakref.WeakValueDictionary()
_received: dict[str, Likelihood] = {}
_own_noise: set[tuple[int, str]] = set()
_preparing = threading.Lock()
_times_asked = itertools.count()


class Task(NamedTuple):
    """One likelihood call."""

    token: str  # Names the likelihood.
    serial: int  # Dask would merge tasks that are equal.
    point: bytes
    noisy: bool
    payload: bytes | None  # The pickled likelihood, if a worker has asked for it.


class Answer(NamedTuple):
    """A task's outcome: a log likelihood, the user's error, or None to ask for the payload."""

    process: str
    thread: int
    outcome: Any
    seconds: float


def process_name() -> str:
    """A name that no other process of a cluster has."""
    return f"{_HOST}:{os.getpid()}"


def evaluate(task: Task) -> Answer:
    """Do a task. Only a failure of the worker itself is raised."""
    likelihood, began = _find(task), time.perf_counter()
    outcome: Any = None
    if likelihood is None:
        # Waiting ever longer keeps this worker from spinning until the payload reaches it.
        time.sleep(min(0.05, 2e-4 * next(_times_asked)))
    else:
        try:
            state = np.frombuffer(task.point)
            if task.noisy:
                _separate_noise(task.token, likelihood, state)
            outcome = likelihood(state)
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


def _find(task: Task) -> Likelihood | None:
    global _times_asked
    if likelihood := offered.get(task.token):
        return likelihood
    with _preparing:
        if task.token not in _received and task.payload is not None:
            try:
                _received[task.token] = pickle.loads(task.payload)
            except (ImportError, AttributeError) as error:
                raise ValueError(
                    f"A worker could not load the likelihood: {error}. Install the same packages "
                    "and modules on every worker."
                ) from error
            _times_asked = itertools.count()
            for old in list(_received)[:-_LIKELIHOODS_KEPT]:
                del _received[old]
        return _received.get(task.token)


def _separate_noise(token: str, likelihood: Likelihood, state: Floats) -> None:
    """Reseed, once, each generator that the likelihood draws from.

    A fork or a pickle gives every worker a copy of the same stream. The same noise would then
    come up for one candidate after another, and bias the chain.
    """
    with _preparing:
        if (os.getpid(), token) in _own_noise:
            return
        kinds = (np.random.BitGenerator, random.Random)
        found = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
        before = [_position(generator) for generator in found]
        likelihood(state)
        for generator, position in zip(found, before, strict=True):
            if _position(generator) == position:
                continue
            if isinstance(generator, random.Random):
                generator.seed()
            else:
                generator.state = type(generator)().state
        _own_noise.add((os.getpid(), token))


def _position(generator: Any) -> bytes | None:
    if isinstance(generator, random.SystemRandom):
        return None
    is_numpy = isinstance(generator, np.random.BitGenerator)
    return pickle.dumps(generator.state if is_numpy else generator.getstate())
