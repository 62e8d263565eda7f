"""The recorded transitions of a run, as a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mhext import stats
from pymc_mhext.diagnostics.runs import StepLog, element_labels, find_group, find_steps, move_labels
from pymc_mhext.stats import Column, Kind, Reason

_NUMBERS = [column for column in Column if Column.LOGP_CURRENT <= column <= Column.U]


def transitions(idata: xr.DataTree, *, tuning: bool = False) -> pd.DataFrame:
    """Every recorded transition, in the order they happened, chain by chain.

    These are the numbers that the sampler used, on each variable's own scale.

    Parameters
    ----------
    idata : DataTree
        The result of ``pm.sample``, with a step that was given ``record=True``.
    tuning : bool, default False
        Read the tuning draws instead, which needs ``pm.sample(discard_tuned_samples=False)``.

    Returns
    -------
    DataFrame
        Its columns are ``chain``, ``draw``, ``substep``, ``step``, ``move``, ``current_<var>``,
        ``candidate_<var>``, ``logp_current``, ``logp_candidate``, ``logq_forward``,
        ``logq_reverse``, ``log_hastings``, ``log_ratio``, ``accept_prob``, ``u``, ``accepted``
        and ``reason``. A variable is NaN in the rows of a step that does not move it.

    Examples
    --------
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     idata = pm.sample(500, chains=2, cores=1, step=mh.RandomWalkMH(scale=0.6, record=True))
    >>> table = mh.transitions(idata)
    >>> len(table)
    1000
    >>> rejected = table.loc[~table.accepted, "candidate_theta"]
    """
    return tabulate(recorded_steps(idata, tuning), find_group(idata, "posterior"))


def recorded_steps(idata: xr.DataTree, tuning: bool) -> list[StepLog]:
    """The steps that kept their transitions, in the order they took their turns."""
    statistics = find_group(idata, "warmup_sample_stats" if tuning else "sample_stats")
    if statistics is None and tuning:
        raise ValueError(
            "This run has no tuning draws. Keep them with pm.sample(discard_tuned_samples=False)."
        )
    if statistics is None:
        raise ValueError(
            "This DataTree has no sample_stats group, which is where a step given record=True "
            "keeps its transitions. Pass the whole result of pm.sample."
        )
    if not (statistics.sizes["chain"] and statistics.sizes["draw"]):
        raise ValueError(f"This run has no {'tuning ' if tuning else ''}draws.")
    steps = [step for step in find_steps(statistics) if step.recorded]
    if not steps:
        raise ValueError(
            "This run's transitions were not recorded. Give record=True to a step of this "
            "package, as in mh.RandomWalkMH(record=True), and sample again."
        )
    return sorted(steps, key=lambda step: step.order)


def tabulate(steps: Sequence[StepLog], posterior: xr.Dataset | None) -> pd.DataFrame:
    """The table of these steps' transitions. ``posterior`` gives variables their order and type."""
    logs = [step.read(stats.TRANSITIONS) for step in steps]
    made = np.concatenate([log[..., Column.REASON] > Reason.NONE for log in logs], axis=2)

    def gather(parts: Sequence[np.ndarray | float]) -> np.ndarray:
        # One column at a time, so that a long run is never copied whole.
        full = [np.broadcast_to(p, log.shape[:3]) for p, log in zip(parts, logs, strict=True)]
        return np.concatenate(full, axis=2)[made]

    def logged(column: Column) -> np.ndarray:
        return gather([log[..., column] for log in logs])

    labels = steps[0].statistics
    names = {kind.name.lower(): int(kind) for kind in Kind}
    moves = [_move_codes(step, log, names) for step, log in zip(steps, logs, strict=True)]
    table = {
        "chain": gather([labels["chain"].to_numpy()[:, None, None]] * len(steps)),
        "draw": gather([labels["draw"].to_numpy()[:, None]] * len(steps)),
        "substep": gather([np.arange(log.shape[2]) for log in logs]),
        "step": _named(gather(range(len(steps))), [step.name for step in steps]),
        "move": _named(gather(moves), list(names)),
    }
    for side in (stats.CURRENT, stats.CANDIDATE):
        for label, parts, whole in _elements(steps, side, posterior):
            values = gather(parts)
            exact = whole and (np.abs(values) < 2**53).all()
            table[f"{side}_{label}"] = values.astype(np.int64) if exact else values
    table |= {column.name.lower(): logged(column) for column in _NUMBERS}
    reasons = logged(Column.REASON)
    table["accepted"] = reasons == Reason.ACCEPTED
    table["reason"] = _named(reasons, [reason.name.lower() for reason in Reason])
    return pd.DataFrame(table, copy=False)


def _move_codes(step: StepLog, log: np.ndarray, names: dict[str, int]) -> np.ndarray:
    """The code of each transition's move. Numbered moves are added to ``names``."""
    if len(set(step.kinds)) == len(step.kinds):
        return log[..., Column.KIND]
    codes = np.array([names.setdefault(label, len(names)) for label in move_labels(step.kinds)])
    return codes[np.nan_to_num(log[..., Column.MOVE]).astype(int)]


def decided_by_correction(rows: Any) -> Any:
    """Whether the same uniform draw would have had the other outcome with no Hastings term."""
    with np.errstate(invalid="ignore"):
        uncorrected = np.exp(np.minimum(0.0, rows["logp_candidate"] - rows["logp_current"]))
    by_u = (rows["reason"] == "accepted") | (rows["reason"] == "rejected")
    return by_u & ((rows["u"] < uncorrected) != rows["accepted"])


def _elements(
    steps: Sequence[StepLog], side: str, posterior: xr.Dataset | None
) -> Iterator[tuple[str, list[np.ndarray | float], bool]]:
    """Each element's label, its values under each step, and whether it is an integer."""
    dtypes = {} if posterior is None else {str(k): v for k, v in posterior.dtypes.items()}
    owned = [set(step.variables) for step in steps]
    recorded = set().union(*owned)
    for name in [name for name in dtypes if name in recorded] + sorted(recorded - set(dtypes)):
        arrays = [
            s.read(side, name) if name in o else None for s, o in zip(steps, owned, strict=True)
        ]
        shape = next(array.shape[3:] for array in arrays if array is not None)
        whole = name in dtypes and dtypes[name].kind in "biu"
        for label, index in element_labels(name, shape):
            key: Any = (..., *index)
            yield label, [np.nan if array is None else array[key] for array in arrays], whole


def _named(codes: np.ndarray, names: list[str]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes.astype(np.int16), names).remove_unused_categories()
