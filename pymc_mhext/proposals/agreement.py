"""Statistical tests that a proposal's draws agree with what it claims about them.

Each test looks at differences that are symmetric about zero if the claim is right. For those,
sum(d) / sqrt(sum(d**2)) exceeds t in size with probability below 2 exp(-t**2 / 2), by Hoeffding's
inequality, whatever the distribution. That is what bounds the false alarms.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.proposals.trial import NEGLIGIBLE, Trial

_FIRST_ROUND = 3000  # Draws, over all the states that are tried.
_ROUND_NUMBERS = 2**21  # A large model gets fewer draws, to bound the memory.
_ROUNDS = 5  # Each doubles the draws so far.
_MOST_TOP_UPS = 20  # Further batches, where few draws fall in the support.
_LARGEST_FIT = 60  # Dimensions in which the pilot gives a usable covariance.
_FREQUENT = 0.05  # The share of draws at which one round can tell a step from its reverse.
_OUTLIER = 6  # Spreads from the centre, beyond which a heavy tail would spoil a normal fit.
# The summaries are bounded, or a few draws from a heavy tail would take all of the tests' power.
_FEATURE_BOUND, _LOGQ_SCALE = 3, 8
_MOST_RARE = 3  # Rarer steps that are followed up from each state, for gross faults alone.

# A matrix with a row for each draw and a column for each test, and what a failure would mean.
type Differences = Iterator[tuple[Floats, Callable[[], str]]]


def find_disagreement(trials: Sequence[Trial], by_reversal: bool, false_alarms: float) -> str:
    """Describe what is wrong with the proposal. Empty if the tests find nothing.

    More draws are taken only while some test looks suspicious, so a right proposal is cheap to
    check, and a slightly wrong one is still caught.
    """
    gather = _reversal_tests(trials) if by_reversal else _density_tests(trials)
    size = max(100, min(_FIRST_ROUND, _ROUND_NUMBERS // len(trials[0].state)) // len(trials))
    totals, suspects = np.zeros((2, 1)), np.array(True)
    for number in range(_ROUNDS):
        sums, faults = [], []
        with np.errstate(all="ignore"):
            for differences, fault in gather(size << max(0, number - 1)):
                sums.append([differences.sum(axis=0), (differences**2).sum(axis=0)])
                faults += [fault] * differences.shape[1]
        if not faults:
            break
        totals = totals + np.hstack(sums)
        scores = abs(totals[0]) / np.sqrt(totals[1] + 1e-12)
        failed = scores > np.sqrt(2 * np.log(2 * len(scores) * _ROUNDS / false_alarms))
        if failed.any():
            return faults[failed.argmax()]()
        # Chance puts the largest score near this root. A real fault's grows with every round.
        suspects = suspects & (scores > np.sqrt(2 * np.log(len(scores))) + (number - 1) / 2)
        if not suspects.any():
            break
    return ""


class _Draws(NamedTuple):
    trial: Trial
    values: Floats
    logq: Floats


def _density_tests(trials: Sequence[Trial]) -> Callable[[int], Differences]:
    def misfit(trial: Trial | None) -> Callable[[], str]:
        return lambda: (
            "has a logpdf that is not the density of its sample method"
            f"{f', {trial.where}' if trial and len(trials) > 1 else ''}. Look for a variance given "
            "as a standard deviation, a missing Jacobian such as 1/x, or a logpdf that is not -inf "
            "where sample cannot go."
            + " A walk that is symmetric=True needs no logpdf."
            * (len(trials) > 1)
        )

    def unequal(first: Trial, second: Trial) -> Callable[[], str]:
        return lambda: (
            f"has a logpdf whose total is not the same {first.where} as {second.where}. A "
            "normalising constant, or a Jacobian such as 1/x, that depends on the current value "
            "must stay in it."
        )

    def gather(size: int) -> Differences:
        draws = [_draw(trial, size) for trial in trials]
        changes = [_changes_under_metropolis(*_topped_up(each)) for each in draws]
        yield from zip(changes, map(misfit, trials), strict=True)
        if len(trials) > 1:
            yield np.vstack(changes), misfit(None)
            for first, second in zip(draws, draws[1:] + draws[:1], strict=True):
                flow = _crossings(first, second.trial) - _crossings(second, first.trial)
                yield flow[:, None], unequal(first.trial, second.trial)

    return gather


def _draw(trial: Trial, size: int) -> _Draws:
    values = trial.sample(size)
    return _Draws(trial, values, trial.logpdf(values, own=True))


def _topped_up(draws: _Draws) -> _Draws:
    """The draws inside the support, with more where most fell outside, as with many bounds."""
    trial, size = draws.trial, len(draws.logq)
    share = np.mean(trial.inside(trial.pilot))
    extra = int(0.5 / max(share, 0.5 / _MOST_TOP_UPS))
    parts = [draws, *(_draw(trial, size) for _ in range(extra))]
    values = np.vstack([part.values[part.logq > -np.inf] for part in parts])
    return _Draws(trial, values, np.hstack([part.logq[part.logq > -np.inf] for part in parts]))


def _changes_under_metropolis(trial: Trial, draws: Floats, logq: Floats) -> Floats:
    """Metropolis steps on the claimed density leave the draws' distribution alone, if it fits."""
    after, logq_after = draws.copy(), logq.copy()
    for propose in (_redraw, _shift, _redraw):  # A palindrome, so the whole is reversible.
        moved, log_hastings = propose(trial, after)
        logq_moved = trial.logpdf(moved)
        accepted = trial.accept(logq_moved - logq_after + log_hastings)
        after[accepted], logq_after[accepted] = moved[accepted], logq_moved[accepted]
    changes = _features(trial, after) - _features(trial, draws)
    return np.nan_to_num(np.column_stack([changes, np.tanh((logq_after - logq) / _LOGQ_SCALE)]))


