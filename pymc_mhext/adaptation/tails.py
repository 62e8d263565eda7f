"""Choosing the warp that makes a weighted sample most nearly normal."""

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.proposals.warp import Warp, bend

_POWERS = np.array([0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0, 1.2, 1.45])
_PLAIN = 6  # Where the power is one.
_MOST_WARPED = 24


def fit_warp(points: Floats, weights: Floats, size: float) -> Warp:
    """Bend each coordinate whose skew or tails stand out in ``size`` independent draws.

    Each is judged given the others, since bending one alone would also bend a straight ridge.
    """
    centres = weights @ points
    scales = np.sqrt(weights @ (points - centres) ** 2) + 1e-300
    standard = (points - centres) / scales
    squares = standard**2
    skews, tails = weights @ (squares * standard), np.maximum(weights @ squares**2 - 3, 0)
    surprise = size * (skews**2 / 6 + tails**2 / 24)
    warp = Warp.identity(len(centres))._replace(centres=centres, scales=scales)
    roots = np.sqrt(weights)[:, None]
    columns = roots * standard
    for i in np.argsort(-surprise)[: min(_MOST_WARPED, np.count_nonzero(surprise > 5))]:
        bent, log_slopes = bend(abs(standard[:, i, None]), _POWERS, inverse=False)
        sides = np.stack([standard[:, i] < 0, standard[:, i] >= 0], axis=1)
        # A candidate is one lower half plus one upper half, so a few products score them all.
        halves = ((sides * [-1, 1])[:, :, None] * bent[:, None]).reshape(len(points), -1)
        halves = roots * (halves - weights @ halves)
        others = np.delete(columns, i, axis=1)
        shared = others.T @ halves
        gram = others.T @ others + 1e-12 * np.eye(others.shape[1])
        left = halves.T @ halves - shared.T @ np.linalg.solve(gram, shared)
        lower, upper = np.diag(left).reshape(2, -1)
        variances = lower[:, None] + upper + 2 * left[: len(_POWERS), len(_POWERS) :]
        gains = np.add.outer(*(sides.T * weights) @ log_slopes)
        scores = gains - np.log(np.maximum(variances, 1e-12)) / 2
        # A tail that is wrongly made light traps the chain, so lightness needs more evidence.
        doubt = 0.5 * (_POWERS != 1) + 3 * (_POWERS > 1)
        scores -= np.add.outer(doubt, doubt) / size
        low, high = np.unravel_index(scores.argmax(), scores.shape)
        if scores[low, high] > scores[_PLAIN, _PLAIN] + 1 / size + 0.002:
            warp.lower_powers[i], warp.upper_powers[i] = _POWERS[low], _POWERS[high]
            columns[:, i] = halves[:, low] + halves[:, len(_POWERS) + high]
    return warp
