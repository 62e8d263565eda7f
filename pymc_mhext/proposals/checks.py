"""Testing a user's proposal before trusting it."""

from collections.abc import Sequence

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.proposals.agreement import find_disagreement, frequent_candidates
from pymc_mhext.proposals.trial import Trial, free_log_density, make_trials, suppress_user_errors
from pymc_mhext.proposals.user import UserProposal
from pymc_mhext.target import Target

_FALSE_ALARMS = 8e-7  # Over all of a step's proposals.
_LARGEST_RANK_TEST = 200
_SIGNS_TESTED = 8
_LADDER = np.geomspace(1e-4, 1e6, 100)
_UNLIKELY = 8  # A fall in log density.


def check_proposals(
    proposals: Sequence[UserProposal],
    target: Target,
    walk: bool,
    symmetric: bool = False,
    seed: int = 0,
) -> None:
    """Raise ``ValueError`` if a proposal would give a wrong posterior.

    The seed is fixed, so that the verdict on a proposal never changes from run to run.
    """
    rng = np.random.default_rng(seed)
    for proposal in proposals:
        trials = make_trials(proposal, target, walk, rng)
        _check_surface(trials[0])
        _check_generator(trials[0])
        _check_draws(trials[0])
        _check_rank(trials, symmetric)
        for trial in trials if proposal.logq else ():
            (_check_symmetry if symmetric else _check_density)(trial)
        if walk and proposal.logq:
            _check_sign(trials[0])
        if proposal.from_library:
            continue
        by_reversal = symmetric or (walk and all(map(_is_symmetric_choice, trials)))
        if fault := find_disagreement(trials, by_reversal, _FALSE_ALARMS / len(proposals)):
            raise _refusal(trials[0], fault)


def off_surface(name: str) -> ValueError:
    """The error for a proposal that ignores a constraint such as a simplex's."""
    return ValueError(
        f"The elements of {name!r} are tied together, as on a simplex, and this proposal leaves "
        'that surface, so nothing would ever be accepted. Pass space="unconstrained" to propose '
        "in PyMC's transformed space instead."
    )


def _refusal(trial: Trial, fault: str) -> ValueError:
    return ValueError(f"{trial.proposal.label} {fault} If you are sure of it, pass check=False.")


def _check_surface(trial: Trial) -> None:
    # A draw that rounds to the surface's edge has no image either, but that is no fault.
    draws = trial.pilot[(trial.pilot != 0).all(axis=1)]
    for slot in trial.proposal.slots if len(draws) else ():
        if trial.target.layout.leaves_surface(slot, trial.states(draws)).mean() > 0.5:
            raise off_surface(slot.name)


def _check_generator(trial: Trial) -> None:
    states = np.tile(trial.state, (32, 1))
    first, second = (trial.proposal.sample(states, np.random.default_rng(0)) for _ in range(2))
    if not np.array_equal(first, second, equal_nan=True):
        raise _refusal(
            trial,
            "gives different draws from the same generator, so no seed would repeat a run, and "
            "parallel chains could share their random numbers. Draw only from the rng that sample "
            "is given, as in rng.normal() or scipy.stats.norm.rvs(random_state=rng).",
        )


def _check_draws(trial: Trial) -> None:
    if np.isnan(trial.pilot).any():
        raise _refusal(trial, f"draws NaN {trial.where}. Check its parameters.")


def _check_density(trial: Trial) -> None:
    # Draws that round to a bound, as a gamma's with a small shape do, are rejected anyway.
    inside = trial.inside(trial.pilot)
    counted = inside if inside.any() else ~inside
    if np.mean(trial.pilot_logq[counted] == -np.inf) > 0.1:
        raise _refusal(
            trial,
            f"has a logpdf of -inf or NaN at values that it draws itself, {trial.where}. Check its "
            "parameters.",
        )
    draws = trial.pilot[np.isfinite(trial.pilot_logq) & np.isfinite(trial.pilot).all(axis=1)]
    for element in np.flatnonzero(~trial.integers):
        column = draws[:, element]
        if (atom := _find_atom(column[column != trial.current[element]])) is not None:
            raise _refusal(
                trial,
                f"draws {atom} again and again, {trial.where}. A point mass has no density: do "
                "not clip or round the candidate.",
            )


