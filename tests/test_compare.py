import models
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reader_runs import QUIET, sample

import pymc_mhext as mh

OPTIONS = {"draws": 3000, "tune": 100, "chains": 2, "random_seed": 1, **QUIET}


@pytest.mark.filterwarnings("error:.*disagree")
def test_the_table_describes_each_run():
    with models.gamma():
        walk = mh.RandomWalkMH(scale=0.6)
        steps = {"walk": walk, "independent": [mh.IndependentMH(proposal=pm.Normal.dist(1, 0.7))]}
        alone = mh.report(sample(walk, 3000))
    table = mh.compare(steps, model=models.gamma(), **OPTIONS)
    assert list(table.index) == ["walk", "independent"]
    assert list(table.disagrees_with) == [(), ()]
    row, summary = table.loc["walk"], alone.summary.loc["theta"]
    assert (row.mean_theta, row.ess, row.r_hat) == tuple(summary[["mean", "ess_bulk", "r_hat"]])
    assert row.acceptance == alone.acceptance.acceptance.item()
    assert row.ess_per_second == row.ess / row.seconds


def test_pymcs_own_step():
    with models.normal():
        [row] = mh.compare({"pymc": pm.Metropolis()}, **OPTIONS | {"draws": 500}).itertuples()
    assert abs(row.mean_x) < 5 * row.mcse_x
    assert 0.2 < row.acceptance < 0.9
    assert row.seconds > 0


def test_a_wrong_spread_is_flagged_though_the_means_agree():
    wide = models.Written(lambda rng, x: rng.normal(0, 1.2))
    with models.normal(), pytest.warns(UserWarning, match="disagree about the sd of x"):
        steps = {
            "right": mh.RandomWalkMH(scale=2.4),
            "wrong": mh.RandomWalkMH(proposal=wide, symmetric=True, check=False),
        }
        table = mh.compare(steps, **OPTIONS)
    assert list(table.disagrees_with) == [("wrong",), ("right",)]


@pytest.mark.parametrize("kind", [list, np.array, pd.Series])
def test_a_scan_is_indexed_by_width(kind):
    table = mh.scan_scale(kind([10, 1]), "x", model=models.normal(), **OPTIONS | {"draws": 300})
    assert table.index.name == "scale"
    assert list(table.index) == [10, 1]
    assert table.acceptance[10] < table.acceptance[1]


def test_bad_arguments():
    with models.normal():
        with pytest.raises(TypeError, match="dict from label to step"):
            mh.compare([None])
        with pytest.raises(ValueError, match="at least one"):
            mh.compare({})
        with pytest.raises(TypeError, match="sequence of numbers"):
            mh.scan_scale(1.0)
        with pytest.raises(ValueError, match="scale"):
            mh.scan_scale([1, -1])
