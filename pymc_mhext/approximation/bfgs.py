"""Climbing a log density with no gradient, from many starts at once.

This is BFGS in its conjugate-direction form. Each climber keeps a basis in which the density looks
like a standard normal, and takes its differences along that basis. So the steps suit any scale,
and are long enough to ignore a solver's rounding. SciPy's optimisers do neither, stop at a NaN,
and ask for one point at a time, which would leave an executor idle.
"""

from collections.abc import Callable

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers

type Density = Callable[[Floats], Floats]  # Of each row, with -inf wherever it is not finite.

_PROBE = 0.3  # In standard deviations.
_ROUNDING = 1e-12  # Relative to the log density. A probe must change it by more,
_OVER_NOISE = 16.0  # and by this many times its noise.
_PROBE_ATTEMPTS, _LINE_ATTEMPTS = 7, 14
_SUMMIT = 0.02  # A climber that expects to gain less than this has arrived.
_LONGEST = 1e15  # Of a direction. On a flat density it would grow for ever.
_CRAWL = 1e-4  # Of Newton's step. Any shorter, and the basis is begun afresh,
_RESTARTS = 3  # but only so often.
_GOOD_STEP = 0.05  # Of Newton's. A shorter step shows a basis too poor for forward differences,
_FORWARD_PROBE = 0.1  # whose probes are this much shorter.


class OutOfCalls(Exception):
    """A density raises this when its budget is spent."""


