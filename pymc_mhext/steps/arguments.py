"""Reading the arguments that users give a step."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_mhext.arrays import Floats
from pymc_mhext.target import Layout, Slot, Space, find_variables
from pymc_mhext.target.variables import list_names


def is_by_variable(model: pm.Model, given: Any) -> bool:
    """Whether an argument maps variables to their own settings."""
    if isinstance(given, pd.Series):
        return any(_owner(model, label) in model.named_vars for label in given.index)
    return isinstance(given, Mapping) and not isinstance(given, xr.DataTree | xr.Dataset)


def choose_variables(model: pm.Model, chosen: Any, setting: Any) -> tuple[list[Variable], Any]:
    """The step's variables, and ``setting`` with variables for keys if it is a dict."""
    if not isinstance(chosen, Iterable | Variable | None):
        raise TypeError(
            f"The first argument is `vars`, the variables to sample, but it is {chosen!r}. Pass "
            "everything else by keyword, as in scale=0.5 or proposal=..."
        )
    variables = None if chosen is None else find_variables(model, chosen)
    if variables and isinstance(chosen, set | frozenset):  # Its order would differ from run to run.
        variables.sort(key=model.free_RVs.index)
    if not is_by_variable(model, setting):
        return variables or find_variables(model, model.free_RVs), setting
    if isinstance(setting, pd.Series):
        groups = setting.groupby([_owner(model, label) for label in setting.index], sort=False)
        setting = {name: part.iloc[0] if len(part) == 1 else part for name, part in groups}
    keys = find_variables(model, list(setting.keys()))
    if variables is not None and set(keys) != set(variables):
        raise ValueError(
            f"The dict covers {list_names(keys)}, but the step's variables are "
            f"{list_names(variables)}. Give it one entry for each, or leave out `vars`."
        )
    return variables or keys, dict(zip(keys, dict(setting).values(), strict=True))


def read_count(name: str, given: Any) -> int:
    """A positive whole number."""
    try:
        count = int(given) if isinstance(given, float) and given % 1 == 0 else operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {given!r}.") from None
    if count < 1:
        raise ValueError(f"{name} must be at least 1, not {count}.")
    return count


def read_space(given: Any) -> Space:
    """The name of a space."""
    if given not in ("natural", "unconstrained"):
        raise ValueError(f'space must be "natural" or "unconstrained", not {given!r}.')
    return given


def read_scale(given: Any, layout: Layout) -> Floats:
    """One standard deviation for each element that the step moves."""
    if isinstance(given, dict):
        return np.concatenate([_read_scale(given[s.variable], [s], layout) for s in layout.slots])
    return _read_scale(given, layout.slots, layout)


def read_covariance(given: Any, layout: Layout) -> Floats:
    """A positive definite matrix with a row for each element that the step moves."""
    label = f"cov for {list_names(layout.slots)}"
    if isinstance(given, pd.DataFrame) and given.shape[0] == given.shape[1]:
        places = {slot.name: slot.start for slot in layout.slots}
        owners = [_owner(layout.model, column) for column in given.columns]
        if all(owner in places for owner in owners):
            order = np.argsort([places[owner] for owner in owners], kind="stable")
            given = given.iloc[order, order]
    cov = np.atleast_2d(_numbers(given, label))
    if cov.shape != (layout.size, layout.size):
        raise ValueError(
            f"{label} has shape {cov.shape}, but must have shape {(layout.size, layout.size)}: a "
            f"row for each element in the {layout.space} space, in the order of `vars`."
        )
    if np.isfinite(cov).all() and (np.diag(cov) > 0).all():
        correlation = cov / np.outer(*2 * [np.sqrt(np.diag(cov))])
        if np.allclose(correlation, correlation.T) and np.linalg.eigvalsh(correlation)[0] > 1e-15:
            return cov
    raise ValueError(f"{label} must be finite, symmetric and positive definite.")


def _owner(model: pm.Model, label: Any) -> Any:
    """The name of the variable behind a label such as ``beta[0]``, as ArviZ's tables have."""
    return (
        label.partition("[")[0]
        if isinstance(label, str) and label not in model.named_vars
        else label
    )


def _read_scale(given: Any, slots: list[Slot], layout: Layout) -> Floats:
    label, size = f"scale for {list_names(slots)}", sum(slot.size for slot in slots)
    scale = _numbers(given, label)
    if not ((scale > 0) & (scale < np.inf)).all():
        raise ValueError(f"{label} must be positive and finite, not {given}.")
    shape = slots[0].shape if len(slots) == 1 and scale.shape != (size,) else (size,)
    try:
        return np.broadcast_to(scale, shape).flatten()
    except ValueError:
        raise ValueError(
            f"{label} has shape {scale.shape}, but must be a number or have shape {shape} in the "
            f"{layout.space} space. A dict gives each variable its own."
        ) from None


def _numbers(given: Any, label: str) -> Floats:
    try:
        return np.array(given, dtype=float)
    except (TypeError, ValueError):
        raise TypeError(f"{label} must be a number or an array of them, not {given!r}.") from None
