"""Machine code on disk follows the source of an installed copy, wherever that copy lies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import pymc_mhext

# One function cached by Numba and one operation cached by PyTensor. Both inline other code.
SCRIPT = """
import numpy as np, pytensor.tensor as pt
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.routine import Routine
from pymc_mhext.probe import probe

x, rows = pt.dvector(shape=(16,)), np.ones((1, 16))
for function in Routine(probe), compile_graph(x, returns=[pt.exp(x).sum()]):
    print(function.over_rows(rows, rows)[0, 0])
"""
PROBE = """
from pymc_mhext.native.numerics import dot
from pymc_mhext.native.routine import routine

@routine
def probe(x, y, context, rng, index, step_size):
    return dot(x, y, 2), 0.0
"""


def test_upgrade_runs_the_new_code_and_needs_no_writable_package_or_home(tmp_path):
    package = tmp_path / "site-packages" / "pymc_mhext"
    shutil.copytree(
        Path(pymc_mhext.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "probe.py").write_text(PROBE)
    # Permissions do not stop root, but nobody can make a folder where a file is.
    for folder in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    settings = {"HOME": home, "XDG_CACHE_HOME": home, "PYTHONPATH": package.parent}
    settings |= {
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path / 'compiled'}",
        "NUMBA_CACHE_DIR": "",
    }
    # ArviZ and Matplotlib keep files of their own.
    settings |= {"MPLCONFIGDIR": tmp_path}

    def run():
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        command = [sys.executable, "-c", SCRIPT]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return [float(line) for line in done.stdout.split()]

    def upgrade(file, old, new):
        source = (package / file).read_text()
        assert old in source
        (package / file).write_text(source.replace(old, new))

    assert_allclose(run(), [2, 16 * np.e])
    assert list((tmp_path / "compiled").rglob("probe.*.nbc"))
    upgrade("native/vector_math.py", "return series * ", "return 2 * series * ")
    upgrade("native/numerics.py", "total = 0.0", "total = 5.0")
    assert_allclose(run(), [7, 32 * np.e])
