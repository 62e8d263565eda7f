"""The density as a search sees it: within a budget of calls, and a trust region."""

import numpy as np

from pymc_mhext.approximation.bfgs import OutOfCalls
from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.chain import Chain

# How far a log or a logit may go unforced, and a flat variable that may be one. Some densities have
# false summits further out that are rounding error, as a Student-t's at 1e16 degrees of freedom.
_RADIUS, _FLAT_RADIUS = 12.0, 27.0
# A simulator may hang or fail where the log prior has fallen by more than these.
_PRIOR_DROP, _PRIOR_DROP_AN_ELEMENT = 50.0, 2.0
_WITH_INTEGERS = 100  # Another value of an integer can leave the rest far out in their priors.


class BudgetedObjective:
    """The log density around a chain's state, which is the ``origin``."""

    def __init__(self, chain: Chain, calls: float, moves_integers: bool) -> None:
        self._chain, self._limit = chain, chain.calls + calls
        self.origin = chain.current[: chain.layout.size].copy()
        self._radii = np.where(chain.layout.exponents, _RADIUS, np.inf)
        [self._origin_prior] = chain.target.log_prior(chain.current[None])
        self._best = chain.log_density
        self._deepest_drop = _PRIOR_DROP + _PRIOR_DROP_AN_ELEMENT * chain.layout.size
        self._deepest_drop *= _WITH_INTEGERS if moves_integers else 1

    def __call__(self, points: Floats) -> Floats:
        """The log density of each row, or -inf where it is not finite or not allowed."""
        chain, logps = self._chain, np.full(len(points), -np.inf)
        if chain.calls + len(points) > self._limit:
            raise OutOfCalls
        usable, drops = (abs(points - self.origin) < self._radii).all(axis=1), np.zeros(len(points))
        if chain.target.calls_python:
            drops = self._origin_prior - chain.target.log_prior(chain.complete(points))
            usable &= drops < self._deepest_drop
        logps[usable] = chain.logps(points[usable])
        if logps.max(initial=-np.inf) > self._best:  # The data may overrule the prior.
            self._best = logps.max()
            self._deepest_drop = max(self._deepest_drop, 3 * drops[logps.argmax()])
        return logps

    @property
    def spare_calls(self) -> int:
        return int(min(self._limit - self._chain.calls, 2**62))

    def bound(self, flat: Integers, mode: Floats, spread: Floats) -> None:
        """Any of these flat elements whose mode is near and narrow may well be a logarithm too."""
        reach = abs(mode - self.origin)[flat] + 4 * spread
        self._radii[flat[reach < _RADIUS]] = _FLAT_RADIUS

    def relax_bounds(self, point: Floats) -> bool:
        """Free the elements that press against their bounds at a point. Returns whether any did."""
        pressed: Flags = abs(point - self.origin) > self._radii - 1
        self._radii[pressed] = np.inf
        return bool(pressed.any())
