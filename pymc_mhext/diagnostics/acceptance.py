"""How often each kind of move was accepted, for this package's steps and for PyMC's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mhext import stats
from pymc_mhext.diagnostics.runs import SAMPLE_DIMS, find_steps, plain_name
from pymc_mhext.stats import Tally

METROPOLIS = "metropolis"  # The move of `pm.Metropolis`, a walk on one element at a time.


class MoveTotals(NamedTuple):
    """One kind of move of one step, over a whole run. PyMC's steps count once a draw."""

    step: str
    move: str
    proposed: np.ndarray  # By chain.
    accepted: np.ndarray
    nans: int = 0
    dimension: int = 1
    width: float = np.nan

    @property
    def acceptance(self) -> float:
        return acceptance([self])


def move_totals(statistics: xr.Dataset | None) -> list[MoveTotals]:
    """The totals of every move whose statistics are known."""
    totals = []
    for step in find_steps(statistics):
        tallies = step.read(stats.MOVES)
        sums = tallies.sum(axis=1, dtype=float)  # Single precision cannot count a long run.
        for row, kind in enumerate(step.kinds):
            totals.append(
                MoveTotals(
                    step.name,
                    kind.name.lower(),
                    proposed=sums[:, row, Tally.PROPOSED],
                    accepted=sums[:, row, Tally.ACCEPTED],
                    nans=int(sums[:, row, Tally.NAN].sum()),
                    dimension=int(tallies[0, 0, row, Tally.DIMENSION]),
                    width=float(tallies[0, 0, row, Tally.WIDTH]),
                )
            )
    return totals if statistics is None else [*totals, *_pymc_totals(statistics)]


def acceptance(totals: list[MoveTotals]) -> float:
    """The share of all these moves' candidates that was accepted, or NaN if there were none."""
    proposed = sum(move.proposed.sum() for move in totals)
    return float(sum(move.accepted.sum() for move in totals) / proposed) if proposed else np.nan


def acceptance_table(totals: list[MoveTotals]) -> pd.DataFrame:
    """A row for each move that was used."""
    rows = [
        (move.step, move.move, int(move.proposed.sum()), move.acceptance)
        for move in totals
        if move.proposed.any()
    ]
    table = pd.DataFrame(rows, columns=["step", "move", "proposed", "acceptance"])
    return table.set_index(["step", "move"])


def _pymc_totals(statistics: xr.Dataset) -> Iterator[MoveTotals]:
    names = {plain_name(key) for key in statistics.data_vars}
    walks = "scaling" in names and "lambda" not in names  # Differential evolution has both.
    moves = {
        "accepted": METROPOLIS if walks else "other",
        "acceptance_rate": "hamiltonian",
        "mean_tree_accept": "hamiltonian",
    }
    found = []
    for key, values in statistics.items():
        if plain_name(key) in moves:
            # PyMC stacks the statistics of steps of one class along a further axis.
            stacked = values.to_numpy().reshape(*(values.sizes[dim] for dim in SAMPLE_DIMS), -1)
            found += [(moves[plain_name(key)], rates) for rates in np.moveaxis(stacked, -1, 0)]
    for number, (move, rates) in enumerate(found, start=1):
        step = f"PyMC {number}" if len(found) > 1 else "PyMC"
        yield MoveTotals(step, move, np.isfinite(rates).sum(axis=1), np.nansum(rates, axis=1))
