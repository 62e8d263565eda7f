"""Reading ``proposal`` as a list of moves, with the settings that go with each."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_mhext.proposals.weighted import GivenMove
from pymc_mhext.steps.arguments import choose_variables, is_by_variable, read_flag
from pymc_mhext.target.variables import list_names

_EXAMPLE = "as in [(0.8, small_step), (0.2, long_jump)]"


def read_moves(
    model: pm.Model, chosen: Any, proposal: Any, symmetric: Any, target_accept: Any
) -> tuple[list[Variable], list[GivenMove]]:
    """The step's variables, and its moves. A proposal that is no list is one move."""
    pairs = _read_pairs(proposal) if isinstance(proposal, list | tuple) else [(1.0, proposal)]
    weights, proposals = zip(*pairs, strict=True)
    if len(pairs) == 1:
        variables, *settings = choose_variables(model, chosen, proposals[0])
    else:
        variables, settings = _share_variables(model, chosen, proposals)
    flags = [read_flag("symmetric", flag) for flag in _each("symmetric", symmetric, len(pairs))]
    goals = map(_read_target_accept, _each("target_accept", target_accept, len(pairs)))
    return variables, list(map(GivenMove, settings, weights, flags, goals, strict=True))


def _read_pairs(given: Any) -> list[tuple[float, Any]]:
    """Moves that are given no weights are equally likely."""
    if not given:
        raise ValueError(f"proposal is an empty list. Give it (weight, move) pairs, {_EXAMPLE}.")
    if not any(isinstance(item, list | tuple | Real) for item in given):
        return [(1.0, item) for item in given]
    for item in given:
        if not (isinstance(item, list | tuple) and len(item) == 2 and _is_number(item[0])):
            raise TypeError(
                f"Each item of a list of proposals must be a pair (weight, move), {_EXAMPLE}, but "
                f"one is {item!r:.80}."
            )
    weights = np.array([weight for weight, _ in given], dtype=float)
    if not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise ValueError(
            f"The moves' weights are {weights.tolist()}, but must be finite, not negative, and not "
            "all zero."
        )
    return [(float(weight), move) for weight, move in given]


def _share_variables(model: pm.Model, chosen: Any, proposals: Any) -> tuple[list[Variable], list]:
    """In a list, a dict may cover only some of the variables."""
    covered, settings = zip(*(choose_variables(model, None, p) for p in proposals), strict=True)
    if chosen is None and all(is_by_variable(model, proposal) for proposal in proposals):
        chosen = list(dict.fromkeys(variable for own in covered for variable in own))
    variables, _ = choose_variables(model, chosen, None)
    for setting in settings:
        if isinstance(setting, dict) and (strays := [v for v in setting if v not in variables]):
            raise ValueError(
                f"A move of the list is for {list_names(strays)}, but the step's variables are "
                f"{list_names(variables)}."
            )
    return variables, list(settings)


def _each(name: str, given: Any, count: int) -> list[Any]:
    if not (isinstance(given, list | tuple | np.ndarray | pd.Series) and np.ndim(given)):
        return [given] * count
    if len(given) != count:
        raise ValueError(
            f"{name} has {len(given)} values, but there are {count} move(s). Give one for all, or "
            "one for each."
        )
    return list(given)


def _read_target_accept(given: Any) -> float | None:
    if given is None:
        return None
    if not _is_number(given):
        raise TypeError(f"target_accept must be a number between 0 and 1, not {given!r}.")
    if not 0 < given < 1:
        raise ValueError(f"target_accept must be strictly between 0 and 1, not {given}.")
    return float(given)


def _is_number(given: Any) -> bool:
    return isinstance(given[()] if isinstance(given, np.ndarray) else given, Real)
