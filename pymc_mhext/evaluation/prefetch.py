"""Finding the candidates that a chain is about to need, by running the kernel ahead of it."""

from collections import Counter as Multiset
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.evaluation.cache import EvaluationCache
from pymc_mhext.kernel.loop import Loop, Parts
from pymc_mhext.kernel.state import Counter
from pymc_mhext.native.routine import Pair, Rng, addresses, python_routine
from pymc_mhext.stats import Column, Kind, Reason

_LONGEST_HORIZON = 4096  # Transitions.
_WORTH_A_CALL = 0.03  # The least chance of being needed for which a candidate is evaluated.


class Prefetcher:
    """A dry run of the chain, in which every candidate not yet evaluated is taken to be rejected.

    Independence candidates come out right unless the choice of move depends on the state. A walk's
    are right until the first acceptance. A wrong guess wastes a call and cannot change the draws.
    """

    def __init__(
        self,
        parts: Parts,
        cache: EvaluationCache,
        snapshot: Callable[[], Any],
        restore: Callable[[Any], None],
    ) -> None:
        assert cache.workers is not None
        state, kernel, buffers = parts
        self._cache, self._workers = cache, cache.workers
        self._snapshot, self._restore = snapshot, restore
        self._counters, self._moves = state.counters, state.moves
        self._routine = python_routine(self._guess)
        self._independent = (state.moves["kind"] == Kind.INDEPENDENCE).any()
        self._log = np.empty((_LONGEST_HORIZON, buffers.log.shape[1]))
        stages = np.vstack([kernel.stages[:-1], addresses([self._routine])])
        no_draws = buffers._replace(log=self._log, states=buffers.states[:0])
        self._loop = Loop(Parts(state, kernel._replace(stages=stages), no_draws))
        self._foreseen = 0

    def prepare(self, wanted: int, promised: int) -> int:
        """Queue the coming candidates, and return how many transitions may now be made."""
        if self._foreseen == 0 or self._cache.surprised:
            self._foreseen = self._request(wanted + promised)
        self._foreseen -= 1
        return 1  # After any transition, the chain may turn out to have left the dry run's path.

    def _request(self, to_come: int) -> int:
        """Request candidates. Returns how many transitions can pass before a new plan is due."""
        reach = 4 * self._workers.depth if self._independent else self._workers.width + 1
        horizon = self._dry_run(min(to_come, reach, _LONGEST_HORIZON))
        acceptance = self._acceptance()
        outcomes = self._log[:horizon, [Column.KIND, Column.REASON]].astype(int).tolist()
        lasts = horizon if horizon == to_come else horizon // 2  # The queue must not run dry.
        chance = 1.0  # That the chain will be where the dry run is.
        needed, guesses = [], []
        for position, point, known in self._asked:
            kind, reason = outcomes[position]
            if kind == Kind.INDEPENDENCE or chance == 1:
                needed.append(point)
            else:
                lasts = min(lasts, position)
                if chance > _WORTH_A_CALL:
                    guesses.append((-chance, position, point))
            if not known:
                chance *= 1 - acceptance[kind]
            elif kind == Kind.INDEPENDENCE and reason == Reason.ACCEPTED:
                # From wherever else it is, the chain may well accept this candidate too.
                chance += (1 - chance) * acceptance[kind]
        self._cache.request(needed, [point for *_, point in sorted(guesses)])
        return max(lasts, 1)

    def _dry_run(self, transitions: int) -> int:
        """Fill the log and note each candidate. Returns how many transitions were made."""
        self._workers.collect(wait=False)
        self._asked: list[tuple[int, bytes, bool]] = []
        self._visits: Multiset[bytes] = Multiset()
        saved = self._snapshot()
        try:
            self._counters[Counter.POSITION] = 0
            # A proposal that fails here may never be asked the same by the real chain.
            with suppress(Exception):
                self._loop.advance(transitions, False)
            made = int(self._counters[Counter.POSITION])
        finally:
            self._restore(saved)
        self._asked = [asked for asked in self._asked if asked[0] < made]
        return made

    def _acceptance(self) -> Floats:
        """The rate so far of each kind of move, which starts from one in three."""
        accepted, proposed = (
            np.bincount(self._moves["kind"], self._moves[total], len(Kind))
            for total in ("accepted", "proposed")
        )
        return (accepted + 1) / (proposed + 3)

    def _guess(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        point = x.tobytes()
        value = self._cache.peek(point, self._visits[point])
        self._visits[point] += 1
        self._asked.append((int(self._counters[Counter.POSITION]), point, value is not None))
        return -np.inf if value is None else value, 0.0
