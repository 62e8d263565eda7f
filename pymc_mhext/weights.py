"""The tail of importance weights, by the Pareto fit of Vehtari et al. (2024)."""

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.stats import Weight

_FEWEST_WEIGHTS = 100
HEAVY_TAIL = 0.7  # The Pareto shape beyond which a mean converges too slowly to trust.
_DOMINANT = 0.15  # A share of all the weight.
_INFINITE_VARIANCE = 0.5  # The Pareto shape at which weights stop having a variance.


def pareto_shape(log_weights: Floats) -> float:
    """The Pareto shape of the largest weights, or -inf if they are too few or too alike to fit."""
    from arviz_stats.base import array_stats  # Most runs never need this slow import.

    finite = np.sort(log_weights[np.isfinite(log_weights)])
    if len(finite) < _FEWEST_WEIGHTS:
        return -np.inf
    tail = finite[-tail_length(len(finite)) :]
    # Perfect and discrete proposals give ties, and bounded weights.
    if len(np.unique(tail.round(9))) < len(tail) / 2 or tail[-1] - tail[0] < 0.1:
        return -np.inf
    with np.errstate(all="ignore"):
        shape = float(array_stats.psislw(-finite)[1])  # It takes log likelihoods, and negates them.
    return np.inf if np.isnan(shape) else shape


def tails_too_light(weights: Floats) -> bool:
    """Whether an independence proposal's weights grow without bound in its own tails.

    ``weights`` has a row of ``stats.Weight`` for each draw. A proposal that is far too wide also
    has a large Pareto shape, but its largest weights lie where it draws often.
    """
    weights = weights[np.isfinite(weights[:, Weight.LOG_LARGEST])]
    log_weight, logq = weights[:, Weight.LOG_LARGEST], weights[:, Weight.LOGQ_OF_LARGEST]
    if len(weights) < _FEWEST_WEIGHTS:
        return False
    heaviest = np.argsort(log_weight)[-10:]
    in_the_tails = np.median(logq[heaviest]) < np.quantile(logq, 0.1)
    return bool(in_the_tails and pareto_shape(log_weight) > _INFINITE_VARIANCE)


def few_dominate(weights: Floats) -> bool:
    """Whether the weights have so heavy a tail that one of them is a large part of their sum."""
    log_largest = weights[np.isfinite(weights[:, Weight.LOG_LARGEST]), Weight.LOG_LARGEST]
    if len(log_largest) < _FEWEST_WEIGHTS / _DOMINANT:
        return False
    share = np.exp(log_largest.max() - np.logaddexp.reduce(weights[:, Weight.LOG_SUM]))
    return bool(share > _DOMINANT and pareto_shape(log_largest) > HEAVY_TAIL)


def tail_length(count: int) -> int:
    """How many of so many weights ArviZ fits the Pareto shape to."""
    return int(min(count / 5, 3 * np.sqrt(count)))
