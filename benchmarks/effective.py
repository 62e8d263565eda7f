"""AdaptiveMH's effective draws per second, against nutpie."""

from collections.abc import Iterator
from functools import partial

import arviz as az
import numpy as np

import pymc_mhext as mh
from benchmarks.models import POSTERIORS, hierarchical, logistic, small_logistic
from benchmarks.timing import Row, Timed, nutpie, timed


def require_agreement(ours: Timed, peer: Timed) -> None:
    """Speed counts for nothing if the answer is wrong."""
    means, errors = (
        [summary(run.posterior) for run in (ours, peer)]
        for summary in (lambda draws: draws.mean(("chain", "draw")), az.mcse)
    )
    gaps = abs(means[0] - means[1]) / np.hypot(*errors)
    if (worst := max(float(gap.max()) for gap in gaps.data_vars.values())) > 5:
        raise AssertionError(f"A mean differs from the peer's by {worst:.1f} standard errors.")


def against_nutpie(label: str, build: object, draws: int) -> Row:
    ours, peer = timed(build, mh.AdaptiveMH, draws), nutpie(build, draws)
    require_agreement(ours, peer)
    return f"ESS/s: {label}, {draws:,} draws", ours.effective_rate / peer.effective_rate, "nutpie"


def rows() -> Iterator[Row]:
    ratios = []
    for label, build in POSTERIORS.items():
        yield (row := against_nutpie(label, build, 5000))
        ratios.append(row[1])
    yield "**ESS/s: geometric mean**", np.exp(np.log(ratios).mean()), "nutpie"

    larger = {
        "logistic, 2 parameters": (small_logistic, 50_000),
        "logistic, 10 parameters, 50,000 rows": (partial(logistic, 50_000, 10), 1000),
        "logistic, 50 parameters, 1,000 rows": (partial(logistic, 1000, 50), 1000),
        "logistic, 200 parameters, 1,000 rows": (partial(logistic, 1000, 200), 1000),
        "hierarchical, centred, 200 parameters": (partial(hierarchical, 200, True), 2000),
        "hierarchical, non-centred, 200 parameters": (partial(hierarchical, 200), 2000),
    }
    for label, (build, draws) in larger.items():
        yield against_nutpie(label, build, draws)
