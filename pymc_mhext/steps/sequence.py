"""Making Ctrl-C end a run whose chains take turns in one process."""

import os

import numpy as np


class ChainSequence:
    """The chains of one ``pm.sample`` call.

    PyMC swallows a ``KeyboardInterrupt``, wherever it lands, and goes on to the next chain. So a
    chain that begins while the one before it is unfinished must be interrupted too.
    """

    def __init__(self, length: int) -> None:
        self.length, self._begun, self._process = length, 0, os.getpid()
        self._unfinished: str | None = None  # The entropy that the run's chains share.

    def begin_chain(self, origin: np.random.SeedSequence) -> None:
        """Raise ``KeyboardInterrupt`` if an earlier chain of this run was cut short."""
        self._begun += 1
        if os.getpid() != self._process or self._begun > self.length or not origin.spawn_key:
            return  # A later run, in forked workers or driven by hand.
        if self._unfinished == str(origin.entropy):
            raise KeyboardInterrupt
        self._unfinished = str(origin.entropy)

    def end_chain(self) -> None:
        """The latest chain has made all its draws."""
        self._unfinished = None
