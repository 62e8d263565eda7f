"""Checking that a proposal's draws depend on nothing but the state and its given generator."""

import hashlib
import pickle
import random
from contextlib import suppress

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.proposals.trial import Trial

_DRAWS = 32
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_OTHER_GENERATOR = (
    "gives different draws from the same generator, so no seed would repeat a run, and parallel "
    "chains could share their random numbers. Draw only from the rng that sample is given, as in "
    "rng.normal() or scipy.stats.norm.rvs(random_state=rng)."
)
_NO_STATE = (
    "A proposal that learns from earlier calls no longer has the Hastings term that it claims, "
    "and every chain would share its history. Ask for a tuned step_size, fit it to a pilot run, or "
    "use AdaptiveMH."
)


def seeded_draws(trial: Trial) -> Floats:
    """The same on every call, for a sound proposal."""
    return trial.proposal.sample(np.tile(trial.state, (_DRAWS, 1)), np.random.default_rng(0))


def check_repeats(trial: Trial, earlier: Floats) -> None:
    """Raise unless the seeded draws are what they were, and name what changes as it draws."""
    if np.array_equal(seeded_draws(trial), earlier, equal_nan=True):
        return
    before = _snapshot(trial.proposal.author)
    seeded_draws(trial)
    after = _snapshot(trial.proposal.author)
    changed = [name for name in after if before.get(name) != after[name]]
    if any(after[name][0] for name in changed):
        raise trial.refusal(_OTHER_GENERATOR)
    if changed:
        names = ", ".join(map(repr, changed))
        raise trial.refusal(f"keeps state: {names} changes as it draws. {_NO_STATE}")
    raise trial.refusal(
        "gives different draws from the same generator. Either it keeps state, or it draws from "
        f"another generator than the rng that sample is given. {_NO_STATE}"
    )


def _snapshot(author: object) -> dict[str, tuple[bool, bytes]]:
    """For all that the object can reach by name, whether it holds a generator, and a hash."""
    held = {"np.random": np.random.get_state(), "random.random": random.getstate()}  # noqa: NPY002
    names = [name for name in dir(author) if not name.startswith("__")]
    snapshot = {}
    for name in [*held, *names]:
        with suppress(Exception):  # Not everything can be read, or pickled.
            value = held[name] if name in held else getattr(author, name)
            if not callable(value):
                draws = name in held or isinstance(value, _GENERATORS) or hasattr(value, "rvs")
                snapshot[name] = (draws, hashlib.sha256(pickle.dumps(value)).digest())
    return snapshot
