"""The schedule of every step's warm-up: expanding windows, as in Stan, within a budget."""

from collections.abc import Callable, Generator, Sequence
from statistics import geometric_mean

import numpy as np

from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.warmup.adapter import Adapter, WindowSummary
from pymc_mhext.warmup.move_probabilities import Selection
from pymc_mhext.warmup.windows import History, Window, run_unrecorded

_GROWTH = 1.6  # From one window to the next. A ridge is learned by many refits, not by long ones.
_SHORTEST = 10  # Transitions. Fewer teach nothing.
_STATES, _STATES_AN_ELEMENT = 1500, 20  # Enough for a covariance. More would only slow the fit,
_STATE_NUMBERS = 2**21  # and on a large model fill the memory.
_DRAWS_SHARE, _FEWEST_DRAWS = 0.25, 20  # Of a window, where its draws may be of any length.
_TRUSTED_CHANGES = 20.0  # A new window forgets more than these, so its step sizes can move again.
_AVERAGED, _AVERAGED_SHARE = 12, 0.6  # So many step sizes halve the noise of the last one.
_HANDOVER_CALLS = 3  # Beside other steps, each change of window evaluates the state again.

type Windows[Result] = Generator[Window, None, Result]


class Schedule:
    """Runs the moves of some adapters in windows, and tells them what each window showed.

    The windows use up PyMC's tuning ``draws``, of ``steps`` transitions each, or of as many as
    needed up to ``most_steps``. With no draws, up to ``unseen`` transitions are made at once.
    """

    def __init__(
        self,
        chain: Chain,
        selection: Selection | None = None,
        *,
        draws: int = 0,
        steps: int | None = None,
        most_steps: int = 1,
        unseen: int = 0,
        calls: float = np.inf,
    ) -> None:
        self._chain, self._selection = chain, selection or Selection()
        self._draws, self._steps, self._most_steps = draws, steps, most_steps
        self._seen, self._unseen, self._calls = draws > 0, unseen, calls

    def spare_calls(self) -> float:
        """How many more likelihood calls may be made."""
        reserve = 0 if self._chain.layout.covers_model else _HANDOVER_CALLS
        return max(0, self._calls - self._chain.calls - reserve)

    def expand(
        self,
        adapters: Sequence[Adapter],
        first: int,
        is_done: Callable[[WindowSummary], bool] = lambda _: False,
        total: float = np.inf,
    ) -> Windows[bool]:
        """Run ever longer windows, of ``total`` transitions at most. Returns whether it is done."""
        length = first
        while window := (yield from self.window(adapters, length if 2 * length < total else total)):
            if is_done(window):
                return True
            length, total = int(length * _GROWTH), total - window.length
        return False

    def window(self, adapters: Sequence[Adapter], length: float) -> Windows[WindowSummary | None]:
        """Run about ``length`` transitions and learn from them, if any can be afforded."""
        chain, (draws, steps) = self._chain, self._divide(length)
        if draws * steps < _SHORTEST:
            return None
        # The last window is never known to be the last, so expect one more.
        expected = chain.calls + (1 + _GROWTH) * draws * steps
        chain.progress.update(expected_calls=min(expected, self._calls))
        size = chain.layout.size
        kept = min(max(_STATES, _STATES_AN_ELEMENT * size), max(_STATE_NUMBERS // size, 100))
        history = History(every=max(1, draws * steps // kept))
        yield from self._run(adapters, Window(draws, steps, history))
        window = WindowSummary(history, draws * steps, chain.layout.integers)
        self._selection.update(window)
        for adapter in adapters:
            adapter.update(window)
        return window

    def finish(
        self, adapters: Sequence[Adapter], steps: int, average: bool = False
    ) -> Windows[None]:
        """Spend the draws that are left on step sizes alone, and then freeze the moves.

        To ``average`` is to freeze each at its mean over the later draws (Polyak and Juditsky).
        """
        draws, moves = self._affordable(self._draws, steps), _moves_of(adapters)
        apart, sizes = int(average * _AVERAGED_SHARE * draws / _AVERAGED), []
        yield from self._run(adapters, Window(draws - _AVERAGED * apart, steps))
        for _ in range(_AVERAGED if apart else 0):
            self._draws -= apart
            yield Window(apart, steps)
            self._chain.update_moves()
            sizes.append([move.step_size for move in moves])
        for move, seen in zip(moves, zip(*sizes, strict=True), strict=False):
            move.step_size = geometric_mean(seen) if move.target_accept else move.step_size
        yield Window(self._draws, 0)
        for move in moves:
            move.target_accept = 0.0
        self._chain.set_moves(moves, probs=self._selection.probs(moves))

    def _divide(self, length: float) -> tuple[int, int]:
        """A window's draws, and the transitions in each."""
        if not self._seen:
            return int(min(length, self._unseen, self.spare_calls())), 1
        if self._steps:
            draws, steps = int(min(length / self._steps, self._draws)), self._steps
        else:
            draws = max(int(_DRAWS_SHARE * self._draws), min(self._draws, _FEWEST_DRAWS))
            length = min(length, self.spare_calls())
            steps = int(np.clip(length // max(draws, 1), 1, self._most_steps))
        return self._affordable(draws, steps), steps

    def _affordable(self, draws: int, steps: int) -> int:
        """Beside other steps, a draw may also have to evaluate its starting point."""
        return int(min(draws, self.spare_calls() / (steps + 1)))

    def _run(self, adapters: Sequence[Adapter], window: Window) -> Windows[None]:
        moves = _moves_of(adapters)
        for move in moves:
            move.sign_changes = min(move.sign_changes, _TRUSTED_CHANGES)
        self._chain.set_moves(moves, probs=self._selection.probs(moves))
        if not self._seen:
            self._unseen -= window.draws
            run_unrecorded(self._chain, window)
        else:
            self._draws -= window.draws
            yield window
        self._chain.update_moves()


def _moves_of(adapters: Sequence[Adapter]) -> list[Move]:
    return [move for adapter in adapters for move in adapter.moves]
