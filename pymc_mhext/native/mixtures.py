"""Laying out a mixture's likelihood so that its inner loops run over the rows of data.

PyMC puts the components on the last axis, and a loop over two or three cannot use vector
instructions.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.special import LogSumExp
from scipy.special import logsumexp

from pymc_mhext.arrays import Floats
from pymc_mhext.native.cache import stamp
from pymc_mhext.native.vector_math import exp, log1p

_STAMP = stamp(__file__)
_ROWS_EACH = 10  # With fewer rows than this for each component, the order matters little.


class _LogSumExpFirst(Op):
    """Over the first axis. As one operation, it also lets the loops before it be fused."""

    __props__ = ()

    def make_node(self, terms: Variable) -> Apply:
        return Apply(self, [terms], [pt.tensor(dtype="float64", shape=terms.type.shape[1:])])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = logsumexp(inputs[0], axis=0)


@register_funcify_and_cache_key(_LogSumExpFirst)
def _compile(op: _LogSumExpFirst, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    def log_sum_exp(terms: Floats) -> Floats:
        count, rows = len(terms), terms.size // len(terms)
        flat = np.ascontiguousarray(terms).reshape((count, rows))
        top, rest = flat[0].copy(), np.zeros(rows)
        # The largest term so far is left out of the sum, which saves one exponential in each row.
        for k in range(1, count):
            column = flat[k]
            for i in range(rows):
                higher = column[i] > top[i]
                ratio = exp(-abs(column[i] - top[i]))
                ratio = 0.0 if (column[i] == top[i]) & (abs(top[i]) == np.inf) else ratio
                rest[i] = (rest[i] + 1.0) * ratio if higher else rest[i] + ratio
                top[i] = column[i] if higher else top[i]
        for i in range(rows):
            top[i] += log1p(rest[i])
        return top.reshape(terms.shape[1:])

    return numba_njit(log_sum_exp, fastmath=False), f"log_sum_exp_{_STAMP}"


@node_rewriter([LogSumExp])
def _put_components_first(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    [terms] = node.inputs
    shape = terms.type.shape
    if node.op.axis != (terms.ndim - 1,) or None in shape or terms.dtype != "float64":
        return None
    if shape[-1] < 2 or math.prod(shape[:-1]) < _ROWS_EACH * shape[-1]:
        return None

    @cache
    def turn(x: Variable) -> Variable:
        """Move the last axis first in the operands, since a view would keep the old loops."""
        by_row = any(length != 1 for length in x.type.shape[:-1])
        if by_row and isinstance(x.owner_op, Elemwise) and len(x.owner.outputs) == 1:
            return x.owner.op(*map(turn, x.owner.inputs))
        return pt.moveaxis(x, -1, 0)

    return [_LogSumExpFirst()(turn(terms))]


# After the rewrites that stabilise a sum of exponentials, and before it is inlined.
MIXTURE_REWRITE = (in2out(_put_components_first, name="mhext_components_first"), 1.8)
