"""``checkpoint=``: resuming exactly, and refusing what belongs to another run."""

import logging
import os
import resource
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats
from slow_runs import (
    STEPS,
    Likelihood,
    as_op,
    assert_same_run,
    black_box,
    every_step,
    in_own_process_group,
    run,
    sample,
)

import pymc_mhext as mh
from pymc_mhext.evaluation import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
DATA = Path(__file__).parent / "data"
VERIFYING = 4  # The calls that test a file: two as the step is built, and one for each chain.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a run?#1.checkpoint"


@cache
def unbroken(kind, cores=1):
    """A run with no checkpoint, and how many calls it made. Each process repeats a warm-up."""
    likelihood = Likelihood()
    return run(kind, likelihood, cores=cores, mp_ctx="fork"), likelihood.calls


def query(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def kill_at(call, kind, path, seconds=0.0, pool=False, **options):
    """Run in a child until ``kill -9`` ends it and its workers. Returns the calls it made."""
    likelihood = Likelihood(
        hook=lambda count, x: os.killpg(0, signal.SIGKILL) if count == call else None,
        seconds=seconds,
    )

    def script():
        executor = ThreadPoolExecutor(4) if pool else None
        run(kind, likelihood, checkpoint=path, executor=executor, mp_ctx="fork", **options)

    assert in_own_process_group(script) == -signal.SIGKILL
    return likelihood.calls


@pytest.mark.parametrize(("kind", "cores"), [("independent", 1), ("walk", 2), ("adaptive", 2)])
def test_a_kill_costs_under_a_second_of_calls(kind, cores, path):
    expected, calls = unbroken(kind)[0], unbroken(kind, cores)[1]
    before, resumed = kill_at(115, kind, path, 0.0125, cores=cores), Likelihood()
    assert_same_run(run(kind, resumed, checkpoint=path, mp_ctx="fork", cores=cores), expected)
    assert before + resumed.calls - calls <= 1 / 0.0125


@pytest.mark.parametrize("kind", ["independent", "adaptive"])
def test_a_kill_with_an_executor(kind, path):
    expected, calls = unbroken(kind)
    kill_at(250, kind, path, 0.0125, pool=True)
    [(kept,)] = query(path, "SELECT count(*) FROM evaluations")
    assert kept >= 250 - 1 / 0.0125
    resumed = Likelihood()
    with ThreadPoolExecutor(1) as pool:
        assert_same_run(run(kind, resumed, checkpoint=path, executor=pool), expected)
    assert resumed.calls < calls - 50


@every_step
@pytest.mark.slow
def test_killed_again_and_again_from_the_first_call_to_the_second_chain(kind, path, monkeypatch):
    monkeypatch.setattr("pymc_mhext.evaluation.journal._UNSAVED_SECONDS", 0.001)
    expected, calls = unbroken(kind)
    for call in 1, 2, 30, calls * 2 // 3:
        kill_at(call, kind, path)
    assert_same_run(run(kind, checkpoint=path), expected)


def test_code_from_the_cache_rounds_like_code_just_compiled(tmp_path, monkeypatch):
    """A first run compiles its model, and the run that resumes it does not."""
    monkeypatch.setattr("pytensor.link.numba.cache.NUMBA_CACHE_PATH", tmp_path)
    days = np.arange(21)
    solver = pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])(lambda x: 9 + x * x * days)

    def script(file):
        with pm.Model():
            pm.Poisson("cases", solver(pm.Normal("x", 0, 1)), observed=9 + days)
            sample(STEPS["walk"](checkpoint=file), chains=1)

    files = [tmp_path / "compiled", tmp_path / "cached"]
    assert [in_own_process_group(partial(script, file)) for file in files] == [0, 0]
    assert list(tmp_path.glob("*entry*"))
    compiled, cached = (query(file, "SELECT * FROM evaluations") for file in files)
    assert compiled == cached


