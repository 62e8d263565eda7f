"""Where each variable lies in the flat vectors, and the maps between its scales.

There are two vectors. PyMC's *values* hold every variable as PyMC samples it, transformed. The
*state* holds the step's own variables in the space where it proposes, then the values of the rest.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_mhext.arrays import Flags, Floats, Integers, Point
from pymc_mhext.native.folding import evaluate
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.indices import confine
from pymc_mhext.native.routine import Routine
from pymc_mhext.target.variables import (
    MARKOV_CHAIN,
    count_categories,
    family,
    is_circular,
    is_integer,
    keeps_sum,
    require_fixed_total,
)

type Space = Literal["natural", "unconstrained"]


@dataclass(frozen=True)
class Slot:
    """One variable's place in a flat vector."""

    variable: Variable
    start: int
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.variable.name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def integer(self) -> bool:
        return is_integer(self.variable)

    def view(self, flat: np.ndarray) -> np.ndarray:
        """The variable's part of a vector, or of each row, in its own shape."""
        return flat[..., self.span].reshape(flat.shape[:-1] + self.shape)

    def read(self, flat: Variable) -> Variable:
        """The variable's part of a symbolic vector, in its own shape and dtype."""
        part = flat[self.span] if self.shape else flat[self.start]
        if len(self.shape) > 1:
            part = part.reshape(self.shape)
        return part.astype(self.variable.dtype)


