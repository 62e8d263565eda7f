"""A cheap stand-in for a costly log likelihood, regressed on the values that were paid for.

Each mode has a Gaussian process of its own, and the prior is exact. The values are given noise that
grows with their depth below the mode, so that far points guide the fit and cannot spoil it. That is
known as noise shaping.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_mhext.approximation.frame import Frame, Scale, choose_scales, whiten_point
from pymc_mhext.approximation.gaussian_process import (
    Hyperparameters,
    ProcessArrays,
    count_terms,
    fit_process,
    misfit,
    predict,
    tune_process,
)
from pymc_mhext.approximation.mixture import Mixture, blend
from pymc_mhext.approximation.mixture_em import single_component
from pymc_mhext.approximation.profile import Ends, known_ends
from pymc_mhext.approximation.walls import fit_walls, log_chance_inside
from pymc_mhext.arrays import Flags, Floats, Integers, Matrices, Matrix, Table
from pymc_mhext.native.numerics import dot, helper
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import (
    Pair,
    Rng,
    Routine,
    addresses,
    call,
    keep_callees_private,
    routine,
    run,
)

_MOST_POINTS = 900  # Beyond twice the trend's terms. They bound the cost of a fit and a prediction.
_SCALE_POINTS = 150  # Beyond the trend's terms, on which scales are compared.
# In typical depths: the points that outline a region, those that must not look as high as these,
# and those that no smooth function could follow.
_OUTLINE, _DEEP, _CLIFF = 4.0, 8.0, 100.0
_TOLERANCE = 1.5  # The standard error up to which a prediction is believed.
_HOPE = (
    0.3  # Standard errors added. A chain sticks where the surrogate is low, not where it is high.
)
_BOLDNESS = 0.995  # The share of doubt that a climb ignores. With all, it would creep.
ADVANCE = 0.3  # In standard deviations. An end that lies further beyond the data is still moving.
_END_DEPTH = 4.0  # In log density. A true end lies deeper, unless it is at a cliff.
_PARTITION_DOF = 4.0


def typical_depth(dim: int) -> float:
    """A little more than a normal's draws lie below its mode, in log density."""
    return 2 + dim / 2


def doubt(errors: Floats) -> Floats:
    """How much a prediction is lowered for its standard error."""
    return np.maximum(errors - _TOLERANCE, 0.0) ** 2


_doubt = helper(doubt)


class Evaluations(NamedTuple):
    """Points, with the log prior and the log density at each."""

    points: Floats
    priors: Floats
    logps: Floats

    @classmethod
    def joined(cls, parts: Sequence[Evaluations]) -> Evaluations:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, rows: Flags | Integers) -> Evaluations:
        return Evaluations(*(array[rows] for array in self))

    def shuffled(self, rng: Rng) -> Evaluations:
        return self.where(rng.permutation(len(self.logps)))


class Surrogate:
    """A ``prior``, times a regression around each of some ``clouds`` of points.

    ``transformed`` marks the elements that are logarithms or logits, and ``logits`` the latter.
    """

    def __init__(self, prior: Routine, clouds: Matrices, transformed: Flags, logits: Flags) -> None:
        self._prior = prior
        self._regions = [_Region(cloud, transformed & ~logits, logits) for cloud in clouds]

    @property
    def outline(self) -> Mixture:
        """A component for each region, which spans the high points that were seen there."""
        frames = [region.outline for region in self._regions]
        return blend(*((1.0, single_component(f.centre, np.linalg.inv(f.whiten))) for f in frames))

    def open_ends(self, fitted: Routine) -> tuple[Ends, float]:
        """The modes' ends that a fit cannot vouch for, and the most that one is beyond the data."""

        def density(points: Matrix) -> Floats:
            logps, errors = fitted.over_rows(points, points).T
            return logps + _BOLDNESS * doubt(errors)

        known = [known_ends(region.cloud, density(region.cloud)) for region in self._regions]
        ends, advances = Ends(*map(np.concatenate, zip(*known, strict=True))).climb(density)
        logps, errors = fitted.over_rows(ends.points, ends.points).T
        # A climb that stopped in doubt, or while it was still high, has met the edge of the data.
        stopped = (errors > _TOLERANCE) | (logps > ends.tops - _END_DEPTH)
        # A ridge may go on into the next region, which has ends of its own.
        own = self._owners(ends.points) == np.arange(len(advances)) // len(known[0].points)
        rows = np.flatnonzero(own & (stopped | (advances > ADVANCE)))
        return ends.where(rows[np.argsort(-advances[rows])]), advances[rows].max(initial=0.0)

    def _owners(self, points: Matrix) -> Floats:
        return Routine(_assign, self._partition).over_rows(points, points)[:, 0]

    def fit(self, data: Evaluations, tune: bool) -> Routine:
        """A routine for the log density and its standard error, which is zero outside the prior.

        The data's first rows count most. Unless it is to ``tune``, only they have changed.
        """
        if tune:
            self._partition = _Partition.of(self.outline)
        data = data.where(data.priors > -np.inf)
        owners = self._owners(data.points)
        parts = [
            region.fit(data.where(owners == k), tune) for k, region in enumerate(self._regions)
        ]
        arrays = _Density(self._prior, self._partition, addresses(parts), data.logps.max())
        return Routine(_log_density, arrays, keep=parts)