def test_a_kill_in_the_middle_of_a_commit(path):
    run("walk", checkpoint=path, chains=1)

    def write_half():
        db = sqlite3.connect(path)
        db.execute("PRAGMA cache_size = 1")  # Changed pages reach the file before the commit.
        db.execute("UPDATE evaluations SET point = zeroblob(4000)")
        os.kill(os.getpid(), signal.SIGKILL)

    in_own_process_group(write_half)
    assert Path(f"{path}-journal").exists()
    assert_same_run(run("walk", checkpoint=path), unbroken("walk")[0])


@every_step
def test_more_draws_and_more_chains_extend_a_run(kind, path):
    (expected, calls), first, second, third = unbroken(kind), *(Likelihood() for _ in range(3))
    run(kind, first, checkpoint=path, draws=20, chains=1)
    assert_same_run(run(kind, second, checkpoint=path), expected)
    assert first.calls + second.calls <= calls + VERIFYING
    assert_same_run(run(kind, third, checkpoint=path), expected)
    assert third.calls <= VERIFYING


@every_step
def test_a_script_with_no_seed_resumes(kind, path):
    first, resumed = run(kind, checkpoint=path, random_seed=None, chains=1), Likelihood()
    assert_same_run(run(kind, resumed, checkpoint=path, random_seed=None, chains=1), first)
    assert resumed.calls <= VERIFYING
    both = run(kind, checkpoint=path, random_seed=None).posterior["x"]
    np.testing.assert_array_equal(both[0], first.posterior["x"][0])
    assert not np.array_equal(both[0], both[1])


def test_a_random_start_with_no_seed_resumes(path):
    def script():
        with black_box(Likelihood()) as model:
            model.set_initval(model["x"], "prior")
            return sample(STEPS["walk"](checkpoint=path), random_seed=None)

    assert_same_run(script(), script())


@every_step
def test_nothing_is_lost_when_the_likelihood_raises_in_tuning(kind, path):
    (expected, calls), resumed = unbroken(kind), Likelihood()
    with pytest.raises(ZeroDivisionError):
        run(kind, Likelihood(hook=lambda count, x: 0 / (count - 50)), checkpoint=path)
    assert_same_run(run(kind, resumed, checkpoint=path), expected)
    assert 49 + resumed.calls <= calls + VERIFYING


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_nothing_is_lost_when_the_run_ends_outside_the_step(error, path):
    def callback(trace, draw):
        if draw.draw_idx == 80:
            raise error

    likelihood = Likelihood()
    in_own_process_group(
        lambda: run("walk", likelihood, checkpoint=path, callback=callback, chains=1)
    )
    assert query(path, "SELECT count(*) FROM evaluations") == [(likelihood.calls,)]


def test_the_pilot_of_the_proposal_check_is_not_repeated(path):
    first, second = Likelihood(), Likelihood()
    options = {"step": {"proposal": stats.uniform(-4, 9)}, "checkpoint": path}
    assert_same_run(run("independent", first, **options), run("independent", second, **options))
    assert query(path, "SELECT count(*) > 0 FROM evaluations WHERE chain = 'pilot'") == [(1,)]
    assert second.calls <= VERIFYING


