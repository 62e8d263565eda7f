"""Testing a user's proposal before trusting it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.proposals.agreement import find_disagreement, frequent_candidates
from pymc_mhext.proposals.reach import check_all_move, check_rank, check_sign, confined_to_support
from pymc_mhext.proposals.repeatability import check_repeats, seeded_draws
from pymc_mhext.proposals.trial import Trial, Trials, make_trials, suppress_user_errors
from pymc_mhext.proposals.user import UserProposal
from pymc_mhext.proposals.weighted import UserMove, naming_move
from pymc_mhext.target import Target

_FALSE_ALARMS = 8e-7  # Over all of a step's proposals.
_STRAY_SHARE = 0.1  # Of a proposal's own draws, at which rounding may make its density zero.
_FEWEST_REPEATS = 5  # In the pilot, for a point mass.
_SIZE_CONTRAST = 8.0  # A step size is tried this many times smaller, and larger.
_VOLUME_SEEDS = 8  # Choices of a rule, such as which pair to swap, whose Jacobian is measured.
_VOLUME_CHANGES = (1e-3, 9.0)  # In logs. Less is rounding, and more is a jump in the rule.
_LARGEST_JACOBIAN = 50  # Elements. Each costs a call for each of those choices.


def check_moves(
    moves: Sequence[UserMove], target: Target, walk: bool, seed: int = 0
) -> list[UserProposal]:
    """Raise ``ValueError`` if a step that picks among these moves would give a wrong posterior.

    The seed is fixed, so that the verdict on a proposal never changes from run to run. Returns
    the walks whose support must still be checked, as an independence proposal's is.
    """
    rng, tried = np.random.default_rng(seed), []
    for number, move in enumerate(moves):
        for proposal in move.proposals if move.weight else ():
            with naming_move(number, len(moves)):
                trials = make_trials(proposal, move, target, walk, rng)
                draws = seeded_draws(trials[0])
                _check_surface(trials[0])
                check_repeats(trials[0], draws)
                _check_draws(trials[0])
                _check_step_size(trials[0], move)
            tried.append((number, trials, draws))
    together = [trials for _, trials, _ in tried]
    if walk:
        check_all_move(together, target.layout)
    check_rank(together, target.layout)
    for number, trials, _ in tried:
        with naming_move(number, len(moves)):
            for trial in trials if trials[0].proposal.logq else ():
                (_check_symmetry if trial.symmetric else _check_density)(trial)
    if walk:
        check_sign(together)
    for number, trials, draws in tried:
        if not trials[0].proposal.from_library or trials[0].proposal.logq is None:
            with naming_move(number, len(moves)):
                _check_agreement(trials, draws, _FALSE_ALARMS / len(tried))
    return confined_to_support(together)


def off_surface(name: str) -> ValueError:
    """The error for a proposal that ignores a constraint such as a simplex's."""
    return ValueError(
        f"The elements of {name!r} are tied together, as on a simplex, and this proposal leaves "
        'that surface, so nothing would ever be accepted. Pass space="unconstrained" to propose '
        "in PyMC's transformed space instead."
    )


def _check_surface(trial: Trial) -> None:
    # A draw that rounds to the surface's edge has no image either, but that is no fault.
    draws = trial.pilot[(trial.pilot != 0).all(axis=1)]
    for slot in trial.proposal.slots if len(draws) else ():
        if trial.target.layout.leaves_surface(slot, trial.states(draws)).mean() > 0.5:
            raise off_surface(slot.name)


def _check_draws(trial: Trial) -> None:
    if np.isnan(trial.pilot).any():
        raise trial.refusal(f"draws NaN {trial.where}. Check its parameters.")


def _check_density(trial: Trial) -> None:
    # Draws that round to a bound, as a gamma's with a small shape do, are rejected anyway.
    inside = trial.inside(trial.pilot)
    counted = inside if inside.any() else ~inside
    if trial.walk:  # Staying put is harmless, whatever chance it is said to have.
        counted &= trial.changed.any(axis=1)
    if np.sum(trial.pilot_logq[counted] == -np.inf) > _STRAY_SHARE * counted.sum():
        raise trial.refusal(
            f"has a logpdf of -inf or NaN at values that it draws itself, {trial.where}. Check its "
            "parameters.",
        )
    draws = trial.pilot[np.isfinite(trial.pilot_logq) & np.isfinite(trial.pilot).all(axis=1)]
    for element in [] if trial.rearranges else np.flatnonzero(~trial.integers):
        column = draws[:, element]
        if (atom := _find_atom(column[column != trial.current[element]])) is not None:
            raise trial.refusal(
                f"draws {atom} again and again, {trial.where}. A point mass has no density: do "
                "not clip or round the candidate.",
            )


def _find_atom(draws: Floats) -> float | None:
    """A value that is drawn repeatedly, unless the draws crowd so that rounding explains it."""
    values, counts = np.unique(draws, return_counts=True)
    if not len(values) or counts.max() < _FEWEST_REPEATS:
        return None
    atom = values[counts.argmax()]
    with np.errstate(all="ignore"):
        neighbours = abs(values - atom) <= max(1e-30, 16 * np.spacing(np.float32(abs(atom))))
    return None if neighbours.sum() > 1 else atom


