import subprocess
import sys

import matplotlib.pyplot as plt
import models
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from PIL import Image
from reader_runs import draws_only, gamma_run, made_up, two_step_run

import pymc_mhext as mh
from pymc_mhext.stats import Reason

SCAN = pd.DataFrame({"ess": [30, 10, 20], "acceptance": [0.4, 0.9, 0.1]}, index=[3.0, 0.2, 10.0])


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def panels(collection):
    return collection.viz["plot"].to_numpy()


def points(axes):
    """The rejected candidates, the accepted ones and the start."""
    return [np.asarray(scatter.get_offsets()) for scatter in axes.collections[-3:]]


@pytest.mark.parametrize(
    "density",
    [models.GAMMA, models.GAMMA.pdf, pm.Gamma.dist(11, 13), {"theta": models.GAMMA}],
    ids=["scipy", "function", "pymc", "dict"],
)
def test_diagnostics_draw_the_known_density(density):
    [[histogram, *_]] = panels(mh.plot_diagnostics(gamma_run(), density=density))
    x, y = histogram.lines[0].get_data()
    np.testing.assert_allclose(y, models.GAMMA.pdf(x), rtol=1e-5)


def test_only_the_trace_shows_tuning():
    [[_, trace, correlation, running]] = panels(mh.plot_diagnostics(gamma_run(), "theta"))
    draws = gamma_run().posterior["theta"][0].to_numpy()
    early = gamma_run().warmup_posterior["theta"][0]
    np.testing.assert_array_equal(trace.lines[0].get_data(), [range(-100, 2000), [*early, *draws]])
    assert trace.lines[-1].get_xdata()[0] == -0.5
    assert running.lines[1].get_ydata()[-1] == pytest.approx(draws.mean())
    lag_one = pd.Series(draws).autocorr()
    assert correlation.lines[1].get_ydata()[1] == pytest.approx(lag_one, abs=0.005)


def test_diagnostics_pick_elements():
    plots = mh.plot_diagnostics(
        two_step_run(), coords={"term": "slope", "chain": 1}, backend="none"
    )
    assert list(plots.viz["plot"]["row"]) == ["beta[slope]", "k"]


def test_a_chain_that_never_moved_can_be_drawn():
    [[_, trace, *_]] = panels(mh.plot_diagnostics(draws_only(x=np.full((1, 5), 3.0))))
    assert list(trace.lines[0].get_ydata()) == [3] * 5
    rejected, accepted, _ = points(panels(mh.plot_transitions(made_up([Reason.REJECTED])))[0, 0])
    assert (rejected.tolist(), accepted.tolist()) == ([[1, 2]], [])


def test_transitions_in_one_dimension():
    plots = mh.plot_transitions(gamma_run(), chain=1, start=10, count=40)
    rejected, accepted, start = points(panels(plots)[0, 0])
    table = mh.transitions(gamma_run()).query("chain == 1 and 10 <= draw < 50")
    np.testing.assert_array_equal(accepted[:, 1], table.candidate_theta[table.accepted])
    np.testing.assert_array_equal(rejected[:, 1], table.candidate_theta[~table.accepted])
    assert start[0, 1] == table.current_theta.iloc[0]


def test_transitions_in_two_dimensions():
    _, accepted, _ = points(panels(mh.plot_transitions(two_step_run(), count=20))[0, 0])
    table = mh.transitions(two_step_run()).query("step == 'a'")[:20].query("accepted")
    np.testing.assert_array_equal(accepted, table[["candidate_beta[0]", "candidate_beta[1]"]])


def test_two_steps_make_one_unbroken_path():
    plots = mh.plot_transitions(two_step_run(), ["k", "beta"], coords={"term": "slope"}, count=30)
    path = panels(plots)[0, 0].lines[1].get_xydata()
    np.testing.assert_array_equal(path[1:-1:2], path[2::2])
    posterior = two_step_run().posterior.sel(chain=0, term="slope")
    np.testing.assert_array_equal(path[5::6], np.c_[posterior["k"], posterior["beta"]][:10])


def test_an_animation_has_two_frames_for_each_transition(tmp_path):
    player = mh.animate(gamma_run(), count=2, path=tmp_path / "chain.gif")
    with Image.open(tmp_path / "chain.gif") as gif:
        assert gif.n_frames == 4
    assert player._repr_html_().count("data:image/png") == 4


def test_a_scan_is_drawn_in_order_of_width():
    [[ess, acceptance]] = panels(mh.plot_scan(SCAN))
    assert ess.lines[0].get_xydata().tolist() == [[0.2, 10], [3, 30], [10, 20]]
    assert list(acceptance.lines[0].get_ydata()) == [0.9, 0.4, 0.1]
    assert acceptance.lines[1].get_xdata()[0] == 3


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        (mh.plot_diagnostics, {"var_names": "bet"}, "Unknown variable 'bet'.*beta"),
        (mh.plot_diagnostics, {"density": {"bet": np.exp}}, "Unknown variable 'bet'"),
        (mh.plot_diagnostics, {"density": np.exp}, "dict by variable"),
        (mh.plot_diagnostics, {"coords": {"terms": 0}}, "Unknown dimension 'terms'"),
        (mh.plot_transitions, {"coords": {"term": "slop"}}, "slope"),
        (mh.plot_transitions, {"var_names": ["beta", "k"]}, "at most two"),
        (mh.plot_transitions, {"start": 200}, "out of range"),
        (mh.animate, {"count": 0}, "at least 1"),
    ],
)
def test_errors_name_the_cause(plot, options, message):
    with pytest.raises(ValueError, match=message):
        plot(two_step_run(), **options)


def test_a_posterior_cut_along_a_variable_is_not_misread():
    with pytest.raises(ValueError, match="only part of 'beta'"):
        mh.plot_transitions(two_step_run().sel(term=["slope"]), "beta")


@pytest.mark.parametrize("plot", [mh.plot_diagnostics, mh.plot_transitions, mh.animate])
def test_missing_matplotlib(plot, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pymc-mhext\[plot\]"):
        plot(gamma_run())


def test_importing_the_package_leaves_matplotlib_alone():
    code = "import sys, pymc_mhext; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
