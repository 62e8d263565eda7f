"""The tensors of ``keep=``, and which of them are by-products of a likelihood call."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, explicit_graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan

from pymc_mhext.arrays import Floats
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.indices import confine, require_in_range
from pymc_mhext.native.python_ops import python_ops
from pymc_mhext.target.density import Target, random_nodes
from pymc_mhext.target.identity import data_digest, digest, mutable_data
from pymc_mhext.target.layout import Layout, Slot, as_tensor, join
from pymc_mhext.target.likelihood import IDLE_RNG, Likelihood
from pymc_mhext.target.variables import list_names

type Shapes = dict[str, tuple[int, ...]]


class KeptTensors:
    """Expressions of a step's variables, to be stored with each draw.

    Those that need the likelihood's Python code, noise or loops are by-products: ``likelihood``
    returns them with its value. The rest are computed from each draw. Unless ``shapes`` is given,
    finding them may cost a call.
    """

    def __init__(self, target: Target, tensors: Mapping[str, Variable], shapes: Shapes | None):
        layout = target.layout
        graphs = {name: _of_state(layout, name, tensor) for name, tensor in tensors.items()}
        self.graphs = list(graphs.values())
        summands = list(target.log_likelihood.summands)
        confined = {name: confine(graph) for name, graph in graphs.items() if _is_costly(graph)}
        found = {name: _stage_of(name, graph, summands) for name, (graph, _) in confined.items()}
        stages = {name: stage for name, stage in found.items() if stage is not None}
        costly = {name: confined[name] for name in stages}
        self.shapes = shapes or _measure(target, graphs)
        self.dtypes = {name: graph.dtype for name, graph in graphs.items()}

        # A row holds the by-products, stage by stage, and then the rest.
        self._slots: dict[str, Slot] = {}
        self._size = 0
        for name in sorted(graphs, key=lambda name: stages.get(name, len(summands))):
            self._slots[name] = Slot(graphs[name], self._size, self.shapes[name])
            self._size += self._slots[name].size
        self.by_product_size = sum(self._slots[name].size for name in costly)

        written: list[list[Variable]] = [[] for _ in summands]
        for name in filter(costly.__contains__, self._slots):
            (graph, strays), stage = costly[name], stages[name]
            summands[stage] = require_in_range(summands[stage], strays)
            written[stage].append(self._flat(name, graph, pt.isfinite(summands[stage])))
        self.likelihood = target.log_likelihood
        if costly:
            outputs = [join(flat) if flat else None for flat in written]
            self.likelihood = Likelihood(layout.state, summands, outputs)
        rest = [
            self._flat(name, graphs[name], np.True_) for name in self._slots if name not in costly
        ]
        at = self.by_product_size
        self._rest = compile_graph(layout.state, writes=join(rest), at=at) if rest else None

    def values(self, states: Floats, by_products: Floats) -> dict[str, np.ndarray]:
        """Each tensor's value at each state, given the by-products there."""
        rows = np.empty((len(states), self._size))
        rows[:, : self.by_product_size] = by_products
        if self._rest is not None:
            self._rest.over_rows(states, rows, IDLE_RNG)
        return {n: slot.view(rows).astype(self.dtypes[n]) for n, slot in self._slots.items()}

    def digest(self) -> str:
        """A hash of the by-products' expressions and data, under which a checkpoint holds them."""
        graphs = [s.variable for s in self._slots.values() if s.start < self.by_product_size]
        constants = [v.data for v in ancestors(graphs) if isinstance(v, Constant)]
        text = pytensor.dprint(graphs, file="str")
        return digest([text, self.by_product_size, data_digest(mutable_data(graphs)), *constants])

    def _flat(self, name: str, graph: Variable, needed: Variable | np.bool_) -> Variable:
        """A solver that fails may return any shape, which matters only where it is ``needed``."""
        size, shape = self._slots[name].size, self.shapes[name]
        fits = pt.eq(graph.shape, np.array(shape, dtype="int64")).all() | ~needed
        padded = pt.concatenate([graph.ravel().astype("float64"), np.full(size, np.nan)])[:size]
        message = f"keep[{name!r}] must have the same shape at every draw, which was {shape}."
        return pt.specify_shape(CheckAndRaise(ValueError, message)(padded, fits), (size,))


def _of_state(layout: Layout, name: str, tensor: Variable) -> Variable:
    model = layout.model
    observed = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs}
    [graph] = graph_replace([tensor], observed, strict=False)
    reached = set(ancestors([graph], blockers=model.free_RVs))
    for variable in reached.intersection(layout.variables):
        if (transform := layout.transform(variable)) is not None:  # Its bounds may move it.
            moved = transform.backward(model.rvs_to_values[variable], *variable.owner.inputs)
            reached |= set(ancestors([moved], blockers=model.free_RVs))
    if others := [v for v in model.free_RVs if v in reached and v not in layout.variables]:
        raise ValueError(
            f"keep[{name!r}] depends on {list_names(others)}, which this step does not sample, so "
            "it would not match the draws. Keep a tensor of this step's variables alone."
        )
    graph = as_tensor(layout.substitute([graph])[0])
    if strangers := [v for v in explicit_graph_inputs([graph]) if v is not layout.state]:
        raise ValueError(
            f"keep[{name!r}] depends on {strangers[0]}, which is no random variable of the model."
        )
    return graph


def _is_costly(graph: Variable) -> bool:
    return _cannot_repeat(graph) or any(isinstance(v.owner_op, Scan) for v in ancestors([graph]))


def _cannot_repeat(graph: Variable) -> bool:
    return bool(python_ops([graph]) or random_nodes([graph]))


def _stage_of(name: str, graph: Variable, summands: Sequence[Variable]) -> int | None:
    """The summand that already does all the costly work of this expression."""
    for stage, summand in enumerate(summands):
        own, kept = rewrite_graph([summand, graph], include=("canonicalize", "merge"), clone=True)
        shared = {out for v in ancestors([own]) for out in (v.owner.outputs if v.owner else [v])}
        borrowed = {v: v.type() for v in ancestors([kept], blockers=shared) if v in shared}
        if kept in shared or not _is_costly(graph_replace(kept, borrowed, strict=False)):
            return stage
    if not _cannot_repeat(graph):
        return None  # A loop of its own.
    raise ValueError(
        f"keep[{name!r}] needs a call of Python code, or a random draw, that the likelihood does "
        "not make. Build it from the tensor that the likelihood uses, and in the same model. If it "
        "combines separate functions' results, keep each under its own name."
    )


def _measure(target: Target, graphs: dict[str, Variable]) -> Shapes:
    shapes = {name: graph.type.shape for name, graph in graphs.items()}
    if unknown := [name for name, shape in shapes.items() if None in shape]:
        layout = target.layout
        start = layout.states_from_values(layout.default_values[None])
        if not target.log_prior(start)[0] > -np.inf:
            raise ValueError(
                f"The shape of keep[{unknown[0]!r}] cannot be found at the model's default start, "
                "which has zero density. Declare it with pytensor.tensor.specify_shape."
            )
        outputs = [graphs[name].shape for name in unknown]
        measure = pytensor.function(
            [layout.state], outputs, mode="FAST_COMPILE", on_unused_input="ignore"
        )
        shapes |= {n: tuple(s.tolist()) for n, s in zip(unknown, measure(start[0]), strict=True)}
    return shapes
