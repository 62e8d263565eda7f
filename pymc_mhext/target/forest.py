"""Arranging integer elements so that a few evaluations of the terms give all their conditionals.

The elements form the nodes of a forest. A node with no neighbours may hold several elements. Each
evaluation is a *row*: it sets every node at once, by an inner and an outer digit. The inner digit
counts through a node's labels. The outer one counts through a window of counts, or through the
labels at odd depths of a tree, so that each pair of neighbours meets in every combination.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from pymc_mhext.arrays import Floats, Integers, Matrix
from pymc_mhext.target.structure import Structure

_TYPICAL_WINDOW, _WIDEST_WINDOW = 32, 256
_MOST_ROWS = 1024
# Moving one element at a time takes an evaluation for each, and mixes several times more slowly.
_ROWS_FOR_AN_ELEMENT = 4
_FEW_ROWS = 16


class Forest(NamedTuple):
    """Nodes are in order of depth, so roots come first and parents before their children."""

    elements: Integers  # Places in the state. The next five arrays have an entry for each.
    nodes: Integers
    values: Matrix  # At each inner digit, when the outer is zero.
    is_outer: Floats
    lengths: Floats
    strides: Integers  # Rows from one of its values to the next.
    parents: Integers  # Of each node.
    node_strides: Integers
    inner_limits: Integers  # The digits that mean something to each node are below these.
    outer_limits: Integers
    owners: Integers  # The node of each term, or one more if it has none.
    roots: int

    @property
    def typical_rows(self) -> int:
        """About how many evaluations the conditionals take."""
        return len(self.values) * min(int(self.outer_limits.max()), _TYPICAL_WINDOW)


def plant(
    structure: Structure, elements: Integers, lowest: Floats, lengths: Floats
) -> Forest | None:
    """The forest that needs the fewest evaluations. None if every one needs too many."""
    groups, counts = structure.components(elements), np.isinf(lengths)
    affordable = min(_MOST_ROWS, _FEW_ROWS + _ROWS_FOR_AN_ELEMENT * len(elements))
    affordable = max(affordable, int(min(lengths.max(), _WIDEST_WINDOW)))  # As for any count.
    as_nodes = np.exp2(min(np.bincount(groups, np.log2(np.where(counts, 1, lengths))).max(), 60))
    if counts.any():
        fits = (
            np.bincount(groups, counts).max() == 1
            and round(as_nodes) <= _MOST_ROWS // _WIDEST_WINDOW
        )
        return _separate_nodes(structure, elements, lowest, lengths, groups) if fits else None
    cheaper = lengths.max() ** 2 <= min(round(as_nodes) - 1, affordable)
    if cheaper and (trees := _trees(structure, elements, lowest, lengths, groups)):
        return trees
    if round(as_nodes) > affordable:
        return None
    return _separate_nodes(structure, elements, lowest, lengths, groups)


def _separate_nodes(
    structure: Structure, elements: Integers, lowest: Floats, lengths: Floats, nodes: Integers
) -> Forest:
    """Each group is one node, whose labels are the digits of a mixed-radix number."""
    counts, order = np.isinf(lengths), np.argsort(nodes, kind="stable")
    radices = np.where(counts, 1, lengths).astype(np.int64)
    places = np.empty(len(nodes), dtype=np.int64)
    places[order] = np.arange(len(nodes)) - np.searchsorted(nodes[order], nodes[order])
    strides, states = np.empty_like(radices), np.ones(nodes.max() + 1, dtype=np.int64)
    for place in range(places.max() + 1):
        strides[places == place] = states[nodes[places == place]]
        states[nodes[places == place]] *= radices[places == place]
    digits = np.arange(states.max())[:, None] // strides % radices
    return Forest(
        elements=elements,
        nodes=nodes,
        values=lowest + digits,
        is_outer=counts.astype(float),
        lengths=lengths,
        strides=np.where(counts, states.max(), strides),
        parents=np.full(len(states), -1),
        node_strides=np.ones_like(states),
        inner_limits=states,
        outer_limits=np.where(np.bincount(nodes, counts), _WIDEST_WINDOW, 1),
        owners=structure.owners(elements, nodes),
        roots=len(states),
    )


def _trees(
    structure: Structure, elements: Integers, lowest: Floats, lengths: Floats, groups: Integers
) -> Forest | None:
    """Each element is a node, if no term touches more than two and there is no cycle."""
    edges = sparse.triu(structure.neighbours(elements), k=1)
    roots = np.unique(groups, return_index=True)[1]
    if edges.nnz != len(elements) - len(roots):
        return None
    depths, parents, _ = dijkstra(
        edges, False, roots, return_predecessors=True, unweighted=True, min_only=True
    )
    order = np.argsort(depths, kind="stable")
    elements, lowest, lengths = elements[order], lowest[order], lengths[order]
    nodes, odd = np.arange(len(order)), depths[order] % 2 == 1
    parents = np.where(nodes < len(roots), -1, np.argsort(order)[parents[order].clip(0)])
    own = lengths.astype(np.int64)
    theirs, strides = np.where(parents < 0, 1, own[parents]), np.where(odd, own.max(), 1)
    return Forest(
        elements=elements,
        nodes=nodes,
        values=lowest + np.arange(own.max())[:, None] % np.where(odd, 1, own),
        is_outer=odd.astype(float),
        lengths=lengths,
        strides=strides,
        parents=parents,
        node_strides=strides,
        inner_limits=np.where(odd, theirs, own),
        outer_limits=np.where(odd, own, theirs),
        owners=structure.owners(elements, nodes),
        roots=len(roots),
    )
