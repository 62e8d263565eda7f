"""Fixed costs: a new process with empty compile caches and full ones, and starting workers."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import pymc_mhext as mh
from benchmarks.models import skewed
from benchmarks.timing import Row, timed

SCRIPT = """
import pymc as pm
from benchmarks.models import small_logistic
{imports}
with small_logistic():
    pm.sample(step={step}, cores=1)
"""


def cold_and_warm(step: str, imports: str = "") -> tuple[float, float]:
    with TemporaryDirectory() as folder:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
        command, seconds = [sys.executable, "-c", SCRIPT.format(step=step, imports=imports)], []
        for _ in range(2):
            began = time.perf_counter()
            subprocess.run(command, env=os.environ | caches, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
    return seconds[0], seconds[1]


def rows() -> Iterator[Row]:
    peers = cold_and_warm("pm.Metropolis()")
    times = cold_and_warm("mh.AdaptiveMH()", "import pymc_mhext as mh")
    for caches, ours, peer in zip(("cold", "warm"), times, peers, strict=True):
        yield f"Time: a new process, {caches} caches", ours / peer, "`pm.Metropolis`"

    alone = timed(skewed, mh.AdaptiveMH, 1000, chains=4).seconds
    for start in "fork", "forkserver", "spawn":
        workers = timed(skewed, mh.AdaptiveMH, 1000, chains=4, cores=2, mp_ctx=start).seconds
        yield f"Time: four chains with cores=2, by {start}", workers / alone, "cores=1"
