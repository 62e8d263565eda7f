"""Refusing a real variable that has mass on single values, which no continuous move can reach."""

import warnings

import numpy as np
import pymc as pm
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV, PartialObservedRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import replace_rng_nodes
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar.basic import (
    Ceil,
    Clip,
    Floor,
    Maximum,
    Minimum,
    RoundHalfAwayFromZero,
    RoundHalfToEven,
)
from pytensor.tensor.elemwise import Elemwise

from pymc_mhext.native.python_ops import python_ops
from pymc_mhext.target.layout import Layout, as_tensor
from pymc_mhext.target.variables import is_custom, is_integer, is_random, nested_parts

# Each of these sends a whole interval to one value.
_FLATTENING = (Ceil, Clip, Floor, Maximum, Minimum, RoundHalfAwayFromZero, RoundHalfToEven)
_DRAWS = 4000
_MOST_NUMBERS = 2_000_000  # Large variables get fewer draws.
_SHARE = 0.005  # Of the draws. A `random` that resamples a table of values repeats less often.
_FEWEST_REPEATS = 8


def require_no_point_masses(layout: Layout) -> None:
    """Raise if the prior of one of the step's real variables has an atom."""
    for variable in layout.variables:
        if is_integer(variable):
            continue
        parts = nested_parts(layout.model, variable)
        # Draws would miss a mass that is small in the prior, so known forms are read off the graph.
        if any(map(_has_atom_by_design, parts)) or (
            any(map(is_custom, parts)) and _draws_repeat(layout, variable)
        ):
            raise ValueError(
                f"The prior of {variable.name!r} puts mass on single values, which a continuous "
                "move never proposes, so that mass would be lost. Sample an indicator and a "
                "continuous variable instead:\n"
                '    on = pm.Bernoulli("on", psi)\n'
                '    x = pm.Deterministic("x", on * pm.Gamma("x_if_on", alpha, beta))\n'
                "For a censored variable, sample the uncensored one and clip it in a "
                "Deterministic. For missing data, leave out those rows."
            )


def _has_atom_by_design(part: Variable) -> bool:
    op = part.owner.op
    if isinstance(op, CensoredRV):
        return not all(np.isinf(_constant(bound)).all() for bound in part.owner.inputs[1:3])
    if isinstance(op, CustomSymbolicDistRV):
        inner = [v for v in ancestors(op.inner_outputs) if v.owner]
        # What precedes a draw only sets its parameters, and may be clipped freely.
        draws = list(filter(is_random, inner))
        clips = (v for v in ancestors(op.inner_outputs, blockers=draws) if _flattens(v))
        return any(not set(draws).isdisjoint(ancestors([clip])) for clip in clips)
    return isinstance(op, DiracDeltaRV)


def _constant(variable: Variable) -> np.ndarray:
    """The value of a constant that may have been broadcast, and NaN for anything else."""
    while variable.owner and len(variable.owner.inputs) == 1:
        [variable] = variable.owner.inputs
    return np.asarray(getattr(variable, "data", np.nan))


def _flattens(variable: Variable) -> bool:
    op = variable.owner_op
    return isinstance(op, Elemwise) and isinstance(op.scalar_op, _FLATTENING)


def _draws_repeat(layout: Layout, variable: Variable) -> bool:
    """Whether draws given the parents' default values show an atom."""
    if isinstance(variable.owner.op, PartialObservedRV):
        variable = variable.owner.inputs[0]
    largest = max(slot.size for slot in layout.natural_slots)
    count = min(_DRAWS, max(_MOST_NUMBERS // max(largest, 1), 10 * _FEWEST_REPEATS))
    try:
        with warnings.catch_warnings(action="ignore"):
            many = as_tensor(change_dist_size(variable, count, expand=True))
            [many] = replace_rng_nodes(layout.substitute([many]))  # The model's own stay unseeded.
            if python_ops([many]):  # A simulator's calls are costly, and counted.
                return False
            draw = pm.compile(
                [layout.state], many, random_seed=0, mode="FAST_COMPILE", on_unused_input="ignore"
            )
            [state] = layout.states_from_values(layout.default_values[None])
            draws = draw(state).reshape(count, -1)
    except Exception:  # A density needs no `random`, and a user's may not take a size.
        return False
    return any(map(_shows_atom, draws.T))


def _shows_atom(draws: np.ndarray) -> bool:
    values, counts = np.unique(draws[np.isfinite(draws)], return_counts=True)
    if len(values) < 2:  # Fixed by construction, like the diagonal of a correlation matrix.
        return False
    # Rounding piles up the draws of Gamma(0.001) at zero too, but then others crowd beside them.
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    crowded = np.sqrt(np.finfo(draws.dtype).eps) * abs(values) + np.finfo(draws.dtype).tiny ** 0.25
    apart = np.minimum(gaps[:-1], gaps[1:]) > crowded
    return bool((apart & (counts >= max(_FEWEST_REPEATS, _SHARE * len(draws)))).any())
