"""How a tuner asks for transitions, and what it learns from them."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Block, Chain
from pymc_mhext.kernel.state import COLUMNS, LOG_JACOBIAN
from pymc_mhext.stats import Column, Kind, Unsettled

_CANDIDATES, _CANDIDATE_NUMBERS = 20_000, 2**21  # More would only slow the fit, or fill the memory.


@dataclass
class History:
    """The state after each draw. Or, from the kernel's log, one in ``every`` so many transitions.

    Only the log shows the log densities, and the independence candidates.
    """

    every: int = 0
    _states: list[Floats] = field(default_factory=list)
    _logps: list[Floats] = field(default_factory=list)
    _candidates: list[Floats] = field(default_factory=list)
    _seen: int = 0
    _kept: int = 0

    def add(self, block: Block) -> None:
        if not self.every:
            self._states.append(block.states.copy())
            return
        log, size = block.log.reshape(-1, block.log.shape[-1]), block.states.shape[1]
        kept = log[-self._seen % self.every :: self.every]
        self._states.append(kept[:, COLUMNS:-size].copy())
        self._logps.append(kept[:, Column.LOGP_CURRENT] + kept[:, LOG_JACOBIAN])
        self._seen += len(log)
        room = min(_CANDIDATES, _CANDIDATE_NUMBERS // size) - self._kept
        if room > 0:
            self._candidates.append(log[log[:, Column.KIND] == Kind.INDEPENDENCE][:room])
            self._kept += len(self._candidates[-1])

    @property
    def states(self) -> Floats:
        return np.concatenate(self._states)

    @property
    def logps(self) -> Floats:
        """At each state, in its own space."""
        return np.concatenate(self._logps)

    def candidates(self) -> tuple[Floats, Floats]:
        """The first independence candidates, rejected ones too, and their log p - log q."""
        log = np.concatenate(self._candidates)
        with np.errstate(invalid="ignore"):
            log_weights = log[:, Column.LOGP_CANDIDATE] - log[:, Column.LOGQ_FORWARD]
        size = (log.shape[1] - COLUMNS) // 2
        return log[:, -size:], np.where(np.isfinite(log_weights), log_weights, -np.inf)


class Window(NamedTuple):
    """A request for draws of ``steps`` transitions each. With no steps, the chain stands still."""

    draws: int
    steps: int
    history: History | None = None


class WarmupResult(NamedTuple):
    """What a tuner decided."""

    steps: int  # Transitions in each later draw.
    choices: str = ""  # For the log.
    unsettled: Unsettled = Unsettled(0)  # This and the rest reach `report`: see `stats.Warmup`.
    modes: int = 0
    missed_share: float = np.nan
    constant_error: float = 0.0
    notes: str = ""  # Further sentences for the log.


# A tuner yields windows that add up to PyMC's tuning draws, and resumes as each is finished.
type Tuner = Generator[Window, None, WarmupResult]


def run_unrecorded(chain: Chain, window: Window) -> None:
    """Run a window at once, unseen by PyMC. No other step gets a turn meanwhile."""
    draws, steps, history = window
    log = history is not None and history.every > 0
    while draws and steps:
        count = min(draws, chain.block_size(steps, log))
        draws -= count
        block = chain.run(count, steps, log, promised=draws)
        if history is not None:
            history.add(block)


def run_tuner[Result](chain: Chain, tuner: Generator[Window, None, Result]) -> Result:
    """Run all of a tuner's windows at once."""
    try:
        while True:
            run_unrecorded(chain, next(tuner))
    except StopIteration as end:
        return end.value
