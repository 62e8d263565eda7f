"""Moves from a fitted mixture: independence proposals, and the mixture's Crank-Nicolson step.

The latter is the preconditioned Crank-Nicolson proposal (Cotter, Roberts, Stuart and White, 2013)
for one Student-t component, as in Grumitt, Karamanis and Seljak's t-pCN (2024).
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_mhext.approximation.mixture import Mixture
from pymc_mhext.approximation.tail_compression import compress_element, no_compression
from pymc_mhext.approximation.transport import MapArrays, map_point
from pymc_mhext.arrays import Flags, Floats, Integers, Matrices, Matrix
from pymc_mhext.kernel.move import Move
from pymc_mhext.native.numerics import dot, helper, pick
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, keep_callees_private, routine, uniform
from pymc_mhext.stats import Kind

_INDEPENDENT, _CRANK_NICOLSON = range(2)  # The routine's index.
_SMALLEST_STEP = 1e-4  # Any smaller, and the root of 1 - step**2 is too coarse.


def independence_move(mixture: Mixture, elements: Integers, integers: Flags) -> Move:
    """Draw ``elements`` from the mixture, rounding the integers among them."""
    return Move(_bind(mixture, elements, integers), Kind.INDEPENDENCE, index=_INDEPENDENT)


def crank_nicolson(mixture: Mixture, elements: Integers, integers: Flags, step_size: float) -> Move:
    """A walk that would keep the mixture invariant, so that only its misfit causes rejections.

    It shrinks the state towards a nearby component's mean and adds that component's noise. At a
    step size of one it forgets the state within the component.
    """
    move = Move(_bind(mixture, elements, integers), Kind.GUIDED, index=_CRANK_NICOLSON)
    move.step_size, move.min_step_size, move.max_step_size = step_size, _SMALLEST_STEP, 1.0
    return move


class _Components(NamedTuple):
    means: Matrix
    chols: Matrices
    inverse_chols: Matrices
    dofs: Floats
    log_constants: Floats  # These two include the transport map's constant Jacobian.
    log_determinants: Floats
    cumulative_weights: Floats
    transported: Integers  # Which of `_Seen.stages` each describes.


class _Seen(NamedTuple):
    """What is known about a point. The state is one of the last two, so both are kept."""

    point: Floats
    stages: Matrix  # The point with its tails released, and the image of that under the map.
    white: Matrix  # As each component sees it.
    distances: Floats  # Squared, from each component.
    responsibilities: Floats  # Not normalised, and
    cumulative: Floats  # their running sum.
    logq: Floats  # One number.


class _Arrays(NamedTuple):
    elements: Integers
    integers: Flags
    components: _Components
    compression: Matrix
    transport: MapArrays
    first: _Seen
    second: _Seen
    point: Floats
    noise: Floats


def _bind(mixture: Mixture, elements: Integers, integers: Flags) -> Routine:
    count, dim = mixture.means.shape
    transported = np.ones(count, dtype=np.int64) - mixture.untransformed
    volume = transported * mixture.transport.log_volume
    components = _Components(
        means=np.ascontiguousarray(mixture.means),
        chols=np.ascontiguousarray(mixture.chols),
        inverse_chols=np.ascontiguousarray(mixture.inverse_chols),
        dofs=np.array(mixture.dofs, dtype=float),
        log_constants=mixture.log_constants + volume,
        log_determinants=mixture.log_determinants - volume,
        cumulative_weights=np.cumsum(mixture.weights),
        transported=transported,
    )
    shapes = dim, (2, dim), (count, dim), count, count, count, 1
    first, second = (_Seen(*(np.full(shape, np.nan) for shape in shapes)) for _ in range(2))
    compression = no_compression(dim) if mixture.compression is None else mixture.compression
    fixed = elements, integers[elements], components, compression, mixture.transport.arrays
    return Routine(_propose, _Arrays(*fixed, first, second, np.empty(dim), np.empty(dim)))


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    keep_callees_private()
    arrays = unpack(context, _Arrays)
    components, point, noise = arrays.components, arrays.point, arrays.noise
    dim, local = len(point), index == _CRANK_NICOLSON

    # An integer stands for a point drawn uniformly from its cell, which makes rounding exact.
    is_first = is_second = True
    for i in range(dim):
        point[i] = x[arrays.elements[i]] + (uniform(rng) - 0.5 if arrays.integers[i] else 0.0)
        is_first &= point[i] == arrays.first.point[i]
        is_second &= point[i] == arrays.second.point[i]
    here, there = (arrays.second, arrays.first) if is_second else (arrays.first, arrays.second)
    if not (is_first or is_second):
        _look_at(arrays, point, here)

    k = pick(here.cumulative if local else components.cumulative_weights, uniform(rng))
    dof, transported = components.dofs[k], components.transported[k]
    # Given the state, a Student-t's hidden scale has `dim` more degrees of freedom.
    step_dof, spread = (dof + dim, dof + here.distances[k]) if local else (dof, dof)
    memory = math.sqrt(1 - step_size**2)
    scale = step_size * math.sqrt(spread / (2 * rng.standard_gamma(step_dof / 2)))
    squared_step = 0.0
    for i in range(dim):
        noise[i] = scale * rng.standard_normal()
        squared_step += noise[i] ** 2
        if local:
            noise[i] += memory * here.white[k, i]
        offset = dot(components.chols[k, i], noise, i + 1)
        there.stages[transported, i] = components.means[k, i] + offset
    if transported:
        map_point(arrays.transport, there.stages[1], there.stages[0], np.bool_(True))
    for i in range(dim):
        point[i] = compress_element(arrays.compression, i, there.stages[0, i], np.bool_(True))[0]
        y[arrays.elements[i]] = np.rint(point[i]) if arrays.integers[i] else point[i]
    compression_slope, transport_slope = _look_at(arrays, point, there)
    if not local:
        return there.logq[0], here.logq[0]

    # The step is reversible under the mixture, so the reverse density follows from the forward.
    variance = step_size**2 * spread
    logq_forward = (
        math.log(here.responsibilities[k] / here.cumulative[-1])
        + compression_slope
        + transported * transport_slope
        + math.lgamma((step_dof + dim) / 2)
        - math.lgamma(step_dof / 2)
        - dim / 2 * math.log(variance * math.pi)
        - components.log_determinants[k]
        - (step_dof + dim) / 2 * math.log1p(squared_step / variance)
    )
    return logq_forward, logq_forward + here.logq[0] - there.logq[0]


@helper
def _look_at(arrays: _Arrays, point: Floats, seen: _Seen) -> Pair:
    """Fill ``seen``, and return the log slopes of the tails' release and of the transport map."""
    components, terms = arrays.components, seen.responsibilities
    dim, largest, total, compression_slope = len(point), -np.inf, 0.0, 0.0
    for i in range(dim):
        seen.point[i] = point[i]
        seen.stages[0, i], slope = compress_element(
            arrays.compression, i, point[i], np.bool_(False)
        )
        compression_slope += slope
    transport_slope = map_point(arrays.transport, seen.stages[0], seen.stages[1], np.bool_(False))
    for k in range(len(terms)):
        white, dof, transported = seen.white[k], components.dofs[k], components.transported[k]
        for i in range(dim):
            white[i] = seen.stages[transported, i] - components.means[k, i]
        for i in range(dim - 1, -1, -1):  # Backwards, so each row reads only unwhitened values.
            white[i] = dot(components.inverse_chols[k, i], white, i + 1)
        seen.distances[k] = dot(white, white, dim)
        terms[k] = components.log_constants[k] - (dof + dim) / 2 * math.log1p(
            seen.distances[k] / dof
        )
        terms[k] += transported * transport_slope
        largest = max(largest, terms[k])
    for k in range(len(terms)):
        terms[k] = math.exp(terms[k] - largest)
        total += terms[k]
        seen.cumulative[k] = total
    seen.logq[0] = largest + math.log(total) + compression_slope
    return compression_slope, transport_slope
