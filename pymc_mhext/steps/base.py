"""What the three steps share: their options, their compiled form, and the life of a chain."""

import gc
import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import psutil
import pymc as pm
import pytensor
from pymc.step_methods import CompoundStep
from pytensor.graph.basic import Variable

from pymc_mhext import pickling
from pymc_mhext.arrays import Point
from pymc_mhext.evaluation.checkpoint import Checkpoint
from pymc_mhext.steps.arguments import (
    choose_name,
    choose_variables,
    is_by_variable,
    read_count,
    read_flag,
    read_keep,
    read_path,
    unknown_keyword,
)
from pymc_mhext.steps.draw_buffer import DrawBuffer
from pymc_mhext.steps.host import HostedStep, Messenger, Roster, Stats, identify_chain
from pymc_mhext.steps.output import Output
from pymc_mhext.steps.sampling_run import ChainSetup, SamplingRun
from pymc_mhext.steps.spec import SamplerSpec, warn_of_costly_deterministics
from pymc_mhext.steps.start import is_default_start
from pymc_mhext.target import Layout, Space, Target
from pymc_mhext.target.identity import density_sources
from pymc_mhext.target.kept import KeptTensors, Shapes
from pymc_mhext.target.variables import list_names

_TRACE_COPIES = 2  # PyMC holds each chain's statistics, and then stacks them.
_BOUND_TO_PROCESS = ("_spec", "_output", "_checkpoint", "_run", "_draws")


