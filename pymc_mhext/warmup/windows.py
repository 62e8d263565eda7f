"""How a tuner asks for transitions, and what it learns from them."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Block, Chain
from pymc_mhext.kernel.state import COLUMNS
from pymc_mhext.stats import Column, Kind, Unsettled

_MOST_CANDIDATES = 20_000


@dataclass
class History:
    """The state after each draw. Or, from the kernel's log, one in ``every`` so many transitions.

    Only the log shows the independence candidates.
    """

    every: int = 0
    _states: list[Floats] = field(default_factory=list)
    _candidates: list[Floats] = field(default_factory=list)
    _seen: int = 0
    _kept: int = 0

    def add(self, block: Block) -> None:
        if not self.every:
            self._states.append(block.states.copy())
            return
        log, size = block.log.reshape(-1, block.log.shape[-1]), block.states.shape[1]
        self._states.append(log[-self._seen % self.every :: self.every, COLUMNS:-size].copy())
        self._seen += len(log)
        if self._kept < _MOST_CANDIDATES:
            self._candidates.append(log[log[:, Column.KIND] == Kind.INDEPENDENCE])
            self._kept += len(self._candidates[-1])

    @property
    def states(self) -> Floats:
        return np.concatenate(self._states)

    def candidates(self) -> tuple[Floats, Floats]:
        """The first independence candidates, rejected ones too, and their log p - log q."""
        log = np.concatenate(self._candidates)[:_MOST_CANDIDATES]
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


# A tuner yields windows that add up to PyMC's tuning draws, and resumes as each is finished.
type Tuner = Generator[Window, None, WarmupResult]


def run_unrecorded(chain: Chain, windows: Iterable[Window]) -> None:
    """Run windows at once, unseen by PyMC. No other step gets a turn meanwhile."""
    for draws, steps, history in windows:
        log = history is not None and history.every > 0
        while draws and steps:
            count = min(draws, chain.block_size(steps, log))
            draws -= count
            block = chain.run(count, steps, log, promised=draws)
            if history is not None:
                history.add(block)
