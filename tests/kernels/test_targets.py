"""Kernels compile for CPUs that this one is not, into the instructions that they should."""

import numpy as np
import pytest

from graphrun.compiler.lowering import Compiler, emitter
from graphrun.compiler.program.weights import WeightStore
from graphrun.compiler.runtime.registers import Registers, ValueSlot
from graphrun.compiler.target import Target
from graphrun.ir import Graph
from graphrun.kernels import jit, machine, python_call
from graphrun.kernels.cpu import Cpu
from tests.compiler.support import node

AVX512 = "+f16c,+avx512f,+avx512vl,+avx512bw,+avx512vnni"
TARGETS = {
    ("aarch64", "generic", "+neon"): ["fmla", "isb", "fcvtl"],
    ("aarch64", "neoverse-n1", "+neon,+dotprod"): ["\tsdot"],
    ("aarch64", "neoverse-v1", "+neon,+dotprod,+i8mm"): ["\tsdot", "usdot"],
    ("x86_64", "icelake-server", AVX512): ["vpdpbusd", "vfmadd231ps", "zmm", "vcvtph2ps"],
    ("x86_64", "skylake-avx512", "+avx512vl,+avx512bw"): ["vpmaddubsw", "zmm"],
    ("x86_64", "alderlake", "+avx2,+avxvnni"): ["vpdpbusd", "ymm"],
}


@pytest.mark.parametrize(("target", "instructions"), TARGETS.items())
def test_kernels_compile(target, instructions, monkeypatch):
    n_bits = {"K": 8, "N": 8, "block_size": 16, "accuracy_level": 4}
    nodes = (
        node("Conv", "x w", "a", pads=[1, 1, 1, 1]),
        node("Conv", "a w", "b", strides=[2, 2]),
        node("Gelu", "b", "c"),
        node("MaxPool", "c", "d", kernel_shape=[2, 2]),
        node("MatMul", "d d", "e"),
        node("Softmax", "e", "f"),
        node("MatMul", "f d", "g"),
        node("LayerNormalization", "g scale", "h"),
        node("DynamicQuantizeLinear", "h", "i s z"),
        node("MatMulInteger", "i codes z", "j"),
        node("Cast", "j", "k", to=1),
        node("com.microsoft.MatMulNBits", "k nibbles scale", "l", opset=1, **n_bits),
        node("Cast", "halves", "m", to=1),
        node("MatMul", "l m"),
    )
    constants = {
        "w": np.ones((64, 64, 3, 3), "f4"),
        "scale": np.ones(8, "f4"),
        "codes": np.ones((8, 8), "i1"),
        "nibbles": np.ones((8, 1, 8), "u1"),
        "halves": np.ones((8, 200), "f2"),
    }
    cpu, listings, cached_code = Cpu.with_features(*target), {}, jit.cached_code

    def assemble(kernel, cpu):
        if kernel not in listings:
            listings[kernel] = jit.target_machine(cpu).emit_assembly(jit.optimized(kernel, cpu))

    # Subroutines come this way.
    monkeypatch.setattr(
        jit, "cached_code", lambda *given: assemble(*given[:2]) or cached_code(*given)
    )
    monkeypatch.setattr(emitter, "compiled", assemble)
    graph, registers = Graph(nodes, ("x",), ("y",), constants), Registers()
    ValueSlot(registers, "x").put(np.ones((1, 64, 20, 20), "f4"), 0)
    Compiler(graph, Target(cpu), WeightStore(graph)).block(0, registers)
    assemble(machine.ROUTINES[1], cpu)
    assert [name for name in instructions if name not in "".join(listings.values())] == []
    assert all(jit.machine_code(each, cpu) for each in (*machine.ROUTINES, *python_call.ROUTINES))
    assert jit.machine_code(next(k for k in listings if "attention" in repr(k)), cpu)
