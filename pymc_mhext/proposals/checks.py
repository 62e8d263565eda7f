"""Testing a user's proposal before trusting it.

Both statistical tests look at differences that are symmetric about zero if the proposal is right.
For those, sum(d) / sqrt(sum(d**2)) exceeds t in size with probability below 2 exp(-t**2 / 2), by
Hoeffding's inequality, whatever the distribution. That is what bounds the false alarms.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.native.routine import Rng
from pymc_mhext.proposals.user import UserProposal
from pymc_mhext.target import Layout, Target

_FALSE_ALARMS = 4e-7  # For each of the two tests, over all of a step's proposals.
_SAMPLES = 6000  # Over all the states that are tried.
_PILOT = 250
_METROPOLIS_STEPS = 4
_LARGEST_RANK_TEST = 200
_ADVICE = "Fix the proposal, or pass check=False if you are sure of it."


def check_proposals(
    proposals: Sequence[UserProposal], target: Target, walk: bool, symmetric: bool = False
) -> None:
    """Raise ``ValueError`` if a proposal would give a wrong posterior."""
    rng = np.random.default_rng(0)  # The verdict on a proposal never changes from run to run.
    for proposal in proposals:
        states = _states_to_try(proposal, target, rng)[: None if walk else 1]
        size = _PILOT if proposal.from_library or symmetric else _SAMPLES // len(states)
        trials = [_Trial(proposal, target.layout, state, size, rng) for state in states]
        _check_surface(trials[0], target.layout)
        if symmetric:
            for trial in trials if proposal.logq else ():
                _check_symmetry(trial, target)
            continue
        _check_has_density(trials[0], target.layout)
        if not proposal.from_library:
            # At an extreme state a correct proposal may underflow, which proves nothing.
            trials = [trials[0], *(t for t in trials[1:] if np.isfinite(t.logq).all())]
            _check_draws_against_density(trials, _FALSE_ALARMS / len(proposals))
            _check_normaliser(trials, target.layout, _FALSE_ALARMS / len(proposals))


class _Trial:
    """Draws of a proposal from one state, and separate pilot draws that set the tests' scales."""

    def __init__(
        self, proposal: UserProposal, layout: Layout, state: Floats, size: int, rng: Rng
    ) -> None:
        self.proposal, self.state, self.rng, self.span = proposal, state, rng, proposal.span
        self.integers = layout.integers[self.span]
        self.where = f"from {layout.describe(state)}"
        everything = proposal.sample(np.tile(state, (_PILOT + size, 1)), rng)
        self.candidates = everything[_PILOT:]
        self.pilot, self.draws = np.split(everything[:, self.span], [_PILOT])
        with np.errstate(invalid="ignore"):
            self.centre = np.median(self.pilot, axis=0)
            spread = np.quantile(abs(self.pilot - self.centre), 0.8, axis=0, method="lower")
        self.spread = np.where(spread > 0, spread, 1.0)
        self.logq = self.logpdf(self.draws) if proposal.logq else np.zeros(size)

    def logpdf(self, draws: Floats) -> Floats:
        states = np.tile(self.state, (len(draws), 1))
        candidates = states.copy()
        candidates[:, self.span] = draws
        return self.proposal.logpdf(candidates, states, self.rng)

    def accept(self, log_ratio: Floats) -> np.ndarray:
        return np.log(self.rng.random(len(log_ratio))) < log_ratio


def _states_to_try(proposal: UserProposal, target: Target, rng: Rng) -> Floats:
    """The default start and up to four others in the prior's support, some of them near bounds."""
    layout = target.layout
    slots = [layout.value_slots[layout.slots.index(slot)] for slot in proposal.slots]
    values = np.tile(layout.default_values, (9, 1))
    for slot in slots:
        start = values[0, slot.span]
        direction = rng.uniform(0.5, 1, slot.size) * rng.choice([-1, 1], slot.size)
        offsets = np.outer([0, -4, 4, 1, -1, 2, -2, 0.3, -0.3], direction)
        if slot.integer:  # Zero and one are where a hand-written walk most often reflects.
            offsets = np.outer([0, 0, 3, 0, 1, -1, 2, -2, -3], np.ones(slot.size))
            offsets[1], offsets[3] = -start, 1 - start
        values[:, slot.span] += offsets
    states = layout.states_from_values(values)
    valid = np.isfinite(target.log_prior(states))
    distinct = dict.fromkeys(map(bytes, states[valid] if valid.any() else states[:1]))
    return np.array([np.frombuffer(state) for state in distinct][:5])


