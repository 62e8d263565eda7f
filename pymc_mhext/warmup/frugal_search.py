"""The search where calls are costly: many draws, at one call each, choose the starts of few climbs.

A draw is climbed from if it is high and far from any higher one (nearest-better clustering: Preuss,
2010), or if it stands out by being higher than the known modes' quadratics would have it.
"""

import numpy as np
from scipy.spatial.distance import cdist

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.stats import Unsettled
from pymc_mhext.warmup.search import UNSEEN_MASS, ModeSearch, heavy_modes
from pymc_mhext.warmup.starts import Starts

_FIRST_DRAWS, _LATER_DRAWS, _SWAPS = 320, 112, 24  # For each batch of climbs.
_BATCH, _FEWEST = 6, 2  # Climbs.
_MOST_BATCHES = 14  # They grow, to about 200 climbs in all.
_HIGH = 0.7  # The quantile above which draws are clustered.
_OUTLIER = 2.0  # In standard deviations of the log surprise,
_LEAST_SURPRISE = 0.1  # which is zero where a quadratic is exact.
# The search ends when the modes have been reached this often, and as often again for each one. A
# mode that is as easy to reach would have shown by then. On a rugged density few climbs reach any,
_HITS, _CLIMBS_A_HIT = 5, 3  # so this many climbs count as one that did.
_CLIMBS_A_PAIR = 1.7  # Of summits, high or low. Where many have shown, many more may hide.
_RIDGE = 3.0  # In log density. A climb that stalled this near the best is on the best one's ridge.


def suits_frugal_search(chain: Chain) -> bool:
    """Whether calls are costly, and every element can be climbed."""
    return chain.target.calls_python and not chain.layout.integers.any()


class FrugalSearch(ModeSearch):
    """A search that climbs in small batches, until one finds nothing new."""

    frugal = True

    def _climb_from_elsewhere(self, starts: Starts) -> Unsettled:
        points, logps = np.empty((0, self._chain.layout.size)), np.empty(0)
        unused, last = np.empty(0, dtype=bool), None
        for batch in range(_MOST_BATCHES):
            count = max(_FEWEST, int(self._scale * _BATCH), self._climbs // 4)
            more, their_logps, _ = self._draw(
                starts, _LATER_DRAWS if batch else _FIRST_DRAWS, count
            )
            if self._modes.found:
                swapped = starts.swapped(
                    np.array([m.point for m in heavy_modes(self._modes.found)]), _SWAPS
                )
                more = np.vstack([more, swapped])
                their_logps = np.append(their_logps, self._density(swapped))
            points, logps = np.vstack([points, more]), np.append(logps, their_logps)
            unused = np.append(unused, their_logps > -np.inf)
            surprising = [k for k in self._surprising(points, logps) if unused[k]]
            isolated = [k for k in self._isolated(points, logps) if unused[k]]
            chosen = list(dict.fromkeys([*surprising[: count // 2], *isolated]))[:count]
            unused[chosen] = False
            self._climb(points[chosen], logps[chosen])

            (distinct, unseen_mass), found = self._count_modes(), self._modes.found
            heavy = heavy_modes(found)
            self._chain.progress.update(modes=(distinct := min(distinct, len(heavy))))
            hits = max(sum(mode.hits for mode in heavy), self._climbs / _CLIMBS_A_HIT)
            known = distinct, found[:1]
            enough = hits >= self._scale * _HITS * (1 + distinct) and unseen_mass <= UNSEEN_MASS
            summits = sum(m.converged or m.logp < found[0].logp - _RIDGE for m in found)
            enough &= self._climbs >= self._scale * _CLIMBS_A_PAIR * summits * (summits + 1)
            if not chosen or (enough and known == last):
                break
            last = known
        return Unsettled.MODES_LEFT if unseen_mass > UNSEEN_MASS else Unsettled(0)

    def _isolated(self, points: Floats, logps: Floats) -> Integers:
        """The high rows, first those that are furthest from anything higher."""
        if not (finite := logps > -np.inf).any():
            return np.flatnonzero(finite)
        high = np.flatnonzero(logps >= np.quantile(logps[finite], _HIGH))
        high, found = high[np.argsort(-logps[high])], self._modes.found
        every = np.vstack([points, *(mode.point for mode in found)])[:, self._elements]
        levels = np.append(logps, [mode.logp for mode in found])
        places = every.argsort(axis=0).argsort(axis=0)  # Ranks make any prior a uniform box.
        distances = np.where(levels > logps[high, None], cdist(places[high], places), np.inf)
        # Of two that are as far, the higher is the nearer to a summit.
        preference = np.arange(1, 1 + len(high)) ** (-0.5 / len(self._elements))
        return high[np.argsort(-distances.min(axis=1) * preference, kind="stable")]

    def _surprising(self, points: Floats, logps: Floats) -> Integers:
        """The rows that lie much higher than the modes' quadratics say, the most so first."""
        rows = np.flatnonzero(logps > -np.inf)
        if not (self._modes.found and len(rows)):
            return rows[:0]
        surprises = np.log(self._modes.surprise(points[rows], logps[rows], self._uniform))
        low, middle = np.quantile(surprises, [0.16, 0.5])
        least = max(middle + _OUTLIER * (middle - low), _LEAST_SURPRISE)
        return rows[np.argsort(-surprises)[: np.count_nonzero(surprises > least)]]
