"""The time of a default ``pm.sample`` in a new process, with empty compile caches and full ones."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

from benchmarks.timing import Row

SCRIPT = """
import pymc as pm
from benchmarks.models import small_logistic
{imports}
with small_logistic():
    pm.sample(step={step})
"""
OURS = {
    "RandomWalkMH": "mh.RandomWalkMH()",
    "IndependentMH": "mh.IndependentMH(proposal=pm.StudentT.dist(5, mu=1, sigma=1.5))",
    "AdaptiveMH": "mh.AdaptiveMH()",
}


def cold_and_warm(step: str, imports: str = "") -> tuple[float, float]:
    with TemporaryDirectory() as folder:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
        command, seconds = [sys.executable, "-c", SCRIPT.format(step=step, imports=imports)], []
        for _ in range(4):
            began = time.perf_counter()
            subprocess.run(command, env=os.environ | caches, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
    return seconds[0], min(seconds[1:])


def rows() -> Iterator[Row]:
    peers = cold_and_warm("pm.Metropolis()")
    for label, step in OURS.items():
        times = cold_and_warm(step, "import pymc_mhext as mh")
        for caches, ours, peer in zip(("cold", "warm"), times, peers, strict=True):
            yield f"Time in a new process: {label}, {caches} caches", ours / peer, "`pm.Metropolis`"
