"""The block proposal: a Metropolis-Hastings step for each of many independent units, all at once.

One evaluation of the elementwise terms serves every unit. The result is reversible for the sum of
those terms, so the Hastings term is minus the change in that sum, and the kernel accepts it if the
whole density agrees.

A unit's continuous elements move along one direction at a time. The candidate is drawn around the
normal that matches the density at three points of that line (as in Gamerman, 1997), so it follows
the rest of the state with nothing to tune. If the unit's integer changes too, the normal is
matched at the new value, and so the continuous elements go where that value needs them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats, Integers, Matrices, Table
from pymc_mhext.kernel.move import Move
from pymc_mhext.kernel.state import Moves, copy, inner
from pymc_mhext.kernel.step_size import adapt_step_size, choose_step_size
from pymc_mhext.moves.sum_product import sum_by_owner
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, run, uniform
from pymc_mhext.native.vector_math import log
from pymc_mhext.stats import Kind
from pymc_mhext.target.structure import Structure

# A matched normal overshoots in a light tail and lags in a heavy one, so some units walk instead.
_WALK_SHARE, _EXPLORING_WALK_SHARE = 0.04, 0.5
_SHORTEST_WALK, _LOG_WALK_RANGE = 0.15, 5.0  # Relative to the direction's length.
_DEGREES, _SCALE = 6, 0.95  # Of the Student-t that stands in for the normal, to enter such tails.
_REACH = 2.0  # The furthest that its centre may be, in standard deviations.
_FLATTEST = 1e-8  # Any less curvature may be rounding error.


class Units(NamedTuple):
    """Groups of elements, of which no two share a term. Each array has a row for each unit."""

    continuous: Table  # Places in the state. A shorter row repeats its first.
    directions: Matrices  # Of each line, with a length of about a standard deviation.
    integers: Integers  # The place of the integer that may change. Empty if units have none.
    categories: int  # How many unordered values those have. With none, they take rounded steps
    walks: Moves  # of these sizes. A last record counts the candidates of all the units.
    owners: Integers  # The unit of each term, or one more if it has none.


def block_move(structure: Structure, units: Units, exploring: bool = False) -> Move:
    """A move that updates every unit. One that is ``exploring`` soon leaves a distant start."""
    count, size = len(units.continuous), len(structure.example)
    work = np.zeros((len(_Work._fields), count + 1))
    reach = np.inf if exploring or len(units.integers) else _REACH
    share, values = _EXPLORING_WALK_SHARE if exploring else _WALK_SHARE, np.zeros(len(units.owners))
    arrays = _Arrays(units, share, reach, structure.terms, values, np.zeros(size), _Work(*work))
    lines = units.continuous.shape[1]
    evaluations = lines * (7 if len(units.integers) else 5) or 1
    return Move(Routine(_propose, arrays), Kind.BLOCK, cost=2.0 + evaluations, units=units.walks)


class _Work(NamedTuple):
    """A number for each unit, and one to spare."""

    logps: Floats  # The sum of its terms at the state,
    trials: Floats  # at its candidate,
    before: Floats  # and at three points of a line.
    centre: Floats
    after: Floats
    means: Floats  # Of the normal that matches those.
    precisions: Floats
    steps: Floats  # From the state to the candidate, along the line.
    jumps: Floats  # The same for its integer.
    forward: Floats  # The log densities of its proposal.
    reverse: Floats
    lots: Floats  # Below one if it walks.
    none: Floats


class _Arrays(NamedTuple):
    units: Units
    walk_share: float
    reach: float
    terms: Routine
    values: Floats  # Of the terms.
    trial: Floats  # A state.
    work: _Work


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    arrays = unpack(context, _Arrays)
    work, lines = arrays.work, arrays.units.continuous.shape[1]
    run(arrays.terms, x, arrays.values, rng, 0, 0.0)
    sum_by_owner(arrays.values, arrays.units.owners, work.logps)
    reverse = work.logps[:-1].sum()
    totals = arrays.units.walks[-1]
    totals.proposed = totals.accepted = 0.0
    backwards = uniform(rng) < 0.5  # Either order is as likely, which makes the whole reversible.
    for turn in range(max(lines, 1)):
        _update(arrays, y, lines - 1 - turn if backwards else turn, rng)
    return work.logps[:-1].sum(), reverse


@inner
def _update(arrays: _Arrays, y: Floats, line: int, rng: Rng) -> None:
    """Propose a candidate for each unit, and accept or reject each."""
    units, work = arrays.units, arrays.work
    (count, lines), totals = units.continuous.shape, units.walks[-1]
    for unit, element in enumerate(units.integers):
        work.jumps[unit] = _jump(y[element], units.categories, units.walks[unit], rng)
    if lines:
        _match_normals(arrays, y, line, work.none, work.jumps, work.logps, rng)
        for unit in range(count):
            work.lots[unit] = walk = uniform(rng) / arrays.walk_share
            chi_square = 0.0
            for _ in range(_DEGREES // 2):
                chi_square += 2 * rng.standard_exponential()
            noise = rng.standard_normal() * math.sqrt(_DEGREES / chi_square) * _SCALE
            work.steps[unit] = work.means[unit] + noise / math.sqrt(work.precisions[unit])
            if walk < 1:
                work.steps[unit] = noise * _SHORTEST_WALK * math.exp(walk * _LOG_WALK_RANGE)
        _log_proposals(work, 1.0, work.forward)
    _evaluate(arrays, y, line, work.steps, 0.0, work.jumps, work.trials, rng)
    if lines:
        _match_normals(arrays, y, line, work.steps, work.none, work.trials, rng)
        _log_proposals(work, -1.0, work.reverse)
    for unit in range(count):
        log_ratio = work.trials[unit] - work.logps[unit] + work.reverse[unit] - work.forward[unit]
        accepted = rng.standard_exponential() > -log_ratio
        if lines or work.jumps[unit]:
            totals.proposed += 1
            totals.accepted += accepted
        if work.jumps[unit] and units.walks[unit].target_accept > 0:
            adapt_step_size(units.walks[unit], accepted, log_ratio)
        if accepted:
            work.logps[unit] = work.trials[unit]
        else:
            work.steps[unit] = work.jumps[unit] = 0.0
    _displace(units, y, line, work.steps, 0.0, work.jumps)


@inner
def _jump(value: float, categories: int, walk: Any, rng: Rng) -> float:
    """A symmetric change in an integer."""
    if categories:
        return math.floor(uniform(rng) * categories) - value
    return np.rint(choose_step_size(walk, rng) * rng.standard_normal())


@inner
def _match_normals(
    arrays: _Arrays, y: Floats, line: int, steps: Floats, jumps: Floats, known: Floats, rng: Rng
) -> None:
    """Match three points of each line. With no integers, the middle one is ``known``.

    Where the density is not concave, the normal is that of a plain walk.
    """
    work = arrays.work
    before, centre, after = (
        work.before,
        work.centre if len(arrays.units.integers) else known,
        work.after,
    )
    _evaluate(arrays, y, line, steps, -1.0, jumps, before, rng)
    _evaluate(arrays, y, line, steps, 1.0, jumps, after, rng)
    if len(arrays.units.integers):
        _evaluate(arrays, y, line, steps, 0.0, jumps, centre, rng)
    for unit in range(len(centre)):
        precision = 2 * centre[unit] - before[unit] - after[unit]
        concave = (precision > _FLATTEST) & (precision < np.inf)
        precision = work.precisions[unit] = precision if concave else 1.0
        mean = (after[unit] - before[unit]) / (2 * precision) if concave else 0.0
        reach = arrays.reach / math.sqrt(precision)
        work.means[unit] = min(max(mean, -reach), reach)


@inner
def _log_proposals(work: _Work, sign: float, logqs: Floats) -> None:
    """The log density of each step, or of its opposite, up to a constant. A walk's cancels."""
    for unit in range(len(logqs)):
        square = work.precisions[unit] * (sign * work.steps[unit] - work.means[unit]) ** 2
        logq = log(work.precisions[unit] / (1 + square / (_DEGREES * _SCALE**2)) ** (_DEGREES + 1))
        logqs[unit] = 0.0 if work.lots[unit] < 1 else logq / 2


@inner
def _evaluate(
    arrays: _Arrays,
    y: Floats,
    line: int,
    steps: Floats,
    offset: float,
    jumps: Floats,
    sums: Floats,
    rng: Rng,
) -> None:
    """Sum each unit's terms, with all of them displaced from ``y``."""
    copy(y, arrays.trial, len(y))
    _displace(arrays.units, arrays.trial, line, steps, offset, jumps)
    run(arrays.terms, arrays.trial, arrays.values, rng, 0, 0.0)
    sum_by_owner(arrays.values, arrays.units.owners, sums)


@inner
def _displace(
    units: Units, state: Floats, line: int, steps: Floats, offset: float, jumps: Floats
) -> None:
    for place in range(units.continuous.shape[1]):
        for unit in range(len(units.continuous)):
            change = (steps[unit] + offset) * units.directions[unit, line, place]
            state[np.uint64(units.continuous[unit, place])] += change
    for unit, element in enumerate(units.integers):
        state[element] += jumps[unit]
