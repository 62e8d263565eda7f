"""Likelihood calls to reach an effective sample size, tuning included, against nautilus."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pymc_mhext as mh
from benchmarks.black_boxes import BLACK_BOXES, BlackBox
from benchmarks.timing import QUIET, Row, least_ess

GOALS = np.array([400, 4000])  # Effective draws.
CHAINS, DRAWS = 4, 1000
# With its default of 2,000 live points and four networks, nautilus takes far more calls.
NAUTILUS = {"n_live": 500, "n_networks": 1, "seed": 1}
NAUTILUS_CALLS = 60_000
AGREEMENT = 0.2  # Of the two samplers' means, in standard deviations.


class Answer(NamedTuple):
    calls: np.ndarray  # To each goal.
    means: np.ndarray
    sds: np.ndarray


def ours(box: BlackBox) -> Answer:
    """The calls before the first draw, and then those for each effective draw of one run."""
    calls = 0

    @pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])
    def likelihood(x: np.ndarray) -> np.ndarray:
        nonlocal calls
        calls += 1
        return np.asarray(box.log_likelihood(np.array(x)))

    with pm.Model():
        x = [prior.family(f"x{i}", *prior.parameters) for i, prior in enumerate(box.priors)]
        pm.Potential("likelihood", likelihood(pt.stack(x)))
        step, options = mh.AdaptiveMH(), QUIET | {"chains": CHAINS, "random_seed": 1}
        pm.sample(CHAINS, step=step, **options)
        tuning, calls = calls, 0
        posterior = pm.sample(DRAWS, step=step, **options).posterior.to_dataset()
    draws = np.array([posterior[variable.name].values.ravel() for variable in x])
    needed = tuning + GOALS * (calls - tuning) / least_ess(posterior)
    return Answer(needed, draws.mean(axis=1), draws.std(axis=1))


def nautilus(box: BlackBox) -> Answer | None:
    """By Kish's effective size of its weights. None if it ran out of calls."""
    from nautilus import Sampler

    def from_cube(cube: np.ndarray) -> np.ndarray:
        return np.transpose([p.frozen.ppf(u) for p, u in zip(box.priors, cube.T, strict=True)])

    def likelihoods(points: np.ndarray) -> np.ndarray:
        return np.fmax([box.log_likelihood(np.array(x)) for x in points], -np.inf)

    sampler = Sampler(from_cube, likelihoods, len(box.priors), vectorized=True, **NAUTILUS)
    calls = []
    for goal in GOALS:
        if not sampler.run(n_eff=goal, n_like_max=NAUTILUS_CALLS):
            return None
        calls.append(sampler.n_like)
    points, log_weights, _ = sampler.posterior()
    means = np.exp(log_weights) @ points
    return Answer(np.array(calls), means, np.sqrt(np.exp(log_weights) @ (points - means) ** 2))


def rows() -> Iterator[Row]:
    """How many times fewer calls we need. Only the answers that agree enter the means."""
    ratios = []
    for label, build in BLACK_BOXES.items():
        with np.errstate(all="ignore"):
            box = build()
            answer, peer = ours(box), nautilus(box)
        if peer is None:
            yield f"ESS/call: {label}", np.nan, "nautilus, which did not converge"
        elif (abs(answer.means - peer.means) > AGREEMENT * answer.sds).any():
            yield f"ESS/call: {label}", np.nan, "nautilus, whose answer differs"
        else:
            ratios.append(peer.calls / answer.calls)
            for goal, ratio in zip(GOALS, ratios[-1], strict=True):
                yield f"ESS/call to {goal:,}: {label}", ratio, "nautilus"
    for goal, mean in zip(GOALS, np.exp(np.log(ratios).mean(axis=0)), strict=True):
        yield f"**ESS/call to {goal:,}: geometric mean**", mean, "nautilus"
