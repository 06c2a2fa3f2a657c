"""Reductions and running sums."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrun.gradients.registry import rule
from graphrun.gradients.tensors import nonzero
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import cast_like


@dataclass(frozen=True)
class AxisReducer:
    """Reduces over the axes that a node does, and keeps them."""

    b: Builder
    axes: Var | None
    noop_with_empty_axes: int

    def __call__(self, x: Var, op: str = "ReduceSum") -> Var:
        return self.b.emit(op, x, self.axes, noop_with_empty_axes=self.noop_with_empty_axes or None)


# Its `g` and `y` have the reduced axes, and so broadcast with `x`.
ReductionGradient = Callable[[Builder, Var, Var, Var, AxisReducer], Var]


def _mean(b: Builder, g: Var, y: Var, x: Var, reduce: AxisReducer) -> Var:
    """The count may be too large for a narrow float, where its reciprocal is not."""
    count = b.Size(x) / b.Max(b.Size(y), 1)
    return b.Expand(g * cast_like(b, 1 / count.astype(np.float64), g), b.Shape(x))


def _extreme(b: Builder, g: Var, y: Var, x: Var, reduce: AxisReducer) -> Var:
    """Elements that tie share the gradient equally."""
    wins = cast_like(b, b.Equal(x, y), g)
    return wins * (g / reduce(wins))


def _product(b: Builder, g: Var, y: Var, x: Var, reduce: AxisReducer) -> Var:
    """The product of the other elements, which is `y / x` only where none is 0."""
    is_zero = b.Equal(x, 0)
    flags, zeros, rest = cast_like(b, is_zero, g), b.Where(is_zero, x, 0), nonzero(b, x)
    other_zeros = reduce(flags) - flags
    # A single other 0 stays a factor, for the sake of the second derivative.
    factor = b.Where(b.Equal(other_zeros, 1), reduce(zeros) - zeros, 0)
    return g * reduce(rest, "ReduceProd") / rest * b.Where(b.Equal(other_zeros, 0), 1, factor)


_FORMULAS: dict[str, ReductionGradient] = {
    "ReduceSum": lambda b, g, y, x, _: b.Expand(g, b.Shape(x)),
    "ReduceMean": _mean,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceProd": _product,
    "ReduceSumSquare": lambda b, g, y, x, _: 2 * g * x,
    "ReduceL1": lambda b, g, y, x, _: g * b.Sign(x),
    "ReduceL2": lambda b, g, y, x, _: g / nonzero(b, y) * x,
    "ReduceLogSum": lambda b, g, y, x, reduce: b.Expand(g / reduce(x), b.Shape(x)),
    "ReduceLogSumExp": lambda b, g, y, x, _: g * b.Exp(x - y),
}


def _register(name: str, formula: ReductionGradient) -> None:
    @rule(name)
    def reduction(
        b: Builder,
        g: Var,
        y: Var,
        x: Var,
        axes: Var | None = None,
        *,
        keepdims: int,
        noop_with_empty_axes: int = 0,
    ) -> Var:
        if axes is not None and axes.shape == (0,):
            axes = None
        if axes is not None and not keepdims:
            g, y = b.Unsqueeze(g, axes), b.Unsqueeze(y, axes)
        return formula(b, g, y, x, AxisReducer(b, axes, noop_with_empty_axes))


for _name, _formula in _FORMULAS.items():
    _register(_name, _formula)


@rule("CumSum")
def cumulative_sum(
    b: Builder, g: Var, y: Var, x: Var, axis: Var, *, reverse: int, **rest: Any
) -> Var:
    return b.CumSum(g, axis, reverse=not reverse, **rest)
