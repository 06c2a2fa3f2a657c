"""What a kernel is given: one block of a stack of matrices, and its other arguments.

All of a launch's matrices have the same rows, columns and outer axes, each with its own strides.
The launch is cut into tasks, one for each block, and threads share them out.

Arguments arrive as 64-bit words, in this order:

    the kernel's own arguments
    rows, columns, rows in a block, columns in a block, the number of outer axes
    for each matrix: a pointer, the row stride, the column stride
    for each outer axis: its size, then each matrix's stride
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from graphrun.kernels.language import (
    DOUBLE,
    FLOAT,
    INT,
    INT32,
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    cpu,
    loop,
    smaller,
    when,
)
from graphrun.kernels.language.emitter import emit
from graphrun.kernels.language.values import as_value
from graphrun.kernels.opcodes import FLOAT_MARK, INTEGER_MARK, Register


class Access(IntEnum):
    """How a matrix lies in memory. Kernels are specialised on this, but not on sizes or strides."""

    DENSE = 0  # Its columns are adjacent.
    STRIDED = 1
    PER_ROW = 2  # One value serves a whole row.
    PER_COLUMN = 3  # One dense row serves all rows.
    SCALAR = 4  # One value serves the whole block.
    TRANSPOSED = 5  # Strided, but its rows are adjacent, and its elements have four bytes.


# An argument is an `int`, a `float`, a pointer to some dtype, or a tuple of so many ints.
Kind: TypeAlias = type[int] | type[float] | type[np.float64] | np.dtype[Any] | int


class Variant(NamedTuple):
    """All that decides a kernel's machine code. `options` are the function's keywords."""

    function: Callable[..., None]
    options: tuple[tuple[str, Any], ...] = ()
    matrices: tuple[tuple[np.dtype[Any], Access], ...] = ()
    arguments: tuple[Kind, ...] = ()


class Matrix:
    """One of a kernel's operands. Index it as `matrix[row, span]`."""

    def __init__(self, pointer: Pointer, strides: Sequence[Value], access: Access) -> None:
        self.pointer, self.access = pointer, access
        self.row_stride, self.column_stride = strides
        self._scalar = pointer[0].spread(cpu().lanes) if access == Access.SCALAR else None

    def row(self, row: Number) -> Pointer:
        same_rows = self.access == Access.PER_COLUMN
        return self.pointer if same_rows else self.pointer + self.row_stride * row

    def __getitem__(self, index: tuple[Number, Span]) -> Value:
        row, span = index
        if self._scalar is not None:
            return self._scalar
        if self.access == Access.PER_ROW:
            return self.row(row)[0].spread(cpu().lanes)
        if self.access in (Access.STRIDED, Access.TRANSPOSED):
            return self.row(row).gather(span, self.column_stride)
        return self.row(row)[span]

    def __setitem__(self, index: tuple[Number, Span], value: Value) -> None:
        row, span = index
        if self.access == Access.STRIDED:
            self.row(row).scatter(span, self.column_stride, value)
        else:
            self.row(row)[span] = value


class Range(NamedTuple):
    start: Value
    stop: Value

    @property
    def size(self) -> Value:
        return self.stop - self.start


@dataclass(frozen=True)
class Task:
    """One block of a launch, as its kernel sees it.

    The first matrix is the output. `scratch` belongs to this thread, and is aligned.
    """

    rows: Range
    columns: Range
    matrices: Sequence[Matrix]
    scratch: Pointer
    fault: Pointer

    def trap(self, cause: str, *numbers: Number) -> None:
        """Make the run fail after this launch. Each `{}` in `cause` shows one of `numbers`.

        The kernel goes on, and must still end without touching memory that is not its own.
        """
        values = [as_value(number) for number in numbers]
        assert len(values) <= Register.CAUSE_3 - Register.CAUSE
        marks = [FLOAT_MARK if value.dtype.kind == "f" else INTEGER_MARK for value in values]
        with when(self.fault.atomic("xchg", 1).equals(0)):  # The first to trap is reported.
            self.fault[1] = _c_string(cause.format(*marks)).address
            for at, value in enumerate(values, 2):
                is_float = value.dtype.kind == "f"
                self.fault[at] = value.to(DOUBLE).bits_as(INT) if is_float else value.to(INT)


def _c_string(text: str) -> Pointer:
    """Embed text in the kernel, in UTF-8 with a zero byte after it."""
    module, data = emit().module, bytearray(text.encode() + b"\0")
    kind = ir.ArrayType(ir.IntType(8), len(data))
    held = ir.GlobalVariable(module, kind, module.get_unique_name("text"))
    held.initializer, held.global_constant, held.linkage = ir.Constant(kind, data), True, "private"
    return Pointer(held, np.dtype(np.uint8))


def write_kernel(
    variant: Variant, words: Pointer, fault: Pointer, number: Value, scratch: Pointer
) -> None:
    """Emit the code that decodes a launch's arguments, and then the kernel's body."""
    reader = _ArgumentReader(words)
    arguments = [reader.argument(kind) for kind in variant.arguments]
    rows, columns, block_rows, block_columns, outer_axes = reader.ints(5)
    column_range, number = _block(columns, block_columns, number)
    row_range, number = _block(rows, block_rows, number)
    firsts = [(reader.pointer(dtype), reader.ints(2)) for dtype, _ in variant.matrices]
    offsets = reader.outer_offsets(outer_axes, number, len(firsts))
    matrices = [
        Matrix(pointer + offset, strides, access)
        for (pointer, strides), offset, (_, access) in zip(
            firsts, offsets, variant.matrices, strict=True
        )
    ]
    task = Task(row_range, column_range, matrices, scratch, fault)
    variant.function(task, *arguments, **dict(variant.options))


def _block(size: Value, step: Value, number: Value) -> tuple[Range, Value]:
    """Return the block that a task's number picks along one axis, and the rest of the number."""
    count = (size + step - 1) // step
    start = number % count * step
    return Range(start, smaller(start + step, size)), number // count


class _ArgumentReader:
    """Reads a launch's argument words in order."""

    def __init__(self, words: Pointer) -> None:
        self._words = words

    def ints(self, count: int) -> tuple[Value, ...]:
        words, self._words = self._words, self._words + count
        return tuple(words[at] for at in range(count))

    def pointer(self, dtype: np.dtype[Any]) -> Pointer:
        (word,) = self.ints(1)
        return Pointer.at(word, dtype)

    def argument(self, kind: Kind) -> Any:
        if isinstance(kind, int):
            return self.ints(kind)
        if isinstance(kind, np.dtype):
            return self.pointer(kind)
        (word,) = self.ints(1)
        if kind is np.float64:
            return word.bits_as(DOUBLE)
        return word.to(INT32).bits_as(FLOAT) if kind is float else word

    def outer_offsets(self, axes: Value, number: Value, count: int) -> list[Variable]:
        """Return each matrix's offset for the outer indices that `number` stands for."""
        offsets, rest = [Variable(0) for _ in range(count)], Variable(number)
        with loop(axes) as axis:
            words = self._words.to(INT) + axis * (count + 1)
            index = rest % words[0]
            rest.set(rest // words[0])
            for at, offset in enumerate(offsets):
                offset += index * words[at + 1]
        return offsets