def _redraw(trial: Trial, draws: Floats) -> tuple[Floats, Floats | float]:
    """Draw afresh from a normal fitted to the pilot, within the subspace that the pilot fills."""
    if trial.partial and trial.integers.all():
        return _pick_again(trial, draws)
    pilot = trial.pilot[(abs(trial.pilot - trial.centre) < _OUTLIER * trial.spread).all(axis=1)]
    if trial.integers.any() or trial.partial or draws.shape[1] > min(_LARGEST_FIT, len(pilot) / 4):
        return _shift(trial, draws)
    mean = pilot.mean(axis=0)
    _, sizes, axes = np.linalg.svd((pilot - mean) / trial.spread, full_matrices=False)
    kept = sizes > NEGLIGIBLE * sizes[0]
    sizes, axes = sizes[kept] / np.sqrt(len(pilot)), axes[kept]
    old = (draws - mean) / trial.spread @ axes.T / sizes
    new = trial.rng.standard_normal(old.shape)
    return draws + (new - old) * sizes @ axes * trial.spread, (new**2 - old**2).sum(axis=1) / 2


def _pick_again(trial: Trial, draws: Floats) -> tuple[Floats, float]:
    """Among the pilot's own steps, pick one uniformly, if they are most of those that are taken."""
    known = {row.tobytes(): row for row in trial.pilot}
    if 2 * len(known) > len(trial.pilot):
        return _shift(trial, draws)
    among = np.array([row.tobytes() in known for row in draws], dtype=bool)
    picked = trial.rng.choice(np.array(list(known.values())), len(draws))
    return np.where(among[:, None], picked, draws), 0.0


def _shift(trial: Trial, draws: Floats) -> tuple[Floats, float]:
    """Add a difference of pilot draws: symmetric, well scaled, and parallel to a simplex."""
    count, size = draws.shape
    steps = np.subtract(*trial.pilot[trial.rng.integers(len(trial.pilot), size=(2, count))])
    if trial.partial and not trial.integers.all():
        return draws + _among_like_draws(trial, draws, steps), 0.0
    # Half the rows move one element alone, since a step on many integers is seldom accepted.
    alone = trial.rng.random((count, 1)) < 0.5 * (not trial.flat)
    chosen = trial.rng.integers(size, size=(count, 1)) == np.arange(size)
    together = np.where(trial.integers, 1.0, _shrink(size))
    return draws + steps * np.where(alone, chosen, together), 0.0


def _among_like_draws(trial: Trial, draws: Floats, steps: Floats) -> Floats:
    """Steps that leave alone what each draw left alone, from pilot draws that did the same."""
    patterns = (np.vstack([trial.pilot, draws]) != trial.current) | trial.integers
    codes = np.unique(np.packbits(patterns, axis=1), axis=0, return_inverse=True)[1]
    known, wanted = np.split(codes, [len(trial.pilot)])
    order = np.argsort(known, kind="stable")
    first, last = (np.searchsorted(known[order], wanted, side) for side in ("left", "right"))
    picks = first + trial.rng.random((2, len(draws))) * (last - first)
    alike = np.subtract(*trial.pilot[order[np.minimum(picks.astype(int), len(order) - 1)]])
    changed = patterns[len(trial.pilot) :]
    steps = np.where((last - first > 1)[:, None], alike, steps) * changed
    return steps * np.where(trial.integers, 1.0, _shrink(changed.sum(axis=1, keepdims=True)))


