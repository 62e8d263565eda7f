"""Making linear algebra give NaN for a bad matrix, as PyTensor's Cholesky factor already does.

Numba raises instead, and a search meets matrices that have overflowed in models that are valid.
"""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.linalg.decomposition.eigen import Eig, Eigh
from pytensor.tensor.linalg.decomposition.svd import SVD
from pytensor.tensor.linalg.inverse import MatrixInverse, MatrixPinv
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.linalg.summary import Det, SLogDet

_NEED_FINITE = (Det, Eig, Eigh, Expm, MatrixPinv, SLogDet, SVD)
_HUGE = 1e300  # Beyond this, a norm may overflow.


@graph_rewriter
def _never_raise(graph: FunctionGraph) -> None:
    for node in graph.toposort():
        op = getattr(node.op, "core_op", node.op)
        if not isinstance(op, (MatrixInverse, *_NEED_FINITE)):
            continue
        matrix, *others = node.inputs
        if isinstance(op, MatrixInverse):  # It raises for a singular matrix too.
            results = [
                pt.linalg.solve(matrix, pt.eye(matrix.shape[-1], dtype=matrix.dtype), b_ndim=2)
            ]
        else:
            finite = (abs(matrix) < _HUGE).all()
            safe = node.op.make_node(pt.switch(finite, matrix, 0).astype(matrix.dtype), *others)
            results = [pt.switch(finite, output, np.nan) for output in safe.outputs]
        graph.replace_all(
            [(old, new.astype(old.dtype)) for old, new in zip(node.outputs, results, strict=True)]
        )


# After the rewrites that look for these operations, and before loops are fused.
LINEAR_ALGEBRA_REWRITE = (_never_raise, 48.2)
