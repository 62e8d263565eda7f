"""What one step's chains share during one ``pm.sample`` call: the workers and the warm-up."""

from collections.abc import Hashable
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.evaluation.by_products import ByProducts
from pymc_mhext.evaluation.cache import EvaluationCache
from pymc_mhext.evaluation.checkpoint import ChainIdentity, Checkpoint
from pymc_mhext.evaluation.journal import JournalWriter
from pymc_mhext.evaluation.progress import Progress
from pymc_mhext.evaluation.workers import Workers
from pymc_mhext.kernel.state import Counter
from pymc_mhext.steps.host import ChainSequence
from pymc_mhext.steps.spec import SamplerSpec
from pymc_mhext.steps.start import start_chain

_WARM_UP_KEY = 2**32 - 1  # In the place of a chain's number, so that no chain shares its stream.


class ChainSetup(NamedTuple):
    """What PyMC tells a step before each chain."""

    identity: ChainIdentity
    tune: int
    draws: int
    order: int  # The step's place among those of the chain.
    jitter: bool  # Whether a default start may be moved.


class _WarmUp(NamedTuple):
    result: Any
    calls: int
    nans: int
    nan_example: Floats


class SamplingRun:
    """One step's part in a ``pm.sample`` call, within one process."""

    def __init__(self, name: str, chains: int, executor: Executor | None) -> None:
        self.sequence, self._executor = ChainSequence(chains), executor
        self._progress = Progress(name)
        self._spec: SamplerSpec | None = None
        self._workers: Workers | None = None
        self._by_products: ByProducts | None = None
        self._warm_ups: dict[Hashable, _WarmUp] = {}
        self._open: list[EvaluationCache] = []

    def begin_chain(
        self,
        spec: SamplerSpec,
        checkpoint: Checkpoint | None,
        setup: ChainSetup,
        seed: int,
        start: Floats,
    ) -> tuple[Chain, Any]:
        """A chain at its start, and the result of the warm-up, if the spec has one."""
        journal = None
        if checkpoint is not None:
            journal, seed, start = checkpoint.open_chain(setup.identity, seed, setup.tune, start)
        chain = self._started(spec, journal, seed, start, setup.jitter)
        if checkpoint is not None:
            checkpoint.note_chain(setup.identity, seed, setup.tune, start, chain.noisy)
        if spec.warm_up is None:
            return chain, None
        warm_up = self._warm_up(spec, checkpoint, setup, start, chain)
        # Each chain answers for the warm-up, whichever of them happened to run it.
        chain.counters[Counter.CALLS] += warm_up.calls
        chain.counters[Counter.NANS] += warm_up.nans
        chain.nan_example[:] = warm_up.nan_example
        chain.progress.follow(chain.counters)
        if not self.sequence.to_come:
            self._warm_ups.clear()
        return chain, warm_up.result

    def open_cache(
        self, spec: SamplerSpec, journal: JournalWriter | None
    ) -> EvaluationCache | None:
        """What answers a chain's likelihood calls, unless the kernel can make them itself."""
        likelihood = spec.target.log_likelihood if spec.kept is None else spec.kept.likelihood
        if spec is not self._spec:  # The first chain, or the data has changed since the last.
            self._spec, self._warm_ups = spec, {}
            self._by_products = ByProducts(likelihood) if likelihood.output_size else None
            if self._executor is not None:
                self._workers = Workers(self._executor, likelihood)
        uses = (self._workers, journal, self._by_products)
        if not any(uses):
            return None
        self._open.append(EvaluationCache(likelihood, *uses))
        return self._open[-1]

    def end_chain(self) -> None:
        """Stop the queued calls, and save those that have finished."""
        self._progress.rest()
        while self._open:
            self._open.pop().close()

    def _started(
        self, spec: SamplerSpec, journal: JournalWriter | None, seed: int, at: Floats, jitter: bool
    ) -> Chain:
        cache = self.open_cache(spec, journal)
        chain = Chain(spec.target, spec.tallies, np.random.SeedSequence(seed), cache)
        chain.progress = self._progress
        chain.progress.follow(chain.counters)
        with chain.progress.watching():
            start_chain(chain, at, jitter)
        return chain

    def _warm_up(
        self,
        spec: SamplerSpec,
        checkpoint: Checkpoint | None,
        setup: ChainSetup,
        start: Floats,
        by: Chain,
    ) -> _WarmUp:
        """It depends on the run's root seed, never on the chain, so each process finds the same."""
        assert spec.warm_up is not None
        root = np.random.SeedSequence(setup.identity.entropy, spawn_key=(_WARM_UP_KEY, setup.order))
        seed, journal = int(root.generate_state(1, np.uint64)[0]), None
        if checkpoint is not None:
            journal, seed = checkpoint.open_warm_up(setup.identity, seed, start)
        key = (start.tobytes(), journal and journal.chain)
        if key not in self._warm_ups:
            chain = self._started(spec, journal, seed, start, setup.jitter)
            with chain.progress.watching():
                result = spec.warm_up(chain, setup.tune)
            nans = int(chain.counters[Counter.NANS])
            self._warm_ups[key] = _WarmUp(result, chain.calls, nans, chain.nan_example.copy())
            if chain.cache is not None and by.cache is not None:
                self._open.pop().close()
                by.cache.stored += chain.cache.stored
                by.cache.computed += chain.cache.computed
        if checkpoint is not None and journal is not None:
            checkpoint.note_warm_up(setup.identity, journal, start)
        return self._warm_ups[key]
