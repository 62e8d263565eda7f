"""Draws per second down each path that users take: 2 chains of 50,000 on the small logistic."""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from scipy import stats

import pymc_mhext as mh
from benchmarks.models import small_logistic
from benchmarks.timing import MakeStep, Row, timed

DRAWS = 50_000
NAMES = ("intercept", "slope")


class WrittenWalk:
    def sample(self, rng: np.random.Generator, current: np.ndarray) -> np.ndarray:
        return 0.9 * current + 0.6 * rng.standard_normal(2)

    def logpdf(self, candidate: np.ndarray, current: np.ndarray) -> float:
        step = candidate - 0.9 * current
        return -step @ step / (2 * 0.6**2)


class WrittenIndependent:
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return 1 + 1.5 * rng.standard_normal(2)

    def logpdf(self, x: np.ndarray) -> float:
        return -(x - 1) @ (x - 1) / (2 * 1.5**2)


def shrink(x: Any) -> Any:
    return pm.Normal.dist(0.9 * x, 0.6)


def wide() -> Any:
    return pm.StudentT.dist(5, mu=1, sigma=1.5)


COMPILED: dict[str, Any] = {
    "RandomWalkMH, fixed scale": partial(mh.RandomWalkMH, scale=0.55),
    "RandomWalkMH, derived proposal": partial(
        mh.RandomWalkMH, proposal=lambda a, b: (shrink(a), shrink(b))
    ),
    "IndependentMH, PyMC proposal": lambda **options: mh.IndependentMH(proposal=wide(), **options),
}
OTHERS: dict[str, MakeStep] = {
    "RandomWalkMH, tuned": mh.RandomWalkMH,
    "RandomWalkMH, dict": partial(mh.RandomWalkMH, proposal=dict.fromkeys(NAMES, shrink)),
    "RandomWalkMH, hand-written": partial(mh.RandomWalkMH, proposal=WrittenWalk()),
    "IndependentMH, dict": lambda: mh.IndependentMH(proposal={name: wide() for name in NAMES}),
    "IndependentMH, SciPy": partial(mh.IndependentMH, proposal=stats.t(5, 1, 1.5)),
    "IndependentMH, hand-written": partial(mh.IndependentMH, proposal=WrittenIndependent()),
    "AdaptiveMH": mh.AdaptiveMH,
}
IN_TURNS: dict[str, Any] = {
    "RandomWalkMH": partial(mh.RandomWalkMH, scale=1.5),
    "RandomWalkMH, record=True": partial(mh.RandomWalkMH, scale=1.5, record=True),
    "IndependentMH": lambda name: mh.IndependentMH(name, proposal=wide()),
    "AdaptiveMH": mh.AdaptiveMH,
}


def against_metropolis(
    setting: str, steps: dict[str, Any], in_python: bool = False, **options: Any
) -> Iterator[Row]:
    def seconds(make_step: MakeStep) -> float:
        """The median of up to three runs, since one that takes a second is easily disturbed."""
        build, times = partial(small_logistic, in_python), []
        while len(times) < 3 and sum(times) < 3:
            with redirect_stdout(io.StringIO()):  # The progress bar.
                times.append(timed(build, make_step, DRAWS, **options).seconds)
        return float(np.median(times))

    peer = seconds(pm.Metropolis)
    for label, make_step in steps.items():
        yield f"Draws/s: {label}{setting}", peer / seconds(make_step), "`pm.Metropolis`"


def rows() -> Iterator[Row]:
    recorded = {f"{k}, record=True": partial(make, record=True) for k, make in COMPILED.items()}
    # `pm.Metropolis` already makes one step for each variable.
    in_turns = {
        f"{label}, one step for each variable": lambda make=make: [make(name) for name in NAMES]
        for label, make in IN_TURNS.items()
    }
    yield from against_metropolis("", COMPILED | OTHERS | recorded | in_turns)
    yield from against_metropolis(", Python likelihood", COMPILED | OTHERS, in_python=True)
    one_of_each = dict(list(COMPILED.items())[::2]) | {"AdaptiveMH": mh.AdaptiveMH}
    yield from against_metropolis(", progress bar", one_of_each, progressbar=True)
    yield from against_metropolis(", cores=2", one_of_each, cores=2)
