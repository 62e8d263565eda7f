"""The warm-up of a model whose latent variables stay in the chain, or of a step that has some.

Sweeps of the latent variables alternate with moves of the parameters. Those are learned by the
usual warm-up, on a second chain to which the sweeps look like another step. Each chain learns
alone, from its own start, since no search can vouch for the modes of so many dimensions.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from pymc_mhext.approximation.covariance import autocorrelation_times
from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.latent.analysis import Latents, elements_of
from pymc_mhext.latent.jumps import find_jumps
from pymc_mhext.latent.reduced import ReducedTarget, carried_target, hand_over, with_sweeps
from pymc_mhext.latent.scores import Scores, fit_carriage, fit_directions
from pymc_mhext.moves.carried import Carriage
from pymc_mhext.moves.normal_walk import best_acceptance
from pymc_mhext.stats import Kind, Unsettled
from pymc_mhext.target.variables import list_names
from pymc_mhext.warmup.adaptive import AdaptiveWarmup
from pymc_mhext.warmup.scaling import hierarchy_coordinates, scaling_moves
from pymc_mhext.warmup.schedule import Windows
from pymc_mhext.warmup.windows import Tuner, WarmupResult, Window, run_tuner, run_unrecorded

_LEAST_CYCLES = 300  # So that a short `tune` still learns something.
_FIRST_SWEEPS = 32  # Before the parameters move, so that the latent variables suit them.
_FIRST_REFIT = 8  # Cycles. Later refits come after twice as many, and so on.
_EXPLORING = 64  # Cycles, in which a unit may still be far out in a tail.
_STATES = 48  # For a refit: several times the coefficients of a unit's regression.
_FEWEST_STEPS = 3  # Of the parameters in a cycle. A sweep costs as much as several.
# Effects whose log scale varies by more than this are in a funnel, which is too curved for their
# linear carriage. The cycle then also moves each parameter so many times in non-centred form.
_FUNNEL, _SCALINGS = 0.12, 2
_WATCHED = 64  # Latent elements whose autocorrelation is measured,
_SLOW_QUANTILE = 0.9  # of which a few may look slow by chance.
_LOOSE, _MOST_CYCLES = 2.2, 20  # The autocorrelation time to aim at, and the cycles in a draw.
_CYCLE_CALLS = 2  # Each chain evaluates the state that the other hands it.


class AlternatingWarmup:
    """Learns on one chain. ``steps`` is None for "auto", and ``calls`` caps the calls."""

    def __init__(self, latents: Latents, chain: Chain, steps: int | None, calls: float) -> None:
        self._shared, self._latents, self._chain = latents, latents.copy(), chain
        self._steps, self._calls = steps, calls
        layout, parameters = chain.layout, elements_of(latents.parameters)
        effects = elements_of([slot for slot in latents.handled if not slot.integer])
        self._carriage = Carriage.at_rest(parameters[~layout.integers[parameters]], effects)
        handled = elements_of(latents.handled)
        self._watched = np.concatenate([handled[:: -(-len(handled) // _WATCHED)], parameters])
        self._own_steps = max(_FEWEST_STEPS, len(parameters)) if len(parameters) else 0
        self._probs: Floats | None = None
        self._scalings: list[Move] = []
        self._trace: list[Floats] = []
        self._states: deque[Floats] = deque(maxlen=_STATES)
        self._next_refit, self._gave_up = _FIRST_REFIT, False
        self._use_sweeps(exploring=True)

    def tuner(self, tune: int) -> Tuner:
        """A step that has the whole model learns unseen. Any other takes turns with the rest."""
        chain, whole = self._chain, self._chain.layout.covers_model
        each = len(self._sweeps) + self._own_steps + _CYCLE_CALLS
        cycles = max(tune, _LEAST_CYCLES) if tune and whole else tune
        cycles = int(min(cycles, max(self._calls - chain.calls - each, 0) / each))
        self._latents.aim_walks(best_acceptance(1))
        learning = self._learn(cycles)
        result = run_tuner(chain, learning) if whole else (yield from learning)
        self._latents.aim_walks(0.0)
        chain.update_moves()
        for move in self._scalings:
            move.target_accept = 0.0
        yield Window(tune if whole else tune - cycles, 0)
        if self._latents.collapses:  # An evidence was expected, but these candidates give none.
            for move in self._moves:
                move.kind = Kind.GUIDED if move.kind == Kind.INDEPENDENCE else move.kind
        chain.set_moves(self._moves, probs=self._probs, order=self._order)
        if tune and not cycles:
            result = result._replace(unsettled=Unsettled.CALLS_TOO_FEW)
        names, each = list_names(self._latents.handled), self._count_cycles() if whole else 1
        if not self._steps and 1 < each < _MOST_CYCLES:  # Longer draws make up for slow mixing.
            result = result._replace(unsettled=result.unsettled & ~Unsettled.TUNE_TOO_SHORT)
        return result._replace(
            steps=self._steps or len(self._order) * each,
            choices=f"sweeps of {names}" + f", and then {result.choices}" * bool(result.choices),
            modes=0,
            notes=f"Did not collapse {names}: its values spread too widely." * self._gave_up,
        )

    def _learn(self, cycles: int) -> Tuner:
        latents = self._latents
        if cycles:
            self._redraw_labels()
        if not latents.parameters:
            if latents.effects or latents.jumps or self._chain.layout.covers_model:
                for _ in range(cycles):
                    yield from self._sweep()
            else:
                yield Window(cycles, self._steps or len(self._sweeps))
            untuned = not cycles and bool(latents.effects or latents.jumps)
            return WarmupResult(0, unsettled=Unsettled(Unsettled.UNTUNED * untuned))
        first = min(_FIRST_SWEEPS, cycles // 4)
        for _ in range(first):
            yield from self._sweep()
        return (yield from self._learn_parameters(cycles - first))

    def _learn_parameters(self, cycles: int) -> Tuner:
        chain, reduced = self._chain, carried_target(self._shared, self._carriage)
        shadow = reduced.shadow(chain)
        windows = AdaptiveWarmup(shadow, cycles, self._own_steps, self._calls).learn()
        try:
            while True:
                yield from self._alternate(next(windows), reduced, shadow)
        except StopIteration as end:
            result: WarmupResult = end.value
        hand_over(shadow, chain, reduced.places)
        if cycles and chain.layout.covers_model:
            spreads = np.std(
                [state[reduced.places] for state in self._states or [chain.current]], 0
            )
            spreads, spare = spreads[: reduced.layout.size], self._calls - chain.calls
            self._sweeps += find_jumps(self._shared, chain, spreads, spare)
        steps = self._steps and max(1, self._steps - len(self._sweeps))
        self._moves, self._probs, self._order = with_sweeps(
            self._sweeps,
            shadow.moves,
            shadow.move_probs,
            steps or self._own_steps,
            reduced.coordinates,
        )
        return result

    def _alternate(self, window: Window, reduced: ReducedTarget, shadow: Chain) -> Windows[None]:
        """Follow each of the window's draws with a sweep."""
        chain, size = self._chain, self._chain.layout.size
        if not window.steps:
            yield Window(window.draws, 0)
        for _ in range(window.draws if window.steps else 0):
            run_unrecorded(shadow, window._replace(draws=1))
            hand_over(shadow, chain, reduced.places)
            [state] = reduced.lift(shadow.current[None], chain.rng)
            chain.set_state(state[:size], chain.evaluate(state[None])[0])
            yield from self._sweep()
            hand_over(chain, shadow)
            shadow.sync(reduced.values_at(chain.current))

    def _sweep(self) -> Iterator[Window]:
        yield Window(1, len(self._sweeps))
        chain, done = self._chain, len(self._trace) + 1
        self._trace.append(chain.current[self._watched])
        # The states of a refit are spread over the cycles since the last.
        if (self._next_refit - done) % max(1, self._next_refit // (2 * _STATES)) == 0:
            self._states.append(chain.current.copy())
        if done == self._next_refit:
            with np.errstate(all="ignore"):
                self._refit(np.array(self._states)[-(done * 3 // 4) :])
            self._next_refit *= 2

    def _refit(self, states: Floats) -> None:
        latents = self._latents
        latents.drop_windows(states[-1])
        self._gave_up = latents.collapses and latents.labels != self._shared.labels
        if latents.effects:
            self._refit_effects(states)
        self._chain.update_moves()
        self._use_sweeps(exploring=len(self._trace) < _EXPLORING)

    def _refit_effects(self, states: Floats) -> None:
        latents, chain, carriage = self._latents, self._chain, self._carriage
        scores, everything = Scores(latents.structure, states), [*latents.effects, *latents.jumps]
        gradients = []
        for units in (units for units in everything if units.continuous.size):
            gradient, curvatures = scores.of_units(units)
            fit_directions(units, gradient, curvatures)
            gradients.append(gradient)
        if len(self._trace) >= _FIRST_SWEEPS:
            fit_carriage(carriage, scores, latents.effects, gradients[: len(latents.effects)])
        spreads = states[:, carriage.parameters].std(axis=0)
        in_funnel = (spreads * abs(carriage.stretches).mean(axis=1) > _FUNNEL).any()
        if in_funnel and len(self._trace) > 2 * _EXPLORING and not self._scalings:
            coordinates = hierarchy_coordinates(chain)
            moves = scaling_moves(chain, coordinates) if coordinates else []
            self._scalings = [move for move in moves if move.index in carriage.parameters]

    def _use_sweeps(self, exploring: bool) -> None:
        self._sweeps: list[Move] = self._latents.sweeps(exploring) + self._scalings * _SCALINGS
        self._moves, self._order = self._sweeps, list(range(len(self._sweeps)))
        self._chain.set_moves(self._sweeps)

    def _redraw_labels(self) -> None:
        """A sweep cannot start from counts that are outside its window."""
        chain = self._chain
        for labels in self._latents.labels:
            if not labels.is_cut_short(chain.current):
                state = labels.redraw(chain.current, chain.rng)
                if np.isfinite((density := chain.evaluate(state[None])[0]).sum()):
                    chain.set_state(state[: chain.layout.size], density)

    def _count_cycles(self) -> int:
        """The fewest that leave little autocorrelation from one draw to the next."""
        trace = np.array(self._trace[len(self._trace) // 2 :])
        if len(trace) < _FIRST_SWEEPS:
            return 1
        times = np.where(np.ptp(trace, axis=0) > 0, autocorrelation_times(trace), 1.0)
        latent = len(self._watched) - sum(slot.size for slot in self._latents.parameters)
        time = max(np.quantile(times[:latent], _SLOW_QUANTILE), *times[latent:], 1.001)
        return int(min(np.ceil(np.arctanh(1 / _LOOSE) / np.arctanh(1 / time)), _MOST_CYCLES))
