"""Instructions that differ between CPUs, each with a form that runs on any."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from graphrun.kernels.language.emitter import SIGNATURE, cpu, emit, intrinsic
from graphrun.kernels.language.memory import Pointer
from graphrun.kernels.language.values import INT32, DType, Value, Variable, constant, llvm_type

INT8, UINT8, INT16 = map(np.dtype, ("int8", "uint8", "int16"))

# By the number of 32-bit lanes: a feature, and the intrinsics that it brings for summing the
# products of adjacent int16, and of adjacent bytes.
_MULTIPLIERS = {
    4: ("sse4.2", "x86.sse2.pmadd.wd", "x86.ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "x86.avx2.pmadd.wd", "x86.avx2.pmadd.ub.sw"),
    16: ("avx512bw", "x86.avx512.pmaddw.d.512", "x86.avx512.pmaddubs.w.512"),
}
# Two products of a uint8 and a number up to this size still fit an int16.
SMALL_BYTE = 64
# Half as many products of a 4-bit value and an int8 do too.
SHORT_SUM = 32


def add_pair_products(total: Value, a: Value, b: Value) -> Value:
    """Add the products of the two int16 in each 32-bit lane of `a` and `b` to `total`."""
    feature, name, _ = _MULTIPLIERS[total.lanes]
    if not cpu().has(feature):
        return total + _products(a, INT16, b, INT16)
    pairs = a.bits_as(INT16).ir, b.bits_as(INT16).ir
    return _optimization_barrier(total + Value(intrinsic(name, total.ir.type, *pairs), INT32))


def _optimization_barrier(vector: Value) -> Value:
    """Return `vector` through empty inline assembly.

    Otherwise LLVM regroups a run of integer sums until the registers overflow.
    """
    kind = vector.ir.type
    return Value(
        emit().asm(ir.FunctionType(kind, [kind]), "", "=v,0", [vector.ir], False), vector.dtype
    )


def finish_before_loading(vectors: Sequence[Value]) -> None:
    """Have LLVM compute `vectors` before any load that follows. It emits no instruction.

    Otherwise it loads far ahead and runs out of registers, though x86 would look ahead by itself.
    """
    if cpu().is_x86:
        operands = [vector.ir for vector in vectors]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        emit().asm(kind, "", "v," * len(operands) + "~{memory}", operands, True)


def add_byte_products(total: Value, a: Value, b: Value) -> Value:
    """Add the products of four uint8 in each lane of `a`, and four int8 of `b`, to `total`."""
    if cpu().has("i8mm"):
        return _arm_dot("usdot", total, a, b)
    if cpu().has("dotprod"):  # It takes signed bytes only, and `a` is `(a - 128) + 128`.
        tops = constant(-0x7F7F7F80, INT32)
        return _arm_dot("sdot", total, a ^ tops, b) - _arm_dot("sdot", constant(0, INT32), tops, b)
    if not (cpu().has("avx512vnni") or cpu().has("avxvnni")):
        return total + _products(a, UINT8, b, INT8)
    # Newer versions of LLVM take bytes here, and upgrade this older form as they read it.
    name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
    return Value(intrinsic(name, total.ir.type, total.ir, a.ir, b.ir), INT32)


def _arm_dot(name: str, total: Value, a: Value, b: Value) -> Value:
    operands = total.ir, a.bits_as(INT8).ir, b.bits_as(INT8).ir
    return Value(intrinsic(f"aarch64.neon.{name}.{{0}}.{{1}}", total.ir.type, *operands), INT32)


def add_small_byte_products(total: Value, a: Value, b: Value) -> Value:
    """Do `add_byte_products`, where no byte of `b` exceeds SMALL_BYTE in size.

    Only then is the instruction for bytes that older CPUs have sure not to saturate.
    """
    if not cpu().has(_MULTIPLIERS[total.lanes][0]):
        return total + _products(a, UINT8, b, INT8)
    return _add_pairs(total, _byte_pairs(a, b))


def _byte_pairs(a: Value, b: Value) -> Value:
    kind, name = llvm_type(INT16, 2 * a.lanes), _MULTIPLIERS[a.lanes][2]
    return Value(intrinsic(name, kind, a.bits_as(UINT8).ir, b.bits_as(INT8).ir), INT16)


def _add_pairs(total: Value, pairs: Value) -> Value:
    ones = constant(1, INT16, pairs.lanes)
    return add_pair_products(total, pairs.bits_as(INT32), ones.bits_as(INT32))


class QuantizedSums:
    """Accumulates as `add_byte_products` does, where the uint8 hold only so many `bits`.

    Without `byte_products`, x86 adds in int16: it takes at most SHORT_SUM terms, and 4 bits.
    """

    def __init__(self, bits: int) -> None:
        self._bits = bits
        self._is_short = not cpu().byte_products and cpu().has(_MULTIPLIERS[cpu().lanes][0])
        self._total = Variable(constant(0, INT32))

    def add(self, quantized: Value, b: Value) -> None:
        total = self._total.get()
        if self._is_short:
            total = _optimization_barrier(
                (total.bits_as(INT16) + _byte_pairs(quantized, b)).bits_as(INT32)
            )
        elif cpu().has("dotprod") and self._bits < 8:
            total = _arm_dot("sdot", total, quantized, b)
        else:
            total = add_byte_products(total, quantized, b)
        self._total.set(total)

    def get(self) -> Value:
        total = self._total.get()
        return _add_pairs(constant(0, INT32), total.bits_as(INT16)) if self._is_short else total


def _products(a: Value, a_dtype: DType, b: Value, b_dtype: DType) -> Value:
    """Sum the products of the small integers in each lane, by shifts, on any CPU."""
    bits = 8 * a_dtype.itemsize

    def part(words: Value, dtype: DType, start: int) -> Value:
        signed = (words << 32 - bits - start) >> 32 - bits
        return signed if dtype.kind == "i" else signed & (1 << bits) - 1

    first, *rest = (part(a, a_dtype, at) * part(b, b_dtype, at) for at in range(0, 32, bits))
    return sum(rest, first)


def pause() -> None:
    """Tell the CPU that this thread is only waiting."""
    if cpu().is_x86:
        intrinsic("x86.sse2.pause", ir.VoidType())
    else:
        intrinsic("aarch64.isb", ir.VoidType(), ir.IntType(32)(15))


def call(address: Value, words: Pointer, fault: Pointer, task: Value, scratch: Pointer) -> None:
    """Call another kernel."""
    function = emit().inttoptr(address.ir, SIGNATURE.as_pointer())
    emit().call(function, [words.ir, fault.ir, task.ir, scratch.ir])
