"""How time and memory grow with draws, and with rows of data."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import pymc as pm

import pymc_mhext as mh
from benchmarks.models import logistic, small_logistic
from benchmarks.timing import QUIET, MakeStep, Row, timed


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


def rows() -> Iterator[Row]:
    walk = partial(mh.RandomWalkMH, scale=0.5)
    yield from growth("draws", {n: (small_logistic, walk, n // 2) for n in (30_000, 300_000)})
    yield from growth("rows", {n: (partial(logistic, n, 10), walk, 1000) for n in (10**4, 10**5)})
