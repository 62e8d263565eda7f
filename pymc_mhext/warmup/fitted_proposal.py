"""The mixture that ``AdaptiveMH`` proposes from, refitted after each window, and its three moves.

This is adaptive independent Metropolis-Hastings with a mixture (Giordani and Kohn, 2010). While
they describe the posterior, the data are the weighted candidates, as in population Monte Carlo.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_mhext.approximation.covariance import independence_time
from pymc_mhext.approximation.defence import with_defensive_components
from pymc_mhext.approximation.mixture import Mixture, blend, cholesky_from_qr
from pymc_mhext.approximation.mixture_em import by_moments, one_thread, refit, single_component
from pymc_mhext.approximation.sample import Sample, pool
from pymc_mhext.approximation.score_matching import match_scores, measure_gradients
from pymc_mhext.approximation.tail_compression import compression_beyond
from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.mixture import crank_nicolson, independence_move
from pymc_mhext.moves.normal_walk import BEST_STEP, best_acceptance, joint_walk
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout
from pymc_mhext.target.propriety import has_run_away
from pymc_mhext.warmup.adapter import Adapter, Survey, WindowSummary
from pymc_mhext.warmup.charts import Atlas, Chart

_MOST_FITTED_INTEGERS = 6  # With more, a rounded draw is too seldom right in all of them.
_CRANK_NICOLSON_ACCEPTANCE = 0.35
# With a good fit it jumps as far as an independence proposal, but workers cannot run ahead of it,
# and its candidates serve neither the fit nor the evidence.
_CRANK_NICOLSON_COST = 1.4
_WINDOWS_KEPT, _FADING = 4, 0.8  # Early windows may have missed part of the posterior.
_FEWEST_CANDIDATES = 20  # Effective ones, for their weights to be believed.
_UNREACHED = 0.02  # The share of the states that may lie beyond every candidate.
# Acceptances: gradients help below one, and weights tell τ above the other.
_POOR, _GOOD = 0.3, 0.4
_WORTH_A_SEARCH = 0.6  # Below this acceptance, other coordinates are tried,
_FOR_A_CHART = 4  # if there are this many effective draws for each element.
_FOR_MOMENTS = 0.6  # Effective draws for each squared element. With fewer, gradients say more.
_SWITCH = 0.03  # The gain in mean log density for which the coordinates are changed.
_REACH = 3.5  # The standard deviations of each component that count as seen.
_WITHIN_ONE = 0.9  # The share of gradients that must be finite, and from a single mode.


def fitted_elements(layout: Layout) -> Integers:
    """The elements that the mixture covers: the continuous ones, and integers if they are few."""
    free = layout.integers & ~layout.summed
    return np.flatnonzero(~layout.integers | (free & (free.sum() <= _MOST_FITTED_INTEGERS)))


class _Fit(NamedTuple):
    chart: Chart
    mixture: Mixture
    points: Floats  # Those that it was fitted to, in the chart.
    score: float


class FittedProposal(Adapter):
    """Independence proposals, Crank-Nicolson steps and a normal walk, all from one fit."""

    fit: Mixture | None = None
    acceptance = 0.0  # Of the independence proposals in the last window.
    autocorr_time = np.inf  # As the last window's weights tell it, where they can.

    @staticmethod
    def infos(layout: Layout) -> list[MoveInfo]:
        fitted, continuous = len(fitted_elements(layout)), int((~layout.integers).sum())
        dimensions = {Kind.INDEPENDENCE: fitted, Kind.GUIDED: fitted, Kind.WALK: continuous}
        return [MoveInfo(kind, dimension) for kind, dimension in dimensions.items() if dimension]

    def init(self, survey: Survey) -> None:
        if (first := survey.first_fit) is None:
            return
        self._elements, self._spare_calls = survey.fitted, survey.spare_calls
        self._modes = first.linearised if len(first.weights) > 1 else None
        self._adapts = survey.adapts
        stalls = sum(not mode.converged for mode in survey.search.modes)
        self._summits = max(1, len(first.weights) - stalls)
        self._samples: list[Sample] = []
        self._atlas = Atlas(self.chain, self._elements, survey.non_centred)
        self._use(self._atlas.plain, first, first.linearised.means)
        self.chain.inverse_scale[self._elements] = 1 / np.linalg.norm(
            first.linearised.total_chol, axis=1
        )

    def update(self, window: WindowSummary) -> None:
        if self.fit is None:
            return
        chain, independence, dim = self.chain, self.moves[0], len(self._elements)
        self.acceptance = independence.acceptance
        if self.has_run_away():
            return
        earlier = [replace(past, ess=_FADING * past.ess) for past in self._samples]
        self._samples = [*earlier, self._sample_of(window)][-_WINDOWS_KEPT:]
        pooled, fit = pool(self._samples, chain.rng), self.fit
        smooth = chain.layout.covers_model and not (chain.noisy or chain.layout.integers.any())
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            scarce = pooled.ess < _FOR_MOMENTS * dim * (dim + 3)
            if smooth and self.acceptance < _POOR and scarce and not self.chart.layers:
                fit = self._from_gradients(fit, window.states)
        with one_thread(), np.errstate(all="ignore"):
            if best := max(self._fits(fit, pooled), key=lambda each: each.score, default=None):
                self._use(best.chart, best.mixture, best.points)

    def _fits(self, present: Mixture, sample: Sample) -> list[_Fit]:
        """The present fit improved, and fresh ones in other coordinates."""
        fits = list(self._refitted(self.chart, sample, present))
        if self._modes is not None and not present.transport.conditioners:
            fits += self._refitted(self.chart, sample, present, transport=False)
        poor = self.acceptance < _WORTH_A_SEARCH
        if sample.ess > _FOR_A_CHART * len(self._elements):
            for chart in self._atlas.alternatives(poor):
                if chart is not self.chart or len(present.weights) > 1:
                    fits += self._refitted(chart, sample)
            if poor and fits:
                with suppress(np.linalg.LinAlgError):
                    if turned := max(fits, key=lambda each: each.score).chart.aligned(sample):
                        fits += self._refitted(turned, sample)
        return fits

    def _refitted(
        self, chart: Chart, sample: Sample, start: Mixture | None = None, transport: bool = True
    ) -> Iterator[_Fit]:
        """A fit from this start, or else afresh. None comes of a degenerate sample."""
        with suppress(np.linalg.LinAlgError):
            own, log_jacobian = chart.sample(sample)
            mixture, score = refit(start or by_moments(own), own, transport, self._summits)
            score += log_jacobian - _SWITCH * (start is None)
            if np.isfinite(score) and np.isfinite(mixture.linearised.log_determinants).all():
                yield _Fit(chart, mixture, own.points, score)

    def has_run_away(self) -> bool:
        """A proper posterior may lie at absurd values too, but then the fit describes it."""
        return self.acceptance < 0.5 and has_run_away(self.chain.layout, self.chain.current)

    def _sample_of(self, window: WindowSummary) -> Sample:
        """The window's candidates if they say more than its states, and show all that those do."""
        chain, elements = self.chain, self._elements
        sample = Sample.of_draws(window.states, window.ess[elements].mean())
        self.autocorr_time = np.inf
        if chain.layout.covers_model and len(elements) == chain.layout.size:
            points, log_weights = window.history.candidates()
            images, log_jacobians = self.chart.project(points)
            logqs = self.proposal.logpdf(images)
            candidates = Sample.of_candidates(points, log_weights, logqs + log_jacobians)
            sample = replace(sample, logps=window.logps)
            if candidates.ess > max(sample.ess / 2, _FEWEST_CANDIDATES):
                at_states = self.proposal.logpdf(self.chart.project(window.states)[0])
                if np.mean(at_states < logqs[log_weights > -np.inf].min()) < _UNREACHED:
                    sample = candidates
            if sample is candidates and self.acceptance > _GOOD:
                self.autocorr_time = independence_time(points, log_weights, chain.move_probs[0])
        return sample if self._adapts else replace(sample, logps=None)

    def _use(self, chart: Chart, fit: Mixture, seen: Floats) -> None:
        layout, elements, modes = self.chain.layout, self._elements, self._modes
        if modes is not None and chart.layers:
            modes = modes.pushed(lambda points: chart.project(self._whole(points))[0])
            modes = modes if np.isfinite(modes.log_determinants).all() else None
        plain = blend((1.0, fit.linearised), (1.0, modes)) if modes else fit.linearised
        reach = _REACH * np.linalg.norm(plain.chols, axis=2)
        ends = np.vstack([seen, plain.means - reach, plain.means + reach])
        bounds = compression_beyond(ends.min(axis=0), ends.max(axis=0))
        # A tail that has been seen to be heavy really goes far, unless it is a logarithm's.
        free = fit.transport.power_tails & ~layout.exponents[elements]
        bounds[:2] = np.where(free, [[-np.inf], [np.inf]], bounds[:2])
        self.chart, self.fit = chart, fit
        self.proposal = replace(with_defensive_components(fit, modes), compression=bounds)
        # Where the map may be wrong, a Crank-Nicolson step needs the components that ignore it too.
        guide = self.proposal if fit.transport.conditioners else replace(fit, compression=bounds)
        moves = [
            independence_move(self.proposal, elements, layout.integers),
            crank_nicolson(guide, elements, layout.integers, min(0.8, 3 / len(elements) ** 0.5)),
        ]
        moves[1].target_accept, moves[1].cost = _CRANK_NICOLSON_ACCEPTANCE, _CRANK_NICOLSON_COST
        if len(continuous := elements[~layout.integers[elements]]):
            chol = cholesky_from_qr(fit.linearised.within_chol[~layout.integers[elements]].T)
            step_size = BEST_STEP / len(continuous) ** 0.5
            moves.append(joint_walk(continuous, chol, layout.angles, step_size))
            moves[2].target_accept = best_acceptance(len(continuous))
        self._adopt([chart.wrap(move) for move in moves])

    def _whole(self, points: Floats) -> Floats:
        """Rows of all the step's elements, from rows of the fitted ones."""
        rows = np.tile(self.chain.current[: self.chain.layout.size], (len(points), 1))
        rows[:, self._elements] = points
        return rows

    def _adopt(self, moves: list[Move]) -> None:
        """A move keeps its identity, and with it what has been learned about it."""
        for move in moves[1:]:
            move.multiscale, move.sign_changes = True, 4.0
            move.target_accept *= self._adapts
        for old, new in zip(self.moves, moves, strict=False):
            old.routine = new.routine
            if old.kind == Kind.WALK:
                old.step_size = min(old.step_size, new.step_size)
        self.moves = self.moves or moves

    def _from_gradients(self, fit: Mixture, states: Floats) -> Mixture:
        """Refit the component that the states lie in, where they are too few for its moments."""
        dim = len(self._elements)
        count, plain = 2 * dim + 20, fit.linearised
        if count * (dim + 1) > self._spare_calls() / 2:
            return fit
        states = states[np.linspace(len(states) // 4, len(states) - 1, count).astype(int)]
        nearest = plain.log_terms((plain.whiten(states) ** 2).sum(axis=-1)).argmax(axis=0)
        k = np.bincount(nearest).argmax()
        if self._modes is not None and (nearest == k).mean() < _WITHIN_ONE:
            return fit
        gradients = measure_gradients(self.chain.logps, states, plain.chols[k])
        usable = np.isfinite(gradients).all(axis=1)
        if usable.mean() < _WITHIN_ONE:  # Gradients say nothing of a wall.
            return fit
        with one_thread():
            mean, chol = match_scores(states[usable], gradients[usable], plain.chols[k])
        if self._modes is None:
            return single_component(mean, chol)
        means, chols = plain.means.copy(), plain.chols.copy()
        means[k], chols[k] = mean, chol
        return replace(plain, means=means, chols=chols)
