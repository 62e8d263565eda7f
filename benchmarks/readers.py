"""The cost of reading a run of 400,000 recorded transitions."""

import time
import tracemalloc
from collections.abc import Callable, Iterator

import arviz as az
import pymc as pm

import pymc_mhext as mh

CHAINS = 4


def rows(transitions: int = 400_000) -> Iterator[tuple[str, float, str]]:
    """A label, a ratio, and what it is a ratio to. Memory should be under 3, and times under 1."""
    with pm.Model():
        pm.Gamma("theta", alpha=11, beta=13)
        step = mh.IndependentMH(proposal=pm.Normal.dist(1, 0.5**0.5), record=True)
        options = {"step": step, "chains": CHAINS, "cores": 1, "random_seed": 1, "quiet": True}
        options |= {"compute_convergence_checks": False}
        az.summary(pm.sample(100, **options))  # Compiling and importing would flatter the readers.
        began = time.perf_counter()
        idata = pm.sample(transitions // CHAINS, **options)
        az.summary(idata)
        budget = time.perf_counter() - began

    tracemalloc.start()
    table = mh.transitions(idata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield "transitions, peak memory", peak / table.memory_usage(deep=True).sum(), "its result"

    readers: dict[str, Callable[[], object]] = {
        "transitions": lambda: mh.transitions(idata),
        "explain": lambda: mh.explain(idata, CHAINS - 1, transitions // CHAINS - 1),
        "report": lambda: mh.report(idata),
        "log_evidence": lambda: mh.log_evidence(idata),
    }
    for name, read in readers.items():
        began = time.perf_counter()
        read()
        yield (
            f"{name}, time",
            (time.perf_counter() - began) / budget,
            "`pm.sample` and `az.summary`",
        )
