"""The factor graph of a density: which of its terms each element of the state touches."""

from collections.abc import Sequence
from functools import cached_property, reduce
from operator import add

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.indices import confine
from pymc_mhext.native.routine import Routine
from pymc_mhext.target.density import Target
from pymc_mhext.target.dependence import Dependence
from pymc_mhext.target.example import Example
from pymc_mhext.target.layout import Slot, join
from pymc_mhext.target.summands import split_sums


class Structure:
    """The elementwise terms that some variables touch, in the state's own space.

    A change in those variables changes the log density by the change in the sum of ``terms``.
    ``touches`` has a row for each term, and a column for each element of the state. A variable
    with many elements in one term is left out, and ``linked`` has the name of that term's source.
    """

    def __init__(self, target: Target, slots: Sequence[Slot]) -> None:
        self.target, layout = target, target.layout
        [self.example] = layout.states_from_values(layout.default_values[None])
        example = Example(layout.state, self.example)
        names, totals = zip(*target.summands, strict=True)
        found = zip(names, split_sums(example, totals), strict=True)
        parts = [(name, part) for name, own in found for part in own]
        self.linked: dict[Slot, str] = {}
        patterns = []
        for slot in slots:
            dependence = Dependence(example, [part for _, part in parts], slot.span)
            if culprits := [name for name, part in parts if part in dependence.linked]:
                self.linked[slot] = culprits[0]
            else:
                patterns.append(dependence.patterns)
        self._parts: list[Variable] = []
        self._sources: list[str] = []
        self._blocks = [sparse.csr_array((0, len(self.example)), dtype=bool)]
        for name, part in parts:
            if own := [pattern[part] for pattern in patterns if part in pattern]:
                self._parts.append(part)
                self._sources.append(name)
                self._blocks.append(reduce(add, own))
        self.touches = sparse.vstack(self._blocks, format="csr")

    @cached_property
    def terms(self) -> Routine:
        """Writes every term at the state ``x`` into ``y``. It is safe at any state."""
        return compile_graph(self.target.layout.state, writes=confine(join(self._parts))[0])

    def evaluate(self, states: Floats) -> Floats:
        """The terms at each row."""
        terms = np.empty((len(states), self.touches.shape[0]))
        self.terms.over_rows(np.ascontiguousarray(states), terms)
        return terms

    def prior_terms(self, slot: Slot) -> Flags:
        """Which terms come from a variable's own distribution."""
        own = [name == slot.name for name in self._sources]
        return np.repeat(own, [block.shape[0] for block in self._blocks[1:]])

    def components(self, elements: Integers) -> Integers:
        """Number the groups of these elements that are independent, given the rest of the state."""
        return connected_components(self.neighbours(elements), directed=False)[1].astype(np.int64)

    def neighbours(self, elements: Integers) -> sparse.csr_array:
        """Which pairs of these elements share a term."""
        touches = self.touches[:, elements]
        return sparse.csr_array(touches.T @ touches)

    def owners(self, elements: Integers, groups: Integers) -> Integers:
        """For each term, the highest group of any of these elements that it touches.

        A term that touches none gets the number after the last group.
        """
        touches = self.touches[:, elements].tocoo()
        owners = np.full(touches.shape[0], -1)
        np.maximum.at(owners, touches.row, groups[touches.col])
        return np.where(owners < 0, groups.max() + 1, owners)

    def colour(self, elements: Integers) -> list[Integers]:
        """Divide elements greedily into sets, within each of which no two share a term."""
        neighbours, colours = self.neighbours(elements), np.full(len(elements), -1)
        others, starts = neighbours.indices, neighbours.indptr
        colours[np.diff(starts) <= 1] = 0
        for i in np.flatnonzero(colours).tolist():
            taken = set(colours[others[starts[i] : starts[i + 1]]].tolist())
            colours[i] = min(set(range(len(taken) + 1)) - taken)
        return [elements[colours == colour] for colour in range(colours.max() + 1)]
