"""Checks that a step's moves, taken together, can reach the whole posterior.

A swap or a move of one element reaches little by itself, so no move of a list is judged alone.
"""

from collections.abc import Sequence

import numpy as np

from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.proposals.repeatability import seeded_draws
from pymc_mhext.proposals.trial import Trial, Trials, free_log_density, suppress_user_errors
from pymc_mhext.proposals.user import UserProposal, label_of
from pymc_mhext.target import Layout, Slot
from pymc_mhext.target.variables import list_names

_LARGEST_RANK_TEST = 200  # Dimensions. The pilot must have twice as many draws.
_SIGNS_TESTED = 8  # Elements of each proposal.
_CROSSING_DRAWS = 100
_NEAR_ZERO = 1e-6
_LADDER = np.geomspace(1e-4, 1e6, 100)  # Where the density's peak along an axis is looked for.
_UNLIKELY = 8  # A fall in log density from that peak, beyond which zero is out of reach anyway.


def check_all_move(tried: Sequence[Trials], layout: Layout) -> None:
    """Raise if some variable or element is left as it is by every proposal."""
    moved = np.zeros(layout.size, dtype=bool)
    for trials in tried:
        moved[trials[0].proposal.span] |= _may_change(trials, layout)
    if moved.all() or not moved.any():  # A chain that never moves says so itself.
        return
    if idle := [slot for slot in layout.slots if not moved[slot.span].any()]:
        raise ValueError(
            f"{label_of(layout.slots)} leaves {list_names(idle)} unchanged, so it should not be in "
            "`vars`: give it another step, or another move in a weighted list. To read its value, "
            "name it as a parameter after the step's own variables."
        )
    # Without a density it is some symmetric move, such as a swap, which another step may complete.
    if not any(trials[0].symmetric for trials in tried):
        slot = next(slot for slot in layout.slots if not moved[slot.span].all())
        index = ", ".join(map(str, np.argwhere(~slot.view(moved))[0]))
        raise ValueError(
            f"{label_of(layout.slots)} leaves {slot.name}[{index}] unchanged, so the chain could "
            "not reach the whole posterior. Put it in a weighted list with a move that changes "
            "that element. If another step does, pass check=False."
        )


def _may_change(trials: Trials, layout: Layout) -> Flags:
    proposal = trials[0].proposal
    if proposal.kept is not None:
        return ~proposal.kept
    changed = np.ones(layout.size, dtype=bool)
    changed[proposal.span] = np.any([trial.changed.any(axis=0) for trial in trials], axis=0)
    for slot in proposal.slots:  # Draws prove nothing of one element, or of an integer.
        changed[slot.span] = slot.integer or changed[slot.span].any()
    return changed[proposal.span]


def check_rank(tried: Sequence[Trials], layout: Layout) -> None:
    """Raise if the steps stay in a subspace, as they do when elements share a random number."""
    for trials in tried:
        first, own = trials[0], _steps(trials, layout)
        if own is None:
            continue
        free = _free_size(first.proposal.slots, layout)
        if (rank := _rank(own, first)) >= free:
            continue
        others = [_steps(t, layout) for t in tried if t is not trials and _overlap(t[0], first)]
        # Where a line turns with the state, a density along it would not give the Hastings term.
        flat = first.symmetric or rank == _rank(_steps(trials, layout, every=True), first)
        if flat and any(other is None for other in others):
            continue
        if flat and others:
            rank = _rank(np.vstack([s for s in (own, *others) if s is not None]), first)
        if rank < free:
            raise first.refusal(
                f"varies in only {rank} of {free} dimensions, so it cannot reach the whole "
                "posterior. Give each element its own random number."
            )


