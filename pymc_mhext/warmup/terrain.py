"""The density as a search sees it: within a budget of calls, and walled off from absurd values."""

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.chain import Chain

# How far a log or a logit may go unforced. Some densities have false summits further out that are
# only rounding error, as a Student-t's has at 1e16 degrees of freedom.
_LEASH, _LONG_LEASH = 12.0, 27.0


class OutOfCalls(Exception):
    """The search has spent its budget."""


class Terrain:
    """The logps of points around a chain's state, which is the ``origin``."""

    def __init__(self, chain: Chain, calls: float, moves_integers: bool) -> None:
        self._chain, self._limit = chain, chain.calls + calls
        self.origin = chain.current[: chain.layout.size].copy()
        self._leash = np.where(chain.layout.exponents, _LEASH, np.inf)
        [self._origin_prior] = chain.target.log_prior(chain.current[None])
        self._record = chain.log_density
        # Another value of an integer can leave the rest far out in their priors.
        self._deepest_drop = (50.0 + 2 * chain.layout.size) * (100 if moves_integers else 1)

    def __call__(self, points: Floats) -> Floats:
        """The log density of each row, or -inf where it is not finite or not allowed."""
        chain, logps = self._chain, np.full(len(points), -np.inf)
        if chain.calls + len(points) > self._limit:
            raise OutOfCalls
        usable, drops = (abs(points - self.origin) < self._leash).all(axis=1), np.zeros(len(points))
        if chain.target.calls_python:
            # A simulator may hang or fail at values that the prior all but rules out.
            drops = self._origin_prior - chain.target.log_prior(chain.complete(points))
            usable &= drops < self._deepest_drop
        logps[usable] = chain.evaluate(points[usable]).sum(axis=1)
        logps[~np.isfinite(logps)] = -np.inf
        if logps.max(initial=-np.inf) > self._record:  # The data may overrule the prior.
            self._record = logps.max()
            self._deepest_drop = max(self._deepest_drop, 3 * drops[logps.argmax()])
        return logps

    def leash(self, elements: Integers, mode: Floats, spread: Floats) -> None:
        """Any of these flat elements whose mode is near and narrow may well be a logarithm too."""
        reach = abs(mode - self.origin)[elements] + 4 * spread
        self._leash[elements[reach < _LEASH]] = _LONG_LEASH

    def slip_leash(self, point: Floats) -> bool:
        """Free the elements that press against their leash at a point. Returns whether any did."""
        pressed: Flags = abs(point - self.origin) > self._leash - 1
        self._leash[pressed] = np.inf
        return bool(pressed.any())