class Layout:
    """The state vector for a step that moves ``variables`` in ``space``."""

    def __init__(self, model: pm.Model, variables: Sequence[Variable], space: Space) -> None:
        self.model, self.space = model, space
        self.default_point: Point = _default_point(model)
        self._arrange(variables, [v for v in model.free_RVs if v not in variables])

    def restrict(
        self, variables: Sequence[Variable], omitted: Sequence[Variable] = ()
    ) -> tuple[Layout, Integers]:
        """A layout that moves fewer variables, and where its elements lie in this one's state.

        ``omitted`` integers have no place in it.
        """
        part = object.__new__(Layout)
        part.model, part.space, part.default_point = self.model, self.space, self.default_point
        part._arrange(
            variables, [v for v in self.model.free_RVs if v not in [*variables, *omitted]]
        )
        spans = [self._state_slot[variable].span for variable in part._state_slot]
        return part, np.concatenate([np.arange(span.start, span.stop) for span in spans])

    def _arrange(self, variables: Sequence[Variable], others: Sequence[Variable]) -> None:
        model, space, self.variables = self.model, self.space, list(variables)
        value_variables = [model.rvs_to_values[v] for v in [*variables, *others]]
        self.value_slots = _pack(
            value_variables, [self.default_point[v.name].shape for v in value_variables]
        )
        self._value_slot = dict(zip([*variables, *others], self.value_slots, strict=True))
        self.values = pt.dvector("values", shape=(self.value_slots[-1].span.stop,))
        self.default_values = self.flatten(self.default_point)

        self._from_values = self._untransform(self.values, self._value_slot, natural=[])
        self.natural_slots = _pack(variables, [self._natural_shape(v) for v in variables])
        # An angle's transform only wraps it, so its two spaces are one.
        self._natural = [
            v for v in variables if space == "natural" or is_circular(self.transform(v))
        ]
        shapes = {s.variable: s.shape for s in self.natural_slots if s.variable in self._natural}
        order = list(self._value_slot)
        every_slot = _pack(order, [shapes.get(v, self._value_slot[v].shape) for v in order])
        self._state_slot = dict(zip(order, every_slot, strict=True))
        self.slots = every_slot[: len(variables)]
        self.size = self.slots[-1].span.stop
        self.value_size = self.value_slots[len(variables) - 1].span.stop
        self.state = pt.dvector("state", shape=(every_slot[-1].span.stop,))
        self.natural = self._untransform(self.state, self._state_slot, self._natural)
        self.covers_model = not others

    def transform(self, variable: Variable) -> Any:
        """PyMC's transform of a variable, or None."""
        return self.model.rvs_to_transforms[variable]

    def flatten(self, point: Point) -> Floats:
        """A PyMC point as a vector of values."""
        return np.concatenate([np.ravel(point[s.name]) for s in self.value_slots], dtype=float)

    def mask(self, test: Any) -> Flags:
        """For each element that the step moves, whether its slot passes ``test``."""
        return np.repeat([bool(test(s)) for s in self.slots], [s.size for s in self.slots])

    @cached_property
    def integers(self) -> Flags:
        return self.mask(lambda slot: slot.integer)

    @cached_property
    def angles(self) -> Flags:
        return self.mask(lambda slot: is_circular(self.transform(slot.variable)))

    def is_log(self, slot: Slot) -> bool:
        """Whether the state holds the logarithm of this variable."""
        name = getattr(self.transform(slot.variable), "name", None)
        return name == "log" and self.space == "unconstrained"

    @cached_property
    def exponents(self) -> Flags:
        """The elements that are exponentiated on the way to their own scale."""
        names = {s: getattr(self.transform(s.variable), "name", None) for s in self.slots}
        bounded = self.mask(lambda slot: names[slot] in ("log", "logodds", "interval", "simplex"))
        return bounded & (self.space == "unconstrained")

    @cached_property
    def summed(self) -> Flags:
        """The elements whose sum is fixed, which a step must keep to."""
        for variable in filter(keeps_sum, self.variables):
            require_fixed_total(self.model, variable)
        return self.mask(lambda slot: keeps_sum(slot.variable))

    def free_size(self, slot: Slot) -> int:
        """How many of a variable's elements can vary freely: a simplex has one fewer."""
        return self._value_slot[slot.variable].size

    def substitute(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Rewrite expressions of the model's variables as expressions of the state."""
        return _substitute(graphs, self.natural)

    def log_jacobian(self, variable: Variable) -> Variable | None:
        """The log Jacobian from the state to a variable's own scale, unless they are the same."""
        if self.transform(variable) is None or variable in self._natural:
            return None
        value = self._read(self.state, self._state_slot[variable], natural=False)
        return as_tensor(self._apply("log_jac_det", variable, value, self.natural)).sum()

    def constraint(self, slot: Slot) -> Variable | None:
        """Whether the state meets what the variable's density leaves to its type or transform."""
        variable, raw = slot.variable, self.state[slot.span]
        if slot.integer:
            holds = pt.eq(raw.astype(variable.dtype), raw)
            if family(variable) == MARKOV_CHAIN:
                holds &= (raw >= 0) & (raw < count_categories(variable))
            return holds.all()
        if self.transform(variable) is None or variable not in self._natural:
            return None
        if is_circular(self.transform(variable)):
            return (abs(raw) <= np.pi).all()
        # Every value has a finite image. Check the way back too where `forward` would project.
        return (abs(as_tensor(self._forward(variable))) < np.inf).all() & self._round_trips(slot)

    def leaves_surface(self, slot: Slot, states: Floats) -> Flags:
        """For each row, whether the variable is off the surface that its transform fills."""
        if self.free_size(slot) == slot.size:
            return np.zeros(len(states), dtype=bool)
        test = compile_graph(self.state, returns=[self._round_trips(slot)])
        return test.over_rows(states, states, np.random.default_rng(0))[:, 0] == 0

    def _round_trips(self, slot: Slot) -> Variable:
        if self.free_size(slot) == slot.size:
            return pt.constant(True)
        variable = slot.variable
        back = self._apply("backward", variable, self._forward(variable), self.natural)
        original = as_tensor(self.natural[variable])
        tolerance = np.sqrt(np.finfo(variable.dtype).eps) * abs(original).max()
        return (abs(as_tensor(back) - original) <= tolerance).all()

    @cached_property
    def converters(self) -> list[Routine]:
        """Routines from values to state and from state to values. None if they are the same."""
        changed = [v for v in self._natural if self.transform(v) is not None]
        if not changed and all(v.dtype != "float32" for v in self.variables):
            return []
        state = [
            self._from_values[v] if v in changed else self.values[slot.span]
            for v, slot in self._value_slot.items()
        ]
        values = [
            # The cast leaves the chain with exactly the number that PyMC stores.
            as_tensor(self._forward(v)).astype(v.dtype) if v in changed else slot.read(self.state)
            for v, slot in zip(self.variables, self.slots, strict=True)
        ]
        return [
            compile_graph(self.values, writes=join(state)),
            compile_graph(self.state, writes=join(values)),
        ]

    def states_from_values(self, values: Floats) -> Floats:
        """Convert each row."""
        if not self.converters:
            return values.copy()
        return _convert(self.converters[0], values, self.state.type.shape[0])

    def values_from_states(self, states: Floats) -> Floats:
        """Convert each row."""
        if not self.converters:
            return states.copy()
        own = _convert(self.converters[1], states, self.value_size)
        return np.hstack([own, states[:, self.size :]])

    def natural_from_states(self, states: Floats) -> Floats:
        """The step's variables on their own scale, for each row, laid out as ``natural_slots``."""
        if self._to_natural is None:
            return states[:, : self.size]
        return _convert(self._to_natural, states, self.natural_slots[-1].span.stop)

    def describe(self, state: Floats) -> str:
        """The step's variables at a state, for a message."""
        [natural] = self.natural_from_states(state[None])
        with np.printoptions(precision=6, threshold=12, linewidth=10_000):
            whole = np.nan_to_num(natural).clip(-1e18, 1e18).astype(int)
            text = ", ".join(
                f"{s.name} = {s.view(whole if s.integer else natural)}" for s in self.natural_slots
            )
        return text.replace("\n", "")

    @cached_property
    def _to_natural(self) -> Routine | None:
        if all(self.transform(v) is None or v in self._natural for v in self.variables):
            return None
        return compile_graph(self.state, writes=join([self.natural[v] for v in self.variables]))

    def _forward(self, variable: Variable) -> Variable:
        return self._apply("forward", variable, self.natural[variable], self.natural)

    def _apply(
        self, method: str, variable: Variable, value: Variable, natural: dict[Variable, Variable]
    ) -> Variable:
        # A transform may depend on the variable's parents, as in Uniform(0, 1 - a).
        result = getattr(self.transform(variable), method)(value, *variable.owner.inputs)
        # It may index by one too. Where that index strays, so does the variable's own density.
        return confine(_substitute([result], natural)[0])[0]

    def _untransform(
        self, flat: Variable, slots: dict[Variable, Slot], natural: list[Variable]
    ) -> dict[Variable, Variable]:
        result: dict[Variable, Variable] = {}
        for variable in self.model.free_RVs:  # Parents come first.
            if variable not in slots:  # It is omitted.
                result[variable] = variable.type.make_constant(self.default_point[variable.name])
                continue
            value = self._read(flat, slots[variable], variable in natural)
            if variable not in natural and self.transform(variable) is not None:
                value = self._apply("backward", variable, value, result).astype(variable.dtype)
            result[variable] = variable.type.filter_variable(value, allow_convert=True)
            result[variable].name = variable.name
        return result

    def _read(self, flat: Variable, slot: Slot, natural: bool) -> Variable:
        like = slot.variable
        if not natural:
            like = self.model.rvs_to_values.get(like, like)
        value = slot.read(flat)
        if hasattr(like.type, "dims"):
            from pytensor.xtensor import as_xtensor  # Only `pymc.dims` models pay for this import.

            return as_xtensor(value, dims=like.type.dims)
        return value

    def _natural_shape(self, variable: Variable) -> tuple[int, ...]:
        if self.transform(variable) is None:
            return self._value_slot[variable].shape
        natural = as_tensor(self._from_values[variable])
        if None not in natural.type.shape:
            return natural.type.shape
        at = {self.values: self.default_values}
        return tuple(
            map(int, natural.shape.eval(at, mode="FAST_COMPILE", on_unused_input="ignore"))
        )


def as_tensor(variable: Any) -> Variable:
    """A plain tensor, also for a ``pymc.dims`` variable."""
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def join(variables: Sequence[Variable]) -> Variable:
    """Flatten tensors into one vector of floats."""
    return pt.concatenate([as_tensor(v).ravel().astype("float64") for v in variables])


def _default_point(model: pm.Model) -> Point:
    """PyMC's initial point, up to rounding. Most often it needs no compiling."""
    with warnings.catch_warnings(action="ignore"):  # pm.sample gives these itself.
        graphs = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=model.rvs_to_initial_values,
            return_transformed=True,
        )
    if (values := evaluate(graphs)) is None:
        return model.initial_point(random_seed=0)
    return {v.name: value for v, value in zip(model.value_vars, values, strict=True)}


def _pack(variables: Sequence[Variable], shapes: Sequence[tuple[int, ...]]) -> list[Slot]:
    slots: list[Slot] = []
    for variable, shape in zip(variables, shapes, strict=True):
        slots.append(Slot(variable, slots[-1].span.stop if slots else 0, shape))
    return slots


def _substitute(graphs: Sequence[Variable], values: dict[Variable, Variable]) -> list[Variable]:
    used = {v: values[v] for v in ancestors(graphs, blockers=values) if v in values}
    if not used:
        return list(graphs)
    return graph_replace(list(graphs), used)


def _convert(converter: Routine, rows: Floats, width: int) -> Floats:
    result = np.empty((len(rows), width))
    converter.over_rows(np.ascontiguousarray(rows), result, np.random.default_rng(0))
    return result
