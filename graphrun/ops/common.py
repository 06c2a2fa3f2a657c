"""Helpers that ops of several families share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from graphrun.errors import GraphrunError, listing
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType
from graphrun.ir.sizes import Undecided, fits, if_decidable, is_not_one, is_stepwise, surely_equal
from graphrun.limits import reserve

T = TypeVar("T")
# Many ops take as an input what their older versions took as an attribute.
Ints: TypeAlias = Tensor | Sequence[int]
# Its sizes are ints in a run. For the compiler and for inference, they can be `Size`s.
Shape: TypeAlias = tuple[Any, ...]


class Shaped(Protocol):
    """All that a shape function may ask of a tensor whose elements it does not need."""

    @property
    def shape(self) -> Shape: ...

    @property
    def ndim(self) -> int: ...


def with_size(shape: Shape, axis: int, size: Any) -> Shape:
    """`shape` with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def normal_axis(axis: int, rank: int) -> int:
    """`axis` as a non-negative number, checked against the rank."""
    if not -rank <= axis < rank:
        raise GraphrunError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normal_axis(int(axis), rank) for axis in axes)
    if len(set(normal)) < len(normal):
        raise GraphrunError(f"the axes {list(normal)} repeat one")
    return normal


def distinct_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Normalize axes and drop repeats, for ops where naming one twice can only mean once."""
    return tuple(dict.fromkeys(normal_axis(int(axis), rank) for axis in axes))


def ints(values: Ints) -> list[int]:
    """A small tensor of sizes, axes or counts, as Python's exact integers."""
    return values.ravel().tolist() if isinstance(values, np.ndarray) else list(values)


def sizes(name: str, values: Ints) -> list[int]:
    """Like `ints`, for numbers that cannot be negative."""
    numbers = ints(values)
    with if_decidable:
        for number in numbers:
            if number < 0:
                raise GraphrunError(f"its {name} cannot hold a negative number, but holds {number}")
    return numbers


def scalar(name: str, value: Tensor) -> Any:
    """The only element of the input `name`, as a Python object."""
    if value.size != 1:
        raise GraphrunError(f"its {name} must be one value, but has shape {list(value.shape)}")
    return value.item()


def broadcast_shape(*tensors: Tensor) -> tuple[int, ...]:
    """The shape of an elementwise result, which is held to the memory limit."""
    shape = tensors[0].shape
    for tensor in tensors[1:]:
        if tensor.ndim and tensor.shape != shape:
            shape = joint_shape(shape, tensor.shape)
            reserve(shape, tensor.itemsize)
    return shape


def joint_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    """The shape that both broadcast to."""
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    joint = list(longer)
    for axis, size in enumerate(shorter, len(longer) - len(shorter)):
        # In this order, the compiler takes the fewest guards.
        try:
            if surely_equal(joint[axis], 1):
                joint[axis] = size
            elif not surely_equal(size, 1):
                if (both := _joint_size(joint[axis], size)) is None:
                    shapes = f"{list(first)} and {list(second)}"
                    raise GraphrunError(f"the shapes {shapes} do not broadcast")
                joint[axis] = both
        except Undecided as undecided:
            joint[axis] = undecided.args[0].symbols.broadcast(joint[axis], size)
    return tuple(joint)


def _joint_size(a: int, b: int) -> int | None:
    if is_stepwise(a) or is_stepwise(b):
        a, b = (b, a) if type(b) is int else (a, b)
        a += (b - a) * (1 - is_not_one(a))
        return a if fits(b, a) else None
    return a if b in (a, 1) else b if a == 1 else None


def zero_of(dtype: DType) -> Tensor:
    """What pads a tensor by default: 0, False or the empty string."""
    return np.array("", STRING) if dtype == STRING else np.zeros((), dtype)


def filled(shape: Sequence[int], value: Tensor) -> Tensor:
    """A new tensor that holds the one element of `value` everywhere."""
    reserve(shape, value.itemsize)
    return np.full(shape, value.reshape(()), value.dtype)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis."""
    return subscript([*[slice(None)] * axis, index])


def subscript(indices: Iterable[Any]) -> tuple[Any, ...]:
    """The subscript for the leading axes. It gives a tensor even at rank 0, never a scalar."""
    return (*indices, ...)


def choose(attribute: str, mode: str, choices: Mapping[str, T]) -> T:
    """What a string attribute selects."""
    if mode not in choices:
        raise GraphrunError(f"its {attribute} is {mode!r}, but must be one of {listing(choices)}")
    return choices[mode]