def test_a_run_that_never_began_binds_nothing(path):
    with pytest.raises(ValueError, match="cannot start"):
        run("walk", Likelihood(hook=lambda count, x: np.nan), checkpoint=path, random_seed=5)
    with pytest.raises(ValueError, match="zero density"):
        run("independent", step={"proposal": stats.uniform(-1, 2)}, checkpoint=path)
    assert_same_run(run("independent", checkpoint=path), unbroken("independent")[0])


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("walk", {"likelihood": Likelihood(1.001)}, "other data"),
        ("walk", {"random_seed": 2}, "random_seed"),
        ("walk", {"random_seed": None}, "random_seed"),
        ("walk", {"tune": 61}, "tune"),
        ("walk", {"initvals": {"x": np.ones(2)}}, "initvals"),
        ("walk", {"step": {"steps_per_draw": 3}}, "steps_per_draw"),
        ("walk", {"step": {"adapt": False}}, "adapt"),
        ("walk", {"kind": "adaptive"}, "step"),
        ("independent", {"step": {"proposal": stats.t(4, 0.5, 1.3)}}, "proposal"),
        ("adaptive", {"step": {"max_tuning_calls": 300}}, "max_tuning_calls"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(kind, change, named, path):
    run(kind, checkpoint=path, chains=1, draws=5)
    before = [sorted(query(path, f"SELECT * FROM {table}")) for table in ("facts", "evaluations")]
    with pytest.raises(ValueError, match=named) as refusal:
        run(**{"kind": kind, "checkpoint": path} | change)
    assert str(path) in str(refusal.value)
    assert before == [sorted(query(path, f"SELECT * FROM {t}")) for t in ("facts", "evaluations")]


def test_a_chain_that_had_not_begun_cannot_bring_in_another_seed(path):
    run("walk", checkpoint=path, chains=1)
    with pytest.raises(Exception, match="random_seed"):
        run("walk", checkpoint=path, random_seed=2, cores=2, mp_ctx="fork")
    assert_same_run(run("walk", checkpoint=path), unbroken("walk")[0])


def test_new_data_under_an_existing_step_is_refused(path):
    likelihood = Likelihood()
    with pm.Model():
        x = pm.Normal("x", pm.Data("prior_mean", 0.0), 1, shape=2)
        pm.Potential("likelihood", as_op(likelihood)(x))
        step = STEPS["walk"](checkpoint=path)
        first = sample(step)
        pm.set_data({"prior_mean": 1.0})
        with pytest.raises(ValueError, match="different model or data"):
            sample(step)
        pm.set_data({"prior_mean": 0.0})
        likelihood.datum = 2.0
        with pytest.raises(ValueError, match="other data"):
            sample(step)
        likelihood.datum, calls = 1.0, likelihood.calls
        assert_same_run(sample(step), first)
        assert likelihood.calls <= calls + VERIFYING


def test_a_likelihood_that_was_mended_where_it_gave_nan_is_refused(path):
    run("walk", Likelihood(hook=lambda count, x: np.nan if x[0] > 1.5 else 0), checkpoint=path)
    with pytest.raises(ValueError, match="log likelihood of nan"):
        run("walk", checkpoint=path)


@every_step
def test_a_noisy_likelihood_resumes_with_a_warning(kind, path):
    rng = np.random.default_rng(0)
    noisy, resumed = (Likelihood(hook=lambda count, x: rng.normal(0, 0.3)) for _ in range(2))
    first = run(kind, noisy, checkpoint=path)
    with pytest.warns(UserWarning, match="could not be verified"):
        assert_same_run(run(kind, resumed, checkpoint=path), first)
    assert resumed.calls == 0


def test_two_steps_resume_from_a_path_each_and_cannot_share_one(path):
    def script(likelihood, second_path):
        with black_box(likelihood):
            return sample(
                [STEPS["walk"](checkpoint=path), STEPS["independent"](checkpoint=second_path)]
            )

    shared, resumed = Likelihood(), Likelihood()
    with pytest.raises(ValueError, match="Give each its own path"):
        script(shared, path)
    assert shared.calls == 0
    assert_same_run(script(Likelihood(), f"{path}2"), script(resumed, f"{path}2"))
    assert resumed.calls <= 2 * VERIFYING


def test_unblocked_steps_get_a_file_each(path):
    def script():
        with pm.Model():
            pm.Normal("b", 0.9 * pm.Normal("a", 0, 1), np.sqrt(1 - 0.9**2))
            return sample(mh.RandomWalkMH(blocked=False, checkpoint=path), random_seed=None)

    with pytest.warns(UserWarning, match="only if every step has a checkpoint"):
        assert_same_run(script(), script())
    assert len(list(path.parent.iterdir())) == 2


@pytest.mark.parametrize("content", [b"x", b"chain,draw\n" * 500, "database", "truncated"])
def test_a_foreign_or_damaged_file_is_left_alone(content, path):
    if content == "database":
        query(path, "CREATE TABLE patients (name TEXT)")
    else:
        whole = (DATA / "format_1.sqlite").read_bytes()
        path.write_bytes(whole[:-5000] if content == "truncated" else content)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not a pymc-mhext checkpoint, or it is damaged"):
        run("walk", checkpoint=path)
    assert path.read_bytes() == before


def test_a_path_that_cannot_be_used_fails_before_any_call(tmp_path):
    likelihood = Likelihood()
    for path in tmp_path, tmp_path / "missing" / "run":
        with pytest.raises(OSError, match="Cannot use the checkpoint"):
            run("walk", likelihood, checkpoint=path)
    with pytest.raises(TypeError, match="checkpoint must be the path"):
        run("walk", likelihood, checkpoint=True)
    assert likelihood.calls == 0


def test_a_full_disk_destroys_nothing(path):
    run("walk", checkpoint=path, draws=10)
    before = query(path, "SELECT * FROM evaluations")

    def script():
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 4096,) * 2)
        with pytest.raises(OSError, match="room on the disk"):
            run("walk", checkpoint=path, draws=1000)

    assert in_own_process_group(script) == 0
    assert query(path, "SELECT * FROM evaluations")[: len(before)] == before
    assert_same_run(run("walk", checkpoint=path), unbroken("walk")[0])


