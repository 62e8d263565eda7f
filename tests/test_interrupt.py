"""Ctrl-C returns the draws so far, and makes hardly another likelihood call."""

import os
import pickle
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from slow_runs import (
    FORK,
    STEPS,
    Likelihood,
    assert_same_run,
    black_box,
    every_step,
    in_own_process_group,
    run,
    sample,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def python_handles_ctrl_c():
    """A job that was started in the background inherits an order to ignore the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def pressing_at(call, press=press_ctrl_c):
    # Draws are made in blocks of up to 50 ms, so an unfinished one holds at most 50 of these calls.
    return Likelihood(hook=lambda count, x: press() if count == call else None, seconds=0.001)


def late_in_first_chain(kind):
    likelihood = Likelihood()
    run(kind, likelihood, chains=1, draws=100)
    return likelihood.calls - 10


def assert_is_beginning(partial, whole):
    draws = partial.posterior["x"]
    assert 0 < draws.sizes["draw"] < whole.posterior.sizes["draw"]
    np.testing.assert_array_equal(draws, whole.posterior["x"].sel(draws.coords))


@every_step
def test_inside_the_likelihood(kind):
    likelihood = pressing_at(call := late_in_first_chain(kind))
    assert_is_beginning(run(kind, likelihood, chains=3, draws=100), run(kind, draws=100))
    assert likelihood.calls == call


@every_step
def test_outside_the_step(kind):
    likelihood, calls = Likelihood(), []

    def callback(trace, draw):
        if draw.draw_idx == 80:
            calls.append(likelihood.calls)
            press_ctrl_c()

    assert_is_beginning(run(kind, likelihood, chains=3, callback=callback), run(kind))
    assert calls == [likelihood.calls]


def test_in_the_middle_of_a_long_draw():
    likelihood = pressing_at(250)
    idata = run("walk", likelihood, step={"steps_per_draw": 100}, tune=0)
    assert (idata.posterior.sizes["draw"], likelihood.calls) == (2, 250)


@every_step
def test_queued_calls_are_cancelled(kind):
    likelihood, first, released = Likelihood(), threading.Lock(), threading.Event()

    def press_and_hang(count, x):
        if first.acquire(blocking=False):
            press_ctrl_c()
        released.wait()

    def hold_the_workers(trace, draw):
        if draw.draw_idx == 70:
            likelihood.hook = press_and_hang

    with ThreadPoolExecutor(2) as pool:
        try:  # It returns while the running calls are still held.
            idata = run(kind, likelihood, executor=pool, callback=hold_the_workers)
            calls = likelihood.calls
        finally:
            released.set()
    assert_is_beginning(idata, run(kind))
    assert likelihood.calls <= calls + 1  # The second worker may have been about to begin.


@pytest.mark.parametrize("workers", ["chains", "executor"])
def test_from_a_terminal_which_signals_every_process(workers, tmp_path):
    def script():
        likelihood = pressing_at(600, lambda: os.killpg(0, signal.SIGINT))
        if workers == "chains":
            idata = run("independent", likelihood, draws=2000, cores=2, mp_ctx="fork")
        else:
            with ProcessPoolExecutor(2, mp_context=FORK) as pool:
                idata = run("independent", likelihood, draws=2000, executor=pool)
        (tmp_path / "result").write_bytes(pickle.dumps(idata))

    assert in_own_process_group(script) == 0
    partial = pickle.loads((tmp_path / "result").read_bytes())
    assert_is_beginning(partial, run("independent", draws=500))


@pytest.mark.parametrize("cores", [1, 2])
def test_the_step_works_again_afterwards(cores):
    with black_box(pressing_at(200)):
        step = STEPS["walk"]()
        assert sample(step).posterior.sizes["chain"] == 1
        assert_same_run(sample(step, cores=cores, mp_ctx="fork"), run("walk"))
