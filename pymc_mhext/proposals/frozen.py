"""An independence proposal that is a SciPy distribution."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.kernel import Counter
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
_TIME = int(Counter.TIME)


def is_scipy(proposal: Any) -> bool:
    """Whether this is one of SciPy's distribution objects."""
    return type(proposal).__module__.startswith("scipy.stats")


def frozen(distribution: Any, slots: Sequence[Slot]) -> UserProposal:
    """Wrap a frozen distribution, or one of the newer kind such as ``scipy.stats.Normal()``."""
    if callable(distribution) and not hasattr(distribution, "sample"):
        raise TypeError(
            f"{label_of(slots)} is a family of distributions. Freeze it by calling it with its "
            "parameters, as in scipy.stats.norm(0, 1)."
        )
    adapter = _Adapter(distribution, slots)

    def for_chain(rng: Rng, counters: Integers) -> UserProposal:
        return _Stream(adapter, int(rng.integers(2**63)), lambda: counters[_TIME]).bind(proposal)

    # Outside a chain, as in the checks, candidates are simply taken in turn.
    turns = iter(range(2**62))
    stream = _Stream(adapter, 0, lambda: next(turns))
    proposal = UserProposal(slots, *stream.routines(), True, True, for_chain=for_chain)
    return proposal


class _Adapter:
    """Draws and densities for many candidates at once, one in each row."""

    def __init__(self, distribution: Any, slots: Sequence[Slot]) -> None:
        self._distribution, self.span = distribution, span_of(slots)
        self._family = type(distribution).__name__
        self._univariate = "_multivariate" not in type(distribution).__module__
        example = self._draw(None, np.random.default_rng(0))
        discrete = "Discrete" in str(type(distribution).__mro__) or not hasattr(distribution, "pdf")
        require_matching_kind(slots, discrete or self._family == "rv_discrete_frozen")
        self._logpdf = distribution.logpmf if slots[0].integer else distribution.logpdf
        # Some multivariate families put an axis of length one before a single draw.
        self._shape = np.shape(example if self._univariate else np.squeeze(example))
        self._repeats = repeats(slots, self._shape)

    def sample(self, count: int, rng: Rng) -> Floats:
        size = (count, *self._repeats)
        if self._univariate and hasattr(self._distribution, "rvs"):
            size += self._shape  # Only here does `size` include the parameters' own shape.
        return np.asarray(self._draw(size, rng), float).reshape(count, -1)

    def logpdf(self, rows: Floats) -> Floats:
        draws = rows.reshape(-1, *self._shape)
        if self._family == "dirichlet_frozen":
            logq = np.full(len(draws), -np.inf)  # SciPy raises off the simplex.
            valid = (draws > 0).all(axis=1) & (abs(draws.sum(axis=1) - 1) < 1e-6)
            if valid.any():
                logq[valid] = self._logpdf((draws[valid] / draws[valid].sum(1, keepdims=True)).T)
        elif self._univariate or len(self._shape) == 1:
            logq = self._logpdf(draws)
        else:
            logq = np.array([self._logpdf(draw) for draw in draws])
        return np.reshape(logq, (len(rows), -1)).sum(axis=1)

    def _draw(self, size: tuple[int, ...] | None, rng: Rng) -> Any:
        if not hasattr(self._distribution, "rvs"):
            return self._distribution.sample(size or (), rng=rng)
        return self._distribution.rvs(**({"size": size} if size else {}), random_state=rng)


class _Stream:
    """Candidates made in batches. Number ``t`` depends only on ``t``, so a chain can rewind."""

    def __init__(self, adapter: _Adapter, seed: int, clock: Callable[[], int]) -> None:
        self._adapter, self._seed, self._clock, self._span = adapter, seed, clock, adapter.span
        self._batch = lru_cache(maxsize=2)(self._make_batch)
        self._known: dict[bytes, float] = {}

    def routines(self) -> tuple[Any, Any]:
        return python_routine(self._draw), python_routine(self._logq)

    def bind(self, proposal: UserProposal) -> UserProposal:
        draw, logq = self.routines()
        return replace(proposal, draw=draw, logq=logq)

    def _make_batch(self, number: int) -> tuple[Floats, list[float]]:
        rows = self._adapter.sample(_BATCH, np.random.default_rng([self._seed, number]))
        return rows, self._adapter.logpdf(rows).tolist()

    def _draw(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        number, row = divmod(int(self._clock()), _BATCH)
        rows, logq = self._batch(number)
        y[self._span] = rows[row]
        if len(self._known) > 8 * _BATCH:
            self._known.clear()
        self._known[rows[row].tobytes()] = logq[row]
        return 0.0, 0.0

    def _logq(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        own = y[self._span]
        if (key := own.tobytes()) not in self._known:
            self._known[key] = float(self._adapter.logpdf(own[None])[0])
        return self._known[key], 0.0