def _steps(trials: Trials, layout: Layout, every: bool = False) -> Floats | None:
    """Differences of draws, over all of the step's elements. None if their rank proves nothing."""
    first = trials[0]
    draws = first.pilot[np.isfinite(first.pilot).all(axis=1)][:, ~first.integers]
    if not 1 < _free_size(first.proposal.slots, layout) <= min(_LARGEST_RANK_TEST, len(draws) / 2):
        return None
    # A swap, or a step on a few elements at a time, shows only some of its directions here.
    if first.partial or len(np.unique(draws, axis=0)) < len(draws):
        return None
    # A symmetric proposal needs no density, so it may turn as it goes.
    used = trials if first.symmetric or every else trials[:1]
    own = np.vstack([np.diff(trial.pilot, axis=0) for trial in used])
    steps = np.zeros((len(own), layout.size))
    steps[:, first.proposal.span] = own
    return steps[np.isfinite(steps).all(axis=1)]


def _rank(steps: Floats | None, trial: Trial) -> int:
    assert steps is not None
    steps = (steps[:, trial.proposal.span] / trial.spread)[:, ~trial.integers]
    steps /= np.maximum(abs(steps).max(axis=1, keepdims=True), 1.0)
    return int(np.linalg.matrix_rank(steps, rtol=1e-11))


def _free_size(slots: Sequence[Slot], layout: Layout) -> int:
    return sum(layout.free_size(slot) for slot in slots if not slot.integer)


def _overlap(first: Trial, second: Trial) -> bool:
    return not set(first.proposal.slots).isdisjoint(second.proposal.slots)


def confined_to_support(tried: Sequence[Trials]) -> list[UserProposal]:
    """Those that ignore their variables' values, as a Gibbs step does, and alone move them.

    The chain never leaves such a proposal's support. Integers are left out, since a conditional
    probability that merely underflows would look like a gap.
    """
    found = []
    for first, *rest in tried:
        shared = sum(_overlap(first, trials[0]) for trials in tried) > 1
        if rest and not (shared or first.symmetric or first.integers.any()):
            here, there = (seeded_draws(t)[:, first.proposal.span] for t in (first, rest[0]))
            found += [first.proposal] * np.array_equal(here, there)
    return found


def check_sign(tried: Sequence[Trials]) -> None:
    """A walk such as ``x * exp(noise)`` is exact on one side of zero, and never sees the other."""
    firsts = [trials[0] for trials in tried]
    for trial in firsts:
        target, start = trial.target, trial.proposal.span.start
        for element in start + np.flatnonzero(~trial.integers)[:_SIGNS_TESTED]:
            movers = [other for other in firsts if _moves(other, element)]
            if trial not in movers[:1] or any(other.proposal.logq is None for other in movers):
                continue
            line = np.tile(trial.state, (2 + 2 * len(_LADDER), 1))
            line[:, element] = -_NEAR_ZERO, _NEAR_ZERO, *_LADDER, *-_LADDER
            at_zero = np.min([free_log_density(target, side) for side in line[:2]])
            if not at_zero > -np.inf or all(
                any(_can_cross(mover, side, element) for mover in movers) for side in line[:2]
            ):
                continue
            if at_zero > np.nanmax([free_log_density(target, state) for state in line]) - _UNLIKELY:
                raise trial.refusal(
                    "cannot cross zero and return, but the model allows both signs, so the chain "
                    "would miss part of the posterior. Add noise of a positive scale instead, or "
                    "give the variable a prior on one side of zero."
                )


def _moves(trial: Trial, element: int) -> bool:
    span, kept = trial.proposal.span, trial.proposal.kept
    return span.start <= element < span.stop and (kept is None or not kept[element - span.start])


def _can_cross(trial: Trial, state: Floats, element: int) -> bool:
    states = np.tile(state, (_CROSSING_DRAWS, 1))
    with suppress_user_errors():
        candidates = trial.proposal.sample(states, trial.rng)
        if trial.partial:  # It may never have picked this element.
            candidates[0] = state
        crossed = candidates[:, element] * state[element] < 0
        candidates[~crossed, element] = -state[element]  # It may only be improbable.
        return bool((trial.proposal.logpdf(candidates, states, trial.rng) > -np.inf).any())
    return False
