"""Learning a surrogate for a costly likelihood, in rounds that each pay for one batch of calls.

A round regresses on all the values so far. The ordinary windows then run on that regression, at no
call, and fit the mixture to it. A batch from the screened mixture judges the regression before it
joins it. Both run a little hot, so that they reach further than the posterior does.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_mhext.approximation.covariance import independence_loss
from pymc_mhext.approximation.gaussian_process import count_terms
from pymc_mhext.approximation.mixture import Mixture
from pymc_mhext.approximation.mixture_em import one_thread
from pymc_mhext.approximation.modes import NEGLIGIBLE
from pymc_mhext.approximation.surrogate import ADVANCE, Evaluations, Surrogate, doubt, typical_depth
from pymc_mhext.approximation.tempering import Tempering
from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.moves.screened import Screen, screened
from pymc_mhext.native.routine import Routine
from pymc_mhext.target.likelihood import as_one_stage, run_stages
from pymc_mhext.warmup.adapter import Survey
from pymc_mhext.warmup.fitted_proposal import FittedProposal
from pymc_mhext.warmup.move_probabilities import BySquaredJump
from pymc_mhext.warmup.schedule import Schedule
from pymc_mhext.warmup.single_site import SingleSite
from pymc_mhext.warmup.windows import run_tuner

_MOST_ELEMENTS = 30  # Beyond these, the regression's own work would outweigh most likelihoods.
_MOST_MODES = 12
_QUIET = 0.05  # Noise in the log density, such as a solver's, that a regression can ignore.
_BATCH, _BATCH_AN_ELEMENT, _WORKERS = 24, 12, 16  # A batch is a multiple of a large pool's size.
_PULLS = 4  # How often a first point that fell too deep is drawn in towards its mode.
_SHALLOW = 3.0  # In typical depths: the part of a mode that the surrogate should describe.
_FRONTIER = 1.5  # And the part that it must be sure of.
_PLANNED_DRAWS = 4000  # The rounds end when they have cost what a perfect fit would save on these,
_PATIENCE, _PROGRESS = 6, 0.7  # or when so many have not cut the least loss to this share.
_MOST_ROUNDS = 22
_USABLE = 0.8  # The most that the surrogate's errors may add to the autocorrelation time,
_COVERED = 0.02  # and that a mixture which falls short of it may.
_UNSURE, _MOST_UNSURE = 1.5, 0.005  # A standard error, and the share of mass that may exceed it.
_WINDOW, _WINDOW_AN_ELEMENT, _MOST_WINDOWS = 1500, 300, 3
_FITS = 0.2  # The acceptance of a mixture that has found the surrogate's bulk.
_STILL_GROWING = 1.3  # From one window's spread to the next.
_DRAWS, _FINAL_DRAWS = 6000, 30_000  # Of the mixture. The latter give the proposal's constant.
_FEWEST_TRIES, _MOST_TRIES = 25, 300  # For each candidate. More reach further into the tails.
_BOUND_QUANTILE, _BOUND_MARGIN = 0.998, 0.5  # Of log s - log q, over the surrogate's mass.
# The shares of candidates and of a batch that pass unscreened. Where the surrogate is far too low,
# a chain sticks for a time in inverse proportion to the first.
_DEFENCE, _DEFENCE_A_LOSS, _EXPLORATION = 0.03, 0.3, 0.1
_LOCAL, _LOCAL_A_LOSS = 0.005, 0.1  # The share of other moves, which free a chain that sticks.
_LOCAL_UNSETTLED = 0.1  # And their share where the rounds ran out first.
_TESTS = 0.25  # Of a batch, for the places that the surrogate doubts.
# Small batches at the ends: at most, and after their last move.
_MOST_TRACES, _QUIET_TRACES = 16, 3
_FEW_TRACES = 3  # If the ends moved in more, the posterior is larger than the last round thought.
_ERROR_RANGE = (0.03, 2.0)  # Within this, a batch goes to places in proportion to their error.


class Screened(NamedTuple):
    """A frozen kernel, nearly all of whose candidates the surrogate has screened."""

    moves: list[Move]
    probs: Floats
    time: float  # Its autocorrelation time.
    starts: Floats  # About a sample of the posterior.
    constant_error: float  # The standard error of the log of the proposal's constant.


class _Draws(NamedTuple):
    """Points, with the mixture's log density, and the surrogate's with its standard error."""

    points: Floats
    logqs: Floats
    logss: Floats
    errors: Floats


class _Cover(NamedTuple):
    """How the mixture covers the surrogate."""

    draws: _Draws
    screen: Screen
    settled: bool  # Whether it covers all, and the surrogate is sure of all, that holds mass.


class _Verdict(NamedTuple):
    """What a fresh batch says of the surrogate."""

    points: Floats
    log_weights: Floats  # They make the points a sample of the posterior.
    loss: float  # What the surrogate's errors would add to the autocorrelation time.
    closed: bool  # Whether the doubted places proved low. If not, a ridge goes on beyond them.


def suits_surrogate(chain: Chain) -> bool:
    """Whether calls are costly, and their values a function of a few real elements."""
    layout = chain.layout
    if not (chain.target.calls_python and layout.covers_model and layout.size <= _MOST_ELEMENTS):
        return False
    return not (layout.integers.any() or layout.angles.any())


def _looks_tractable(survey: Survey) -> bool:
    """Not if the values are noisy, a hierarchy has a funnel, or modes multiply beyond the list."""
    modes, gains = survey.search.modes, [factor.gains for factor in survey.search.factors]
    places = [np.sum(each > each.max() - NEGLIGIBLE) for each in gains if each is not None]
    if modes and survey.non_centred and not modes[0].converged:
        return False
    return survey.noise < _QUIET and np.prod(places, dtype=float) <= max(len(modes), 1)


class SurrogateRounds:
    """Learns on a chain, from a survey and the evaluations that it ``paid`` for."""

    def __init__(self, chain: Chain, survey: Survey, paid: list[tuple[Floats, Floats]]) -> None:
        assert survey.first_fit is not None
        self._chain, self._survey, self._modes = chain, survey, survey.first_fit.merged()
        self._dim = chain.layout.size
        paid = [*paid, (chain.current[None].copy(), np.array([chain.log_density]))]
        self._searched = self._with_priors(*map(np.concatenate, zip(*paid, strict=True)))
        self._batches: list[Evaluations] = []  # The latest first.
        self._stand_in = chain.stand_in()
        self._begin_fit(survey.first_fit)
        self.fit: Mixture | None = None  # For the ordinary windows, if they must take over.

    def run(self) -> Screened | None:
        """The kernel, unless the surrogate is poor or too few calls are left to tell."""
        modes = len(self._modes.weights)
        size = (_BATCH + _BATCH_AN_ELEMENT * self._dim) * np.sqrt(modes)
        size = _WORKERS * int(np.ceil(size / _WORKERS))
        first = count_terms(self._dim) + size // 2
        affordable = self._survey.spare_calls() >= _PULLS * first * modes + size
        if not (affordable and modes <= _MOST_MODES and _looks_tractable(self._survey)):
            return None
        try:
            with np.errstate(all="ignore"):
                return self._rounds(self._first_surrogate(first), size)
        except np.linalg.LinAlgError:  # The points span too little, as beside a hidden constraint.
            return None

    def _rounds(self, surrogate: Surrogate, size: int) -> Screened | None:
        losses: list[float] = []
        while len(losses) < _MOST_ROUNDS and self._survey.spare_calls() >= size:
            with one_thread():
                self._use(surrogate.fit(self._data(), tune=True))
                cover = self._follow()
            verdict = self._judge(cover, size)
            losses.append(verdict.loss)
            earlier = min(losses[:-_PATIENCE], default=np.inf)
            stalled = min(losses[-_PATIENCE:]) >= _PROGRESS * earlier
            spent = sum(len(batch.logps) for batch in self._batches)
            enough = _USABLE if stalled else min(spent / _PLANNED_DRAWS, _USABLE)
            settled, late = cover.settled and verdict.closed, len(losses) > _MOST_ROUNDS - _PATIENCE
            if (settled or late) and verdict.loss < enough:
                settled &= self._trace_ends(surrogate, size) <= _FEW_TRACES
                if settled or late:
                    return self._freeze(surrogate, verdict, settled)
            if stalled and min(losses) > _USABLE:
                break
            if np.median(self._depths(self._batches[0].logps)) > _SHALLOW:
                self._begin_fit(surrogate.outline)  # The mixture has followed a mirage.
        self.fit = surrogate.outline
        return None

    def _trace_ends(self, surrogate: Surrogate, size: int) -> int:
        """Follow every ridge to its end, in small batches. Returns how many found it moving."""
        advances: list[float] = []
        while len(advances) < _MOST_TRACES:
            with one_thread():
                ends, advance = surrogate.open_ends(surrogate.fit(self._data(), tune=True))
            advances.append(advance)
            count = _WORKERS * -(-min(len(ends.points) * self._dim, size // 3) // _WORKERS)
            quiet = len(advances) >= _QUIET_TRACES and max(advances[-_QUIET_TRACES:]) < ADVANCE
            if quiet or not 0 < count <= self._survey.spare_calls():
                break
            # They go second, since the first rows choose the kernel and should be typical.
            self._evaluate(ends.around(count, self._chain.rng))
            self._batches.insert(1, self._batches.pop(0))
        return sum(advance > ADVANCE for advance in advances)

    def _first_surrogate(self, count: int) -> Surrogate:
        """Evaluate around each mode. Its normal may be far too wide, as along a curved ridge."""
        modes, limit = self._modes, typical_depth(self._dim)
        noise = self._chain.rng.standard_normal((len(modes.weights), count, self._dim))
        centres = np.repeat(modes.means, count, axis=0)
        tops = np.repeat(self._evaluate(modes.means).logps, count)
        points = centres + (noise @ modes.chols.mT).reshape(centres.shape)
        rows = np.arange(len(points))
        for _ in range(_PULLS):
            depths = (tops[rows] - self._evaluate(points[rows]).logps) / limit
            rows, depths = rows[depths > _SHALLOW], depths[depths > _SHALLOW]
            shrink = np.where(depths < np.inf, np.maximum(depths**-0.4, 0.1), 0.5)
            points[rows] = centres[rows] + shrink[:, None] * (points - centres)[rows]
        self._batches = [Evaluations.joined(self._batches).shuffled(self._chain.rng)]
        target = self._chain.target
        prior = as_one_stage(target.stages[: target.first_costly])
        clouds = points.reshape(noise.shape)
        return Surrogate(prior, clouds, self._chain.layout.exponents, _two_sided(self._chain))

    def _judge(self, cover: _Cover, size: int) -> _Verdict:
        """Evaluate a batch, which the surrogate has not seen."""
        draws, screen = cover.draws, cover.screen
        hot = self._tempering(draws.logss) + np.log(np.clip(draws.errors, *_ERROR_RANGE))
        log_chances = _log_chances(hot - draws.logqs, size)
        # Where the surrogate doubts a high prediction it proposes little, so mass could hide there.
        hopes = np.minimum(draws.logss + doubt(draws.errors), self._tempering.top)
        doubted = (draws.errors > _UNSURE) & (self._depths(hopes) < _SHALLOW)
        if doubted.any():
            tests = _log_chances(np.where(doubted, hopes - draws.logqs, -np.inf), _TESTS * size)
            log_chances = np.minimum(np.logaddexp(log_chances, tests), 0.0)
        lots = np.log(self._chain.rng.random(len(hot))) - log_chances
        rows = np.argsort(np.where(draws.errors > 0, lots, np.inf))[:size]
        fresh, loggs = self._evaluate(draws.points[rows]), (draws.logqs + log_chances)[rows]
        logfs = (draws.logqs + screen.log_chances(draws.logss - draws.logqs))[rows]
        found_high = (self._depths(fresh.logps) < _FRONTIER) & (draws.errors[rows] > _UNSURE)
        loss = independence_loss(fresh.logps - loggs, logfs - loggs)
        return _Verdict(fresh.points, fresh.logps - loggs, loss, bool(found_high.sum() <= 1))

    def _freeze(self, surrogate: Surrogate, verdict: _Verdict, settled: bool) -> Screened:
        """Take in the last batch without tuning again, and screen the mixture by the result."""
        with one_thread():
            self._use(surrogate.fit(self._data(), tune=False))
            cover = self._follow()
            screen = (cover if cover.settled else self._follow()).screen
        log_bound = screen.log_bound + max(screen.log_rate + np.log(_FEWEST_TRIES), 0.0)
        draws = self._draw(_FINAL_DRAWS)
        defence = _DEFENCE + _DEFENCE_A_LOSS * verdict.loss
        screen = Screen.for_draws(draws.logss - draws.logqs, log_bound, defence, _MOST_TRIES)
        independence, *local = (replace(move, target_accept=0.0) for move in self.proposal.moves)
        share = (_LOCAL if settled else _LOCAL_UNSETTLED) + _LOCAL_A_LOSS * verdict.loss
        probs = np.append(1 - share, np.full(len(local), share / len(local)))
        moves = [screened(independence, self._density, screen), *local]
        chances = softmax(verdict.log_weights)
        starts = self._chain.rng.choice(verdict.points, len(chances), p=chances)
        return Screened(moves, probs, 1 + verdict.loss, starts, screen.rate_error)

    def _begin_fit(self, first: Mixture) -> None:
        self.proposal = FittedProposal(self._stand_in)
        self._adapters = [self.proposal, SingleSite(self._stand_in)]
        for adapter in self._adapters:
            adapter.init(replace(self._survey, first_fit=first, spare_calls=lambda: np.inf))
        self._schedule = Schedule(self._stand_in, BySquaredJump(self._stand_in), unseen=2**62)
        self._spread = np.zeros(self._dim)

    def _use(self, density: Routine) -> None:
        """Put the stand-in on this density, at the known point that the mixture most lacks."""
        known = self._data()
        self._density, self._tempering = density, Tempering.below(known.logps.max(), self._dim)
        known = known.where(self._depths(known.logps) < _SHALLOW)
        lack = known.logps - self._at(known.points).logqs
        self._stand_in.set_density(self._tempering.of(density), known.points[lack.argmax()])

    def _follow(self) -> _Cover:
        """Run windows on the tempered surrogate, until the mixture covers where they go."""
        length = _WINDOW + _WINDOW_AN_ELEMENT * self._dim
        for _ in range(_MOST_WINDOWS):
            window = run_tuner(self._stand_in, self._schedule.window(self._adapters, length))
            assert window is not None  # The stand-in has no budget.
            states, draws = self._at(window.states), self._draw(_DRAWS)
            log_weights, log_ratios = states.logss - window.logps, states.logss - states.logqs
            weights = softmax(log_weights)
            bound = np.quantile(log_ratios, _BOUND_QUANTILE, weights=weights, method="inverted_cdf")
            screen = Screen.for_draws(
                draws.logss - draws.logqs, bound + _BOUND_MARGIN, _DEFENCE, _MOST_TRIES
            )
            # A state stays for about as many transitions as it exceeds the bound by.
            loss = 2 * weights @ np.expm1(np.maximum(log_ratios - screen.log_bound, 0))
            before, self._spread = self._spread, window.states.std(axis=0)
            steady = (self._spread < _STILL_GROWING * before).all()
            sure = weights @ (states.errors > _UNSURE) < _MOST_UNSURE
            covered = steady and loss < _COVERED and self.proposal.acceptance > _FITS
            if covered or (not sure and self.proposal.acceptance > _FITS):
                break
        return _Cover(draws, screen, bool(covered and sure))

    def _draw(self, count: int) -> _Draws:
        states = np.tile(self._chain.current, (count, 1))
        points = states.copy()
        logqs = self.proposal.moves[0].routine.over_rows(states, points, self._chain.rng)[:, 0]
        logss, errors = self._density.over_rows(points, points).T
        lost = logqs == np.inf  # Drawn in other coordinates, and outside their bounds.
        return _Draws(points, logqs, np.where(lost, -np.inf, logss), np.where(lost, 0.0, errors))

    def _at(self, points: Floats) -> _Draws:
        """A move tells its density at a state only when its own draw lies within bounds."""
        move, logqs = self.proposal.moves[0].routine, np.full(len(points), -np.inf)
        rows = np.arange(len(points))
        for _ in range(_MOST_TRIES):
            forward, reverse = move.over_rows(points[rows], points[rows], self._chain.rng).T
            logqs[rows[forward < np.inf]] = reverse[forward < np.inf]
            if not len(rows := rows[~(forward < np.inf)]):
                break
        return _Draws(points, logqs, *self._density.over_rows(points, points).T)

    def _data(self) -> Evaluations:
        """The batches, and a thinned share of the search's points, which lie in clusters."""
        near = self._searched.where(self._depths(self._searched.logps) < 2 * _SHALLOW)
        most = count_terms(self._dim) * len(self._modes.weights)
        rows = np.argsort(-near.logps)[:: max(1, len(near.logps) // most)]
        return Evaluations.joined([*self._batches, near.where(rows)])

    def _depths(self, logps: Floats) -> Floats:
        top = max(part.logps.max(initial=-np.inf) for part in (self._searched, *self._batches))
        return (top - logps) / typical_depth(self._dim)

    def _evaluate(self, points: Floats) -> Evaluations:
        self._batches.insert(0, self._with_priors(points, self._chain.logps(points)))
        return self._batches[0]

    def _with_priors(self, points: Floats, logps: Floats) -> Evaluations:
        logps = np.where(logps < np.inf, logps, -np.inf)
        return Evaluations(points.copy(), self._chain.target.log_prior(points), logps)


def _two_sided(chain: Chain) -> Flags:
    """The elements that are logits. Far up, their Jacobians fall, where a logarithm's rises."""
    far = chain.current + 20 * np.eye(chain.layout.size)
    log_jacobians = run_stages(chain.target.stages[:1], np.vstack([chain.current, far]))[:, 1]
    return chain.layout.exponents & (log_jacobians[1:] < log_jacobians[0] + 10)


def _log_chances(log_ratios: Floats, count: float) -> Floats:
    """Of keeping each draw, so that about ``count`` are kept, in proportion as far as can be."""
    screen = Screen.for_draws(log_ratios, log_ratios.max(), _EXPLORATION, len(log_ratios) / count)
    excess = max(screen.log_rate - np.log(count / len(log_ratios)), 0.0)
    return screen.log_chances(log_ratios) - excess
