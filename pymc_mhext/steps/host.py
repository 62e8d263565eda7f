"""Everything that the steps rely on in PyMC beyond its documented interface.

tests/test_host.py pins each of these behaviours, so that a release which changes one fails there.
"""

import logging
import os
import pickle
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pymc as pm
from pymc.stats import convergence
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.util import get_random_generator
from rich.progress import TextColumn
from rich.table import Column

from pymc_mhext import pickling, stats
from pymc_mhext.evaluation.checkpoint import ChainIdentity

type Stats = dict[str, Any]

# PyMC or ArviZ would rename, drop, log or misread a statistic of one of these names.
RESERVED_STATISTICS = frozenset(
    {"chain", "draw", "tune", "in_warmup", "warning", "lp", "model_logp", "diverging", "energy"}
    | {"acceptance_rate", "mean_tree_accept", "depth", "tree_size", "reached_max_treedepth"}
)
_UNSEEDED_ENTROPY = 2**96  # NumPy takes 128 bits from the system when it is given no seed.
_AVERAGED_DRAWS = 1000  # For the acceptance that the progress bar shows.


class HostedStep(BlockedStep):
    """A PyMC step that has array-valued statistics, and is told when a run begins."""

    name: str
    _state_class = StepMethodState

    def __init__(self, rng: Any) -> None:
        self.rng, self.tune = get_random_generator(rng), True
        self._process, self._messenger = os.getpid(), Messenger()

    @abstractmethod
    def _begin_run(self, chains: int) -> None:
        """``pm.sample`` has been called. Only the user's own process is told."""

    @property
    def _in_worker(self) -> bool:
        return os.getpid() != self._process

    def _declare_statistics(self, shapes: dict[str, tuple[Any, list[int]]]) -> None:
        self.stats_dtypes_shapes = shapes
        # The default trace reads only this older form, so an array's shape must be in its dtype.
        self.stats_dtypes = [{k: np.dtype((kind, tuple(s))) for k, (kind, s) in shapes.items()}]

    def _raise(self, error: BaseException) -> NoReturn:
        if not (isinstance(error, Exception) and self._in_worker):
            raise error
        # PyMC sends a worker's error through a pipe, and loses one that does not pickle.
        error = pickling.portable(error, pickle.dumps)
        try:
            raise error
        finally:
            error.__context__ = None  # Once Dask is imported, this is pickled too.

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, Any]]:
        # PyMC calls this once in each `pm.sample`, bar or no bar: the only sign of a new run.
        self._begin_run(n_chains)
        self._messenger.listen(self)
        column = TextColumn(
            "{task.fields[acceptance]:0.2f}", table_column=Column("Acceptance", ratio=1)
        )
        return [column], {"acceptance": [0.0] * n_chains}

    def _make_progressbar_update_functions(self) -> tuple[Callable[[Stats], Stats]]:
        key, average, seen = stats.stat_name(self.name, stats.ACCEPTANCE), 0.0, 0

        def update(statistics: Stats) -> Stats:
            nonlocal average, seen
            if (acceptance := statistics[key]) >= 0:  # It is NaN when nothing was proposed.
                seen += seen < _AVERAGED_DRAWS
                average += (acceptance - average) / seen
            return {"acceptance": average}

        return (update,)


class Message(NamedTuple):
    """Something to log. Of those on one topic, only the first in a run is shown."""

    text: str
    level: int
    topic: str | None = None


class Messenger(logging.Filter):
    """Carries a step's messages from any process to the user's log, and leaves out repeats.

    Statistics are the only way out of a worker. PyMC logs what they carry in the user's process,
    where this filter sees the messages of every chain.
    """

    def __init__(self) -> None:
        super().__init__()
        self._address = os.urandom(8)  # A worker's copy has the same.
        self._topics: set[str | None] = set()

    def attach(self, statistics: Stats, messages: list[Message]) -> Stats:
        """The same statistics, carrying these messages."""
        if not messages:
            return statistics
        parcel = _Parcel(" ".join(message.text for message in messages))
        parcel.address, parcel.messages = self._address, messages
        level = "warn" if any(m.level > logging.INFO for m in messages) else "info"
        result = _StatsWithWarning(statistics)
        kind = convergence.WarningType.BAD_ACCEPTANCE
        result.warning = convergence.SamplerWarning(kind, parcel, level)
        return result

    def listen(self, step: HostedStep) -> None:
        """Begin a run, in which every topic is new."""
        self._topics.clear()
        # It goes first, since an earlier copy of the step may still listen at this address.
        convergence.logger.removeFilter(self)
        convergence.logger.filters.insert(0, self)
        weakref.finalize(step, convergence.logger.removeFilter, self)

    def filter(self, record: logging.LogRecord) -> bool:
        if not (isinstance(record.msg, _Parcel) and record.msg.address == self._address):
            return True
        for text, level, topic in record.msg.messages:
            if topic is None or topic not in self._topics:
                self._topics.add(topic)
                convergence.logger.log(level, text)
        return False


