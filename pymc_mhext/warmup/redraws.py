"""Redrawing an integer from a table of its odds, where a walk could not cross between them."""

import numpy as np
from scipy.special import softmax

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.moves.discrete import weighted_redraw
from pymc_mhext.warmup.adapter import Adapter, Survey
from pymc_mhext.warmup.starts import bounded_values, prior_along

_STRIDES = np.unique(np.rint(1.25 ** np.arange(125)))  # Up to 1e12.
_REFINEMENTS, _MOST_PEAKS = 20, 8
_IMPLAUSIBLE = 25.0  # A fall in log prior.
_VALLEY = 1.0  # The least fall in log prior that parts two peaks.
_UNIFORM_PART = 0.3  # The odds hold for one state of the other variables only,
_TEMPERATURE = 1.5  # so they are flattened too.


class Redraws(Adapter):
    """A redraw for each of the few bounded integers, and for any whose prior has several peaks.

    Some calls go on trying the former's values. The latter's odds come from the prior alone.
    """

    def init(self, survey: Survey) -> None:
        chain, layout = self.chain, self.chain.layout
        limit = chain.calls + survey.spare_calls() / 3
        for element in np.flatnonzero(layout.integers & ~layout.summed).tolist():
            bounded = element in survey.fitted and len(values := bounded_values(chain, element)) > 2
            if not bounded and not len(values := _around_peaks(chain, element)):
                continue
            logps = prior_along(chain, element, values - chain.current[element])
            plausible = logps > logps.max() - _IMPLAUSIBLE
            if bounded and not chain.noisy and chain.calls + plausible.sum() <= limit:
                points = np.tile(chain.current[: layout.size], (int(plausible.sum()), 1))
                points[:, element] = values[plausible]
                logps = np.full(len(values), -np.inf)
                logps[plausible] = chain.logps(points)
            # Each value stands for those up to the next.
            edges = np.append(values, values[-1] + 1)
            masses = np.maximum(logps, -1e300) + (0 if bounded else np.log(np.diff(edges)))
            weights = softmax(masses / _TEMPERATURE) + _UNIFORM_PART * plausible / plausible.sum()
            self.moves.append(weighted_redraw(element, edges, weights))


def _around_peaks(chain: Chain, element: int) -> Floats:
    """Values that crowd around the prior's peaks, if it has several, as when zero-inflated."""
    here = chain.current[element]
    values = _around(np.array([here, 0.0]))
    prior = prior_along(chain, element, values - here)
    rims = np.minimum(np.maximum.accumulate(prior), np.maximum.accumulate(prior[::-1])[::-1])
    # A narrow peak far away shows only as a rise between two of these values, however low.
    if not (rims > prior + _VALLEY).any():
        return values[:0]
    for _ in range(_REFINEMENTS):  # Each pass brings every peak several times nearer.
        padded = np.pad(prior, 1, constant_values=-np.inf)
        peaks = values[(prior > padded[:-2]) & (prior >= padded[2:])]
        peaks = peaks[np.argsort(-prior[np.searchsorted(values, peaks)])[:_MOST_PEAKS]]
        if np.isin([peaks - 1, peaks + 1, peaks + 2], values).all():
            break
        values = _around(peaks)
        prior = prior_along(chain, element, values - here)
    return values


def _around(centres: Floats) -> Floats:
    return np.unique(centres[:, None] + np.concatenate([-_STRIDES, [0], _STRIDES]))
