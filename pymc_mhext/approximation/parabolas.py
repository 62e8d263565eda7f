"""Normal approximations to many densities of one variable, by successive parabolas."""

from collections.abc import Callable

import numpy as np

from pymc_mhext.arrays import Floats, Integers

_SPACING = 2.0  # In standard deviations: wide enough to see past a cusp.
_GROWTH = 8.0  # The most that a spacing changes in one round.
_ROUNDS = 24
_WIDEST = 1e8  # Times the first width. A flat density would widen for ever.


def fit_normals(
    logp: Callable[[Integers, Floats], Floats], centres: Floats, widths: Floats
) -> tuple[Floats, Floats]:
    """Each density's mode and standard deviation, starting from these guesses.

    ``logp(which, values)`` evaluates the densities numbered ``which``, each at its own value.
    """
    centres, spacings = centres.astype(float), _SPACING * widths
    widest, going = _WIDEST * spacings, np.arange(len(centres))
    for _ in range(_ROUNDS):
        if not len(going):
            break
        spacing = spacings[going]
        values = centres[going] + np.outer([0, -1, 1], spacing)
        heights = logp(np.tile(going, 3), values.ravel()).reshape(3, -1)
        middle, down, up = heights
        with np.errstate(all="ignore"):
            fall = 2 * middle - down - up
            seen = np.isfinite(fall)
            peaked = seen & (fall > 1e-6 + 1e-12 * abs(middle))
            shift = np.clip((up - down) / (2 * fall), -_GROWTH, _GROWTH)
            ratio = np.maximum(_SPACING / np.sqrt(fall), abs(shift) / 2)
        shift = np.where(peaked, shift, np.array([0, -1, 1])[heights.argmax(axis=0)])
        ratio = np.where(peaked, ratio, np.where(seen, _GROWTH, 0)).clip(1 / _GROWTH, _GROWTH)
        centres[going] += shift * spacing
        spacings[going] = np.minimum(ratio * spacing, widest[going])
        settled = peaked & (abs(shift) < 0.1) & (abs(np.log(ratio)) < 0.2)
        going = going[~settled & (spacings[going] < widest[going])]
    return centres, spacings / _SPACING
