"""How time and memory grow with dimensions, rows of data, draws and recorded transitions."""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numba
import numpy as np
import pymc as pm

import pymc_mhext as mh
from benchmarks.models import flat_density, logistic, small_logistic
from benchmarks.timing import QUIET, MakeStep, Row, nutpie, timed


def peak_memory(build: Callable[[], pm.Model], make_step: MakeStep, draws: int) -> int:
    with build():
        tracemalloc.start()
        pm.sample(draws, step=make_step(), **QUIET)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def growth(
    label: str, runs: dict[int, tuple[Callable[[], pm.Model], MakeStep, int]]
) -> Iterator[Row]:
    """Each size against the one before it."""
    costs = {size: (timed(*run).seconds, peak_memory(*run)) for size, run in runs.items()}
    for smaller, larger in zip(runs, list(runs)[1:], strict=False):
        for what, before, after in zip(
            ("Time", "Memory"), costs[smaller], costs[larger], strict=True
        ):
            yield f"{what}: {larger:,} {label}", after / before, f"{smaller:,} {label}"


def candidate_speedup(rows: int) -> float:
    """Whole independence transitions, against PyMC's own density alone in a compiled loop."""
    build, count = partial(logistic, rows, 10), 100_000_000 // rows
    flat, logp = flat_density(build())
    density = pm.compile([flat], logp, mode="NUMBA").vm.jit_fn

    @numba.njit
    def total(points: np.ndarray) -> float:
        result = 0.0
        for point in points:
            result += density(point)[0].item()
        return result

    points = np.random.default_rng(0).normal(0, 0.3, (count, 10))
    total(points[:2])
    began = time.perf_counter()
    total(points)
    alone = time.perf_counter() - began

    def step() -> mh.IndependentMH:
        return mh.IndependentMH(proposal=pm.Normal.dist(0, 0.3), steps_per_draw=count // 200)

    return alone / (timed(build, step, 500, tune=0, chains=1).seconds / 2.5)


def rows() -> Iterator[Row]:
    for count, size in (1000, 1), (1000, 10), (1000, 50), (1000, 200), (20, 10), (100_000, 10):
        build, label = partial(logistic, count, size), f"logistic, {size} x {count:,} rows"
        ours, peer = timed(build, mh.AdaptiveMH, 1000), nutpie(build, 1000)
        yield f"ESS/s: {label}, 1,000 draws", ours.effective_rate / peer.effective_rate, "nutpie"
    for count in 1000, 100_000:
        yield f"Candidates/s: logistic, {count:,} rows", candidate_speedup(count), "PyMC's density"

    walk = partial(mh.RandomWalkMH, scale=0.5)
    sizes = (1000, 100_000, 1_000_000)
    yield from growth("draws", {n: (small_logistic, walk, n // 2) for n in sizes})
    recording = partial(walk, record=True, steps_per_draw=10)
    yield from growth("recorded", {n: (small_logistic, recording, n // 20) for n in sizes[1:]})
    yield from growth("rows", {n: (partial(logistic, n, 10), walk, 1000) for n in (10**4, 10**5)})
