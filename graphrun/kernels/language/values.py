"""Scalars and vectors, with Python's operators. Numbers and scalars broadcast, as in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np
from llvmlite import ir

from graphrun.kernels.language.emitter import cpu, emit, intrinsic, stack_slot

DType: TypeAlias = np.dtype[Any]

BOOL, FLOAT, DOUBLE, INT, INT32 = map(np.dtype, ("bool", "float32", "float64", "int64", "int32"))
UINT = np.dtype("uint64")
_LANE = ir.IntType(32)


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    special = {FLOAT: ir.FloatType(), DOUBLE: ir.DoubleType(), BOOL: ir.IntType(1)}
    element = special.get(dtype) or ir.IntType(8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _arithmetic(floating: str, signed: str, unsigned: str) -> Callable[[Value, Number], Value]:
    def operator(left: Value, right: Number) -> Value:
        a, b = unify(left, right)
        instruction = {"f": floating, "i": signed}.get(a.dtype.kind, unsigned)
        return Value(getattr(emit(), instruction)(a.ir, b.ir), a.dtype)

    return operator


def _reflected(operator: Callable[[Value, Number], Value]) -> Callable[[Value, Number], Value]:
    return lambda right, left: operator(*unify(left, right))


def _comparison(symbol: str) -> Callable[[Value, Number], Value]:
    def operator(left: Value, right: Number) -> Value:
        a, b = unify(left, right)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        instruction = {"f": floating, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return Value(getattr(emit(), instruction)(symbol, a.ir, b.ir), BOOL)

    return operator


class Value:
    """A scalar or a vector of one dtype. `//` and `%` are for integers that are not negative."""

    def __init__(self, instruction: Any, dtype: DType) -> None:
        self._instruction = instruction
        self.dtype = dtype
        self.lanes: int = getattr(instruction.type, "count", 1)

    @property
    def ir(self) -> Any:
        return self._instruction

    __add__ = _arithmetic("fadd", "add", "add")
    __sub__ = _arithmetic("fsub", "sub", "sub")
    __mul__ = _arithmetic("fmul", "mul", "mul")
    __truediv__ = _arithmetic("fdiv", "", "")
    __floordiv__ = _arithmetic("", "udiv", "udiv")
    __mod__ = _arithmetic("", "urem", "urem")
    __and__ = _arithmetic("", "and_", "and_")
    __or__ = _arithmetic("", "or_", "or_")
    __xor__ = _arithmetic("", "xor", "xor")
    __lshift__ = _arithmetic("", "shl", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __radd__ = _reflected(__add__)
    __rsub__ = _reflected(__sub__)
    __rmul__ = _reflected(__mul__)
    __rtruediv__ = _reflected(__truediv__)
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("this value exists only when the kernel runs; use `when` or `where`")

    def __neg__(self) -> Value:
        return Value(emit().fneg(self.ir), self.dtype) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == BOOL else -1)

    def __abs__(self) -> Value:
        return self.apply("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __getitem__(self, lane: int) -> Value:
        return Value(emit().extract_element(self.ir, _LANE(lane)), self.dtype)

    def apply(self, name: str, *others: Number) -> Value:
        """Call one of LLVM's elementwise intrinsics, such as `sqrt`, `floor` or `rint`."""
        operands = [operand.ir for operand in unify(self, *others)]
        return Value(intrinsic(name + ".{0}", operands[0].type, *operands), self.dtype)

    def is_nan(self) -> Value:
        return self.differs(self)

    def to(self, dtype: DType, *, fits: bool = False) -> Value:
        """Convert to `dtype`. With `fits`, a float is known to lie in the integer's range."""
        source, builder = self.dtype, emit()
        if source == dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        kind = llvm_type(dtype, self.lanes)
        if source.kind == "f" and dtype == UINT:  # The upper half would not fit an int64.
            is_high = self >= 2.0**63
            low = where(is_high, self - 2.0**63, self)._truncated(INT, fits).bits_as(UINT)
            return low ^ is_high.to(UINT) << 63
        if source.kind == "f" and dtype.kind != "f":
            return self._truncated(INT32 if np.can_cast(dtype, INT32) else INT, fits).to(dtype)
        if source.kind == "f":
            convert = builder.fpext if dtype == DOUBLE else builder.fptrunc
        elif dtype.kind == "f":
            convert = builder.sitofp if source.kind == "i" else builder.uitofp
        elif dtype.itemsize < source.itemsize:
            convert = builder.trunc
        else:
            convert = builder.sext if source.kind == "i" else builder.zext
        return Value(convert(self.ir, kind), dtype)

    def _truncated(self, dtype: DType, fits: bool) -> Value:
        # LLVM leaves an overflow undefined, so it gets the lowest integer, as x86 gives it.
        lowest = float(np.iinfo(dtype).min)
        safe = self if fits else where(abs(self) < -lowest, self, lowest)
        return Value(emit().fptosi(safe.ir, llvm_type(dtype, self.lanes)), dtype)

    def bits_as(self, dtype: DType) -> Value:
        """Reinterpret the bits as another dtype."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(emit().bitcast(self.ir, llvm_type(dtype, lanes)), dtype)

    def pick(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Shuffle lanes into a new vector. Those of `other` are numbered on from this one's."""
        second = self if other is None else other
        return Value(emit().shuffle_vector(self.ir, second.ir, _order(*lanes)), self.dtype)

    def spread(self, lanes: int) -> Value:
        """Broadcast a scalar to so many lanes."""
        return self if self.lanes == lanes else vector([self], lanes).pick([0] * lanes)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes to a scalar."""
        if self.lanes == 2:
            return combine(self[0], self[1])
        half = self.lanes // 2
        return combine(self.pick(range(half)), self.pick(range(half, self.lanes))).fold(combine)


Number: TypeAlias = Value | int | float


class Variable(Value):
    """A value that can change, to carry it round a loop or out of a branch."""

    def __init__(self, first: Number) -> None:
        first = as_value(first)
        super().__init__(first.ir, first.dtype)
        self._slot = stack_slot(first.ir.type)
        self.set(first)

    @property
    def ir(self) -> Any:
        return emit().load(self._slot, typ=self._instruction.type)

    def get(self) -> Value:
        """Return what it holds now, unaffected by later changes."""
        return Value(self.ir, self.dtype)

    def set(self, value: Number) -> None:
        emit().store(as_value(value, self.dtype).spread(self.lanes).ir, self._slot)

    def __iadd__(self, other: Number) -> Self:
        self.set(self + other)
        return self


def constant(number: float, dtype: DType = FLOAT, lanes: int | None = None) -> Value:
    """Return a constant vector of the CPU's width, unless `lanes` says otherwise."""
    element = ir.Constant(llvm_type(dtype), float(number) if dtype.kind == "f" else int(number))
    lanes = lanes or cpu().lanes
    return Value(
        ir.Constant(llvm_type(dtype, lanes), [element] * lanes) if lanes > 1 else element, dtype
    )


