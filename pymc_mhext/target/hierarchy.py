"""The location and scale that a variable's prior gives it, as expressions of its parents.

No list of families is needed. The location is the prior's support point. And in any location-scale
family, the density there is a constant over the scale. For other families both are approximate,
which is harmless, since they only choose the coordinates of a move.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV, support_point
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type import TensorType

from pymc_mhext.native.python_ops import python_ops
from pymc_mhext.target.layout import Layout, Slot
from pymc_mhext.target.variables import family, is_circular, is_integer, is_random


class Member(NamedTuple):
    """A variable whose prior depends on others. Along its last axis, element t is

    ``location[t] + lags @ (x[t - 1], ...) + chol[t, :t] @ e[:t] + exp(log_scale[t]) * e[t]``

    for a standardised ``e``. The first elements have no lags, and either term may be empty.
    """

    slot: Slot
    location: Variable
    log_scale: Variable
    lags: Variable
    order: int  # How many lags.
    chol: Variable | None


def parents_of(layout: Layout, slot: Slot) -> list[Variable]:
    """The free variables that set this one's prior, if a move could carry it along with them."""
    variable, model = slot.variable, layout.model
    plain = isinstance(variable.type, TensorType) and variable.dtype == "float64"
    if not plain or is_circular(layout.transform(variable)):
        return []
    if isinstance(variable.owner.op, PartialObservedRV):
        return []
    found = ancestors(variable.owner.inputs, blockers=model.basic_RVs)
    parents = [v for v in found if v in model.free_RVs]
    # Another step's integers may be labels that have been summed out, and so have no value.
    if any(is_integer(v) and v not in layout.variables for v in parents):
        return []
    return [] if parents and python_ops([variable]) else parents


def find_members(layout: Layout) -> list[Member]:
    """The layout's own variables that have parents, each after its parents."""
    members = []
    for slot in sorted(layout.slots, key=lambda s: layout.model.free_RVs.index(s.variable)):
        try:
            with warnings.catch_warnings(action="ignore"):
                member = _describe(layout, slot) if parents_of(layout, slot) else None
        except NotImplementedError:  # It has no support point.
            continue
        if member is not None:
            members.append(member)
    return members


def _describe(layout: Layout, slot: Slot) -> Member | None:
    variable, shape = slot.variable, slot.shape
    node, transform = variable.owner, layout.transform(variable)
    lags, order, chol = pt.zeros(0), 0, None
    if transform is None and isinstance(node.op, RandomWalkRV) and node.op.ndim_supp == 1:
        first, steps = (_location_and_scale(part, None) for part in node.inputs[:2])
        lags, order = pt.ones(1), 1
        # PyMC keeps time on the first axis of both.
        first, steps = ([pt.moveaxis(x, 0, -1) for x in pair] for pair in (first, steps))
        location, log_scale = _in_turn(first, steps, order, shape)
    elif transform is None and isinstance(node.op, AutoRegressiveRV):
        rhos, sigma, start = node.inputs[:3]
        order, constant = node.op.ar_order, int(node.op.constant_term)
        lags, steps = rhos[..., constant:], [constant * rhos[..., :1], pt.log(sigma[..., None])]
        location, log_scale = _in_turn(_location_and_scale(start, None), steps, order, shape)
    elif transform is None and family(variable) == "multivariate_normal":
        location, cov = node.op.dist_params(node)
        chol = pt.linalg.cholesky(cov)
        log_scale = pt.log(pt.diagonal(chol, axis1=-2, axis2=-1))
        chol = pt.broadcast_to(chol, (*shape, shape[-1]))
    else:
        location, log_scale = _location_and_scale(variable, transform, slot)
    parts = [pt.broadcast_to(location, shape), pt.broadcast_to(log_scale, shape)]
    parts += [pt.broadcast_to(lags, (*shape[:-1], order)), *([] if chol is None else [chol])]
    location, log_scale, lags, *rest = parts = layout.substitute(parts)
    if any(map(is_random, ancestors(parts))):
        return None
    return Member(slot, location, log_scale, lags, order, rest[0] if rest else None)


def _location_and_scale(variable: Variable, transform: Any, slot: Slot | None = None) -> list:
    """The support point and the log scale, in the transform's space."""
    node, centre = variable.owner, support_point(variable)
    if family(variable) == "truncated_normal":  # Its support point ignores the mean.
        mu, sigma, lower, upper = node.op.dist_params(node)
        margin = pt.minimum(sigma, upper - lower) / 2
        centre = pt.full_like(centre, pt.clip(mu, lower + margin, upper - margin))
    logp, axes = pm.logp(variable, centre, warn_rvs=False), node.op.ndim_supp
    if transform is not None:
        centre = transform.forward(centre, *node.inputs)
        jacobian = transform.log_jac_det(centre, *node.inputs)
        logp = logp + jacobian if jacobian.ndim == logp.ndim else logp
    # The elements of a multivariate share one scale.
    count = np.prod(slot.shape[-axes:]) if slot and axes else 1
    return [centre, pt.shape_padright(-logp / count, axes)]


def _in_turn(first: list, later: list, order: int, shape: tuple[int, ...]) -> list[Variable]:
    """Join what holds for a series' first elements to what holds for the rest."""
    shapes = (*shape[:-1], order), (*shape[:-1], shape[-1] - order)
    return [
        pt.concatenate(list(map(pt.broadcast_to, pair, shapes, strict=True)), axis=-1)
        for pair in zip(first, later, strict=True)
    ]
