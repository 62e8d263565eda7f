"""Picking variables and their elements, as ArviZ's ``var_names`` and ``coords`` do."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_mhext.diagnostics.runs import SAMPLE_DIMS, element_labels

type VarNames = str | Iterable[Any] | Any | None
type Coords = Mapping[str, Any] | None


class Element(NamedTuple):
    """One number of a variable."""

    label: str  # With its coordinates, such as `beta[slope]`.
    name: str
    where: dict[str, Any]


def select(posterior: xr.Dataset, var_names: VarNames, coords: Coords = None) -> xr.Dataset:
    """Part of the posterior. A name that begins with ``~`` is left out."""
    known = [str(name) for name in posterior.data_vars]
    given = _names(var_names)
    unwanted = [name[1:] for name in given if name.startswith("~") and name not in known]
    wanted = [name for name in given if name in known or not name.startswith("~")]
    for name in [*wanted, *unwanted]:
        if name not in known:
            raise ValueError(f"Unknown variable {name!r}. This run has: {', '.join(known)}.")
    names = [name for name in dict.fromkeys(wanted or known) if name not in unwanted]
    if not names:
        raise ValueError(f"var_names leaves no variable. This run has: {', '.join(known)}.")
    return restrict(posterior, coords)[names]


def restrict(group: xr.Dataset, coords: Coords) -> xr.Dataset:
    """Select by label, and keep every dimension."""
    for dim, labels in (coords or {}).items():
        if dim not in group.dims:
            known = ", ".join(map(str, group.dims))
            raise ValueError(f"Unknown dimension {dim!r} in coords. This run has: {known}.")
        try:
            group = group.sel({dim: labels if isinstance(labels, slice) else np.ravel(labels)})
        except KeyError:
            known = np.array2string(group[dim].to_numpy(), threshold=12, separator=", ")
            raise ValueError(f"coords asks for {dim}={labels!r}, but it has {known}.") from None
        if not group.sizes[dim]:
            raise ValueError(f"coords selects nothing along {dim!r}.")
    return group


def elements(group: xr.Dataset) -> Iterator[Element]:
    """Every element of every variable."""
    for name, variable in group.items():
        dims = [str(dim) for dim in variable.dims if dim not in SAMPLE_DIMS]
        axes = [variable[dim].to_numpy() for dim in dims]
        for _, index in element_labels(str(name), tuple(map(len, axes))):
            where = {dim: axis[i] for dim, axis, i in zip(dims, axes, index, strict=True)}
            inside = ", ".join(map(str, where.values()))
            yield Element(f"{name}[{inside}]" if where else str(name), str(name), where)


def _names(var_names: VarNames) -> list[str]:
    if var_names is None:
        return []
    single = isinstance(var_names, str) or hasattr(var_names, "owner")  # A model's variable.
    items: Iterable[Any] = [var_names] if single else var_names
    return [str(getattr(item, "name", item)) for item in items]
