"""A proposal that is a PyMC distribution or random expression, compiled with the model."""

import re
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.discrete import DiscreteUniformRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.model.core import BlockModelAccess
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.basic import IntegersRV
from pytensor.tensor.random.op import RandomVariable

from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.routine import Routine
from pymc_mhext.proposals.derivation import (
    Piece,
    derive,
    is_noise,
    is_whole,
    noise_in,
    refuse_wrong_derivation,
    shapes_of,
    split,
    uncast,
    unchanged,
)
from pymc_mhext.proposals.request import (
    GRADIENT,
    STEP_SIZE,
    Request,
    read_request,
    supply,
    warn_of_misplaced_names,
)
from pymc_mhext.proposals.user import (
    NAME_VARS,
    UserProposal,
    label_of,
    repeats,
    require_matching_kind,
    shape_of,
    span_of,
    wrong_shape,
)
from pymc_mhext.target import Layout, Slot, Target
from pymc_mhext.target.identity import digest
from pymc_mhext.target.layout import as_tensor, join

# Calls to a function that shows no noise. A NumPy coin would agree in all once in a million.
_REPEATED_CALLS = 20
_NUMPY_NOISE = re.compile(r"\b(np|numpy)[./\\]random\b|\.rvs\(")  # In a traceback.
_FOR_NUMPY = "For NumPy or SciPy code, write an object with sample and logpdf methods."
_OTHER_WAYS = (
    "Write it as a distribution, or as an object with sample and logpdf methods. If a step and "
    "its reverse are equally likely, pass symmetric=True."
)


def independent(distribution: Variable, slots: Sequence[Slot], layout: Layout) -> UserProposal:
    """Wrap a distribution that does not depend on the state."""
    if distribution in layout.model.basic_RVs:
        raise TypeError(
            f"{label_of(slots)} is the model's own variable {distribution.name!r}. Use a "
            "distribution outside the model, such as pm.Normal.dist(0, 1)."
        )
    if set(layout.variables).intersection(ancestors([distribution])):
        raise ValueError(
            f"{label_of(slots)} depends on a variable that it moves. Use RandomWalkMH, with a "
            "function of the current value."
        )
    distribution = uncast(as_tensor(distribution))
    if not noise_in(layout.substitute([distribution])):
        raise TypeError(f"{label_of(slots)} is not random. Use one such as pm.Normal.dist(0, 1).")
    [shape] = shapes_of(layout.substitute([distribution]), layout)
    if size := repeats(slots, shape):
        try:
            noise = [distribution] if is_noise(distribution) else noise_in([distribution])
            noise = [variable for variable in noise if variable not in layout.model.basic_RVs]
            resized = {v: change_dist_size(v, size, expand=True) for v in noise}
            distribution = vectorize_graph(distribution, resized)
        except NotImplementedError:
            raise wrong_shape(slots, shape) from None
    require_matching_kind(slots, is_whole(distribution))
    link = partial(compile_graph, layout.state)
    return _compile(layout.substitute([distribution]), slots, layout, link, symmetric=False)


def walk(
    function: Callable[..., Any],
    slots: Sequence[Slot],
    target: Target,
    symmetric: bool,
    mixed: bool,
) -> UserProposal:
    """Wrap a function from the current values to a random expression for each, or one for all.

    If it is ``mixed`` with other moves, it may draw nothing, as a reflection does.
    """
    layout = target.layout
    if (request := read_request(function, len(slots), slots, layout)) is None:
        raise TypeError(
            f"{label_of(slots)} must take {len(slots)} argument(s): each variable's current value."
            + f" {NAME_VARS}" * (len(slots) > 1)
        )
    warn_of_misplaced_names(function, slots, layout)
    inputs = _Inputs(request, slots, target)
    current = [slot.read(layout.state) for slot in slots]
    results = _trace(partial(function, *current, **inputs.keywords), slots)
    candidates = layout.substitute([uncast(as_tensor(result)) for result in results])
    groups = [slots] if len(results) == 1 else [[slot] for slot in slots]
    for group, candidate, shape in zip(
        groups, candidates, shapes_of(candidates, layout), strict=True
    ):
        if shape != shape_of(group):
            raise wrong_shape(group, shape)
        require_matching_kind(group, is_whole(candidate))
    if not noise_in(candidates) and not (symmetric := symmetric or mixed):
        raise ValueError(
            f"{label_of(slots)} draws nothing at random. Return a PyMC distribution, as in "
            "pm.Normal.dist(x, 1). A move that undoes itself, such as a reflection, belongs in a "
            "weighted list with others."
        )
    proposal = _compile(candidates, slots, layout, inputs.link, symmetric)
    proposal.step_size, proposal.uses_gradient = request.step_size, request.gradient
    proposal.reads_others = request.gradient or bool(request.variables)
    return proposal


