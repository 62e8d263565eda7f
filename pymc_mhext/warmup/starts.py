"""Starts for a search, from the whole prior and beyond it. They cost no likelihood call."""

from functools import cached_property
from itertools import combinations

import numpy as np

from pymc_mhext.arrays import Floats, Integers, Table
from pymc_mhext.chain import Chain

_NEARBY_INTEGERS = np.arange(-2048.0, 2049)
_OCTAVES = 30  # A prior is scanned from 1e-9 to 1e9 on each side of its centre,
_FINE_SCAN = 30  # at two points an octave for up to this many elements, and else at one.
_DEEPEST = 40.0  # A fall in log prior. Beyond it lies no start.
_FALLS = 3.0  # A prior that has not fallen by this at the end of the scan is flat.
_POWER_TAIL = 30.0  # How much further the deepest fall lies. An exponential tail's is 13 times.
_ABSURD_LOG = 20.0
# The prior is raised to one over each of these in turn. Data can put a mode where the prior is low.
_TEMPERATURES = np.array([1.0, 0.25, 1.0, 2.0, 0.1, 4.0, 0.5, 9.0])
# The draws at this temperature are pulled towards the best mode, this far.
_NEARER, _NEAREST = 2, 0.03
GROUPS = len(_TEMPERATURES)  # Rows this far apart are drawn alike.
_MOST_EXCHANGED = 10  # More elements, or a longer axis, are seldom exchangeable components.
_FLAT_RADII, _LOG_RADIUS = (0.3, 30.0), 3.0  # Where the prior never falls, and for a log there.


def prior_along(chain: Chain, element: int, offsets: Floats, state: Floats | None = None) -> Floats:
    """The log prior as one element of a state, by default the chain's, is offset."""
    states = np.tile(chain.current if state is None else state, (len(offsets), 1))
    states[:, element] += offsets
    prior = chain.target.log_prior(states)
    return np.where(prior < np.inf, prior, -np.inf)


def bounded_values(chain: Chain, element: int) -> Floats:
    """The values that an integer can take, or none if they go on and on."""
    possible = prior_along(chain, element, _NEARBY_INTEGERS) > -np.inf
    return chain.current[element] + _NEARBY_INTEGERS[possible & ~possible[[0, -1]].any()]


