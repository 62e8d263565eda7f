"""Watching one chain's draws, to tell its user what tuning chose and what went wrong."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from pymc_mhext import stats
from pymc_mhext.advice import (
    FEWEST_CANDIDATES,
    HARDLY,
    MoveTotals,
    StepSummary,
    acceptance,
    diagnose,
)
from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Block, Chain
from pymc_mhext.kernel.state import Counter
from pymc_mhext.stats import Kind, Stillness, Unsettled, stat_name
from pymc_mhext.steps.certainty import judge_stillness
from pymc_mhext.steps.host import Message
from pymc_mhext.target import Slot
from pymc_mhext.target.propriety import has_run_away
from pymc_mhext.target.sums import is_constrained
from pymc_mhext.target.variables import count_categories
from pymc_mhext.warmup.windows import History, WarmupResult, Window

_NUMBERS = re.compile(r"\d[\d.e+-]*|\W")
_WEIGHTS_KEPT = 200_000  # Enough to judge a proposal's tails.
_MANY_STEPS = 8
_STILL_DRAWS = 64  # An integer that holds still for so long is tested for certainty,
_SNAPSHOTS = 32  # with the states of this many further draws.
_SMALL_MODEL = 32  # Elements, up to which testing a few of an array takes milliseconds.
_TEST_DRAWS = 1000  # The test may cost as many calls of Python code as these draws would,
_TEST_CALLS = 50_000  # or this many of compiled code.


class Health:
    """The health of one chain. ``statistics`` holds those that are the same from draw to draw."""

    def __init__(self, chain: Chain, name: str, learns: bool) -> None:
        self._chain, self._name, self._learns = chain, name, learns
        self._integers = {
            stat_name(name, stats.STILLNESS, slot.name): slot
            for slot in chain.layout.slots
            if slot.integer
        }
        self.statistics: dict[str, Any] = dict.fromkeys(self._integers, int(Stillness.UNKNOWN))
        self._tuning: WarmupResult | None = None
        self._note_warmup(WarmupResult(0))
        self._weights: list[Floats] = []
        self._weights_wanted = _WEIGHTS_KEPT if chain.tallies[0].kind == Kind.INDEPENDENCE else 0
        self._hastings: list[float] = []
        self._transitions = 0

    def end_tuning(self, tuning: WarmupResult) -> list[Message]:
        """The line that lets a user budget likelihood calls. Empty if nothing was chosen."""
        self._tuning, self._tuned_state = tuning, self._chain.current.copy()
        self._note_warmup(tuning)
        if not tuning.choices:
            return []
        text = (
            f"{self._name}: Tuning made {self._chain.calls:,} likelihood calls and chose "
            f"{tuning.choices}. Each draw now makes {tuning.steps} transition(s), each of at most "
            f"one call. {tuning.notes}"
        ).rstrip()
        return [Message(text, logging.INFO, "tuning")]

    def windows(self, draws: int, steps: int) -> Iterator[Window]:
        """The kept draws. After the first few, any integer that has not moved is tested."""
        self._transitions += draws * steps
        if self._integers and draws > _STILL_DRAWS + _SNAPSHOTS:
            yield Window(_STILL_DRAWS, steps, history := History())
            draws -= _STILL_DRAWS
            moved = np.ptp(history.states, axis=0) > 0
            if self._still(moved):
                states = []
                for _ in range(_SNAPSHOTS):
                    yield Window(1, steps)
                    states.append(self._chain.current.copy())  # With other steps' variables.
                draws -= _SNAPSHOTS
                self._test_certainty(np.array(states), moved, steps)
        yield Window(draws, steps)

    def observe(self, block: Block, whole_model: bool) -> None:
        """Take note of some draws. Weights mean nothing while other steps change the target."""
        if self._tuning is None:
            return
        self._hastings += block.scalars[:10, 1].tolist()
        if whole_model and self._weights_wanted > 0:
            self._weights.append(block.weights.copy())
            self._weights_wanted -= len(block.weights)

    def closing_messages(self) -> list[Message]:
        """What went wrong in the whole chain, and what its checkpoint saved."""
        cache, step = self._chain.cache, self._summary()
        problems = [f.text for f in diagnose(step, self._is_slow(step)) if f.is_problem]
        # Chains that have the same problem differ only in its numbers.
        messages = [Message(text, logging.WARNING, _NUMBERS.sub("", text)) for text in problems]
        if cache is not None and cache.stored:
            text = (
                f"{self._name}: The checkpoint held {cache.stored:,} likelihood values for this "
                f"chain, and {cache.computed:,} more were computed."
            )
            messages.append(Message(text, logging.INFO))
        return messages

    def _note_warmup(self, result: WarmupResult) -> None:
        if self._learns:
            found = result.unsettled, result.modes, result.missed_share, result.constant_error
            row = np.array(found, np.float32)
            self.statistics[stat_name(self._name, stats.WARMUP)] = row

    def _still(self, moved: np.ndarray) -> dict[str, Slot]:
        """The variables to test. In a large or slow model, only those that are wholly still."""
        chain = self._chain
        small = len(chain.current) <= _SMALL_MODEL and not chain.target.calls_python
        return {
            key: slot
            for key, slot in self._integers.items()
            if not moved[slot.span].any()
            or (small and not moved[slot.span].all() and not chain.layout.summed[slot.span].any())
        }

    def _test_certainty(self, states: Floats, moved: np.ndarray, steps: int) -> None:
        chain, layout = self._chain, self._chain.layout
        moved = moved | (np.ptp(states[:, : layout.size], axis=0) > 0)
        if not (layout.integers.all() or moved[~layout.integers].any()):
            return  # If the continuous variables are stuck too, the states show nothing.
        others = layout.value_slots[len(layout.slots) :]
        integers = np.concatenate([layout.integers, *(np.full(s.size, s.integer) for s in others)])
        budget = _TEST_DRAWS * steps if chain.target.calls_python else _TEST_CALLS
        for key, slot in self._still(moved).items():
            frozen = np.zeros(len(integers), dtype=bool)
            frozen[slot.span] = ~moved[slot.span]
            still = bool(frozen[slot.span].all())
            whole = still and not self._is_flipped_with_others(slot, moved)
            tied = bool(whole and integers.sum() > 1 and is_constrained(layout, slot))
            found = judge_stillness(
                chain.logps, states, frozen, integers, chain.rng, budget, whole, tied
            )
            if found >= Stillness.STUCK:
                self.statistics[key] = found - slot.start
            elif whole:  # That some elements are certain says nothing of the variable.
                self.statistics[key] = int(found)
            elif still:
                self.statistics[key] = int(Stillness.CERTAIN)

    def _is_flipped_with_others(self, slot: Slot, moved: np.ndarray) -> bool:
        """A lone indicator is judged as an element of an array would be, if its fellows move."""
        chain = self._chain
        indicators = chain.layout.mask(lambda s: s.size == 1 and count_categories(s.variable) == 2)
        flips = any(move.kind == Kind.FLIP for move in chain.moves)
        return flips and bool(indicators[slot.start] and moved[indicators].any())

    def _summary(self) -> StepSummary:
        chain, tuning = self._chain, self._tuning or WarmupResult(0)
        chain.update_moves()
        moves: list[MoveTotals] = []
        for row in chain.tallies:
            variant = sum(earlier.kind == row.kind for earlier in moves)
            own = [m for m in chain.moves if (m.kind, m.variant) == (row.kind, variant)]
            proposed, accepted = sum(m.proposed for m in own), sum(m.accepted for m in own)
            nans = 0 if moves else int(chain.counters[Counter.NANS])  # They are counted together.
            totals = (np.array([proposed]), np.array([accepted]))
            moves.append(MoveTotals(row.kind, *totals, nans, row.dimension, row.width))
        ran_away = not self._learns and has_run_away(chain.layout, chain.current)
        hastings = [abs(term) for term in self._hastings if np.isfinite(term)]
        return StepSummary(
            self._name,
            moves,
            weights=np.concatenate(self._weights) if self._weights else None,
            hastings=sum(hastings) / max(len(hastings), 1),
            has_integers=bool(self._integers),
            certain=bool(self._integers)
            and all(self.statistics[key] == Stillness.CERTAIN for key in self._integers),
            nan_example=chain.layout.describe(chain.nan_example) if moves[0].nans else "",
            learns=self._learns,
            unsettled=Unsettled.IMPROPER if ran_away else tuning.unsettled,
            too_short=self._transitions < FEWEST_CANDIDATES,
        )

    def _is_slow(self, step: StepSummary) -> bool:
        """A chain has no ESS to go by, so only an extreme acceptance shows that it is slow."""
        # Integers that move well must not hide continuous variables that do not.
        walks = [move for move in step.moves if move.kind == Kind.WALK and not step.learns]
        moves = walks or step.moves
        if sum(move.proposed.sum() for move in moves) < FEWEST_CANDIDATES:
            return False
        # A good independence or autoregressive proposal accepts nearly everything too.
        rate = acceptance(moves)
        return rate < HARDLY or (rate > 1 - HARDLY and bool(walks) and self._diffused())

    def _diffused(self) -> bool:
        """Whether the chain ended many typical steps away from where tuning left it."""
        chain = self._chain
        size, accepted = chain.layout.size, sum(move.accepted for move in chain.moves)
        journey = (chain.current[:size] - self._tuned_state[:size]) * chain.inverse_scale[:size]
        step = sum(move.squared_jump for move in chain.moves) / accepted
        return bool(journey @ journey > _MANY_STEPS**2 * step)
