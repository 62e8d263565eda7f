"""The shape of a proposal around a point, recovered from the record of a chain.

The record holds draws from the proposal, and its exact density at each draw and on each way back.
A shape is given only where they bear it out, so that it is true of any proposal.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import make_interp_spline
from scipy.special import expit, logit

from pymc_mhext import stats
from pymc_mhext.arrays import Flags, Floats, Integers

MASSES = (0.5, 0.9)  # Inside the outlines.
_MOST_NORMAL = 12  # Elements. The fit has twice their square in unknowns.
_FEWEST_POINTS = 64
_ON_CURVE = 0.025  # In log density: about the width of a line.
_MANY_DRAWS = 1000  # Enough to show a curve to be wrong by 5% of its mass.
_NEAR = 0.15  # Of the proposal's own spread.
_FEW_VALUES = 20  # An integer that takes longer steps is drawn as if it were continuous.
_CURVE_POINTS = 300


class Shape(NamedTuple):
    """In one dimension, rows of (value, density). In two, rows of (x, y)."""

    points: Floats
    exact: bool  # A density or its outlines. Otherwise draws from it, or their histogram.
    discrete: bool = False  # Whether the densities are the masses of whole values.


class _Scale(NamedTuple):
    """A scale on which a proposal may be the same everywhere."""

    forward: Callable[[Floats], Floats]
    backward: Callable[[Floats], Floats]
    log_slope: Callable[[Floats], Floats]
    low: float
    high: float

    def fits(self, values: Floats) -> bool:
        return bool(((self.low < values) & (values < self.high)).all())


_LINEAR = _Scale(np.positive, np.positive, np.zeros_like, -np.inf, np.inf)
_SCALES = (
    _LINEAR,
    _Scale(np.log, np.exp, lambda x: -np.log(x), 0, np.inf),
    _Scale(logit, expit, lambda x: -np.log(x * (1 - x)), 0, 1),
)


class _Pairs(NamedTuple):
    """Known values of log q(end | origin)."""

    origins: Floats
    ends: Floats
    logqs: Floats
    drawn: Flags  # Whether the end is a draw from the proposal, and not a way back.

    def take(self, rows: np.ndarray) -> _Pairs:
        return _Pairs(*(array[rows] for array in self))


def end_points(table: pd.DataFrame, columns: Sequence[str]) -> list[Floats]:
    """The current points and the candidates of some transitions, in these elements."""
    sides = (stats.CURRENT, stats.CANDIDATE)
    return [table[[f"{side}_{k}" for k in columns]].to_numpy(float, copy=True) for side in sides]


class Proposal:
    """One kind of move in one chain, from a table of its transitions.

    ``columns`` names all that its step moves, and ``shown`` what is drawn. It is ``steady`` if it
    cannot depend on anything else, such as the progress of tuning or another step's variable.
    """

    def __init__(
        self, table: pd.DataFrame, columns: Sequence[str], shown: Sequence[str], steady: bool
    ) -> None:
        self._columns, self._shown, self._steady = list(columns), list(shown), steady
        self._independent = bool(table["move"].astype(str).str.startswith("independence").all())
        self._x, self._y = end_points(table, columns)
        back = np.isfinite(table["logp_candidate"].to_numpy())  # Else it may not be computed.
        logqs = np.r_[table["logq_forward"], table["logq_reverse"][back]]
        self._pairs = _Pairs(
            np.vstack([self._x, self._y[back]]),
            np.vstack([self._y, self._x[back]]),
            logqs,
            np.arange(len(logqs)) < len(table),
        ).take(np.isfinite(logqs))
        few = np.abs(self._y - self._x).mean(axis=0) < _FEW_VALUES
        self._whole = (self._y == self._y.round()).all(axis=0) & few

    def around(self, transition: pd.DataFrame, candidate: bool) -> Shape | None:
        """The shape around the current point of one of the table's rows, or its candidate."""
        [x], [y], row = *end_points(transition, self._columns), transition.iloc[0]
        if candidate and not np.isfinite(row["logp_candidate"]):
            return None
        origin, end = (y, x) if candidate else (x, y)
        logq = row["logq_reverse" if candidate else "logq_forward"]
        own = _Pairs(origin[None], end[None], np.array([logq]), np.array([False]))
        axes = [self._columns.index(name) if name in self._columns else -1 for name in self._shown]
        if self._normal is not None and min(axes) >= 0 and self._normal.explains(own):
            return self._normal.shape(origin, axes)
        shape = self._along_one_element(own, axes) or self._from_nearby(origin, axes)
        if shape is not None and len(axes) == 2:  # Another step's element stays where it is.
            shape.points[:, np.less(axes, 0)] = np.nan
        return shape

    @cached_property
    def _normal(self) -> _Normal | None:
        if len(self._columns) > _MOST_NORMAL or self._whole.any():
            return None
        values = np.vstack([self._x, self._y]).T
        choices = [[scale for scale in _SCALES if scale.fits(column)] for column in values]
        # The widest scales, the narrowest, and then mixtures of them.
        tries = [[options[-1] for options in choices if options], *islice(product(*choices), 32)]
        fits = (_Normal.fit(self._pairs, s) for s in tries if len(s) == len(self._columns))
        return next((fit for fit in fits if fit is not None), None)

    def _along_one_element(self, own: _Pairs, axes: list[int]) -> Shape | None:
        single = len(self._columns) == 1
        changed = np.flatnonzero((own.origins != own.ends)[0] | single)
        if len(changed) != 1 or changed[0] not in axes or not np.isfinite(own.logqs[0]):
            return None
        i, differs = int(changed[0]), self._pairs.origins != self._pairs.ends
        alone = self._pairs.take((differs[:, i] & (differs.sum(axis=1) == 1)) | single)
        both = _Pairs(*(np.r_[first, rest] for first, rest in zip(own, alone, strict=True)))
        curve = _curve(
            both._replace(origins=both.origins[:, i], ends=both.ends[:, i]), self._whole[i]
        )
        if curve is None or len(axes) == 1:
            return None if curve is None else Shape(curve, True, self._whole[i])
        values, density = curve.T
        masses = np.cumsum(density * (1 if self._whole[i] else np.gradient(values)))
        dots = np.tile(own.origins[0, axes], (40, 1))
        quantiles = masses[-1] * (np.arange(len(dots)) + 0.5) / len(dots)
        dots[:, axes.index(i)] = values[np.searchsorted(masses, quantiles)]
        return Shape(dots, exact=False)

    def _from_nearby(self, origin: Floats, axes: list[int]) -> Shape | None:
        """The candidates that were proposed from next to this point."""
        if not self._steady:
            return None
        rows = np.arange(len(self._x))
        if not self._independent:
            steps = np.abs(self._y - self._x)
            reach = _NEAR * np.array([np.median(s[s > 0]) if s.any() else 0 for s in steps.T])
            distances = (np.abs(self._x - origin) / np.maximum(reach, 1e-300)).max(axis=1)
            rows = np.flatnonzero(distances <= 1)
            # Its steps may be far shorter here than elsewhere.
            if len(rows) and (np.median(steps[rows], axis=0) < reach)[~self._whole].any():
                return None
        ends = self._y[rows][:, axes]
        if len(rows) < _FEWEST_POINTS or not np.isfinite(ends).all():
            return None
        if len(axes) == 2:
            return Shape(ends[:_CURVE_POINTS], exact=False)
        if self._whole[axes[0]]:
            values, counts = np.unique(ends, return_counts=True)
            return Shape(np.c_[values, counts / len(rows)], False, discrete=True)
        low, high = np.quantile(ends, [0.002, 0.998])
        edges = np.linspace(low, high, int(2 * len(rows) ** (1 / 3)))
        if not edges[-1] > edges[0]:
            return None
        heights = np.histogram(ends, edges)[0] / (len(rows) * np.diff(edges))
        return Shape(np.c_[edges.repeat(2), np.r_[0, heights.repeat(2), 0]], exact=False)


