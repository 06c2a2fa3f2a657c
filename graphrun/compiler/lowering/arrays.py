"""Symbolic arrays for lowering rules: they have shapes and strides, but no elements yet.

They follow NumPy: slicing, transposing and broadcasting are views, and a reshape copies only if
it must. Layout is nothing but strides. A convolution gives an array whose channels are adjacent,
elementwise ops follow their inputs, and so that layout lasts from layer to layer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.lowering.guards import Unsupported, is_fixed, typical
from graphrun.compiler.lowering.launches import (
    FEW_ROWS,
    FLOAT,
    NATIVE,
    Buffer,
    Strided,
    builder,
    launch,
    needs,
)
from graphrun.compiler.lowering.strides import (
    Axis,
    Ints,
    axis_order,
    broadcast_strides,
    dense_strides,
    merged,
    reshaped_strides,
)
from graphrun.compiler.program import recipes
from graphrun.compiler.program.weights import SMALL, Recipe, literal, viewed
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType, dtype_name, is_plain
from graphrun.ir.sizes import Size, all_surely_equal, maximum, minimum, surely_equal
from graphrun.kernels.elementwise import STRIDED_BLOCK, elementwise
from graphrun.kernels.formulas import Formula, cast, identity, with_options
from graphrun.kernels.language.halves import HALVES
from graphrun.limits import reserve
from graphrun.ops.common import joint_shape
from graphrun.ops.size_arithmetic import MOST_SIZES
from graphrun.ops.slicing import slice_range

_ELEMENTS_IN_A_BLOCK = 8192


class Opaque(NamedTuple):
    """A value that kernels cannot hold, such as a sequence or strings."""

    buffer: Buffer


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
        runs = merged(self.shape, [self.strides], range(self.ndim))
        return not runs or (len(runs) == 1 and surely_equal(runs[0][1][0], 1))

    @property
    def has_fixed_view(self) -> bool:
        return is_fixed(*self.shape, *self.strides, self.offset)

    @property
    def is_constant(self) -> bool:
        return self.buffer.recipe is not None and self.has_fixed_view

    @property
    def is_known(self) -> bool:
        """Whether it is small, and its elements are constants or follow from symbols."""
        has_contents = self.buffer.recipe is not None or self.buffer.elements is not None
        return has_contents and self.has_fixed_view and self.size <= SMALL

    @property
    def recipe(self) -> Recipe:
        whole = self.buffer.recipe
        if whole is None or not self.has_fixed_view:
            raise Unsupported("its weights are not constant")
        return Recipe(viewed, (whole, self.dtype, self.shape, self.strides, self.offset))

    @property
    def elements(self) -> Tensor:
        """The elements, with a `Size` for each integer that varies. Those that come from data must
        be few, and start a block."""
        if self.is_constant:
            return builder().weights.value(self.recipe)
        if (flat := self.buffer.elements) is None or not self.has_fixed_view:
            return builder().load(self)
        return flat[self.places(len(flat))].reshape(self.shape)

    def places(self, count: int) -> Tensor:
        """The index of each element among the `count` of its buffer, as a vector."""
        whole = np.arange(count)
        return viewed(whole, whole.dtype, self.shape, self.strides, self.offset).ravel()

    @property
    def value(self) -> Tensor:
        """The concrete elements. If they vary, a block is compiled for each value."""
        return self.elements.astype(self.dtype, copy=False)

    def fact(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` applied to this constant, computed once and cached."""
        return builder().weights.kept(Recipe(function, (self.recipe, *arguments)))

    def view(self, shape: Ints, strides: Ints, skip: int = 0) -> Array:
        return Array(self.buffer, self.dtype, shape, strides, self.offset + skip)

    def bits_as(self, dtype: DType) -> Array:
        """Reinterpret the bits as another dtype of the same size."""
        return Array(self.buffer, dtype, self.shape, self.strides, self.offset)

    @property
    def bits(self) -> Array:
        """The same bits, in a dtype that kernels can move."""
        return self if self.dtype in NATIVE else self.bits_as(np.dtype(f"i{self.dtype.itemsize}"))

    def astype(self, dtype: DType) -> Array:
        """Convert the elements, as Cast does."""
        if dtype == self.dtype:
            return self
        needs(dtype in NATIVE | HALVES, f"it has no kernel for {dtype_name(dtype)}")
        half = self.dtype if self.dtype in HALVES else None
        formula = with_options(cast, 1, dtype=dtype, half=half)
        return apply(formula, self if half is None else self.bits, dtype=dtype)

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
        if all_surely_equal(shape, self.shape):
            return self
        strides = broadcast_strides(self.shape, self.strides, shape)
        if strides is None:
            raise Unsupported("its shapes do not broadcast")
        return self.view(shape, strides)

    def squeeze(self, axes: Sequence[int] | None = None) -> Array:
        dropped = [a for a, size in enumerate(self.shape) if size == 1] if axes is None else axes
        needs(all(self.shape[axis] == 1 for axis in dropped))
        kept = [axis for axis in range(self.ndim) if axis not in dropped]
        return self.transpose(kept) if kept else self.view((), ())

    def reshape(self, *dims: Any) -> Array:
        shape = tuple(dims[0] if dims and isinstance(dims[0], list | tuple) else dims)
        if all_surely_equal(shape, self.shape):
            return self
        if -1 in shape:
            rest = -math.prod(shape)
            needs(rest)
            shape = tuple([self.size // rest if size == -1 else size for size in shape])
        needs(math.prod(shape) == self.size)
        strides = reshaped_strides(self.shape, self.strides, shape)
        source = self if strides is not None else self.contiguous()
        return source.view(shape, dense_strides(shape) if strides is None else strides)

    def __getitem__(self, index: Any) -> Array:
        """A view. The index may have integers in range, slices, None and one Ellipsis."""
        parts = list(index) if isinstance(index, tuple) else [index]
        at = parts.index(...) if ... in parts else len(parts)
        used = sum(part is not None and part is not ... for part in parts)
        parts[at : at + 1] = [slice(None)] * (self.ndim - used)
        shape, strides, skip = [], [], 0
        axes = zip(self.shape, self.strides, strict=True)
        for part in parts:
            size, stride = (1, 0) if part is None else next(axes)
            if part is None or isinstance(part, slice):
                start, count, step = slice_range(part or slice(None), size)
                shape.append(count)
                strides.append(stride * step)
            else:
                start = part + size if part < 0 else part
            skip += start * stride
        return self.view(tuple(shape), tuple(strides), skip)

    def __setitem__(self, index: Any, source: Array) -> None:
        apply(identity, source.bits, out=self[index].bits)

    def copy(self) -> Array:
        out = empty(self.shape, self.dtype)
        out[...] = self
        return out

    def contiguous(self) -> Array:
        if self.is_contiguous:
            return self
        if self.is_constant:
            return derived(recipes.dense, self, like=self)
        if self.is_known and self.size <= MOST_SIZES:  # Sizes stay known, as in exporters' pads.
            return constant(self.elements, self.dtype)
        out = self.copy()
        out.buffer.source = out, identity, (self,)
        return out

    def with_dense_rows(self) -> Array:
        """This array, copied if its last axis is not contiguous."""
        is_dense = surely_equal(self.strides[-1], 1) or surely_equal(self.shape[-1], 1)
        return self if is_dense else self.contiguous()


def _dense(buffer: Buffer, dtype: DType, shape: Ints, order: Ints | None = None) -> Array:
    buffer.size = math.prod(shape) * dtype.itemsize
    return Array(buffer, dtype, shape, dense_strides(shape, order))


def empty(shape: Ints, dtype: DType = FLOAT, order: Ints | None = None) -> Array:
    """A new, uninitialized array. `order` lists the axes from the slowest to the fastest."""
    reserve(shape, dtype.itemsize)
    return _dense(Buffer(0), dtype, shape, order)


def constant(value: Any, dtype: Any = None) -> Array:
    """An array of the given numbers. Integers among them may be `Size`s."""
    if dtype is not None and getattr(value, "dtype", STRING) == STRING:
        elements = np.array(value, object)
        if any(type(element) is Size for element in elements.ravel()):
            return _dense(Buffer(0, elements=elements.ravel()), np.dtype(dtype), elements.shape)
    tensor = np.asarray(value, dtype)
    return _dense(Buffer(0, literal(tensor)), tensor.dtype, tensor.shape)


def made_by(recipe: Recipe, value: Tensor | None = None) -> Array | Opaque:
    """The constant that a recipe gives. Pass `value` if it is already computed."""
    if value is None:
        spec = builder().weights.kept(Recipe(recipes.dtype_and_shape, (recipe,)))
    else:
        spec = recipes.dtype_and_shape(value)
    if spec is None or not is_plain(spec[0]):
        return Opaque(Buffer(0, recipe))
    return _dense(Buffer(0, recipe), *spec)


def derived(function: Callable[..., Tensor], *arguments: Any, like: Any = None) -> Array:
    """`function` of constants and plain arguments, made once for all of a model's programs.

    If `like` has the result's dtype and shape, it is not made until a run needs it.
    """
    recipe = Recipe(function, tuple([x.recipe if isinstance(x, Array) else x for x in arguments]))
    if like is not None:
        return _dense(Buffer(0, recipe), like.dtype, like.shape)
    array = made_by(recipe)
    assert isinstance(array, Array)
    return array


class ArraySpec(NamedTuple):
    dtype: DType
    shape: Ints


def joint(arrays: Sequence[Array]) -> Ints:
    """The shape that they all broadcast to."""
    shape = arrays[0].shape
    for array in arrays:
        if not all_surely_equal(array.shape, shape):
            shape = joint_shape(shape, array.shape)
    return shape


def layout_of(shape: Ints, arrays: Sequence[Array]) -> Ints | None:
    """The axis order of the first of `arrays` that has all of `shape` without broadcasting."""
    for array in arrays:
        spread = zip(array.shape, array.strides, strict=True)
        if all_surely_equal(array.shape, shape) and all(
            typical(stride) or surely_equal(size, 1) for size, stride in spread
        ):
            return axis_order(array.strides)
    return None


def apply(
    formula: Formula, *inputs: Array, dtype: DType | None = None, out: Array | None = None
) -> Array:
    """Launch `formula` on each element of the inputs, which broadcast. By default the result has
    the first input's dtype."""
    if out is None:
        shape = joint(inputs)
        out = empty(shape, inputs[0].dtype if dtype is None else dtype, layout_of(shape, inputs))
        out.buffer.source = out, formula, inputs
    if surely_equal(size := out.size, 0):
        return out
    arrays = [out, *[array.broadcast_to(out.shape) for array in inputs]]
    axes = merged(out.shape, [array.strides for array in arrays], axis_order(out.strides))
    matrices = stacked(arrays, _arranged(axes, len(arrays)))
    rows, columns = (maximum(count, 1) for count in matrices[0].shape[-2:])
    width = minimum(columns, _ELEMENTS_IN_A_BLOCK)
    block = _ELEMENTS_IN_A_BLOCK // width, width
    twentieths = 6 + 3 * len(getattr(formula, "terms", ()))
    if typical(matrices[0].shape[-2]) < FEW_ROWS:
        # The rows of a scattered output share its cache lines.
        block = rows, maximum(16, _ELEMENTS_IN_A_BLOCK // rows // 16 * 16)
    elif not all(any(surely_equal(m.strides[-1], n) for n in (0, 1)) for m in matrices[1:]):
        block, twentieths = STRIDED_BLOCK, twentieths + 10
    cycles = size * twentieths // 20
    launch(
        elementwise, matrices, block=block, cycles=cycles, only_writes_output=True, formula=formula
    )
    return out


def _arranged(axes: list[Axis], count: int) -> list[Axis]:
    """Put the axes that make the best columns and rows last."""
    if len(axes) < 2:
        return [(1, (0,) * count)] * (2 - len(axes)) + axes
    *outer, columns = axes
    long = [at for at, (size, _) in enumerate(outer) if typical(size) >= 16]
    if typical(columns[0]) < 8 and long:
        # Too short to fill a vector. The nearest long axis keeps the writes close together.
        nearest = outer.pop(long[-1])
        return [*outer, columns, nearest]
    # Where an input is read across its rows, its own fastest axis should come next.
    strided = [at for at, stride in enumerate(columns[1]) if abs(typical(stride)) > 1]
    if strided:
        outer.sort(key=lambda axis: abs(typical(axis[1][strided[0]])) == 1)
    elif typical(outer[-1][0] * columns[0]) < 512:
        outer.sort(key=lambda axis: typical(axis[0]))
    return [*outer, columns]


def stacked(arrays: Sequence[Array], axes: Sequence[Axis]) -> list[Array]:
    """Views of the arrays, with the sizes and strides that `axes` give."""
    shape, strides = zip(*axes, strict=True)
    each = zip(*strides, strict=True)
    return [array.view(shape, own) for array, own in zip(arrays, each, strict=True)]