@cache
def _order(*lanes: int) -> Any:
    return ir.Constant(ir.VectorType(_LANE, len(lanes)), [_LANE(lane) for lane in lanes])


def as_value(number: Number, dtype: DType | None = None) -> Value:
    """Return a Python number as a scalar constant, and a `Value` as it is."""
    if isinstance(number, Value):
        assert dtype is None or number.dtype == dtype, f"{number.dtype} is mixed with {dtype}"
        return number
    return constant(
        number, (FLOAT if isinstance(number, float) else INT) if dtype is None else dtype, 1
    )


def unify(*numbers: Number) -> list[Value]:
    """Bring numbers to one dtype and one width."""
    values = [number for number in numbers if isinstance(number, Value)] or [as_value(numbers[0])]
    dtype, lanes = values[0].dtype, max(value.lanes for value in values)
    return [
        as_value(number, dtype).spread(lanes)
        if isinstance(number, Value)
        else constant(number, dtype, lanes)
        for number in numbers
    ]


def vector(scalars: Sequence[Value], lanes: int | None = None) -> Value:
    """Build a vector from scalars."""
    dtype = scalars[0].dtype
    result = ir.Constant(llvm_type(dtype, lanes or len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        result = emit().insert_element(result, scalar.ir, _LANE(lane))
    return Value(result, dtype)


def where(condition: Value, if_true: Number, if_false: Number) -> Value:
    a, b = unify(if_true, if_false)
    lanes = max(condition.lanes, a.lanes)
    return Value(emit().select(condition.ir, a.spread(lanes).ir, b.spread(lanes).ir), a.dtype)


def larger(first: Number, second: Number) -> Value:
    """Return the larger, in one instruction. If either is NaN, the result is `second`."""
    a, b = unify(first, second)
    return where(a > b, a, b)


def smaller(first: Number, second: Number) -> Value:
    """Return the smaller, in one instruction. If either is NaN, the result is `second`."""
    a, b = unify(first, second)
    return where(a < b, a, b)


def high_product(a: Value, b: Value) -> Value:
    """Return the upper 64 bits of the product of two uint64 scalars."""
    builder, wide = emit(), ir.IntType(128)
    product = builder.mul(builder.zext(a.ir, wide), builder.zext(b.ir, wide))
    return Value(builder.trunc(builder.lshr(product, wide(64)), llvm_type(UINT)), UINT)


def fma(a: Number, b: Number, c: Number) -> Value:
    """Compute `a * b + c`, fused where the CPU can."""
    first, *rest = unify(a, b, c)
    return first.apply("fmuladd", *rest) if first.dtype.kind == "f" else first * rest[0] + rest[1]
