"""Changing an integer together with the real elements that it switches on, or moves.

The integer and those partners form a unit. An update takes one unit or two, weighs new values for
their integers with the partners integrated out, and then draws the partners afresh. It is the
stepwise jump of Dellaportas, Forster and Ntzoufras (2002), with a normal conditional.

The conditionals come from an expansion of the density, so they cost no call. A run of updates,
each accepted on the true prior and the expanded likelihood, is a surrogate transition (Liu, 2001).
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_mhext.arrays import Flags, Floats, Integers, Matrices, Matrix, Table
from pymc_mhext.kernel.move import Move
from pymc_mhext.kernel.transition import log_density
from pymc_mhext.native.numerics import dot, pick
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, keep_callees_private, routine, uniform
from pymc_mhext.stats import Kind

_LEAST_CHANCE = 0.02  # Of new values, however poor they look, since the expansion may be wrong.
_MOST_CHANCE = 0.9  # Always flipping would be periodic.
_DOF = 5.0  # Of the Student-t draw, for each element. Normal tails would stick under a heavy prior.
_LEAST_PIVOT = 0.25  # Of the prior's precision, where the likelihood curves upwards.

# Handing these large tuples to a function would cost more than the update's arithmetic.
inlined = njit(
    error_model="numpy",
    forceinline=True,
    _nrt=False,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)


class Expansion(NamedTuple):
    """The log density about one state, in features: first the units' integers, then real elements.

    A feature is an element's offset from its centre, or zero while it has no effect on the
    likelihood. A table has a column for each value of the unit's integer, from ``lowest`` up.
    """

    elements: Integers  # For each feature.
    bounds: Integers  # Of each unit's partners among the features, then of each real of no unit.
    lowest: Floats
    counts: Integers
    peaks: Matrix  # For each unit, the log prior with its partners at their modes,
    effects: Matrix  # and the log likelihood with them at their centres.
    means: Matrix  # For each feature, its normal prior,
    precisions: Matrix
    active: Matrix  # and one if it has an effect, or else zero.
    centres: Floats
    gradient: Floats  # Of the log likelihood.
    hessian: Matrix


class Scan(NamedTuple):
    """How the units are visited."""

    order: Integers  # A cycle, in which a unit may come several times.
    reaches: Floats  # The mean length of an integer's step, or zero to choose among its values.
    alone: Flags  # Whether it can change by itself. If not, it is only swapped.
    pair_probs: Floats  # How often it takes a mate,
    mates: Matrix  # and each possible one's cumulative weight.


def flip(expansion: Expansion, scan: Scan, prior: Table, updates: float) -> Move:
    """A run of updates, as many as the step size. ``prior`` holds the stages that cost no call."""
    most = 2 + 2 * int(np.diff(expansion.bounds).max())
    block = _Block(
        sizes=np.zeros(2, np.int64),
        features=np.zeros(most, np.int64),
        owners=np.zeros(most, np.int64),
        saved_values=np.zeros(most),
        saved_features=np.zeros(most),
        slopes=np.zeros(most),
        offsets=np.zeros(most),
        values=np.zeros((2, most)),
        active=np.zeros((2, most)),
        shifts=np.zeros((2, most)),
        chols=np.zeros((2, most, most)),
    )
    flat = int(expansion.hessian.any(axis=1).argmax())
    arrays = _Arrays(expansion, scan, prior, np.zeros(len(expansion.elements)), flat, block)
    return Move(Routine(_propose, arrays), Kind.FLIP, step_size=updates, min_step_size=1.0)


class _Block(NamedTuple):
    """The features of one update: its integers, and then its reals."""

    sizes: Integers  # How many are integers, and how many there are in all.
    features: Integers
    owners: Integers  # For each real, its integer's place in the block, or -1.
    saved_values: Floats
    saved_features: Floats
    slopes: Floats  # Of the log likelihood, where all the block's features are zero.
    offsets: Floats
    values: Matrix  # These four have a row for the present integers, and one for the new.
    active: Matrix
    shifts: Matrix  # The conditional mean, whitened.
    chols: Matrices  # Of the conditional precision.


class _Arrays(NamedTuple):
    expansion: Expansion
    scan: Scan
    prior: Table
    features: Floats
    flat: int  # How many features come before the first with any second derivative.
    block: _Block


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    keep_callees_private()
    arrays = unpack(context, _Arrays)
    order, block, single = arrays.scan.order, arrays.block, step_size < 2
    _read_features(arrays.expansion, y, arrays.features)
    first = prior = 0.0 if single else _log_prior(arrays.prior, y, rng)
    # From a random place, and in either direction, a run along the cycle is reversible.
    place, stride = int(uniform(rng) * len(order)), 1 if uniform(rng) < 0.5 else len(order) - 1
    total = 0.0
    for _ in range(int(step_size)):
        _choose_block(arrays, y, order[place], rng)
        forward, reverse, gain = _update(arrays, y, rng, single)
        if single:
            return forward, reverse
        candidate = _log_prior(arrays.prior, y, rng)
        log_ratio = candidate - prior + gain + reverse - forward
        if log_ratio < np.inf and (log_ratio > 0 or uniform(rng) < math.exp(log_ratio)):
            prior, total = candidate, total + gain
        else:
            for i in range(block.sizes[1]):
                y[arrays.expansion.elements[block.features[i]]] = block.saved_values[i]
                arrays.features[block.features[i]] = block.saved_features[i]
        place = (place + stride) % len(order)
    return prior + total, first


@inlined
def _log_prior(stages: Table, x: Floats, rng: Rng) -> float:
    logp, log_jacobian, _ = log_density(stages, x, rng)
    return logp + log_jacobian


@inlined
def _column(expansion: Expansion, unit: int, value: float) -> int:
    return int(min(max(value - expansion.lowest[unit], 0.0), expansion.counts[unit] - 1.0))


@inlined
def _extend(expansion: Expansion, row: Floats, unit: int, value: float) -> float:
    """Read a row of a table, which goes on beyond each end in a straight line."""
    column = _column(expansion, unit, value)
    beyond = value - expansion.lowest[unit] - column
    if beyond == 0:
        return row[column]
    return row[column] + abs(beyond) * (row[column] - row[column - 1 if column else 1])


@inlined
def _read_features(expansion: Expansion, x: Floats, features: Floats) -> None:
    for i in range(len(features)):
        features[i] = x[expansion.elements[i]] - expansion.centres[i]
    for unit in range(len(expansion.lowest)):
        column = _column(expansion, unit, x[expansion.elements[unit]])
        for i in range(expansion.bounds[unit], expansion.bounds[unit + 1]):
            features[i] *= expansion.active[i, column]


@inlined
def _choose_block(arrays: _Arrays, x: Floats, unit: int, rng: Rng) -> None:
    """Take a unit, perhaps a mate, and new values that would lead back to these as often."""
    expansion, scan, block = arrays.expansion, arrays.scan, arrays.block
    mate = pick(scan.mates[unit], uniform(rng)) if uniform(rng) < scan.pair_probs[unit] else -1
    size = integers = 2 if 0 <= mate < len(expansion.lowest) else 1
    for place in range(2 if mate >= 0 else 1):
        member = mate if place else unit
        if place < integers:
            block.features[place] = member
            block.values[0, place] = block.values[1, place] = x[expansion.elements[member]]
        for feature in range(expansion.bounds[member], expansion.bounds[member + 1]):
            block.features[size], block.owners[size] = feature, place if place < integers else -1
            size += 1
    block.sizes[0], block.sizes[1] = integers, size

    count, column = expansion.counts[unit], block.values[0, 0] - expansion.lowest[unit]
    if integers == 2 and (not scan.alone[unit] or uniform(rng) < 0.5):
        block.values[1, 0], block.values[1, 1] = block.values[0, 1], block.values[0, 0]
    elif scan.alone[unit] and scan.reaches[unit] > 0:
        step = 1 + math.floor(-scan.reaches[unit] * math.log(1 - uniform(rng)))
        block.values[1, 0] += step if uniform(rng) < 0.5 else -step
    elif scan.alone[unit] and 0 <= column < count:
        other = int(column) + 1 + int(uniform(rng) * (count - 1))
        block.values[1, 0] = expansion.lowest[unit] + (other if other < count else other - count)


@inlined
def _update(arrays: _Arrays, y: Floats, rng: Rng, normalised: bool) -> tuple[float, float, float]:
    """Change the block. Returns both log proposal densities, and the expanded likelihood's gain."""
    expansion, block, features = arrays.expansion, arrays.block, arrays.features
    integers, size, offsets = block.sizes[0], block.sizes[1], block.offsets
    for i in range(size):
        feature = block.features[i]
        block.saved_values[i] = y[expansion.elements[feature]]
        block.saved_features[i], features[feature] = features[feature], 0.0
    for i in range(size):
        row, flat = block.features[i], arrays.flat
        block.slopes[i] = expansion.gradient[row]
        if row >= flat:
            block.slopes[i] += dot(
                expansion.hessian[row, flat:], features[flat:], len(features) - flat
            )

    mass, log_root = _condition(expansion, block, np.int64(0))
    reverse = log_root + _log_student(_distance(expansion, block), size - integers)
    new, forward = np.int64(0), 0.0
    if block.values[1, 0] != block.values[0, 0]:
        other_mass, other_root = _condition(expansion, block, np.int64(1))
        odds = math.exp(other_mass - mass) if math.isfinite(other_mass - mass) else 1.0
        if uniform(rng) < _chance(odds):
            new, log_root = np.int64(1), other_root
            forward, reverse = math.log(_chance(odds)), reverse + math.log(_chance(1 / odds))

    dof, distance, chol = _DOF * (size - integers), 0.0, block.chols[new]
    scale = math.sqrt(dof / (2 * rng.standard_gamma(dof / 2)))
    for i in range(size - 1, -1, -1):
        feature = block.features[i]
        if i < integers:
            y[expansion.elements[feature]] = block.values[new, i]
            offsets[i] = block.values[new, i] - expansion.centres[feature]
            continue
        noise = scale * rng.standard_normal()
        distance += noise**2
        offsets[i] = block.shifts[new, i] + noise
        for j in range(i + 1, size):
            offsets[i] -= chol[j, i] * offsets[j]
        offsets[i] /= chol[i, i]
        y[expansion.elements[feature]] = expansion.centres[feature] + offsets[i]
    forward += log_root + _log_student(distance, size - integers)
    for i in range(size):
        offsets[i] *= block.active[new, i]
        features[block.features[i]] = offsets[i]
    if normalised:
        half = (size - integers) / 2
        constant = math.lgamma(dof / 2 + half) - math.lgamma(dof / 2)
        constant -= half * math.log(dof * math.pi)
        return forward + constant, reverse + constant, 0.0
    before = _likelihood(expansion, block, np.int64(0), block.saved_features, size)
    return forward, reverse, _likelihood(expansion, block, new, offsets, size) - before


