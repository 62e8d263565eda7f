"""PyMC's step protocol."""

import os
import pickle
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np
import psutil
import pymc as pm
import pytensor
from pymc.step_methods.compound import BlockedStep, CompoundStep, StepMethodState
from pymc.util import get_random_generator
from pytensor.graph.basic import Variable
from rich.progress import TextColumn
from rich.table import Column

from pymc_mhext import pickling, stats
from pymc_mhext.arrays import Point
from pymc_mhext.chain import Chain
from pymc_mhext.evaluation.checkpoint import Checkpoint
from pymc_mhext.evaluation.journal import JournalWriter
from pymc_mhext.evaluation.ledger import Ledger
from pymc_mhext.evaluation.workers import Workers
from pymc_mhext.steps import naming
from pymc_mhext.steps.arguments import (
    choose_variables,
    is_by_variable,
    read_count,
    read_flag,
    read_path,
    unknown_keyword,
)
from pymc_mhext.steps.output import Output, Stats
from pymc_mhext.steps.plan import Plan, warn_of_costly_deterministics
from pymc_mhext.steps.run import Run
from pymc_mhext.steps.sequence import ChainSequence
from pymc_mhext.steps.start import is_default_start, start_chain
from pymc_mhext.target import Layout, Space, Target
from pymc_mhext.target.identity import density_sources
from pymc_mhext.target.variables import list_names

_TRACE_COPIES = 2  # PyMC holds each chain's statistics, and then stacks them.
_BOUND_TO_PROCESS = ("_plan", "_output", "_run", "_ledger", "_workers", "_checkpoint", "_sequence")
_checkpoints_in_line_up: list[Path | None] = []


