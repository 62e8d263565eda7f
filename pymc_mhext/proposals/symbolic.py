"""A proposal that is a PyMC distribution or random expression, whose density PyMC derives."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.model.core import BlockModelAccess
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import basic as scalar
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp
from pytensor.tensor.random.type import RandomType

from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.proposals.user import (
    UserProposal,
    label_of,
    repeats,
    require_matching_kind,
    shape_of,
    span_of,
    takes,
    wrong_shape,
)
from pymc_mhext.target import Layout, Slot
from pymc_mhext.target.density import derive_logps
from pymc_mhext.target.layout import as_tensor, join
from pymc_mhext.target.variables import is_integer

_FLATTENING = (scalar.Clip, scalar.Maximum, scalar.Minimum)
_ROUNDING = (scalar.RoundHalfToEven, scalar.RoundHalfAwayFromZero, scalar.Floor, scalar.Ceil)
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
    distribution = _uncast(as_tensor(distribution))
    if not _random(layout.substitute([distribution])):
        raise TypeError(f"{label_of(slots)} is not random. Use one such as pm.Normal.dist(0, 1).")
    [shape] = _shapes(layout.substitute([distribution]), layout)
    if size := repeats(slots, shape):
        try:
            noise = [distribution] if _is_random(distribution) else _random([distribution])
            noise = [variable for variable in noise if variable not in layout.model.basic_RVs]
            resized = {v: change_dist_size(v, size, expand=True) for v in noise}
            distribution = vectorize_graph(distribution, resized)
        except NotImplementedError:
            raise wrong_shape(slots, shape) from None
    require_matching_kind(slots, _is_whole(distribution))
    return _compile(layout.substitute([distribution]), slots, layout, symmetric=False)


def walk(
    function: Callable[..., Any], slots: Sequence[Slot], layout: Layout, symmetric: bool
) -> UserProposal:
    """Wrap a function from the current values to a random expression for each, or one for all."""
    current = [slot.read(layout.state) for slot in slots]
    if not takes(function, len(current)):
        raise TypeError(
            f"{label_of(slots)} must take {len(slots)} argument(s): each variable's current value."
        )
    with BlockModelAccess(error_msg_on_access="A proposal must use .dist, as in pm.Normal.dist."):
        try:
            result = function(*current)
        except Exception as error:
            error.add_note(f"{label_of(slots)} is called once, with symbolic values. {_FOR_NUMPY}")
            raise
    results = list(result) if isinstance(result, list | tuple) else [result]
    groups = [slots] if len(results) == 1 else [[slot] for slot in slots]
    if len(results) != len(groups) or not all(isinstance(r, Variable) for r in results):
        raise TypeError(
            f"{label_of(slots)} must return one PyMC distribution or expression for each "
            f"variable, but returned {result!r}. {_FOR_NUMPY}"
        )
    candidates = layout.substitute([_uncast(as_tensor(r)) for r in results])
    for group, candidate, shape in zip(
        groups, candidates, _shapes(candidates, layout), strict=True
    ):
        if shape != shape_of(group):
            raise wrong_shape(group, shape)
        require_matching_kind(group, _is_whole(candidate))
    return _compile(candidates, slots, layout, symmetric)


def _compile(
    candidates: list[Variable], slots: Sequence[Slot], layout: Layout, symmetric: bool
) -> UserProposal:
    x, y = layout.state, layout.state.type("candidate")
    start = span_of(slots).start
    logq = None
    try:
        if not symmetric:
            _refuse_wrong_derivation(candidates, slots, layout)
        logq = compile_graph(x, y, returns=[_derive(candidates, slots, layout, y)])
    except NotImplementedError as error:
        if not symmetric:
            raise ValueError(
                f"{label_of(slots)} has no density that pm.logp can derive. {_OTHER_WAYS}"
            ) from error
    draw = compile_graph(x, writes=join(candidates), at=start)
    noise = _random(candidates)
    custom = any(isinstance(variable.owner.op, CustomDistRV) for variable in noise)
    plain = not custom and all(
        c.owner and isinstance(c.owner.op, RandomVariable) for c in candidates
    )
    return UserProposal(slots, draw, logq, plain, normalised=not custom, graphs=candidates)


def _derive(candidates: list[Variable], slots: Sequence[Slot], layout: Layout, y: Any) -> Variable:
    stand_ins, values, start = [], [], span_of(slots).start
    for candidate, shape in zip(candidates, _shapes(candidates, layout), strict=True):
        slot = Slot(candidate, start, shape)
        stand_ins.append(candidate.type())
        values.append(slot.read(y))
        start = slot.span.stop
    if len(set(candidates)) < len(candidates):
        raise NotImplementedError("Two variables are given the same random draw.")
    try:
        with warnings.catch_warnings(action="ignore"):
            logps = derive_logps(dict(zip(candidates, stand_ins, strict=True)))
    except (RuntimeError, ValueError) as error:
        raise NotImplementedError(str(error)) from error
    total = pt.add(0.0, *(logp.sum() for logp in logps))
    if _random([total]):
        raise NotImplementedError("A random variable is left in the derived density.")
    return graph_replace(total, dict(zip(stand_ins, values, strict=True)), strict=False)


def _refuse_wrong_derivation(
    candidates: list[Variable], slots: Sequence[Slot], layout: Layout
) -> None:
    """``pm.logp`` gives these a density that is not the density of their draws."""
    noise = set(_random(candidates))
    if not noise:
        return
    continuous = [candidate for candidate in candidates if not _is_whole(candidate)]
    for variable in ancestors(continuous):
        op = variable.owner.op if variable.owner else None
        flattens = isinstance(_scalar_op(variable), _FLATTENING)
        if isinstance(op, CensoredRV) or (flattens and noise.intersection(ancestors([variable]))):
            raise ValueError(
                f"{label_of(slots)} has a point mass, as clipping or censoring makes, so it has "
                "no density. Leave it unclipped, since a candidate outside the support is simply "
                "rejected, or use pm.Truncated.dist."
            )
    draws, elements = (
        sum(int(np.prod(shape)) for shape in _shapes(list(group), layout))
        for group in (noise, candidates)
    )
    if draws < elements:
        raise ValueError(
            f"{label_of(slots)} shares {draws} random number(s) among {elements} elements, so it "
            "has no density. Give the noise the variable's shape, as in "
            "pm.Normal.dist(0, 1, shape=x.shape)."
        )


def _random(graphs: Sequence[Variable]) -> list[Variable]:
    return list(filter(_is_random, ancestors(graphs)))


def _is_random(variable: Variable) -> bool:
    op = variable.owner and variable.owner.op
    return isinstance(op, RNGConsumerOp) and not isinstance(variable.type, RandomType)


def _scalar_op(variable: Variable) -> Any:
    return variable.owner and getattr(variable.owner.op, "scalar_op", None)


def _is_whole(variable: Variable) -> bool:
    """Whether it takes whole values only, as ``k + pt.round(noise)`` does despite its type."""
    if is_integer(variable) or isinstance(_scalar_op(variable), _ROUNDING):
        return True
    adds = isinstance(_scalar_op(variable), scalar.Add | scalar.Sub)
    return adds and all(map(_is_whole, variable.owner.inputs))


def _uncast(variable: Variable) -> Variable:
    """``pm.logp`` cannot see through a cast, which changes nothing in a whole number."""
    if isinstance(_scalar_op(variable), scalar.Cast) and _is_whole(variable.owner.inputs[0]):
        return variable.owner.inputs[0]
    return variable


def _shapes(variables: list[Variable], layout: Layout) -> list[tuple[int, ...]]:
    if all(None not in variable.type.shape for variable in variables):
        return [variable.type.shape for variable in variables]
    shapes = [variable.shape for variable in variables]
    function = pm.compile([layout.state], shapes, mode="FAST_COMPILE", on_unused_input="ignore")
    [state] = layout.states_from_values(layout.default_values[None])
    return [tuple(map(int, shape)) for shape in function(state)]
