"""Finding the candidates that a chain is about to need, by running the kernel ahead of it."""

from collections import Counter as Multiset
from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_mhext import kernel
from pymc_mhext.arrays import Floats
from pymc_mhext.evaluation.ledger import Ledger
from pymc_mhext.kernel import Counter
from pymc_mhext.native.routine import Pair, Rng, addresses, hold, python_routine
from pymc_mhext.stats import Column, Kind, Reason

_HORIZON = 384  # Transitions. A queue of at least half this keeps up to 192 workers busy.
_WALK_HORIZON = 24
_WORTH_A_CALL = 0.05  # The least chance of being needed for which a candidate is evaluated.


class Lookahead:
    """A dry run of the chain, in which every candidate not yet evaluated is taken to be rejected.

    Independence candidates come out right whatever really happens. A walk's are right until the
    first acceptance. A wrong guess wastes a call and cannot change the draws.
    """

    def __init__(
        self,
        state: kernel.State,
        ledger: Ledger,
        snapshot: Callable[[], Any],
        restore: Callable[[Any], None],
    ) -> None:
        self._ledger, self._snapshot, self._restore = ledger, snapshot, restore
        self._counters, self._moves = state.counters, state.moves
        self._routine = python_routine(self._guess)
        independent = (state.moves["kind"] == Kind.INDEPENDENCE).any()
        self._log = np.empty((_HORIZON if independent else _WALK_HORIZON, state.log.shape[1]))
        stages = np.vstack([state.stages[:-1], addresses([self._routine])])
        self._held = hold(
            state._replace(stages=stages, log=self._log, draw_states=state.draw_states[:0])
        )
        self._foreseen = 0

    def prepare(self, wanted: int, promised: int) -> int:
        """Queue the coming candidates, and return how many transitions may now be made."""
        if self._foreseen == 0:
            self._foreseen = self._plan(min(wanted + promised, len(self._log)))
        count = min(wanted, self._foreseen)
        self._foreseen -= count
        return count

    def _plan(self, horizon: int) -> int:
        self._ledger.collect(wait=False)
        self._asked: list[tuple[int, bytes, bool]] = []
        self._visits: Multiset[bytes] = Multiset()
        saved = self._snapshot()
        try:
            self._counters[Counter.POSITION] = 0
            kernel.advance(self._held, horizon, False)
        finally:
            self._restore(saved)

        rejection = {kind: self._rejection_rate(kind) for kind in Kind}
        outcomes = self._log[:horizon, [Column.KIND, Column.REASON]].astype(int).tolist()
        certain = horizon if horizon < len(self._log) else horizon // 2
        chance, wanted = 1.0, []  # The chance that the dry run is where the chain will be.
        for position, point, known in self._asked:
            kind, reason = outcomes[position]
            independent = kind == Kind.INDEPENDENCE
            if not independent and chance < 1:
                certain = min(certain, position)
            if independent or chance > _WORTH_A_CALL:
                wanted.append(point)
            if not known:
                chance *= rejection[kind]
            elif independent and reason == Reason.ACCEPTED:
                chance = max(chance, 0.5)
        self._ledger.request(wanted)
        return certain

    def _rejection_rate(self, kind: Kind) -> float:
        moves = self._moves[self._moves["kind"] == kind]
        return 1 - (moves["accepted"].sum() + 1) / (moves["proposed"].sum() + 3)

    def _guess(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        point = x.tobytes()
        value = self._ledger.peek(point, self._visits[point])
        self._visits[point] += 1
        self._asked.append((int(self._counters[Counter.POSITION]), point, value is not None))
        return -np.inf if value is None else value, 0.0
