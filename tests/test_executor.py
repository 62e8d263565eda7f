"""``executor=``: the same draws as without it, from threads, processes and Dask."""

import multiprocessing
import os
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from distributed import Client, LocalCluster
from scipy import stats
from slow_runs import (
    FORK,
    STEPS,
    Likelihood,
    as_op,
    assert_moments,
    assert_same_run,
    black_box,
    every_step,
    run,
    sample,
)

import pymc_mhext as mh
from pymc_mhext.evaluation.workers import Workers

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
IMPORTED = {"datum": 1.0}  # A worker sees its own copy of a module's data.


def imported_data(count, x):
    return IMPORTED["datum"] * x.sum()


@cache
def serial(kind):
    return run(kind)


class Watched(Executor):
    """An executor that does not tell its size, and keeps each task and its future."""

    def __init__(self, executor):
        self.executor, self.tasks, self.futures = executor, [], []

    def submit(self, function, task):
        self.tasks.append(task)
        self.futures.append(self.executor.submit(function, task))
        return self.futures[-1]


class InRounds(Executor):
    """Sixteen workers on a clock that ticks only when the step waits, which makes speed a count."""

    _max_workers = 16

    def __init__(self, monkeypatch):
        self.rounds, self._queue, collect = 0, [], Workers.collect

        def tick_and_collect(workers, wait):
            if wait:
                self.rounds += 1
                batch, self._queue = self._queue[:16], self._queue[16:]
                for future, function, task in batch:
                    if future.set_running_or_notify_cancel():
                        future.set_result(function(task))
            collect(workers, wait)

        monkeypatch.setattr(Workers, "collect", tick_and_collect)

    def submit(self, function, task):
        self._queue.append((future := Future(), function, task))
        return future


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def forked():
    with ProcessPoolExecutor(3, mp_context=FORK) as pool:
        yield pool


@every_step
def test_threads_give_the_same_draws_and_make_every_call(kind, threads):
    callers = set()
    likelihood = Likelihood(hook=lambda count, x: callers.add(threading.current_thread()))
    assert_same_run(run(kind, likelihood, executor=threads), serial(kind))
    assert callers
    assert threading.main_thread() not in callers


@every_step
def test_forked_processes_give_the_same_draws(kind, forked):
    assert_same_run(run(kind, executor=forked), serial(kind))


def test_a_spawned_process_gives_the_same_draws():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        for kind in STEPS:
            assert_same_run(run(kind, executor=pool), serial(kind))


@pytest.mark.slow
def test_dask_gives_the_same_draws():
    settings = {"n_workers": 1, "threads_per_worker": 4, "dashboard_address": None}
    short = {"chains": 1, "draws": 15, "tune": 15}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
        for kind in STEPS:
            assert_same_run(run(kind, executor=client.get_executor(), **short), run(kind, **short))
        with pytest.raises(TypeError, match=r"client\.get_executor\(\)"):
            run("walk", executor=client)


@pytest.mark.parametrize(("kind", "gain"), [("independent", 12), ("adaptive", 6), ("walk", 2)])
def test_sixteen_workers_shorten_the_wait_in_tuning_too(kind, gain, monkeypatch):
    alone, pool = Likelihood(), InRounds(monkeypatch)
    step = {"max_tuning_calls": None} if kind == "adaptive" else {}
    size = {"tune": 400, "draws": 100, "chains": 1, "step": step}
    assert_same_run(run(kind, executor=pool, **size), run(kind, alone, **size))
    assert pool.rounds < alone.calls / gain


def test_no_independence_candidate_is_wasted(threads):
    alone, pooled = Likelihood(), Likelihood()
    run("independent", alone)
    run("independent", pooled, executor=threads)
    assert pooled.calls == alone.calls


def test_the_likelihood_is_loaded_once_a_worker_and_seldom_sent(forked, tmp_path):
    class Logged(Likelihood):
        def __setstate__(self, state):
            super().__setstate__(state)
            with open(tmp_path / "loads", "a") as log:
                print(os.getpid(), file=log)

    forked.submit(int).result()  # The workers now exist, and have never seen this model.
    pool = Watched(forked)
    assert_same_run(run("independent", Logged(), executor=pool), serial("independent"))
    loads = (tmp_path / "loads").read_text().split()
    assert 1 <= len(loads) == len(set(loads))
    assert sum(task.payload is not None for task in pool.tasks) < len(pool.tasks) / 10


def test_workers_follow_new_data_in_a_reused_step(forked):
    likelihood = Likelihood()
    with black_box(likelihood):
        step = STEPS["independent"](executor=forked)
        sample(step, chains=1)
        likelihood.datum = -1.0
        assert_same_run(sample(step), run("independent", Likelihood(-1.0)))


def test_workers_with_other_data_are_refused(forked, monkeypatch):
    forked.submit(int).result()
    monkeypatch.setitem(IMPORTED, "datum", 2.0)
    with pytest.raises(ValueError, match="other code or data: start a new pool"):
        run("walk", Likelihood(hook=imported_data), executor=forked, initvals={"x": np.ones(2)})


