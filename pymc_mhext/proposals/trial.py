"""Trying a user's proposal out from a few states, for the checks to look at."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.native.routine import Rng
from pymc_mhext.proposals.user import UserProposal
from pymc_mhext.proposals.weighted import UserMove
from pymc_mhext.target import Layout, Slot, Target

_PILOT = 500  # Draws from each state: enough for quantiles, and for the rank in 200 dimensions.
_ATTEMPTS = 12  # States to try along each ray, since each costs a pilot.
_PLAUSIBLE = 20  # How far the log prior may fall below the start's, at a state worth trying.
# Distances from the start, in PyMC's unconstrained space.
_REACHES = np.array([12, 8, 6, 4, 3, 2, 1, 0.3, 0.1, 0.01, 0.001])
_INTEGER_REACHES = np.arange(64, 0, -1)
# Multiples of the first step size. Not one, where a variance and a standard deviation look alike.
_STEP_SIZES = 0.6 * 0.25 ** np.arange(10)
_FEW = 32  # Draws that show whether a step size keeps candidates in the support.
NEGLIGIBLE = 1e-5  # A direction with less of the largest spread is one that no draw takes.


class Trial:
    """A proposal from one state, with pilot draws that give the tests their scales.

    A chain never uses the density outside the prior's support, so here it is zero there.
    """

    def __init__(
        self,
        proposal: UserProposal,
        move: UserMove,
        target: Target,
        walk: bool,
        state: Floats,
        rng: Rng,
    ) -> None:
        self.proposal, self.move, self.target, self.walk = proposal, move, target, walk
        self.state, self.rng = state, rng
        self.symmetric = move.symmetric or proposal.logq is None
        self.integers = target.layout.integers[proposal.span]
        self.current = state[proposal.span]
        self.pilot = self.sample(_PILOT)
        self.pilot_logq = np.zeros(_PILOT)
        if proposal.logq is not None:
            self.pilot_logq = self._claimed(self.pilot, own=True)
        self.changed = self.pilot != self.current
        # Whether it changes only some elements at a time. An integer may stay by chance.
        moving = self.changed[self.changed.any(axis=1)]
        self.partial = (
            walk
            and len(moving) > 0
            and not (moving[:, ~self.integers].all() and moving.all(axis=1).any())
        )

    @cached_property
    def centre(self) -> Floats:
        return self._quantile(self.pilot, 0.5, self.current)

    @cached_property
    def spread(self) -> Floats:
        with np.errstate(invalid="ignore"):
            spread = self._quantile(abs(self.pilot - self.centre), 0.8, 0.0)
        return np.where(spread > 0, spread, 1.0)

    @cached_property
    def flat(self) -> bool:
        """Whether its continuous draws stay in a subspace, as on a simplex or along a line."""
        draws = ((self.pilot - self.centre) / self.spread)[:, ~self.integers]
        draws = draws[(abs(draws) < 1 / np.sqrt(NEGLIGIBLE)).all(axis=1)]
        if not 1 < draws.shape[1] < len(draws) or self.partial:
            return False
        return np.linalg.matrix_rank(draws - draws[0], rtol=NEGLIGIBLE) < draws.shape[1]

    @cached_property
    def rearranges(self) -> bool:
        """Whether it only swaps elements, or changes their signs."""
        same = np.sort(abs(self.pilot), axis=1) == np.sort(abs(self.current))
        return self.walk and bool(same.all() and (self.changed.any() or self.integers.all()))

    @property
    def where(self) -> str:
        return f"from {self.target.layout.describe(self.state)}"

    def refusal(self, fault: str) -> ValueError:
        """The error for a fault that these trials show."""
        return ValueError(f"{self.proposal.label} {fault} If you are sure of it, pass check=False.")

    def states(self, draws: Floats) -> Floats:
        """The trial's state, with each row in place of the proposal's variables."""
        states = np.tile(self.state, (len(draws), 1))
        states[:, self.proposal.span] = draws
        return states

    def sample(self, count: int) -> Floats:
        states = np.tile(self.state, (count, 1))
        return self.proposal.sample(states, self.rng)[:, self.proposal.span]

    def inside(self, draws: Floats) -> Flags:
        """Whether each row is in the prior's support."""
        inside = np.isfinite(draws).all(axis=1)
        inside[inside] = np.isfinite(self.target.log_prior(self.states(draws[inside])))
        return inside

    def logpdf(self, draws: Floats, own: bool = False) -> Floats:
        """The claimed log density of each row. ``own`` says that the proposal drew them."""
        logq, inside = np.full(len(draws), -np.inf), self.inside(draws)
        changes = (draws != self.current).sum(axis=1)
        if self.partial or not self.integers.all():  # Staying put is harmless, however unlikely.
            inside &= changes > 0
        if self.partial:  # Its logpdf need not know of kinds of step that it never takes.
            inside &= np.isin(changes, self.changed.sum(axis=1))
            steps, seen = ((rows - self.current)[:, self.integers] for rows in (draws, self.pilot))
            inside &= np.isin(steps, seen).all(axis=1)
        logq[inside] = self._claimed(draws[inside], own)
        return np.where(np.isfinite(logq), logq, -np.inf)

    def accept(self, log_ratio: Floats) -> Flags:
        """Metropolis decisions. None leaves or enters a point of zero density."""
        return np.isfinite(log_ratio) & (np.log(self.rng.random(len(log_ratio))) < log_ratio)

    def _quantile(self, values: Floats, level: float, otherwise: Floats | float) -> Floats:
        """For each element, over the draws that change it if a draw changes only some."""
        counted = self.changed | self.integers | (not self.partial)
        counts = counted.sum(axis=0)
        ordered = np.sort(np.where(counted, values, np.nan), axis=0)
        found = ordered[(level * (counts - 1)).astype(int), np.arange(len(counts))]
        return np.where(counts > 0, found, otherwise)

    def _claimed(self, draws: Floats, own: bool) -> Floats:
        states = np.tile(self.state, (len(draws), 1))
        return self.proposal.logpdf(self.states(draws), states, self.rng, own=own)


