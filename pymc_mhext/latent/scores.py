"""Learning the shape of random effects from the gradients of their terms, at a few states.

A normal's gradient is linear, so these regressions have almost no noise, where one of the draws
themselves would need many more draws than there are effects.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.moves.block import Units
from pymc_mhext.moves.carried import Carriage
from pymc_mhext.target.structure import Structure

# In standard deviations. The first is long enough to see the curvature of a kink.
_UNIT_NUDGE, _PARAMETER_NUDGE = 0.1, 1e-3
_LEAST_SPREAD = 1e-3  # Relative to its size, for a parameter that has not yet moved.
_RIDGE = 1e-6  # Of a unit diagonal, for columns that are empty or repeated.


class Scores:
    """Finite differences of the terms at some states, each with a row for each state."""

    def __init__(self, structure: Structure, states: Floats) -> None:
        self._structure, self.states = structure, states
        self._terms = structure.evaluate(states)

    def of_units(self, units: Units) -> tuple[Floats, Floats]:
        """The gradient of each unit's terms in each of its elements, and their mean curvature."""
        gradients = np.zeros((len(self.states), *units.continuous.shape))
        curvatures = np.zeros(units.continuous.shape)
        for place, elements in enumerate(units.continuous.T):
            nudges = _UNIT_NUDGE * np.linalg.norm(units.directions[:, :, place], axis=1)
            up, down = (_by_unit(self._changes(elements, n), units) for n in (nudges, -nudges))
            nudges[nudges == 0] = np.inf
            gradients[..., place] = (up - down) / (2 * nudges)
            curvatures[:, place] = -(up + down).mean(axis=0) / nudges**2
        return gradients, curvatures

    def of_parameter(self, element: int) -> Floats:
        """The derivative of each term in one element."""
        values = self.states[:, element]
        nudge = _PARAMETER_NUDGE * (np.ptp(values) / 4 or _LEAST_SPREAD * (1 + abs(values[0])))
        return self._changes(np.array([element]), np.array([nudge])) / nudge

    def _changes(self, elements: Integers, nudges: Floats) -> Floats:
        states = self.states.copy()
        states[:, elements] += nudges
        changes = self._structure.evaluate(states)
        changes -= self._terms
        changes[~np.isfinite(changes)] = 0.0  # A wall has no slope.
        return changes


def fit_directions(units: Units, gradients: Floats, curvatures: Floats) -> None:
    """Make each unit's directions conjugate, and a standard deviation long.

    The gradient's mean square is the precision too, but only once the unit has left its start.
    """
    squares = np.einsum("sua,sub->uab", gradients, gradients) / len(gradients)
    present, sizes = units.directions.any(axis=1), np.einsum("uaa->ua", squares).copy()
    scales = np.sqrt(np.where(curvatures > 0, curvatures, sizes))
    known = (((scales > 0) & (sizes < np.inf)) | ~present).all(axis=1)
    correlations = _correlations(squares[known], np.sqrt(np.where(sizes > 0, sizes, 1.0))[known])
    # Shrinking keeps a few states, or a unit that has not moved, from suggesting a ridge.
    prior = np.eye(present.shape[1]) / len(gradients) * present.shape[1] / 2
    roots = np.linalg.inv(np.linalg.cholesky((correlations + prior) / (1 + prior[0, 0])))
    units.directions[known] = roots / np.where(present, scales, np.inf)[known, None]


def fit_carriage(
    carriage: Carriage, scores: Scores, effects: Sequence[Units], gradients: Sequence[Floats]
) -> None:
    """Choose the shifts and stretches under which the effects say least about each parameter.

    That is where the derivative of the log density, with the effects carried along, varies least.
    """
    states = scores.states
    carriage.origin[:] = states[:, carriage.parameters].mean(axis=0)
    carriage.centres[:] = states[:, carriage.effects].mean(axis=0)
    # What a shift and a stretch of each element add to that derivative.
    features = []
    for units, gradient in zip(effects, gradients, strict=True):
        values = states[:, units.continuous]
        features.append(np.concatenate([gradient, gradient * (values - values.mean(axis=0))], -1))
    regressions = [_Regression(feature) for feature in features]
    for row, parameter in enumerate(carriage.parameters.tolist()):
        derivatives = scores.of_parameter(parameter)
        slopes = [
            r.fit(-_by_unit(derivatives, u)) for r, u in zip(regressions, effects, strict=True)
        ]
        shares = np.ones(len(effects))
        if len(effects) > 1:  # Crossed effects would each make up for the whole of a change.
            totals = [np.einsum("suf,uf->s", *pair) for pair in zip(features, slopes, strict=True)]
            regression = _Regression(np.transpose(totals)[:, None])
            [shares] = regression.fit(-derivatives.sum(axis=1, keepdims=True)).clip(0, 1)
        moved = np.zeros((2, states.shape[1]))
        for units, slope, share in zip(effects, slopes, shares, strict=True):
            for total, part in zip(moved, np.hsplit(share * slope, 2), strict=True):
                np.add.at(total, units.continuous, part)
        carriage.shifts[row], carriage.stretches[row] = np.nan_to_num(moved[:, carriage.effects])


class _Regression:
    """Least squares with an intercept, for each unit apart. Features are by state, then unit."""

    def __init__(self, features: Floats) -> None:
        self._features = features - features.mean(axis=0)
        products = np.einsum("sua,sub->uab", self._features, self._features)
        scales = np.sqrt(np.einsum("uaa->ua", products))
        scales[scales == 0] = np.inf
        inverses = np.linalg.inv(_correlations(products, scales))
        self._inverses = inverses / scales[:, None] / scales[:, :, None]

    def fit(self, outcomes: Floats) -> Floats:
        products = np.einsum("sua,su->ua", self._features, outcomes)
        return np.einsum("uab,ub->ua", self._inverses, products)


def _correlations(products: Floats, scales: Floats) -> Floats:
    result = products / scales[:, None] / scales[:, :, None]
    np.einsum("uaa->ua", result)[:] = 1 + _RIDGE
    return result


def _by_unit(terms: Floats, units: Units) -> Floats:
    """Sum each row's terms by their owners."""
    count = len(units.owners)
    owners = sparse.csr_array((np.ones(count), units.owners, np.arange(count + 1)))
    return (terms @ owners)[:, : len(units.continuous)]
