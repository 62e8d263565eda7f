"""Running JAGS as a process of its own. The variable JAGS names the program, by default `jags`."""

import os
import shutil
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.timing import Timed

PROGRAM = shutil.which(os.environ.get("JAGS", "jags"))
_CHAINS = (1, 2)


class JagsModel(NamedTuple):
    code: str
    data: dict[str, Any]
    start: dict[str, Any]


def timed_jags(model: JagsModel, names: list[str], draws: int) -> Timed:
    """Two chains, each after 1,000 iterations. Reading its output back is not timed."""
    commands = ["load glm", "model in model.bug", "data in data.R", "compile, nchains(2)"]
    commands += [f"parameters in start{chain}.R, chain({chain})" for chain in _CHAINS]
    commands += ["initialize", "adapt 500", "update 500", *(f"monitor {name}" for name in names)]
    files = {
        "model.bug": f"model {{{model.code}}}",
        "data.R": _as_r(model.data),
        "run.cmd": "\n".join([*commands, f"update {draws}", "coda *", "exit\n"]),
    }
    for chain in _CHAINS:
        seed = f'.RNG.name <- "base::Mersenne-Twister"\n.RNG.seed <- {chain}\n'
        files[f"start{chain}.R"] = _as_r(model.start) + seed
    with TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in files.items():
            (folder / file).write_text(text)
        began = time.perf_counter()
        subprocess.run([PROGRAM, "run.cmd"], cwd=folder, check=True, capture_output=True)
        return Timed(time.perf_counter() - began, _read_coda(folder, draws))


def _as_r(arrays: dict[str, Any]) -> str:
    return "".join(
        f"{name} <- structure(c({', '.join(map(str, np.ravel(array, 'F')))}), "
        f".Dim = c({', '.join(map(str, np.shape(array)))}))\n"
        for name, array in arrays.items()
    )


def _read_coda(folder: Path, draws: int) -> xr.Dataset:
    labels = pd.read_csv(folder / "CODAindex.txt", sep=" ", header=None)[0]
    owners = labels.str.partition("[")[0].to_numpy()
    chains = [np.loadtxt(folder / f"CODAchain{chain}.txt")[:, 1] for chain in _CHAINS]
    values = np.reshape(chains, (len(_CHAINS), len(owners), draws)).swapaxes(1, 2)
    dims = {name: ("chain", "draw", f"{name}_dim_0") for name in owners}
    return xr.Dataset({name: (dims[name], values[..., owners == name]) for name in dims}).squeeze()
