"""The model's log density, compiled in stages so that nothing runs where it must not."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.simulator import SimulatorRV
from pymc.logprob.basic import conditional_logp
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_mhext.arrays import Floats
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.indices import Stray, confine, require_in_range
from pymc_mhext.native.python_ops import python_ops
from pymc_mhext.native.routine import Routine, addresses
from pymc_mhext.target.gradient import compile_gradient
from pymc_mhext.target.identity import density_sources, mutable_data
from pymc_mhext.target.layout import Layout, Slot, as_tensor
from pymc_mhext.target.likelihood import Likelihood, run_stages
from pymc_mhext.target.point_masses import require_no_point_masses
from pymc_mhext.target.variables import is_integer


@dataclass
class Term:
    """One summand of the log density, as an expression of the state."""

    name: str
    logp: Variable
    python: set[Op] = field(default_factory=set)
    strays: list[Stray] = field(default_factory=list)
    plain: Variable | None = None  # Before its indices were confined. None for a mere guard.


class Target:
    """The log density of the state, on the own scale of the variables that the step moves.

    The stages are, in order: the priors, with those that depend on an integer after that integer's
    own; the compiled likelihood; and each piece of Python code. A stage runs only if all before it
    are positive. The first also returns the log Jacobian from the state to the natural scale.
    """

    # By how much a warm-up should cut what it spends freely, since each call does the work of many.
    thrift = 1.0

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        require_no_point_masses(layout)
        priors, likelihood, python = _plan_stages(layout)
        self._plan = [*priors, *likelihood, *python]
        jacobians = [layout.log_jacobian(variable) for variable in layout.variables]
        log_jacobian = pt.add(0.0, *(j for j in jacobians if j is not None))
        # All that the density in the state's own space adds up, by the name of each source.
        named = [(term.name, term.plain) for terms in self._plan for term in terms]
        named += zip([variable.name for variable in layout.variables], jacobians, strict=True)
        self.summands = [(name, graph) for name, graph in named if graph is not None]
        self.calls_python = bool(python)
        # What follows these stages is "the likelihood": one more stage, unless there is none.
        self.first_costly = len(priors) + (len(likelihood) if python else 0)
        totals = _stage_totals(self._plan)
        self._cheap = [
            compile_graph(layout.state, returns=[total, *([] if i else [log_jacobian])])
            for i, total in enumerate(totals[: self.first_costly])
        ]
        self.log_likelihood = Likelihood(layout.state, totals[self.first_costly :])
        self.stages = addresses([*self._cheap, *self.log_likelihood.routines])
        self.data_size = sum(
            stage.data_size for stage in (*self._cheap, *self.log_likelihood.parts)
        )
        self.python_ops = {op for terms in python for term in terms for op in term.python}
        self.draws_noise = bool(random_nodes([t.logp for terms in self._plan for t in terms]))
        # A CustomDist's logp or a transform may hold data that the model's own graph does not.
        graphs = [term.logp for terms in self._plan for term in terms]
        self.data = mutable_data([*density_sources(layout.model), *graphs, log_jacobian])
        self._log_jacobian = log_jacobian
        self._gradients: dict[tuple[Slot, ...], Routine] = {}

    def gradient(self, slots: Sequence[Slot]) -> Routine:
        """Writes the gradient of the log density in the state's own space, for these variables."""
        if tuple(slots) not in self._gradients:
            terms = [(term.name, term.logp) for terms in self._plan for term in terms]
            terms.append(("the transforms", self._log_jacobian))
            self._gradients[tuple(slots)] = compile_gradient(terms, self.stages, slots, self.layout)
        return self._gradients[tuple(slots)]

    def log_prior(self, states: Floats) -> Floats:
        """The log density of each row in the state's own space, without the likelihood."""
        out = run_stages(self.stages[: self.first_costly], states)
        return out[:, 0] + out[:, 1]

    def blame(self, state: Floats) -> str:
        """Name what makes the density at a state zero or undefined."""
        states, rng = state[None].copy(), np.random.default_rng(0)

        def value(routine: Routine) -> float:
            return routine.over_rows(states, states, rng)[0, 0]

        stages = [*self._cheap, *self.log_likelihood.parts]
        for terms, stage in zip(self._plan, stages, strict=True):
            for term in [] if np.isfinite(value(stage)) else terms:
                logp = value(compile_graph(self.layout.state, returns=[term.logp]))
                if not np.isfinite(logp):
                    return f"the log density of {term.name!r} is {logp}"
        for slot in self.layout.value_slots:
            if not np.isfinite(slot.view(self.layout.values_from_states(states))).all():
                return f"{slot.name!r} is not finite"
        return "the log density is not finite"