class BatchedBFGS:
    """Points that move uphill along the rows of their own bases.

    A ``frugal`` climber takes forward differences, at half the cost, for as long as they work.
    """

    def __init__(
        self,
        density: Density,
        points: Floats,
        logps: Floats,
        basis: Floats,
        noisy: bool,
        frugal: bool = False,
    ) -> None:
        self._frugal, self._forward = frugal and not noisy, np.zeros(len(points), dtype=bool)
        self._density, self.points, self.logps = density, points, logps
        self.bases = np.tile(basis, (len(points), 1, 1))
        self._first_basis, self._restarts = basis, np.zeros(len(points))
        self.log_volumes = np.zeros(len(points))  # Of each basis, relative to the first one.
        self._noisy, self.noise = noisy, np.zeros(len(points))  # The standard deviation of `logps`.
        # The last step and the gradients before it, in each climber's own basis.
        self._steps, self._gradients = np.zeros((2, *self.bases.shape[:2]))

    def advance(self, who: Integers) -> Flags:
        """Make one step for each of these climbers, and return which have further to go."""
        if self._noisy:
            self._measure_noise(who)
        forward = self._forward[who]
        gradients = self._measure(who)
        gradients = self._update_basis(who, gradients)
        promise = (gradients**2).sum(axis=1)
        # A narrow ridge promises little until a step or two have revealed its direction.
        summit = _SUMMIT + self.noise[who] * gradients.shape[1] / 4
        arrived = (promise + (self._steps[who] ** 2).sum(axis=1)) / 2 < summit
        lengths = np.zeros(len(who))
        lengths[~arrived] = self._search_line(who[~arrived], gradients[~arrived])
        self._steps[who], self._gradients[who] = lengths[:, None] * gradients, gradients
        # A basis that was learned far away can lead nowhere, though the slope is still steep.
        lost = (lengths < _CRAWL) & (promise > 1) & (self._restarts[who] < _RESTARTS) & ~forward
        self._restart(who[lost])
        self._forward[who] = self._frugal & (lengths > _GOOD_STEP) & (promise > 1)
        return (lengths > 0) | lost | forward

    def _measure_noise(self, who: Integers) -> None:
        """Evaluate afresh, which also undoes the luck of a value that won a line search."""
        values = self._density(np.tile(self.points[who], (3, 1))).reshape(3, -1)
        values = np.where(np.isfinite(values), values, self.logps[who])
        self.logps[who] = values.mean(axis=0)
        self.noise[who] = np.maximum(values.std(axis=0, ddof=1), self.noise[who] / 3)

    def _reach(self, who: Integers) -> Floats:
        least = np.maximum(_ROUNDING * abs(self.logps[who]), _OVER_NOISE * self.noise[who])
        return np.maximum(_PROBE, np.sqrt(least))

    def _restart(self, who: Integers) -> None:
        self.bases[who], self.log_volumes[who], self._steps[who] = self._first_basis, 0.0, 0.0
        self._restarts[who] += 1

    def fit_curvature(self, climber: int) -> bool:
        """Set a climber's basis from the whole Hessian. Returns whether that was near the old."""
        basis, here = self.bases[climber], self.points[climber]
        first, second = np.triu_indices(len(basis))
        [reach] = self._reach(np.array([climber]))
        offsets = reach * (basis[first] + basis[second]) / np.where(first == second, 2, 1)[:, None]
        up, down = self._rises(np.full(len(offsets), climber), here, offsets)
        curvatures = np.zeros((len(basis), len(basis)))
        curvatures[first, second] = curvatures[second, first] = -(up + down) / reach**2
        alone = np.diag(curvatures)
        hessian = np.nan_to_num((curvatures - alone - alone[:, None]) / 2, posinf=0, neginf=0)
        np.fill_diagonal(hessian, np.where(np.isfinite(alone), alone, 1.0))
        values, vectors = np.linalg.eigh(hessian)
        stretch = np.maximum(abs(values), 1e-3) ** -0.5
        self.bases[climber] = stretch[:, None] * vectors.T @ basis
        self.log_volumes[climber] += np.log(stretch).sum()
        self._steps[climber] = 0
        return bool(stretch.max(initial=0) < 3)

    def falls(self, climber: int, distance: float) -> Floats:
        """Along each of a climber's directions, the lesser fall on its two sides."""
        who = np.full(len(self.bases[climber]), climber)
        return -self._rises(who, self.points[climber], distance * self.bases[climber]).max(axis=0)

    def _rises(self, who: Integers, points: Floats, offsets: Floats) -> Floats:
        both = self._density(np.concatenate([points + offsets, points - offsets]))
        return both.reshape(2, -1) - self.logps[who]

    def _measure(self, who: Integers) -> Floats:
        """The slope along each direction, after scaling it to about one standard deviation."""
        gradients = np.zeros(self._steps[who].shape)
        if (forward := self._forward[who]).any():
            gradients[forward] = self._forward_slopes(who[forward])
        rows, columns = np.nonzero(~forward[:, None] | ~np.isfinite(gradients))
        shrunk = np.zeros(len(rows), dtype=bool)
        for _ in range(_PROBE_ATTEMPTS if len(rows) else 0):
            climbers = who[rows]
            directions = self.bases[climbers, columns]
            reach = self._reach(climbers)
            up, down = self._rises(climbers, self.points[climbers], reach[:, None] * directions)
            slope, curvature, too_wide, too_narrow = _read_probes(up, down, reach)
            too_narrow &= ~shrunk & (abs(directions).max(axis=1) < _LONGEST)
            most = np.clip(10 * reach / abs(slope), 1.0, 3.0)  # A long slope may end in a cliff.
            factor = np.clip(reach / np.sqrt(curvature), 0.01, np.where(too_narrow, 100.0, most))
            factor[(factor > 1) & (abs(directions).max(axis=1) > _LONGEST)] = 1.0

            self.bases[climbers, columns] = factor[:, None] * directions
            self._steps[climbers, columns] /= factor
            self._gradients[climbers, columns] *= factor
            np.add.at(self.log_volumes, climbers, np.log(factor))
            gradients[rows, columns] = np.where(too_wide, 0.0, factor * slope / reach)
            again = too_wide | too_narrow
            if not again.any():
                break
            rows, columns, shrunk = rows[again], columns[again], (shrunk | too_wide)[again]
        return gradients

    def _forward_slopes(self, who: Integers) -> Floats:
        """Corrected for the curvature that each basis expects."""
        reach = _FORWARD_PROBE * self._reach(who)[:, None]
        probes = self.points[who, None] + reach[..., None] * self.bases[who]
        logps = self._density(probes.reshape(-1, probes.shape[-1])).reshape(len(who), -1)
        return (logps - self.logps[who, None]) / reach + reach / 2

    def _update_basis(self, who: Integers, gradients: Floats) -> Floats:
        """Apply the BFGS update as a change of basis, and return the gradients in the new one."""
        step, change = self._steps[who], self._gradients[who] - gradients
        length, curvature = (step**2).sum(axis=1), (step * change).sum(axis=1)
        usable = (curvature > 1e-6 * length) & (curvature < 1e6 * length)
        length, curvature = (np.where(usable, value, 1.0)[:, None] for value in (length, curvature))
        pull = np.where(
            usable[:, None], step / np.sqrt(length * curvature) - change / curvature, 0.0
        )
        self.bases[who] += pull[:, :, None] * (step[:, None] @ self.bases[who])
        self.log_volumes[who] += np.log(length / curvature)[:, 0] / 2
        return gradients + pull * (step * gradients).sum(axis=1, keepdims=True)

    def _search_line(self, who: Integers, gradients: Floats) -> Floats:
        """Move uphill, and return each step's length as a multiple of Newton's."""
        origins, floors = self.points[who], self.logps[who]
        directions, promise = (
            (gradients[:, None] @ self.bases[who])[:, 0],
            (gradients**2).sum(axis=1),
        )
        taken, trial, rows = np.zeros(len(who)), np.ones(len(who)), np.arange(len(who))
        for _ in range(_LINE_ATTEMPTS):
            if not len(rows):
                break
            points = origins[rows] + trial[rows, None] * directions[rows]
            logps = self._density(points)
            better = logps > self.logps[who[rows]]
            self.points[who[rows[better]]] = points[better]
            self.logps[who[rows[better]]] = logps[better]
            taken[rows[better]] = trial[rows[better]]
            # The top of the parabola through what is known, as a multiple of this trial.
            kept = (logps - floors[rows]) / (trial[rows] * promise[rows])
            factor = np.clip(0.5 / np.maximum(1 - kept, 1e-9), 0.1, 5.0)
            short, long = kept > 0.6, kept < 0.1
            trial[rows] *= np.where(short, np.maximum(factor, 2.5), np.where(better, 0.3, factor))
            worthwhile = trial[rows] * promise[rows] > _SUMMIT / 10
            rows = rows[worthwhile & np.where(better, short | long, taken[rows] == 0)]
        return taken


