"""The exact conditional of the labels in a forest, given the rest of the state.

Messages pass from the leaves to the roots, and draws go back down. On a chain that is forward
filtering and backward sampling (Carter and Kohn, 1994; Chib, 1996).
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats, Integers, Matrix
from pymc_mhext.kernel.state import copy, inner
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, run, uniform
from pymc_mhext.native.vector_math import exp, log
from pymc_mhext.target.forest import Forest

_NEGLIGIBLE = 16.0  # A window of counts ends once every log probability is this far below its peak.


class Tables(NamedTuple):
    """The conditional at one state. Its matrices have a column for each node."""

    key: Floats  # The rest of that state.
    summary: Floats  # The log normaliser, and the number of rows in use.
    logps: Matrix  # The sum of the node's terms in each row.
    cumulative: Matrix  # Along the node's own values, given its parent's.


class Conditional(NamedTuple):
    """A forest, with the tables of two states: the chain's, and its candidate's."""

    forest: Forest
    rest: Integers  # The elements that are not in the forest.
    first: Tables
    second: Tables
    recent: Integers  # Which tables were last used for the chain's own state.
    parts: Integers  # What each node adds to the row that it is in.
    scratch: Floats


class _Arrays(NamedTuple):
    conditional: Conditional
    terms: Routine
    values: Floats  # Of the terms.
    state: Floats
    beliefs: Matrix  # The messages that each value of each node has received.
    peaks: Floats


def make_conditional(forest: Forest, terms: Routine, size: int) -> tuple[Conditional, Routine]:
    """Empty tables for a state of this size, and the routine that fills them.

    The routine is given a state, and fills the tables whose number is its ``index``.
    """
    rest, nodes = np.setdiff1d(np.arange(size), forest.elements), len(forest.parents)
    shape = (len(forest.values) * forest.outer_limits.max(), nodes + 1)
    first, second = (
        Tables(np.full(len(rest), np.nan), np.zeros(2), np.empty(shape), np.empty(shape))
        for _ in range(2)
    )
    recent, parts = np.zeros(1, dtype=np.int64), np.zeros(nodes, dtype=np.int64)
    conditional = Conditional(forest, rest, first, second, recent, parts, np.zeros(nodes))
    beliefs = np.zeros((len(forest.values), nodes))
    work = np.zeros(len(forest.owners)), np.zeros(size), beliefs, np.zeros(nodes)
    return conditional, Routine(_tabulate, _Arrays(conditional, terms, *work))


@inner
def look_up(conditional: Conditional, fill: Routine, x: Floats, rng: Rng) -> int:
    """The number of the tables for this state, which are filled if need be."""
    for number in range(2):
        tables = conditional.second if number else conditional.first
        same = tables.summary[1] > 0
        for i, element in enumerate(conditional.rest):
            same &= tables.key[i] == x[element]
        if same:
            return number
    number = 1 - conditional.recent[0]
    run(fill, x, x, rng, number, 0.0)
    return number


@inner
def log_probability(conditional: Conditional, tables: Tables, x: Floats) -> float:
    """The log conditional probability of the state's labels."""
    forest, parts = conditional.forest, conditional.parts
    parts[:] = 0
    for i, element in enumerate(forest.elements):
        digit = x[element] - forest.values[0, i]
        if not 0 <= digit < min(forest.lengths[i], tables.summary[1]):
            return -np.inf
        parts[forest.nodes[i]] += int(digit) * forest.strides[i]
    return _score(forest, tables, parts)


@inner
def draw(conditional: Conditional, tables: Tables, y: Floats, rng: Rng, median: bool) -> float:
    """Draw the labels, or take each one's median, and return their log probability."""
    forest, parts, levels = conditional.forest, conditional.parts, conditional.scratch
    cumulative, rows, inners = tables.cumulative, int(tables.summary[1]), len(forest.values)
    for node in range(len(parts)):
        levels[node] = 0.5 if median else uniform(rng)
    for node in range(forest.roots):
        levels[node] *= cumulative[rows - 1, node]
        parts[node] = 0
    for row in range(rows - 1):
        for node in range(forest.roots):
            parts[node] += cumulative[row, node] <= levels[node]
    for node in range(forest.roots, len(parts)):
        first, stride = parts[forest.parents[node]], forest.node_strides[node]
        level, value = levels[node] * cumulative[first + (inners - 1) * stride, node], 0
        for passed in range(inners - 1):
            value += cumulative[first + passed * stride, node] <= level
        parts[node] = value * stride
    for i, element in enumerate(forest.elements):
        outer, digit = divmod(np.uint32(parts[forest.nodes[i]]), np.uint32(inners))
        y[element] = forest.values[digit, i] + forest.is_outer[i] * outer
    return _score(forest, tables, parts)


@inner
def _score(forest: Forest, tables: Tables, parts: Integers) -> float:
    total = -tables.summary[0]
    for node in range(len(parts)):
        row = parts[node] + (parts[forest.parents[node]] if node >= forest.roots else 0)
        total += tables.logps[row, node] if row < tables.summary[1] else -np.inf
    return total


