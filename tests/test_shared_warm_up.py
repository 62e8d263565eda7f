"""One warm-up for all of a run's chains, shown with a toy that searches at random."""

import dataclasses
import logging
import os
import re
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache

import numpy as np
import pytest
from slow_runs import Likelihood, assert_same_run, black_box, in_own_process_group, sample

import pymc_mhext as mh

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork:DeprecationWarning", "ignore:.*could not be verified"
)
SEARCHED = 200
VERIFYING = 6  # The calls that test a checkpoint.


class Searching(mh.RandomWalkMH):
    """Each chain begins at the best of some random points, so its draws show which were tried."""

    def _make_spec(self, target):
        spec = super()._make_spec(target)

        def warm_up(chain, tune):
            chain.progress.update(phase="searching", modes=2, expected_calls=SEARCHED)
            points = chain.current + chain.rng.normal(size=(SEARCHED, 2))
            densities = chain.evaluate(points)
            return points[best := densities.sum(axis=1).argmax()], densities[best]

        def tuner(chain, tune, disperse, warmed):
            chain.set_state(*warmed)
            tuning = yield from spec.tuner(chain, tune, False, None)
            return tuning._replace(choices="a start")

        return dataclasses.replace(spec, tuner=tuner, warm_up=warm_up)


def run(likelihood=None, checkpoint=None, executor=None, **options):
    with black_box(likelihood or Likelihood()):
        step = Searching(checkpoint=checkpoint, executor=executor)
        return sample(step, **{"draws": 20, "tune": 20, "chains": 3, "mp_ctx": "fork"} | options)


@cache
def plain():
    likelihood = Likelihood()
    return run(likelihood), likelihood.calls


def noisy():
    return Likelihood(hook=lambda count, x: np.random.default_rng().normal(0, 0.3))


def test_it_runs_once_and_the_chains_still_differ():
    idata, calls = plain()
    assert calls == 2 + SEARCHED + 3 * (2 + 40)
    assert len(np.unique(idata.posterior["x"][:, -1, 0])) == 3


def test_the_draws_are_the_same_at_any_cores_and_chains_and_on_an_executor():
    assert_same_run(run(cores=2), plain()[0])
    assert_same_run(run(chains=1), plain()[0].isel(chain=[0]))
    with ThreadPoolExecutor(3) as pool:
        assert_same_run(run(executor=pool), plain()[0])


def test_a_chain_with_another_start_has_its_own():
    likelihood = Likelihood()
    run(likelihood, initvals=[{}, {"x": np.ones(2)}, {}])
    assert likelihood.calls == plain()[1] + 2 + SEARCHED


@pytest.mark.parametrize("cores", [1, 2])
def test_the_next_run_warms_up_afresh(cores):
    likelihood = Likelihood()
    with black_box(likelihood):
        step = Searching()
        sample(step, 20, tune=20, chains=3)
        likelihood.datum = -1.0
        again = sample(step, 20, tune=20, chains=3, cores=cores, mp_ctx="fork")
    assert_same_run(again, run(Likelihood(-1.0)))


@pytest.mark.parametrize("cores", [1, 2])
def test_its_calls_count_in_one_line_of_the_log(cores, caplog):
    with caplog.at_level(logging.INFO):
        run(cores=cores)
    assert caplog.text.count("likelihood calls") == 1
    assert f"Tuning made {2 + SEARCHED + 2 + 20} likelihood calls" in caplog.text


def test_ctrl_c_in_it_ends_the_run_and_loses_nothing(tmp_path):
    def interrupt(count, x):
        if count == 100:
            raise KeyboardInterrupt

    stopped, resumed = Likelihood(hook=interrupt), Likelihood()
    with pytest.raises(ValueError, match="Not enough samples"):
        run(stopped, tmp_path / "run")
    assert stopped.calls == 100
    assert_same_run(run(resumed, tmp_path / "run"), plain()[0])
    assert stopped.calls + resumed.calls <= plain()[1] + VERIFYING


def test_a_run_with_no_seed_is_extended_by_draws_and_chains(tmp_path):
    first, more = run(None, tmp_path / "run", random_seed=None, chains=1, draws=5), Likelihood()
    whole = run(more, tmp_path / "run", random_seed=None)
    assert_same_run(whole.isel(chain=[0], draw=slice(5)), first)
    assert more.calls <= 15 + 2 * (2 + 40) + VERIFYING


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 2)])
def test_a_noisy_run_is_replayed_whole_at_other_cores(before, after, tmp_path):
    first, resumed = run(noisy(), tmp_path / "run", cores=before), noisy()
    assert_same_run(run(resumed, tmp_path / "run", cores=after), first)
    assert resumed.calls == 0


def test_two_processes_killed_in_a_noisy_warm_up_each_go_on(tmp_path):
    def noise_then_kill(count, x):
        if count == 300:
            os.killpg(0, signal.SIGKILL)
        return np.random.default_rng().normal(0, 0.3)

    killed, resumed, path = Likelihood(hook=noise_then_kill, seconds=0.005), noisy(), tmp_path / "r"
    assert in_own_process_group(lambda: run(killed, path, cores=2, chains=2)) == -signal.SIGKILL
    with closing(sqlite3.connect(path)) as db:
        [(kept,)] = db.execute("SELECT count(*) FROM evaluations")
    run(resumed, path, cores=2, chains=2)
    assert kept > 100
    assert kept + resumed.calls <= 2 * (2 + SEARCHED + 2 + 40)


@pytest.mark.parametrize("pooled", [False, True])
def test_progress_is_logged_from_inside_one_batch(pooled, caplog, monkeypatch):
    monkeypatch.setattr("pymc_mhext.evaluation.progress._INTERVAL", 0.02)
    pattern = (
        r"walk_x: searching, (\d+) likelihood calls so far, 2 modes found, roughly \d+ s to go"
    )

    def wait_for_a_line(count, x):
        seen, deadline = len(re.findall(pattern, caplog.text)), time.monotonic() + 10
        while count in (50, 150) and len(re.findall(pattern, caplog.text)) < seen + 2:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    threads = threading.active_count()
    with caplog.at_level(logging.INFO), ThreadPoolExecutor(1) as pool:
        run(Likelihood(hook=wait_for_a_line), executor=pool if pooled else None, chains=1)
    assert len({n for n in re.findall(pattern, caplog.text) if 2 < int(n) < SEARCHED}) >= 2
    assert threading.active_count() <= threads


@pytest.mark.parametrize("cores", [1, 2])
def test_a_warning_that_the_chains_share_appears_once_in_each_run(cores, caplog):
    with black_box(Likelihood(hook=lambda count, x: np.nan if x[0] > 0.5 else 0)):
        step = mh.RandomWalkMH()
        for runs in 1, 2:
            sample(step, chains=3, cores=cores, mp_ctx="fork")
            assert sum("NaN" in record.message for record in caplog.records) == runs