def _check_surface(trial: _Trial, layout: Layout) -> None:
    for slot in trial.proposal.slots:
        if layout.leaves_surface(slot, trial.candidates).mean() > 0.5:
            raise off_surface(slot.name)


def off_surface(name: str) -> ValueError:
    """The error for a proposal that ignores a constraint such as a simplex's."""
    return ValueError(
        f"The elements of {name!r} are tied together, as on a simplex, and this proposal leaves "
        'that surface, so nothing would ever be accepted. Pass space="unconstrained" to propose '
        "in PyMC's transformed space instead."
    )


def _check_has_density(trial: _Trial, layout: Layout) -> None:
    label, continuous = trial.proposal.label, ~trial.integers
    if np.isnan(trial.draws).any():
        raise ValueError(f"{label} draws NaN {trial.where}. Check its parameters.")
    if np.mean(trial.logq == -np.inf) > 0.1:
        raise ValueError(
            f"{label} has a logpdf of -inf or NaN at values that it draws itself, {trial.where}. "
            f"Check its parameters. {_ADVICE}"
        )
    usable = np.isfinite(trial.logq) & np.isfinite(trial.draws).all(axis=1)
    draws = trial.draws[usable][:, continuous]
    if not draws.size:
        return
    for column, current in zip(draws.T, trial.state[trial.span][continuous], strict=True):
        if (atom := _find_atom(column[column != current])) is not None:
            raise ValueError(
                f"{label} draws {atom} again and again. A point mass has no density: do not "
                f"clip or round the candidate. {_ADVICE}"
            )
    free = sum(layout.free_size(slot) for slot in trial.proposal.slots if not slot.integer)
    if 1 < free <= _LARGEST_RANK_TEST:
        steps = np.diff(np.vstack([draws, trial.pilot[:, continuous]]), axis=0)
        steps = steps[np.isfinite(steps).all(axis=1)] / trial.spread[continuous]
        steps /= np.maximum(abs(steps).max(axis=1, keepdims=True), 1.0)
        if (rank := np.linalg.matrix_rank(steps, rtol=1e-11)) < free:
            raise ValueError(
                f"{label} varies in only {rank} of {free} dimensions, so it has no density and "
                f"cannot reach the whole posterior. {_ADVICE}"
            )


def _find_atom(draws: Floats) -> float | None:
    """A value that is drawn repeatedly, unless the draws crowd so that rounding explains it."""
    values, counts = np.unique(draws, return_counts=True)
    if not len(values) or counts.max() < 5:
        return None
    atom = values[counts.argmax()]
    neighbours = abs(values - atom) <= max(1e-30, 4 * np.spacing(np.float32(abs(atom))))
    return None if neighbours.sum() > 1 else atom


def _check_symmetry(trial: _Trial, target: Target) -> None:
    inside = np.isfinite(target.log_prior(trial.candidates)) & np.isfinite(trial.logq)
    candidates, forward = trial.candidates[inside], trial.logq[inside]
    states = np.tile(trial.state, (len(candidates), 1))
    reverse = trial.proposal.logpdf(states, candidates, trial.rng)
    single = any(slot.variable.dtype == "float32" for slot in trial.proposal.slots)
    if not (agree := np.isclose(forward, reverse, rtol=1e-7, atol=1e-2 if single else 1e-6)).all():
        row = np.argmin(agree)
        raise ValueError(
            f"{trial.proposal.label} is not symmetric: {trial.where}, one step has log density "
            f"{forward[row]:.4g} and its reverse {reverse[row]:.4g}. Remove symmetric=True, and "
            "the Hastings correction will be applied."
        )


