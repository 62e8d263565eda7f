"""Holding a design matrix in the form that BLAS multiplies fastest."""

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.math import Dot


def is_tall_factor(graph: FunctionGraph, constant: Constant) -> bool:
    """Whether a matrix is best held by columns, which halves the time of a tall one's product."""
    multiplied = all(isinstance(node.op, Dot) for node, _ in graph.clients[constant])
    return multiplied and constant.data.shape[0] > constant.data.shape[1]


@node_rewriter([Dot])
def _cast_once(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Data of another type, such as indicators, would be converted in every call."""
    factors = [
        pt.constant(x.data.astype("float64"))
        if isinstance(x, Constant) and x.dtype != "float64"
        else x
        for x in node.inputs
    ]
    unchanged = factors == node.inputs or node.outputs[0].dtype != "float64"
    return None if unchanged else [node.op(*factors)]


# After the rewrites that make and merge products.
PRODUCT_REWRITE = (in2out(_cast_once, name="mhext_cast_once"), 48.3)