class MetropolisHastings(HostedStep):
    """Everything that the three steps share. A subclass reads its arguments and makes a spec."""

    kind: ClassVar[str]

    def __new__(cls, vars: Any = None, *positional: Any, **options: Any) -> Any:
        if positional:
            raise TypeError(
                f"{cls.__name__} takes only `vars` by position. Put several variables in a list, "
                "and pass everything else by keyword."
            )
        if options.get("blocked") is None or read_flag("blocked", options["blocked"]):
            return object.__new__(cls)
        if options.get("keep"):
            raise ValueError("keep needs one step for all that a tensor depends on: blocked=True.")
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
        keep: Mapping[str, Variable | str] | None = None,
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
        super().__init__(rng)
        # A nested model knows only its own part of the density.
        self.model, self._variables, self._space = model.root, list(variables), space
        self.vars = [self.model.rvs_to_values[variable] for variable in variables]
        roster = Roster.of(self.model)
        self.name = choose_name(name, self.kind, variables, {step.name for step in roster.unused})
        self._steps = (
            None if steps_per_draw is None else read_count("steps_per_draw", steps_per_draw)
        )
        self._record, self._jitter = read_flag("record", record), read_flag("jitter", jitter)
        self._check = read_flag("check", check)
        self._executor = executor
        self._checkpoint_path = read_path(checkpoint)
        self._keep = read_keep(keep, self.model)
        self._kept_shapes: Shapes | None = None
        self._sources = [variable.name for variable in density_sources(self.model)]
        self._run: SamplingRun | None = None
        self._setup: ChainSetup | None = None
        self._draws: DrawBuffer | None = None  # Of the chain that is under way.
        self._was_stale = False
        self._float = pytensor.config.floatX  # A spawned worker would have the default.

        self._compile(validate=True)
        self._shapes = self._present_shapes()
        self._declare_statistics(self._output.shapes)
        warn_of_costly_deterministics(self._spec.target)
        roster.unused.add(self)

    @abstractmethod
    def _make_spec(self, target: Target) -> SamplerSpec:
        """Choose the moves. Called again in a spawned process, and when the data changes."""

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Forget any earlier chain. PyMC calls this before each one."""
        super().setup_chain(rng, tune, draws)
        self._end_chain()
        self.tune, identity, roster = bool(tune), identify_chain(self.rng), Roster.of(self.model)
        if self._run is None or not self._run.sequence.admits(identity):
            self._run = SamplingRun(self.name, 1, self._executor)  # In a worker, or driven by hand.
        try:
            self._run.sequence.begin_chain(identity)
            if self._executor is not None and self._in_worker:
                raise _executor_in_another_process()
            self._follow_model()
            # A worker is not told how many chains there are.
            self._require_memory(tune + draws, max(self._run.sequence.length, 2 * self._in_worker))
            order = roster.join(self, self._checkpoint_path, identity)
        except BaseException as error:
            roster.close()
            self._fail(error)
        self._setup = ChainSetup(identity, tune, draws, order, bool(self._jitter and tune))

    def step(self, point: Point) -> tuple[Point, list[Stats]]:
        """Make one draw from ``point``."""
        try:
            point, statistics = (self._draws or self._begin_chain(point)).next(point)
        except BaseException as error:
            self._fail(error)
        return point, [statistics]

    def _begin_run(self, chains: int) -> None:
        self._end_chain()
        self._run = SamplingRun(self.name, chains, self._executor)
        # A later step may now have this one's name, as when a notebook cell is run again.
        Roster.of(self.model).unused.discard(self)

    def _begin_chain(self, point: Point) -> DrawBuffer:
        if self._setup is None:
            self.setup_chain(self.rng, 1000 * self.tune, 0)
        elif self._spec is None:  # PyMC's population samplers pickle a step after its setup.
            self._follow_model()
        assert self._setup is not None
        Roster.of(self.model).close()
        spec, layout, (_, tune, draws, order, jitter) = (
            self._spec,
            self._spec.target.layout,
            self._setup,
        )
        if set(point) != set(layout.default_point):
            raise ValueError(
                f"The step {self.name!r} belongs to a model of {list_names(self.model.free_RVs)}, "
                "which is not the one being sampled. With nested models, sample the outermost."
            )
        self._run = self._run or SamplingRun(self.name, 1, self._executor)
        seed, start = int(self.rng.integers(2**63)), layout.flatten(point)
        chain, warmed = self._run.begin_chain(spec, self._checkpoint, self._setup, seed, start)
        disperse = jitter and is_default_start(chain)
        self._output.order = order
        tuner = spec.tuner(chain, tune, disperse, warmed)
        self._draws = DrawBuffer(
            chain, tuner, tune, draws, self._output, spec.data, self._messenger
        )
        return self._draws

    def _end_chain(self) -> None:
        draws, self._draws = self._draws, None
        if self._run is not None:
            if draws is not None and draws.finished:
                self._run.sequence.end_chain()
            self._run.end_chain()

    def _fail(self, error: BaseException) -> NoReturn:
        self._end_chain()
        if isinstance(error, Exception):  # After Ctrl-C, the run must still stop its later chains.
            self._run = None
        self._raise(error)

    def _compile(self, validate: bool) -> None:
        """Make the spec, and if asked, test the checkpoint and the proposal against it."""
        # By default each new node of a graph records the call stack, which is slow.
        with pytensor.config.change_flags(floatX=self._float, traceback__limit=0), _no_collection():
            target = Target(Layout(self.model, self._variables, self._space))
            spec, checkpoint = self._make_spec(target), None
            if self._keep:  # Measuring costs a call, so a worker is told the shapes.
                kept = KeptTensors(target, self._keep, None if validate else self._kept_shapes)
                spec, self._kept_shapes = replace(spec, kept=kept), kept.shapes
        if self._checkpoint_path is not None:
            settings = {"step": type(self).__name__, "steps_per_draw": str(self._steps or "auto")}
            settings |= {"jitter": str(self._jitter), **spec.settings}
            keep = spec.kept.digest() if spec.kept else ""
            checkpoint = Checkpoint(
                self._checkpoint_path, target, settings, spec.fingerprints, keep
            )
            if validate:
                checkpoint.claim()
        if validate and self._check and spec.check is not None:
            pilot = SamplingRun(self.name, 1, self._executor)
            try:
                spec.check(pilot.open_cache(spec, checkpoint.open_pilot() if checkpoint else None))
            finally:
                pilot.end_chain()
        rows = (self._steps or 1) * spec.sweep if self._record else 0
        self._output = Output(self.name, spec, rows)
        self._spec, self._checkpoint = spec, checkpoint

    def _follow_model(self) -> None:
        if [variable.name for variable in density_sources(self.model)] != self._sources:
            raise ValueError(
                f"The model has gained a variable or a Potential since the step {self.name!r} was "
                "built, which it would ignore. Build the step after the whole model."
            )
        if self._spec is None:  # The step has been pickled.
            self._compile(validate=self._was_stale)
        elif self._spec.data.changed():
            self._compile(validate=True)
        if self._present_shapes() != self._shapes:
            raise ValueError(
                f"New data has changed the shape of a variable since the step {self.name!r} was "
                "built. Build the step again."
            )

    def _present_shapes(self) -> Any:
        return [slot.shape for slot in self._spec.target.layout.value_slots], self._kept_shapes

    def _require_memory(self, draws: int, chains: int) -> None:
        size = self._output.bytes_per_draw * draws * chains * _TRACE_COPIES
        if (self._record or self._keep) and size > (available := psutil.virtual_memory().available):
            option, cure = "keep", "keep smaller tensors"
            if self._record:
                option, cure = "record=True", "lower steps_per_draw"
            raise ValueError(
                f"{option} would need {size / 1e9:,.1f} GB for {chains} chains of {draws:,} draws, "
                f"and {available / 1e9:,.1f} GB of memory is free. Make a shorter run, or {cure}."
            )

    def __reduce__(self) -> Any:
        if self._executor is not None:
            raise _executor_in_another_process()
        stale = self._was_stale if self._spec is None else bool(self._spec.data.changed())
        state = vars(self) | dict.fromkeys(_BOUND_TO_PROCESS) | {"_was_stale": stale}
        pickling.send_functions_by_value(state)
        # The state is left to the caller's pickler, so that a model pickled beside it stays ours.
        return object.__new__, (type(self),), state

    def __copy__(self) -> Any:
        # PyMC's population samplers copy each step once for each chain.
        copy: Any = object.__new__(type(self))
        vars(copy).update(vars(self), _run=None, _setup=None, _draws=None, _messenger=Messenger())
        return copy


def _executor_in_another_process() -> ValueError:
    return ValueError(
        "An executor works only in the process that made it, but pm.sample runs chains in other "
        "processes when cores > 1. Pass pm.sample(cores=1): the executor's workers then share "
        "each chain's likelihood calls."
    )


@contextmanager
def _no_collection() -> Iterator[None]:
    """Short-lived graphs would set off a full collection, which takes longer than building them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