def _shrink(dimension: Floats | int) -> Floats:
    """The best scale for a random walk, as a multiple of the difference of two draws."""
    return np.minimum(1.2, 1.7 / np.sqrt(np.maximum(dimension, 1)))


def _features(trial: Trial, draws: Floats) -> Floats:
    """Bounded summaries of location and spread, for each element and overall."""
    z = np.clip((draws - trial.centre) / trial.spread, -_FEATURE_BOUND, _FEATURE_BOUND)
    if z.shape[1] == 1:
        return np.column_stack([z, z**2])
    total = z.sum(axis=1)
    return np.column_stack([z, z**2, total, total**2, (z**2).sum(axis=1)])


def _crossings(draws: _Draws, other: Trial) -> Floats:
    """Map draws from one state to another's, and accept or reject them by the claimed densities.

    Both ways are accepted equally often, unless a normaliser that depends on the state is missing.
    """
    trial, layout = draws.trial, other.target.layout
    tied = any(layout.free_size(slot) < slot.size for slot in trial.proposal.slots)
    if trial.partial or other.partial:
        # The same step from the other state changes the same elements, and keeps any fixed sum.
        stretch, start, end = np.ones(len(trial.current)), trial.current, other.current
    elif tied or trial.flat or other.flat:
        stretch = np.ones(len(trial.current))
        start, end = (t.pilot.mean(axis=0) for t in (trial, other))
        start, end = (np.where(trial.integers, np.floor(mean), mean) for mean in (start, end))
    else:
        stretch = np.where(trial.integers, 1.0, other.spread / trial.spread)
        start, end = trial.centre, other.centre
    logq = other.logpdf(end + (draws.values - start) * stretch) + np.log(stretch).sum()
    return trial.accept(logq - draws.logq).astype(float)


def frequent_candidates(trial: Trial, rare: int = 0) -> Floats:
    """The candidates in the support that the pilot drew often, and a few more that it repeated."""
    values, counts = np.unique(trial.pilot, axis=0, return_counts=True)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 1)]
    order = order[trial.inside(values[order])]
    return values[order[: np.count_nonzero(counts[order] > _FREQUENT * len(trial.pilot)) + rare]]


def _reversal_tests(trials: Sequence[Trial]) -> Callable[[int], Differences]:
    """A frequent candidate must lead back just as often, after the claimed correction."""
    goals = [
        [s for s in t.states(frequent_candidates(t, _MOST_RARE)) if not np.array_equal(s, t.state)]
        for t in trials
    ]

    def draw(trial: Trial, origin: Floats, size: int) -> Floats:
        return trial.proposal.sample(np.tile(origin, (size, 1)), trial.rng)

    def arrivals(trial: Trial, origin: Floats, goal: Floats, candidates: Floats) -> Floats:
        close = (abs(candidates - goal) <= 1e-5 * abs(goal - origin).max()).all(axis=1)
        if not trial.symmetric:
            ends = np.array([goal, origin])
            there, back = trial.proposal.logpdf(ends, ends[::-1].copy(), trial.rng)
            close &= trial.accept(np.full(len(close), back - there))
        return close[:, None].astype(float)

    def lopsided(trial: Trial, there: Floats) -> Callable[[], str]:
        claim = (
            "is not symmetric" if trial.symmetric else "has a logpdf that does not fit its steps"
        )
        return lambda: (
            f"{claim}: it steps {trial.where} to {trial.target.layout.describe(there)} more or "
            "less often than it steps back. Give it a logpdf that has the true chances"
            f"{', without symmetric=True' * trial.move.symmetric}. At a bound, let it step over: "
            "the candidate is simply rejected."
        )

    def gather(size: int) -> Differences:
        for trial, own in zip(trials, goals, strict=True):
            outward = draw(trial, trial.state, size * bool(own))
            for there in own:
                out = arrivals(trial, trial.state, there, outward)
                back = arrivals(trial, there, trial.state, draw(trial, there, size))
                yield out - back, lopsided(trial, there)

    return gather
