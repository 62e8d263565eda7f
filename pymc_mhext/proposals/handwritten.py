"""A proposal that is an object with ``sample`` and ``logpdf`` methods."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.native.routine import Pair, Rng, python_routine
from pymc_mhext.proposals.user import UserProposal, label_of, shape_of, span_of, wrong_shape
from pymc_mhext.target import Slot


def handwritten(proposal: Any, slots: Sequence[Slot], walk: bool, symmetric: bool) -> UserProposal:
    """Wrap the object. A walk's methods also receive the current value."""
    has_density = callable(getattr(proposal, "logpdf", None))
    if not has_density and not symmetric:
        escape = ", or pass symmetric=True if a step and its reverse are equally likely"
        raise TypeError(
            f"{label_of(slots)} has no logpdf method. Add "
            + (f"logpdf(candidate, current){escape}." if walk else "logpdf(x).")
        )
    adapter = _Adapter(proposal, slots, walk)
    logq = python_routine(adapter.walk_logq if walk else adapter.logq) if has_density else None
    return UserProposal(
        slots, python_routine(adapter.draw), logq, from_library=False, normalised=False
    )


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
        candidate = np.asarray(sample(rng, self._read(x)) if self._walk else sample(rng), float)
        if candidate.shape != self._shape and (candidate.size, *self._shape) not in ((1,), (1, 1)):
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
        return _total(self._proposal.logpdf(self._read(y), self._read(x))), 0.0

    def logq(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        return self._remembered(y.tobytes()), 0.0

    def _logpdf(self, state: bytes) -> float:
        return _total(self._proposal.logpdf(self._read(np.frombuffer(state))))

    def _read(self, state: Floats) -> Any:
        """A copy, since the user's code may change it in place."""
        if not self._shape:
            return self._dtype(state[self._span.start])
        return state[self._span].astype(self._dtype).reshape(self._shape)


def _total(logpdf: Any) -> float:
    return logpdf if isinstance(logpdf, float) else float(np.sum(logpdf))