def test_a_later_format_is_refused(path):
    run("walk", checkpoint=path, draws=5)
    query(path, "PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="format 2, from a later release"):
        run("walk", checkpoint=path)


def test_a_release_that_takes_another_path_keeps_the_file_and_says_so(path, monkeypatch, caplog):
    run("independent", checkpoint=path, step={"proposal": stats.t(4, 0.4, 1.2)})
    before = query(path, "SELECT * FROM evaluations")
    monkeypatch.setattr(checkpoint, "version", lambda package: "99")
    with pytest.warns(UserWarning, match="must be recomputed"), caplog.at_level(logging.INFO):
        assert_same_run(run("independent", checkpoint=path), unbroken("independent")[0])
    assert query(path, "SELECT * FROM evaluations")[: len(before)] == before
    assert "more were computed" in caplog.text


# Release 0.1.0 wrote the two files below. Never write them again: every release must open them.
@pytest.mark.filterwarnings("ignore:The checkpoint .* was written with")
def test_a_checkpoint_of_format_1_opens(path):
    shutil.copy(DATA / "format_1.sqlite", path)
    query(path, "UPDATE facts SET value = 'pymc-mhext 0.1.0' WHERE name = 'release'")
    before = query(path, "SELECT * FROM evaluations")
    with pytest.raises(ValueError, match="other data"):
        run("independent", Likelihood(2.0), checkpoint=path)
    resumed, (expected, calls) = Likelihood(), unbroken("independent")
    assert_same_run(run("independent", resumed, checkpoint=path), expected)
    assert query(path, "SELECT * FROM evaluations")[: len(before)] == before
    assert query(path, "SELECT count(*) FROM evaluations")[0][0] < len(before) + calls


def test_a_saved_run_opens():
    with xr.open_datatree(DATA / "run_0.1.0.nc") as idata:
        table = mh.transitions(idata)
        assert len(table) == 2 * 150
        moved = table[table["accepted"]]
        draws = idata.posterior["x"].to_numpy()[moved["chain"], moved["draw"]]
        np.testing.assert_array_equal(moved[["candidate_x[0]", "candidate_x[1]"]], draws)
        assert "accept" in str(mh.explain(idata)).lower()
        assert len(mh.report(idata).summary) == 2
        estimate, error = mh.log_evidence(idata)
        assert abs(estimate - (-np.log(2) - 0.5)) < 5 * error
