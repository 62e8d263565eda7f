"""The warm-up of ``AdaptiveMH``: a search for the modes, then windows of sampling and learning."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np
from scipy.special import softmax

from pymc_mhext.approximation.mixture import Mixture, blend
from pymc_mhext.approximation.mixture_em import one_thread, single_component
from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import MoveInfo
from pymc_mhext.kernel.state import AT_RANDOM
from pymc_mhext.stats import Unsettled
from pymc_mhext.target import Layout
from pymc_mhext.target.propriety import is_flat
from pymc_mhext.warmup.adapter import Adapter, Survey, WindowSummary
from pymc_mhext.warmup.fitted_proposal import FittedProposal, fitted_elements
from pymc_mhext.warmup.flips import Flips
from pymc_mhext.warmup.frugal_search import FrugalSearch, suits_frugal_search
from pymc_mhext.warmup.jumps import Jumps
from pymc_mhext.warmup.learned import Learned
from pymc_mhext.warmup.move_probabilities import BySquaredJump
from pymc_mhext.warmup.partners import find_units
from pymc_mhext.warmup.redraws import Redraws
from pymc_mhext.warmup.scaling import Scaling, hierarchy_coordinates
from pymc_mhext.warmup.schedule import Schedule, Windows
from pymc_mhext.warmup.search import NOTHING_FOUND, ModeSearch, settle_counts
from pymc_mhext.warmup.single_site import SingleSite
from pymc_mhext.warmup.stopping import StoppingRule
from pymc_mhext.warmup.surrogate import Screened, SurrogateRounds, suits_surrogate
from pymc_mhext.warmup.swaps import Swaps
from pymc_mhext.warmup.transfers import Transfers
from pymc_mhext.warmup.windows import Tuner, WarmupResult, run_tuner

# Each of these adds its moves to those of the fit and of single elements.
FURTHER_ADAPTERS: list[type[Adapter]] = [Scaling, Redraws, Flips, Swaps, Transfers, Jumps]


@dataclass(frozen=True)
class _Effort:
    """How freely calls are spent, which depends on what they cost."""

    first_window: float  # As a multiple of the least that gives a fit.
    patience: float  # Tuning ends when it has cost what a perfect fit would save on so many draws.
    most_steps: int  # In a draw, for each element.
    extra_steps: int  # Up to this many are spent on draws that are all but independent.


_COMPILED = _Effort(first_window=3, patience=4000, most_steps=100, extra_steps=24)
_PYTHON = _Effort(first_window=1, patience=600, most_steps=25, extra_steps=0)
_BESIDE_OTHERS = 3  # Steps for each element. More gain little while the other steps stand still.
_BESIDE_A_SWEEP = 0.5  # The fewest picks at random for each integer, for all the other moves.
_MOST_STEPS = 2000
_FIRST_WINDOW, _FIRST_WINDOW_AN_ELEMENT = 150, 25
_SETTLING = 40  # Transitions for each element, to reach typical values of what no search moves.
_LEAST_BUDGET = (200, 20)  # Draws and steps, so that a short `tune` still learns something.
_USUAL_TUNE = 1000  # A larger one asks for more patience.
_SEARCH_SHARE = 0.6  # Of the calls that may be made.
_SLIGHT = 5.0  # In log mass: a mode with under 1% of the heaviest one's.
_MOST_MODES, _LOST_MASS = 128, 0.01  # In the first fit, since each slows every transition.
_BURN_IN = 10  # Autocorrelation times, in which a chain forgets the start that it was given.
_LOOSE, _TIGHT = 2.2, 1.12  # Autocorrelation times of the draws: acceptable, and all but perfect.


def adaptive_infos(layout: Layout) -> list[MoveInfo]:
    """The kinds of move that ``AdaptiveMH`` may make."""
    kinds: list[type[Adapter]] = [FittedProposal, SingleSite, *FURTHER_ADAPTERS]
    return list({info.kind: info for kind in kinds for info in kind.infos(layout)}.values())


class AdaptiveWarmup:
    """Learns on one chain. ``steps`` is None for "auto", and ``calls`` caps the likelihood calls.

    A step that has the whole model learns unseen, in ``run``. Any other must take turns with the
    rest, through the windows of ``learn``.
    """

    def __init__(self, chain: Chain, tune: int, steps: int | None, calls: float) -> None:
        self._chain, self._tune, self._steps, layout = chain, tune, steps, chain.layout
        self._effort = _PYTHON if chain.target.calls_python else _COMPILED
        each = self._effort.most_steps if layout.covers_model else _BESIDE_OTHERS
        self._most_steps = min(each * layout.size, _MOST_STEPS)
        unseen = np.maximum((tune, self._most_steps), _LEAST_BUDGET).prod() if tune else 0
        self._schedule = Schedule(
            chain,
            BySquaredJump(chain),
            draws=0 if layout.covers_model else tune,
            steps=steps,
            most_steps=4 * self._most_steps,
            unseen=int(unseen),
            calls=calls,
        )
        self.proposal, self._singles = FittedProposal(chain), SingleSite(chain)
        self._adapters: list[Adapter] = [self._singles]
        self._found = NOTHING_FOUND
        self._starts: Floats | None = None  # About a sample of the posterior.
        self._screened: Screened | None = None
        self._time = np.inf  # The autocorrelation time that the frozen moves should have.

    def run(self, earlier: Mixture | None = None) -> Learned:
        """Learn at once, from a fit to an earlier run if there is one."""
        chain = self._chain
        result = run_tuner(chain, self.learn(earlier))
        starts = self._starts
        if starts is None:
            starts = chain.current[None, : chain.layout.size].copy()
        # If the moves should fail to cross between modes, only chains that begin apart can show it.
        modes = self._found.modes
        summits = [
            m.point for m in modes if m.converged and m.log_mass > modes[0].log_mass - _SLIGHT
        ]
        if len(summits) > 1:
            starts = np.vstack([starts, np.resize(summits, starts.shape)])
        return Learned(chain.moves, chain.move_probs, starts, int(_BURN_IN * self._time), result)

    def learn(self, earlier: Mixture | None = None) -> Tuner:
        """The same, in windows that add up to the tuning draws."""
        chain = self._chain
        screens = self._tune > 0 and suits_surrogate(chain)
        with chain.remembering(screens) as paid:
            survey = yield from self._survey(earlier)
        if screens:
            chain.progress.update(phase="fitting a surrogate")
            rounds = SurrogateRounds(chain, survey, paid)
            if kernel := rounds.run():
                self._screened, self._time, self.proposal = kernel, kernel.time, rounds.proposal
                self._starts = kernel.starts
                chain.set_moves(kernel.moves, probs=kernel.probs)
                return self._result(self._steps or self._choose_steps(), Unsettled(0))
            survey = replace(survey, first_fit=rounds.fit or survey.first_fit)
        unsettled = yield from self._fit(survey)
        if not self._tune:
            unsettled = Unsettled(0) if earlier else Unsettled.UNTUNED
        steps = self._steps or self._choose_steps()
        yield from self._schedule.finish(self._adapters, steps)
        if chain.layout.integers.any() and not chain.layout.covers_model:
            steps = self._add_sweep(steps)
        return self._result(steps, unsettled)

    def _survey(self, earlier: Mixture | None) -> Windows[Survey]:
        """Find the modes, unless an earlier run shows them, and how the integers are linked."""
        chain, fitted = self._chain, fitted_elements(self._chain.layout)
        spare_calls = self._schedule.spare_calls if self._tune else lambda: 0
        if explores := self._tune and not earlier:
            yield from self._settle()
        units = find_units(chain, self._singles.conditional_scales, spare_calls() / 8)
        if explores and units and not chain.layout.integers[fitted].any():
            # No one fit suits a partner at every value of its integer.
            fitted = np.setdiff1d(fitted, units.partners)
        first_fit = self._explore(fitted) if explores and len(fitted) else earlier
        # A run that held several modes may have had more than a mixture can list.
        if earlier and len(earlier.weights) > 1 and self._tune and not chain.target.calls_python:
            first_fit = blend((1.0, self._explore(fitted)), (1.0, earlier.linearised))
        found, non_centred = self._found, hierarchy_coordinates(chain)
        noise = found.modes[0].noise if found.modes else float(chain.noisy)
        return Survey(fitted, first_fit, found, noise, non_centred, spare_calls, units)

    def _fit(self, survey: Survey) -> Windows[Unsettled]:
        """Run windows until the stopping rule is met."""
        chain = self._chain
        self._adapters = [self.proposal, self._singles, *(kind(chain) for kind in FURTHER_ADAPTERS)]
        for adapter in self._adapters:
            adapter.init(survey)
        steady = ~chain.layout.integers
        if survey.units:  # A partner's spread leaps between a slab's and the data's.
            steady[survey.units.partners] = False
        rule = StoppingRule(self._effort.patience * max(1, self._tune / _USUAL_TUNE), steady)

        def is_done(window: WindowSummary) -> bool:
            self._starts = window.states[len(window.states) // 2 :]
            fitted = self.proposal
            bent = fitted.fit is not None and fitted.chart.rotated
            return rule.is_met(window, fitted.autocorr_time, bent) or fitted.has_run_away()

        chain.progress.update(phase="fitting the proposal")
        first = _FIRST_WINDOW + _FIRST_WINDOW_AN_ELEMENT * chain.layout.size
        first = int(first * self._effort.first_window)
        done = yield from self._schedule.expand(self._adapters, first, is_done)
        self._time = rule.autocorr_time
        return self._unsettled(rule, done)

    def _add_sweep(self, steps: int) -> int:
        """Beside other steps, give every integer a turn in each draw. Returns the draw's length."""
        chain = self._chain
        own = {self._singles.moves[i] for i in np.flatnonzero(chain.layout.integers)}
        sweep = [i for i, move in enumerate(chain.moves) if move in own]
        if self._steps is None:
            steps = max(steps, len(sweep) + math.ceil(_BESIDE_A_SWEEP * len(sweep)))
        picks = steps - len(sweep) if steps > len(sweep) else len(sweep)
        chain.set_moves(chain.moves, probs=chain.move_probs, order=sweep + [AT_RANDOM] * picks)
        return steps

    def _result(self, steps: int, unsettled: Unsettled) -> WarmupResult:
        found, error = self._found, self._screened.constant_error if self._screened else 0.0
        flags = reduce(or_, (a.unsettled for a in self._adapters), found.unsettled | unsettled)
        modes = len(found.modes)
        return WarmupResult(steps, self._describe(), flags, modes, found.missed_share, error)

    def _settle(self) -> Windows[None]:
        """The search holds some variables still, so they must first reach typical values."""
        chain, layout, spare = self._chain, self._chain.layout, self._schedule.spare_calls
        if layout.integers.any() and not chain.noisy:
            settle_counts(chain, self._singles.conditional_scales, spare() / 4)
        if layout.integers.any() or not layout.covers_model:
            length = min(_SETTLING * layout.size, spare() / 4)
            yield from self._schedule.window(self._adapters, length)

    def _explore(self, fitted: Integers) -> Mixture:
        """The first fit, from the modes if they can be found."""
        chain, spare = self._chain, self._schedule.spare_calls
        scales = self._singles.conditional_scales
        # The search spends its time in the likelihood, and a user's own may need the threads.
        with nullcontext() if chain.target.calls_python else one_thread():
            chain.progress.update(phase="searching for modes")
            search = FrugalSearch if suits_frugal_search(chain) else ModeSearch
            self._found = search(chain, fitted, scales, spare() * _SEARCH_SHARE).run()
        if not (modes := self._found.modes[:_MOST_MODES]):
            return single_component(chain.current[fitted], np.diag(scales[fitted]), 4.5)
        if math.prod(int(factor.labels.max()) + 1 for factor in self._found.factors) > _MOST_MODES:
            modes = modes[:1]  # No mixture could list them, so the jumps must do the work.
        elif (
            softmax([mode.log_mass for mode in self._found.modes])[_MOST_MODES:].sum() > _LOST_MASS
        ):
            self._found = self._found._replace(unsettled=Unsettled.MODES_LEFT)
        chain.set_state(modes[0].point, chain.evaluate(modes[0].point[None])[0])
        # Flattened weights give a light mode enough candidates to measure its mass.
        weights = np.exp([(mode.log_mass - modes[0].log_mass) / 3 for mode in modes])
        parts = [single_component(mode.point[fitted], mode.chol) for mode in modes]
        return blend(*zip(weights, parts, strict=True))

    def _unsettled(self, rule: StoppingRule, done: bool) -> Unsettled:
        if self.proposal.has_run_away():
            return Unsettled.IMPROPER
        if done or rule.has_mixed:
            return Unsettled(0)
        if rule.has_spread and is_flat(self._chain.layout.model):
            return Unsettled.IMPROPER
        short_of_calls = self._schedule.spare_calls() < _FIRST_WINDOW
        return Unsettled.CALLS_TOO_FEW if short_of_calls else Unsettled.TUNE_TOO_SHORT

    def _choose_steps(self) -> int:
        """The fewest transitions that make draws nearly independent, as far as that pays."""
        # Under geometric decay, k transitions leave an autocorrelation time of coth(k * rate).
        rate = np.arctanh(1 / max(self._time, 1.001))
        loose, tight = np.ceil(np.arctanh([1 / _LOOSE, 1 / _TIGHT]) / rate)
        cost = self._chain.move_probs @ [move.cost for move in self._chain.moves]
        extra = np.ceil(self._effort.extra_steps // max(1, int(cost)) / self._chain.target.thrift)
        return int(min(self._most_steps, max(loose, min(tight, extra))))

    def _describe(self) -> str:
        """The share of each kind of move, in words."""
        chain = self._chain
        shares = np.bincount([move.kind for move in chain.moves], chain.move_probs)
        kinds = dict.fromkeys(move.kind for move in chain.moves)
        words = ", ".join(f"{shares[kind]:.0%} {kind.name.lower()}" for kind in kinds) + " moves"
        if (fit := self.proposal.fit) is not None:
            words += f", from a mixture of {len(fit.weights)} Student-t component(s)"
            if name := self.proposal.chart.description:
                words += f" in {name} coordinates"
        return words + ", screened by a surrogate" * bool(self._screened)
