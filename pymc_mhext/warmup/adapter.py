"""What an adapter is, and what it is told. An adapter learns one thing, and knows no other one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_mhext.approximation.covariance import autocorrelation_times
from pymc_mhext.approximation.mixture import Mixture
from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.reparameterised import Coordinates
from pymc_mhext.stats import Unsettled
from pymc_mhext.target import Layout
from pymc_mhext.warmup.partners import Units
from pymc_mhext.warmup.search import Found
from pymc_mhext.warmup.windows import History

_LOUD = 0.5  # In log density. At this, a step of no length is accepted 72% of the time.
_BULK = (0.16, 0.84)  # The quantiles one standard deviation either side of a normal's mean.


@dataclass(frozen=True)
class Survey:
    """What is known once the search has ended, about the ``fitted`` elements."""

    fitted: Integers
    first_fit: Mixture | None  # None if no element is fitted.
    search: Found
    noise: float  # The standard deviation of the log density, where it matters.
    non_centred: Coordinates | None  # If the model is a hierarchy.
    spare_calls: Callable[[], float]  # How many the warm-up may still make.
    units: Units | None = None  # The integers that have partners among the reals.

    @property
    def adapts(self) -> bool:
        """Whether step sizes can follow the acceptance. Loud noise rejects the smallest step."""
        return self.noise < _LOUD


class WindowSummary:
    """What a window of ``length`` transitions showed."""

    def __init__(self, history: History, length: int, integers: Flags) -> None:
        self.history, self.length, self._integers = history, length, integers
        self.states, self.logps = history.states, history.logps

    @cached_property
    def still(self) -> Flags:
        """The elements that never moved."""
        return (self.states == self.states[0]).all(axis=0)

    @cached_property
    def spread(self) -> Floats:
        """Like each element's standard deviation, and the log density's, but robust to tails."""
        columns = np.column_stack([self.states, self.logps])
        low, high = np.quantile(columns, _BULK, axis=0)
        return np.where(high > low, (high - low) / 2, columns.std(axis=0))

    @cached_property
    def ess(self) -> Floats:
        """For each element, how many independent draws its mean is worth."""
        return len(self.states) / self._times[0, :-1]

    @cached_property
    def autocorr_times(self) -> Floats:
        """In transitions, of each element's location or spread, and last of the log density."""
        times = self._times.max(axis=0) * self.history.every
        # An integer that is certain never moves, nor does a flat density, and that is no fault.
        times[np.append(self._integers & self.still, not np.ptp(self.logps) > 0)] = 1.0
        return times

    @cached_property
    def _times(self) -> Floats:
        columns = np.column_stack([self.states, self.logps])
        # As ranks would, this keeps a few visits to a heavy tail from hiding all the others.
        tamed = np.arcsinh((columns - np.median(columns, axis=0)) / (3 * self.spread + 1e-300))
        return np.array([autocorrelation_times(tamed), autocorrelation_times(abs(tamed))])


class Adapter:
    """Some moves, and how they are learned. The kernel adapts their step sizes by itself.

    A subclass may change its moves in place, or the list of them, in ``init`` and ``update``.
    """

    unsettled = Unsettled(0)  # What it has to tell the user.

    def __init__(self, chain: Chain, moves: Sequence[Move] = ()) -> None:
        self.chain, self.moves = chain, list(moves)

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        """The kinds of move that it may make on this layout."""
        return []

    def init(self, survey: Survey) -> None:
        """Begin from what the search found."""

    def update(self, window: WindowSummary) -> None:
        """Learn from a window."""