class _Parcel(str):
    address: bytes
    messages: list[Message]


class _StatsWithWarning(dict):
    # PyMC looks for one with `get`. As a statistic it would cost time, and could not be saved.
    warning: convergence.SamplerWarning

    def get(self, key: str, default: Any = None) -> Any:
        return self.warning if key == "warning" else super().get(key, default)


def identify_chain(rng: np.random.Generator) -> ChainIdentity:
    """PyMC spawns each chain's generator from one root, and each step's from its chain's."""
    origin: Any = rng.bit_generator.seed_seq
    entropy = np.asarray(origin.entropy).tolist()
    seeded = not (isinstance(entropy, int) and entropy > _UNSEEDED_ENTROPY)
    return ChainIdentity(entropy, seeded, tuple(origin.spawn_key))


class ChainSequence:
    """The chains of one ``pm.sample`` call, if they take turns in this process.

    PyMC swallows a ``KeyboardInterrupt``, wherever it lands, and goes on to the next chain. So a
    chain that begins while the one before it is unfinished must be interrupted too.
    """

    def __init__(self, length: int) -> None:
        self.length, self.to_come, self._process = length, length, os.getpid()
        self._latest: ChainIdentity | None = None
        self._finished = True

    def admits(self, chain: ChainIdentity) -> bool:
        """Whether the chain is one of these, and not of a later run that is forked or by hand."""
        related = self._latest is None or self._latest.entropy == chain.entropy
        return bool(self.to_come and chain.key and related) and os.getpid() == self._process

    def begin_chain(self, chain: ChainIdentity) -> None:
        """Raise ``KeyboardInterrupt`` if the chain before was cut short."""
        self.to_come, self._latest = self.to_come - 1, chain
        if not self._finished:
            raise KeyboardInterrupt
        self._finished = False

    def end_chain(self) -> None:
        """The latest chain has made all its draws."""
        self._finished = True


class Roster:
    """The steps of one model. PyMC tells a step nothing of the others, so they meet here."""

    def __init__(self) -> None:
        # Those that have not yet been run.
        self.unused: weakref.WeakSet[HostedStep] = weakref.WeakSet()
        self._chain: Hashable = None
        self._set_up: dict[str, Path | None] = {}  # Names and checkpoints, since any step drew.
        self._statistics: set[str] = set()

    @classmethod
    def of(cls, model: pm.Model) -> Roster:
        if vars(model).get("_mhext_roster") is None:
            vars(model)["_mhext_roster"] = cls()
        return vars(model)["_mhext_roster"]

    def join(self, step: HostedStep, checkpoint: Path | None, chain: ChainIdentity) -> int:
        """A step's place among those of a chain. PyMC sets them up in the order they run."""
        name, shared = step.name, (str(chain.entropy), chain.key[:1])
        if len(chain.key) < 2 or shared != self._chain:
            self.close()
        if name in self._set_up:
            raise ValueError(
                f"Two steps are named {name!r}, which would mix their statistics. Give one of them "
                "another name=."
            )
        if checkpoint is not None and checkpoint in self._set_up.values():
            raise ValueError(f"Two steps have the checkpoint {checkpoint}. Give each its own path.")
        if twice := self._statistics.intersection(step.stats_dtypes_shapes):
            raise ValueError(f"Two steps store {min(twice)!r}. Keep it in one of them only.")
        self._statistics.update(step.stats_dtypes_shapes)
        self._chain, self._set_up[name] = shared, checkpoint
        return len(self._set_up) - 1

    def close(self) -> None:
        """The steps that are set up from now on belong to another chain."""
        self._set_up.clear()
        self._statistics.clear()

    def __reduce__(self) -> Any:
        return type(None), ()  # A pickled model must load where this package is not installed.
