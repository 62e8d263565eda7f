"""Climbing from starts to the modes that they lead to, each with its Laplace approximation.

A climb ends as soon as a known mode accounts for it: by that mode's quadratic, or by the
hill-valley test (Ursem, 1999), which finds no valley on the straight way there.
"""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.special import expit, log_expit

from pymc_mhext.approximation.bfgs import (
    BatchedBFGS,
    Density,
    OutOfCalls,
    integer_coordinate_search,
)
from pymc_mhext.approximation.mixture import cholesky_from_qr
from pymc_mhext.arrays import Flags, Floats, Integers

NEGLIGIBLE = 12.0  # In log mass. Laplace's estimate of a mode's mass can be well off.
RIVAL = 100.0  # In log density: how far below the best a climb may end and still matter.
_MOST_ITERATIONS = 150
_EARLY_ITERATIONS = 6  # Before counts move, which would otherwise all return to one mode.
# Iterations. After two, a climber is well inside its own basin.
_TESTED_AT = (2, 5, 10, 20, 40, 80)
# Of the way to a mode. A valley is mostly near at hand.
_FRACTIONS = np.array([0.1, 0.3, 0.55, 0.8])
_VALLEY = 0.5  # The least fall in log density that counts as one.
_PATIENCE = 30  # A climb is hopeless if so many more steps like its last few would not catch up.
_LARGEST_HESSIAN, _HESSIAN_TRIES = 60, 3
_CHECKED_AT = (2.0, 4.0)  # Standard deviations. At the second, a quadratic falls 4 times as far,
_STEEPEST = 7.0  # and a fourth power 16 times.
_MOST_KNOWN = 256
_NUMBERS_AT_ONCE = 2**17


@dataclass(eq=False)
class Mode:
    """A summit, and the normal distribution that matches the density around it."""

    point: Floats  # All of the step's elements.
    logp: float
    chol: Floats  # Over the searched elements only.
    noise: float = 0.0  # The standard deviation of `logp`.
    converged: bool = False  # Or else the climb may only have stalled, as on a thin ridge.
    hits: int = 1  # The climbs that led to it.

    @cached_property
    def log_mass(self) -> float:
        return self.logp + float(np.log(np.diag(self.chol)).sum())

    @cached_property
    def spread(self) -> Floats:
        return np.linalg.norm(self.chol, axis=1)

    @cached_property
    def inverse_chol(self) -> Floats:
        return dtrtri(self.chol, lower=1)[0]


