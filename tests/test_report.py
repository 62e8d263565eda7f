import re

import arviz_stats
import models
import numpy as np
import pymc as pm
import pytest
from arviz_base import rc_context
from hypothesis import given, settings
from hypothesis import strategies as st
from reader_runs import draws_only, gamma_run, sample, two_step_run
from scipy import signal

import pymc_mhext as mh
from pymc_mhext.advice import MoveTotals, StepSummary, diagnose, width_factor
from pymc_mhext.stats import Kind, Unsettled
from pymc_mhext.weights import pareto_shape


def problems(idata):
    verdict = mh.report(idata)
    assert not verdict.ok
    return " ".join(verdict.problems)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_a_good_run_passes_with_arvizs_numbers():
    verdict = mh.report(gamma_run())
    assert verdict.ok
    assert verdict.problems == []
    assert verdict.summary.equals(arviz_stats.summary(gamma_run(), round_to="none"))
    assert verdict.acceptance.acceptance.item() == mh.transitions(gamma_run()).accepted.mean()


def test_acceptance_leaves_out_candidates_equal_to_the_state():
    table = mh.transitions(two_step_run()).query("step == 'z'")
    moves = table[table.reason != "same_state"]
    assert len(moves) < len(table)
    row = mh.report(two_step_run()).acceptance.loc["z", "element"]
    assert (row.proposed, row.acceptance) == (len(moves), moves.accepted.mean())


def test_sound_chains_with_modest_ess_pass_over_many_seeds():
    chains = signal.lfilter([1], [1, -0.6], noise(30, 4, 1000, 2), axis=2)  # ESS near 1,000.
    assert sum(mh.report(draws_only(x=x)).ok for x in chains) >= 29


@pytest.mark.parametrize(("width", "fault"), [(0.2, "too small"), (60, "too large")])
def test_a_bad_width_is_flagged_with_a_better_one(width, fault):
    with models.normal():
        text = problems(sample(mh.RandomWalkMH(scale=width), 5000))
        assert fault in text
        better = float(re.search(r"from \S+ to (\S+),", text)[1])
        assert mh.report(sample(mh.RandomWalkMH(scale=better), 3000)).ok
    assert 1.5 < better < 4


def test_light_tails_are_told_from_a_proposal_that_is_too_wide():
    with models.normal():
        narrow, wide = (mh.IndependentMH(proposal=pm.Normal.dist(0, sd)) for sd in (0.35, 200.0))
        assert "too light" in problems(sample(narrow, 4000))
        text = problems(sample(wide, 4000))
    assert "too wide" in text
    assert "too light" not in text


def test_nans_are_counted():
    with models.black_box(lambda x: np.array(np.nan if x > 1 else 0.0)):
        idata = sample(mh.RandomWalkMH(scale=2, record=True), 300)
    count = (mh.transitions(idata).reason == "nan_density").sum()
    assert f"NaN at {count} candidates" in problems(idata)


def test_pymcs_metropolis():
    with models.normal():
        idata = sample(pm.Metropolis(scaling=0.01), 300, tune=0)
    assert "too small" in problems(idata)
    assert mh.report(idata).acceptance.acceptance.item() == idata.sample_stats["accepted"].mean()


@pytest.mark.parametrize(
    ("draws", "phrase"),
    [
        (noise(4, 1000) + np.c_[[0, 0, 0, 0.6]], "chains disagree"),
        (noise(4, 1000) * np.c_[[1, 1, 1, 2]], "chains disagree"),
        (noise(4, 50), "Too few effective draws"),
        (noise(2, 2), "Too few effective draws"),
        (noise(1, 2000), "single chain"),
        (np.full((4, 500), 0.1), "is the same"),
        (np.ones((4, 500)) * np.c_[[1, 2, 3, 4]], "chains disagree"),
        (np.where(noise(4, 500) > 3, np.nan, noise(4, 500)), "NaN or infinite"),
    ],
)
def test_bad_draws_from_any_sampler(draws, phrase):
    assert phrase in problems(draws_only(x=draws))


