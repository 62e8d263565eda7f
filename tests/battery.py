"""The invariance battery: from exact draws, a few transitions must leave the distribution alone.

Each start is an independent exact draw, so the changes in any summary are independent with mean
zero, and their standard error needs no allowance for autocorrelation.

    starts = exact_points(model, {"theta": rng.gamma(11, 1 / 13, 4000)})
    assert_invariant(drive_step(step), starts)
    assert_invariant(drive_moves(target, moves), starts)
"""

from typing import NamedTuple

import numpy as np

from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import MoveInfo
from pymc_mhext.target import Layout

STANDARD_ERRORS = 5


class Verdict(NamedTuple):
    drift: float  # The largest change in a summary, in standard errors.
    moved: dict[str, float]  # For each variable, how often its least mobile element changed.


def exact_points(model, draws):
    """Turn arrays of draws, by name and on each variable's own scale, into PyMC's points."""
    layout = Layout(model, model.free_RVs, "natural")
    columns = [np.reshape(draws[s.name], (-1, s.size)) for s in layout.slots]
    return [as_point(layout, row) for row in layout.values_from_states(np.hstack(columns) * 1.0)]


def as_point(layout, values):
    return {s.name: s.view(values).astype(s.variable.dtype) for s in layout.value_slots}


def make_chain(target, moves, *, start=None, seed=0, **order):
    """A chain at ``start`` that is ready to run. ``order`` is ``probs`` or ``order``."""
    tallies = [MoveInfo(kind, target.layout.size) for kind in dict.fromkeys(m.kind for m in moves)]
    chain = Chain(target, tallies, np.random.SeedSequence(seed))
    chain.set_moves(moves, **order)
    chain.sync(target.layout.default_values if start is None else target.layout.flatten(start))
    return chain


def drive_moves(target, moves, *, transitions=None, seed=0, **order):
    """A function from a point to where some transitions take it: by default five for each move."""
    chain, layout = make_chain(target, moves, seed=seed, **order), target.layout

    def drive(point):
        values = chain.given[:] = layout.flatten(point)
        [values[: layout.value_size]] = chain.run(1, transitions or 5 * len(moves), False).values
        return as_point(layout, values)

    return drive


def drive_step(step, *, tune=0, draws=3, seed=0):
    """The same for a step method, which first tunes from the model's default start."""
    step.setup_chain(np.random.default_rng(seed), tune, 10**9)
    point = step.model.initial_point()
    for _ in range(tune):
        point, _ = step.step(point)

    def drive(point):
        for _ in range(draws):
            point, _ = step.step(point)
        return point

    return drive


def measure(drive, starts):
    """Drive every start, and compare the ends with them."""
    ends = [drive({name: value.copy() for name, value in start.items()}) for start in starts]
    before, after = (
        {name: np.array([np.ravel(point[name]) for point in points]) for name in starts[0]}
        for points in (starts, ends)
    )
    moved = {name: (before[name] != after[name]).mean(axis=0).min() for name in before}
    before, after = np.hstack(list(before.values())), np.hstack(list(after.values()))
    pooled = np.sort(np.vstack([before, after]), axis=0)
    changes = _summaries(after, pooled) - _summaries(before, pooled)
    drift = abs(changes.sum(axis=0)) / np.sqrt((changes**2).sum(axis=0) + 1e-300)
    return Verdict(float(drift.max()), moved)


def assert_invariant(drive, starts, *, moving=None, least_moved=0.1):
    """``moving`` names the point's entries that must move, by default all. No other may."""
    drift, moved = measure(drive, starts)
    for name, share in moved.items():
        if moving is None or name in moving:
            assert share >= least_moved, f"{name} moved from only {share:.1%} of the starts"
        else:
            assert share == 0, f"{name} is not the step's to move"
    assert drift < STANDARD_ERRORS, f"the distribution changed by {drift:.1f} standard errors"


def _summaries(rows, pooled):
    """Each element's rank and the products of pairs: location, spread and dependence."""
    ranks = [np.searchsorted(*pair) for pair in zip(pooled.T, rows.T, strict=True)]
    centred = np.transpose(ranks) / len(pooled) - 0.5
    first, second = np.triu_indices(rows.shape[1])
    return np.hstack([centred, centred[:, first] * centred[:, second]])