class _Normal(NamedTuple):
    """A proposal that is normal on some scales, with a mean that is affine in the origin."""

    scales: Sequence[_Scale]
    centre: Floats
    drift: Floats  # From 1 and the origin less the centre, to the mean step.
    precision: Floats
    constant: float

    @classmethod
    def fit(cls, pairs: _Pairs, scales: Sequence[_Scale]) -> _Normal | None:
        """Its log density is quadratic, so least squares either fits exactly or rules it out."""
        size = len(scales)
        rows, columns = np.triu_indices(2 * size + 1)
        if np.count_nonzero(pairs.drawn) < max(len(rows), _FEWEST_POINTS / 2):
            return None
        some = pairs.take(
            np.arange(0, len(pairs.logqs), max(1, len(pairs.logqs) // len(rows) // 8))
        )
        origins, steps, logqs = _on_scales(some, scales)
        centre = origins.mean(axis=0)
        inputs = np.c_[steps, np.ones(len(steps)), origins - centre]
        terms = inputs[:, rows] * inputs[:, columns]
        norms = np.linalg.norm(terms, axis=0)
        if not (np.isfinite(norms).all() and norms.all()):
            return None
        form = np.zeros((2 * size + 1,) * 2)
        form[rows, columns] = np.linalg.lstsq(terms / norms, logqs)[0] / norms
        form += form.T
        precision = -form[:size, :size]
        if np.linalg.eigvalsh(precision * np.outer(*[steps.std(axis=0)] * 2)).min() < 1e-8:
            return None
        fit = cls(scales, centre, np.linalg.solve(precision, form[:size, size:]), precision, 0.0)
        squares, logqs = fit._squares(pairs)
        fit = fit._replace(constant=float(np.median(logqs + squares / 2)))
        # A symmetric proposal stays valid with any width in its logpdf, so ask the draws too.
        error = squares[pairs.drawn].mean() / size - 1
        agrees = abs(error) < 5 * np.sqrt(2 / (size * np.count_nonzero(pairs.drawn)))
        return fit if agrees and fit.explains(pairs) else None

    def explains(self, pairs: _Pairs) -> bool:
        squares, logqs = self._squares(pairs)
        return np.allclose(logqs, self.constant - squares / 2, rtol=1e-4, atol=1e-3)

    def shape(self, origin: Floats, axes: list[int]) -> Shape:
        """The marginal distribution of the elements that are drawn."""
        start = np.array([s.forward(value) for s, value in zip(self.scales, origin, strict=True)])
        mean = (start + self.drift @ np.r_[1, start - self.centre])[axes]
        chol = np.linalg.cholesky(np.linalg.inv(self.precision)[np.ix_(axes, axes)])
        scales = [self.scales[axis] for axis in axes]
        if len(axes) == 1:
            z = np.linspace(-4.5, 4.5, _CURVE_POINTS)
            values = scales[0].backward(mean + chol[0] * z)
            density = np.exp(scales[0].log_slope(values) - z**2 / 2) / np.sqrt(2 * np.pi)
            return Shape(np.c_[values, density / chol[0]], exact=True)
        angles = np.append(np.linspace(0, 2 * np.pi, 100), np.nan)  # The NaN parts the outlines.
        circle = np.c_[np.cos(angles), np.sin(angles)]
        rings = mean + np.vstack([np.sqrt(-2 * np.log1p(-m)) * circle for m in MASSES]) @ chol.T
        return Shape(np.c_[scales[0].backward(rings[:, 0]), scales[1].backward(rings[:, 1])], True)

    def _squares(self, pairs: _Pairs) -> tuple[Floats, Floats]:
        origins, steps, logqs = _on_scales(pairs, self.scales)
        errors = steps - np.c_[np.ones(len(steps)), origins - self.centre] @ self.drift.T
        return ((errors @ self.precision) * errors).sum(axis=1), logqs


def _on_scales(pairs: _Pairs, scales: Sequence[_Scale]) -> tuple[Floats, Floats, Floats]:
    """The origins, the steps and their log densities, with each element on its own scale."""
    origins = np.column_stack([s.forward(pairs.origins[:, i]) for i, s in enumerate(scales)])
    ends = np.column_stack([s.forward(pairs.ends[:, i]) for i, s in enumerate(scales)])
    slopes = sum(scale.log_slope(pairs.ends[:, i]) for i, scale in enumerate(scales))
    return origins, ends - origins, pairs.logqs - slopes


def _curve(pairs: _Pairs, whole: bool) -> Floats | None:
    """The density of one element around the first origin, whatever its form.

    It is known if the densities from all origins fall on one curve, once each is moved to the first
    on some scale or left in place. Failing that, those from ever nearer origins may.
    """
    origin, everywhere = pairs.origins[0], np.r_[pairs.origins, pairs.ends]
    pairs = pairs.take(np.argsort(np.abs(pairs.origins - origin), kind="stable"))
    scales = [_LINEAR] if whole else [scale for scale in _SCALES if scale.fits(everywhere)]
    count, total = len(pairs.logqs), len(pairs.logqs)
    while count >= _FEWEST_POINTS:
        near, refuted = pairs.take(np.arange(count)), False
        for scale, follows in [(_LINEAR, False), *((scale, True) for scale in scales)]:
            offsets = scale.forward(near.ends) - follows * scale.forward(near.origins)
            line = _collapse(offsets, near.logqs - scale.log_slope(near.ends), whole)
            if line is None:
                continue
            x, log_y, places = line
            if (curve := _density(x, log_y, places[near.drawn], whole)) is None:
                refuted = True
                continue
            values = scale.backward(curve[:, 0] + follows * scale.forward(origin))
            curve = np.c_[values, curve[:, 1] * np.exp(scale.log_slope(values))]
            # A proposal that changes from place to place may end at a fixed bound.
            seen = (near.ends.min() <= values) & (values <= near.ends.max())
            return curve if count == total else curve[seen]
        if refuted and count == total:
            break  # The logged density is not that of the draws. Fewer of them would only hide it.
        count //= 3
    return None


def _collapse(
    offsets: Floats, logqs: Floats, whole: bool
) -> tuple[Floats, Floats, Integers] | None:
    """The one curve that these points lie on, if any: its x, its log y, and each point's place."""
    # The first point comes last here, so that it is tested against the others and not with itself.
    key = np.round(offsets / (np.ptp(offsets) or 1), 10)[::-1]
    _, first, places = np.unique(key, return_index=True, return_inverse=True)
    x, log_y, places = offsets[::-1][first], logqs[::-1][first], places[::-1]
    errors = np.abs(logqs - log_y[places])
    if not whole or len(x) > len(offsets) / 4:  # Too few are repeats: test each by its neighbours.
        if len(x) < 8:
            return None
        for half in (0, 1):
            line = make_interp_spline(x[1 - half :: 2], log_y[1 - half :: 2], k=1)
            errors += np.abs(line(x) - log_y)[places]
    # No point may be visibly off it. Those from the nearest origins vouch for it even in its tails.
    visible = errors * np.exp(logqs - logqs.max())
    close = max(errors[0], np.median(errors[:8]), visible.max() / 2) <= _ON_CURVE
    return (x, log_y, places) if close else None


def _density(x: Floats, log_y: Floats, draws: Integers, whole: bool) -> Floats | None:
    """Rows of (x, density), if the draws, which index ``x``, follow the curve.

    They need not, since a ``logpdf`` may leave out whatever cancels in the ratio.
    """
    log_peak = log_y.max()
    y = np.exp(log_y - log_peak)
    masses = y if whole else np.r_[0, np.diff(x) * (y[1:] + y[:-1]) / 2]
    # A stretch that should hold many draws, and has none, is outside the proposal's support.
    gaps = np.flatnonzero((masses * len(draws) > 15 * masses.sum()) & (not whole))
    masses[gaps] = 0
    if not (masses.any() and len(draws)):
        return None
    seen = np.bincount(draws, minlength=len(x)).cumsum() / len(draws)
    if np.abs(seen - masses.cumsum() / masses.sum()).max() > 1.8 / np.sqrt(len(draws)):
        return None  # By the Kolmogorov-Smirnov test, at the 0.3% level.
    # Few draws prove little, but a complete logpdf has nearly all its mass between the outermost.
    missing = -np.log(masses.sum()) - log_peak
    if -_ON_CURVE < missing < _ON_CURVE + 4 / len(draws) and (log_peak != 0 or np.ptp(y) > 0):
        y = y * np.exp(log_peak)
    elif len(draws) >= _MANY_DRAWS and np.ptp(y) > 0:
        y = y / masses.sum()
    else:
        return None
    ends = np.c_[x[gaps - 1], x[gaps]].ravel()
    return np.c_[np.insert(x, gaps.repeat(2), ends), np.insert(y, gaps.repeat(2), 0)]