def _check_step_size(trial: Trial, move: UserMove) -> None:
    """Tuning shrinks it when too few candidates are accepted, which must make them more timid."""
    proposal, states = trial.proposal, np.tile(trial.state, (len(trial.pilot) // 5, 1))
    if proposal.step_size is None or not move.target_accept:
        return
    jumps = []
    for factor in (1 / _SIZE_CONTRAST, _SIZE_CONTRAST):
        with suppress_user_errors():
            resized = replace(proposal, step_size=proposal.step_size * factor)
            jumps.append(np.median(abs(resized.sample(states, trial.rng) - states).sum(axis=1)))
    if len(jumps) == 2 and 0 < 2 * jumps[1] < jumps[0] < np.inf:
        raise trial.refusal(
            "takes shorter steps when step_size is larger, so tuning would drive it the wrong way. "
            "For a precision or a concentration, use 1 / step_size**2."
        )


def _check_agreement(trials: Trials, earlier: Floats, false_alarms: float) -> None:
    by_reversal = trials[0].symmetric or all(map(_is_choice, trials))
    fault = find_disagreement(trials, by_reversal, false_alarms)
    check_repeats(trials[0], earlier)  # One that adapts may begin only after thousands of calls.
    if fault:
        raise trials[0].refusal(fault)
    for trial in trials if by_reversal else ():
        _check_volume(trial)


def _is_choice(trial: Trial) -> bool:
    """Whether a walk picks among a countable few steps, so that its logpdf matters only at those.

    Such a logpdf is often a constant, which does no harm so long as the steps are symmetric.
    """
    if not trial.walk or trial.rearranges:
        return trial.walk
    if not trial.integers.all():
        return False
    chosen = len(np.unique(trial.pilot[trial.inside(trial.pilot)], axis=0))
    return len(frequent_candidates(trial)) == chosen and _find_asymmetry(trial) is None


def _check_volume(trial: Trial) -> None:
    """A rule such as ``1 / x`` undoes itself, but squeezes space, so it needs a Jacobian."""
    proposal, real = trial.proposal, np.flatnonzero(~trial.integers)
    single = any(slot.variable.dtype == "float32" for slot in proposal.slots)
    rules = frequent_candidates(trial)
    if not 0 < len(real) <= _LARGEST_JACOBIAN or not len(rules) or single or trial.rearranges:
        return
    nudges = 1e-6 * np.maximum(abs(trial.current[real]), 1e-3)
    points = np.tile(trial.current, (1 + len(real), 1))
    points[1 + np.arange(len(real)), real] += nudges
    for seed in range(_VOLUME_SEEDS):
        factor = 1.0
        with suppress_user_errors():
            # One seed makes the same choice from each point.
            drawn, *beside = (
                proposal.sample(state[None], np.random.default_rng(seed))[0, proposal.span]
                for state in trial.states(points)
            )
            if (drawn == rules).all(axis=1).any() and (drawn != trial.current).any():
                factor = abs(np.linalg.det((beside - drawn)[:, real] / nudges[:, None]))
        if _VOLUME_CHANGES[0] < abs(np.log(factor or 1.0)) < _VOLUME_CHANGES[1]:
            raise trial.refusal(
                f"is not symmetric: {trial.where}, a step that has no noise changes volume by a "
                f"factor of {factor:.3g}, and that Jacobian would be left out. For a change of "
                'scale, add noise, or move the logarithm with space="unconstrained".'
            )


def _check_symmetry(trial: Trial) -> None:
    if (found := _find_asymmetry(trial)) is not None:
        raise ValueError(
            f"{trial.proposal.label} is not symmetric: {trial.where}, one step has log density "
            f"{found[0]:.4g} and its reverse {found[1]:.4g}. Remove symmetric=True, and the "
            "Hastings correction will be applied."
        )


def _find_asymmetry(trial: Trial) -> tuple[float, float] | None:
    candidates = trial.states(trial.pilot)
    for other in trial.move.proposals:  # Its way back may depend on where these have gone.
        if other.span != trial.proposal.span:
            drawn = other.sample(np.tile(trial.state, (len(candidates), 1)), trial.rng)
            candidates[:, other.span] = drawn[:, other.span]
    usable = trial.inside(trial.pilot) & np.isfinite(trial.pilot_logq)
    usable[usable] = np.isfinite(trial.target.log_prior(candidates[usable]))
    candidates, forward = candidates[usable], trial.pilot_logq[usable]
    states = np.tile(trial.state, (len(candidates), 1))
    reverse = trial.proposal.logpdf(states, candidates, trial.rng)
    single = any(slot.variable.dtype == "float32" for slot in trial.proposal.slots)
    agree = np.isclose(forward, reverse, rtol=1e-7, atol=1e-2 if single else 1e-6)
    return None if agree.all() else (forward[agree.argmin()], reverse[agree.argmin()])
