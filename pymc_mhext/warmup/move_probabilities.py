"""How often to pick each move: by expected squared jump for each unit of cost, with a floor.

The criterion is Pasarica and Gelman's (2010), applied to each element. An element's jumps add up
over the moves, and its autocorrelation time is about their inverse. The probabilities minimise the
sum of the squared times, so effort goes to whatever moves the slowest elements.
"""

from collections.abc import Sequence

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.stats import Kind
from pymc_mhext.warmup.adapter import WindowSummary

# Jumps do not show where a move sticks, so each kind keeps a share. The slower the chain, the more.
_LEAST_FLOOR, _MOST_FLOOR = 0.03, 0.3
_FIRST_INDEPENDENCE = 7.0  # Its odds against each other kind at first. Its candidates feed the fit.
_SCALING_ODDS = 4.0  # In the floor. No other move leaves a neck that the fit has not seen.
_HOPE = 0.3  # A squared jump credited to each move, so that one that was seldom tried is not lost.
_MEMORY = 0.3  # What the earlier windows count for. The moves have improved since.
_FREE_COST = 0.1  # Of a candidate that equals the state, which needs no density.
_ITERATIONS = 20


class Selection:
    """Moves that are picked with fixed probabilities, or with none, in turn."""

    def __init__(self, fixed: Floats | None = None) -> None:
        self._fixed = fixed

    def probs(self, moves: Sequence[Move]) -> Floats | None:
        return self._fixed

    def update(self, window: WindowSummary) -> None:
        """Learn from a window of the chain's present moves."""


class BySquaredJump(Selection):
    """Probabilities that are learned from each window."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._probs: dict[Move, float] = {}
        self._totals: dict[Move, tuple[float, Floats | float]] = {}  # Of costs, and of jumps.

    def probs(self, moves: Sequence[Move]) -> Floats:
        """A move that has not been tried gets its kind's even share."""
        first = _even(moves) * [_FIRST_INDEPENDENCE ** (m.kind == Kind.INDEPENDENCE) for m in moves]
        if not all(move in self._probs for move in moves if move.kind == Kind.INDEPENDENCE):
            return first
        return np.array(
            [self._probs.get(*pair) for pair in zip(moves, first / first.sum(), strict=True)]
        )

    def update(self, window: WindowSummary) -> None:
        chain, moves = self._chain, self._chain.moves
        elements = np.array([move.element for move in moves])
        single, costs = elements >= 0, np.array([move.cost for move in moves])
        joint_rates, single_rates = self._jumps_for_each_cost()

        def rates(efforts: Floats) -> Floats:
            alone = np.bincount(elements[single], efforts[single] * single_rates, len(times))
            return efforts[~single] @ joint_rates + alone + 1e-300

        # Short jumps overstate how fast an element forgets, so the measured times set the scale.
        times, efforts = window.autocorr_times, chain.move_probs * costs
        scales = times * rates(efforts / efforts.sum()) * np.append(~window.still, (~single).any())
        floor = _even(moves)
        share = _MOST_FLOOR - (_MOST_FLOOR - _LEAST_FLOOR) / times.max() ** 0.5
        efforts, gains = floor.copy(), np.zeros(len(moves))
        for _ in range(_ITERATIONS):  # The multiplicative algorithm of optimal design.
            rate = rates(share * floor + (1 - share) * efforts)
            urgency = (scales / rate) ** 2 / rate
            gains[~single], gains[single] = (
                joint_rates @ urgency,
                single_rates * urgency[elements[single]],
            )
            efforts = efforts * (gains / (gains.max() + 1e-300) + 1e-12) ** 0.5
            efforts /= efforts.sum()
        probs = (share * floor + (1 - share) * efforts) / costs
        self._probs = dict(zip(moves, probs / probs.sum(), strict=True))
        np.divide(1, window.spread, out=chain.inverse_scale, where=window.spread > 0)

    def _jumps_for_each_cost(self) -> tuple[Floats, Floats]:
        """A row for each joint move, and a number for each of the others."""
        rows = iter(self._chain.joint_jumps)
        joint: list[Floats | float] = []
        single: list[Floats | float] = []
        for move in self._chain.moves:
            cost, jumps = self._totals.get(move, (0.0, 0.0))
            cost = _MEMORY * cost + move.cost * max(move.proposed, _FREE_COST * move.chosen)
            jumps = _MEMORY * jumps + (next(rows) if move.element < 0 else move.squared_jump)
            self._totals[move] = cost, jumps
            (joint if move.element < 0 else single).append((jumps + _HOPE) / (cost + move.cost))
        return np.array(joint).reshape(-1, len(self._chain.inverse_scale)), np.array(single)


def _even(moves: Sequence[Move]) -> Floats:
    """Probabilities that are equal within a kind, and for each kind but scalings."""
    kinds = np.array([move.kind for move in moves])
    shares = np.where(kinds == Kind.SCALING, _SCALING_ODDS, 1) / np.bincount(kinds)[kinds]
    return shares / shares.sum()