def _plan_stages(layout: Layout) -> tuple[list[list[Term]], list[list[Term]], list[list[Term]]]:
    """Group the terms into stages: of priors, of compiled likelihood, and of Python code."""
    model = layout.model
    stand_ins = {variable: variable.type() for variable in model.free_RVs}
    raw = _raw_terms(layout, stand_ins)
    at_state = graph_replace(
        list(raw.values()), {stand_ins[v]: layout.natural[v] for v in stand_ins}, strict=False
    )
    priors: dict[int, list[Term]] = {0: []}
    constraints, likelihood, python = [], [], []
    depths: dict[Variable, int] = {}
    integers = list(filter(is_integer, model.free_RVs))

    for (source, graph), logp in zip(raw.items(), at_state, strict=True):
        used = set(ancestors([graph]))
        parents = [v for v, stand_in in stand_ins.items() if stand_in in used and v is not source]
        # An integer also counts if it sets a parent's bounds.
        reached = set(ancestors([logp]))
        integer_parents = [v for v in integers if layout.natural[v] in reached and v is not source]
        confined, strays = confine(logp, f" in the density of {source.name!r}")
        term = Term(source.name, confined, python_ops([confined]), strays, plain=logp)
        if term.python:
            if _depends_on_step(layout, [*parents, source]):
                python.append(term)
        elif source in stand_ins:
            depths[source] = max((depths.get(v, 0) + 1 for v in integer_parents), default=0)
            priors.setdefault(depths[source], []).append(term)
        elif source in model.potentials and integer_parents:
            constraints.append([term])  # It may be what keeps an index in range.
        else:
            likelihood.append(term)

    for slot in layout.slots:
        if (holds := layout.constraint(slot)) is not None:
            priors[0].append(Term(slot.name, pt.switch(holds, 0.0, -np.inf)))
    for variable in model.free_RVs:
        # The other variables stay in PyMC's space, where their Jacobians may depend on ours.
        if (
            variable not in layout.variables
            and (extra := layout.log_jacobian(variable)) is not None
        ):
            priors[0].append(Term(variable.name, extra, plain=extra))
    compiled = [*constraints, *([likelihood] if likelihood else [])]
    return [priors[depth] for depth in sorted(priors)], compiled, _share_calls(python)


def _raw_terms(layout: Layout, stand_ins: dict[Variable, Variable]) -> dict[Variable, Variable]:
    """The log density of each prior, potential and observation, with no transforms."""
    model = layout.model
    for observed in model.observed_RVs:
        if isinstance(observed.owner.op, MinibatchRandomVariable):
            raise ValueError(
                f"{observed.name!r} is a minibatch, whose likelihood is a biased estimate that "
                "Metropolis-Hastings cannot correct. Give it all the data, with no total_size."
            )
    values = stand_ins | {v: model.rvs_to_values[v] for v in model.observed_RVs}
    logps = derive_logps(values)
    free = len(stand_ins)
    sources = [*model.free_RVs, *model.potentials, *model.observed_RVs]
    graphs = graph_replace([*logps[:free], *model.potentials, *logps[free:]], values, strict=False)
    terms = {s: as_tensor(graph).sum() for s, graph in zip(sources, graphs, strict=True)}
    for source in model.basic_RVs:
        # PyMC refuses these too. Left alone, they would be averaged over as noise.
        if any(not isinstance(v.owner.op, SimulatorRV) for v in random_nodes([terms[source]])):
            raise ValueError(
                f"The density of {source.name!r} depends on a random variable that is not in the "
                "model. Look for a Minibatch, a .dist(), or a variable of another model."
            )
    return terms


def derive_logps(values: dict[Variable, Variable]) -> list[Variable]:
    """The log density of each random expression at its value, given the values of the others."""
    plain = all(map(_has_own_logp, values)) and all(
        v in values or isinstance(v.type, RandomType) for v in random_nodes(list(values))
    )
    # PyMC's slow search for measurable expressions has nothing to find among plain distributions.
    rewriter = MergeOptimizer() if plain else None
    return list(conditional_logp(values, warn_rvs=False, ir_rewriter=rewriter).values())


def _has_own_logp(variable: Variable) -> bool:
    op = variable.owner_op
    symbolic = isinstance(op, SymbolicRandomVariable) and not op.inline_logprob
    return symbolic or isinstance(op, RandomVariable)


def random_nodes(graphs: list[Variable]) -> list[Variable]:
    """The random draws that these expressions make."""
    drawing = (RandomVariable, SymbolicRandomVariable)
    return [v for v in ancestors(graphs) if v.owner and isinstance(v.owner.op, drawing)]


def _depends_on_step(layout: Layout, variables: list[Variable]) -> bool:
    # A parent counts when it sets a transformed variable's bounds, and so moves that variable.
    moved = [v for v in variables if v in layout.natural and layout.transform(v) is not None]
    return not set(layout.variables).isdisjoint([*variables, *ancestors(moved)])


def _share_calls(terms: list[Term]) -> list[list[Term]]:
    """One stage for each term, except that terms which need the same Python call share one."""
    stages: list[list[Term]] = []
    for term in terms:
        sharing = [s for s in stages if any(other.python & term.python for other in s)]
        for stage in sharing[1:]:
            stages.remove(stage)
            sharing[0] += stage
        if sharing:
            sharing[0].append(term)
        else:
            stages.append([term])
    return stages


def _stage_totals(stages: list[list[Term]]) -> list[Variable]:
    """Any term may rule out a stray index, so it is an error only if the last stage is positive."""
    # An index in a term with Python code is judged on the spot, which spares a second call.
    strays = [[s for term in terms if term.python for s in term.strays] for terms in stages]
    strays[-1] += [s for terms in stages for term in terms if not term.python for s in term.strays]
    return [require_in_range(_total(t), s) for t, s in zip(stages, strays, strict=True)]


def _total(terms: list[Term]) -> Variable:
    """The sum, in which a zero density outweighs a NaN: such a point is just out of bounds."""
    logps = [term.logp.astype("float64") for term in terms]
    if len(logps) < 2:
        return logps[0] if logps else pt.constant(0.0)
    impossible = pt.eq(logps[0], -np.inf)
    for logp in logps[1:]:
        impossible |= pt.eq(logp, -np.inf)
    return pt.switch(impossible, -np.inf, pt.add(*logps))
