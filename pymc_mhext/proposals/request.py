"""What a user's function asks for through the names of its parameters, and handing that over.

A routine that asks for something is given an *extended* state: the state, the step size, and then
whatever else was computed for it.
"""

import difflib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_mhext.arrays import Floats, Table
from pymc_mhext.kernel.state import copy
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, addresses, call, routine, run
from pymc_mhext.proposals.user import label_of, signature_of
from pymc_mhext.target import Layout, Slot
from pymc_mhext.target.layout import as_tensor
from pymc_mhext.target.variables import is_random, list_names

GRADIENT, STEP_SIZE = "gradient", "step_size"
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@dataclass
class Request:
    """The keyword arguments that a function is to be called with."""

    variables: dict[str, Variable] = field(default_factory=dict)  # As expressions of the state.
    gradient: bool = False
    step_size: float | None = None  # Where its tuning starts.


def read_request(
    function: Callable[..., Any], leading: int, slots: Sequence[Slot], layout: Layout
) -> Request | None:
    """What the function wants after its ``leading`` arguments. None if it cannot take those."""
    request = Request()
    try:
        signature = signature_of(function)
        given = signature.bind_partial(*range(leading)).arguments
    except TypeError:
        return None
    except ValueError:  # A built-in function may have no signature.
        return request
    for name, parameter in signature.parameters.items():
        if name in given or name in getattr(function, "keywords", ()):  # Fixed by `partial`.
            continue
        required = parameter.default is Parameter.empty
        if required and parameter.kind == Parameter.POSITIONAL_ONLY:
            return None
        variable = _find(name, slots, layout) if required else None
        supplied = parameter.kind == Parameter.KEYWORD_ONLY or (required and variable is None)
        if supplied and name == GRADIENT:
            request.gradient = True
        elif supplied and name == STEP_SIZE:
            request.step_size = 1.0 if required else _read_step_size(parameter.default, slots)
        elif variable is not None:
            request.variables[name] = _at_state(variable, slots, layout)
        elif required and parameter.kind in _NAMED:
            raise _unknown(name, slots, layout)
    return request


def warn_of_misplaced_names(
    function: Callable[..., Any], slots: Sequence[Slot], layout: Layout
) -> None:
    """A conditional ignores its own variable's value, so that parameter is easily left out."""
    try:
        parameters = signature_of(function).parameters.values()
    except ValueError:
        return
    for slot, parameter in zip(slots, parameters, strict=False):
        named = _find(parameter.name, slots, layout)
        # A single letter, as in `lambda x:`, is taken for a placeholder.
        placeholder = len(parameter.name) == 1 or parameter.kind not in _POSITIONAL
        if named in layout.model.free_RVs and named is not slot.variable and not placeholder:
            warnings.warn(
                f"{label_of(slots)} has a parameter named {parameter.name!r}, but it receives "
                f"{slot.name!r}. The step's own variables come first, in the order of `vars`, and "
                "others after them.",
                stacklevel=2,
            )


def supply(callee: Routine, layout: Layout, sources: Sequence[tuple[Routine, int]]) -> Routine:
    """Call a routine on the extended state. Each source writes the given count of numbers."""
    starts = np.cumsum([layout.state.type.shape[0] + 1, *(count for _, count in sources)])
    table = np.column_stack([addresses([source for source, _ in sources]), starts[:-1]])
    return Routine(_call_supplied, _Supplied(callee, table, np.zeros(starts[-1])), keep=sources)


def _find(name: str, slots: Sequence[Slot], layout: Layout) -> Variable | None:
    """In a nested model, a name is looked for beside the step's own variable first."""
    prefix, separator, _ = slots[0].name.rpartition("::")
    known = layout.model.named_vars
    return dict.get(known, prefix + separator + name, dict.get(known, name))


def _at_state(variable: Variable, slots: Sequence[Slot], layout: Layout) -> Variable:
    model = layout.model
    values = layout.natural | {v: model.rvs_to_values[v] for v in model.observed_RVs}
    used = {v: values[v] for v in ancestors([variable], blockers=values) if v in values}
    graph = used[variable] if variable in used else graph_replace(variable, used)
    if any(map(is_random, ancestors([graph]))):
        raise ValueError(
            f"{label_of(slots)} asks for {variable.name!r}, which draws random numbers of its own, "
            "so it has no current value."
        )
    return as_tensor(graph)


def _read_step_size(default: Any, slots: Sequence[Slot]) -> float:
    if default is None:
        return 1.0
    if not (isinstance(default, Real) and 0 < float(default) < np.inf):
        raise ValueError(
            f"{label_of(slots)} has step_size={default!r}. That default is where tuning starts, so "
            "it must be one positive number. For several scales, multiply step_size by an array."
        )
    return float(default)


def _unknown(name: str, slots: Sequence[Slot], layout: Layout) -> TypeError:
    choices = [*layout.model.named_vars, GRADIENT, STEP_SIZE]
    hint = f"The model has {list_names(layout.model.named_vars.values())}."
    if close := difflib.get_close_matches(name, choices, n=1):
        hint = f"Did you mean {close[0]!r}?"
    return TypeError(
        f"{label_of(slots)} has a parameter {name!r}, which the step cannot supply. After the "
        f"current value of {list_names(slots)}, a parameter must be named for a variable of the "
        f"model, be `gradient` or `step_size`, or have a default. {hint}"
    )


class _Supplied(NamedTuple):
    callee: Routine
    sources: Table  # Address, context, and where it writes.
    extended: Floats


@routine
def _call_supplied(
    x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float
) -> Pair:
    callee, sources, extended = unpack(context, _Supplied)
    copy(x, extended, len(x))
    extended[len(x)] = step_size
    for row in range(len(sources)):
        call(sources[row, 0], sources[row, 1], x, extended[sources[row, 2] :], rng, index, 0.0)
    return run(callee, extended, y, rng, index, step_size)
