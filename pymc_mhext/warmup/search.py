"""Finding the modes that hold real mass, by climbing from several starts."""

import math
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from pymc_mhext.approximation.bfgs import BatchedBFGS, integer_coordinate_search
from pymc_mhext.approximation.mixture import cholesky_from_qr
from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.target.variables import count_categories, keeps_sum
from pymc_mhext.warmup.starts import Starts
from pymc_mhext.warmup.terrain import OutOfCalls, Terrain

_NEGLIGIBLE = 12.0  # In log mass. Laplace's estimate of a mode's mass can be well off.
_STARTS_A_MODE = 16
_MOST_STARTS = 64
_LARGEST_SCAN = 30
_RIVAL = 100.0  # In log density: how far below the best a summit may still matter.
_SCAN = 6  # Points on each side of a mode, along each axis.
_LARGEST_HESSIAN = 60
_EARLY_STEPS = 6
_MOST_MODES = 32


@dataclass(eq=False)
class Mode:
    """A summit, and the normal distribution that matches the density around it."""

    point: Floats  # All of the step's elements.
    logp: float
    chol: Floats  # A Cholesky factor, over the searched elements only.

    @property
    def log_mass(self) -> float:
        return self.logp + float(np.log(np.diag(self.chol)).sum())

    @property
    def spread(self) -> Floats:
        return np.linalg.norm(self.chol, axis=1)


