"""The global search: climbs from the whole prior, until a rule says that no mode is left.

After n climbs have found w modes, about w (w + 1) / (n (n - 1)) of the starts would lead to a new
one (Boender and Rinnooy Kan, 1987). And as in Good and Turing's estimate, the modes that only one
climb found hold about as much mass as those that none did.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_mhext.approximation.annealing import anneal
from pymc_mhext.approximation.bfgs import BatchedBFGS, OutOfCalls, integer_coordinate_search
from pymc_mhext.approximation.factors import Factor, find_factors
from pymc_mhext.approximation.modes import NEGLIGIBLE, RIVAL, Mode, Modes
from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.stats import Unsettled
from pymc_mhext.target import Layout
from pymc_mhext.target.variables import count_categories, family, keeps_sum
from pymc_mhext.warmup.objective import BudgetedObjective
from pymc_mhext.warmup.starts import GROUPS, Starts


@dataclass(frozen=True)
class _Effort:
    """How hard to look, which depends on what a call costs."""

    first_climbs: int  # If they all lead to one mode, the search ends.
    draws_a_climb: int  # Starts are drawn in excess, and the most surprising are climbed from.
    unseen_share: float  # Or else it ends when no more than this of the starts lead to a new mode,
    most_climbs: int  # or after so many.
    depth: float  # Modes count if their log density is within this of the best.


_COMPILED = _Effort(32, draws_a_climb=32, unseen_share=1e-4, most_climbs=3000, depth=np.inf)
_PYTHON = _Effort(10, draws_a_climb=8, unseen_share=3e-3, most_climbs=200, depth=RIVAL)
_SMALL = 16  # Elements. A climb in more costs about their square, so there are fewer climbs.
# A tiny compiled density is surveyed with further starts: this many numbers' worth of arithmetic,
# where each element of a start counts as several.
_FREE_WORK, _WORK_AN_ELEMENT = 2_000_000, 16
# With more elements a second mode's basin is a smaller share, so that work grows with their cube.
_FEW, _MOST_GROWTH = 7, 2.5
_MOST_NEAR = 1000  # Starts that symmetry suggests. More would repeat each other.
_FEWEST_CLIMBS = 4
_STALLS_COUNTED, _STALLS_KEPT = 2, 24  # As modes to look for, and as components of the first fit.
_SYMMETRY_TURNS = 3  # For the starts that symmetry suggests, where each temperature has one.
UNSEEN_MASS = 0.01
_RUGGED_AFTER, _RUGGED = 250, 40  # Climbs and modes, after which tempering joins the search.
_ENCORES, _TWIN = 8, 3.0  # Further batches, after one that found a mode of about the best mass.
_DATA_ITERATIONS, _FAR = 16, 5.0  # The latter in standard deviations.
_POPULATION, _CLIMBERS = 400, 64
_UNLUCKY = 3.0  # A basin with 3 / n of the starts is missed by one search in twenty.


class Found(NamedTuple):
    """The result of a search."""

    modes: list[Mode]  # Those that hold real mass, heaviest first.
    every_mode: list[Mode]
    factors: list[Factor]  # The separate ones, with a label for each of `every_mode`.
    missed_share: float  # Of the starts, that could lead to a mode which it missed.
    unsettled: Unsettled


NOTHING_FOUND = Found([], [], [], np.nan, Unsettled(0))


def settle_counts(chain: Chain, scales: Floats, calls: float) -> None:
    """Move the chain's ordered integers uphill, which a walk from far away would do slowly."""
    density = BudgetedObjective(chain, calls, moves_integers=True)
    points, logps = density.origin[None].copy(), np.array([chain.log_density])
    with suppress(OutOfCalls):
        integer_coordinate_search(density, points, logps, _counts(chain.layout), scales)
    if (points != density.origin).any():
        chain.set_state(points[0], chain.evaluate(points)[0])


