"""An independence proposal that is a SciPy distribution."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.stats import rv_continuous, rv_discrete, rv_histogram

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.kernel.state import Counter
from pymc_mhext.native.routine import Pair, Rng, python_routine
from pymc_mhext.proposals.user import (
    UserProposal,
    label_of,
    repeats,
    require_matching_kind,
    span_of,
)
from pymc_mhext.target import Slot

_BATCH = 1024  # A SciPy call costs about 50 µs, however few numbers it handles.
_MOST_KNOWN = 8 * _BATCH  # Densities kept for the way back. A forgotten one costs a SciPy call.
_TIME = int(Counter.TIME)
# SciPy wraps these families' draws onto a fixed turn of the circle, but not their densities.
_WRAPPED = {"vonmises": -np.pi, "vonmises_line": -np.pi, "wrapcauchy": 0.0}


def is_scipy(proposal: Any) -> bool:
    """Whether this is one of SciPy's distribution objects, or a user's subclass of one."""
    in_scipy = type(proposal).__module__.startswith("scipy.stats")
    return in_scipy or isinstance(proposal, rv_continuous | rv_discrete)


def frozen(distribution: Any, slots: Sequence[Slot]) -> UserProposal:
    """Wrap a frozen distribution, or one of the newer kind such as ``scipy.stats.Normal()``."""
    if isinstance(distribution, rv_histogram) or hasattr(distribution, "xk"):
        distribution = distribution()  # Made from data, so it has no parameters to wait for.
    if callable(distribution) or not any(hasattr(distribution, name) for name in ("rvs", "sample")):
        raise TypeError(
            f"{label_of(slots)} is not a frozen distribution. Freeze a family by calling it with "
            "its parameters, as in scipy.stats.norm(0, 1), or write an object with sample(rng) "
            "and logpdf(x)."
        )
    return _Frozen(_Adapter(distribution, slots), slots)


class _Frozen(UserProposal):
    """Calls SciPy once for many rows, and gives each chain a stream of candidates."""

    def __init__(self, adapter: _Adapter, slots: Sequence[Slot]) -> None:
        def draw(x: Floats, y: Floats, rng: Rng) -> Pair:
            y[adapter.span] = adapter.sample(1, rng)[0]
            return 0.0, 0.0

        def logq(x: Floats, y: Floats, rng: Rng) -> Pair:
            return adapter.logpdf(y[None, adapter.span])[0], 0.0

        def for_chain(rng: Rng, counters: Integers) -> UserProposal:
            stream = _Stream(adapter, int(rng.integers(2**63)), counters)
            routines = python_routine(stream.draw), python_routine(stream.logq)
            return UserProposal(slots, *routines, self.from_library, self.normalised)

        routines = python_routine(draw), python_routine(logq)
        # A univariate family may be the user's own, or wrapped, so its draws are tested.
        trusted = not adapter.univariate
        super().__init__(slots, *routines, trusted, adapter.is_normalised(), for_chain=for_chain)
        self._adapter = adapter

    def sample(self, states: Floats, rng: Rng) -> Floats:
        candidates = states.copy()
        candidates[:, self.span] = self._adapter.sample(len(states), rng)
        return candidates

    def logpdf(self, candidates: Floats, states: Floats, rng: Rng, own: bool = False) -> Floats:
        return self._adapter.logpdf(candidates[:, self.span]) if len(states) else np.empty(0)


class _Adapter:
    """Draws and densities for many candidates at once, one in each row."""

    def __init__(self, distribution: Any, slots: Sequence[Slot]) -> None:
        self._distribution, self.span = distribution, span_of(slots)
        self._family = type(distribution).__name__
        self.univariate = "_multivariate" not in type(distribution).__module__
        self._turn = _WRAPPED.get(getattr(getattr(distribution, "dist", None), "name", ""))
        try:
            example = self._draw(None, np.random.default_rng(0))
        except ValueError as error:
            raise ValueError(f"{label_of(slots)} cannot be drawn from: {error}") from error
        discrete = "Discrete" in str(type(distribution).__mro__) or not hasattr(distribution, "pdf")
        require_matching_kind(slots, discrete or self._family == "rv_discrete_frozen")
        self._logpdf = distribution.logpmf if slots[0].integer else distribution.logpdf
        # Some multivariate families put an axis of length one before a single draw.
        self._shape = np.shape(example if self.univariate else np.squeeze(example))
        self._repeats = repeats(slots, self._shape)

    def is_normalised(self) -> bool:
        """SciPy's own densities are. A user's subclass may have left out its constant."""
        family = getattr(self._distribution, "dist", self._distribution)
        if type(family).__module__.startswith("scipy.stats"):
            return True
        return not self._shape and abs(self._distribution.expect(np.ones_like) - 1) < 1e-5

    def sample(self, count: int, rng: Rng) -> Floats:
        size: Any = (count, *self._repeats)
        if not self.univariate:
            size = math.prod(size)  # Some families take only a number.
        elif hasattr(self._distribution, "rvs"):
            size += self._shape  # Only here does `size` include the parameters' own shape.
        return np.asarray(self._draw(size, rng), float).reshape(count, -1)

    def logpdf(self, rows: Floats) -> Floats:
        with np.errstate(all="ignore"):
            logq = self._each_logpdf(rows.reshape(-1, *self._shape))
            logq = np.reshape(logq, (len(rows), -1)).sum(axis=1)
        if self._turn is not None:
            logq[((rows < self._turn) | (rows > self._turn + 2 * np.pi)).any(axis=1)] = -np.inf
        return np.where(np.isnan(logq), -np.inf, logq)

    def _each_logpdf(self, draws: Floats) -> Any:
        if self._family == "dirichlet_frozen":
            logq = np.full(len(draws), -np.inf)  # SciPy raises off the simplex.
            valid = (draws > 0).all(axis=1) & (abs(draws.sum(axis=1) - 1) < 1e-6)
            if valid.any():
                logq[valid] = self._logpdf((draws[valid] / draws[valid].sum(1, keepdims=True)).T)
            return logq
        if self.univariate or len(self._shape) == 1:
            return self._logpdf(draws)
        return [self._logpdf(draw) for draw in draws]

    def _draw(self, size: Any, rng: Rng) -> Any:
        if not hasattr(self._distribution, "rvs"):
            return self._distribution.sample(size or (), rng=rng)
        return self._distribution.rvs(**({"size": size} if size else {}), random_state=rng)


class _Stream:
    """Candidates made in batches. Number ``t`` depends only on ``t``, so a chain can rewind."""

    def __init__(self, adapter: _Adapter, seed: int, counters: Integers) -> None:
        self._adapter, self._seed, self._counters = adapter, seed, counters
        self._span = adapter.span
        self._batch = lru_cache(maxsize=2)(self._make_batch)
        self._known: dict[bytes, float] = {}

    def _make_batch(self, number: int) -> tuple[Floats, list[float]]:
        rows = self._adapter.sample(_BATCH, np.random.default_rng([self._seed, number]))
        return rows, self._adapter.logpdf(rows).tolist()

    def draw(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        number, row = divmod(int(self._counters[_TIME]), _BATCH)
        rows, logq = self._batch(number)
        y[self._span] = rows[row]
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        self._known[rows[row].tobytes()] = logq[row]
        return 0.0, 0.0

    def logq(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        own = y[self._span]
        if (key := own.tobytes()) not in self._known:
            self._known[key] = float(self._adapter.logpdf(own[None])[0])
        return self._known[key], 0.0
