"""Keeping the statistics of two steps apart, and knowing which of them runs first."""

import itertools
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from pytensor.graph.basic import Variable

_NAMES_SHOWN = 4
_unused: WeakSet[Any] = WeakSet()
_line_up: list[tuple[Any, str]] = []  # The steps that were set up since any last drew.


def choose_name(step: Any, given: str | None, kind: str, variables: Sequence[Variable]) -> str:
    """The user's name, or one that no other step waiting to run on this model has."""
    if given is not None:
        if not isinstance(given, str) or not given or "/" in given:
            raise ValueError(f"name must be a string with no '/' in it, not {given!r}.")
        return given
    names = [variable.name for variable in variables]
    if len(names) > _NAMES_SHOWN:
        names = [*names[: _NAMES_SHOWN - 1], f"and_{len(names) - _NAMES_SHOWN + 1}_more"]
    stem = "_".join([kind, *names])
    taken = {other.name for other in _unused if other.model is step.model}
    numbered = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in numbered if name not in taken)


def hold_name(step: Any) -> None:
    """Reserve a new step's name until its first run."""
    _unused.add(step)


def release_name(step: Any) -> None:
    """Let a later step have this one's name, as when a notebook cell is run again."""
    _unused.discard(step)


def join_line_up(name: str, origin: np.random.SeedSequence) -> int:
    """A step's place among those of one chain. PyMC sets them up in the order they run."""
    chain = (str(origin.entropy), origin.spawn_key[:1])
    if len(origin.spawn_key) < 2 or any(other != chain for other, _ in _line_up):
        end_line_up()
    if (chain, name) in _line_up:
        end_line_up()
        raise ValueError(
            f"Two steps are named {name!r}, which would mix their statistics. Give one of them "
            "another name=."
        )
    _line_up.append((chain, name))
    return len(_line_up) - 1


def end_line_up() -> None:
    """The steps that are set up from now on belong to another chain."""
    _line_up.clear()
