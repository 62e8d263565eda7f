"""How a tuner asks for transitions, and what it learns from them."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Block, Chain
from pymc_mhext.kernel import COLUMNS
from pymc_mhext.stats import Column, Kind


@dataclass
class History:
    """The states of some draws and, if asked for, every independence candidate behind them."""

    with_candidates: bool = False
    _states: list[Floats] = field(default_factory=list)
    _logs: list[Floats] = field(default_factory=list)

    def add(self, block: Block) -> None:
        self._states.append(block.states.copy())
        if self.with_candidates:
            log = block.log.reshape(-1, block.log.shape[-1])
            self._logs.append(log[log[:, Column.KIND] == Kind.INDEPENDENCE])

    @property
    def states(self) -> Floats:
        return np.concatenate(self._states)

    def candidates(self) -> tuple[Floats, Floats]:
        """The independence candidates, rejected ones too, and their log weights log p - log q."""
        log = np.concatenate(self._logs)
        with np.errstate(invalid="ignore"):
            log_weights = log[:, Column.LOGP_CANDIDATE] - log[:, Column.LOGQ_FORWARD]
        size = (log.shape[1] - COLUMNS) // 2
        return log[:, -size:], np.where(np.isfinite(log_weights), log_weights, -np.inf)


class Window(NamedTuple):
    """A request for draws of ``steps`` transitions each. With no steps, the chain stands still."""

    draws: int
    steps: int
    history: History | None = None


class Tuning(NamedTuple):
    """What a tuner decided."""

    steps: int  # Transitions in each later draw.
    choices: str = ""  # For the log.
    doubt: str = ""  # For a warning.


# A tuner yields windows that add up to PyMC's tuning draws, and resumes as each is finished.
type Tuner = Generator[Window, None, Tuning]


def rehearse(chain: Chain, windows: Iterator[Window] | list[Window]) -> None:
    """Run windows at once, unseen by PyMC. No other step gets a turn meanwhile."""
    for draws, steps, history in windows:
        log = history is not None and history.with_candidates
        while draws and steps:
            count = min(draws, chain.block_size(steps, log))
            draws -= count
            block = chain.run(count, steps, log, promised=draws)
            if history is not None:
                history.add(block)