type Trials = Sequence[Trial]


def make_trials(
    proposal: UserProposal, move: UserMove, target: Target, walk: bool, rng: Rng
) -> Trials:
    """From the default start, and for a walk from up to four more states, far and near."""
    layout = target.layout
    [start] = layout.states_from_values(layout.default_values[None])
    if not walk:
        return [Trial(proposal, move, target, walk, start, rng)]
    floor = np.nan_to_num(target.log_prior(start[None])[0], nan=-np.inf)
    floor -= _PLAUSIBLE + 2 * layout.size
    moving = [slot for part in move.proposals for slot in part.slots]
    values = layout.default_values
    if proposal.reads_others:
        values = _with_others_moved(target, moving, floor, rng)
        [start] = layout.states_from_values(values[None])
    proposal = _with_trial_step_size(proposal, target, start, rng)
    trials: list[Trial] = []

    def add_first_usable(states: Floats) -> None:
        for state in states[target.log_prior(states) > floor][:_ATTEMPTS]:
            seen = any(np.array_equal(state, trial.state) for trial in trials)
            if not seen and np.isfinite(free_log_density(target, state)):
                with suppress_user_errors():
                    if _is_precise(trial := Trial(proposal, move, target, walk, state, rng)):
                        trials.append(trial)
                        return

    varied = moving if proposal.reads_others else proposal.slots
    for states in (start[None], *_rays(varied, values, layout, rng)):
        add_first_usable(states)
    # The start may be outside the support, or just where a step's size is zero. It is judged
    # whatever it is like only when the proposal works nowhere else.
    if not trials:
        return [Trial(proposal, move, target, walk, start, rng)]
    for nearby in np.split(trials[0].states(trials[0].pilot), 2):
        add_first_usable(nearby)
    return trials


