"""What the ops share: their decorator, and the dtypes and axes of their operands."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from graphrun.importers.converter import rank_of
from graphrun.importers.keras.layers.merging import promoted
from graphrun.importers.keras.layers.table import Axis, as_tensor, layer, positive_axes
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS
from graphrun.ops.portable import shared_dtype

Axes = Axis | list[Axis] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


def keras_op(*names: str) -> Callable[[_Function], _Function]:
    """Add a function to the table, for the ops of these names in Keras 3."""
    return layer(*(f"ops.{name}" for name in names))


def op_name(node: SourceNode) -> str:
    """The op's name in Keras 3."""
    return node.op.removeprefix("ops.")


def as_floats(x: Var) -> Var:
    """Cast integers and bools to float32."""
    return x if x.dtype in FLOATS else x.astype(np.float32)


def same_dtype(b: Builder, *values: Any) -> list[Var]:
    """Give operands one dtype. A Python number takes a tensor's, unless only the number is real."""
    tensors = [as_tensor(b, value) for value in values]
    is_typed = [isinstance(value, Var | np.ndarray) for value in values]
    typed = [x for x, has_type in zip(tensors, is_typed, strict=True) if has_type]
    dtype = shared_dtype(promoted(typed or tensors)[0], bools=True)
    if dtype not in FLOATS and (dtype == np.bool_ or any(x.dtype in FLOATS for x in tensors)):
        return promoted(tensors)
    return [
        x.astype(dtype)
        if has_type or x.constant is None
        else b.constant(np.asarray(value).astype(dtype))
        for x, value, has_type in zip(tensors, values, is_typed, strict=True)
    ]


def axes_of(x: Var, axis: int | list[int] | None) -> list[int]:
    """These axes, counted from 0. None stands for all."""
    return list(range(rank_of(x))) if axis is None else positive_axes(axis, rank_of(x))
