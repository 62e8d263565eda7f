"""Deciding whether a checkpoint belongs to this run, and resuming its chains."""

import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.evaluation.journal import Journal, JournalWriter
from pymc_mhext.target import Target
from pymc_mhext.target.identity import model_digest

_STEP = "step"  # The scope of the facts that all chains share.
_POINTS_VERIFIED = 3
_UNSEEDED_ENTROPY = 2**96  # NumPy takes 128 bits from the system when it is given no seed.


class Checkpoint:
    """A journal that has been checked against a target and a step's settings.

    ``settings`` must match in every release. ``fingerprints`` are hashes that another release may
    compute differently, so they must match only when the releases do.
    """

    def __init__(
        self, path: Path, target: Target, settings: dict[str, str], fingerprints: dict[str, str]
    ) -> None:
        self._journal, self._target = Journal(path), target
        layout = target.layout
        shapes = ", ".join(f"{slot.name}{list(slot.shape)}" for slot in layout.value_slots)
        settings = {"variables": shapes, "space": layout.space, **settings}
        fingerprints = {"model or data": model_digest(layout.model), **fingerprints}
        packages = ("pymc-mhext", "pymc", "pytensor", "numpy")
        release = ", ".join(f"{package} {version(package)}" for package in packages)

        self.resumed = not self._journal.is_empty()
        if self.resumed:
            stored = self._journal.facts(_STEP)
            self._require(stored, settings)
            if stored["release"] == release:
                self._require(stored, fingerprints, show=False)
            self._verify(self._journal.spread(_POINTS_VERIFIED))
            if stored["release"] != release:
                warnings.warn(
                    f"The checkpoint {path} was written with {stored['release']}. Its values are "
                    "kept and used, but wherever this release's sampler takes another path, the "
                    "likelihood must be recomputed. Each chain will log how often that was.",
                    stacklevel=2,
                )
        self._journal.note(_STEP, {**settings, **fingerprints, "release": release})

    def open_chain(
        self, origin: np.random.SeedSequence, seed: int, tune: int, start: Floats
    ) -> tuple[JournalWriter, int, Floats]:
        """The journal, seed and start of the chain to which PyMC gave ``origin``."""
        chain = "chain " + ".".join(map(str, origin.spawn_key))
        unseeded = isinstance(origin.entropy, int) and origin.entropy > _UNSEEDED_ENTROPY
        facts = {"random_seed": "none" if unseeded else str(origin.entropy), "tune": str(tune)}
        writer = JournalWriter(self._journal, chain)
        evaluations = writer.stored()
        if not evaluations:
            self._journal.note(chain, {**facts, "seed": str(seed), "start": start.tobytes().hex()})
            return writer, seed, start
        stored = self._journal.facts(chain)
        self._require(stored, facts)
        stored_start = np.frombuffer(bytes.fromhex(stored["start"])).copy()
        own = slice(self._target.layout.value_size)
        if not (np.allclose(start[own], stored_start[own]) or (unseeded and self._starts_vary())):
            raise self._refusal("other initvals")
        # The step may have been built before the data inside a Python likelihood changed.
        self._verify([row for row in evaluations if np.isfinite(row[1])][-1:], quiet=True)
        stored_start[own.stop :] = start[own.stop :]
        return writer, int(stored["seed"]), stored_start

    def open_pilot(self) -> JournalWriter:
        """The journal of the run that checks a proposal's support."""
        return JournalWriter(self._journal, "pilot")

    def note_noise(self) -> None:
        """Remember that the stored values are random."""
        self._journal.note(_STEP, {"noisy": "yes"})

    def _starts_vary(self) -> bool:
        layout = self._target.layout
        another = layout.flatten(layout.model.initial_point(random_seed=1))
        return not np.array_equal(another, layout.default_values)

    def _require(self, stored: dict[str, str], wanted: dict[str, str], show: bool = True) -> None:
        for name, value in wanted.items():
            if stored.get(name, value) != value:
                detail = f" ({stored[name]}, and now {value})" if show else ""
                raise self._refusal(f"a different {name}{detail}")

    def _verify(self, evaluations: list[tuple[bytes, float]], quiet: bool = False) -> None:
        """Data inside a Python function is invisible to any hash, so compute some values again."""
        for point, stored in evaluations:
            state = np.frombuffer(point)
            fresh = self._target.log_likelihood(state)
            if agree(fresh, stored):
                continue
            if "noisy" not in self._journal.facts(_STEP):
                raise self._refusal(
                    f"another likelihood or other data (at {self._target.layout.describe(state)} "
                    f"it holds a log likelihood of {stored}, which is now {fresh})"
                )
            if not quiet:
                warnings.warn(
                    f"The likelihood is noisy, so the checkpoint {self._journal.path} could not be "
                    "verified against it. Resuming is right only if its code and data are the same.",
                    stacklevel=2,
                )
            return

    def _refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self._journal.path} comes from a run with {difference}. Restore "
            "that, or give checkpoint= a new path. Each step needs a path of its own."
        )


def agree(first: float, second: float) -> bool:
    """Whether two log densities differ by no more than rounding."""
    return bool(np.isclose(first, second, rtol=1e-11, atol=1e-9, equal_nan=True))
