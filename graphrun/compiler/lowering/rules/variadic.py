"""Sums and extremes of more inputs than a chain takes, as ensembles of models have."""

import operator

from graphrun.compiler.lowering.arrays import Array, apply, constant
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.kernels import formulas
from graphrun.ops import BoundOp

_FORMULAS: dict[str, formulas.Formula] = {
    "Sum": formulas.total,
    "Max": formulas.largest,
    "Min": formulas.smallest,
}
_INPUTS_IN_A_PASS = 8


@rule(*_FORMULAS, "Mean")
def variadic(result: Array, *others: Array, bound: BoundOp) -> Array:
    formula = _FORMULAS.get(bound.node.op, formulas.total)
    for start in range(0, len(others), _INPUTS_IN_A_PASS):
        result = apply(formula, result, *others[start : start + _INPUTS_IN_A_PASS])
    if bound.node.op == "Mean":
        return apply(operator.truediv, result, constant(1 + len(others), result.dtype))
    return result
