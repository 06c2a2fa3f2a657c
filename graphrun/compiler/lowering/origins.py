"""Traces an array back through copies and scalings, to the array that it was made from.

Exporters repeat and scale a whole cache of keys for each token. A rule that reads the original
leaves those launches unused, and so they are dropped.
"""

import operator
from typing import Any

from graphrun.compiler.lowering.arrays import Array
from graphrun.compiler.lowering.strides import merged
from graphrun.ir.sizes import surely_equal
from graphrun.kernels.formulas import Chain, Term, identity

_PRODUCTS = [Chain((Term(operator.mul, order),)) for order in ((0, 1), (1, 0))]


def origin(matrices: Array, *, may_scale: bool) -> tuple[Array, list[Array]]:
    """The stack that `matrices` was copied or scaled from, and the scalar factors. Its outer axes
    may be split further."""
    factors: list[Array] = []
    while matrices.buffer.source is not None:
        made, formula, inputs = matrices.buffer.source
        source, *scalars = sorted(inputs, key=lambda each: surely_equal(each.size, 1))
        is_scaled = may_scale and formula in _PRODUCTS and len(scalars) == 1
        if not (formula is identity or (is_scaled and surely_equal(scalars[0].size, 1))):
            break
        if (earlier := _seen_in(source.broadcast_to(made.shape), made, matrices)) is None:
            break
        matrices, factors = earlier, [*factors, *(each.reshape(()) for each in scalars)]
    return matrices, factors


def _seen_in(source: Array, made: Array, view: Array) -> Array | None:
    """`view` of `made`, as a view of the `source` that has the same elements."""
    axes = list(zip(made.shape, made.strides, source.strides, strict=True))
    shape, strides = list[int](), list[int]()
    for at, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if (run := _run(size, stride, axes)) is None or (len(run) > 1 and at >= view.ndim - 2):
            return None
        shape += [each[0] for each in run]
        strides += [each[1][0] for each in run]
    is_plain = view.dtype == source.dtype and surely_equal(view.offset, 0)
    return source.view(tuple(shape), tuple(strides)) if is_plain else None


def _run(size: int, stride: int, axes: list[tuple[int, int, int]]) -> list[Any] | None:
    """The sizes and source strides of the axes that together make up one axis of a view."""
    sizes, steps, covered = list[int](), list[int](), 1
    unused = [axis for axis in axes if not surely_equal(axis[0], 1)]
    while not surely_equal(covered, size):
        found = [at for at, axis in enumerate(unused) if surely_equal(axis[1], stride * covered)]
        if not found:
            return None
        count, _, step = unused.pop(found[0])
        sizes, steps, covered = [count, *sizes], [step, *steps], covered * count
    return merged(sizes, [tuple(steps)], range(len(sizes))) or [(1, (0,))]
