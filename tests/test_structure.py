"""Reading a graph: which elements each term touches, and that the terms add up."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.dist_math import check_parameters

from pymc_mhext.target.dependence import Dependence
from pymc_mhext.target.example import Example
from pymc_mhext.target.summands import split_sums

STATE = pt.dvector("state", shape=(15,))
X, OTHER = STATE[:12], STATE[12:]
GRID, LABELS = X.reshape((4, 3)), pt.cast(abs(X) * 1000, "int64") % 3
GROUPS, MASK = np.array([0, 0, 5, 11, 5]), np.arange(20) % 5 < 3
BANDED = np.eye(12)[GROUPS] + np.eye(12)[GROUPS - 1]

# Each graph, and the most elements of X that one of its elements depends on.
GRAPHS = {
    "elementwise": (pt.exp(X) * OTHER[0], 1),
    "broadcast": (X[:, None] * OTHER, 1),
    "deterministic": (pytensor.compile.ops.view_op(X), 1),
    "index array": (X[GROUPS], 1),
    "as an index": (OTHER[LABELS], 1),
    "rows by label": (pt.outer(OTHER, OTHER)[LABELS], 1),
    "index from elsewhere": (GRID[np.arange(4), pt.cast(abs(OTHER[0]) * 1000, "int64") % 3], 3),
    "chain": (pt.outer(OTHER, OTHER + 1)[LABELS[:-1], LABELS[1:]], 2),
    "slices": (GRID[1:, ::-1] - GRID[:-1, ::-1], 2),
    "transpose and join": (pt.concatenate([GRID.T, pt.ones((3, 2))], axis=1), 1),
    "stack": (pt.stack([X[3], OTHER[0], X[1] * X[2]]), 2),
    "row sums": (GRID.sum(axis=1), 3),
    "column maxima": (GRID.max(axis=0), 4),
    "running product": (pt.cumprod(GRID, axis=1), 3),
    "softmax": (pt.special.softmax(GRID, axis=1), 3),
    "imputed": (pt.empty(20)[MASK].set(X)[~MASK].set(np.ones(8)), 1),
    "overwritten": (X[:6].set(X[6:]), 1),
    "added by group": (pt.zeros(6)[np.arange(12) // 2].inc(X), 2),
    "one-hot": (pt.zeros((12, 3))[np.arange(12), LABELS].set(1.0), 1),
    "counted": (pt.zeros(3)[LABELS].inc(1.0), 12),
    "sparse design": (BANDED @ X, 2),
    "product by rows": (GRID @ pt.outer(OTHER, OTHER), 3),
    "batched solve": (pt.linalg.solve(pt.eye(3) + OTHER**2, GRID, b_ndim=1), 3),
    "repeat": (pt.repeat(GRID, 2, axis=0), 1),
    "unknown operation": (pt.sort(X), 12),
}


def value(graph, state):
    return np.ravel(Example(STATE, state).value(graph))


@pytest.mark.parametrize(("graph", "most"), GRAPHS.values(), ids=GRAPHS)
def test_dependence_misses_nothing_and_names_no_more_than_it_must(graph, most):
    rng = np.random.default_rng(0)
    found = Dependence(Example(STATE, np.ones(15)), [graph], slice(0, 12)).patterns[graph].toarray()
    assert found.sum(axis=1).max() == most
    for state in rng.normal(size=(4, 15)):
        for element in range(12):
            other = np.where(np.arange(15) == element, rng.normal(), state)
            assert found[~np.isclose(value(graph, other), value(graph, state)), element].all()


def test_a_sum_of_many_links_them_but_their_shape_does_not():
    state = pt.dvector(shape=(100_000,))
    total, scaled = state - state.mean(), state / state[1:].shape[0]
    found = Dependence(Example(state, np.ones(100_000)), [total, scaled], slice(0, 100_000))
    assert total in found.linked
    assert found.patterns[scaled].nnz == 100_000


STEPS = pytensor.scan(lambda a, b: a * b**2, sequences=[X[1:], X[:-1]], return_updates=False)
TOTALS = {
    "sum": ((X**2).sum(), 1),
    "weighted sums": (0.5 * (X**2).sum() - OTHER[0] * (X[1:] * X[:-1]).sum() / 3, 2),
    "broadcast sums": (((GRID**2).sum(axis=1)[:, None] + OTHER).sum(), 1),
    "mean": (pt.sin(X).mean(), 1),
    "inner product": (pt.dot(X, X), 1),
    "python loop": (sum(X[i] * X[i + 1] for i in range(11)), 2),
    "scan": (STEPS.sum(), 2),
    "checked": (check_parameters(X**2, X > -9, OTHER > -9).sum(), 1),
    "guarded": (pt.switch(pt.all((X > -9) & (X < 9)), (X**2).sum(), -np.inf), 1),
    "guarded by any": (pt.switch(pt.any(X > 9), -np.inf, (X**2).sum()), 1),
    "not a sum": (pt.log((X**2).sum()), 12),
}


@pytest.mark.parametrize(("total", "most"), TOTALS.values(), ids=TOTALS)
def test_the_terms_add_up_to_the_total(total, most):
    example, state = Example(STATE, np.ones(15)), np.random.default_rng(0).normal(size=15)
    [terms] = split_sums(example, [total])
    expected = total.eval({STATE: state}, mode="FAST_COMPILE")
    assert sum(value(term, state).sum() for term in terms) == pytest.approx(expected)
    patterns = Dependence(example, terms, slice(0, 12)).patterns
    assert max(patterns[term].sum(axis=1).max() for term in terms if term in patterns) == most
