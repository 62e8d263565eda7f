"""The ends of each element's profile-likelihood interval, found by a climb within a barrier.

Draws seldom reach the thin end of a ridge, but a climb follows it for as long as it stays high.
"""

from typing import NamedTuple

import numpy as np

from pymc_mhext.approximation.bfgs import BatchedBFGS, Density
from pymc_mhext.arrays import Flags, Floats, Integers, Matrices, Matrix

# A logarithmic barrier keeps a climber on the crest. With these, a normal's interval ends at 3.5
# standard deviations, which is 6 down in log density.
_DEEPEST, _BARRIER = 12.0, 1.7
_EAGERNESS = 4.0  # Scales the gains, or on a bend a climber would think that it had arrived.
_ITERATIONS = 40
_FIRST_BASIS = 0.3  # Of the cloud's own, since a ridge is thinner than its outline.


class Ends(NamedTuple):
    """Points, each of which is to go far along its slope, and not far below its top."""

    points: Matrix
    bases: Matrices  # Rows that span about a standard deviation around each.
    slopes: Matrix
    tops: Floats

    def where(self, rows: Flags | Integers) -> Ends:
        return Ends(*(array[rows] for array in self))

    def gains(self, points: Matrix, logps: Floats) -> Floats:
        """What each would gain at a point, in standard deviations."""
        barriers = _BARRIER * np.log(np.clip(1 - (self.tops - logps) / _DEEPEST, 0.0, 1.0))
        return np.fmax(((points - self.points) * self.slopes).sum(axis=-1) + barriers, -np.inf)

    def around(self, count: int, rng: np.random.Generator) -> Matrix:
        """The first ends themselves, and then points near each in turn, which show the way on."""
        turns, rows = np.divmod(np.arange(count), len(self.points))
        noise = rng.standard_normal((count, self.points.shape[1])) * (turns[:, None] > 0)
        return self.points[rows] + np.einsum("ni,nij->nj", noise, self.bases[rows])

    def climb(self, density: Density) -> tuple[Ends, Floats]:
        """Where they lead on a density, and how much each has gained."""

        def objective(rows: Matrix) -> Floats:
            """The last column, which no climb changes, says which end a row is."""
            points = np.ascontiguousarray(rows[:, :-1])
            return _EAGERNESS * self.where(rows[:, -1].astype(int)).gains(points, density(points))

        who, bases = np.arange(len(self.points)), np.pad(self.bases, [(0, 0), (0, 0), (0, 1)])
        first = objective(rows := np.column_stack([self.points, who]))
        climbers = BatchedBFGS(objective, rows, first.copy(), bases[0], noisy=False)
        climbers.bases[:] = bases
        for _ in range(_ITERATIONS):
            who = who[climbers.advance(who)] if len(who) else who
        bases = climbers.bases[..., :-1] * np.sqrt(_EAGERNESS)
        ends = self._replace(points=climbers.points[:, :-1].copy(), bases=bases)
        return ends, (climbers.logps - first) / _EAGERNESS


def known_ends(cloud: Matrix, logps: Floats) -> Ends:
    """The best of some points around one mode, for both ends of each element."""
    dim = cloud.shape[1]
    high = cloud[np.argsort(-logps)[: max(len(cloud) // 2, dim + 1)]]
    basis = _FIRST_BASIS * np.linalg.cholesky(np.atleast_2d(np.cov(high.T))).T
    slopes = np.vstack([np.eye(dim), -np.eye(dim)]) / high.std(axis=0)
    ends = Ends(high[0], np.tile(basis, (2 * dim, 1, 1)), slopes, np.full(2 * dim, logps.max()))
    return ends._replace(points=cloud[ends.gains(cloud[:, None], logps[:, None]).argmax(axis=0)])
