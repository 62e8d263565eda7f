"""The studies in examples/, at a small size."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def study(tmp_path):
    def run(name, **options):
        script = runpy.run_path(Path(__file__).parents[1] / "examples" / f"{name}.py")
        return script["main"](figures=tmp_path, **options)

    plt.switch_backend("agg")
    yield run
    plt.close("all")
    assert list(tmp_path.glob("*.png"))


def test_choosing_a_width(study):
    table = study("choosing_a_width", draws=3000)
    exact = np.array([0.9576, 0.7952, 0.5, 0.4511, 0.1855])
    np.testing.assert_allclose(table["exact acceptance"], exact, atol=1e-4)
    # Successive outcomes are correlated, by less than would double the variance.
    assert (abs(table["acceptance"] - exact) < 5 * np.sqrt(2 * exact * (1 - exact) / 12_000)).all()
    assert (abs(table["mean"] - 2) < 5 * table["mcse"]).all()
    assert table["exact ESS"][3.5] / 3000 == pytest.approx(0.22, abs=0.01)
    assert table["ESS per chain"].idxmax() in (3, 3.5)
    assert table["ESS per chain"].idxmin() == table["acceptance"].idxmax()


def test_convergence(study):
    full, thinned, shared, dispersed = (
        row for _, row in study("convergence", draws=2500).iterrows()
    )
    assert abs(full["mean"]) < 5 * full["mcse"] < 5 * thinned["mcse"]
    assert 2500 / full["ESS per chain"] == pytest.approx(4.5, rel=0.3)
    assert full["passes"]
    assert shared["passes"]
    assert abs(shared["mean"] - shared["exact mean"]) > 5
    assert not dispersed["passes"]


def test_forgetting_hastings(study, capsys):
    with pytest.warns(UserWarning, match="disagree about the mean of theta"):
        table = study("forgetting_hastings", draws=2500)
    assert (abs(table["mean_theta"] - [11 / 13, 10 / 13]) < 5 * table["mcse_theta"]).all()
    assert "the mistake is refused" in capsys.readouterr().out


def test_when_to_use_mcmc(study):
    ess, volumes = study("when_to_use_mcmc", dimensions=[1, 50], balls=[20])
    assert ess["importance, exact"][1] == pytest.approx(4618, abs=1)
    assert ess["direct"][1] > ess["importance"][1] > ess["walk, width 1/sqrt(d)"][1]
    assert ess["importance"][50] < 10 < ess["walk, best width"][50]
    ball = volumes.loc[20]
    assert ball["by counting hits"] == 0
    assert abs(ball["by log_evidence"] - 0.025807) < 5 * ball["standard error"] < 0.05 * 0.025807


def test_occupancy(study):
    table = study("occupancy", draws=500)
    assert (abs(table["mean"] - table["truth"]) < 3 * table["sd"]).all()
    assert (table["ess_bulk"] > 1000).all()