def free_log_density(target: Target, state: Floats) -> float:
    """As much of the log density as can be had without calling the user's Python code."""
    [logp] = target.log_prior(state[None])
    return (
        logp if target.calls_python or not logp > -np.inf else logp + target.log_likelihood(state)
    )


@contextmanager
def suppress_user_errors() -> Iterator[None]:
    """For a state that the chain may never visit. If it does, the user gets the error then."""
    with suppress(Exception), np.errstate(all="ignore"):
        yield


def _with_others_moved(target: Target, moving: Sequence[Slot], floor: float, rng: Rng) -> Floats:
    """Defaults are often zero or one, where a precision and a standard deviation look alike."""
    layout, values = target.layout, target.layout.default_values
    own = {layout.value_slots[layout.slots.index(slot)] for slot in moving}
    for slot in (slot for slot in layout.value_slots if slot not in own):
        options = np.tile(values, (4, 1))
        offsets = np.outer([1, -1, 0.3, -0.3], rng.uniform(0.6, 1, slot.size))
        options[:, slot.span] += offsets.round() if slot.integer else offsets
        states = layout.states_from_values(options)
        for option, state, prior in zip(options, states, target.log_prior(states), strict=True):
            if prior > floor and np.isfinite(free_log_density(target, state)):
                values = option
                break
    return values


def _with_trial_step_size(
    proposal: UserProposal, target: Target, state: Floats, rng: Rng
) -> UserProposal:
    """Candidates outside the support, as from a long step down a gradient, would test nothing."""
    if proposal.step_size is None:
        return proposal
    sizes = proposal.step_size * _STEP_SIZES
    if target.layout.integers[proposal.span].all():  # A fraction of a step would be no step.
        return replace(proposal, step_size=max(sizes[0], 1 + _STEP_SIZES[0]))
    for size in sizes:
        with suppress_user_errors():
            resized = replace(proposal, step_size=size)
            drawn = resized.sample(np.tile(state, (_FEW, 1)), rng)
            if np.isfinite(target.log_prior(drawn)).mean() > 0.5:
                return resized
    return replace(proposal, step_size=sizes[0])


def _rays(slots: Sequence[Slot], start: Floats, layout: Layout, rng: Rng) -> list[Floats]:
    """States on either side of the start, the farthest first: walks go wrong near bounds."""
    count = len(_INTEGER_REACHES)
    reaches = _REACHES[np.arange(count) * len(_REACHES) // count]
    rays = np.tile(start, (2, count, 1))
    for own in slots:
        slot = layout.value_slots[layout.slots.index(own)]
        if slot.integer:
            offsets = np.outer(_INTEGER_REACHES, np.ones(slot.size))
        else:
            offsets = np.outer(reaches, rng.uniform(0.5, 1, slot.size))
        rays[..., slot.span] += [-offsets, offsets]
    distinct = (np.array(list(dict.fromkeys(map(tuple, ray)))) for ray in rays)
    return [layout.states_from_values(ray) for ray in distinct]


def _is_precise(trial: Trial) -> bool:
    """At an extreme state a correct proposal may overflow or round, which proves nothing."""
    if not (np.isfinite(trial.pilot).all() and np.isfinite(trial.pilot_logq).any()):
        return False
    if trial.proposal.logq is None or trial.rearranges:
        return True
    # An element that a partial move leaves alone is no repeat.
    drawn = np.where(trial.changed | (not trial.partial), trial.pilot, np.nan)[:, ~trial.integers]
    ordered = np.sort(drawn, axis=0)
    repeats = ordered[1:] == ordered[:-1]
    # Clipping repeats at most two values, among many that are drawn once.
    repeated = (np.diff(repeats, axis=0, prepend=False) & repeats).sum(axis=0)
    return bool(((repeated <= 2) & (repeats.sum(axis=0) <= 0.8 * len(ordered))).all())
