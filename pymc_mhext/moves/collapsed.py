"""The collapsed proposal (Liu, 1994): move the parameters, then draw every label given them.

With exact conditionals the accept ratio is that of the marginal posterior, so the labels cost no
mixing. The kernel still evaluates the joint density, so inexact ones cost speed only.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.kernel.move import Move
from pymc_mhext.moves.reparameterised import Coordinates
from pymc_mhext.moves.sum_product import (
    Conditional,
    draw,
    log_probability,
    look_up,
    make_conditional,
)
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, run
from pymc_mhext.stats import Kind
from pymc_mhext.target.forest import Forest
from pymc_mhext.target.structure import Structure

MEDIAN = 1  # As its index, this asks `up` for likely labels, with no random draw.


class Labels:
    """Integer elements whose joint conditional is known.

    ``coordinates`` are the rest of the state, in order.
    """

    def __init__(self, structure: Structure, forest: Forest) -> None:
        self.forest = forest
        self._conditional, fill = make_conditional(forest, structure.terms, len(structure.example))
        self.rest, arrays = self._conditional.rest, _Arrays(self._conditional, fill)
        self.coordinates = Coordinates(Routine(_down, arrays), Routine(_up, arrays), len(self.rest))

    def sweep(self) -> Move:
        """A Gibbs draw of all the labels, as one transition."""
        down, up, length = self.coordinates
        arrays = _SweepArrays(down, up, np.zeros(length))
        return Move(Routine(_sweep, arrays), Kind.GIBBS, cost=1.0 + self.forest.typical_rows)

    def redraw(self, state: Floats, rng: Rng) -> Floats:
        """The state with its labels drawn afresh, whatever they were."""
        result = state.copy()
        self.coordinates.up.over_rows(state[self.rest][None], result[None], rng)
        return result

    def is_cut_short(self, state: Floats) -> bool:
        """Whether, at this state, some count is likely to exceed the widest window."""
        conditional = self._conditional
        if np.isfinite(self.forest.lengths).all():
            return False
        self.coordinates.from_states(state[None])
        tables = conditional.second if conditional.recent[0] else conditional.first
        return bool(tables.summary[1] == len(tables.logps))


class _Arrays(NamedTuple):
    conditional: Conditional
    fill: Routine


class _SweepArrays(NamedTuple):
    down: Routine
    up: Routine
    rest: Floats


@routine
def _down(x: Floats, u: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    conditional, fill = unpack(context, _Arrays)
    for i, element in enumerate(conditional.rest):
        u[i] = x[element]
    number = conditional.recent[0] = look_up(conditional, fill, x, rng)
    return log_probability(conditional, conditional.second if number else conditional.first, x), 0.0


@routine
def _up(u: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    conditional, fill = unpack(context, _Arrays)
    for i, element in enumerate(conditional.rest):
        y[element] = u[i]
    tables = conditional.second if look_up(conditional, fill, y, rng) else conditional.first
    return draw(conditional, tables, y, rng, index == MEDIAN), 0.0


@routine
def _sweep(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    down, up, rest = unpack(context, _SweepArrays)
    reverse = run(down, x, rest, rng, 0, 0.0)[0]
    forward = run(up, rest, y, rng, 0, 0.0)[0]
    return (forward, reverse) if math.isfinite(forward) else (np.inf, 0.0)
