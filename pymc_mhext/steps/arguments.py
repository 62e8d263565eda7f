"""Reading the arguments that users give a step."""

import difflib
import itertools
import operator
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_mhext.arrays import Floats
from pymc_mhext.proposals.user import signature_of
from pymc_mhext.target import Layout, Slot, Space, find_variables
from pymc_mhext.target.variables import list_names

_NAMES_SHOWN = 4
_FROM_PYMC_METROPOLIS = {
    "S": "Use RandomWalkMH(scale=...) for standard deviations, or cov=... for a covariance.",
    "scaling": "Use RandomWalkMH(scale=...).",
    "proposal_dist": "Use RandomWalkMH(proposal=...), a function of the current value.",
    "tune_interval": "Here the step chooses its own tuning windows, so leave it out.",
}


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


def choose_name(given: Any, kind: str, variables: Sequence[Variable], taken: Container[str]) -> str:
    """The user's name for a step, or one from its variables that is not taken."""
    if given is not None:
        if not isinstance(given, str) or not given or "/" in given:
            raise ValueError(f"name must be a string with no '/' in it, not {given!r}.")
        return given
    names = [variable.name for variable in variables]
    if len(names) > _NAMES_SHOWN:
        names = [*names[: _NAMES_SHOWN - 1], f"and_{len(names) - _NAMES_SHOWN + 1}_more"]
    stem = "_".join([kind, *names])
    numbered = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in numbered if name not in taken)


def read_count(name: str, given: Any) -> int:
    """A positive whole number."""
    try:
        count = int(given) if isinstance(given, float) and given % 1 == 0 else operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {given!r}.") from None
    if count < 1:
        raise ValueError(f"{name} must be at least 1, not {count}.")
    return count


def read_flag(name: str, given: Any) -> bool:
    """True or false. Any text would count as true, "False" included."""
    if not (isinstance(given, int | np.bool_ | np.integer) and given in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {given!r}.")
    return bool(given)


def read_keep(given: Any, model: pm.Model) -> dict[str, Variable]:
    """Tensors by the names that they will have in ``sample_stats``."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"keep must be a dict such as {{'curve': tensor}}, not {given!r}.")
    tensors = {}
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"A name in keep must be a string with no '/' in it, not {name!r}.")
        tensor = model.named_vars.get(value) if isinstance(value, str) else value
        if not isinstance(tensor, Variable) or "complex" in getattr(
            tensor.type, "dtype", "complex"
        ):
            raise TypeError(
                f"keep[{name!r}] must be a tensor of real numbers, or the name of one in the "
                f"model, not {value!r}."
            )
        tensors[name] = tensor
    return tensors


def read_path(given: Any) -> Path | None:
    """Where the checkpoint is, whatever the working directory later becomes."""
    if not isinstance(given, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a file, not {given!r}.")
    return None if given is None else Path(given).expanduser().resolve()


def unknown_keyword(step: type, name: str) -> TypeError:
    """The error for a keyword that a step does not take, with what was probably meant."""
    signatures = [signature_of(c) for c in _constructors(step)]
    known = [p.name for s in signatures for p in s.parameters.values() if p.kind == p.KEYWORD_ONLY]
    if name in signature_of(pm.sample).parameters:
        hint = f"Pass it to pm.sample, as in pm.sample({name}=..., step=step)."
    elif name in _FROM_PYMC_METROPOLIS:
        hint = f"That belongs to pm.Metropolis. {_FROM_PYMC_METROPOLIS[name]}"
    elif close := difflib.get_close_matches(name, known, n=1):
        hint = f"Did you mean {close[0]!r}?"
    else:
        hint = f"Its keywords are {', '.join(known)}."
    return TypeError(f"{step.__name__} takes no {name!r}. {hint}")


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


def _constructors(step: type) -> list[Any]:
    return [vars(c)["__init__"] for c in step.__mro__[:-1] if "__init__" in vars(c)]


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
    except TypeError, ValueError:
        raise TypeError(f"{label} must be a number or an array of them, not {given!r}.") from None
