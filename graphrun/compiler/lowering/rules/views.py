"""Ops whose results are views of their input."""

from typing import Any

from graphrun.compiler.lowering.arrays import Array, constant
from graphrun.compiler.lowering.launches import FLOAT, needs
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.ir import Tensor
from graphrun.ir.dtypes import is_plain
from graphrun.limits import reserve
from graphrun.ops import BoundOp
from graphrun.ops.shape import expanded

_VIEW_OPS = "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"
# These cost nothing, so they are not folded where their inputs are constants.
FREE_OPS = frozenset({*_VIEW_OPS, "Split", "Identity", "Expand", "ConstantOfShape"})


@rule("Identity", takes_objects=True)
def identity(x: Any) -> Any:
    return x


@rule(*_VIEW_OPS, "DepthToSpace", "SpaceToDepth", outputs=None)
def view(x: Array, *parameters: Array | None, bound: BoundOp, **_: Any) -> tuple[Any, ...]:
    """Call the NumPy op on our array, which works as it only reshapes, transposes and slices."""
    return bound.compute([x, *[each and each.elements for each in parameters]])


@rule("Expand")
def expand(x: Array, shape: Array) -> Array:
    dims = expanded(x, shape.elements)
    reserve(dims, x.dtype.itemsize)
    return x.broadcast_to(dims)


@rule("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Tensor | None) -> Array:
    filler = constant(0, FLOAT) if value is None else constant(value)
    needs(is_plain(filler.dtype))
    return expand(filler.reshape(()), shape)