class MetropolisHastings(BlockedStep):
    """Everything that the three steps share. A subclass reads its arguments and makes a plan."""

    kind: ClassVar[str]
    _state_class = StepMethodState

    def __new__(cls, vars: Any = None, *positional: Any, **options: Any) -> Any:
        if positional:
            raise TypeError(
                f"{cls.__name__} takes only `vars` by position. Put several variables in a list, "
                "and pass everything else by keyword."
            )
        if options.get("blocked") is None or read_flag("blocked", options["blocked"]):
            return object.__new__(cls)
        model = pm.modelcontext(options.get("model"))
        keyed = next((k for k, value in options.items() if is_by_variable(model, value)), "")
        variables, setting = choose_variables(model, vars, options.get(keyed))
        steps = []
        for variable in variables:
            own: dict[str, Any] = {"blocked": True}
            if keyed:
                own[keyed] = {variable: setting[variable]}
            if options.get("name"):
                own["name"] = f"{options['name']}_{variable.name}"
            if path := read_path(options.get("checkpoint")):
                own["checkpoint"] = f"{path}.{model.free_RVs.index(variable)}"
            steps.append(cls([variable], **options | own))
        return CompoundStep(steps)

    def __init__(
        self,
        model: pm.Model,
        variables: Sequence[Variable],
        space: Space,
        steps_per_draw: int | None,
        *,
        record: bool = False,
        jitter: bool = True,
        check: bool = True,
        name: str | None = None,
        executor: Executor | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        rng: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise unknown_keyword(type(self), next(iter(unknown)))
        # The kernel always compiles with Numba and jointly, so PyMC's last three change nothing.
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, not {executor!r}. For Dask, pass "
                "client.get_executor()."
            )
        # A nested model knows only its own part of the density.
        self.model, self._variables, self._space = model.root, list(variables), space
        self.vars = [self.model.rvs_to_values[variable] for variable in variables]
        self.name = naming.choose_name(self, name, self.kind, variables)
        self.rng, self.tune = get_random_generator(rng), True
        self._steps = (
            None if steps_per_draw is None else read_count("steps_per_draw", steps_per_draw)
        )
        self._record, self._jitter = read_flag("record", record), read_flag("jitter", jitter)
        self._check = read_flag("check", check)
        self._executor, self._process = executor, os.getpid()
        self._checkpoint_path = read_path(checkpoint)
        self._sources = [variable.name for variable in density_sources(self.model)]
        self._run: Run | None = None
        self._ledger: Ledger | None = None
        self._workers: Workers | None = None
        self._chain_setup: tuple[int, int, int] | None = None
        self._sequence: ChainSequence | None = None
        self._was_stale = False
        self._float = pytensor.config.floatX  # A spawned worker would have the default.

        self._compile(vet=True)
        self._shapes = [slot.shape for slot in self._plan.target.layout.value_slots]
        self.stats_dtypes_shapes = self._output.shapes
        self.stats_dtypes = [self._output.dtypes()]
        warn_of_costly_deterministics(self._plan.target)
        naming.hold_name(self)

    @abstractmethod
    def _make_plan(self, target: Target) -> Plan:
        """Choose the moves. Called again in a spawned process, and when the data changes."""

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Forget any earlier chain. PyMC calls this before each one."""
        super().setup_chain(rng, tune, draws)
        self._drop_run()
        self.tune, origin = bool(tune), self.rng.bit_generator.seed_seq
        try:
            if self._sequence is not None:
                self._sequence.begin_chain(origin)
            if self._executor is not None and os.getpid() != self._process:
                raise _executor_in_another_process()
            self._follow_model()
            self._require_memory(tune + draws)
            order = naming.join_line_up(self.name, origin)
            self._require_own_checkpoint(order)
        except BaseException as error:
            naming.end_line_up()
            self._fail(error)
        self._chain_setup = (tune, draws, order)

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        """Make one draw from ``point``."""
        run = self._run
        try:
            if run is None:
                run = self._begin_chain(point)
            elif run.expected and _as_bytes(point) == run.expected:
                for point, statistics, run.expected in run.ready:  # noqa: B020
                    return point, [statistics]
            point, statistics = run.draw(point)
        except BaseException as error:
            self._fail(error)
        return point, [statistics]

    def _fail(self, error: BaseException) -> NoReturn:
        self._drop_run()
        if not isinstance(error, Exception):
            raise error
        self._sequence = None
        if os.getpid() == self._process:
            raise error
        # PyMC sends a worker's error through a pipe, and loses one that does not pickle.
        error = pickling.portable(error, pickle.dumps)
        try:
            raise error
        finally:
            error.__context__ = None  # Once Dask is imported, this is pickled too.

    def _drop_run(self) -> None:
        run, ledger, self._run, self._ledger = self._run, self._ledger, None, None
        if self._sequence is not None and run is not None and run._to_go <= 0:
            self._sequence.end_chain()
        if ledger is not None:
            ledger.close()

    def _compile(self, vet: bool) -> None:
        """Make the plan. To ``vet`` it is to test the checkpoint and the proposal against it."""
        with pytensor.config.change_flags(floatX=self._float):
            target = Target(Layout(self.model, self._variables, self._space))
            plan, checkpoint = self._make_plan(target), None
        if self._checkpoint_path is not None:
            settings = {"step": type(self).__name__, "steps_per_draw": str(self._steps or "auto")}
            settings |= {"jitter": str(bool(self._jitter)), **plan.settings}
            checkpoint = Checkpoint(self._checkpoint_path, target, settings, plan.fingerprints)
            if vet:
                checkpoint.claim()
        if vet and self._check and plan.check is not None:
            self._workers = None
            try:
                plan.check(
                    self._open_ledger(target, checkpoint.open_pilot() if checkpoint else None)
                )
            finally:
                self._drop_run()
        rows = (self._steps or 1) * plan.sweep if self._record else 0
        self._output = Output(
            self.name, target.layout, plan.tallies, rows, plan.evidence(), plan.learns
        )
        self._plan, self._checkpoint, self._workers = plan, checkpoint, None

    def _begin_chain(self, point: Point) -> Run:
        if self._chain_setup is None:
            self.setup_chain(self.rng, 1000 * self.tune, 0)
        elif self._plan is None:  # PyMC's population samplers pickle a step after its setup.
            self._follow_model()
        assert self._chain_setup is not None
        naming.end_line_up()
        tune, draws, order = self._chain_setup
        self._output.order = order
        target, origin = self._plan.target, self.rng.bit_generator.seed_seq
        if set(point) != set(target.layout.default_point):
            raise ValueError(
                f"The step {self.name!r} belongs to a model of {list_names(self.model.free_RVs)}, "
                "which is not the one being sampled. With nested models, sample the outermost."
            )
        journal, seed, start = None, int(self.rng.integers(2**63)), target.layout.flatten(point)
        if self._checkpoint is not None:
            journal, seed, start = self._checkpoint.open_chain(origin, seed, tune, start)
        ledger = self._open_ledger(target, journal)
        chain = Chain(target, self._plan.tallies, np.random.SeedSequence(seed), ledger)
        start_chain(chain, start)
        if self._checkpoint is not None:
            self._checkpoint.note_chain(origin, seed, tune, start, chain.noisy)
        disperse = bool(self._jitter and tune and is_default_start(chain))
        self._run = Run(chain, self._output, self._plan.tuner(chain, tune, disperse), tune, draws)
        return self._run

    def _open_ledger(self, target: Target, journal: JournalWriter | None) -> Ledger | None:
        if self._executor is not None and self._workers is None:
            self._workers = Workers(self._executor, target.log_likelihood)
        if self._workers is not None or journal is not None or target.draws_noise:
            self._ledger = Ledger(target, self._workers, journal)
        return self._ledger

    def _follow_model(self) -> None:
        if [variable.name for variable in density_sources(self.model)] != self._sources:
            raise ValueError(
                f"The model has gained a variable or a Potential since the step {self.name!r} was "
                "built, which it would ignore. Build the step after the whole model."
            )
        if self._plan is None:  # The step has been pickled.
            self._compile(vet=self._was_stale)
        elif self._plan.is_stale():
            self._compile(vet=True)
        if [slot.shape for slot in self._plan.target.layout.value_slots] != self._shapes:
            raise ValueError(
                f"New data has changed the shape of a variable since the step {self.name!r} was "
                "built. Build the step again."
            )

    def _require_own_checkpoint(self, order: int) -> None:
        del _checkpoints_in_line_up[order:]
        if self._checkpoint_path is not None and self._checkpoint_path in _checkpoints_in_line_up:
            raise ValueError(
                f"Two steps have the checkpoint {self._checkpoint_path}. Give each its own path."
            )
        _checkpoints_in_line_up.append(self._checkpoint_path)

    def _require_memory(self, draws: int) -> None:
        chains = self._sequence.length if self._sequence else 2  # A worker is not told how many.
        size = self._output.bytes_per_draw * draws * chains * _TRACE_COPIES
        if self._record and size > (available := psutil.virtual_memory().available):
            raise ValueError(
                f"record=True would need {size / 1e9:,.1f} GB for {chains} chains of "
                f"{draws:,} draws, and {available / 1e9:,.1f} GB of memory is free. Record a "
                "shorter run, or lower steps_per_draw."
            )

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, Any]]:
        # PyMC calls this once in each `pm.sample`, bar or no bar: the only sign of a new run.
        self._drop_run()
        # New workers are sent the likelihood again, in case the data inside it has changed.
        self._sequence, self._workers = ChainSequence(n_chains), None
        naming.release_name(self)
        column = TextColumn(
            "{task.fields[acceptance]:0.2f}", table_column=Column("Acceptance", ratio=1)
        )
        return [column], {"acceptance": [0.0] * n_chains}

    def _make_progressbar_update_functions(self) -> tuple[Callable[[Stats], Stats]]:
        key, average, seen = stats.stat_name(self.name, stats.ACCEPTANCE), 0.0, 0

        def update(statistics: Stats) -> Stats:
            nonlocal average, seen
            if (acceptance := statistics[key]) >= 0:  # It is NaN when nothing was proposed.
                seen += seen < 1000
                average += (acceptance - average) / seen
            return {"acceptance": average}

        return (update,)

    def __reduce__(self) -> Any:
        if self._executor is not None:
            raise _executor_in_another_process()
        stale = self._was_stale if self._plan is None else self._plan.is_stale()
        state = vars(self) | dict.fromkeys(_BOUND_TO_PROCESS) | {"_was_stale": stale}
        pickling.send_functions_by_value(state)
        # The state is left to the caller's pickler, so that a model pickled beside it stays ours.
        return object.__new__, (type(self),), state

    def __copy__(self) -> Any:
        # PyMC's population samplers copy each step once for each chain.
        copy: Any = object.__new__(type(self))
        vars(copy).update(vars(self), _run=None, _ledger=None, _workers=None)
        copy._chain_setup = copy._sequence = None
        return copy


def _executor_in_another_process() -> ValueError:
    return ValueError(
        "An executor works only in the process that made it, but pm.sample runs chains in other "
        "processes when cores > 1. Pass pm.sample(cores=1): the executor's workers then share "
        "each chain's likelihood calls."
    )


def _as_bytes(point: Point) -> bytes | None:
    try:
        return b"".join(point.values())
    except TypeError:  # Another step has left a value that is not a contiguous array.
        return None