def test_constants_and_flags_do_not_fail_a_run():
    x = noise(4, 500)
    verdict = mh.report(draws_only(x=x, fixed=np.full_like(x, 0.1), zero=0 * x, flag=x > 1))
    assert verdict.ok
    assert "fixed, zero" in verdict.notes[0]


def test_a_posterior_that_arviz_thinned():
    thinned = arviz_stats.thin(gamma_run(), factor=4)
    assert mh.report(thinned).summary["mean"].item() == pytest.approx(thinned["theta"].mean())


def test_var_names():
    run = draws_only(good=noise(4, 500), bad=noise(4, 500).cumsum(axis=1))
    assert "bad" in problems(run)
    assert mh.report(run, "good").ok
    assert mh.report(run, ["~bad"]).ok
    with pytest.raises(ValueError, match=r"Unknown variable 'god'.*good, bad"):
        mh.report(run, "god")


def test_names_stay_text_in_a_notebook():
    page = mh.report(draws_only(**{"<i>": noise(4, 20)}))._repr_html_()
    assert "<i>" not in page
    assert page.count("&lt;i&gt;") >= 2


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0.01, 1000))
def test_the_advised_width_is_the_best_on_a_normal_target(width):
    acceptance = 2 / np.pi * np.arctan(2 / width)
    assert width * width_factor(acceptance, 1) == pytest.approx(2.42, abs=0.01)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_the_pareto_shape_is_that_of_the_largest_weights(shape):
    log_weights = shape * np.random.default_rng(0).exponential(size=100_000)
    assert pareto_shape(log_weights) == pytest.approx(shape, abs=5 * (1 + shape) / np.sqrt(948))
    assert pareto_shape(np.zeros(1000)) == -np.inf


def test_the_verdict_rests_on_arvizs_ess_and_r_hat():
    x = signal.lfilter([1], [1, -0.8], noise(4, 400), axis=1)
    verdict = mh.report(draws_only(x=x, flag=x > 0.5, count=x.round().astype(int)))
    columns = ["mean", "sd", "ess_bulk", "r_hat"]
    np.testing.assert_allclose(verdict._mixing.table[columns], verdict.summary[columns])
    np.testing.assert_allclose(verdict._mixing.ess, verdict.summary.filter(like="ess").min(axis=1))


def test_labels_that_begin_at_one():
    with rc_context({"data.index_origin": 1}), models.gamma():
        idata = sample(mh.RandomWalkMH(scale=0.6, record=True), 2000)
        assert mh.report(idata).ok
        assert mh.explain(idata).startswith("Chain 1, draw 1")


def test_the_evidence_of_a_posterior_alone_names_what_is_missing():
    with pytest.raises(ValueError, match="Pass the whole result"):
        mh.log_evidence(gamma_run().posterior)


def test_a_gibbs_step_is_not_told_to_lengthen_its_steps():
    walk = MoveTotals(Kind.WALK, np.array([1000.0]), np.array([1000.0]))
    [short] = diagnose(StepSummary("s", [walk], hastings=0.01), slow=True)
    assert "too small" in short.text
    assert not list(diagnose(StepSummary("s", [walk], hastings=0.8), slow=True))


@pytest.mark.parametrize("flag", Unsettled)
def test_all_that_a_warm_up_leaves_unsettled_is_a_problem(flag):
    step = StepSummary("s", [], learns=True, unsettled=flag, modes=2, missed_share=0.004)
    problem, note = diagnose(step, slow=False)
    assert problem.is_problem
    capped = flag in Unsettled.CALLS_TOO_FEW | Unsettled.SEARCH_CUT_SHORT
    assert ("max_tuning_calls" in problem.text) == capped
    assert not note.is_problem
    assert "2 modes" in note.text
    assert "0.4%" in note.text


def test_a_warm_up_that_the_cap_cut_short_is_blamed_on_the_cap(caplog):
    with models.pair():
        idata = sample(mh.AdaptiveMH(max_tuning_calls=30), 200, quiet=False, progressbar=False)
    verdict = mh.report(idata.isel(draw=slice(50, 150), missing_dims="ignore"))
    assert "Raise max_tuning_calls" in verdict.problems[0]
    assert verdict.problems[0] in caplog.text
    assert "larger tune" not in str(verdict)
