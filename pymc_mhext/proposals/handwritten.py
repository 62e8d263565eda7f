"""A proposal that is an object with ``sample`` and ``logpdf`` methods."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.routine import Pair, Rng, Routine, python_routine
from pymc_mhext.proposals.derivation import shapes_of
from pymc_mhext.proposals.request import GRADIENT, STEP_SIZE, Request, read_request, supply
from pymc_mhext.proposals.user import UserProposal, label_of, shape_of, span_of, takes, wrong_shape
from pymc_mhext.target import Slot, Target
from pymc_mhext.target.layout import join


def handwritten(
    proposal: Any, slots: Sequence[Slot], target: Target | None = None, symmetric: bool = False
) -> UserProposal:
    """Wrap the object. With a target it is a walk, whose methods also receive the current value."""
    walk = target is not None
    requests = {
        name: _read_method(proposal, name, slots, target)
        for name in ("sample", "logpdf")
        if callable(getattr(proposal, name, None))
    }
    if "logpdf" not in requests and not symmetric:
        escape = ", or pass symmetric=True if a step and its reverse are equally likely"
        raise TypeError(
            f"{label_of(slots)} has no logpdf method. Add "
            + (f"logpdf(candidate, current){escape}." if walk else "logpdf(x).")
        )
    keywords = {name: _Keywords(request, slots, target) for name, request in requests.items()}
    adapter = _Adapter(proposal, slots, walk, keywords)
    result = UserProposal(slots, keywords["sample"].link(adapter.draw), None, False, False)
    if "logpdf" in requests:
        logq, link = adapter.walk_logq if walk else adapter.logq, keywords["logpdf"].link
        result.logq, result.forgiving_logq = link(logq), link(_forgiving(logq))
    result.author = proposal
    result.graphs = [graph for request in requests.values() for graph in request.variables.values()]
    result.uses_gradient = any(request.gradient for request in requests.values())
    result.reads_others = result.uses_gradient or bool(result.graphs)
    result.step_size = next(filter(None, (r.step_size for r in requests.values())), None)
    return result


def _read_method(proposal: Any, name: str, slots: Sequence[Slot], target: Target | None) -> Request:
    method = getattr(proposal, name)
    if target is None:
        arguments = "rng" if name == "sample" else "x"
        request = Request() if takes(method, 1) else None
        other = "depends on the current value, or on other variables, belongs in RandomWalkMH"
    else:
        arguments = "rng, current" if name == "sample" else "candidate, current"
        request = read_request(method, 2, slots, target.layout)
        other = "ignores the current value belongs in IndependentMH"
    if request is None:
        raise TypeError(
            f"{label_of(slots)} must have the method {name}({arguments}). A proposal that {other}."
        )
    return request


class _Keywords:
    """Reads what a method asks for from the extended state."""

    def __init__(self, request: Request, slots: Sequence[Slot], target: Target | None) -> None:
        self._fields: list[tuple[str, slice, tuple[int, ...], Any]] = []
        self._sources: list[tuple[Routine, int]] = []
        if target is None or request == Request():
            return
        layout = self._layout = target.layout
        self._end = layout.state.type.shape[0]
        if request.step_size is not None:
            self._add(STEP_SIZE, (), "float64")
        self._end = layout.state.type.shape[0] + 1
        if request.gradient:
            size = self._add(GRADIENT, shape_of(slots), "float64")
            self._sources.append((target.gradient(slots), size))
        if graphs := list(request.variables.values()):
            dtypes = [graph.dtype for graph in graphs]
            size = sum(
                map(self._add, request.variables, shapes_of(graphs, layout), dtypes, strict=True)
            )
            self._sources.append((compile_graph(layout.state, writes=join(graphs)), size))

    def __call__(self, x: Floats) -> dict[str, Any]:
        """Copies, since the user's code may keep or change them."""
        return {
            name: x[span].astype(dtype).reshape(shape) if shape else dtype(x[span.start])
            for name, span, shape, dtype in self._fields
        }

    def link(self, function: Callable[[Floats, Floats, Rng], Pair]) -> Routine:
        """A routine that calls the function with the state that it needs."""
        callee = python_routine(function)
        return supply(callee, self._layout, self._sources) if self._fields else callee

    def _add(self, name: str, shape: tuple[int, ...], dtype: str) -> int:
        span = slice(self._end, self._end + math.prod(shape))
        self._fields.append((name, span, shape, np.dtype(dtype).type))
        self._end = span.stop
        return math.prod(shape)


def _forgiving(logq: Callable[..., Pair]) -> Callable[..., Pair]:
    def forgiving(x: Floats, y: Floats, rng: Rng) -> Pair:
        try:
            return logq(x, y, rng)
        except ArithmeticError, AssertionError, LookupError, ValueError:
            return -np.inf, 0.0

    return forgiving


class _Adapter:
    def __init__(
        self, proposal: Any, slots: Sequence[Slot], walk: bool, keywords: dict[str, _Keywords]
    ) -> None:
        self._proposal, self._slots, self._walk = proposal, slots, walk
        self._keywords = keywords
        self._span, self._shape = span_of(slots), shape_of(slots)
        self._integers = [slot for slot in slots if slot.integer]
        self._dtype = np.int64 if len(self._integers) == len(slots) else np.float64
        # The current state was a candidate once, so its density is known.
        self._remembered = lru_cache(maxsize=4)(self._logpdf)

    def draw(self, x: Floats, y: Floats, rng: Rng) -> Pair:
        sample, asked = self._proposal.sample, self._keywords["sample"](x)
        drawn = sample(rng, self._read(x), **asked) if self._walk else sample(rng)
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
        asked = self._keywords["logpdf"](x)
        return self._total(self._proposal.logpdf(self._read(y), self._read(x), **asked)), 0.0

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
        except TypeError, ValueError:
            pass
        raise TypeError(
            f"{label_of(self._slots)} returned {result!r} from {method}, which must return a "
            "number or one array of them."
        )
