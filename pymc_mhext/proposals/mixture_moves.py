"""Moves from a mixture: independent draws, and guided walks."""

import math
from typing import Any

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.kernel import GAUGE
from pymc_mhext.move import Move
from pymc_mhext.native.numerics import dot, helper, pick
from pymc_mhext.native.routine import (
    Pair,
    Rng,
    Routine,
    keep_callees_private,
    matrix,
    routine,
    uniform,
    vector,
)
from pymc_mhext.proposals.fence import no_fence, release
from pymc_mhext.proposals.mixture import Mixture
from pymc_mhext.proposals.warp import find_warp, map_point
from pymc_mhext.stats import Kind

_GUIDED = 1
# The rows kept for a point. A component reads the first or the second, by whether it is warped.
_RELEASED, _IMAGE, _POINT, _WHITE = range(4)
_release = helper(release)


def independence_move(mixture: Mixture, elements: Integers, integers: Flags) -> Move:
    """Draw ``elements`` from the mixture, rounding the integers among them."""
    return Move(_bind(mixture, elements, integers), Kind.INDEPENDENCE)


def guided_walk(mixture: Mixture, elements: Integers, integers: Flags, width: float) -> Move:
    """A walk that would keep the mixture invariant, so that only its misfit causes rejections.

    It shrinks the state towards a nearby component's mean and adds that component's noise: the
    preconditioned Crank-Nicolson step. At width one it forgets the state within the component.
    """
    bound = _bind(mixture, elements, integers)
    return Move(bound, Kind.GUIDED, index=_GUIDED, width=width, narrowest=1e-4, widest=1.0)


def _bind(mixture: Mixture, elements: Integers, integers: Flags) -> Routine:
    count, size = mixture.means.shape
    warped = np.ones(count) - mixture.bare
    volume = warped * mixture.warp.log_volume
    constants = mixture.log_constants + volume, mixture.dofs, mixture.log_determinants - volume
    arrays = [
        np.array([elements, integers[elements]], dtype=float),
        np.cumsum(mixture.weights),
        mixture.roots.reshape(-1, size),
        # The state is one of the last two points seen, so what is known about both is kept.
        np.full((2 * (_WHITE + count), size), np.nan),
        np.empty((2 * 3, count)),  # Each component's distance, share and cumulative share.
        np.empty(2 + 2 * size),  # The two log densities, and room to work.
        mixture.means,
        mixture.inverse_roots.reshape(-1, size),
        np.array([*constants, warped]),
        no_fence(size) if mixture.fence is None else mixture.fence,
        *mixture.warp.arrays,
    ]
    return Routine(_propose, [np.ascontiguousarray(array) for array in arrays])


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, index: int, width: float) -> Pair:
    keep_callees_private()
    elements, integers, roots = matrix(context, 0)[0], matrix(context, 0)[1], matrix(context, 2)
    points, by_component, logqs = matrix(context, 3), matrix(context, 4), vector(context, 5)
    means, constants, fence = matrix(context, 6), matrix(context, 8), matrix(context, 9)
    (count, size), warp = means.shape, find_warp(context, 10)
    mixture = means, matrix(context, 7), constants, fence, warp
    state, noise = logqs[2:], logqs[2 + size :]

    # An integer stands for a point drawn uniformly from its cell, which makes rounding exact.
    first, second, draws, guided = True, True, index != GAUGE, index == _GUIDED
    for i in range(size):
        state[i] = x[int(elements[i])] + (uniform(rng) - 0.5 if integers[i] and draws else 0.0)
        first &= state[i] == points[_POINT, i]
        second &= state[i] == points[_WHITE + count + _POINT, i]
    old, new = int(second), 1 - int(second)
    here, there = points[old * (_WHITE + count) :], points[new * (_WHITE + count) :]
    about_here, about_there = by_component[3 * old :], by_component[3 * new :]
    if not (first or second):
        logqs[old] = _logpdf(mixture, state, here, about_here)[0]
    if not draws:
        stays, known = True, True
        for i in range(size):
            state[i] = y[int(elements[i])]
            stays &= state[i] == here[_POINT, i]
            known &= state[i] == there[_POINT, i]
        if not (stays or known):
            logqs[new] = _logpdf(mixture, state, there, about_there)[0]
        return logqs[old if stays else new], 0.0

    k = pick(about_here[2] if guided else vector(context, 1), uniform(rng))
    dof, warped, distance_here = constants[1, k], int(constants[3, k]), about_here[0, k]
    # Given the state, a Student-t's hidden scale has `size` more degrees of freedom.
    step_dof, spread = (dof + size, dof + distance_here) if guided else (dof, dof)
    memory = math.sqrt(1 - width**2)
    scale = width * math.sqrt(spread / (2 * rng.standard_gamma(step_dof / 2)))
    stride = 0.0
    for i in range(size):
        noise[i] = scale * rng.standard_normal()
        stride += noise[i] ** 2
        if guided:
            noise[i] += memory * here[_WHITE + k, i]
        there[warped, i] = means[k, i] + dot(roots[k * size + i], noise, i + 1)
    if warped:
        map_point(warp, there[_IMAGE], there[_RELEASED], np.bool_(True))
    for i in range(size):
        state[i] = _cross(fence, i, there[_RELEASED, i], np.bool_(True))[0]
        y[int(elements[i])] = np.rint(state[i]) if integers[i] else state[i]
    logqs[new], fence_slope, warp_slope = _logpdf(mixture, state, there, about_there)
    if not guided:
        return logqs[new], logqs[old]

    # The step is reversible under the mixture, so the reverse density follows from the forward.
    variance = width**2 * spread
    logq_forward = (
        math.log(about_here[1, k] / about_here[2, count - 1])
        + fence_slope
        + warped * warp_slope
        + math.lgamma((step_dof + size) / 2)
        - math.lgamma(step_dof / 2)
        - size / 2 * math.log(variance * math.pi)
        - constants[2, k]
        - (step_dof + size) / 2 * math.log1p(stride / variance)
    )
    return logq_forward, logq_forward + logqs[old] - logqs[new]