def _read_probes(up: Floats, down: Floats, reach: Floats) -> tuple[Floats, Floats, Flags, Flags]:
    """First and second differences, and whether the probes were too far apart or too close."""
    slope, curvature = (up - down) / 2, abs(up + down)
    too_wide = curvature > 30 + 10 * reach**2 + abs(slope)
    too_narrow = np.maximum(abs(up), abs(down)) < 1e-3
    if (walled := ~np.isfinite(curvature)).any():
        # At the edge of the support, only the open side says anything.
        rise = np.maximum(up, down)
        slope = np.where(walled, np.maximum(rise, 0) * np.where(up > down, 1, -1), slope)
        curvature = np.where(walled, np.maximum(np.minimum(rise, 0) ** 2, _PROBE**2), curvature)
        too_wide = np.where(walled, rise < -30, too_wide)
    return slope, curvature, too_wide, too_narrow


def integer_coordinate_search(
    density: Density, points: Floats, logps: Floats, elements: Integers, widths: Floats
) -> None:
    """Move each integer element uphill in place, with steps that double and halve."""
    for element in elements:
        lengths = np.full(len(points), np.ceil(widths[element]))
        while len(rows := np.flatnonzero((lengths >= 1) & (lengths < _LONGEST))):
            trials = np.tile(points[rows], (2, 1, 1))
            trials[:, :, element] += [lengths[rows], -lengths[rows]]
            found = density(trials.reshape(2 * len(rows), -1)).reshape(2, -1)
            better = found.max(axis=0) > logps[rows] + _SUMMIT
            best = found.argmax(axis=0)[better], np.flatnonzero(better)
            points[rows[better]], logps[rows[better]] = trials[best], found[best]
            lengths[rows] = np.where(better, 2 * lengths[rows], lengths[rows] // 2)
