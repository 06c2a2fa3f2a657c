"""Checks on a layer's weights, biases and states, and the precision that it computes in."""

import math
from collections.abc import Sequence

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.ir import Tensor
from graphrun.ir.dtypes import FLOATS, DType, dtype_name, dtype_of_code

# A running float32 sum of more terms than this loses digits that matter.
_LONG_SUM = 1024


def accurate_sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Sum along `axes`, which keep size 1, with an error that does not grow with their length.

    NumPy sums pairwise only along adjacent elements, so other long sums are taken in float64.
    """
    count = math.prod(x.shape[axis] for axis in axes)
    is_adjacent = x.flags.c_contiguous and count == math.prod(x.shape[min(axes, default=0) :])
    if x.dtype != np.float32 or count <= _LONG_SUM or is_adjacent:
        return np.add.reduce(x, tuple(axes), keepdims=True)
    return np.add.reduce(x, tuple(axes), np.float64, keepdims=True).astype(x.dtype)


def check_rank(name: str, tensor: Tensor, rank: int) -> None:
    if tensor.ndim != rank:
        raise GraphrunError(f"its {name} must have rank {rank}, not {tensor.ndim}")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """Refuse a tensor of another shape. An input that is left out passes."""
    if tensor is not None and tensor.shape != shape:
        raise GraphrunError(f"its {name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_broadcasts(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """Refuse a tensor that does not broadcast to exactly `shape`."""
    if tensor is None or tensor.shape == shape[-1:]:
        return
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise GraphrunError(
            f"its {name} of shape {list(tensor.shape)} does not broadcast to {list(shape)}"
        )


def check_indices(name: str, indices: Tensor, count: int) -> None:
    """Refuse indices outside [0, count). They cannot count from the end."""
    outside = indices[~((indices >= 0) & (indices < count))]
    if outside.size:
        raise GraphrunError(f"its {name} holds {outside[0]}, outside the range [0, {count})")


def per_channel(name: str, values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of `x`, shaped to broadcast against it."""
    check_shape(name, values, x.shape[1:2])
    return values.reshape(values.shape + (1,) * (x.ndim - 2))


def float_type(attribute: str, code: int) -> DType:
    """The dtype that an attribute such as `stash_type` names."""
    dtype = dtype_of_code(code)
    if dtype not in FLOATS:
        raise GraphrunError(f"its {attribute} must be a float type, not {dtype_name(dtype)}")
    return dtype


def at_least(x: Tensor, precision: DType) -> Tensor:
    """`x` in at least the precision that a node asks for. It is never made less precise."""
    return x.astype(np.float64, copy=False) if precision == np.float64 else x