@inlined
def _chance(odds: float) -> float:
    return min(max(odds, _LEAST_CHANCE), _MOST_CHANCE)


@inlined
def _log_student(distance: float, dim: int) -> float:
    return -(_DOF + 1) * dim / 2 * math.log1p(distance / (_DOF * dim))


@inlined
def _likelihood(expansion: Expansion, block: _Block, row: int, offsets: Floats, size: int) -> float:
    """The expanded log likelihood, up to a constant, at the block's first ``size`` features."""
    total = 0.0
    for i in range(size):
        feature, slope = block.features[i], block.slopes[i]
        for j in range(size):
            slope += expansion.hessian[feature, block.features[j]] * offsets[j] / 2
        total += slope * offsets[i]
        if i < block.sizes[0]:
            total += _extend(expansion, expansion.effects[feature], feature, block.values[row, i])
    return total


@inlined
def _condition(expansion: Expansion, block: _Block, row: int) -> Pair:
    """Find the reals' normal conditional. Returns its log mass and its root's log determinant."""
    integers, size, offsets = block.sizes[0], block.sizes[1], block.offsets
    active, shifts, chol = block.active[row], block.shifts[row], block.chols[row]
    mass = log_root = 0.0
    for i in range(integers):
        unit = block.features[i]
        offsets[i], active[i] = block.values[row, i] - expansion.centres[unit], 1.0
        mass += _extend(expansion, expansion.peaks[unit], unit, block.values[row, i])
    mass += _likelihood(expansion, block, row, offsets, integers)
    for i in range(integers, size):
        feature, column, mean = block.features[i], 0, expansion.means[block.features[i], 0]
        if block.owners[i] >= 0:
            unit, value = block.features[block.owners[i]], block.values[row, block.owners[i]]
            column = _column(expansion, unit, value)
            mean = _extend(expansion, expansion.means[feature], unit, value)
        hessian, precision = expansion.hessian[feature], expansion.precisions[feature, column]
        mean, active[i] = mean - expansion.centres[feature], expansion.active[feature, column]
        pull = block.slopes[i]
        for j in range(integers):
            pull += hessian[block.features[j]] * offsets[j]
        pull, pivot = active[i] * pull + precision * mean, precision - active[i] * hessian[feature]
        for j in range(integers, i):
            entry = -active[i] * active[j] * hessian[block.features[j]]
            for k in range(integers, j):
                entry -= chol[i, k] * chol[j, k]
            chol[i, j] = entry / chol[j, j]
            pivot -= chol[i, j] ** 2
            pull -= chol[i, j] * shifts[j]
        chol[i, i] = math.sqrt(max(pivot, _LEAST_PIVOT * precision))
        shifts[i] = pull / chol[i, i]
        mass += (shifts[i] ** 2 - precision * mean**2) / 2
        log_root += math.log(chol[i, i])
    return mass - log_root, log_root


@inlined
def _distance(expansion: Expansion, block: _Block) -> float:
    """The square of the present reals' whitened distance from their conditional mean."""
    total, chol = 0.0, block.chols[0]
    for i in range(block.sizes[0], block.sizes[1]):
        white = -block.shifts[0, i]
        for j in range(i, block.sizes[1]):
            white += chol[j, i] * (block.saved_values[j] - expansion.centres[block.features[j]])
        total += white**2
    return total