def _check_draws_against_density(trials: list[_Trial], false_alarms: float) -> None:
    """Metropolis steps on the claimed density leave the draws' distribution alone, if it fits."""
    changes = [_changes_under_metropolis(trial) for trial in trials]
    groups = [*changes, np.vstack(changes)]
    scores = np.array([_score(group) for group in groups])
    if scores.max() > _threshold(scores.size, false_alarms):
        worst = trials[int(scores[:-1].max(axis=1).argmax())]
        raise ValueError(
            f"{worst.proposal.label} has a logpdf that is not the density of its sample method, "
            f"{worst.where}. Look for a variance given as a standard deviation, a missing Jacobian "
            f"such as 1/x, or a logpdf that is not -inf where sample cannot go. {_ADVICE}"
        )


def _changes_under_metropolis(trial: _Trial) -> Floats:
    draws, logq, rng = trial.draws.copy(), trial.logq.copy(), trial.rng
    size = draws.shape[1]
    pilot = trial.pilot[np.isfinite(trial.pilot).all(axis=1)]
    with np.errstate(all="ignore"):
        for _ in range(_METROPOLIS_STEPS):
            # Differences of pilot draws are symmetric, well scaled, and stay on a simplex.
            steps = np.subtract(*pilot[rng.integers(len(pilot), size=(2, len(draws)))])
            if not trial.integers.all():
                steps[:, ~trial.integers] *= min(1.2, 1.7 / np.sqrt(size))
            moved = draws + steps
            moved_logq = trial.logpdf(moved)
            accepted = trial.accept(moved_logq - logq) & np.isfinite(moved_logq + logq)
            draws[accepted], logq[accepted] = moved[accepted], moved_logq[accepted]
        before, after = _features(trial, trial.draws), _features(trial, draws)
        return np.nan_to_num(np.column_stack([after - before, np.tanh((logq - trial.logq) / 4)]))


def _features(trial: _Trial, draws: Floats) -> Floats:
    """Bounded summaries of location and spread, for each element and overall."""
    z = np.clip((draws - trial.centre) / trial.spread, -3, 3)
    return np.column_stack([z, z**2, z.sum(axis=1), (z**2).sum(axis=1)])


def _check_normaliser(trials: list[_Trial], layout: Layout, false_alarms: float) -> None:
    """Map draws from one state to another's: both ways are accepted equally often.

    That fails when logpdf leaves out a normalising constant that depends on the current state.
    """
    pairs = list(itertools.combinations(trials, 2))
    for first, second in pairs:
        on_surface = any(layout.free_size(slot) < slot.size for slot in first.proposal.slots)
        stretch = np.where(first.integers | on_surface, 1.0, second.spread / first.spread)
        anchors = [t.pilot.mean(axis=0) if on_surface else t.centre for t in (first, second)]
        start, end = (np.where(first.integers, np.floor(anchor), anchor) for anchor in anchors)
        log_jacobian, half = np.log(stretch).sum(), slice(len(first.draws) // 2)
        with np.errstate(all="ignore"):
            there = second.logpdf(end + (first.draws[half] - start) * stretch) + log_jacobian
            back = first.logpdf(start + (second.draws[half] - end) / stretch) - log_jacobian
            difference = first.accept(there - first.logq[half]).astype(float)
            difference -= second.accept(back - second.logq[half])
        if _score(difference[:, None])[0] > _threshold(len(pairs), false_alarms):
            raise ValueError(
                f"{first.proposal.label} has a logpdf whose total is not the same {first.where} "
                f"as {second.where}. A normalising constant or Jacobian that depends on the "
                f"current value must stay in it. {_ADVICE}"
            )


def _score(differences: Floats) -> Floats:
    return abs(differences.sum(axis=0)) / np.sqrt((differences**2).sum(axis=0) + 1e-12)


def _threshold(tests: int, false_alarms: float) -> float:
    return float(np.sqrt(2 * np.log(2 * tests / false_alarms)))