class ModeSearch:
    """A search over some of a chain's elements, which are about ``scales`` wide."""

    frugal = False  # Whether climbs save calls at some risk, as `Modes` describes.

    def __init__(self, chain: Chain, elements: Integers, scales: Floats, calls: float) -> None:
        self._chain, self._elements, layout = chain, elements, chain.layout
        self._effort = _PYTHON if chain.target.calls_python else _COMPILED
        self._density = BudgetedObjective(chain, calls, any(layout.integers[elements]))
        self._modes = Modes(
            self._density,
            elements,
            scales,
            layout.integers,
            _counts(layout),
            chain.noisy,
            self._effort.depth,
            self.frugal and not chain.noisy,
        )
        self._uniform = layout.mask(lambda s: family(s.variable) == "uniform") & layout.exponents
        self._climbs, self._scale = 0, min(1.0, _SMALL / len(elements)) ** 2
        self._found_after: dict[Mode, int] = {}  # So many climbs.
        self._factored: tuple[list[Mode], list[Factor]] = ([], [])

    def run(self) -> Found:
        """Search. Call this once."""
        try:
            with np.errstate(all="ignore"):
                unsettled = self._search()
        except OutOfCalls:
            unsettled = Unsettled.SEARCH_CUT_SHORT
        modes = [mode for mode in self._modes.found if np.isfinite(mode.log_mass)]
        unfinished = [mode for mode in self._modes.unfinished if np.isfinite(mode.log_mass)]
        if (best := max([*modes, *unfinished], key=lambda m: m.log_mass, default=None)) is None:
            return NOTHING_FOUND._replace(unsettled=unsettled)
        heavy = heavy_modes([best, *(mode for mode in modes if mode is not best)])
        stalled = [mode for mode in heavy if not mode.converged][_STALLS_KEPT:]
        heavy = [mode for mode in heavy if mode not in stalled]
        missed_share = min(1.0, _UNLUCKY / max(self._climbs, 1))
        return Found(heavy, self._factored[0], self._factored[1][:-1], missed_share, unsettled)

    def _search(self) -> Unsettled:
        chain = self._chain
        self._climb(self._density.origin[None].copy(), np.array([chain.log_density]))
        starts = Starts(chain, self._elements)
        if self._modes.found:
            first = self._modes.found[0]
            self._density.bound(self._elements[starts.flat], first.point, first.spread[starts.flat])
            if starts.heavy_tailed:
                self._follow_the_data(first)
        return self._climb_from_elsewhere(starts)

    def _follow_the_data(self, mode: Mode) -> None:
        """Start where the likelihood alone leads. A heavy-tailed prior may give way to it there."""

        def likelihood(rows: Floats) -> Floats:
            return np.fmax(self._density(rows) - self._prior(rows), -np.inf)

        real = ~self._chain.layout.integers[self._elements]
        basis, point = np.zeros((real.sum(), len(mode.point))), mode.point[None].copy()
        basis[:, self._elements[real]] = np.diag(mode.spread[real])
        climber = BatchedBFGS(likelihood, point, likelihood(point), basis, self._chain.noisy)
        # Far from the data the slope is so slight that a climber would think it had arrived.
        for _ in range(_DATA_ITERATIONS if real.any() else 0):
            climber.advance(np.arange(1))
        far = self._elements[abs(point[0] - mode.point)[self._elements] > _FAR * mode.spread]
        if len(far):  # Each element may give way alone.
            points = np.vstack(
                [point, np.where(np.eye(len(mode.point), dtype=bool)[far], point, mode.point)]
            )
            logps = self._density(points)
            self._climb(points[logps > -np.inf], logps[logps > -np.inf])

    def _prior(self, points: Floats) -> Floats:
        return self._chain.target.log_prior(self._chain.complete(points))

    def _climb_from_elsewhere(self, starts: Starts) -> Unsettled:
        chain, effort, scale = self._chain, self._effort, self._scale
        least = max(_FEWEST_CLIMBS, int(scale * effort.first_climbs))
        most = max(_FEWEST_CLIMBS * least, int(scale * effort.most_climbs))
        wanted = max(least, 2 * np.prod([float(len(v)) for v in starts.choices.values()]))
        drawn, encores = 0, _ENCORES
        while (count := int(min(wanted - drawn, most - drawn, max(least, drawn)))) > 0:
            before = set(self._modes.found)
            self._climb(*self._choose(starts, count))
            drawn += count
            distinct, unseen_mass = self._count_modes()
            rugged = drawn >= _RUGGED_AFTER and (unseen_mass > UNSEEN_MASS or distinct > _RUGGED)
            if rugged and not chain.target.calls_python:
                self._anneal(starts)
                distinct, unseen_mass = self._count_modes()
            if distinct > 1:
                enough = np.sqrt(distinct * (distinct + 1) / effort.unseen_share)
                wanted = max(wanted, enough / chain.target.thrift)
            if unseen_mass > UNSEEN_MASS:
                wanted = max(wanted, 1.5 * drawn)
            # A new heavy mode may have twins, which the next batch's symmetric starts would find.
            fresh = not before.issuperset(heavy_modes(self._modes.found, _TWIN))
            if fresh and distinct > 2 and encores and drawn >= min(wanted, most):
                wanted = most = drawn + 2 * least
                encores -= 1
            chain.progress.update(modes=distinct)
        return Unsettled.MODES_LEFT if unseen_mass > UNSEEN_MASS else Unsettled(0)

    def _choose(self, starts: Starts, count: int) -> tuple[Floats, Floats]:
        """A quarter of the starts as they come, and the rest where known modes explain least."""
        known, excess = self._modes.found, count * self._effort.draws_a_climb
        if not self._chain.target.calls_python:
            work = self._chain.target.data_size + _WORK_AN_ELEMENT * (len(self._elements) + 4)
            growth = np.clip(len(self._elements) / _FEW, 1, _MOST_GROWTH) if len(known) < 2 else 1
            free = _FREE_WORK * growth**3
            excess = max(excess, min(int(free / work), self._density.spare_calls // 4))
        points, logps, groups = self._draw(starts, excess, count)
        surprises = (
            self._modes.surprise(points, logps, self._uniform) if known and len(points) else -groups
        )
        # Each group has its turn, since far out even the known modes' slopes are surprising.
        order = np.lexsort((-surprises, groups))
        ranks = np.empty(len(points))
        ranks[order] = np.arange(len(points)) - np.searchsorted(groups[order], groups[order])
        ranks[groups == GROUPS] /= _SYMMETRY_TURNS
        ranks[: count // 4] = -1
        chosen = np.argsort(ranks, kind="stable")[:count]
        return points[chosen], logps[chosen]

    def _draw(self, starts: Starts, excess: int, count: int) -> tuple[Floats, Floats, Integers]:
        """Those of about ``excess`` draws that have a density, if possible ``count`` at least."""
        modes = np.array(
            [mode.point for mode in heavy_modes(self._modes.found)] or [self._density.origin]
        )
        near = min(excess // 4, _MOST_NEAR)
        points = np.vstack([starts.draw(excess - near, modes[0]), starts.near(modes, near)])
        rows = np.arange(len(points))
        groups = np.where(rows < excess - near, rows % GROUPS, GROUPS)
        logps = self._density(points)
        for _ in range(_FEWEST_CLIMBS):  # A small support shows nearer to a point inside it.
            if np.isfinite(logps).sum() >= count:
                break
            lost = logps == -np.inf
            nearer = (points[lost] + modes[0]) / 2
            points[lost] = np.where(self._chain.layout.integers, points[lost], nearer)
            logps[lost] = self._density(points[lost])
        inside = logps > -np.inf
        return points[inside], logps[inside], groups[inside]

    def _anneal(self, starts: Starts) -> None:
        """Climb from the members of a tempered population. Being related, they make one hit."""
        chain, hits = self._chain, {mode: mode.hits for mode in self._modes.found}
        points = starts.draw(_POPULATION, self._density.origin)
        moving = np.isin(range(chain.layout.size), self._elements) & ~chain.layout.integers
        points, logps = anneal(self._density, self._prior, points, moving, chain.rng)
        self._climb(points[:_CLIMBERS], logps[:_CLIMBERS])
        for mode in self._modes.found:
            mode.hits = min(mode.hits, hits.get(mode, 0) + 1)

    def _climb(self, points: Floats, logps: Floats) -> None:
        modes = self._modes
        if len(points):
            modes.climb(points, logps)
            self._climbs += len(points)
        # Where a good climb ended against the trust region, the density does rise beyond it.
        while modes.found:
            floor = max(mode.logp for mode in modes.found) - RIVAL
            good = (mode for mode in modes.found if mode.logp > floor)
            if not (freed := next((m for m in good if self._density.relax_bounds(m.point)), None)):
                return
            modes.found.remove(freed)
            modes.unfinished.append(freed)
            modes.climb(freed.point[None].copy(), np.array([freed.logp]))

    def _count_modes(self) -> tuple[int, float]:
        """How many modes were found, and the share of the mass that may have been missed.

        Each climb tries every factor at once, so modes that multiply count as their largest one.
        """
        found = self._modes.found
        floor = max((mode.logp for mode in found), default=0.0) - self._effort.depth
        heavy = heavy_modes(found)
        modes = [mode for mode in found if mode in heavy or (mode.converged and mode.logp > floor)]
        if len(modes) < 2:
            return len(modes), 0.0
        factors = find_factors(self._density, modes, self._elements, self._chain.layout.integers)
        self._factored = modes, factors
        masses = softmax([mode.log_mass for mode in modes])
        # Starts are chosen away from known modes, so an old one is not expected to be hit again.
        ages = [self._climbs / self._found_after.setdefault(mode, self._climbs) for mode in modes]
        hits = [mode.hits + (age >= 2) for mode, age in zip(modes, ages, strict=True)]
        converged = np.array([mode.converged for mode in modes])
        # Climbs stall anywhere along a ridge, so there would be no end of such places.
        if masses @ converged < 0.5:
            return min(len(modes), _STALLS_COUNTED), 0.0
        distinct, unseen = 1, 0.0
        for factor in factors:
            shares = np.bincount(factor.labels, masses)
            if factor.gains is not None:
                shares = softmax(factor.gains)
            distinct = max(distinct, len(shares))
            unseen = max(unseen, shares[np.bincount(factor.labels, hits) == 1].sum())
        return distinct, unseen


def heavy_modes(modes: list[Mode], depth: float = NEGLIGIBLE) -> list[Mode]:
    """Those that hold real mass beside the first."""
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - depth]


def _counts(layout: Layout) -> Integers:
    """The integers that have an order and can move alone."""
    return np.flatnonzero(
        layout.mask(
            lambda s: s.integer and not (keeps_sum(s.variable) or count_categories(s.variable))
        )
    )
