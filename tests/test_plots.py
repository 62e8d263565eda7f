import math
import subprocess
import sys

import matplotlib.pyplot as plt
import models
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib.collections import PathCollection
from PIL import Image
from reader_runs import draws_only, gamma_run, made_up, two_step_run
from scipy import stats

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
    page = player._repr_html_()
    assert page.count("data:image/png") == 4
    assert "https://" not in page  # It plays, buttons and all, with no network.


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
        (mh.animate, {"density": stats.norm()}, "joint density"),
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


def bands(axes):
    """The shaded stretches behind a chain of one element, from the widest mass to the least."""
    shaded = [c for c in axes.collections if not isinstance(c, PathCollection)]
    return [(v[:, 1].min(), v[:, 1].max()) for v in (c.get_paths()[0].vertices for c in shaded)]


def legend(collection):
    return [text.get_text() for text in collection.viz["figure"].item().legends[0].get_texts()]


@pytest.mark.parametrize(
    "density",
    [stats.norm(5, 0.5), pm.Normal.dist(5, 0.5), {"theta": stats.norm(5, 0.5)}],
    ids=["scipy", "pymc", "dict"],
)
def test_a_wrong_chain_lies_outside_the_shading_of_the_target(density):
    plots = mh.plot_transitions(gamma_run(), density=density)
    [[main, _]] = panels(plots)
    np.testing.assert_allclose(bands(main)[0], stats.norm(5, 0.5).interval(0.95), atol=0.03)
    assert main.get_ylim()[0] < 0.5 < 5.9 < main.get_ylim()[1]
    assert legend(plots)[-2:] == ["draws", "target"]


def test_a_function_needs_no_constant_and_is_kept_to_the_support():
    plots = mh.plot_transitions(gamma_run(), density=lambda x: math.exp(10 * math.log(x) - 13 * x))
    density, values = panels(plots)[0, 1].lines[0].get_data()
    np.testing.assert_allclose(density, models.GAMMA.pdf(values), rtol=0.01)
    with pytest.raises(ValueError, match="not its logarithm"):
        mh.plot_transitions(gamma_run(), density=models.GAMMA.logpdf)


@pytest.mark.parametrize(
    "density",
    [
        stats.multivariate_normal([0, 5]),
        pm.MvNormal.dist([0, 5], np.eye(2)),
        lambda x, y: np.exp(-(x**2 + (y - 5) ** 2) / 2),
        lambda point: np.exp(-(point[0] ** 2 + (point[1] - 5) ** 2) / 2),
    ],
    ids=["scipy", "pymc", "two arguments", "one argument"],
)
def test_a_joint_density(density):
    [[main]] = panels(mh.plot_transitions(two_step_run(), "beta", density=density))
    radii = np.hypot(*(main.collections[0].get_paths()[0].vertices - [0, 5]).T)
    np.testing.assert_allclose(radii, np.sqrt(stats.chi2(2).ppf(0.95)), rtol=0.04)


def test_an_integers_shading_covers_whole_values():
    [[main, _]] = panels(mh.plot_transitions(two_step_run(), "k", density=stats.poisson(4.5)))
    assert bands(main) == [(0.5, 9.5), (1.5, 7.5), (2.5, 5.5)]
    assert (
        np.array(bands(panels(mh.plot_transitions(two_step_run(), "k"))[0, 0])) % 1 == 0.5
    ).all()


def test_rings_mark_what_the_correction_decided():
    table = mh.transitions(gamma_run()).query("chain == 0 and draw < 400")
    uncorrected = table.u < np.exp(table.logp_candidate - table.logp_current)
    decided = table.draw[uncorrected != table.accepted]
    assert "It changed" in " ".join(mh.explain(gamma_run(), 0, decided.iloc[0]).split())
    [[main, _]] = panels(mh.plot_transitions(gamma_run(), count=400))
    assert list(main.collections[-4].get_offsets()[:, 0]) == list(decided + 1)


def test_an_outlier_is_marked_at_the_edge_and_squashes_nothing():
    idata = gamma_run().copy(deep=True)
    first = int(mh.transitions(idata).accepted.argmin())
    idata.sample_stats["independent_theta_candidate_theta"][0, first] = 5.0
    [[main, _]] = panels(mh.plot_transitions(idata))
    assert main.get_ylim()[1] < 3
    assert first + 1 in main.collections[-5].get_offsets()[:, 0]


def test_runs_side_by_side_share_their_axes():
    late = gamma_run().sel(draw=slice(500, None))
    [[left, _, right, _]] = panels(mh.plot_transitions({"early": gamma_run(), "$late": late}))
    assert (left.get_title(), right.get_title()) == ("early", r"\$late")
    assert left.get_ylim() == right.get_ylim()
    assert points(right)[2][0, 1] == gamma_run().posterior["theta"].sel(chain=0, draw=499)
    assert mh.animate([gamma_run(), late], count=1)._repr_html_().count("data:image/png") == 2


def test_a_frame_shows_the_proposal_and_the_terms_that_were_used():
    player = mh.animate(gamma_run(), start=7, count=3)
    player.to_jshtml()  # It ends on the last frame.
    main, proposal, _, terms = plt.gcf().axes
    row = mh.transitions(gamma_run()).iloc[9]
    assert main.get_title("left") == "Transition 3, independence move in draw 9"
    curves = [line.get_data() for line in proposal.lines if len(line.get_xdata()) > 1]
    assert len(curves) == 4  # From x and from y, each with its stem.
    for density, values in curves:
        np.testing.assert_allclose(density[1:], stats.norm(1, 0.7).pdf(values[1:]), rtol=1e-3)
    expected = [row.logp_candidate - row.logp_current, row.log_hastings, row.log_ratio]
    np.testing.assert_allclose([float(t.get_text()) for t in terms.texts[:3]], expected, rtol=0.01)
    assert terms.get_title().startswith("Accepted" if row.accepted else "Rejected")


@pytest.mark.parametrize("backend", ["plotly", "bokeh"])
def test_the_other_backends(backend, tmp_path):
    pytest.importorskip(f"arviz_plots.backend.{backend}", exc_type=ImportError)
    for plots in [
        mh.plot_transitions({"<b>": gamma_run()}, density=models.GAMMA, backend=backend),
        mh.plot_transitions(two_step_run(), backend=backend),
    ]:
        plots.savefig(tmp_path / "plot.html")
        assert '"accepted"' in (tmp_path / "plot.html").read_text()
