"""Pointers. An index reads or writes one element, and a `Span` a vector of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from graphrun.kernels.language.control import loop, when
from graphrun.kernels.language.emitter import POINTER, WORD, cpu, emit, intrinsic, stack_slot
from graphrun.kernels.language.values import (
    BOOL,
    INT,
    INT32,
    DType,
    Number,
    Value,
    as_value,
    constant,
    llvm_type,
    smaller,
    vector,
    where,
)

_BYTE = np.dtype("uint8")
_FLAG = ir.IntType(32)


@dataclass(frozen=True)
class Span:
    """One vector's worth of indices from `start`.

    At the end of a row only `count` of them exist: the other lanes read as 0 and are not written.
    """

    start: Number
    count: Value | None = None

    @property
    def mask(self) -> Value:
        assert self.count is not None
        return lane_numbers(INT32) < self.count.to(INT32)

    def padded(self, value: Value, filler: Number) -> Value:
        """Return `value`, with `filler` in the lanes that do not exist."""
        return value if self.count is None else where(self.mask, value, filler)

    def indices(self) -> list[Value]:
        """Return each lane's index. Lanes that do not exist repeat the last one that does."""
        lanes = [as_value(lane) for lane in range(cpu().lanes)]
        last = None if self.count is None else self.count - 1
        return [self.start + (lane if last is None else smaller(lane, last)) for lane in lanes]


def spans(first: Number, stop: Number | None = None) -> Iterator[Span]:
    """Loop over a range in vectors.

    The body of `for span in spans(...)` is emitted twice: as a loop over whole vectors, and for the
    masked remainder.
    """
    start, stop = (0, first) if stop is None else (first, stop)
    remainder = (as_value(stop) - start) % cpu().lanes
    with loop(start, stop - remainder, cpu().lanes) as index:
        yield Span(index)
    with when(remainder > 0):
        yield Span(stop - remainder, remainder)


def lane_numbers(dtype: DType) -> Value:
    """Return the vector 0, 1, 2 and so on."""
    return vector([constant(lane, dtype, 1) for lane in range(cpu().lanes)])


class Pointer:
    """A typed address. It need not be aligned, as weights are read straight from mapped files."""

    def __init__(self, instruction: Any, dtype: DType) -> None:
        self.ir = instruction
        self.dtype = dtype
        self._stored = _BYTE if dtype == BOOL else dtype

    @classmethod
    def at(cls, address: Value, dtype: DType) -> Pointer:
        return cls(emit().inttoptr(address.ir, POINTER), dtype)

    @property
    def address(self) -> Value:
        return Value(emit().ptrtoint(self.ir, WORD), INT)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.ir, dtype)

    def __add__(self, offset: Number) -> Pointer:
        element = llvm_type(self._stored)
        moved = emit().gep(self.ir, [as_value(offset, INT).ir], source_etype=element)
        return Pointer(moved, self.dtype)

    def __getitem__(self, index: Number | Span) -> Value:
        is_span = isinstance(index, Span)
        pointer = (self + (index.start if isinstance(index, Span) else index)).ir
        kind = llvm_type(self._stored, cpu().lanes if is_span else 1)
        if isinstance(index, Span) and index.count is not None:
            operands = pointer, _FLAG(1), index.mask.ir, ir.Constant(kind, None)
            loaded = intrinsic("masked.load.{3}.p0", kind, *operands)
        else:
            loaded = emit().load(pointer, typ=kind, align=1)
        return Value(loaded, self._stored).to(self.dtype)

    def __setitem__(self, index: Number | Span, number: Number) -> None:
        value = as_value(number, self.dtype).to(self._stored)
        if not isinstance(index, Span):
            emit().store(value.ir, (self + index).ir, align=1)
            return
        operands = value.spread(cpu().lanes).ir, (self + index.start).ir
        if index.count is None:
            emit().store(*operands, align=1)
        else:
            intrinsic("masked.store.{0}.p0", ir.VoidType(), *operands, _FLAG(1), index.mask.ir)

    def read(self, lanes: int) -> Value:
        """Load a vector of any width."""
        return Value(emit().load(self.ir, typ=llvm_type(self.dtype, lanes), align=1), self.dtype)

    def write(self, value: Value) -> None:
        """Store a vector of any width and dtype."""
        emit().store(value.ir, self.ir, align=1)

    def gather(self, span: Span, stride: Value) -> Value:
        return vector([self[index * stride] for index in span.indices()])

    def scatter(self, span: Span, stride: Value, value: Value) -> None:
        # Last lane first, so that the lanes that do not exist are written over.
        for lane, index in reversed(list(enumerate(span.indices()))):
            self[index * stride] = value[lane] if value.lanes > 1 else value

    def prefetch(self, *, soon: bool = True) -> None:
        """Ask for a cache line: into the first cache if it is needed `soon`, else the second."""
        hints = _FLAG(0), _FLAG(3 if soon else 2), _FLAG(1)
        intrinsic("prefetch.p0", ir.VoidType(), self.ir, *hints)

    def atomic_read(self) -> Value:
        return Value(emit().load_atomic(self.ir, "seq_cst", 8, typ=WORD), INT)

    def atomic(self, operation: str, operand: Number) -> Value:
        """Apply `add`, `max` or `xchg` to a word that threads share, and give its old value."""
        return Value(emit().atomic_rmw(operation, self.ir, as_value(operand).ir, "seq_cst"), INT)


def constant_array(numbers: Sequence[float], dtype: DType) -> Pointer:
    """Put a small table among the kernel's constants."""
    module, kind = emit().module, ir.ArrayType(llvm_type(dtype), len(numbers))
    table = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
    table.initializer = ir.Constant(kind, [constant(each, dtype, 1).ir for each in numbers])
    table.global_constant, table.linkage, table.type = True, "private", POINTER
    return Pointer(table, dtype)


def local_array(dtype: DType, count: int) -> Pointer:
    """Allocate a small array on the stack."""
    return Pointer(stack_slot(llvm_type(dtype), count), dtype)
