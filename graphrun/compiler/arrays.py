"""Arrays at planning time. They have shapes and strides, but their elements come later.

They follow NumPy: slicing, transposing and broadcasting are views, and a reshape copies only if
it must. Layout is nothing but strides. A convolution gives an array whose channels are adjacent,
elementwise ops follow their inputs, and so that layout lasts from layer to layer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from graphrun.compiler.memory import TINY_BYTES, Buffer, Derived
from graphrun.compiler.recorder import FEW_ROWS, Strided, Unsupported, launch, needs, recorder
from graphrun.compiler.strides import (
    Axis,
    Ints,
    axis_order,
    broadcast_strides,
    dense_strides,
    merged,
    reshaped_strides,
)
from graphrun.formats.storage.mapping import release
from graphrun.ir import Tensor
from graphrun.ir.dtypes import DType
from graphrun.kernels.elementwise import STRIDED_BLOCK, elementwise
from graphrun.kernels.formulas import Formula, identity
from graphrun.limits import reserve
from graphrun.ops.common import joint_shape

T = TypeVar("T")

FLOAT = np.dtype(np.float32)
# The dtypes that kernels can hold.
NATIVE = frozenset(map(np.dtype, ("f4", "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")))

_ELEMENTS_IN_A_BLOCK = 8192
# What is derived from a weight may take this many times its size.
_MOST_DERIVED = 16


class Array(Strided):
    __slots__ = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        strides = reshaped_strides(self.shape, self.strides, (self.size,))
        return strides == (1,)

    @property
    def value(self) -> Tensor:
        """The elements, if they are known at planning time."""
        needs(self.buffer.is_constant)
        recorder().reads += self.buffer.size > TINY_BYTES
        return self.viewer()(self.buffer.contents())

    def viewer(self) -> Callable[[Tensor], Tensor]:
        """A function that gives this array as NumPy's, from what its buffer holds."""
        shape, dtype = self.shape, self.dtype
        if 0 in shape:
            return lambda _: np.empty(shape, dtype)
        offset, *strides = (count * dtype.itemsize for count in (self.offset, *self.strides))
        return lambda memory: np.ndarray(shape, dtype, memory, offset, strides)

    def view(self, shape: Ints, strides: Ints, skip: int = 0) -> Array:
        return Array(self.buffer, self.dtype, shape, strides, self.offset + skip)

    def transpose(self, *order: Any) -> Array:
        axes = order[0] if len(order) == 1 and not isinstance(order[0], int) else order
        axes = axes or range(self.ndim)[::-1]
        return self.view(
            tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes])
        )

    def moveaxis(self, source: int, destination: int) -> Array:
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.transpose(order)

    def broadcast_to(self, shape: Ints) -> Array:
        if shape == self.shape:
            return self
        strides = broadcast_strides(self.shape, self.strides, shape)
        if strides is None:
            raise Unsupported
        return Array(self.buffer, self.dtype, shape, strides, self.offset)

    def squeeze(self, axes: Sequence[int] | None = None) -> Array:
        dropped = [a for a, size in enumerate(self.shape) if size == 1] if axes is None else axes
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in dropped])

    def reshape(self, *dims: Any) -> Array:
        shape = tuple(dims if not dims or isinstance(dims[0], int) else dims[0])
        if shape == self.shape:
            return self
        if -1 in shape:
            rest = -math.prod(shape)
            needs(rest)
            shape = tuple([self.size // rest if size == -1 else size for size in shape])
        if math.prod(shape) != math.prod(self.shape):
            raise Unsupported
        strides = reshaped_strides(self.shape, self.strides, shape)
        if strides is None:
            return self.copy().reshape(shape)
        return Array(self.buffer, self.dtype, shape, strides, self.offset)

    def __getitem__(self, index: Any) -> Array:
        """Takes integers, slices, None and one Ellipsis."""
        parts = list(index) if isinstance(index, tuple) else [index]
        at = parts.index(...) if ... in parts else len(parts)
        used = sum(part is not None and part is not ... for part in parts)
        parts[at : at + 1] = [slice(None)] * (self.ndim - used)
        shape, strides, skip = [], [], 0
        axes = zip(self.shape, self.strides, strict=True)
        for part in parts:
            size, stride = (1, 0) if part is None else next(axes)
            if isinstance(part, int):
                skip += range(size)[part] * stride
            else:
                kept = range(size)[part or slice(None)]
                shape.append(len(kept))
                strides.append(stride * kept.step if len(kept) > 1 else stride)
                skip += kept.start * stride if kept else 0
        return self.view(tuple(shape), tuple(strides), skip)

    def __setitem__(self, index: Any, source: Array) -> None:
        apply(identity, source, out=self[index])

    def copy(self) -> Array:
        return apply(identity, self, out=empty(self.shape, self.dtype))

    def contiguous(self) -> Array:
        return self if self.is_contiguous else self.copy()

    def with_dense_rows(self) -> Array:
        """With the elements along the last axis adjacent."""
        return self if self.strides[-1] == 1 or self.shape[-1] == 1 else self.copy()

    def can_keep(self, purpose: Hashable) -> bool:
        """Whether to `derive` from it. A weight sliced anew for each shape soon has no room."""
        derived = self.buffer.derived
        if (self.offset, self.shape, self.strides, purpose) in derived:
            return True
        kept = sum(buffer.size for each in derived.values() for buffer in each.buffers)
        return self.buffer.is_weight and kept <= _MOST_DERIVED * self.buffer.size

    def derive(self, purpose: Hashable, make: Callable[[Tensor], T]) -> T:
        """`make(self.value)`, worked out once for all plans if this is a weight."""
        if not self.buffer.is_weight:
            return make(self.value)
        key, derived = (self.offset, self.shape, self.strides, purpose), self.buffer.derived
        if key not in derived:
            derived[key] = _described(make(self.value))
            release(self.value)
        recorder().derived.append((self.buffer, key, derived[key]))
        return derived[key].value


def _described(value: Any) -> Derived:
    """`value` is an array, something hashable, or a tuple of those."""
    buffers, outline, pending = [], [], [value]
    while pending:
        if isinstance(part := pending.pop(), tuple):
            pending += part
        elif isinstance(part, Array):
            buffers.append(part.buffer)
            outline.append((part.dtype, part.shape, part.strides, part.offset))
        else:
            outline.append(part)
    return Derived(value, buffers, outline)


def empty(shape: Ints, dtype: DType = FLOAT, order: Ints | None = None) -> Array:
    """`order` lists the axes from the slowest to the fastest."""
    reserve(shape, dtype.itemsize)
    buffer = Buffer(math.prod(shape) * dtype.itemsize)
    return Array(buffer, dtype, shape, dense_strides(shape, order))


def constant(value: Any, dtype: Any = None, *, is_weight: bool = False) -> Array:
    tensor = np.asarray(value, dtype, order="C")
    if tensor.dtype not in NATIVE:
        raise Unsupported
    buffer = Buffer(tensor.nbytes, tensor, is_weight)
    return Array(buffer, tensor.dtype, tensor.shape, dense_strides(tensor.shape))


def joint(arrays: Sequence[Array]) -> Ints:
    """The shape that they all broadcast to."""
    shape = arrays[0].shape
    for array in arrays:
        if array.shape != shape:
            shape = joint_shape(shape, array.shape)
    return shape


def layout_of(shape: Ints, arrays: Sequence[Array]) -> Ints | None:
    """The order of axes in the first of `arrays` that really has the whole shape."""
    for array in arrays:
        spread = zip(array.shape, array.strides, strict=True)
        if array.shape == shape and all(stride or size == 1 for size, stride in spread):
            return axis_order(array.strides)
    return None


def apply(
    formula: Formula, *inputs: Array, dtype: DType | None = None, out: Array | None = None
) -> Array:
    """`formula` on each element of the inputs, which broadcast. By default the result has the
    first input's dtype."""
    if out is None:
        shape = joint(inputs)
        out = empty(shape, inputs[0].dtype if dtype is None else dtype, layout_of(shape, inputs))
    if size := out.size:
        arrays = [out, *[array.broadcast_to(out.shape) for array in inputs]]
        axes = merged(out.shape, [array.strides for array in arrays], axis_order(out.strides))
        matrices = stacked(arrays, _arranged(axes, len(arrays)))
        rows, columns = matrices[0].shape[-2:]
        width = min(columns, _ELEMENTS_IN_A_BLOCK)
        block = _ELEMENTS_IN_A_BLOCK // width, width
        cost = 0.3 + 0.15 * len(getattr(formula, "terms", ()))
        if rows >= FEW_ROWS and any(matrix.strides[-1] not in (0, 1) for matrix in matrices[1:]):
            block, cost = STRIDED_BLOCK, cost + 0.5
        elif rows < FEW_ROWS:  # The rows of a scattered output share its cache lines.
            block = rows, max(16, _ELEMENTS_IN_A_BLOCK // rows // 16 * 16)
        launch(elementwise, matrices, block=block, cycles=size * cost, formula=formula)
    return out


def _arranged(axes: list[Axis], count: int) -> list[Axis]:
    """Put the axes that make the best columns and rows last."""
    if len(axes) < 2:
        return [(1, (0,) * count)] * (2 - len(axes)) + axes
    *outer, columns = axes
    if columns[0] < 8 and max(outer)[0] >= 16:
        # Too short to fill a vector. The nearest long axis keeps the writes close together.
        nearest = next(axis for axis in reversed(outer) if axis[0] >= 16)
        outer.remove(nearest)
        return [*outer, columns, nearest]
    # Where an input is read across its rows, its own fastest axis should come next.
    strided = [at for at, stride in enumerate(columns[1]) if abs(stride) > 1]
    if strided:
        outer.sort(key=lambda axis: abs(axis[1][strided[0]]) == 1)
    elif outer[-1][0] * columns[0] < 512:
        outer.sort(key=lambda axis: axis[0])
    return [*outer, columns]


def stacked(arrays: Sequence[Array], axes: Sequence[Axis]) -> list[Array]:
    """The arrays as seen along `axes`."""
    shape, strides = zip(*axes, strict=True)
    each = zip(*strides, strict=True)
    return [array.view(shape, own) for array, own in zip(arrays, each, strict=True)]
