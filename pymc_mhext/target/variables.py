"""Finding a model's free variables, and reading what their distributions promise."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.multivariate import CARRV, ICARRV, LKJCorrRV, _LKJCholeskyCovRV
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.transforms import _default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.transforms import CircularTransform
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, walk
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_mhext.stats import Evidence

_IMPROPER = {"flat", "half_flat", "icar"}
_LACK_CONSTANT = (CARRV, ICARRV, LKJCorrRV, _LKJCholeskyCovRV)
# From pymc-extras. Its density indexes by the states, and takes their range on trust.
MARKOV_CHAIN = "DiscreteMarkovChainRV"
_SUM_KEEPING = {"multinomial", "dirichlet_multinomial"}


def find_variables(model: pm.Model, given: Any) -> list[Variable]:
    """The free variables that ``given`` names: one or several variables or names."""
    items = [given] if isinstance(given, str | Variable) else list(given)
    if not items:
        raise ValueError("A step needs at least one variable.")
    found = [_find_variable(model, item) for item in items]
    for variable in found:
        if found.count(variable) > 1:
            raise ValueError(f"{variable.name!r} is given more than once.")
    return found


def _find_variable(model: pm.Model, item: Any) -> Variable:
    nested, model = model, model.root
    choices = f"The model's free variables are: {list_names(model.free_RVs)}."
    if isinstance(item, str):
        known = {value.name: value for value in model.value_vars} | dict(model.named_vars)
        variable = known.get(nested.name_for(item), known.get(item))
    elif isinstance(item, Variable):
        variable = item
    else:
        raise TypeError(f"Expected a variable or its name, but got {item!r}. {choices}")
    variable = model.values_to_rvs.get(variable, variable)
    if variable in model.free_RVs:
        return variable
    name = getattr(item, "name", item)
    if variable in model.observed_RVs:
        raise ValueError(f"{name!r} is observed, so it cannot be sampled. {choices}")
    raise ValueError(f"{name!r} is not a free variable of this model. {choices}")


def list_names(items: Iterable[Any]) -> str:
    """The names of some variables, for a message."""
    return ", ".join(repr(item.name) for item in items)


def is_circular(transform: Any) -> bool:
    """Whether the transform wraps angles round, which makes it many-to-one."""
    steps = getattr(transform, "transform_list", [transform])
    return any(getattr(step, "name", None) == CircularTransform.name for step in steps)


def keeps_sum(variable: Variable) -> bool:
    """Whether the prior fixes the sum along the last axis, so no element can change alone."""
    return family(variable) in _SUM_KEEPING


def require_fixed_total(model: pm.Model, variable: Variable) -> None:
    """Raise if a variable keeps a sum that is itself unknown, since neither could then change."""
    total = variable.owner.op.dist_params(variable.owner)[0]
    if parents := [v for v in ancestors([total], blockers=model.basic_RVs) if v in model.free_RVs]:
        raise ValueError(
            f"The total of {variable.name!r} depends on {list_names(parents)}, and neither can "
            "change without the other. Give RandomWalkMH a proposal that moves both, or model "
            "the cells as separate counts."
        )


def count_categories(variable: Variable) -> int:
    """How many unordered values, from zero up, the variable takes. Zero if it has an order."""
    if family(variable) == "bernoulli":
        return 2
    plain = family(variable) == "categorical" and isinstance(variable.owner.op, RandomVariable)
    if plain or family(variable) == MARKOV_CHAIN:
        p = variable.owner.op.dist_params(variable.owner)[0]
        return p.type.shape[-1] or int(p.shape[-1].eval(mode="FAST_COMPILE"))
    return 0


def prior_normalisation(model: pm.Model) -> Evidence:
    """Whether the prior is known to integrate to one over the region that is sampled."""
    priors = [part for v in model.free_RVs for part in nested_parts(model, v)]
    if any(family(part) in _IMPROPER for part in priors):
        return Evidence.IMPROPER_PRIOR
    # A likelihood of the user's own is taken as it is written, like a Potential.
    observed = [part for v in model.observed_RVs for part in nested_parts(model, v)]
    if (
        any(isinstance(part.owner.op, _LACK_CONSTANT) for part in [*priors, *observed])
        or any(is_custom(part) and not _has_derived_density(part) for part in priors)
        or not all(_covers_support(model, v) for v in model.free_RVs)
    ):
        return Evidence.UNNORMALISED_PRIOR
    return Evidence.VALID


def nested_parts(model: pm.Model, variable: Variable) -> list[Variable]:
    """A variable, and the distributions that it is built from, such as a mixture's components."""
    parts, inputs = [variable], variable.owner.inputs
    if isinstance(variable.owner.op, RandomVariable):
        return parts
    others = set(model.basic_RVs)
    if isinstance(variable.owner.op, CustomSymbolicDistRV | TruncatedRV):
        inputs = [*inputs, *variable.owner.op.inner_outputs]
    while inputs:
        found = [v for v in walk(inputs, partial(_until_random, others)) if v not in others]
        loops = [v.owner.op for v in found if isinstance(v.owner_op, Scan)]
        parts += [part for v in found if is_random(v) for part in nested_parts(model, v)]
        inputs = [output for loop in loops for output in loop.inner_outputs]
    return parts


def _until_random(others: set[Variable], variable: Variable) -> list[Variable] | None:
    stop = variable.owner is None or variable in others or is_random(variable)
    return None if stop else variable.owner.inputs


def is_random(variable: Variable) -> bool:
    """Whether this is a draw from a distribution."""
    op = getattr(variable.owner_op, "core_op", variable.owner_op)
    drawn = isinstance(op, RandomVariable | SymbolicRandomVariable)
    return drawn and not isinstance(variable.type, RandomType)


def is_custom(variable: Variable) -> bool:
    """Whether the distribution is not one of PyMC's own, so that nothing is known of it."""
    op = getattr(variable.owner.op, "core_op", variable.owner.op)
    library = type(op).__module__.partition(".")[0] in ("pymc", "pytensor")
    return not library or isinstance(op, CustomDistRV | CustomSymbolicDistRV | SimulatorRV)


def _has_derived_density(variable: Variable) -> bool:
    return bool(getattr(variable.owner.op, "inline_logprob", False))


def _covers_support(model: pm.Model, variable: Variable) -> bool:
    """A distribution's own transform reaches all of its support. Any other may cut some off."""
    if (transform := model.rvs_to_transforms[variable]) is not None:
        return _describe(transform) == _describe(_own_transform(variable))
    # A density on a surface, such as a simplex, has its constant only there.
    joint = (p for p in nested_parts(model, variable) if getattr(p.owner.op, "ndim_supp", 0))
    return all(_own_transform(part) is None for part in joint)


def _own_transform(variable: Variable) -> Any:
    return _default_transform(getattr(variable.owner.op, "core_op", variable.owner.op), variable)


def _describe(transform: Any) -> tuple[Any, Any]:
    bounds = getattr(transform, "args_fn", None)
    return getattr(transform, "name", None), getattr(bounds, "__code__", None)


def family(variable: Variable) -> str:
    """The name of the variable's distribution."""
    op = getattr(variable.owner.op, "core_op", variable.owner.op)
    return str(getattr(op, "name", "") or type(op).__name__)


def is_integer(variable: Variable) -> bool:
    """Whether the variable takes whole numbers only."""
    return np.dtype(variable.dtype).kind in "biu"
