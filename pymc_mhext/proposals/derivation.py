"""Deriving the density of a random expression with ``pm.logp``, and knowing when that is wrong."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, explicit_graph_inputs, graph_inputs
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import Join, MakeVector, ScalarFromTensor
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.proposals.user import label_of
from pymc_mhext.target import Layout, Slot
from pymc_mhext.target.density import derive_logps
from pymc_mhext.target.variables import is_integer

_FLATTENING = (scalar.Clip, scalar.Maximum, scalar.Minimum)
_ROUNDING = (scalar.RoundHalfToEven, scalar.RoundHalfAwayFromZero, scalar.Floor, scalar.Ceil)
_OVERWRITTEN = -1


class Piece(NamedTuple):
    """A part of the candidate, and for each of its elements the place in the state."""

    expression: Variable
    places: Integers


def split(candidate: Variable, places: Integers, layout: Layout) -> Iterator[Piece]:
    """Separate what is drawn from what is not, as in ``x[0].set(noise)`` or a ``stack``."""
    op, inputs = candidate.owner_op, candidate.owner.inputs if candidate.owner else []
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor) and all(
        isinstance(root, Constant) for root in graph_inputs(inputs[2:])
    ):
        base, new, *index = inputs
        take = (Subtensor if isinstance(op, IncSubtensor) else AdvancedSubtensor)(op.idx_list)
        [written] = evaluate([take(pt.constant(places), *index)], layout)
        yield from split(
            new if op.set_instead_of_inc else take(base, *index) + new, written, layout
        )
        yield from split(base, np.where(np.isin(places, written), _OVERWRITTEN, places), layout)
    elif isinstance(op, MakeVector | Join) and places.ndim == 1:
        sizes = [np.prod(shape, dtype=int) for shape in shapes_of(inputs, layout)]
        for part, own in zip(inputs, np.split(places, np.cumsum(sizes)[:-1]), strict=True):
            yield from split(part, own if part.ndim else own.reshape(()), layout)
    else:
        yield Piece(candidate, places)


def unchanged(pieces: Sequence[Piece], layout: Layout) -> list[Piece]:
    """The pieces that only repeat the current value."""
    fixed = [piece for piece in pieces if not noise_in([piece.expression])]
    # Whole, distinct and irregular, so that neither a cast nor a coincidence misleads.
    probe = 2.0 + np.random.default_rng(0).permutation(2 * layout.state.type.shape[0])[::2]
    probe[: layout.size] += np.where(layout.integers, 0, 0.25)
    same = []
    for piece in fixed:
        try:
            if all(
                ((value == state[piece.places]) | (piece.places == _OVERWRITTEN)).all()
                for state in (probe, -probe)
                for value in evaluate([piece.expression], layout, state)
            ):
                same.append(piece)
        except IndexError, ValueError:  # It computes something, so it is no mere copy.
            continue
    return same


def derive(pieces: Sequence[Piece], layout: Layout, y: Variable) -> Variable:
    """log q(y | state) from the pieces that change. Raises ``NotImplementedError`` if none."""
    values = [pair for piece in pieces for pair in _values(piece, layout, y)]
    drawn = [expression for expression, _ in values]
    if not drawn or len(set(drawn)) < len(drawn):
        raise NotImplementedError("Nothing is drawn, or two variables are given the same draw.")
    stand_ins = [expression.type() for expression in drawn]
    try:
        with warnings.catch_warnings(action="ignore"):
            logps = derive_logps(dict(zip(drawn, stand_ins, strict=True)))
    except (RuntimeError, ValueError) as error:
        raise NotImplementedError(str(error)) from error
    total = pt.add(0.0, *(logp.sum() for logp in logps))
    if noise_in([total]):
        raise NotImplementedError("A random variable is left in the derived density.")
    at_y = {s: value.astype(s.dtype) for s, (_, value) in zip(stand_ins, values, strict=True)}
    return graph_replace(total, at_y, strict=False)


def refuse_wrong_derivation(pieces: Sequence[Piece], slots: Sequence[Slot], layout: Layout) -> None:
    """``pm.logp`` gives these a density that is not the density of their draws."""
    drawn = [piece for piece in pieces if noise_in([piece.expression])]
    noise = set(noise_in([piece.expression for piece in drawn]))
    continuous = [piece.expression for piece in drawn if not is_whole(piece.expression)]
    for variable in ancestors(continuous):
        flattens = isinstance(_scalar_op(variable), _FLATTENING)
        if isinstance(variable.owner_op, CensoredRV) or (
            flattens and noise.intersection(ancestors([variable]))
        ):
            raise ValueError(
                f"{label_of(slots)} has a point mass, as clipping or censoring makes, so it has "
                "no density. Leave it unclipped, since a candidate outside the support is simply "
                "rejected, or use pm.Truncated.dist."
            )
    draws = sum(int(np.prod(shape)) for shape in shapes_of(list(noise), layout))
    # An indexed update is at a random place here. If it has a density, it changes one element.
    elements = sum(1 if _is_update(p.expression) else p.places.size for p in drawn)
    if draws < elements:
        raise ValueError(
            f"{label_of(slots)} shares {draws} random number(s) among {elements} elements, so it "
            "has no density. Give the noise the variable's shape, as in "
            "pm.Normal.dist(0, 1, shape=x.shape). A step that is as likely as its reverse needs "
            "none, if you pass symmetric=True."
        )


def noise_in(graphs: Sequence[Variable]) -> list[Variable]:
    """The random draws that these expressions are made from."""
    return list(filter(is_noise, ancestors(graphs)))


def is_noise(variable: Variable) -> bool:
    """Whether this is a random draw."""
    drawn = isinstance(variable.owner_op, RNGConsumerOp)
    return drawn and not isinstance(variable.type, RandomType)


def is_whole(variable: Variable) -> bool:
    """Whether it takes whole values only, as ``k + pt.round(noise)`` does despite its type."""
    if is_integer(variable) or isinstance(_scalar_op(variable), _ROUNDING):
        return True
    adds = isinstance(_scalar_op(variable), scalar.Add | scalar.Sub)
    return adds and all(map(is_whole, variable.owner.inputs))


def uncast(variable: Variable) -> Variable:
    """``pm.logp`` cannot see through a cast, which changes nothing in a whole number."""
    if isinstance(_scalar_op(variable), scalar.Cast) and is_whole(variable.owner.inputs[0]):
        return variable.owner.inputs[0]
    return variable


def shapes_of(variables: Sequence[Variable], layout: Layout) -> list[tuple[int, ...]]:
    """The shapes of some expressions of the state."""
    if all(None not in variable.type.shape for variable in variables):
        return [variable.type.shape for variable in variables]
    shapes = evaluate([variable.shape for variable in variables], layout)
    return [tuple(map(int, shape)) for shape in shapes]


def evaluate(
    graphs: Sequence[Variable], layout: Layout, state: Floats | None = None
) -> list[np.ndarray]:
    """Slowly, at a state or the default one. A step size or a gradient counts as one."""
    if state is None:
        [state] = layout.states_from_values(layout.default_values[None])
    inputs = list(explicit_graph_inputs(graphs))
    function = pm.compile(inputs, list(graphs), mode=Mode("py", None))
    with np.errstate(all="ignore"):
        return function(*(state if v is layout.state else np.ones(v.type.shape) for v in inputs))


def _values(piece: Piece, layout: Layout, y: Variable) -> list[tuple[Variable, Variable]]:
    """Each random expression in a piece, and the value that it must have had to give ``y``."""
    expression, places = piece
    if not noise_in([expression]) or len(set(places.flat) - {_OVERWRITTEN}) < places.size:
        raise NotImplementedError("A part of the candidate is not drawn, or is overwritten.")
    value = _read(y, places)
    if not _is_update(expression):
        if expression.ndim != places.ndim or shapes_of([expression], layout) != [places.shape]:
            raise NotImplementedError("One draw is spread over several elements.")
        return [(expression, value)]
    # `x[i].set(noise)` for a random `i`, which must be the one element that differs.
    base, new, *index = expression.owner.inputs
    chosen = index[0].owner.inputs[0] if isinstance(index[0].owner_op, ScalarFromTensor) else base
    one = base.ndim == 1 and new.ndim == 0 and expression.owner.op.idx_list == (0,)
    if not (one and is_noise(chosen) and unchanged([Piece(base, places)], layout)):
        raise NotImplementedError("The elements that change cannot be told from the candidate.")
    place = (pt.neq(value.astype(base.dtype), base) * np.arange(places.size)).max()
    new = new if expression.owner.op.set_instead_of_inc else base[chosen] + new
    return [(chosen, place), (new, value[place])]


def _read(y: Variable, places: Integers) -> Variable:
    first = int(places.flat[0])
    if not np.array_equal(places.ravel(), first + np.arange(places.size)):
        return y[places]
    part = y[first : first + places.size] if places.ndim else y[first]
    return part.reshape(places.shape) if places.ndim > 1 else part


def _is_update(expression: Variable) -> bool:
    return isinstance(expression.owner_op, IncSubtensor | AdvancedIncSubtensor)


def _scalar_op(variable: Variable) -> object:
    return getattr(variable.owner_op, "scalar_op", None)