class _Inputs:
    """Symbols for what a function asks for, and the routines that give them values."""

    def __init__(self, request: Request, slots: Sequence[Slot], target: Target) -> None:
        self._layout, span = target.layout, span_of(slots)
        self._sources: list[tuple[Routine, int]] = []
        self.keywords: dict[str, Any] = dict(request.variables)
        length = self._layout.state.type.shape[0]
        size = (span.stop - span.start) * request.gradient
        self._extended = pt.dvector("extended", shape=(length + 1 + size,))
        self._extends = request.gradient or request.step_size is not None
        if request.step_size is not None:
            self.keywords[STEP_SIZE] = self._extended[length].astype(pytensor.config.floatX)
        if request.gradient:
            self._sources = [(target.gradient(slots), size)]
            places = (Slot(s.variable, length + 1 + s.start - span.start, s.shape) for s in slots)
            parts = tuple(place.read(self._extended) for place in places)
            self.keywords[GRADIENT] = parts if len(parts) > 1 else parts[0]

    def link(
        self,
        y: Variable | None = None,
        *,
        returns: Sequence[Variable] = (),
        writes: Variable | None = None,
        at: int = 0,
    ) -> Routine:
        """Like ``compile_graph``, for an expression of the state and of these symbols."""
        state = self._layout.state
        if not self._extends:
            return compile_graph(state, y, returns=returns, writes=writes, at=at)
        within = {state: self._extended[: state.type.shape[0]]}
        move = partial(graph_replace, replace=within, strict=False)
        returns, writes = list(map(move, returns)), None if writes is None else move(writes)
        callee = compile_graph(self._extended, y, returns=returns, writes=writes, at=at)
        return supply(callee, self._layout, self._sources)


def _trace(call: Callable[[], Any], slots: Sequence[Slot]) -> list[Variable]:
    """The function's expressions. Any number that it drew with NumPy would be frozen into them."""
    results = _call(call, slots)
    for _ in range(1 if noise_in(results) else _REPEATED_CALLS):
        if _constants(_call(call, slots)) != _constants(results):
            raise _draws_outside_pymc(slots)
    return results


def _call(call: Callable[[], Any], slots: Sequence[Slot]) -> list[Variable]:
    with BlockModelAccess(error_msg_on_access="A proposal must use .dist, as in pm.Normal.dist."):
        try:
            result = call()
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            if any(_NUMPY_NOISE.search(f"{frame.filename} {frame.line}") for frame in frames):
                raise _draws_outside_pymc(slots) from error
            error.add_note(f"{label_of(slots)} is called with symbolic values. {_FOR_NUMPY}")
            raise
    results = list(result) if isinstance(result, list | tuple) else [result]
    if len(results) not in (1, len(slots)) or not all(isinstance(r, Variable) for r in results):
        raise TypeError(
            f"{label_of(slots)} must return one PyMC distribution or expression for each "
            f"variable, but returned {result!r}. {_FOR_NUMPY}"
        )
    return results


def _constants(graphs: Sequence[Variable]) -> str:
    return digest(v.data for v in graph_inputs(graphs) if isinstance(v, Constant))


def _draws_outside_pymc(slots: Sequence[Slot]) -> TypeError:
    return TypeError(
        f"{label_of(slots)} draws with np.random, SciPy or the like. A function is compiled, not "
        "run at each transition, so it must return a PyMC expression, as in "
        f"x + pm.Normal.dist(0, 1). {_FOR_NUMPY}"
    )


def _compile(
    candidates: list[Variable],
    slots: Sequence[Slot],
    layout: Layout,
    link: Callable[..., Routine],
    symmetric: bool,
) -> UserProposal:
    span, y = span_of(slots), layout.state.type("candidate")
    pieces: list[Piece] = []
    start = span.start
    for candidate, shape in zip(candidates, shapes_of(candidates, layout), strict=True):
        places = start + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        pieces += split(candidate, places, layout)
        start += places.size
    kept = np.zeros(layout.size, dtype=bool)
    for piece in unchanged(pieces, layout):
        kept[piece.places[piece.places >= 0]] = True
        pieces = [other for other in pieces if other is not piece]
    logq = None
    try:
        if not symmetric:
            refuse_wrong_derivation(pieces, slots, layout)
        logq = link(y, returns=[derive(pieces, layout, y)])
    except NotImplementedError as error:
        if not symmetric:
            raise ValueError(
                f"{label_of(slots)} has no density that pm.logp can derive. {_OTHER_WAYS}"
            ) from error
    draw = link(writes=_with_compiled_draws(join(candidates)), at=span.start)
    custom = any(isinstance(variable.owner.op, CustomDistRV) for variable in noise_in(candidates))
    plain = all(isinstance(piece.expression.owner_op, RandomVariable) for piece in pieces)
    return UserProposal(
        slots, draw, logq, plain and not custom, not custom, candidates, kept=kept[span]
    )


def _with_compiled_draws(graph: Variable) -> Variable:
    """PyMC draws a uniform integer, as for an index, through SciPy, which takes 100 µs."""
    while slow := [v for v in noise_in([graph]) if isinstance(v.owner.op, DiscreteUniformRV)]:
        rng, size, lower, upper = slow[0].owner.inputs
        fast = IntegersRV().make_node(rng, size, lower.astype("int64"), upper.astype("int64") + 1)
        outputs = zip(slow[0].owner.outputs, fast.outputs, strict=True)
        graph = graph_replace(graph, dict(outputs), strict=False)
    return graph
