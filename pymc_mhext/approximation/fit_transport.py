"""Choosing the map that makes a weighted sample, worth ``ess`` draws, most nearly normal."""

from dataclasses import replace
from itertools import accumulate, combinations_with_replacement, pairwise

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs

from pymc_mhext.approximation.transport import TriangularMap, yeo_johnson
from pymc_mhext.arrays import Floats

_BULK = (0.16, 0.5, 0.84)  # Quantiles, since a heavy tail has no moments.
# From a log to a light tail.
_POWERS = np.array([0.05, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0, 1.15, 1.3])
_PLAIN = 6  # Where the power is one.
_MOST_POWERED = 24  # Elements. Each costs a regression on all the others.
# A power must gain this much log likelihood. A tail that is wrongly made light traps the chain,
_ANY_POWER, _LIGHTER_TAIL = 0.5, 3.0  # so lightness needs more evidence.
_LEAST_GAIN = 0.002  # In mean log density. Less is not worth slowing every transition.
# The number of terms, and with it the sample that they need, grows fast with each of these.
_MOST_CONDITIONERS, _MOST_REGRESSED, _MOST_INTERACTING = 3, 32, 20
_DRAWS_AN_ELEMENT = 10  # Effective ones, for any polynomial.
_LEAST_DEPENDENCE = 0.06  # In squared third moments. Less hardly lowers the acceptance.
_EXTRAPOLATION = 2.2  # A polynomial must reach past the sample, to find more of a ridge.
_ROBUST_DOF = 10.0  # Of the residuals, so that a few outliers do not decide a scale.
_MEAN_LOG_NORMAL = -0.6  # About E log |z|.
# Noise in a coefficient does the most harm beyond the sample. So its variance is overstated, and
_INFLATION, _CLEAR = 1.5, 8.0  # it is kept whole only if its square is this many variances.

type Term = tuple[int, int, int]


def fit_transport(points: Floats, weights: Floats, ess: float) -> TriangularMap:
    """Each part of the map is used only where it stands out from sampling noise."""
    low, centres, high = np.quantile(points, _BULK, axis=0, weights=weights, method="inverted_cdf")
    scales = np.where(high > low, (high - low) / 2, weights @ abs(points - centres) + 1e-300)
    transport = TriangularMap.standardising(centres, scales)
    images = standard = (points - centres) / scales
    dim = len(centres)
    regressed = dim <= _MOST_REGRESSED and ess > _DRAWS_AN_ELEMENT * dim
    for _ in range(min(_MOST_CONDITIONERS, dim - 1) if regressed else 0):
        chosen = transport.conditioners
        if (another := _next_conditioner(standard, images, weights, ess, chosen)) is None:
            break
        transport = _fit_autoregression(transport, standard, weights, ess, [*chosen, another])
        images = transport.apply(points)[0]
    powers = _powers(images, weights, ess)
    return replace(transport, numbers=np.vstack([centres, scales, powers, transport.numbers[4:]]))


def _next_conditioner(
    standard: Floats, images: Floats, weights: Floats, ess: float, conditioners: tuple[int, ...]
) -> int | None:
    """The element on which the images' shape still depends the most, going by third moments."""
    dim = images.shape[1]
    images = images - weights @ images
    chol = np.linalg.cholesky((images.T * weights) @ images + 1e-12 * np.eye(dim))
    white = images @ np.linalg.inv(chol).T
    # Each element's own direction, apart from the conditioners so far.
    directions = (standard.T * weights) @ white
    known = np.linalg.qr(directions[list(conditioners)].T)[0]
    directions -= directions @ known @ known.T
    units = directions / (np.linalg.norm(directions, axis=1, keepdims=True) + 1e-9)
    white /= np.sqrt(1 + (white**2).sum(axis=1, keepdims=True) / (8 * dim + 16))
    white -= weights @ white
    weighted = white.T * weights
    slices = np.array([(weighted * column) @ white for column in units @ white.T])
    strengths = (slices**2).sum(axis=(1, 2)) - np.einsum("aij,ai,aj->a", slices, units, units) ** 2
    strengths[list(conditioners)] = 0
    noise = dim * (dim + 1) / ess
    return (
        int(strengths.argmax())
        if strengths.max() > noise * (1 + 6 / dim) + _LEAST_DEPENDENCE
        else None
    )


def _fit_autoregression(
    transport: TriangularMap,
    standard: Floats,
    weights: Floats,
    ess: float,
    conditioners: list[int],
) -> TriangularMap:
    """Regress each element, and its log scale, on the conditioners and the elements before it."""
    dim, one = standard.shape[1], 2 * standard.shape[1]
    tail = min(1 / ess, 0.01)
    bounds = _EXTRAPOLATION * np.quantile(
        standard, [tail, 1 - tail], 0, weights=weights, method="inverted_cdf"
    )
    values = np.vstack([standard.T, np.clip(standard, *bounds).T, np.ones(len(weights))])
    elements = [*conditioners, *(i for i in range(dim) if i not in conditioners)]
    order, factors, coefficients = [(conditioners[0], 0, 0)], [], []
    for position, element in enumerate(elements[1:], 1):
        earlier, clipped = elements[:position], [dim + i for i in conditioners[:position]]
        groups: list[list[Term]] = [
            [(one, one, one), *((i, one, one) for i in earlier)],
            [(a, b, one) for a, b in combinations_with_replacement(clipped, 2)],
            [
                (i, a, one)
                for i in earlier[len(conditioners) :]
                for a in clipped
                if dim <= _MOST_INTERACTING
            ],
            list(combinations_with_replacement(clipped, 3)),
        ]
        ends = []
        terms = (
            [term for group in groups for term in group],
            [(a, one, one) for a in (one, *clipped)],
        )
        shifts, scales = (values[np.array(part)].prod(axis=1) for part in terms)
        fitted = _regress(values[element], shifts, scales, weights, ess, [len(g) for g in groups])
        for part, found in zip(terms, fitted, strict=True):
            factors += [term for term, value in zip(part, found, strict=True) if value]
            coefficients += [value for value in found if value]
            ends.append(len(factors))
        order.append((element, ends[0], ends[1]))
    numbers, table = np.vstack([transport.numbers[:4], bounds]), np.array(factors, dtype=np.int64)
    return TriangularMap(
        numbers, np.array(order), table.reshape(-1, 3), np.array(coefficients), tuple(conditioners)
    )


