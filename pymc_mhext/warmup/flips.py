"""The flips of integers that have partners, as in variable selection."""

import numpy as np

from pymc_mhext.arrays import Floats, Integers, Matrix
from pymc_mhext.kernel.move import MoveInfo
from pymc_mhext.moves.flip import Expansion, Scan, flip
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout
from pymc_mhext.warmup.adapter import Adapter, Survey, WindowSummary
from pymc_mhext.warmup.expansion import count_calls, expand, other_reals
from pymc_mhext.warmup.partners import categories
from pymc_mhext.warmup.probes import probe

_TARGET_ACCEPT = 0.6  # Of a whole run of updates.
_VISITS = 4  # The most for each unit in one run, and for an unsettled unit in one cycle.
_LONGEST_RUN = 64  # Where the likelihood is compiled: the saving in calls is then all but complete.
_UPDATE_COST = 0.1  # In evaluations of a compiled density.
_LEAST_PAIRED, _MOST_PAIRED = 0.1, 0.7  # Shares of a unit's updates. A pair costs about double.
_ALWAYS_REFITTED = 1  # Windows. The first expansion is about a state that may be far from typical.


class Flips(Adapter):
    """One move for all the units. Its expansion is measured again while long runs are rejected."""

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        both = (layout.integers & ~layout.summed).any() and not layout.integers.all()
        return [MoveInfo(Kind.FLIP, 2)] * bool(both)

    def init(self, survey: Survey) -> None:
        if survey.units is None:
            return
        chain, self._units, self._spare_calls = self.chain, survey.units, survey.spare_calls
        self._others, self._windows = other_reals(chain, self._units), 0
        self._calls = count_calls(self._units, self._others)
        if self._calls < self._spare_calls() / 2:
            self._measure(chain.current)
            self._use(np.ones(len(self._units.integers)))

    def update(self, window: WindowSummary) -> None:
        if not self.moves:
            return
        chain, [move] = self.chain, self.moves
        self._windows += 1
        poor = move.step_size < move.max_step_size / 2 and self._calls < window.length
        if (poor or self._windows <= _ALWAYS_REFITTED) and self._calls < self._spare_calls() / 3:
            state, own = chain.current.copy(), self._others[self._others < chain.layout.size]
            state[own] = np.median(window.states[len(window.states) // 2 :, own], axis=0)
            self._measure(state if chain.logps(state[None])[0] > -np.inf else chain.current)
        self._use(window.states[:, self._units.integers].std(axis=0))

    def _measure(self, state: Floats) -> None:
        chain, integers = self.chain, self._units.integers
        expansion = self._expansion = expand(chain, self._units, self._others, state)
        state = state.copy()
        state[expansion.elements] = expansion.centres
        shifted = probe(chain.logps, state, (integers, state[integers] + [[-1], [1]]))
        self._alone = (shifted > -np.inf).any(axis=0) | (categories(chain)[integers] != 2)
        self._affinities = _affinities(expansion, chain.layout.size)

    def _use(self, spread: Floats) -> None:
        """Visit more often the units whose integers vary, and step each by its own spread."""
        chain, expansion, count = self.chain, self._expansion, len(spread)
        unordered = (categories(chain)[self._units.integers] > 0) | (expansion.counts == 2)
        weights = self._affinities.copy()
        # Any other unit may be the one to swap with.
        weights[:, :count] += (1 - np.eye(count)) * _LEAST_PAIRED / max(count - 1, 1)
        totals = weights.sum(axis=1)
        scan = Scan(
            order=_cycle(np.rint(1 + (_VISITS - 1) * np.minimum(2 * spread, 1) ** 2).astype(int)),
            reaches=np.where(unordered, 0.0, np.maximum(spread, 1.0)),
            alone=self._alone,
            pair_probs=np.where(self._alone, totals, totals > 0).clip(0, _MOST_PAIRED),
            mates=weights.cumsum(axis=1),
        )
        python, prior = chain.target.calls_python, chain.target.stages[: chain.target.first_costly]
        longest = min(_VISITS * count, np.inf if python else _LONGEST_RUN)
        new = flip(expansion, scan, prior, min(count, longest))
        [move] = self.moves = self.moves or [new]  # It keeps what has been learned about it.
        move.routine, move.max_step_size = new.routine, longest
        move.target_accept, move.multiscale = _TARGET_ACCEPT, True
        move.cost = 1.0 if python else 1 + _UPDATE_COST * move.step_size


def _affinities(expansion: Expansion, size: int) -> Matrix:
    """How much each unit's partners gain from moving with each mate's, by their correlation."""
    count, bounds = len(expansion.lowest), expansion.bounds
    hessian = expansion.hessian[count:, count:]
    widest = np.where(expansion.active > 0, expansion.precisions, np.inf).min(axis=1)[count:]
    precisions = np.maximum(-np.diag(hessian), 0) + widest
    squares = np.minimum(hessian**2 / np.outer(precisions, precisions), 0.99)
    squares[:, expansion.elements[count:] >= size] = 0  # Another step's.
    for axis in 0, 1:
        squares = np.maximum.reduceat(squares, bounds[:-1] - count, axis=axis)
    np.fill_diagonal(squares, 0)
    return (squares**4 / (1 - squares))[:count]  # Next to nothing below a correlation of 0.6.


def _cycle(visits: Integers) -> Integers:
    """An order in which each unit's visits are evenly spaced."""
    units = np.arange(len(visits)).repeat(visits)
    turns = np.arange(len(units)) - (visits.cumsum() - visits)[units]
    return units[np.argsort((turns + (units + 0.5) / len(visits)) / visits[units], kind="stable")]
