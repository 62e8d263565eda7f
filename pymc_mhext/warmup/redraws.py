"""Redrawing an integer from a table of its odds, where a walk could not cross between them."""

import numpy as np
from scipy.special import softmax

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.moves.discrete import weighted_redraw
from pymc_mhext.warmup.starts import bounded_values, prior_along

_STRIDES = np.unique(np.rint(1.25 ** np.arange(50)))
_IMPLAUSIBLE = 25.0
_UNIFORM_PART = 0.3


def informed_redraws(chain: Chain, fitted: Integers, calls: float) -> list[Move]:
    """A redraw for each of the few bounded integers, and for any whose prior has several peaks.

    Up to ``calls`` go on trying the former's values. The latter's odds come from the prior alone.
    """
    moves, limit = [], chain.calls + calls
    for element in np.flatnonzero(chain.layout.integers & ~chain.layout.summed).tolist():
        bounded = element in fitted and len(values := bounded_values(chain, element)) > 2
        if not bounded and not len(values := _between_peaks(chain, element)):
            continue
        logps = prior_along(chain, element, values - chain.current[element])
        plausible = logps > logps.max() - _IMPLAUSIBLE
        if bounded and not chain.noisy and chain.calls + plausible.sum() <= limit:
            points = np.tile(chain.current[: chain.layout.size], (int(plausible.sum()), 1))
            points[:, element] = values[plausible]
            logps = np.full(len(values), -np.inf)
            logps[plausible] = chain.evaluate(points)[:, 0]
        weights = np.full(int(np.ptp(values)) + 1, _UNIFORM_PART / len(values))
        # The other variables will move, so the odds are tempered.
        odds = softmax(np.where(np.isfinite(logps), logps, -1e300) / 1.5)
        weights[(values - values[0]).astype(int)] += odds
        moves.append(weighted_redraw(element, values[0], weights))
    return moves


def _between_peaks(chain: Chain, element: int) -> Floats:
    """The values that span the prior's peaks, if it has several as a zero-inflated count does."""
    here = chain.current[element]
    values = np.unique(np.concatenate([here - _STRIDES, here + _STRIDES, [here, 0]]))
    prior = prior_along(chain, element, values - here)
    rims = np.minimum(np.maximum.accumulate(prior), np.maximum.accumulate(prior[::-1])[::-1])
    # A narrow peak far away shows only as a rise between two of these values, however low.
    if not (rims > prior + 1).any():
        return values[:0]
    valleys = np.flatnonzero(rims > prior + 1)
    plausible = np.flatnonzero(prior > prior.max() - _IMPLAUSIBLE)
    first, last = min(valleys[0] - 2, plausible[0] - 1), max(valleys[-1] + 2, plausible[-1] + 1)
    return np.arange(values[max(first, 0)], values[min(last, len(values) - 1)] + 1)