def _find_atom(draws: Floats) -> float | None:
    """A value that is drawn repeatedly, unless the draws crowd so that rounding explains it."""
    values, counts = np.unique(draws, return_counts=True)
    if not len(values) or counts.max() < 5:
        return None
    atom = values[counts.argmax()]
    with np.errstate(all="ignore"):
        neighbours = abs(values - atom) <= max(1e-30, 16 * np.spacing(np.float32(abs(atom))))
    return None if neighbours.sum() > 1 else atom


def _check_rank(trials: Sequence[Trial], symmetric: bool) -> None:
    first, layout = trials[0], trials[0].target.layout
    free = sum(layout.free_size(slot) for slot in first.proposal.slots if not slot.integer)
    draws = first.pilot[np.isfinite(first.pilot).all(axis=1)][:, ~first.integers]
    if not 1 < free <= min(_LARGEST_RANK_TEST, len(draws) / 2):
        return
    # A swap, or a step on a few elements at a time, shows only some of its directions here.
    unchanged = (draws == first.current[~first.integers]).any()
    if unchanged or len(np.unique(draws, axis=0)) < len(draws):
        return
    # A symmetric proposal needs no density, so it may turn as it goes.
    used = trials if symmetric else trials[:1]
    steps = np.vstack([np.diff(t.pilot, axis=0) / first.spread for t in used])[:, ~first.integers]
    steps = steps[np.isfinite(steps).all(axis=1)]
    steps /= np.maximum(abs(steps).max(axis=1, keepdims=True), 1.0)
    if (rank := np.linalg.matrix_rank(steps, rtol=1e-11)) < free:
        raise _refusal(
            first,
            f"varies in only {rank} of {free} dimensions, so it cannot reach the whole posterior. "
            "Give each element its own random number.",
        )


def _check_sign(trial: Trial) -> None:
    """A walk such as ``x * exp(noise)`` is exact on one side of zero, and never sees the other."""
    target, span = trial.target, trial.proposal.span
    for element in span.start + np.flatnonzero(~trial.integers)[:_SIGNS_TESTED]:
        line = np.tile(trial.state, (2 + 2 * len(_LADDER), 1))
        line[:, element] = -1e-6, 1e-6, *_LADDER, *-_LADDER
        at_zero = np.min([free_log_density(target, side) for side in line[:2]])
        if not at_zero > -np.inf or all(_can_cross(trial, side, element) for side in line[:2]):
            continue
        if at_zero > np.nanmax([free_log_density(target, state) for state in line]) - _UNLIKELY:
            raise _refusal(
                trial,
                "cannot cross zero and return, but the model allows both signs, so the chain would "
                "miss part of the posterior. Add noise of a positive scale instead, or give the "
                "variable a prior on one side of zero.",
            )


def _can_cross(trial: Trial, state: Floats, element: int) -> bool:
    states = np.tile(state, (100, 1))
    with suppress_user_errors():
        candidates = trial.proposal.sample(states, trial.rng)
        crossed = candidates[:, element] * state[element] < 0
        candidates[~crossed, element] = -state[element]  # It may only be improbable.
        return bool((trial.proposal.logpdf(candidates, states, trial.rng) > -np.inf).any())
    return False


def _is_symmetric_choice(trial: Trial) -> bool:
    """Whether it picks among a few steps, and gives each the same density as its reverse.

    Such a logpdf is often a constant, which does no harm so long as the steps are symmetric.
    """
    if not trial.integers.all():
        return False
    chosen = len(np.unique(trial.pilot[trial.inside(trial.pilot)], axis=0))
    return len(frequent_candidates(trial)) == chosen and _find_asymmetry(trial) is None


def _check_symmetry(trial: Trial) -> None:
    if (found := _find_asymmetry(trial)) is not None:
        raise ValueError(
            f"{trial.proposal.label} is not symmetric: {trial.where}, one step has log density "
            f"{found[0]:.4g} and its reverse {found[1]:.4g}. Remove symmetric=True, and the "
            "Hastings correction will be applied."
        )


def _find_asymmetry(trial: Trial) -> tuple[float, float] | None:
    usable = trial.inside(trial.pilot) & np.isfinite(trial.pilot_logq)
    candidates, forward = trial.states(trial.pilot[usable]), trial.pilot_logq[usable]
    states = np.tile(trial.state, (len(candidates), 1))
    reverse = trial.proposal.logpdf(states, candidates, trial.rng)
    single = any(slot.variable.dtype == "float32" for slot in trial.proposal.slots)
    agree = np.isclose(forward, reverse, rtol=1e-7, atol=1e-2 if single else 1e-6)
    return None if agree.all() else (forward[agree.argmin()], reverse[agree.argmin()])
