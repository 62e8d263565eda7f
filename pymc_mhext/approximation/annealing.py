"""A tempered population (Del Moral, Doucet and Jasra, 2006), which follows the mass to the modes.

A climb ends at the nearest summit. Among thousands, this finds the region of the highest. Its
moves are differences of its members (ter Braak, 2006), which also lead from one summit to another.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from pymc_mhext.approximation.bfgs import Density
from pymc_mhext.arrays import Flags, Floats, Matrix

_KEPT_ESS = 0.7  # The share of the effective size that survives each cooling.
_MOST_COOLINGS, _MOVES = 60, 12
_SMALLEST_STEP = 0.01  # Of a difference. The steps are log-uniform from here to the whole.


def anneal(
    density: Density, prior: Density, points: Matrix, moving: Flags, rng: np.random.Generator
) -> tuple[Matrix, Floats]:
    """Cool draws from the prior into about a sample of the density. Returns them, and its logs."""
    logps, priors = density(points), prior(points)
    points, logps, priors = (array[logps > -np.inf] for array in (points, logps, priors))
    power, count = 0.0, len(points)
    for _ in range(_MOST_COOLINGS if count > 2 else 0):
        step = _cooling(logps - priors, 1 - power)
        chosen = rng.choice(count, count, p=softmax(step * (logps - priors)))
        points, logps, priors, power = points[chosen], logps[chosen], priors[chosen], power + step
        for _ in range(_MOVES):
            differences = points[rng.permutation(count)] - points[rng.permutation(count)]
            # A third take a whole difference, and a third change only some elements.
            kinds = rng.integers(3, size=(count, 1))
            sizes = np.where(kinds == 0, _SMALLEST_STEP ** rng.random((count, 1)), 1.0)
            changed = (kinds < 2) | (rng.random(points.shape) < 1.5 / moving.sum())
            trials = points + sizes * differences * (changed & moving)
            new, new_priors = density(trials), prior(trials)
            gains = power * (new - logps) + (1 - power) * (new_priors - priors)
            taken = np.log(rng.random(count)) < gains
            points[taken], logps[taken], priors[taken] = (
                trials[taken],
                new[taken],
                new_priors[taken],
            )
        if power >= 1:
            break
    return points, logps


def _cooling(log_likelihoods: Floats, most: float) -> float:
    """The rise in the likelihood's power that keeps enough of the effective size."""

    def excess(log_step: float) -> float:
        weights = softmax(np.exp(log_step) * log_likelihoods)
        return float(1 / (weights @ weights) / len(weights) - _KEPT_ESS)

    if excess(np.log(most)) > 0:
        return most
    return float(np.exp(brentq(excess, np.log(1e-320), np.log(most), xtol=0.05)))
