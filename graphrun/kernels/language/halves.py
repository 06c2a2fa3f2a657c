"""float16 and bfloat16. Kernels only convert them, and read them as int16."""

import ml_dtypes
import numpy as np
from llvmlite import ir

from graphrun.kernels.cpu import Cpu
from graphrun.kernels.language.emitter import cpu, emit
from graphrun.kernels.language.values import (
    DOUBLE,
    FLOAT,
    INT32,
    DType,
    Value,
    llvm_type,
    smaller,
    where,
)

_FLOAT16, _INT16, _UINT16 = map(np.dtype, ("float16", "int16", "uint16"))
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = frozenset({_FLOAT16, _BFLOAT16})
# As bits of a float32: infinity, float16's least normal number, and the exponents' difference.
_INFINITY, _LEAST_NORMAL, _REBIAS = 0xFF << 23, 113 << 23, 112 << 23
# Floats from 0.5 to 1 are as far apart as float16's subnormal numbers.
_ONE_HALF = 126 << 23


def widened(bits: Value, dtype: DType) -> Value:
    """Convert the bits of a float16 or bfloat16 to float32."""
    if dtype == _FLOAT16 and _converts_float16(cpu()):
        half = emit().bitcast(bits.ir, _half_type(bits.lanes))
        return Value(emit().fpext(half, llvm_type(FLOAT, bits.lanes)), FLOAT)
    word = bits.bits_as(_UINT16).to(INT32)
    if dtype == _BFLOAT16:
        return (word << 16).bits_as(FLOAT)
    size = word & 0x7FFF
    normal = (size << 13) + _REBIAS
    subnormal = (size.to(FLOAT) * 2.0**-24).bits_as(INT32)
    wide = where(size < 0x400, subnormal, where(size < 0x7C00, normal, normal | _INFINITY))
    return (wide | (word & 0x8000) << 16).bits_as(FLOAT)


def narrowed(x: Value, dtype: DType) -> Value:
    """Round a number to the nearest `dtype`, ties to even."""
    x = x.to(FLOAT) if np.can_cast(x.dtype, FLOAT) else _rounded_to_odd(x.to(DOUBLE))
    if dtype == _FLOAT16 and _converts_float16(cpu()):
        half = emit().fptrunc(x.ir, _half_type(x.lanes))
        return Value(emit().bitcast(half, llvm_type(_INT16, x.lanes)), dtype)
    size = abs(x).bits_as(INT32)
    if dtype == _BFLOAT16:
        code = _rounded_off(size, 16)
    else:
        subnormal = (abs(x) + 0.5).bits_as(INT32) - _ONE_HALF
        normal = smaller(_rounded_off(size - _REBIAS, 13), 0x7C00)
        code = where(size < _LEAST_NORMAL, subnormal, normal)
    signed = where(x.is_nan(), 0x7FC0, code) | x.bits_as(INT32) >> 16 & 0x8000
    return signed.to(_INT16).bits_as(dtype)


def _rounded_to_odd(x: Value) -> Value:
    """Convert a float64 to a float32 that can be rounded again, as if for the first time."""
    near = x.to(FLOAT)
    back = near.to(DOUBLE)
    toward_zero = near.bits_as(INT32) - (abs(back) > abs(x)).to(INT32)
    return (toward_zero | back.differs(x).to(INT32)).bits_as(FLOAT)


def _rounded_off(word: Value, bits: int) -> Value:
    """Shift right by `bits`, rounding ties to even."""
    return word + ((1 << bits - 1) - 1) + (word >> bits & 1) >> bits


def fast_half_dtypes(target: Cpu) -> tuple[DType, ...]:
    """Return the 16-bit floats that this CPU widens in an instruction or two."""
    return (_BFLOAT16, _FLOAT16) if _converts_float16(target) else (_BFLOAT16,)


def _converts_float16(target: Cpu) -> bool:
    """Whether the CPU converts float16 itself. Elsewhere LLVM would call a library."""
    return not target.is_x86 or target.has("f16c")


def _half_type(lanes: int) -> ir.Type:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)
