"""The steps inside pm.sample: in workers, beside NUTS, at the start, and saved to a file."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from models import (
    LOG_NORMAL_WALK,
    assert_mean,
    assert_moments,
    gamma,
    pair,
    sample,
    walk_by_hand,
)
from scipy import stats

import pymc_mhext as mh


def test_one_seed_gives_the_same_run_on_any_cores():
    with gamma():
        steps = [
            mh.IndependentMH(proposal=stats.norm(1, 0.7), record=True),
            mh.RandomWalkMH(proposal=lambda x: pm.LogNormal.dist(pm.math.log(x), 0.5)),
            mh.RandomWalkMH(proposal=LOG_NORMAL_WALK),
            mh.RandomWalkMH(),
        ]
    here, there = (sample(steps, chains=2, cores=n, mp_ctx="fork") for n in (1, 2))
    xr.testing.assert_equal(here.posterior, there.posterior)
    xr.testing.assert_equal(here.sample_stats, there.sample_stats)
    assert len({step.name for step in steps}) == len(steps)
    candidates = mh.transitions(there).candidate_theta
    assert candidates.is_unique  # The chains share no random numbers.


def test_beside_nuts():
    idata = sample(mh.RandomWalkMH("a", model=pair()), 3000)
    assert "tree_depth" in idata.sample_stats
    assert_moments(idata.posterior["a"], 0, 1)
    assert_mean((idata.posterior["a"] - idata.posterior["b"]) ** 2, 0.2)


def test_transitions_survive_netcdf(tmp_path):
    idata = sample(mh.RandomWalkMH(scale=1, record=True, model=gamma()), 50, chains=2)
    idata.to_netcdf(tmp_path / "run.nc")
    with xr.open_datatree(tmp_path / "run.nc") as saved:
        pd.testing.assert_frame_equal(mh.transitions(saved), mh.transitions(idata))


def test_progress_bar_shows_acceptance(capsys):
    sample(mh.RandomWalkMH(scale=0.1**0.5, model=gamma()), progressbar=True)
    assert "Accept" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("jitter", "tune", "start", "dispersed"),
    [(True, 1, None, True), (False, 1, None, False), (True, 0, None, False), (True, 1, 2, False)],
    ids=["default", "jitter=False", "no tuning", "the user's own start"],
)
def test_only_a_default_start_is_dispersed(jitter, tune, start, dispersed):
    step = mh.RandomWalkMH(scale=1e-9, jitter=jitter, model=gamma())
    point = {"theta_log__": np.array(np.log(start or 11 / 13))}
    point = point if start else gamma().initial_point()
    for seed in (1, 2):
        draws, _ = walk_by_hand(step, 1, tune=tune, start=point, seed=seed)
        assert (abs(draws["theta_log__"] - point["theta_log__"]) > 1e-6) == dispersed


def test_tuning_finds_scales_that_differ_by_orders_of_magnitude():
    sd = 10.0 ** np.arange(-3, 4)
    with pm.Model():
        pm.Normal("x", 0, sd)
        draws, _ = walk_by_hand(mh.RandomWalkMH(steps_per_draw=10), 2000, tune=1000)
    np.testing.assert_allclose(draws["x"].std(axis=0), sd, rtol=0.2)


def test_default_walk_reaches_a_distant_category():
    with pm.Model():
        pm.Categorical("c", [0.3, 0, 0, 0, 0, 0, 0, 0.7])
        draws, _ = walk_by_hand(mh.RandomWalkMH(), 5000, tune=500)
    assert_mean(draws["c"] == 7, 0.7)


@pytest.mark.parametrize("kind", [mh.RandomWalkMH, mh.AdaptiveMH])
def test_only_a_default_start_with_no_density_is_left_for_one_nearby(kind):
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        pm.Potential("one", pm.math.sin(a - b) / (a - b) * 1e-9)
    assert_mean(sample(kind(model=model), 2000, tune=500).posterior["a"].to_numpy() ** 2, 1)
    with pytest.raises(ValueError, match="cannot start"):
        sample(kind(model=model, jitter=False), tune=500)
    with pytest.raises(ValueError, match="cannot start"):
        sample(kind(model=model), tune=500, initvals={"a": 1.0, "b": 1.0})
