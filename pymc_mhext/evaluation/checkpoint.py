"""Deciding whether a checkpoint belongs to this run, and resuming its chains."""

import math
import time
import warnings
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.evaluation.journal import Journal, JournalWriter
from pymc_mhext.target import Target
from pymc_mhext.target.identity import digest, model_digest
from pymc_mhext.target.likelihood import agree

# Scopes of metadata. The model's bind once a value is stored, and the run's once a chain has begun.
_MODEL, _RUN = "model", "run"
_WARM_UP = "warm-up"
_VERIFYING_SECONDS = 0.25

type Metadata = dict[str, str]


class ChainIdentity(NamedTuple):
    """Which chain of which run a step is in. It is the same in every process."""

    entropy: int | list[int]  # The run's root seed.
    seeded: bool  # Whether the user chose that.
    key: tuple[int, ...]  # The chain's number, and then the step's place if there are several.

    @property
    def name(self) -> str:
        return "chain " + ".".join(map(str, self.key))


class Checkpoint:
    """A journal, and the target and settings that its contents must come from.

    ``settings`` must match in every release. ``fingerprints`` are hashes that another release may
    compute differently, so they must match only when the releases do. ``keep`` names the
    by-products that this run stores, and may differ from run to run.
    """

    def __init__(
        self, path: Path, target: Target, settings: Metadata, fingerprints: Metadata, keep: str
    ) -> None:
        self._journal, self._target, self._keep = Journal(path), target, keep
        layout = target.layout
        shapes = [f"{slot.name}{list(slot.shape)}" for slot in layout.value_slots]
        [prior] = target.log_prior(layout.states_from_values(layout.default_values[None]))
        self._settings = {
            _MODEL: {"list of variables": ", ".join(shapes), "space": layout.space},
            _RUN: {"list of sampled variables": ", ".join(shapes[: len(layout.slots)]), **settings},
        }
        self._fingerprints = {
            _MODEL: {"model or data": model_digest(layout.model), "prior": f"{prior:.7g}"},
            _RUN: fingerprints,
        }
        packages = ("pymc-mhext", "pymc", "pytensor", "numpy")
        self._release = ", ".join(f"{package} {version(package)}" for package in packages)

    def claim(self) -> None:
        """Raise unless what the file holds is this run's. Do so before any other use."""
        check_points = self._journal.check_points()
        if not any(math.isfinite(value) for _, value in check_points):
            self._journal.clear()  # No chain could even start, so there is nothing to keep.
        else:
            self._require_match({})
            self._verify(check_points)
            model = self._journal.metadata(_MODEL)
            if model.get("noisy") == "yes":
                self._warn(
                    "could not be verified, because the likelihood is noisy. Resuming is right "
                    "only if its code and data are unchanged."
                )
            if model.get("release") != self._release:
                self._warn(
                    f"was written with {model.get('release')}. Its values are kept and used, but "
                    "wherever this release's sampler takes another path, the likelihood must be "
                    "recomputed. Each chain will log how often that was."
                )
                if self._journal.metadata(_RUN):
                    self._note(_RUN, {})
        self._note(_MODEL, {"release": self._release})

    def open_pilot(self) -> JournalWriter:
        """The journal of the run that checks a proposal's support."""
        return JournalWriter(self._journal, "pilot", self._keep)

    def open_chain(
        self, chain: ChainIdentity, seed: int, tune: int, start: Floats
    ) -> tuple[JournalWriter, int, Floats]:
        """The journal, seed and start of a chain: those given, unless it has been run before."""
        # The file may have been removed, or used by another step, since this one was built.
        self._journal = Journal(self._journal.path)
        if not (check_points := self._journal.check_points()):
            self._note(_MODEL, {"release": self._release})
        self._require_match(_run_metadata(chain, tune))
        self._verify(check_points[:1])  # So may data inside a Python likelihood have changed.
        layout = self._target.layout
        if not chain.seeded and not layout.covers_model:
            self._warn(
                "can resume this run only if every step has a checkpoint, since it has no seed. "
                "Pass pm.sample(random_seed=...)."
            )
        if stored := self._journal.metadata(chain.name):
            seed, own = int(stored["seed"]), slice(layout.value_size)
            stored_start = np.frombuffer(bytes.fromhex(stored["start"]))
            same = np.allclose(start[own], stored_start[own], rtol=1e-9, atol=0)
            if not (same or (not chain.seeded and self._starts_vary())):
                raise self._refusal("other initvals")
            start = np.concatenate([stored_start[own], start[own.stop :]])
        return JournalWriter(self._journal, chain.name, self._keep), seed, start

    def note_chain(
        self, chain: ChainIdentity, seed: int, tune: int, start: Floats, noisy: bool
    ) -> None:
        """Bind the file to this run, now that one of its chains has a valid start."""
        if noisy or "noisy" not in self._journal.metadata(_MODEL):
            self._journal.note(_MODEL, {"noisy": "yes" if noisy else "no"})
        self._note(_RUN, _run_metadata(chain, tune))
        self._journal.note(chain.name, {"seed": str(seed), "start": start.tobytes().hex()})

    def open_warm_up(
        self, chain: ChainIdentity, seed: int, start: Floats
    ) -> tuple[JournalWriter, int]:
        """The journal and seed of the warm-up from this start.

        Processes that warm up side by side get different values from a noisy likelihood. So each
        keeps its own journal, and a chain stays with the one that it first finished or adopted.
        """
        shared = self._journal.metadata(_WARM_UP)
        if "seed" not in shared:
            self._journal.note(_WARM_UP, {"seed": str(seed)})
        finished = shared.get(digest([start]), f"{_WARM_UP} of {chain.name}")
        name = self._journal.metadata(chain.name).get(_WARM_UP, finished)
        return JournalWriter(self._journal, name, self._keep), int(shared.get("seed", seed))

    def note_warm_up(self, chain: ChainIdentity, journal: JournalWriter, start: Floats) -> None:
        """Bind a chain to a finished warm-up, and offer that to later chains."""
        self._journal.note(chain.name, {_WARM_UP: journal.chain})
        self._journal.note(_WARM_UP, {digest([start]): journal.chain})

    def _note(self, scope: str, more: Metadata) -> None:
        self._journal.note(scope, self._settings[scope] | self._fingerprints[scope] | more)

    def _require_match(self, of_run: Metadata) -> None:
        model, run = self._journal.metadata(_MODEL), self._journal.metadata(_RUN)
        stored = model | run
        for name, value in (self._settings[_MODEL] | self._settings[_RUN] | of_run).items():
            if stored.get(name, value) != value:
                raise self._refusal(f"a different {name} ({stored[name]}, and now {value})")
        if model.get("release") == self._release:
            for name, value in (self._fingerprints[_MODEL] | self._fingerprints[_RUN]).items():
                if stored.get(name, value) != value:
                    raise self._refusal(f"a different {name}")

    def _verify(self, evaluations: Iterable[tuple[bytes, float]]) -> None:
        """Data inside a Python function is invisible to any hash, so compute some values again."""
        noisy, began = self._journal.metadata(_MODEL).get("noisy"), time.perf_counter()
        for index, (point, stored) in enumerate(() if noisy == "yes" else evaluations):
            slow = time.perf_counter() - began > _VERIFYING_SECONDS
            if index and slow and math.isfinite(stored):
                continue
            state = np.frombuffer(point)
            fresh = self._target.log_likelihood(state)
            if agree(fresh, stored):
                continue
            # A run that was killed early may not yet have found out about noise.
            if noisy is None and not agree(fresh, self._target.log_likelihood(state)):
                self._journal.note(_MODEL, {"noisy": "yes"})
                return
            raise self._refusal(
                f"another likelihood or other data (at {self._target.layout.describe(state)} "
                f"it holds a log likelihood of {stored}, which is now {fresh})"
            )

    def _starts_vary(self) -> bool:
        layout = self._target.layout
        another = layout.flatten(layout.model.initial_point(random_seed=1))
        return not np.allclose(another, layout.default_values, rtol=1e-6, atol=1e-12)

    def _warn(self, message: str) -> None:
        warnings.warn(f"The checkpoint {self._journal.path} {message}", stacklevel=2)

    def _refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self._journal.path} comes from a run with {difference}. It was left "
            "as it is: restore that, or give checkpoint= a new path. Each step needs its own."
        )


def _run_metadata(chain: ChainIdentity, tune: int) -> Metadata:
    return {"random_seed": str(chain.entropy) if chain.seeded else "none", "tune": str(tune)}
