"""examples/slow_ode.py, at a small size."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from slow_runs import assert_same_run


@pytest.mark.slow
def test_it_finds_the_rates_and_resumes(tmp_path):
    script = runpy.run_path(Path(__file__).parents[1] / "examples" / "slow_ode.py")
    options = {"draws": 200, "chains": 1, "workers": 2, "checkpoint": tmp_path / "run"}
    options["figures"] = tmp_path
    idata = script["main"](**options)
    for name, truth in script["TRUTH"].items():
        draws = idata.posterior[name]
        assert abs(draws.mean() - truth) < 5 * draws.std() < truth / 4
    last = idata.posterior.isel(chain=0, draw=-1)
    solved = script["count_infected"](*(last[name].item() for name in script["TRUTH"]))
    np.testing.assert_allclose(idata.sample_stats["infected"][0, -1], solved, rtol=1e-6)
    assert (tmp_path / "slow_ode.png").exists()
    assert_same_run(script["main"](**options), idata)
