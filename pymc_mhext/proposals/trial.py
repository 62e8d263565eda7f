"""Trying a user's proposal out from a few states, for the checks to look at."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.native.routine import Rng
from pymc_mhext.proposals.user import UserProposal
from pymc_mhext.target import Target

_PILOT = 500
_ATTEMPTS = 12
_PLAUSIBLE = 20  # How far the log prior may fall below the start's, at a state worth trying.
_REACHES = np.array([12, 8, 6, 4, 3, 2, 1, 0.3, 0.1, 0.01, 0.001])
_INTEGER_REACHES = np.arange(64, 0, -1)


class Trial:
    """A proposal from one state, with pilot draws that give the tests their scales.

    A chain never uses the density outside the prior's support, so here it is zero there.
    """

    def __init__(self, proposal: UserProposal, target: Target, state: Floats, rng: Rng) -> None:
        self.proposal, self.target, self.state, self.rng = proposal, target, state, rng
        self.integers = target.layout.integers[proposal.span]
        self.current = state[proposal.span]
        self.pilot = self.sample(_PILOT)
        self.pilot_logq = np.zeros(_PILOT)
        if proposal.logq is not None:
            self.pilot_logq = self._claimed(self.pilot, own=True)
        with np.errstate(invalid="ignore"):
            self.centre = np.quantile(self.pilot, 0.5, axis=0, method="lower")
            spread = np.quantile(abs(self.pilot - self.centre), 0.8, axis=0, method="lower")
        self.spread = np.where(spread > 0, spread, 1.0)

    @property
    def where(self) -> str:
        return f"from {self.target.layout.describe(self.state)}"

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
        if not self.integers.all():  # Staying put is harmless, whatever chance it is said to have.
            inside &= (draws != self.current).any(axis=1)
        logq[inside] = self._claimed(draws[inside], own)
        return np.where(np.isfinite(logq), logq, -np.inf)

    def accept(self, log_ratio: Floats) -> Flags:
        """Metropolis decisions. None leaves or enters a point of zero density."""
        return np.isfinite(log_ratio) & (np.log(self.rng.random(len(log_ratio))) < log_ratio)

    def _claimed(self, draws: Floats, own: bool) -> Floats:
        states = np.tile(self.state, (len(draws), 1))
        return self.proposal.logpdf(self.states(draws), states, self.rng, own=own)


def make_trials(proposal: UserProposal, target: Target, walk: bool, rng: Rng) -> list[Trial]:
    """From the default start, and for a walk from up to four more states, far and near."""
    layout = target.layout
    start = layout.states_from_values(layout.default_values[None])
    if not walk:
        return [Trial(proposal, target, start[0], rng)]
    floor = np.nan_to_num(target.log_prior(start)[0], nan=-np.inf)
    floor -= _PLAUSIBLE + 2 * layout.size
    trials: list[Trial] = []

    def add_first_usable(states: Floats) -> None:
        for state in states[target.log_prior(states) > floor][:_ATTEMPTS]:
            seen = any(np.array_equal(state, trial.state) for trial in trials)
            if not seen and np.isfinite(free_log_density(target, state)):
                with suppress_user_errors():
                    if _is_precise(trial := Trial(proposal, target, state, rng)):
                        trials.append(trial)
                        return

    for states in (start, *_rays(proposal, target, rng)):
        add_first_usable(states)
    # The start may be outside the support, or just where a step's size is zero. It is judged
    # whatever it is like only when the proposal works nowhere else.
    if not trials:
        return [Trial(proposal, target, start[0], rng)]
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


def _rays(proposal: UserProposal, target: Target, rng: Rng) -> list[Floats]:
    """States on either side of the start, the farthest first: walks go wrong near bounds."""
    layout, count = target.layout, len(_INTEGER_REACHES)
    reaches = _REACHES[np.arange(count) * len(_REACHES) // count]
    rays = np.tile(layout.default_values, (2, count, 1))
    for own in proposal.slots:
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
    for column in trial.pilot[:, ~trial.integers].T if trial.proposal.logq else ():
        counts = np.unique(column, return_counts=True)[1]
        # Clipping repeats at most two values, among many that are drawn once.
        if (counts > 1).sum() > 2 or len(counts) < len(column) / 5:
            return False
    return True
