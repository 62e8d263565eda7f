"""The coordinates that a mixture may be fitted in. The one that fits best is used."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_mhext.approximation.projection_pursuit import align_bends
from pymc_mhext.approximation.sample import Sample
from pymc_mhext.arrays import Floats, Integers, Matrix
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.moves.linear import linear
from pymc_mhext.moves.natural_scale import natural_scales
from pymc_mhext.moves.reparameterised import Coordinates, reparameterised

_MOST_ROTATED = 32  # Elements. The transport map has no polynomials beyond that.


@dataclass(frozen=True, eq=False)
class Chart:
    """Some of a chain's elements, after some changes of coordinates. With none, as they are."""

    chain: Chain
    elements: Integers
    name: str = ""
    layers: tuple[Coordinates, ...] = ()
    rotated: bool = False

    @property
    def description(self) -> str:
        return f"{'rotated' * self.rotated} {self.name}".strip()

    def project(self, points: Matrix) -> tuple[Matrix, Floats]:
        """Rows of all the step's elements in this chart, and the log Jacobian of that map."""
        states, total = self.chain.complete(points), np.zeros(len(points))
        for layer in self.layers:
            states, log_jacobians = layer.from_states(states)
            total += log_jacobians
        return states[:, self.elements], total

    def sample(self, sample: Sample) -> tuple[Sample, float]:
        """The sample in this chart, and its mean log Jacobian."""
        points, log_jacobians = self.project(sample.points)
        logps = None if sample.logps is None else sample.logps - log_jacobians
        if (integers := self.chain.layout.integers[self.elements]).any():
            # The proposal rounds its draws, so an integer stands for its whole cell.
            points += integers * np.random.default_rng(0).uniform(-0.5, 0.5, points.shape)
            logps = None
        return replace(sample, points=points, logps=logps), float(sample.weights @ log_jacobians)

    def wrap(self, move: Move) -> Move:
        """A move of the state, from one of the chart's elements."""
        for layer in reversed(self.layers):
            move = reparameterised(move, layer)
        return move

    def aligned(self, sample: Sample) -> Chart | None:
        """This chart, rotated afresh so that any bends in the sample follow its axes."""
        plain = replace(self, layers=self.layers[: len(self.layers) - self.rotated], rotated=False)
        layout, elements = self.chain.layout, self.elements
        if (
            not 1 < len(elements) <= _MOST_ROTATED
            or (layout.integers | layout.angles)[elements].any()
        ):
            return None
        bends = align_bends(plain.project(sample.points)[0], sample.weights, sample.ess)
        if bends is None:
            return None
        turn = linear(elements, *bends, len(self.chain.current))
        return replace(plain, layers=(*plain.layers, turn), rotated=True)


class Atlas:
    """A chain's charts. Those that need compiling are made only when they are first wanted."""

    def __init__(self, chain: Chain, elements: Integers, non_centred: Coordinates | None) -> None:
        self.plain = Chart(chain, elements)
        self._non_centred = []
        # A sample does not hold the other variables, on which these coordinates may depend.
        if non_centred and chain.layout.covers_model and len(elements) == chain.layout.size:
            self._non_centred = [Chart(chain, elements, "non-centred", (non_centred,))]

    def alternatives(self, poor_fit: bool) -> Iterator[Chart]:
        """A funnel's neck can hide from a fit that looks good, so non-centring is always tried."""
        yield from self._non_centred
        if poor_fit or self._non_centred:
            yield self.plain
        if poor_fit:
            yield from self._natural

    @cached_property
    def _natural(self) -> list[Chart]:
        chain = self.plain.chain
        scales = natural_scales(chain.layout, chain.current) if chain.layout.exponents.any() else []
        return [replace(self.plain, name="natural", layers=(scale,)) for scale in scales]