class _Region:
    """The surroundings of one mode, and the regression that holds there."""

    def __init__(self, cloud: Floats, logs: Flags, logits: Flags) -> None:
        self.cloud, self._dim, self._logs, self._logits = cloud, cloud.shape[1], logs, logits
        self._frame = Frame.of(cloud, np.where(logits, Scale.EXPIT, Scale.SAME))
        self._hyperparameters = Hyperparameters.first(self._dim)

    @property
    def outline(self) -> Frame:
        return Frame.of(self.cloud, np.full(self._dim, Scale.SAME))

    def fit(self, data: Evaluations, tune: bool) -> Routine:
        """A routine for the log likelihood and its standard error."""
        depths = (data.logps.max(initial=-np.inf) - data.logps) / typical_depth(self._dim)
        rows = np.flatnonzero(depths < _CLIFF)[: _MOST_POINTS + 2 * count_terms(self._dim)]
        if len(rows) <= count_terms(self._dim):
            raise np.linalg.LinAlgError("There are too few points for the trend.")
        likelihoods = data.logps - data.priors
        top = likelihoods[data.logps.argmax()]
        points, values, noise = data.points[rows], likelihoods[rows] - top, 1 + depths[rows] ** 2
        if tune:
            if np.count_nonzero(high := depths[rows] < _OUTLINE) > count_terms(self._dim):
                self.cloud = points[high]
            self._tune(points, values, noise)
        process = fit_process(self._frame(points), values, noise, self._hyperparameters)
        no_walls, room = np.empty((0, 0)), np.empty(self._dim)
        arrays = _Regression(self._frame, top, process.arrays, no_walls, room)
        # A wall goes only where the regression has failed to follow a fall.
        predicted = (
            Routine(_regress, arrays).over_rows(data.points, data.points)[:, 0] + data.priors
        )
        looks_high = predicted > data.logps.max() - _OUTLINE * typical_depth(self._dim)
        inside = depths < _DEEP
        rows = np.flatnonzero(inside | looks_high)[: 2 * len(rows)]
        walls = fit_walls(self._frame(data.points[rows]), inside[rows])
        return Routine(_regress, arrays._replace(walls=walls))

    def _tune(self, points: Floats, values: Floats, noise: Floats) -> None:
        """Choose the scales, and then the kernel, from where the last fit left them."""
        rows, old = slice(count_terms(self._dim) + _SCALE_POINTS), self._frame(self.cloud)

        def view(scales: Integers) -> tuple[Frame, Hyperparameters]:
            frame = Frame.of(self.cloud, scales)
            return frame, self._hyperparameters.moved(old.T @ frame(self.cloud) / len(old))

        def loss(scales: Integers) -> float:
            try:
                frame, hyperparameters = view(scales)
                return misfit(frame(points[rows]), values[rows], noise[rows], hyperparameters)
            except np.linalg.LinAlgError:
                return np.inf

        self._frame, start = view(choose_scales(loss, self._frame.scales, self._logs, self._logits))
        self._hyperparameters = tune_process(self._frame(points), values, noise, start)


class _Regression(NamedTuple):
    frame: Frame
    top: float
    process: ProcessArrays
    walls: Matrix
    white: Floats


class _Partition(NamedTuple):
    """Gives each point to the Student-t that is highest there."""

    centres: Matrix
    whitens: Matrices
    widths: Floats
    offsets: Floats

    @classmethod
    def of(cls, mixture: Mixture) -> _Partition:
        volumes, dim = mixture.log_determinants, mixture.means.shape[1]
        widths = np.exp(2 * (volumes - volumes.max()) / (dim + _PARTITION_DOF))
        return cls(
            mixture.means, np.ascontiguousarray(mixture.inverse_chols), widths, np.empty(dim)
        )


class _Density(NamedTuple):
    prior: Routine  # It returns a log density and a log Jacobian.
    partition: _Partition
    regressions: Table
    top: float  # The highest log density that was seen.


@routine
def _regress(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    keep_callees_private()
    frame, top, process, walls, white = unpack(context, _Regression)
    whiten_point(frame, x, white)
    mean, error = predict(process, white)
    return top + mean + log_chance_inside(walls, white), error


@helper
def _nearest(partition: _Partition, x: Floats) -> int:
    centres, whitens, widths, offsets = partition
    best, least = 0, np.inf
    for k in range(len(centres) if len(centres) > 1 else 0):
        distance = _PARTITION_DOF
        for i in range(len(offsets)):
            offsets[i] = x[i] - centres[k, i]
            distance += dot(whitens[k, i], offsets, i + 1) ** 2
        if distance * widths[k] < least:
            best, least = k, distance * widths[k]
    return best


@routine
def _assign(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    keep_callees_private()
    return float(_nearest(unpack(context, _Partition), x)), 0.0


@routine
def _log_density(
    x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float
) -> Pair:
    keep_callees_private()
    prior, partition, regressions, top = unpack(context, _Density)
    logp, log_jacobian = run(prior, x, x, rng, 0, 0.0)
    if not logp > -np.inf:
        return -np.inf, 0.0
    k = _nearest(partition, x)
    likelihood, error = call(regressions[k, 0], regressions[k, 1], x, x, rng, 0, 0.0)
    logp += log_jacobian + likelihood
    # Far from its data a regression may rise without bound. It is believed only where it is sure,
    # and not far above the top.
    excess = max(logp - top - _TOLERANCE, 0.0)
    logp += _HOPE * min(error, _TOLERANCE) - _doubt(error) - 2 * excess
    return (logp, max(error + excess, 1e-300)) if math.isfinite(logp) else (-np.inf, np.inf)
