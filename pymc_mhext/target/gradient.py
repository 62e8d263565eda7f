"""The gradient of the log density, for proposals that ask for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_mhext.arrays import Floats, Integers, Matrix, Table
from pymc_mhext.kernel.state import copy, equal
from pymc_mhext.kernel.transition import log_density
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.python_ops import python_ops
from pymc_mhext.native.routine import Pair, Rng, Routine, routine, run
from pymc_mhext.target.layout import Layout, Slot, join
from pymc_mhext.target.variables import is_random, list_names

# As the routine's `index`, this says that the density is positive, which then goes untested.
POSITIVE = 1
_KEPT = 2  # The current state and the candidate.
_KEPT_IF_SLOW = 64  # An executor's dry run visits states before the chain does.


def compile_gradient(
    terms: Sequence[tuple[str, Variable]], stages: Table, slots: Sequence[Slot], layout: Layout
) -> Routine:
    """A routine that writes into ``y`` the gradient at ``x`` of the terms' sum, for some variables.

    It is computed once for each state. Where the density is zero or an element is not finite, it
    gives zero: a proposal may use any function of the state, so the chain stays exact.
    """
    for slot in slots:
        if slot.integer:
            raise ValueError(
                f"The proposal asks for the gradient, but {slot.name!r} is an integer, which has "
                "none. Leave it to another step, or give it its own proposal in a dict."
            )
    if noisy := [name for name, term in terms if any(map(is_random, ancestors([term])))]:
        raise ValueError(
            f"The proposal asks for the gradient, but this model has no gradient: the density of "
            f"{noisy[0]!r} is simulated. Use a proposal without `gradient`, or AdaptiveMH."
        )
    try:
        gradient = _differentiate([term for _, term in terms], slots, layout)
    except (NotImplementedError, NullTypeGradError) as error:
        lacking = [name for name, term in terms if not _has_gradient(term, slots, layout)]
        raise ValueError(
            f"The proposal asks for the gradient, but this model has no gradient with respect to "
            f"{list_names(slots)}: PyTensor cannot differentiate the density of "
            f"{', '.join(map(repr, lacking))}. Python code needs an Op that defines its gradient. "
            "Use a proposal without `gradient`, or AdaptiveMH."
        ) from error
    kept = _KEPT_IF_SLOW if python_ops([gradient]) else _KEPT
    recent = _Recent(
        compute=compile_graph(layout.state, writes=gradient),
        stages=stages,
        states=np.full((kept, layout.state.type.shape[0]), np.nan),
        gradients=np.zeros((kept, sum(slot.size for slot in slots))),
        ages=np.zeros(kept, dtype=np.int64),
    )
    return Routine(_look_up, recent)


def _differentiate(terms: list[Variable], slots: Sequence[Slot], layout: Layout) -> Variable:
    """Only the variables' own reads of the state count: others may feed code with no gradient."""
    stand_ins = {slot.start: layout.state[slot.span].type() for slot in slots}
    reads = {}
    for variable in ancestors(terms):
        inputs = variable.owner.inputs if variable.owner else []
        if len(inputs) > 1 and inputs[0] is layout.state and int(inputs[1].data) in stand_ins:
            stand_in = stand_ins[int(inputs[1].data)]
            reads[variable] = stand_in if variable.ndim else stand_in[0]
    terms = [term for term in terms if not reads.keys().isdisjoint(ancestors([term]))]
    total = graph_replace(pt.add(0.0, *terms), reads, strict=False)
    # Without its rewrites, the derivative of log(sigmoid(x)) and the like would overflow.
    total = rewrite_pregrad(total)
    parts = pt.grad(total, list(stand_ins.values()), disconnected_inputs="ignore")
    at_state = {stand_ins[slot.start]: layout.state[slot.span] for slot in slots}
    return graph_replace(join(parts), at_state, strict=False)


def _has_gradient(term: Variable, slots: Sequence[Slot], layout: Layout) -> bool:
    try:
        _differentiate([term], slots, layout)
    except NotImplementedError, NullTypeGradError:
        return False
    return True


class _Recent(NamedTuple):
    compute: Routine
    stages: Table
    states: Matrix
    gradients: Matrix
    ages: Integers  # Look-ups since each row was last wanted.


@routine
def _look_up(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    compute, stages, states, gradients, ages = unpack(context, _Recent)
    found, oldest = -1, 0
    for row in range(len(ages)):
        ages[row] += 1
        found = row if equal(states[row], x, len(x)) else found
        oldest = row if ages[row] > ages[oldest] else oldest
    if found < 0:
        found, gradient = oldest, gradients[oldest]
        states[found, 0] = np.nan  # In case the user's code raises.
        positive = index == POSITIVE or log_density(stages, x, rng)[0] > -np.inf
        if positive:
            run(compute, x, gradient, rng, 0, 0.0)
        for i in range(len(gradient)):
            gradient[i] = gradient[i] if positive and abs(gradient[i]) < np.inf else 0.0
        copy(x, states[found], len(x))
    ages[found] = 0
    copy(gradients[found], y, gradients.shape[1])
    return 0.0, 0.0
