"""Where the prior allows a chain to go, and starts for a search that are spread over it."""

import numpy as np

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.chain import Chain

_OFFSETS = 2.0 ** np.arange(-24, 25)
_NEARBY_INTEGERS = np.arange(-2048.0, 2049)
# For each pair of starts in turn: its greatest distance, and how far it may go beyond the prior.
_REACHES = ((1.5, 1), (np.inf, 1), (0.5, 1), (np.inf, 3), (5, 1), (np.inf, 10), (1, 1), (60, 100))


def prior_along(chain: Chain, element: int, offsets: Floats) -> Floats:
    """The log prior as one element of the current state is offset. It costs no likelihood call."""
    states = np.tile(chain.current, (len(offsets), 1))
    states[:, element] += offsets
    prior = chain.target.log_prior(states)
    return np.where(np.isnan(prior), -np.inf, prior)


def bounded_values(chain: Chain, element: int) -> Floats:
    """The values that an integer can take, or none if they go on and on."""
    possible = prior_along(chain, element, _NEARBY_INTEGERS) > -np.inf
    return chain.current[element] + _NEARBY_INTEGERS[possible & ~possible[[0, -1]].any()]


class Starts:
    """A supply of points around the chain's state, which differ from it in these elements."""

    def __init__(self, chain: Chain, elements: Integers) -> None:
        self._chain, self._size, self.made = chain, len(elements), 0
        layout = chain.layout
        self.origin = chain.current[: layout.size].copy()
        self.extent = np.zeros((2, layout.size))  # How far down and up the prior stays high.
        for element in elements:
            prior = prior_along(chain, element, np.concatenate([-_OFFSETS, _OFFSETS]))
            reach = ((prior > prior.max() - 3).reshape(2, -1) * _OFFSETS).max(axis=1)
            self.extent[:, element] = np.where(reach == _OFFSETS[-1], np.inf, 1.4 * reach)
        integers = elements[layout.integers[elements]]
        self.extent[:, integers] = np.maximum(self.extent[:, integers], 4.0)
        # Where the choices are bounded, the starts cover them evenly.
        self.choices = {e: values for e in integers if len(values := bounded_values(chain, e))}
        circle = np.linspace(-np.pi, np.pi, 64)[1:-1]
        self.choices |= dict.fromkeys(elements[layout.angles[elements]], circle)

    def take(self, count: int) -> Floats:
        """Pairs on opposite sides of the origin, some near it and some beyond the prior's bulk."""
        rng, pairs = self._chain.rng, range(self.made // 2, (self.made + count) // 2)
        self.made += count
        reaches = np.array([_REACHES[pair % len(_REACHES)] for pair in pairs]).repeat(2, axis=0)
        radii = np.where(self._chain.layout.integers, np.inf, reaches[:, :1])
        stretches = reaches[:, 1:] ** self._size**-0.5
        halves = np.cbrt(rng.uniform(-1, 1, (len(pairs), 1, len(self.origin))))
        shares = (halves * [[1], [-1]]).reshape(count, -1)
        reach = np.where(shares < 0, self.extent[0], self.extent[1])
        reach = np.where(stretches > 1, stretches * self.extent.max(axis=0), reach)
        flat = np.where(np.isfinite(radii), radii, stretches * (2 + abs(self.origin)))
        points = self.origin + shares * np.where(np.isfinite(reach), np.minimum(reach, radii), flat)
        for element, values in self.choices.items():
            places = (rng.permutation(count) + rng.random()) / count
            points[:, element] = values[(places * len(values)).astype(int)]
        return points