def test_several_python_terms_beside_another_step(threads):
    def result(executor):
        with black_box(Likelihood(0.3)) as model:
            pm.Potential("second", as_op(Likelihood(0.7))(model["x"]))
            steps = [mh.RandomWalkMH(record=True, executor=executor), STEPS["independent"]()]
            return sample(steps)

    assert_same_run(result(threads), result(None))


@every_step
def test_an_integer_revisits_its_candidates_with_a_checkpoint_too(kind, threads, tmp_path):
    def result(likelihood, **options):
        with pm.Model():
            op = pytensor.wrap_py(itypes=[pt.lscalar], otypes=[pt.dscalar])(likelihood)
            pm.Potential("likelihood", op(pm.Poisson("k", 2)))
            own = {"proposal": stats.poisson(2), "check": False} if kind == "independent" else {}
            return sample(STEPS[kind](**own, **options), chains=1)

    expected, resumed = result(Likelihood()), Likelihood()
    assert_same_run(result(Likelihood(), executor=threads, checkpoint=tmp_path / "run"), expected)
    assert_same_run(result(resumed, checkpoint=tmp_path / "run"), expected)
    assert resumed.calls <= 3


@every_step
def test_a_noisy_likelihood_stays_exact(kind, threads):
    def noise(count, x):  # Its mean is one, but the mean of its log depends on x.
        spread = 1.2 if x[0] > 0.5 else 0.2
        return np.random.default_rng([7, count]).normal(-(spread**2) / 2, spread)

    idata = run(kind, Likelihood(hook=noise), executor=threads, tune=200, draws=1000, chains=1)
    assert_moments(idata.posterior["x"], 0.5, 0.5**0.5)


@pytest.mark.parametrize("sent", [False, True], ids=["inherited", "pickled"])
def test_workers_do_not_repeat_each_others_noise(sent, forked, tmp_path):
    rng = np.random.default_rng(0)

    def noise(count, x):
        value = rng.normal(0, 0.3)
        with open(tmp_path / "noise", "a") as log:
            print(value, file=log)
        return value

    if sent:
        forked.submit(int).result()
    run("independent", Likelihood(hook=noise, seconds=0.001), executor=forked, chains=1)
    values = (tmp_path / "noise").read_text().split()
    # Only calls made to find out about the noise, whose values are discarded, share a stream.
    assert len(set(values)) > len(values) - 15 > 200


class Awkward(Exception):
    """Pickle cannot rebuild it, which would break a pool."""

    def __init__(self, solver, time):
        super().__init__(f"{solver} diverged at t = {time}")


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (ZeroDivisionError("stiff"), ZeroDivisionError, "stiff"),
        (Awkward("RK45", 3), RuntimeError, "Awkward: RK45 diverged at t = 3"),
    ],
)
def test_an_error_in_a_worker_reaches_the_user(error, raised, message, forked):
    def fail_far_out(count, x):
        if x[0] > 1.5:
            raise error

    with pytest.raises(raised, match=message) as caught:
        run("independent", Likelihood(hook=fail_far_out), executor=forked)
    assert "fail_far_out" in "".join(caught.value.__notes__)
    assert forked.submit(int).result() == 0


def test_an_error_at_a_wrong_guess_is_ignored(threads):
    needed, guessed = set(), []
    expected = run("walk", Likelihood(hook=lambda count, x: needed.add(x.tobytes())))

    def fail_elsewhere(count, x):
        if x.tobytes() not in needed:
            guessed.append(x)
            raise RuntimeError

    assert_same_run(run("walk", Likelihood(hook=fail_elsewhere), executor=threads), expected)
    assert guessed


def test_a_worker_that_dies_ends_the_run(forked):
    likelihood = Likelihood(hook=lambda count, x: os._exit(1) if count == 50 else None)
    with pytest.raises(BrokenProcessPool):
        run("independent", likelihood, executor=forked)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_chains_in_other_processes_are_told_to_use_one_core(method, threads):
    with pytest.raises(Exception, match="cores=1"):
        run("walk", executor=threads, cores=2, mp_ctx=method)


def test_a_pool_that_was_shut_down_is_named(threads):
    threads.shutdown()
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        run("walk", executor=threads)


def test_a_likelihood_that_cannot_be_sent_is_named(forked):
    lock = threading.Lock()
    forked.submit(int).result()
    with pytest.raises(ValueError, match=r"cannot be sent.*lock"):
        run("walk", Likelihood(hook=lambda count, x: 0.0 * lock.locked()), executor=forked)


def test_a_hand_written_proposal_is_run_ahead_without_changing_the_draws(threads):
    class Drift:
        def sample(self, rng, current):
            return rng.normal(0.5 * current, 1.0)

        def logpdf(self, candidate, current):
            return stats.norm.logpdf(candidate, 0.5 * current).sum()

    options = {"step": {"proposal": Drift(), "check": False}, "chains": 1, "tune": 10, "draws": 20}
    assert_same_run(run("walk", executor=threads, **options), run("walk", **options))