@routine
def _tabulate(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    arrays = unpack(context, _Arrays)
    conditional, forest = arrays.conditional, arrays.conditional.forest
    tables = conditional.second if index else conditional.first
    tables.summary[1] = 0  # In case Ctrl-C leaves them half filled.
    rows = _evaluate_rows(arrays, tables.logps, x, rng)
    if forest.roots < len(forest.parents):
        _pass_messages(forest, tables, arrays.beliefs)
    tables.summary[0] = _sum_roots(forest, tables, arrays.beliefs, rows, arrays.peaks)
    if not math.isfinite(tables.summary[0]):
        # No labels are possible. Offer the lowest, so that the kernel sees why: zero, or a NaN.
        tables.logps[:rows], tables.cumulative[:rows] = -np.inf, 1.0
        tables.logps[0], tables.summary[0] = 0.0, 0.0
    for i, element in enumerate(conditional.rest):
        tables.key[i] = x[element]
    tables.summary[1] = rows
    return 0.0, 0.0


@inner
def _evaluate_rows(arrays: _Arrays, logps: Matrix, x: Floats, rng: Rng) -> int:
    """Sum each node's terms in each row. How far a window reaches is not up to the counts in x."""
    forest, state, peaks = arrays.conditional.forest, arrays.state, arrays.peaks
    copy(x, state, len(x))
    peaks[:] = -np.inf
    outer, wanted = 0, True
    while wanted:
        wanted = False
        for digit, values in enumerate(forest.values):
            for i, element in enumerate(forest.elements):
                state[element] = values[i] + forest.is_outer[i] * outer
            run(arrays.terms, state, arrays.values, rng, 0, 0.0)
            sums = logps[outer * len(forest.values) + digit]
            before = logps[max(outer - 1, 0) * len(forest.values) + digit]
            sum_by_owner(arrays.values, forest.owners, sums)
            for node in range(len(peaks)):
                meant = (digit < forest.inner_limits[node]) & (outer < forest.outer_limits[node])
                sums[node] = sums[node] if meant else -np.inf
                peaks[node] = max(peaks[node], sums[node])
                # The peak so far may belong to another label, while this one's is yet to come.
                rises = sums[node] > (before[node] if outer else -np.inf)
                matters = rises | (sums[node] >= peaks[node] - _NEGLIGIBLE)
                wanted |= matters & (outer + 1 < forest.outer_limits[node])
        outer += 1
        wanted |= (forest.roots < len(peaks)) & (outer * len(forest.values) < len(logps))
    return outer * len(forest.values)


@inner
def sum_by_owner(terms: Floats, owners: Integers, sums: Floats) -> None:
    """Add each term to its owner's sum. A sum that is undefined becomes -inf."""
    sums[:] = 0.0
    for term in range(len(terms)):
        sums[np.uint64(owners[term])] += terms[term]
    for owner in range(len(sums)):
        sums[owner] = sums[owner] if sums[owner] < np.inf else -np.inf


@inner
def _pass_messages(forest: Forest, tables: Tables, beliefs: Matrix) -> None:
    logps, inners = tables.logps, len(beliefs)
    beliefs[:] = 0.0
    for node in range(len(forest.parents) - 1, forest.roots - 1, -1):
        parent, stride = forest.parents[node], forest.node_strides[node]
        for theirs in range(inners):
            first, peak, total = theirs * forest.node_strides[parent], -1e300, 0.0
            for own in range(inners):
                peak = max(peak, logps[first + own * stride, node] + beliefs[own, node])
            for own in range(inners):
                total += math.exp(logps[first + own * stride, node] + beliefs[own, node] - peak)
                tables.cumulative[first + own * stride, node] = total
            beliefs[theirs, parent] += peak + math.log(total)


@inner
def _sum_roots(forest: Forest, tables: Tables, beliefs: Matrix, rows: int, peaks: Floats) -> float:
    """The log normaliser. Each loop runs along the roots, so that it uses vector instructions."""
    peaks[:] = -1e300
    for row in range(rows):
        logps, weights = tables.logps[row], tables.cumulative[row]
        messages = beliefs[min(row, len(beliefs) - 1)]
        for node in range(forest.roots):
            weights[node] = logps[node] + messages[node]
            peaks[node] = max(peaks[node], weights[node])
    for row in range(rows):
        weights = tables.cumulative[row]
        for node in range(forest.roots):
            weights[node] = exp(weights[node] - peaks[node])
        if row:
            before = tables.cumulative[row - 1]
            for node in range(forest.roots):
                weights[node] += before[node]
    totals, normaliser = tables.cumulative[rows - 1], 0.0
    for node in range(forest.roots):
        peaks[node] += log(totals[node])
    for node in range(forest.roots):
        normaliser += peaks[node]
    return normaliser