class Search:
    """A search over some of a chain's elements, which are about ``widths`` wide."""

    def __init__(self, chain: Chain, elements: Integers, widths: Floats, calls: float) -> None:
        self._chain, self._elements, self._widths = chain, elements, widths
        layout = chain.layout
        self._continuous = elements[~layout.integers[elements]]
        self._integers = elements[layout.integers[elements]]
        self._counts = np.flatnonzero(
            layout.mask(
                lambda s: s.integer and not (keeps_sum(s.variable) or count_categories(s.variable))
            )
        )
        self._density = Terrain(chain, calls, moves_integers=len(self._integers) > 0)
        self._origin = self._density.origin
        self._modes: list[Mode] = []
        self._ledges: list[Mode] = []  # The best places on climbs that reached no summit.

    def settle_counts(self) -> None:
        """Move the chain's ordered integers uphill, which a walk from far away would do slowly."""
        points, logps = self._origin[None].copy(), np.array([self._chain.log_density])
        with suppress(OutOfCalls):
            integer_coordinate_search(self._density, points, logps, self._counts, self._widths)
        if (points != self._origin).any():
            self._chain.set_state(points[0], self._chain.evaluate(points)[0])

    def run(self) -> list[Mode]:
        """The modes worth keeping, heaviest first. Call this once."""
        with suppress(OutOfCalls), np.errstate(all="ignore"):
            self._climb(self._origin[None].copy(), np.array([self._chain.log_density]))
            self._slip_leash()
            self._climb_from_elsewhere()
            self._slip_leash()
        found = [mode for mode in [*self._modes, *self._ledges] if np.isfinite(mode.log_mass)]
        found.sort(key=lambda mode: -mode.log_mass)
        kept = found[:1]
        with suppress(OutOfCalls), np.errstate(all="ignore"):
            for mode in found[1:]:
                heavy = mode in self._modes and mode.log_mass > kept[0].log_mass - _NEGLIGIBLE
                if heavy and not any(self._share_a_ridge(mode, other) for other in kept):
                    kept.append(mode)
        return kept[:_MOST_MODES]

    def _slip_leash(self) -> None:
        """Where a good climb ended against the leash, the density really does rise beyond it."""
        while self._modes:
            floor = max(mode.logp for mode in self._modes) - _RIVAL
            good = (mode for mode in self._modes if mode.logp > floor)
            if not (freed := next((m for m in good if self._density.slip_leash(m.point)), None)):
                return
            self._modes.remove(freed)
            self._ledges.append(freed)
            self._climb(freed.point[None].copy(), np.array([freed.logp]))

    def _share_a_ridge(self, first: Mode, second: Mode) -> bool:
        """Whether no valley lies between them, as when a climb stopped short."""
        if (first.point != second.point)[self._integers].any():
            return False
        between = np.linspace(first.point, second.point, 7)[1:-1]
        return bool(self._density(between).min() > min(first.logp, second.logp) - 0.5)

    def _climb_from_elsewhere(self) -> None:
        """Use few starts while the density looks simple, and more for each mode that turns up."""
        starts, size = Starts(self._chain, self._elements), len(self._elements)
        first, small = self._modes[0] if self._modes else None, size <= _LARGEST_SCAN
        most = _MOST_STARTS if small else 4
        if first is not None:
            flat = np.isinf(starts.extent[:, self._elements]).all(axis=0)
            self._density.leash(self._elements[flat], first.point, first.spread[flat])
        if len(self._integers) or starts.choices:
            # A scan along one axis cannot show a mode to which an integer leads others.
            choices = math.prod(map(len, starts.choices.values()))
            rugged, wanted = True, max(_STARTS_A_MODE, 2 * choices)
        else:
            rugged = size <= 2 or (small and first is not None and self._is_rugged(first, starts))
            wanted = _STARTS_A_MODE if rugged else 8 if size <= 4 else 4 if small else 2
        like = None if rugged else first
        while (count := min(wanted, most) - starts.made) > 0:
            self._climb(*self._pull_inside(starts.take(count)), like)
            like = None
            if len(self._modes) > 1:
                wanted = _STARTS_A_MODE * (len(self._modes) if rugged else self._count_rivals())

    def _count_rivals(self) -> int:
        """The modes that are not dead ends far below the best, as flat regions make."""
        best = max(mode.logp for mode in self._modes)
        return sum(mode.logp > best - _RIVAL for mode in self._modes)

    def _is_rugged(self, mode: Mode, starts: Starts) -> bool:
        """Whether the density rises again along any axis, on the way out from a mode."""
        spread = mode.spread[:, None]
        reach = np.where(np.isfinite(starts.extent), 1.5 * starts.extent, 4.0)[:, self._elements].T
        offsets = np.geomspace(spread, np.maximum(reach, 4 * spread), _SCAN + 1, axis=-1)[..., 1:]
        points = np.tile(mode.point, (*offsets.shape, 1))
        points[np.arange(len(spread)), :, :, self._elements] += offsets * [[-1], [1]]
        logps = self._density(points.reshape(offsets.size, -1)).reshape(offsets.shape)
        return bool((np.diff(logps) > 0.5).any())

    def _pull_inside(self, starts: Floats) -> tuple[Floats, Floats]:
        """Draw each start towards the origin until it has a density, or else drop it."""
        points, logps = np.empty_like(starts), np.full(len(starts), -np.inf)
        for shrink in 0.5 ** np.arange(6):
            lost = logps == -np.inf
            trials = self._origin + shrink * (starts[lost] - self._origin)
            points[lost] = np.where(self._chain.layout.integers, np.rint(trials), trials)
            logps[lost] = self._density(points[lost])
        return points[logps > -np.inf], logps[logps > -np.inf]

    def _climb(self, points: Floats, logps: Floats, like: Mode | None = None) -> None:
        basis = np.diag(self._widths)[self._continuous]
        if like is not None:
            basis[:, self._elements] = like.chol.T  # Its correlations save most of the climb.
        if len(counts := np.intersect1d(self._counts, self._elements)):
            # The continuous elements go first, or the counts would all return to one mode.
            early = BatchedBFGS(self._density, points, logps, basis)
            who = np.arange(len(points) if len(basis) else 0)
            for _ in range(_EARLY_STEPS):
                who = who[early.advance(who)] if len(who) else who
            integer_coordinate_search(self._density, points, logps, counts, self._widths)
        climbers = BatchedBFGS(self._density, points, logps, basis)
        try:
            ended = self._ascend(climbers, np.arange(len(points)))
        except OutOfCalls:
            self._ledges.append(self._mode_of(climbers, int(climbers.logps.argmax())))
            raise
        for climber in ended[np.argsort(-climbers.logps[ended])]:
            if not self._joins_known_mode(climbers, np.array([climber]))[0]:
                self._survey(climbers, climber)

    def _ascend(self, climbers: BatchedBFGS, who: Integers) -> Integers:
        """Climb, and return those who reached neither a known mode's slopes nor a funnel."""
        size, ended = len(self._continuous), who
        best, last = np.full((2, len(climbers.points)), -np.inf)
        kept = deepcopy(climbers, {id(self._density): self._density})
        for _ in range(min(40 + 4 * size, 150) if size else 0):
            if not len(who):
                break
            points, logps = climbers.points[who], climbers.logps[who]
            going = climbers.advance(who)
            mass = logps + climbers.log_volumes[who]
            # One measurement of the volume can be far too large, but seldom two in a row.
            steady = np.where(last[who] > -np.inf, np.minimum(mass, last[who]), mass - size)
            gained, last[who] = steady > best[who], mass
            improved = who[gained]
            best[improved], kept.bases[improved] = steady[gained], climbers.bases[improved]
            kept.points[improved], kept.logps[improved] = points[gained], logps[gained]
            # Down a funnel's neck the density rises and rises, while the mass around it falls.
            risen = logps > kept.logps[who] + 20 + 2 * size
            fallen = mass < best[who] - np.where(going & ~risen, 60 + size, 6 + size / 4)
            self._ledges += [self._mode_of(kept, climber) for climber in who[fallen]]
            gone = fallen | (going & self._joins_known_mode(climbers, who))
            ended, who = np.setdiff1d(ended, who[gone], assume_unique=True), who[going & ~gone]
        return ended

    def _joins_known_mode(self, climbers: BatchedBFGS, who: Integers) -> Flags:
        """Whether a known mode accounts for each climber's logp."""
        joined, size = np.zeros(len(who), dtype=bool), len(self._elements)
        for mode in self._modes if len(who) else ():
            offsets = (climbers.points[who] - mode.point)[:, self._elements]
            white = solve_triangular(mode.chol, offsets.T, lower=True, check_finite=False)
            expected, drop = (white**2).sum(axis=0) / 2, mode.logp - climbers.logps[who]
            fits = (expected < 4 + 3 * size) & (abs(drop - expected) < 0.5 + 0.4 * expected)
            joined |= fits
        return joined

    def _survey(self, climbers: BatchedBFGS, climber: int) -> None:
        """Add the mode that a climber has reached, with its Hessian if it may matter."""
        mode, who = self._mode_of(climbers, climber), np.array([climber])
        heaviest = max((m.log_mass for m in self._modes), default=-np.inf)
        matters = mode.log_mass > heaviest - 2 * _NEGLIGIBLE
        try:
            for _ in range(3 if matters and 1 < len(self._continuous) <= _LARGEST_HESSIAN else 0):
                settled = climbers.fit_curvature(climber)
                mode = self._mode_of(climbers, climber)
                if settled:
                    break
                if not len(self._ascend(climbers, who)):
                    self._ledges.append(mode)
                    return
        except OutOfCalls:
            self._modes.append(mode)
            raise
        self._modes.append(mode)

    def _mode_of(self, climbers: BatchedBFGS, climber: int) -> Mode:
        directions = np.vstack([climbers.bases[climber], np.diag(self._widths)[self._integers]])
        chol = cholesky_from_qr(directions[:, self._elements])
        return Mode(climbers.points[climber].copy(), climbers.logps[climber], chol)
