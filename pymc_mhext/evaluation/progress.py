"""Telling the user how a long warm-up is going, since PyMC's bar stands still until a draw."""

import logging
import threading
import time

from pymc_mhext.arrays import Integers
from pymc_mhext.kernel.state import Counter

_LOG = logging.getLogger("pymc")
_INTERVAL = 20.0  # Seconds between lines.
_LOOKS = 20  # At the clock in each interval. The thread ends after half as many with no work.


class Progress:
    """What a chain is doing. While it is in use as a context, it logs a line now and then.

    The lines come from a thread, so they go on during a batch of calls, or one long call.
    """

    def __init__(self, counters: Integers) -> None:
        self.label, self._counters = "", counters
        self._phase, self._modes, self._expected_calls = "tuning", 0, 0
        self._working = False
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()
        self._since: tuple[float, int] | None = None  # The time and the calls, for the rate.
        self._logged = 0.0

    def update(
        self, *, phase: str | None = None, modes: int | None = None, expected_calls: float = 0
    ) -> None:
        """Say what the next line should. ``expected_calls`` includes those already made."""
        self._phase = phase or self._phase
        self._modes = self._modes if modes is None else modes
        self._expected_calls = int(expected_calls) or self._expected_calls

    def close(self) -> None:
        """No more lines are wanted."""
        self._closed.set()

    def __enter__(self) -> None:
        if self._closed.is_set():
            return
        if self._since is None:
            self._logged = time.monotonic()
            self._since = (self._logged, int(self._counters[Counter.CALLS]))
        self._working = True
        if self._watcher is None or not self._watcher.is_alive():
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()

    def __exit__(self, *error: object) -> None:
        self._working = False

    def _watch(self) -> None:
        idle = 0  # PyMC tells a step nothing when a run ends early outside it.
        while idle < _LOOKS / 2 and not self._closed.wait(_INTERVAL / _LOOKS):
            idle = 0 if self._working else idle + 1
            if self._working and time.monotonic() - self._logged >= _INTERVAL:
                self._logged = time.monotonic()
                _LOG.info(self._line())

    def _line(self) -> str:
        assert self._since is not None
        calls, seconds = int(self._counters[Counter.CALLS]), time.monotonic() - self._since[0]
        line = f"{self.label}: {self._phase}, {calls:,} likelihood calls in {_duration(seconds)}"
        if self._modes:
            line += f", {self._modes} mode{'s' * (self._modes > 1)} found"
        if self._since[1] < calls < self._expected_calls:
            left = (self._expected_calls - calls) * seconds / (calls - self._since[1])
            line += f", roughly {_duration(left)} to go"
        return f"{line}."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
