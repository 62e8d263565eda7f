"""Remembering what likelihood calls returned beside their values, until a draw needs it."""

from collections import OrderedDict

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.evaluation.journal import JournalWriter
from pymc_mhext.target.likelihood import Likelihood

_MOST_BYTES = 2**25
_ENTRY_BYTES = 300  # What Python spends on holding one.


class ByProducts:
    """Those of the latest calls that a run's chains have used, and always the current state's."""

    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood = likelihood
        self._held: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()
        self._bytes = 0

    def add(self, point: bytes, value: float, outputs: bytes, current: Floats) -> None:
        """Note a call. One that a checkpoint answered has no outputs until they are asked for."""
        self._forget(point)
        self._held[point] = (value, outputs)
        self._bytes += _ENTRY_BYTES + len(point) + len(outputs)
        while self._bytes > _MOST_BYTES and len(self._held) > 2:
            if (oldest := next(iter(self._held))) == current.tobytes():
                self._held.move_to_end(oldest)
                self._held.move_to_end(point)
            else:
                self._forget(oldest)

    def at(self, state: Floats, journal: JournalWriter | None, noisy: bool) -> Floats:
        """The outputs of the call that put a chain at this state."""
        point = state.tobytes()
        value, outputs = self._held.get(point, (np.nan, b""))
        if outputs:
            return np.frombuffer(outputs)
        if journal is not None:
            outputs = journal.outputs(point, value)
        if not outputs:  # The checkpoint was written with another `keep`, or with none.
            if noisy:
                return np.full(self._likelihood.output_size, np.nan)  # A new call would differ.
            outputs = self._likelihood.evaluate(state).outputs
            if journal is not None:
                journal.add_outputs(point, value, outputs)
                journal.flush()
        self.add(point, value, outputs, state)
        return np.frombuffer(outputs)

    def _forget(self, point: bytes) -> None:
        if (entry := self._held.pop(point, None)) is not None:
            self._bytes -= _ENTRY_BYTES + len(point) + len(entry[1])
