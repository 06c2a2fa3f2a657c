"""The buffers and kernel launches from which rules build a block. See `kernels/task.py`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphrun.compiler.fusion.nodes import FusionContext
from graphrun.compiler.lowering.guards import Unsupported, typical
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.program.weights import Recipe, WeightStore
from graphrun.compiler.target import Target
from graphrun.ir import Node, Tensor
from graphrun.ir.dtypes import DType, dtype_name
from graphrun.ir.sizes import ceil_div, surely_equal
from graphrun.kernels.language.halves import HALVES
from graphrun.kernels.task import Access, Kind, Variant

FLOAT = np.dtype(np.float32)
# The dtypes that kernels can hold.
NATIVE = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905
# Fewer rows than this are not worth transposing in blocks.
FEW_ROWS = 8


class NeedsData(Exception):
    """The rule needs elements that this block computes, so its node must start the next block."""


def needs(condition: object, reason: str = "no kernel takes inputs of these shapes") -> None:
    if not condition:
        raise Unsupported(reason)


def needs_floats(*arrays: Strided | None, or_double: bool = False) -> None:
    for array in filter(None, arrays):
        if array.dtype != FLOAT and not (or_double and array.dtype == np.float64):
            raise Unsupported(f"it has no kernel for {dtype_name(array.dtype)}")


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that a block refers to, of `size` bytes.

    It holds a constant by some `recipe`; or `elements` that follow from symbols; or the value of
    some `name` from an earlier block; or else what this block's launches write.
    """

    size: int
    recipe: Recipe | None = None
    elements: Tensor | None = None
    name: str | None = None
    # For an input of the graph, or what continues one: the array that is all of it.
    whole: Any = None
    # For an input that was an output: the axis that it grows along, and its room along that.
    grows: int | None = None
    capacity: int = 0
    # For what starts with an input: that input's buffer, the axis, and this buffer's capacity.
    continues: tuple[Buffer, int, Any] | None = None
    # What one elementwise launch has filled it from, for a rule that can read that instead.
    source: Any = None

    @property
    def is_local(self) -> bool:
        return self.recipe is None and self.elements is None and self.name is None


class Strided:
    """Elements of a buffer. `offset` and `strides` count elements."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(
        self, buffer: Buffer, dtype: DType, shape: Ints, strides: Ints, offset: int = 0
    ) -> None:
        self.buffer, self.dtype, self.offset = buffer, dtype, offset
        self.shape, self.strides = shape, strides


class Launch(NamedTuple):
    """One kernel launch. Each of `words` is a size, or an array that stands for its address. A
    launch that only writes its `output` is left out if nothing reads that."""

    variant: Variant
    tasks: int
    cycles: int
    scratch: int
    words: list[Any]
    nodes: tuple[Node, ...]
    output: Buffer | None
    may_trap: bool


@dataclass
class BlockBuilder:
    """The block that is being built, as the rules see it.

    `nodes` are those being lowered, and `is_sensitive` tells whether a tiny error in their result
    could grow large, and `is_returned` whether that result goes to the caller.
    `prepared` keeps what rules build from attributes, for all blocks. `load`
    gives the elements of a small array from an earlier block.
    """

    target: Target
    weights: WeightStore
    context: FusionContext
    prepared: dict[Hashable, Any]
    load: Callable[[Any], Tensor]
    # Symbols that the host sets for each run: never compare them. See `seeds.run_words`.
    threads: int
    random: Ints
    actions: list[Any] = field(default_factory=list)
    nodes: tuple[Node, ...] = ()
    # For a random node, the number of the current iteration of each loop around it.
    iterations: Ints = ()
    is_sensitive: bool = False
    is_returned: bool = False


current: ContextVar[BlockBuilder] = ContextVar("builder")
builder = current.get


def target() -> Target:
    return builder().target


def launch(
    kernel: Callable[..., None],
    matrices: Sequence[Strided],
    *arguments: int | float | Ints | Strided,
    block: tuple[int, int],
    cycles: int,
    size: tuple[int, int] | None = None,
    scratch: int = 0,
    only_writes_output: bool = False,
    may_trap: bool = False,
    **options: Any,
) -> None:
    """Run `kernel` on each `block` of a stack of matrices, whose last axes are rows and columns.

    The first matrix gives the outer axes and, unless `size` does, the rows and columns. `cycles`
    estimates the whole launch's work, and `scratch` is the bytes that each task needs. Among the
    `arguments`, a `float` arrives as a float32, an `np.float64` as a float64, and a `Register` as
    its value.
    """
    *outer, rows, columns = matrices[0].shape
    rows, columns = size or (rows, columns)
    words: list[Any] = []
    kinds = tuple([_add_argument(argument, words) for argument in arguments])
    axes = [axis for axis in reversed(range(len(outer))) if not surely_equal(outer[axis], 1)]
    words += rows, columns, *block, len(axes)
    for matrix in matrices:
        words += matrix, *matrix.strides[-2:]
    tasks = ceil_div(rows, block[0]) * ceil_div(columns, block[1])
    for axis in axes:
        words += outer[axis], *[matrix.strides[axis] for matrix in matrices]
        tasks *= outer[axis]
    # Only a formula's last cast gives 16-bit floats.
    cast = matrices[0] if "formula" in options and matrices[0].dtype in HALVES else None
    for word in words:
        if isinstance(word, Strided) and word.dtype not in NATIVE and word is not cast:
            raise Unsupported(f"it has no kernel for {dtype_name(word.dtype)}")
    if not surely_equal(tasks, 0):
        accesses = [(matrix.dtype, _access(matrix)) for matrix in matrices]
        is_scattered = accesses[0][1] in (Access.STRIDED, Access.TRANSPOSED)
        accesses[0] = matrices[0].dtype, Access.STRIDED if is_scattered else Access.DENSE
        variant = Variant(kernel, tuple(options.items()), tuple(accesses), kinds)
        output, nodes = matrices[0].buffer if only_writes_output else None, builder().nodes
        builder().actions.append(
            Launch(variant, tasks, cycles, scratch, words, nodes, output, may_trap)
        )


def _add_argument(argument: Any, words: list[Any]) -> Kind:
    if isinstance(argument, tuple):
        words += argument
        return len(argument)
    if isinstance(argument, np.float64):
        words += struct.unpack("q", struct.pack("d", argument))
        return np.float64
    if isinstance(argument, float):
        words += struct.unpack("i", struct.pack("f", argument))
        return float
    words.append(argument)
    return argument.dtype if isinstance(argument, Strided) else int


def _access(matrix: Strided) -> Access:
    """Classify a matrix's access pattern. It holds for any sizes, so this takes no guard."""
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.strides[-2:]
    rows_differ = not (surely_equal(rows, 1) or surely_equal(row_stride, 0))
    if surely_equal(columns, 1) or surely_equal(column_stride, 0):
        return Access.PER_ROW if rows_differ else Access.SCALAR
    if surely_equal(column_stride, 1):
        return Access.DENSE if rows_differ else Access.PER_COLUMN
    is_across = surely_equal(row_stride, 1) and typical(rows) >= FEW_ROWS
    return Access.TRANSPOSED if is_across and matrix.dtype.itemsize == 4 else Access.STRIDED
