"""Measuring the expansion of the density that flips are proposed from, by finite differences."""

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers, Matrix
from pymc_mhext.chain import Chain
from pymc_mhext.moves.flip import Expansion
from pymc_mhext.warmup.partners import Units, value_ranges
from pymc_mhext.warmup.probes import Change, LogDensity, normals_along, probe

_MOST_OTHERS = 64  # Reals of no unit. With more, the expansion holds them all still.
_DEEPEST = 1e6  # Stands for an infinite fall in a table, which must stay finite.


def count_calls(units: Units, others: Integers) -> int:
    """About how many likelihood calls an expansion takes."""
    features = len(units.partners) + len(others)
    return features * (features + 30)


def other_reals(chain: Chain, units: Units) -> Integers:
    """The reals of no unit that the expansion covers, those of other steps too."""
    layout = chain.layout
    own = np.setdiff1d(np.flatnonzero(~layout.integers), units.partners)
    # Another step's variables lie in the state as they do among PyMC's values.
    theirs = [np.full(s.size, not s.integer) for s in layout.value_slots[len(layout.slots) :]]
    reals = np.append(own, layout.size + np.flatnonzero(np.concatenate([[], *theirs])))
    return reals[: len(reals) * (len(reals) <= _MOST_OTHERS)]


def expand(chain: Chain, units: Units, others: Integers, state: Floats) -> Expansion:
    """The expansion about a state: each unit's prior as tables, and the likelihood as a quadric."""
    log_prior, log_likelihood = chain.target.log_prior, units.log_likelihood
    integers, reals, state = units.integers, np.append(units.partners, others), state.copy()
    count, elements = len(integers), np.append(integers, reals)
    members = np.r_[:count, units.owners, count : count + len(others)]
    lowest, counts = value_ranges(chain, state, integers)
    values = lowest[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    # A real of no unit stands in for its own integer, whose every value is then its present one.
    switches = np.append(integers[units.owners], others)
    settings = np.vstack([values[units.owners], state[others, None].repeat(values.shape[1], 1)])
    present = np.arange(len(reals)), (settings == state[switches, None]).argmax(axis=1)
    means, scales = _priors(log_prior, state, switches, settings, reals, units.widths)
    peaks = _tabulate(log_prior, state, units, values, means)

    widths = np.minimum(units.widths[reals], scales.max(axis=1))
    idle = _is_idle(log_likelihood, state, (switches, state[switches]), reals, widths)
    state[reals[idle]] = means[present][idle]
    active, own = np.ones(settings.shape, dtype=bool), slice(len(units.partners))
    change = switches[own, None], settings[own]
    active[own] = ~_is_idle(log_likelihood, state, change, reals[own, None], widths[own, None])
    best = settings[present[0], _best_settings(units, settings, state[switches], active, scales)]
    modes, widths = normals_along(
        lambda states: log_prior(states) + log_likelihood(states),
        *(state, (switches, best), reals, widths),
    )

    # Where an integer only multiplies its partners, their features are all that the data see.
    switched = ~active.all(axis=1)
    zeros = np.broadcast_to(np.where(switched, 0.0, state[reals])[:, None], settings.shape)
    at_zero = _tabulate(log_likelihood, state, units, values, zeros)
    multiplies = (at_zero == at_zero[:, :1]).all(axis=1) & np.isfinite(at_zero[:, 0])
    multiplied = np.append(multiplies[units.owners], np.zeros(len(others), dtype=bool)) & switched
    state[reals[idle]] = np.where(multiplied, 0.0, modes)[idle]
    effects = probe(log_likelihood, state, (integers[:, None], values))
    effects[multiplies] = 0

    # Any other integer is measured by a step to its neighbour.
    measured = np.append(~multiplies, np.ones(len(reals), dtype=bool))
    here = state[integers]
    neighbours = np.where(here < values[:, -1], here + 1, here - 1)
    first = np.append(integers, switches), np.append(here, best)
    gradient, hessian = np.zeros(len(elements)), np.zeros((len(elements), len(elements)))
    for side in -widths, widths:  # On one side alone, third derivatives would skew correlations.
        steps = elements[measured], np.append(neighbours, state[reals] + side)[measured]
        found = _differences(log_likelihood, state, (first[0][measured], first[1][measured]), steps)
        gradient[measured] += found[0] / 2
        hessian[np.ix_(measured, measured)] += found[1] / 2
    # The table of effects holds all that an integer does alone, or to a partner that it switches.
    gradient[:count] = 0
    tabulated = np.append(np.ones(count, dtype=bool), switched)
    hessian[members[tabulated], tabulated] = hessian[tabulated, members[tabulated]] = 0
    gradient -= hessian[np.arange(len(elements)), members] * (first[1] - state[first[0]])
    centres = np.append(here, np.where(multiplied, 0.0, state[reals]))
    gradient += hessian @ (centres - state[elements])

    def table(rows: Matrix | Flags) -> Matrix:
        return np.vstack([np.zeros_like(values), rows])

    return Expansion(
        elements=elements,
        bounds=count + np.searchsorted(members[count:], np.arange(count + len(others) + 1)),
        lowest=lowest,
        counts=counts,
        peaks=_relative(peaks),
        effects=_relative(effects),
        means=table(means),
        precisions=table(scales**-2),
        active=table(active),
        centres=centres,
        gradient=gradient,
        hessian=hessian,
    )


def _priors(
    log_prior: LogDensity,
    state: Floats,
    switches: Integers,
    settings: Matrix,
    reals: Integers,
    widths: Floats,
) -> tuple[Matrix, Matrix]:
    """The mode and the standard deviation of each real's prior, at each setting of its switch."""
    switches, reals = switches.repeat(settings.shape[1]), reals.repeat(settings.shape[1])
    pairs = np.column_stack([reals, settings.ravel()])
    _, distinct, places = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
    change, reals = (switches[distinct], settings.ravel()[distinct]), reals[distinct]
    means, scales = normals_along(log_prior, state, change, reals, widths[reals])
    return means[places].reshape(settings.shape), scales[places].reshape(settings.shape)


def _is_idle(
    log_likelihood: LogDensity, state: Floats, change: Change, reals: Integers, widths: Floats
) -> Flags:
    before = probe(log_likelihood, state, change)
    after = probe(log_likelihood, state, change, (reals, state[reals] + widths))
    return (after == before) & (before > -np.inf)


def _best_settings(
    units: Units, settings: Matrix, present: Floats, active: Flags, scales: Matrix
) -> Integers:
    """Where to measure each real: switched on, with most of its fellows, and under a wide prior."""
    fellows = np.zeros(active.shape)
    np.add.at(fellows, units.owners, active[: len(units.owners)])
    fellows[: len(units.owners)] = fellows[units.owners]
    wide = scales > scales.max(axis=1, keepdims=True) / 2
    return np.lexsort([abs(settings - present[:, None]), ~wide, -fellows, ~active])[:, 0]


def _tabulate(
    log_density: LogDensity, state: Floats, units: Units, values: Matrix, partners: Matrix
) -> Matrix:
    """The log density at each value of each unit's integer, with its partners set to match."""
    first = np.searchsorted(units.owners, np.arange(len(values)))
    last = np.append(first[1:], len(units.owners)) - 1
    rows = [np.minimum(first + i, last) for i in range((last - first).max() + 1)]
    changes = [(units.partners[row, None], partners[row]) for row in rows]
    return probe(log_density, state, (units.integers[:, None], values), *changes)


def _relative(table: Matrix) -> Matrix:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(table - table.max(axis=1, keepdims=True), neginf=-_DEEPEST)


def _differences(
    log_likelihood: LogDensity, state: Floats, first: Change, steps: Change
) -> tuple[Floats, Matrix]:
    """The gradient and the Hessian along some steps, each taken after its own ``first`` change."""
    count, lengths = len(steps[0]), steps[1] - state[steps[0]]
    # A first change that has an effect of its own is measured too, and subtracted.
    moved = np.flatnonzero(probe(log_likelihood, state, first) != log_likelihood(state[None]))
    rows = np.column_stack([*first, *steps])
    alone = np.column_stack([first[0], state[first[0]], *first])[moved]
    rows, places = np.unique(np.vstack([rows, alone]), axis=0, return_inverse=True)
    after, before = places[:count], np.full(count, len(rows))  # The last is no change at all.
    before[moved] = places[count:]
    rows = np.vstack([rows, [0, state[0], 0, state[0]]])
    elements, values = rows[:, ::2].astype(np.int64), rows[:, 1::2]
    # What is set to its present value must not undo the other perturbation of the pair.
    nothing = values == state[elements]
    elements[nothing], values[nothing] = (
        a[:, 1:].repeat(2, 1)[nothing] for a in (elements, values)
    )

    one, other = np.tril_indices(len(rows))
    changes = [(elements[side, i], values[side, i]) for side in (one, other) for i in (0, 1)]
    logps = np.empty((len(rows), len(rows)))
    logps[one, other] = logps[other, one] = probe(log_likelihood, state, *changes)
    back = probe(log_likelihood, state, first, (steps[0], state[steps[0]] - lengths))
    with np.errstate(invalid="ignore"):
        along = logps[after] - logps[before]
        hessian = along[:, after] - along[:, before]
        ahead, middle = logps[after, -1], logps[before, -1]
        np.fill_diagonal(hessian, ahead + back - 2 * middle)
        gradient = (ahead - back) / (2 * lengths)
    hessian /= np.outer(lengths, lengths)
    return (
        np.where(np.isfinite(gradient), gradient, 0.0),
        np.ascontiguousarray(np.where(np.isfinite(hessian), hessian, 0.0)),
    )
