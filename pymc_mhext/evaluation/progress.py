"""Telling the user how a long warm-up is going, since PyMC's bar stands still until a draw."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pymc_mhext.arrays import Integers
from pymc_mhext.kernel.state import Counter

_LOG = logging.getLogger("pymc")
_INTERVAL = 20.0  # Seconds between lines.
_OVERRUN = 1.5  # Work that has outlasted its estimate is taken to last half as long again.
_LOOKS = 20  # At the clock, in each interval.


class Progress:
    """What a step's chains are doing. While it is ``watching``, it logs a line now and then.

    The lines come from a thread, so they go on during a batch of calls, or one long call.
    """

    def __init__(self, label: str = "") -> None:
        self._label, self._logged = label, time.monotonic()
        self._modes: int | None = None
        self._working = False
        self._watcher: threading.Thread | None = None
        self._wake = threading.Event()
        self.follow(np.zeros(len(Counter), dtype=np.int64))

    def follow(self, counters: Integers) -> None:
        """Report on the chain with these counters from now on."""
        self._counters, self._phase, self._expected_calls = counters, "tuning", 0
        self._since = (time.monotonic(), int(counters[Counter.CALLS]))

    def update(
        self, *, phase: str | None = None, modes: int | None = None, expected_calls: float = 0
    ) -> None:
        """Say what the next line should. ``expected_calls`` includes those already made."""
        self._phase = phase or self._phase
        self._modes = self._modes if modes is None else modes
        self._expected_calls = int(expected_calls) or self._expected_calls

    @contextmanager
    def watching(self, wanted: bool = True) -> Iterator[None]:
        """Around work that may be long. When it is not ``wanted``, the thread is let go."""
        if not wanted:
            self.rest()
        elif self._watcher is None or not self._watcher.is_alive():
            self._wake.clear()
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        self._working = wanted
        try:
            yield
        finally:
            self._working = False

    def rest(self) -> None:
        """End the thread, so that the process can fork safely."""
        if self._watcher is not None:
            self._wake.set()
            self._watcher.join()
            self._watcher = None

    def _watch(self) -> None:
        idle = 0  # PyMC tells a step nothing when a run ends early outside it.
        while idle < _LOOKS and not self._wake.wait(_INTERVAL / _LOOKS):
            idle = 0 if self._working else idle + 1
            if self._working and time.monotonic() - self._logged >= _INTERVAL:
                self._logged = time.monotonic()
                _LOG.info(self._line())

    def _line(self) -> str:
        calls, (began, calls_before) = int(self._counters[Counter.CALLS]), self._since
        line = f"{self._label}: {self._phase}, {calls:,} likelihood calls so far"
        if self._modes is not None:
            line += f", {self._modes} mode{'s' * (self._modes != 1)} found"
        if calls > calls_before and self._expected_calls:
            expected = self._expected_calls if calls < self._expected_calls else _OVERRUN * calls
            pace = (time.monotonic() - began) / (calls - calls_before)
            line += f", roughly {_duration((expected - calls) * pace)} to go"
        return f"{line}."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