class Starts:
    """Draws of some elements, each from its own tempered prior, read off a scan along its axis."""

    def __init__(self, chain: Chain, elements: Integers) -> None:
        self._chain, self._elements, layout = chain, elements, chain.layout
        state = chain.current.copy()
        state[elements] = layout.states_from_values(layout.default_values[None])[0, elements]
        if not chain.target.log_prior(state[None])[0] > -np.inf:
            state = chain.current.copy()
        self.centre = state[: layout.size]

        octaves = np.arange(-_OCTAVES, _OCTAVES, 0.5 if len(elements) <= _FINE_SCAN else 1.0)
        offsets = np.concatenate([-(2 ** octaves[::-1]), 2**octaves])
        self._edges = np.concatenate([offsets[:1], (offsets[1:] + offsets[:-1]) / 2, offsets[-1:]])
        drops = np.array([prior_along(chain, element, offsets, state) for element in elements])
        drops = drops.max(axis=1, keepdims=True) - drops
        # A hierarchy's scale looks flat too, since with its members held still it only rises.
        rising = layout.exponents[elements] & (abs(offsets[drops.argmin(axis=1)]) > _ABSURD_LOG)
        self.flat = rising | ~(drops[:, [0, -1]] > _FALLS).all(axis=1)
        self._drops = np.where(drops < _DEEPEST, drops, np.inf)
        near, far = ((abs(offsets) * (drops < depth)).max(axis=1) for depth in (_FALLS, _DEEPEST))
        self.heavy_tailed = bool(((far > _POWER_TAIL * near) & ~self.flat).any())
        # Where the choices are bounded, the starts cover them evenly.
        integers = elements[layout.integers[elements]]
        self.choices = {e: values for e in integers if len(values := bounded_values(chain, e))}
        circle = np.linspace(-np.pi, np.pi, 64)[1:-1]
        self.choices |= dict.fromkeys(elements[layout.angles[elements]], circle)

    def draw(self, count: int, best: Floats) -> Floats:
        """Rows of all the step's elements. The ``best`` point so far gives flat ones a scale."""
        rng, layout, elements = self._chain.rng, self._chain.layout, self._elements
        offsets = np.empty((count, len(elements)))
        log_widths = np.log(np.diff(self._edges))
        for column in np.flatnonzero(~self.flat):
            masses = np.exp(log_widths - self._drops[column] / _TEMPERATURES[:, None]).cumsum(
                axis=1
            )
            for first, total in enumerate(masses[:count]):
                rows = offsets[first::GROUPS, column]
                # A Latin hypercube, which is more even than random and quicker to look up.
                levels = (np.arange(len(rows)) + rng.random(len(rows))) * total[-1] / len(rows)
                rows[:] = rng.permutation(np.interp(levels, np.append(0, total), self._edges))
        flat = elements[self.flat]
        low, high = np.log(_FLAT_RADII)
        sizes = np.exp(rng.uniform(low, high, (count, 1)))
        radii = sizes * np.maximum(1, abs(best - self.centre)[flat])
        radii = np.minimum(radii, np.where(layout.exponents[flat], _LOG_RADIUS, np.inf))
        offsets[:, self.flat] = radii * rng.uniform(-1, 1, radii.shape)

        points = np.tile(self.centre, (count, 1))
        points[:, elements] += offsets
        nearer = points[_NEARER::GROUPS]
        nearer[:] = best + (nearer - best) * _NEAREST ** rng.random((len(nearer), 1))
        for element, values in self.choices.items():
            places = (rng.permutation(count) + rng.random()) / count
            points[:, element] = values[(places * len(values)).astype(int)]
        return np.where(layout.integers, np.rint(points), points)

    def near(self, modes: Floats, count: int) -> Floats:
        """Where symmetry puts other modes: opposite these, relabelled, or with elements changed."""
        rng, dim = self._chain.rng, len(self._elements)
        origins = modes[rng.integers(len(modes), size=count) * (rng.random(count) < 0.5)]
        others = np.where(
            rng.random((count, 1)) < 0.25, 2 * self.centre - origins, self.draw(count, modes[0])
        )
        changed = np.zeros(origins.shape, dtype=bool)
        for rows in np.arange(count), np.arange(0, count, 4):
            changed[rows, self._elements[rng.integers(dim, size=len(rows))]] = True
        relabelled = self.swapped(modes, count // 8)
        return np.vstack(
            [2 * self.centre - modes[:count], relabelled, np.where(changed, others, origins)]
        )

    def swapped(self, modes: Floats, count: int) -> Floats:
        """Up to ``count`` rows in which two parts of a model have traded places."""
        orders = self._exchanges
        pairs = self._chain.rng.permutation(len(modes) * len(orders))[:count]
        return np.take_along_axis(modes[pairs % len(modes)], orders[pairs // len(modes)], axis=1)

    @cached_property
    def _exchanges(self) -> Table:
        """Orders that exchange two elements, or two indices along every axis of some length."""
        layout, orders = self._chain.layout, []
        real = self._elements[~layout.integers[self._elements]]
        slots = [
            slot for slot in layout.slots if np.isin(range(slot.start, slot.span.stop), real).all()
        ]
        for first, second in combinations(real[:_MOST_EXCHANGED], 2):
            orders.append(order := np.arange(layout.size))
            order[[first, second]] = second, first
        for length in sorted({n for slot in slots for n in slot.shape if n <= _MOST_EXCHANGED}):
            for pair in combinations(range(length), 2):
                orders.append(order := np.arange(layout.size))
                for slot in slots:
                    for axis in np.flatnonzero(np.equal(slot.shape, length)):
                        along = np.moveaxis(slot.view(order), axis, 0)
                        along[list(pair)] = along[list(pair[::-1])]
        return np.array(list(dict.fromkeys(map(tuple, orders))), np.int64).reshape(-1, layout.size)
