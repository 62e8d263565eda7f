"""Summing up what each step did from ``sample_stats``, for this package's steps and for PyMC's."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mhext import stats
from pymc_mhext.advice import METROPOLIS, MoveTotals, StepSummary, acceptance
from pymc_mhext.diagnostics.runs import SAMPLE_DIMS, StepLog, find_steps, move_labels, plain_name
from pymc_mhext.stats import Evidence, Kind, Stillness, Tally, Unsettled, Warmup, Weight

HAMILTONIAN = "hamiltonian"


def summarise_steps(statistics: xr.Dataset | None) -> list[StepSummary]:
    """Every step whose statistics are known."""
    if statistics is None:
        return []
    return [*map(_summarise, find_steps(statistics)), *_pymc_steps(statistics)]


def acceptance_table(steps: list[StepSummary]) -> pd.DataFrame:
    """A row for each move that was used."""
    rows = []
    for step in steps:
        labels = move_labels([move.kind for move in step.moves])
        for label, move in zip(labels, step.moves, strict=True):
            if move.proposed.any():
                rows.append((step.name, label, int(move.proposed.sum()), acceptance([move])))
    table = pd.DataFrame(rows, columns=["step", "move", "proposed", "acceptance"])
    return table.set_index(["step", "move"])


def _summarise(step: StepLog) -> StepSummary:
    tallies = step.read(stats.MOVES)
    sums = tallies.sum(axis=1, dtype=float)  # Single precision cannot count a long run.
    moves = [
        MoveTotals(
            kind,
            proposed=sums[:, row, Tally.PROPOSED],
            accepted=sums[:, row, Tally.ACCEPTED],
            nans=int(sums[:, row, Tally.NAN].sum()),
            dimension=int(tallies[0, 0, row, Tally.DIMENSION]),
            width=float(tallies[0, 0, row, Tally.WIDTH]),
        )
        for row, kind in enumerate(step.kinds)
    ]
    weights = None
    if stats.WEIGHTS in step.keys:
        weights = np.concatenate(step.weights)
        # Beside other steps the target changes from draw to draw, so weights cannot be compared.
        weights = None if weights[0, Weight.EVIDENCE] == Evidence.PARTIAL_STEP else weights
    hastings = np.abs(step.read(stats.LOG_HASTINGS))
    hastings = hastings[np.isfinite(hastings)]
    certain = [codes == Stillness.CERTAIN for codes in step.stillness.values()]
    warmup = np.array([[0, 0, np.nan]])
    if stats.WARMUP in step.keys:
        warmup = step.read(stats.WARMUP)[:, -1]
    return StepSummary(
        step.name,
        moves,
        chains=step.statistics["chain"].to_numpy().tolist(),
        weights=weights,
        hastings=float(hastings.mean()) if len(hastings) else 0.0,
        has_integers=bool(certain),
        certain=np.all(certain, axis=0) if certain else False,
        learns=stats.WARMUP in step.keys or Kind.GUIDED in step.kinds,
        unsettled=Unsettled(int(np.bitwise_or.reduce(warmup[:, Warmup.UNSETTLED].astype(int)))),
        modes=int(warmup[:, Warmup.MODES].max()),
        missed_share=float(warmup[:, Warmup.MISSED_SHARE].max()),
    )


def _pymc_steps(statistics: xr.Dataset) -> Iterator[StepSummary]:
    names = {plain_name(key) for key in statistics.data_vars}
    walks = "scaling" in names and "lambda" not in names  # Differential evolution has both.
    kinds = {
        "accepted": METROPOLIS if walks else "other",
        "acceptance_rate": HAMILTONIAN,
        "mean_tree_accept": HAMILTONIAN,
    }
    found = []
    for key, values in statistics.items():
        if plain_name(key) in kinds:
            # PyMC stacks the statistics of steps of one class along a further axis.
            stacked = values.to_numpy().reshape(*(values.sizes[dim] for dim in SAMPLE_DIMS), -1)
            found += [(kinds[plain_name(key)], rates) for rates in np.moveaxis(stacked, -1, 0)]
    for number, (kind, rates) in enumerate(found, start=1):
        totals = MoveTotals(kind, np.isfinite(rates).sum(axis=1), np.nansum(rates, axis=1))
        name = f"PyMC {number}" if len(found) > 1 else "PyMC"
        yield StepSummary(name, [totals], chains=statistics["chain"].to_numpy().tolist())