class Modes:
    """The modes of a density over some ``elements``, which are about ``scales`` wide.

    ``integers`` marks the elements that are held at their starts, unless they are in ``counts``.
    ``frugal`` climbs take forward differences, and are given up sooner.
    A summit gets its whole Hessian if it is within ``depth`` of the best in log density.
    """

    def __init__(
        self,
        density: Density,
        elements: Integers,
        scales: Floats,
        integers: Flags,
        counts: Integers,
        noisy: bool,
        depth: float,
        frugal: bool = False,
    ) -> None:
        self._frugal = frugal
        self._density, self._elements, self._scales, self._noisy = density, elements, scales, noisy
        self._continuous, self._integers = (
            elements[~integers[elements]],
            elements[integers[elements]],
        )
        self._depth = depth
        self._counts = np.intersect1d(counts, elements)
        self.found: list[Mode] = []  # Heaviest first.
        self.unfinished: list[Mode] = []  # The best places on climbs that reached no summit.

    def climb(self, points: Floats, logps: Floats) -> None:
        """Climb from each row, and note where it led."""
        basis = np.diag(self._scales)[self._continuous]
        if len(self.found) == 1 and not len(self._integers):
            basis[:, self._elements] = self.found[0].chol.T  # Its correlations save much climbing.
        if len(self._counts):
            early = BatchedBFGS(self._density, points, logps, basis, self._noisy)
            who = np.arange(len(points) if len(basis) else 0)
            for _ in range(_EARLY_ITERATIONS):
                who = who[early.advance(who)] if len(who) else who
            integer_coordinate_search(self._density, points, logps, self._counts, self._scales)
        climbers = BatchedBFGS(self._density, points, logps, basis, self._noisy, self._frugal)
        try:
            self._ascend(climbers, np.arange(len(points)))
        except OutOfCalls:
            self.unfinished.append(self._mode_of(climbers, int(climbers.logps.argmax())))
            raise

    def surprise(self, points: Floats, logps: Floats, uniform: Flags) -> Floats:
        """How far each row is from the nearest mode, for how little the density has fallen.

        The ``uniform`` elements are logits, and a likelihood is likelier quadratic without them.
        """
        modes = [self._without_logits(mode, uniform) for mode in self.found]
        points, log_slopes = _undo_logits(points, uniform)
        expected, nearest = self._nearest(points, modes)
        drops = np.array([mode.logp for mode in modes])[nearest] - logps + log_slopes.sum(axis=1)
        dim = len(self._elements)
        return (expected + dim) / (np.maximum(drops, 0) + dim)

    def _without_logits(self, mode: Mode, uniform: Flags) -> Mode:
        point, log_slopes = _undo_logits(mode.point, uniform)
        chol = np.exp(log_slopes)[self._elements, None] * mode.chol
        return Mode(point, mode.logp - log_slopes.sum(), chol)

    def _ascend(self, climbers: BatchedBFGS, who: Integers) -> None:
        dim = len(self._continuous)
        best_mass, last_mass = np.full((2, len(climbers.points)), -np.inf)
        kept = deepcopy(climbers, {id(self._density): self._density})
        margin, patience = (NEGLIGIBLE + dim, _PATIENCE / 2) if self._frugal else (RIVAL, _PATIENCE)
        pace = np.full(len(climbers.points), np.inf)
        for iteration in range(1, 1 + min(40 + 4 * dim, _MOST_ITERATIONS) if dim else 0):
            points, logps = climbers.points[who], climbers.logps[who]
            going = climbers.advance(who)
            gain = climbers.logps[who] - logps
            pace[who] = np.maximum(gain, pace[who] / 2) if iteration > 1 else gain

            # Down a funnel's neck the density rises and rises, while the mass around it falls.
            # One measurement of the volume can be far too large, but seldom two in a row.
            mass = logps + climbers.log_volumes[who]
            steady = np.minimum(mass, last_mass[who]) if iteration > 1 else mass - dim
            gained, last_mass[who] = steady > best_mass[who], mass
            improved = who[gained]
            best_mass[improved], kept.bases[improved] = steady[gained], climbers.bases[improved]
            kept.points[improved], kept.logps[improved] = points[gained], logps[gained]
            risen = logps > kept.logps[who] + 20 + 2 * dim
            fallen = mass < best_mass[who] - np.where(going & ~risen, 60 + dim, 6 + dim / 4)
            self.unfinished += [self._mode_of(kept, climber) for climber in who[fallen]]

            self._settle(climbers, who[~going & ~fallen])
            who = who[going & ~fallen]
            if self.found:
                deficit = self.found[0].logp - margin - climbers.logps[who]
                who = who[(deficit < patience * pace[who]) | (iteration < _TESTED_AT[1])]
            who = self._unexplained(climbers, who, self.found, iteration in _TESTED_AT)
            if not len(who):
                return
        self._settle(climbers, who)

    def _settle(self, climbers: BatchedBFGS, who: Integers) -> None:
        """Make a mode of each place where these climbers stopped, unless it is a known one's."""
        who = self._unexplained(climbers, who[np.argsort(-climbers.logps[who])], self.found, True)
        while len(who):
            mode = self._laplace(climbers, who[0])
            if len(self._unexplained(climbers, who[:1], self.found, False)):
                self.found = sorted([*self.found, mode], key=lambda m: -m.log_mass)[:_MOST_KNOWN]
            who = self._unexplained(climbers, who[1:], [mode], True)

    def _laplace(self, climbers: BatchedBFGS, climber: int) -> Mode:
        """The mode that a climber has reached, with its whole Hessian if it may matter."""
        mode, who = self._mode_of(climbers, climber), np.array([climber])
        if self.found and mode.logp < self.found[0].logp - self._depth:
            return mode
        for _ in range(_HESSIAN_TRIES if 1 < len(self._continuous) <= _LARGEST_HESSIAN else 0):
            if climbers.fit_curvature(climber):
                break
            # The climb had not seen some long direction, along which it can now go on.
            for _ in range(_TESTED_AT[2]):
                if not climbers.advance(who)[0]:
                    break
        refined = self._mode_of(climbers, climber)
        # On a thin curved ridge, straight probes make any point look like a summit. Further out
        # they then fall as a fourth power.
        near, far = (climbers.falls(climber, distance) for distance in _CHECKED_AT)
        slack = 4 * refined.noise
        refined.converged = bool(((near > -slack) & (far < _STEEPEST * (near + slack))).all())
        if refined.log_mass > mode.log_mass - NEGLIGIBLE:
            return refined
        return mode

    def _unexplained(
        self, climbers: BatchedBFGS, who: Integers, modes: list[Mode], test_valleys: bool
    ) -> Integers:
        """The climbers that belong to none of these modes. The rest count as their hits."""
        if not (modes and len(who)):
            return who
        points, logps = climbers.points[who], climbers.logps[who]
        expected, nearest = self._nearest(points, modes)
        summits, tops, noises = (
            np.array([getattr(modes[k], name) for k in nearest])
            for name in ("point", "logp", "noise")
        )
        slack = _VALLEY + 4 * np.maximum(noises, climbers.noise[who])
        near = expected < 4 + 3 * len(self._elements)
        joined = near & (abs(tops - logps - expected) < slack + 0.4 * expected)
        same_integers = (points == summits)[:, self._integers].all(axis=1)
        rows = np.flatnonzero(~joined & same_integers & (logps < tops + slack) & test_valleys)
        if len(rows):
            between = points[rows] + _FRACTIONS[:, None, None] * (summits - points)[rows]
            way = self._density(between.reshape(-1, points.shape[1])).reshape(len(_FRACTIONS), -1)
            highest = np.maximum.accumulate(np.vstack([logps[rows], way]))
            joined[rows] = (np.vstack([way, tops[rows]]) > highest - slack[rows]).all(axis=0)
        for k in nearest[joined]:
            modes[k].hits += 1
        return who[~joined]

    def _nearest(self, points: Floats, modes: list[Mode]) -> tuple[Floats, Integers]:
        """For each row, the least fall in log density that a mode's quadratic gives, and whose."""
        points, falls = points[:, self._elements], np.empty((len(modes), len(points)))
        summits = np.array([mode.point for mode in modes])[:, None, self._elements]
        inverses = np.array([mode.inverse_chol for mode in modes]).mT
        for first in range(0, len(modes), count := max(1, _NUMBERS_AT_ONCE // points.size)):
            some = slice(first, first + count)
            white = (points - summits[some]) @ inverses[some]
            falls[some] = np.einsum("knd,knd->kn", white, white) / 2
        falls[np.isnan(falls)] = np.inf
        return falls.min(axis=0), falls.argmin(axis=0)

    def _mode_of(self, climbers: BatchedBFGS, climber: int) -> Mode:
        directions = np.vstack([climbers.bases[climber], np.diag(self._scales)[self._integers]])
        chol = cholesky_from_qr(directions[:, self._elements])
        point, noise = climbers.points[climber].copy(), climbers.noise[climber]
        return Mode(point, climbers.logps[climber], chol, noise)


def _undo_logits(points: Floats, logits: Flags) -> tuple[Floats, Floats]:
    """The points with these elements between zero and one, and the log slope of each element."""
    points, log_slopes, own = points.copy(), np.zeros(points.shape), points[..., logits]
    points[..., logits], log_slopes[..., logits] = expit(own), 2 * log_expit(own) - own
    return points, log_slopes
