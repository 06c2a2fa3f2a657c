"""Kernel launches, written down as words while a plan is made. See `kernels/task.py`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphrun.compiler.memory import Buffer, Derived, Slabs
from graphrun.compiler.strides import Ints
from graphrun.ir import Node
from graphrun.ir.dtypes import DType
from graphrun.kernels.cpu import Cpu
from graphrun.kernels.task import Access, Kind, Variant

# With less work than this, in cycles, waking another core costs more than it gives.
WORTH_SHARING = 24_000
# Fewer rows than this are not worth transposing in blocks.
FEW_ROWS = 8


class Unsupported(Exception):
    """No kernel fits these inputs. The planner then takes the next best way, in the end NumPy."""


def needs(condition: object) -> None:
    if not condition:
        raise Unsupported


class Strided:
    """Elements of a buffer. `offset` and `strides` count elements."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(
        self, buffer: Buffer, dtype: DType, shape: Ints, strides: Ints, offset: int = 0
    ) -> None:
        self.buffer, self.dtype, self.offset = buffer, dtype, offset
        self.shape, self.strides = shape, strides


@dataclass(slots=True)
class Call:
    """A launch apart from its buffers. `pointers` are the words that lack a buffer's place."""

    variant: Variant
    tasks: int
    is_shared: bool
    scratch: int
    words: list[int]
    pointers: list[int]
    address: int = 0


class Launch(NamedTuple):
    call: Call
    buffers: list[Buffer]
    nodes: tuple[Node, ...]


@dataclass
class Target:
    """What all plans of one model share. `prepared` holds what rules build from attributes."""

    cpu: Cpu
    threads: int
    exact: bool = False
    uses_workers: bool = False
    prepared: dict[Hashable, Any] = field(default_factory=dict)
    slabs: Slabs = field(default_factory=Slabs)


@dataclass
class Recorder:
    """`nodes` are those being planned. The rest notes what their rule looked at beyond shapes:
    how many `reads` of constants that are not tiny, and what it `derived` from weights."""

    target: Target
    launches: list[Launch] = field(default_factory=list)
    nodes: tuple[Node, ...] = ()
    reads: int = 0
    derived: list[tuple[Buffer, Hashable, Derived]] = field(default_factory=list)

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Recorder] = ContextVar("recorder")
recorder = _current.get


def target() -> Target:
    return recorder().target


def launch(
    kernel: Callable[..., None],
    matrices: Sequence[Strided],
    *arguments: int | float | Ints | Strided,
    block: tuple[int, int],
    cycles: float,
    size: tuple[int, int] | None = None,
    scratch: int = 0,
    **options: Any,
) -> None:
    """Run `kernel` on each `block` of a stack of matrices, whose last axes are rows and columns.

    The first matrix gives the outer axes and, unless `size` does, the rows and columns. `cycles`
    estimates the whole launch's work, and `scratch` is the bytes that each task needs.
    """
    *outer, rows, columns = matrices[0].shape
    rows, columns = size or (rows, columns)
    words: list[int] = []
    pointers: dict[int, Buffer] = {}
    kinds = tuple([_add_argument(argument, words, pointers) for argument in arguments])
    axes = [axis for axis in reversed(range(len(outer))) if outer[axis] != 1]
    words += rows, columns, *block, len(axes)
    for matrix in matrices:
        pointers[len(words)] = matrix.buffer
        words += matrix.offset * matrix.dtype.itemsize, *matrix.strides[-2:]
    tasks = -(-rows // block[0]) * -(-columns // block[1])
    for axis in axes:
        words += outer[axis], *[matrix.strides[axis] for matrix in matrices]
        tasks *= outer[axis]
    if tasks:
        accesses = [(matrix.dtype, _access(matrix)) for matrix in matrices]
        is_scattered = accesses[0][1] in (Access.STRIDED, Access.TRANSPOSED)
        accesses[0] = matrices[0].dtype, Access.STRIDED if is_scattered else Access.DENSE
        variant = Variant(kernel, tuple(options.items()), tuple(accesses), kinds)
        is_shared = tasks > 1 and cycles >= WORTH_SHARING
        current = recorder()
        current.launches.append(
            Launch(
                Call(variant, tasks, is_shared, scratch, words, list(pointers)),
                list(pointers.values()),
                current.nodes,
            )
        )


def _add_argument(argument: Any, words: list[int], pointers: dict[int, Buffer]) -> Kind:
    if isinstance(argument, Strided):
        pointers[len(words)] = argument.buffer
        words.append(argument.offset * argument.dtype.itemsize)
        return argument.dtype
    if isinstance(argument, tuple):
        words += argument
        return len(argument)
    if isinstance(argument, float):
        words += struct.unpack("i", struct.pack("f", argument))
        return float
    words.append(argument)
    return int


def _access(matrix: Strided) -> Access:
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.strides[-2:]
    rows_differ = rows > 1 and row_stride != 0
    if columns == 1 or column_stride == 0:
        return Access.PER_ROW if rows_differ else Access.SCALAR
    if column_stride == 1:
        return Access.DENSE if rows_differ else Access.PER_COLUMN
    is_transposed = row_stride == 1 and rows >= FEW_ROWS and matrix.dtype.itemsize == 4
    return Access.TRANSPOSED if is_transposed else Access.STRIDED
