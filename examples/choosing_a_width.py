"""How wide should a random walk be? The highest acceptance is the worst choice.

A narrow walk accepts nearly everything and goes nowhere. A wide one is nearly always rejected.
Theory puts the best width at 2.38 sd / sqrt(d), which accepts 44% in one dimension.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pymc_mhext as mh

MEAN, SD = 2.0, 1.5
WIDTHS = [0.2, 1, 3, 3.5, 10]
CHAINS = 4


def exact_efficiency(width: float) -> float:
    """Effective draws of the mean for each draw, from the walk's transition matrix on a grid."""
    x, spacing = np.linspace(-6 * SD, 6 * SD, 601, retstep=True)
    p = stats.norm.pdf(x, 0, SD) * spacing
    moves = stats.norm.pdf(x, x[:, None], width) * spacing * np.minimum(1, p / p[:, None])
    transition = moves + np.diag(1 - moves.sum(axis=1))
    autocovariances = (p * x) @ np.linalg.solve(np.eye(len(x)) - transition + p, x)
    return 1 / (2 * autocovariances / SD**2 - 1)


def main(draws: int = 9000, figures: Path = Path(__file__).parent / "figures") -> pd.DataFrame:
    options = {"draws": draws, "tune": 1000, "chains": CHAINS, "initvals": {"x": 0.0}}
    options |= {"cores": 1, "random_seed": 1, "quiet": True}
    with pm.Model():
        pm.Normal("x", MEAN, SD)
        scan = mh.scan_scale(WIDTHS, **options)
        narrow = pm.sample(step=mh.RandomWalkMH(scale=0.2), **options)
        modest = pm.sample(step=mh.RandomWalkMH(scale=1), **options)

    table = pd.DataFrame(
        {
            "mean": scan["mean_x"],
            "mcse": scan["mcse_x"],
            "exact mean": MEAN,
            "acceptance": scan["acceptance"],
            "exact acceptance": 2 / np.pi * np.arctan(2 * SD / scan.index.to_numpy()),
            "ESS per chain": scan["ess"] / CHAINS,
            "exact ESS": [draws * exact_efficiency(width) for width in WIDTHS],
        }
    )
    print(f"Target N({MEAN}, {SD}), {CHAINS} chains of {draws:,} draws")
    print(table.round(4).to_string())
    print(f"\nMost effective draws at width {scan['ess'].idxmax()}. Theory: {2.38 * SD:.2f}.")
    lag_one = pd.Series(modest.posterior["x"].sel(chain=0)).autocorr()
    print(f"At width 1, successive draws have correlation {lag_one:.2f}.")
    print(f"\nThe report on width 0.2:\n{mh.report(narrow)}")

    figures.mkdir(exist_ok=True)
    mh.plot_scan(scan).savefig(figures / "width_scan.png")
    mh.plot_diagnostics(narrow, density=pm.Normal.dist(MEAN, SD)).savefig(figures / "narrow.png")
    return table


if __name__ == "__main__":
    main()
