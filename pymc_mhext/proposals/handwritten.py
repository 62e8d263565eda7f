"""A proposal that is an object with ``sample`` and ``logpdf`` methods."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.native.routine import Pair, Rng, python_routine
from pymc_mhext.proposals.user import UserProposal, label_of, shape_of, span_of, takes, wrong_shape
from pymc_mhext.target import Slot


def handwritten(proposal: Any, slots: Sequence[Slot], walk: bool, symmetric: bool) -> UserProposal:
    """Wrap the object. A walk's methods also receive the current value."""
    _require_arguments(proposal, slots, walk)
    has_density = callable(getattr(proposal, "logpdf", None))
    if not has_density and not symmetric:
        escape = ", or pass symmetric=True if a step and its reverse are equally likely"
        raise TypeError(
            f"{label_of(slots)} has no logpdf method. Add "
            + (f"logpdf(candidate, current){escape}." if walk else "logpdf(x).")
        )
    adapter = _Adapter(proposal, slots, walk)
    result = UserProposal(slots, python_routine(adapter.draw), None, False, normalised=False)
    if has_density:
        logq = adapter.walk_logq if walk else adapter.logq
        result.logq, result.forgiving_logq = python_routine(logq), python_routine(_forgiving(logq))
    return result


def _require_arguments(proposal: Any, slots: Sequence[Slot], walk: bool) -> None:
    wanted = {"sample": ["rng", "current"], "logpdf": ["candidate", "current"]}
    for name, arguments in (wanted if walk else {"sample": ["rng"], "logpdf": ["x"]}).items():
        method = getattr(proposal, name, None)
        if callable(method) and not takes(method, len(arguments)):
            other = "ignores the current value belongs in IndependentMH"
            if not walk:
                other = "depends on the current value belongs in RandomWalkMH"
            raise TypeError(
                f"{label_of(slots)} must have the method {name}({', '.join(arguments)}). A "
                f"proposal that {other}."
            )


def _forgiving(logq: Callable[..., Pair]) -> Callable[..., Pair]:
    def forgiving(x: Floats, y: Floats, rng: Rng) -> Pair:
        try:
            return logq(x, y, rng)
        except (ArithmeticError, AssertionError, LookupError, ValueError):
            return -np.inf, 0.0

    return forgiving


class _Adapter:
    def __init__(self, proposal: Any, slots: Sequence[Slot], walk: bool) -> None:
        self._proposal, self._slots, self._walk = proposal, slots, walk
        self._span, self._shape = span_of(slots), shape_of(slots)
        self._integers = [slot for slot in slots if slot.integer]
        self._dtype = np.int64 if len(self._integers) == len(slots) else np.float64
        # The current state was a candidate once, so its density is known.
        self._remembered = lru_cache(maxsize=4)(self._logpdf)

    def draw(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        sample = self._proposal.sample
        drawn = sample(rng, self._read(x)) if self._walk else sample(rng)
        candidate = self._numbers(drawn, "sample")
        # SciPy's multivariate families put an axis of length one before a single draw.
        if candidate.shape != self._shape and not self._differs_by_ones(candidate.shape):
            raise wrong_shape(self._slots, candidate.shape)
        y[self._span] = candidate.ravel()
        for slot in self._integers:
            if (y[slot.span] % 1).any():
                raise TypeError(
                    f"{label_of(self._slots)} gave {slot.view(y)} for the integer {slot.name!r}. "
                    "Its sample method must return whole numbers."
                )
        return 0.0, 0.0

    def walk_logq(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        return self._total(self._proposal.logpdf(self._read(y), self._read(x))), 0.0

    def logq(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        return self._remembered(y.tobytes()), 0.0

    def _logpdf(self, state: bytes) -> float:
        return self._total(self._proposal.logpdf(self._read(np.frombuffer(state))))

    def _read(self, state: Floats) -> Any:
        """A copy, since the user's code may change it in place."""
        if not self._shape:
            return self._dtype(state[self._span.start])
        return state[self._span].astype(self._dtype).reshape(self._shape)

    def _differs_by_ones(self, shape: tuple[int, ...]) -> bool:
        return [n for n in shape if n != 1] == [n for n in self._shape if n != 1]

    def _total(self, logpdf: Any) -> float:
        return logpdf if isinstance(logpdf, float) else float(self._numbers(logpdf, "logpdf").sum())

    def _numbers(self, result: Any, method: str) -> Floats:
        try:
            if result is not None:  # NumPy would read a forgotten `return` as NaN.
                return np.asarray(result, float)
        except (TypeError, ValueError):
            pass
        raise TypeError(
            f"{label_of(self._slots)} returned {result!r} from {method}, which must return a "
            "number or one array of them."
        )
