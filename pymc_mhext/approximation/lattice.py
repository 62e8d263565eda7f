"""Short integer vectors that a matrix sends to zero: steps that keep some weighted sums fixed."""

import numpy as np
from scipy import sparse

from pymc_mhext.arrays import Table

_MOST_REDUCED = 64  # Vectors. A larger basis comes from margins, and is short as it is.


def null_steps(matrix: Table, rng: np.random.Generator) -> sparse.csr_array:
    """A row for each step: a basis of them all, and many of at most four units.

    For a table's margins the latter are a Markov basis (Diaconis and Sturmfels, 1998).
    """
    basis = sparse.csr_array(_basis(matrix))
    if not basis.shape[0]:
        return basis
    steps = sparse.vstack([basis, _shortest(matrix, rng)], format="csr")
    keys = abs(steps @ rng.integers(2**40, size=matrix.shape[1]))  # Equal for opposite steps.
    keys, first = np.unique(keys, return_index=True)
    return steps[first[keys > 0]]


def _basis(matrix: Table) -> Table:
    """By Euclid's algorithm on the columns, one row after another."""
    basis = np.eye(matrix.shape[1], dtype=np.int64)
    for row in matrix:
        sums = basis @ row
        while len(left := np.flatnonzero(sums)) > 1:
            pivot = left[abs(sums[left]).argmin()]
            left = left[left != pivot]
            multiples = np.rint(sums[left] / sums[pivot]).astype(np.int64)
            basis[left] -= np.outer(multiples, basis[pivot])
            sums[left] -= multiples * sums[pivot]
        basis = _reduce(basis[sums == 0])
    return basis


def _reduce(basis: Table) -> Table:
    """Subtract one vector from another for as long as that shortens it."""
    shortened = len(basis) <= _MOST_REDUCED
    while shortened:
        shortened = False
        for i, vector in enumerate(basis):
            multiples = np.rint(basis @ vector / (vector @ vector)).astype(np.int64)
            multiples[i] = 0
            basis -= np.outer(multiples, vector)
            shortened |= bool(multiples.any())
    return basis


def _shortest(matrix: Table, rng: np.random.Generator) -> sparse.csr_array:
    """Differences of two pairs of signed columns with one sum, found by hashing the sums."""
    size = matrix.shape[1]
    unit = sparse.eye_array(size, dtype=np.int64)
    signed = sparse.vstack([unit, -unit, sparse.csr_array((1, size), dtype=np.int64)], format="csr")
    keys = signed @ (rng.integers(2**62, size=len(matrix)) @ matrix)  # It may wrap round.
    pairs = rng.permutation(np.transpose(np.triu_indices(len(keys))))
    sums = keys[pairs].sum(axis=1)
    order = np.argsort(sums, kind="stable")
    matches = np.flatnonzero(np.diff(sums[order]) == 0)
    (a, b), (c, d) = pairs[order[matches]].T, pairs[order[matches + 1]].T
    return signed[a] + signed[b] - signed[c] - signed[d]
