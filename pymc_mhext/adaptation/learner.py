"""The tuning of ``AdaptiveMH``: a search, then rounds of sampling and refitting until it settles."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_mhext.adaptation.covariance import autocorrelation_times, independence_time
from pymc_mhext.adaptation.fit import Sample, defended, pool, refit, single_component
from pymc_mhext.adaptation.repertoire import Repertoire
from pymc_mhext.adaptation.search import Search
from pymc_mhext.adaptation.slopes import match_slopes, measure_slopes
from pymc_mhext.adaptation.windows import History, Tuner, Tuning, Window, rehearse
from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.proposals.mixture import Mixture, blend
from pymc_mhext.stats import Evidence
from pymc_mhext.target.variables import prior_normalisation

_STATES_A_ROUND = 2000
_GROWTH = 1.4
_RUNAWAY = 1e13
IMPROPER = (
    "The posterior may be improper: the density does not fall off in some direction. Give the "
    "flat variables proper priors."
)


class Round(NamedTuple):
    """What one round of tuning showed."""

    time: float  # The longest autocorrelation time, in transitions.
    effective: float  # The round's length in those times.
    spread: Floats


def most_steps(chain: Chain) -> int:
    """The cap on ``steps_per_draw="auto"``."""
    size = chain.layout.size
    if not chain.layout.covers_model:
        return min(3 * size, 2000)  # More would not help while the other variables stand still.
    return min((25 if chain.target.calls_python else 100) * size, 2000)


class Learner:
    """Tunes one chain. ``steps`` is None for "auto", and ``calls`` caps its likelihood calls."""

    def __init__(self, chain: Chain, tune: int, steps: int | None, calls: float) -> None:
        self._chain, self._steps, self._calls = chain, steps, calls
        self._repertoire = Repertoire(chain)
        self._alone = chain.layout.covers_model
        self._draws_left = self._tune = tune
        self._transitions_left = max(tune, 200) * max(most_steps(chain), 20)
        self._samples: list[Sample] = []
        self._rounds: list[Round] = []
        self.fit: Mixture | None = None
        self._modes: Mixture | None = None

    def tuner(self, earlier: Mixture | None = None) -> Tuner:
        """Learn the moves, from a fit to an earlier run if there is one, and then freeze them."""
        settled = False
        if earlier is not None:
            self._adopt(earlier)
        if self._tune:
            if earlier is None:
                yield from self._explore()
            settled = yield from self._refine()
        self._repertoire.install(steering=False)
        steps = self._steps or self._choose_steps()
        if not self._alone:  # The other steps are still tuning, and need this one to move.
            draws = int(min(self._draws_left, self._affordable() // (steps + 1)))
            yield Window(draws, steps)
            self._draws_left -= draws
        yield Window(self._draws_left, 0)
        choices = f"{self._repertoire.describe()} moves"
        if self.fit is not None:
            choices += f", from a mixture of {len(self.fit.weights)} Student-t component(s)"
        return Tuning(steps, choices, "" if settled else self._doubt(earlier is not None))

    def _explore(self) -> Iterator[Window]:
        """Make the first fit, from the modes if they can be found."""
        chain, repertoire, layout = self._chain, self._repertoire, self._chain.layout
        if layout.integers.any() and not chain.noisy:
            Search(
                chain, repertoire.fitted, repertoire.widths, self._affordable() / 4
            ).settle_counts()
        if layout.integers.any() or chain.noisy or not self._alone:
            # The search holds some variables still, so they must first reach typical values.
            yield from self._round(40 * layout.size, share=0.1)
        if not len(repertoire.fitted):
            return
        modes = []
        if not chain.noisy:
            modes = Search(
                chain, repertoire.fitted, repertoire.widths, self._affordable() / 2
            ).run()
        if not modes:
            root = np.diag(repertoire.widths[repertoire.fitted])
            self._adopt(single_component(chain.current[repertoire.fitted], root, dof=4.5))
            return
        # Flattened weights give a light mode enough candidates to measure its mass.
        weights = np.exp([(mode.log_mass - modes[0].log_mass) / 3 for mode in modes])
        parts = [single_component(mode.point[repertoire.fitted], mode.root, 25.0) for mode in modes]
        first = blend(*zip(weights, parts, strict=True))
        self._modes = first if len(modes) > 1 else None
        if self._affordable() >= 1:
            chain.jump(modes[0].point, chain.evaluate(modes[0].point[None])[0])
        self._samples, self._rounds = [], []
        self._adopt(first)

    def _refine(self) -> Generator[Window, None, bool]:
        chain, spent = self._chain, 0.0
        length = (150.0 + 25 * chain.layout.size) * (1 if chain.target.calls_python else 3)
        while (yield from self._round(int(length), share=0.25)):
            if abs(chain.current).max() > _RUNAWAY and self._prior_is_flat():
                return False
            self._refit()
            spent += length
            if self._has_settled(spent):
                return True
            length *= 2 if self._rounds[-1].effective < 20 else _GROWTH
        return bool(self._rounds) and self._rounds[-1].effective > 25

    def _refit(self) -> None:
        if (fit := self.fit) is None:
            return
        sample, size = pool(self._samples, self._chain.rng), fit.means.shape[1]
        if sample.size < size * (size + 3) * 0.6 and len(fit.weights) == 1:
            fit = self._from_slopes(fit)
        self._adopt(refit(fit, sample, splits=2, warp=self._modes is None))

    def _from_slopes(self, fit: Mixture) -> Mixture:
        chain, fitted = self._chain, self._repertoire.fitted
        count, calls = 2 * len(fitted) + 20, (2 * len(fitted) + 20) * (len(fitted) + 1)
        if chain.noisy or not self._alone or chain.layout.integers.any():
            return fit
        if self._repertoire.acceptance > 0.3 or calls > self._affordable() / 2:
            return fit
        states = self._states[
            np.linspace(len(self._states) // 4, len(self._states) - 1, count).astype(int)
        ]
        slopes = measure_slopes(chain, states, fitted, fit.roots[0])
        usable = np.isfinite(slopes).all(axis=1)
        if usable.mean() < 0.9:  # The slopes say nothing of a wall.
            return fit
        return single_component(*match_slopes(states[usable], slopes[usable], fit.roots[0]), 25.0)

    def _round(self, transitions: int, share: float) -> Generator[Window, None, bool]:
        """Sample with widths that adapt, in up to this share of the draws that are left."""
        chain, draws = self._chain, int(np.ceil(share * self._draws_left))
        transitions = int(min(transitions, self._transitions_left, self._affordable()))
        if self._alone:
            steps = self._steps or max(1, transitions // max(draws, 100))
            draws = min(draws, transitions // steps)
        else:
            draws = max(min(self._draws_left, 20), int(share * self._draws_left))
            steps = self._steps or int(
                np.clip(transitions // max(draws, 1), 1, 4 * most_steps(chain))
            )
            draws = int(min(draws, self._affordable() // (steps + 1)))
            transitions = draws * steps
        if transitions < 10:
            return False
        history = History(every=max(1, transitions // max(_STATES_A_ROUND, 20 * chain.layout.size)))
        self._repertoire.install(steering=True)
        hidden = transitions - draws * steps
        rehearse(
            chain, [Window(hidden // steps, steps, history), Window(1, hidden % steps, history)]
        )
        yield Window(draws, steps, history)
        self._draws_left -= draws
        self._transitions_left -= transitions
        self._learn(history)
        return True

    def _learn(self, history: History) -> None:
        chain, fitted, states = self._chain, self._repertoire.fitted, history.states
        self._states = states
        centred = states - states.mean(axis=0)
        both = autocorrelation_times(np.hstack([centred, abs(centred)])).reshape(2, -1)
        times = both.max(axis=0)
        # An integer that is certain of its value never moves, and that is no fault.
        still = chain.layout.integers & (states == states[0]).all(axis=0)
        rare = chain.layout.integers & ((states != np.median(states, axis=0)).mean(axis=0) < 0.02)
        times[still | rare] = 1.0
        transitions, time = len(states) * history.every, times.max() * history.every
        self._repertoire.rebalance(states, times)
        self._rounds.append(Round(time, transitions / time, states.std(axis=0)))
        if self.fit is None:
            return
        size = len(states) / np.mean(both[0, fitted])
        sample = Sample.of_draws(states[:, fitted], size)
        if self._alone and len(fitted) == chain.layout.size:
            points, log_weights = history.candidates()
            candidates = Sample.of_candidates(points, log_weights, self._proposal)
            if candidates.size > max(size / 2, 20):
                sample = candidates
            if self._repertoire.acceptance > 0.4 and sample is candidates:
                time = max(time / 3, independence_time(points, log_weights, chain.shares[0]))
                self._rounds[-1] = Round(time, transitions / time, states.std(axis=0))
        integers = chain.layout.integers[fitted]
        # The proposal rounds its draws, so an integer stands for its whole cell.
        points = sample.points + integers * chain.rng.uniform(-0.5, 0.5, sample.points.shape)
        # Early rounds may have missed part of the posterior, so they fade.
        self._samples = [replace(past, size=0.8 * past.size) for past in self._samples[-3:]]
        heights = None if integers.any() or chain.noisy else sample.heights
        self._samples.append(replace(sample, points=points, heights=heights))

    def _has_settled(self, spent: float) -> bool:
        """Whether the spread is steady, and more tuning would cost more than it could save."""
        if len(self._rounds) < 2:
            return False
        before, last = self._rounds[-2:]
        grew = (last.spread > 1.5 * before.spread)[~self._chain.layout.integers].any()
        worth = (500 if self._chain.target.calls_python else 1200) * last.time
        return not grew and spent > min(worth, 10_000 + 150 * last.time)

    def _adopt(self, fit: Mixture) -> None:
        self.fit, self._proposal = fit, defended(fit, self._modes)
        self._repertoire.adopt(fit, self._proposal)

    def _choose_steps(self) -> int:
        """The fewest transitions that make draws nearly independent, if they are worth it."""
        cap = most_steps(self._chain)
        if not self._rounds:
            return min(cap, self._chain.layout.size)
        time = self._rounds[-1].time
        # Under geometric decay, k transitions leave an autocorrelation time of coth(k * rate).
        rate = np.arctanh(1 / max(time, 1.001))
        loose, tight = np.ceil(np.arctanh([1 / 2.2, 1 / 1.12]) / rate)
        return int(
            min(cap, loose if self._chain.target.calls_python else max(loose, min(tight, 24)))
        )

    def _affordable(self) -> float:
        # A step that takes turns spends a call on each change of window, whatever else it does.
        return self._calls - self._chain.calls - (0 if self._alone else 3)

    def _prior_is_flat(self) -> bool:
        return prior_normalisation(self._chain.layout.model) == Evidence.IMPROPER_PRIOR

    def _doubt(self, had_fit: bool) -> str:
        if not self._tune:
            advice = "With tune=0 nothing was learned, so the chain will be slow. Raise tune."
            return "" if had_fit else advice
        spreads = [past.spread for past in self._rounds]
        grew = len(spreads) > 1 and (spreads[-1] > 30 * spreads[0]).any()
        if (grew or abs(self._chain.current).max() > _RUNAWAY) and self._prior_is_flat():
            return IMPROPER
        remedy = "max_tuning_calls" if self._affordable() < 10 else "tune"
        return (
            f"Tuning ended before the chain mixed well. Check R-hat, and raise {remedy} or "
            "reparametrise the model."
        )
