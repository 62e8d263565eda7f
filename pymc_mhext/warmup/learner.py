"""The tuning of ``AdaptiveMH``: a search, then rounds of sampling and refitting."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from pymc_mhext.approximation.covariance import autocorrelation_times, independence_time
from pymc_mhext.approximation.mixture import Mixture
from pymc_mhext.approximation.mixture_em import Sample, one_thread, single_component
from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.stats import Unsettled
from pymc_mhext.target.propriety import has_run_away, is_flat
from pymc_mhext.warmup.fitter import Fitter
from pymc_mhext.warmup.repertoire import Repertoire
from pymc_mhext.warmup.search import Search
from pymc_mhext.warmup.windows import History, Tuner, WarmupResult, Window, run_unrecorded

_STATES_A_ROUND = 1500
_MOST_STEPS = 2000


class Round(NamedTuple):
    """What one round of tuning showed."""

    length: int  # In transitions.
    time: float  # The longest autocorrelation time, in transitions.
    spread: Floats


class Learner:
    """Tunes one chain. ``steps`` is None for "auto", and ``calls`` caps its likelihood calls."""

    def __init__(self, chain: Chain, tune: int, steps: int | None, calls: float) -> None:
        self._chain, self._tune, self._steps, self._calls = chain, tune, steps, calls
        self._alone, self._costly = chain.layout.covers_model, chain.target.calls_python
        # A step that takes turns gains little from more transitions while the rest stand still.
        per_element = 3 if not self._alone else 25 if self._costly else 100
        self._most_steps = min(per_element * chain.layout.size, _MOST_STEPS)
        self._draws_left = tune
        self._transitions_left = max(tune, 200) * max(self._most_steps, 20)
        self._repertoire = Repertoire(chain)
        self._rounds: list[Round] = []
        self.fitter: Fitter | None = None

    def tuner(self, earlier: Mixture | None = None) -> Tuner:
        """Learn the moves, from a fit to an earlier run if there is one, and then freeze them."""
        unsettled = Unsettled(0)
        if earlier is not None:
            self._begin(Fitter(self._chain, self._repertoire.fitted, earlier))
            self._repertoire.survey_integers(self._affordable() / 3 if self._tune else 0)
        elif self._tune:
            yield from self._explore()
        else:
            unsettled = Unsettled.UNTUNED
        if self._tune:
            unsettled = yield from self._refine()
        self._repertoire.install(steering=False)
        steps = self._steps or self._choose_steps()
        if not self._alone:  # The other steps are still tuning, and need this one to move.
            draws = self._affordable_draws(self._draws_left, steps)
            yield Window(draws, steps)
            self._draws_left -= draws
        yield Window(self._draws_left, 0)
        choices = f"{self._repertoire.describe()} moves"
        if self.fitter is not None:
            choices += f", from a mixture of {len(self.fitter.fit.weights)} Student-t component(s)"
        return WarmupResult(steps, choices, unsettled)

    def _explore(self) -> Iterator[Window]:
        """Make the first fit, from the modes if they can be found."""
        chain, repertoire, layout = self._chain, self._repertoire, self._chain.layout
        fitted = repertoire.fitted
        if layout.integers.any() and not chain.noisy:
            Search(chain, fitted, repertoire.widths, self._affordable() / 4).settle_counts()
        if layout.integers.any() or chain.noisy or not self._alone:
            # The search holds some variables still, so they must first reach typical values.
            yield from self._round(int(min(40 * layout.size, self._affordable() / 4)), share=0.1)
            self._rounds.clear()
        if len(fitted):
            # The search spends its time in the likelihood, and a user's own may need the threads.
            with nullcontext() if self._costly else one_thread():
                self._make_first_fit()
        repertoire.survey_integers(self._affordable() / 3)

    def _make_first_fit(self) -> None:
        chain, repertoire, fitted = self._chain, self._repertoire, self._repertoire.fitted
        search = Search(chain, fitted, repertoire.widths, self._affordable() / 2)
        if modes := [] if chain.noisy or self._affordable() < 10 else search.run():
            chain.set_state(modes[0].point, chain.evaluate(modes[0].point[None])[0])
            self._begin(Fitter.from_modes(chain, fitted, modes))
        else:
            guess = single_component(chain.current[fitted], np.diag(repertoire.widths[fitted]), 4.5)
            self._begin(Fitter(chain, fitted, guess))

    def _begin(self, fitter: Fitter) -> None:
        self.fitter = fitter
        self._repertoire.adopt(fitter)

    def _refine(self) -> Generator[Window, None, Unsettled]:
        """Run ever longer rounds until they settle. Returns what was left unsettled."""
        chain, rounds = self._chain, self._rounds
        length = (150 + 25 * chain.layout.size) * (1 if self._costly else 3)
        while (yield from self._round(length, share=0.25)):
            if self._has_run_away():
                return Unsettled.IMPROPER
            if self._has_settled():
                return Unsettled(0)
            length = int(length * (2 if length < 20 * rounds[-1].time else 1.4))
        if sum(past.length / past.time for past in rounds) > 40:
            return Unsettled(0)
        grew = rounds and (rounds[-1].spread > 30 * rounds[0].spread).any()
        if grew and is_flat(chain.layout.model):
            return Unsettled.IMPROPER
        return Unsettled.CALLS_TOO_FEW if self._affordable() < 20 else Unsettled.TUNE_TOO_SHORT

    def _round(self, length: int, share: float) -> Generator[Window, None, bool]:
        """Sample and learn, in this share of the draws left. Returns whether it could afford to."""
        chain, draws = self._chain, int(np.ceil(share * self._draws_left))
        length = int(min(length, self._transitions_left, self._affordable()))
        if self._alone:
            steps = self._steps or max(1, length // max(draws, 100))
            draws = min(draws, length // steps)
        else:
            draws = max(draws, min(self._draws_left, 20))
            steps = self._steps or int(np.clip(length // max(draws, 1), 1, 4 * self._most_steps))
            draws = self._affordable_draws(draws, steps)
            length = draws * steps
        if length < 10:
            return False
        history = History(every=max(1, length // max(_STATES_A_ROUND, 20 * chain.layout.size)))
        self._repertoire.install(steering=True)
        unseen, rest = divmod(length - draws * steps, steps)
        run_unrecorded(chain, [Window(unseen, steps, history), Window(1, rest, history)])
        yield Window(draws, steps, history)
        self._draws_left -= draws
        self._transitions_left -= length
        with one_thread():
            self._learn(history, length)
        return True

    def _learn(self, history: History, length: int) -> None:
        states = history.states
        centred = states - states.mean(axis=0)
        times = autocorrelation_times(np.hstack([centred, abs(centred)])).reshape(2, -1)
        # An integer that is certain of its value never moves, and that is no fault.
        times[:, self._chain.layout.integers & (states == states[0]).all(axis=0)] = 1.0
        self._repertoire.rebalance(states, times.max(axis=0))
        time = float(times.max()) * history.every
        if self.fitter is not None and not self._has_run_away():
            size = len(states) / times[0, self._repertoire.fitted].mean()
            time = self._refit(self.fitter, history, size, time)
        low, high = np.quantile(states, [0.15, 0.85], axis=0)
        self._rounds.append(Round(length, time, high - low))

    def _refit(self, fitter: Fitter, history: History, size: float, time: float) -> float:
        """Refit from states worth ``size`` draws, or from candidates, which refine ``time``."""
        chain, repertoire, states = self._chain, self._repertoire, history.states
        sample, log_evidence = Sample.of_draws(states[:, repertoire.fitted], size), None
        if self._alone and len(repertoire.fitted) == chain.layout.size:
            points, log_weights = history.candidates()
            candidates = Sample.of_candidates(points, log_weights, fitter.proposal)
            if candidates.size > max(size / 2, 20) and fitter.reaches(states, candidates):
                sample = candidates
                if not chain.noisy:
                    log_evidence = np.logaddexp.reduce(log_weights) - np.log(len(log_weights))
                if repertoire.acceptance > 0.4:
                    time = max(
                        time / 3, independence_time(points, log_weights, chain.move_probs[0])
                    )
        fitter.improve(sample, states, repertoire.acceptance, self._affordable() / 2)
        repertoire.adopt(fitter, log_evidence)
        return time

    def _has_run_away(self) -> bool:
        # A proper posterior may lie that far out too, but then the fit describes it.
        chain = self._chain
        return self._repertoire.acceptance < 0.5 and has_run_away(chain.layout, chain.current)

    def _has_settled(self) -> bool:
        """Whether the spread is steady, and more tuning would cost more than it could save."""
        if len(self._rounds) < 2:
            return False
        before, last = self._rounds[-2:]
        grew = (last.spread > 1.6 * before.spread)[~self._chain.layout.integers].any()
        time = self._time()
        worth = min(500 * time, 10_000 + 300 * time)
        if not self._costly:  # Cheap calls are better spent here than on a poor fit's draws.
            worth = min(1000 * time**1.3, 50_000 + 400 * time)
        return not grew and sum(past.length for past in self._rounds) > worth

    def _time(self) -> float:
        """A round that happened to miss the sticky places looks better than the chain is."""
        times = [past.time for past in self._rounds[-2:]]
        if times[-1] < 2:
            return times[-1]
        return times[-1] * float(np.clip(times[0] / times[-1] / 1.5, 1.0, 9.0)) ** 0.5

    def _choose_steps(self) -> int:
        """The fewest transitions that make draws nearly independent, as far as that pays."""
        time = self._time() if self._rounds else 2.0 * self._chain.layout.size
        # Under geometric decay, k transitions leave an autocorrelation time of coth(k * rate).
        rate = np.arctanh(1 / max(time, 1.001))
        loose, tight = np.ceil(np.arctanh([1 / 2.2, 1 / 1.12]) / rate)
        return int(min(self._most_steps, loose if self._costly else max(loose, min(tight, 24))))

    def _affordable(self) -> float:
        # A step that takes turns spends a call on each change of window, whatever else it does.
        return max(0, self._calls - self._chain.calls - (0 if self._alone else 3))

    def _affordable_draws(self, wanted: int, steps: int) -> int:
        """Beside other steps, a draw may also have to evaluate its starting point."""
        return int(min(wanted, self._affordable() / (steps + 1)))
