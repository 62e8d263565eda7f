"""The two examples of `make demo`, at a small size."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest


def run_example(name, figures, draws):
    plt.switch_backend("agg")
    script = runpy.run_path(Path(__file__).parents[1] / "examples" / f"{name}.py")
    table = script["main"](draws, figures)
    plt.close("all")
    assert len(list(figures.glob("*.png"))) == 2
    return table, script


def test_gamma(tmp_path, caplog):
    table, script = run_example("gamma", tmp_path, draws=1000)
    right = table.drop(["exact", script["FAR"], script["UNCORRECTED"]])
    assert (abs(right["mean"] - 11 / 13) < 5 * right["mcse_mean"]).all()
    wrong = table.loc[script["UNCORRECTED"]]
    assert abs(wrong["mean"] - 10 / 13) < 5 * wrong["mcse_mean"] < abs(wrong["mean"] - 11 / 13)
    assert "hardly moved" in caplog.text


@pytest.mark.slow
def test_logistic_regression(tmp_path):
    table, script = run_example("logistic_regression", tmp_path, draws=1000)
    exact = table.loc[script["WALK"]]
    np.testing.assert_allclose(exact["exact mean"], [0.14157, 2.01950, 0.8626], atol=1e-4)
    np.testing.assert_allclose(exact["exact sd"][:2], [0.67579, 0.78301], atol=1e-4)
    assert (abs(table["mean"] - table["exact mean"]) < 5 * table["mcse_mean"]).all()
