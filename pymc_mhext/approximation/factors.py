"""Finding modes that multiply: groups of elements that change mode whatever the others do.

Twenty signs make a million modes, which no search can list. But they make only twenty factors.
"""

from typing import NamedTuple

import numpy as np

from pymc_mhext.approximation.bfgs import Density
from pymc_mhext.approximation.modes import Mode
from pymc_mhext.arrays import Flags, Floats, Integers

_GAP = 3.0  # Between two places of one element, in standard deviations.
_INTERACTION = 3.0  # The most that exchanging a factor between two modes may lose in log density.
_PLACES_TESTED = 8


class Factor(NamedTuple):
    """Some of the searched elements, and at which of their places each mode has them."""

    columns: Integers
    labels: Integers
    # For each place, its log density over the first mode's, if it is separate.
    gains: Floats | None


def find_factors(
    density: Density, modes: list[Mode], elements: Integers, integers: Flags
) -> list[Factor]:
    """The separate factors, and then one of all the other elements that differ between modes."""
    points = np.array([mode.point for mode in modes])
    spreads = np.median([mode.spread for mode in modes], axis=0)
    labels = np.array([_places(points[:, e], s) for e, s in zip(elements, spreads, strict=True)])
    labels[integers[elements]] = 0  # Each value of an integer would count as a mode.
    # Elements that always change together have the same labels.
    patterns, groups = np.unique(labels, axis=0, return_inverse=True)
    factors, rest = [], []
    for group, pattern in enumerate(patterns):
        columns = np.flatnonzero(groups == group)
        if not pattern.any():
            continue
        gains = _gains(density, modes, elements[columns], pattern) if len(patterns) > 1 else None
        if gains is None:
            rest += columns.tolist()
        else:
            factors.append(Factor(columns, pattern, gains))
    joint = np.unique(labels[rest].T, axis=0, return_inverse=True)[1]
    return [*factors, Factor(np.array(rest, dtype=np.int64), joint, None)]


def _places(values: Floats, spread: float) -> Integers:
    """Group values that lie close together, and number the groups in order of appearance."""
    order = np.argsort(values)
    groups = np.empty(len(values), dtype=np.int64)
    groups[order] = np.cumsum(np.diff(values[order], prepend=values.min()) > _GAP * spread)
    firsts = np.unique(groups, return_index=True)[1]
    return np.argsort(np.argsort(firsts))[groups]


def _gains(density: Density, modes: list[Mode], own: Integers, labels: Integers) -> Floats | None:
    """Exchange the elements between the first mode and one at each other place."""
    if labels.max() >= _PLACES_TESTED:
        return None
    others = [modes[k] for k in np.unique(labels, return_index=True)[1][1:]]
    given = np.tile(modes[0].point, (len(others), 1))
    taken = np.array([mode.point for mode in others])
    given[:, own], taken[:, own] = taken[:, own], given[:, own].copy()
    gains, returns = density(np.vstack([given, taken])).reshape(2, -1)
    gains, returns = gains - modes[0].logp, returns - [mode.logp for mode in others]
    slack = _INTERACTION + 6 * modes[0].noise
    return np.append(0.0, gains) if (gains + returns > -slack).all() else None