def _regress(
    target: Floats, shifts: Floats, scales: Floats, weights: Floats, ess: float, groups: list[int]
) -> tuple[Floats, Floats]:
    """Coefficients for the mean and the log scale of a Student-t, by reweighted least squares."""
    spread, precision_weights = np.zeros(len(scales)), weights
    information = 2 * (scales * weights) @ scales.T
    inverse = np.linalg.pinv(information, hermitian=True)
    for iteration in range(3):
        weighted = shifts * precision_weights
        # The first pass has no scale to judge noise by, so it fits the linear terms alone.
        used = groups if iteration else groups[:1]
        centre = _shrunk_solution(
            weighted @ shifts.T, weighted @ target, used, ess if iteration else 1e12
        )
        squares = (target - centre @ shifts) ** 2
        if not iteration:
            spread[0] = weights @ np.log(squares + 1e-300) / 2 - _MEAN_LOG_NORMAL
        for step in range(4):
            precisions = np.exp(-2 * np.clip(spread @ scales, -100, 100))
            precisions *= (_ROBUST_DOF + 1) / (_ROBUST_DOF + squares * precisions)
            if step < 3:
                # Fisher scoring. A Student-t's scale has less information than a normal's.
                score = (scales * weights) @ (squares * precisions - 1)
                pull = information @ spread + score * (1 + 3 / _ROBUST_DOF)
                spread = inverse @ pull
            if step == iteration == 2:
                spread = _shrunk_solution(information, pull, [1, len(scales) - 1], ess)
        precision_weights = weights * precisions
    return centre, spread


def _shrunk_solution(gram: Floats, moments: Floats, groups: list[int], ess: float) -> Floats:
    """Solve the normal equations, keeping of each group of terms only what stands out."""
    chol = dpotrf(gram + np.diag(1e-10 * np.diag(gram) + 1e-300), lower=1)[0]
    effects = dtrtrs(chol, moments, lower=1)[0]
    ends = list(accumulate(groups, initial=0))
    effects[ends[-1] :] = 0
    for part in (effects[start:stop] for start, stop in pairwise(ends)):
        strengths = part**2 * ess / _INFLATION + 1e-300
        weak = strengths < _CLEAR
        if weak.any():
            typical = strengths[weak].mean()
            part[weak] *= (1 - 1 / typical) * (typical > 1 + 2.5 / np.sqrt(weak.sum()))
    return dtrtrs(chol, effects, lower=1, trans=1)[0]


def _powers(standard: Floats, weights: Floats, ess: float) -> Floats:
    """Each element's lower and upper power.

    Each is judged given the other elements, since bending one alone would bend a straight ridge.
    """
    root_weights, powers = np.sqrt(weights)[:, None], np.ones((2, standard.shape[1]))
    centred = standard - weights @ standard
    columns, squares = root_weights * centred, centred**2
    variances = weights @ squares + 1e-300
    skews = weights @ (squares * centred) / variances**1.5
    tails = np.maximum(weights @ squares**2 / variances**2 - 3, 0)
    surprise = ess * (skews**2 / 6 + tails**2 / 24)  # Jarque and Bera's statistic.
    threshold = 4 + 2 * np.log(len(surprise))
    for i in np.argsort(-surprise)[: min(_MOST_POWERED, np.count_nonzero(surprise > threshold))]:
        bent, log_slopes = yeo_johnson(abs(standard[:, i, None]), _POWERS, inverse=False)
        sides = np.stack([standard[:, i] < 0, standard[:, i] >= 0], axis=1)
        # A candidate is one lower half plus one upper half, so a few products score them all.
        halves = ((sides * [-1, 1])[:, :, None] * bent[:, None]).reshape(len(weights), -1)
        halves = root_weights * (halves - weights @ halves)
        others = np.delete(columns, i, axis=1)
        shared = others.T @ halves
        gram = others.T @ others + 1e-12 * np.eye(others.shape[1])
        left = halves.T @ halves - shared.T @ np.linalg.solve(gram, shared)
        lower, upper = np.diag(left).reshape(2, -1)
        residuals = lower[:, None] + upper + 2 * left[: len(_POWERS), len(_POWERS) :]
        gains = np.add.outer(*(sides.T * weights) @ log_slopes)
        penalties = (_ANY_POWER * (_POWERS != 1) + _LIGHTER_TAIL * (_POWERS > 1)) / ess
        scores = (
            gains - np.log(np.maximum(residuals, 1e-12)) / 2 - np.add.outer(penalties, penalties)
        )
        low, high = np.unravel_index(scores.argmax(), scores.shape)
        if scores[low, high] > scores[_PLAIN, _PLAIN] + 1 / ess + _LEAST_GAIN:
            powers[:, i] = _POWERS[low], _POWERS[high]
            columns[:, i] = halves[:, low] + halves[:, len(_POWERS) + high]
    return powers
