import tracemalloc
from functools import cache

import models
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.backends.zarr import ZarrTrace
from reader_runs import gamma_run, made_up, sample, two_step_run
from scipy import stats

import pymc_mhext as mh
from pymc_mhext.stats import Reason


@cache
def whole_table():
    return mh.transitions(two_step_run())


def assert_same(table, expected):
    plain = dict.fromkeys(["step", "move", "reason"], str)
    pd.testing.assert_frame_equal(
        table.astype(plain), expected.astype(plain).reset_index(drop=True)
    )


def test_the_numbers_are_scipys_and_lead_to_the_draws():
    table = mh.transitions(gamma_run())
    assert " ".join(table.columns) == (
        "chain draw substep step move current_theta candidate_theta logp_current logp_candidate "
        "logq_forward logq_reverse log_hastings log_ratio accept_prob u accepted reason"
    )
    x, y = table.current_theta, table.candidate_theta
    np.testing.assert_allclose(table.logp_current, models.GAMMA.logpdf(x), atol=1e-6)
    np.testing.assert_allclose(table.logp_candidate, models.GAMMA.logpdf(y), atol=1e-6)
    np.testing.assert_allclose(table.logq_forward, stats.norm.logpdf(y, 1, 0.7), atol=1e-6)
    np.testing.assert_allclose(table.logq_reverse, stats.norm.logpdf(x, 1, 0.7), atol=1e-6)
    assert (table.accepted == (table.u < table.accept_prob)).all()
    assert ((table.reason == "zero_density") == (y < 0)).all()
    draws = gamma_run().posterior["theta"].to_numpy().ravel()
    np.testing.assert_allclose(y.where(table.accepted, x), draws)


def test_two_steps_interleave_in_the_order_they_ran():
    table = whole_table()
    first = table[(table.chain == 0) & (table.draw == 0)]
    assert list(first.step) == ["z", "a", "a"]
    assert list(first.substep) == [0, 0, 1]
    assert first.current_k.isna().tolist() == [False, True, True]
    chain = table[table.chain == 1]
    after = chain.logp_candidate.where(chain.accepted, chain.logp_current)
    np.testing.assert_allclose(after[:-1], chain.logp_current[1:])


def test_elements_are_labelled_by_position():
    last = whole_table().query("step == 'a' and substep == 1")
    after = last["candidate_beta[1]"].where(last.accepted, last["current_beta[1]"])
    np.testing.assert_allclose(after, two_step_run().posterior["beta"][..., 1].to_numpy().ravel())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 150), st.integers(1, 7), st.sampled_from([0, 1, [1], [0, 1]]))
def test_a_sliced_run_gives_the_same_rows(first, every, chains):
    table = whole_table()
    kept = table.chain.isin(np.ravel(chains)) & table.draw.isin(range(first, 1000, every))
    part = two_step_run().sel(chain=chains, draw=slice(first, None, every))
    assert_same(mh.transitions(part), table[kept])


def test_a_reloaded_run_reads_the_same(tmp_path):
    two_step_run().to_netcdf(tmp_path / "run.nc")
    with xr.open_datatree(tmp_path / "run.nc") as reloaded:
        assert_same(mh.transitions(reloaded), whole_table())
        assert mh.explain(reloaded, 1, 7) == mh.explain(two_step_run(), 1, 7)
        assert str(mh.report(reloaded)) == str(mh.report(two_step_run()))


def test_a_zarr_trace_reads_the_same():
    with models.gamma():
        step = mh.RandomWalkMH(scale=0.6, record=True)
        stored, plain = (sample(step, 20, tune=5, trace=trace) for trace in (ZarrTrace(), None))
    assert_same(mh.transitions(stored), mh.transitions(plain))
    assert mh.report(stored).acceptance.equals(mh.report(plain).acceptance)


def test_tuning_leads_into_the_draws():
    last = mh.transitions(gamma_run(), tuning=True).query("chain == 0").iloc[-1]
    after = last.candidate_theta if last.accepted else last.current_theta
    assert after == mh.transitions(gamma_run()).current_theta[0]


@pytest.mark.parametrize("name", ["moves", "a::b_c", "current_x", "transitions"])
def test_awkward_names_and_padding(name):
    table = mh.transitions(made_up([Reason.ACCEPTED, Reason.NONE, Reason.SAME_STATE], name=name))
    assert list(table.draw) == [0, 2]
    assert list(table.reason) == ["accepted", "same_state"]
    assert [c for c in table if c.startswith("candidate_")] == [f"candidate_{name}"]


def test_integers_stay_integers():
    assert mh.transitions(made_up([Reason.ACCEPTED], dtype=int)).candidate_x.dtype == np.int64


def test_memory_stays_near_the_size_of_the_result():
    run = made_up(np.full(100_000, Reason.ACCEPTED))
    tracemalloc.start()
    table = mh.transitions(run)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * table.memory_usage().sum()


def test_errors_name_the_cause():
    with models.gamma():
        unrecorded = sample(mh.RandomWalkMH(scale=0.6), 10)
        with pytest.raises(ValueError, match="record=True"):
            mh.transitions(unrecorded)
        with pytest.raises(TypeError, match="DataTree"):
            mh.transitions(unrecorded.posterior["theta"])
    with pytest.raises(ValueError, match="discard_tuned_samples=False"):
        mh.transitions(two_step_run(), tuning=True)
    with pytest.raises(ValueError, match="no draws"):
        mh.transitions(gamma_run().sel(draw=slice(10**6, None)))