@helper
def _logpdf(mixture: Any, point: Floats, rows: Floats, about: Floats) -> tuple[float, float, float]:
    """The log density, and the fence's and warp's parts in it. Fills ``rows`` and ``about``."""
    means, inverses, constants, fence, warp = mixture
    (count, size), largest, total, fence_slope = means.shape, -np.inf, 0.0, 0.0
    for i in range(size):
        rows[_POINT, i] = point[i]
        rows[_RELEASED, i], log_slope = _cross(fence, i, point[i], np.bool_(False))
        fence_slope += log_slope
    warp_slope = map_point(warp, rows[_RELEASED], rows[_IMAGE], np.bool_(False))
    for k in range(count):
        white, dof, warped = rows[_WHITE + k], constants[1, k], int(constants[3, k])
        for i in range(size):
            white[i] = rows[warped, i] - means[k, i]
        for i in range(size - 1, -1, -1):  # Backwards, so each row reads only unwhitened values.
            white[i] = dot(inverses[k * size + i], white, i + 1)
        about[0, k] = dot(white, white, size)
        about[1, k] = constants[0, k] - (dof + size) / 2 * math.log1p(about[0, k] / dof)
        about[1, k] += warped * warp_slope
        largest = max(largest, about[1, k])
    for k in range(count):
        about[1, k] = math.exp(about[1, k] - largest)
        total += about[1, k]
        about[2, k] = total
    return largest + math.log(total) + fence_slope, fence_slope, warp_slope


@helper
def _cross(fence: Floats, i: int, value: float, inverse: bool) -> Pair:
    if fence[0, i] <= value <= fence[1, i]:
        return value, 0.0
    return _release(value, fence[0, i], fence[1, i], fence[2, i], inverse)
