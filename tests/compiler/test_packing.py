"""How weights are stored: once, no wider than in the file, and the same for several CPUs."""

import numpy as np
import pytest

from graphrun import GraphrunError, compiler
from graphrun.compiler.program import recipes
from graphrun.compiler.program.weights import Recipe
from graphrun.compiler.target import Target
from graphrun.kernels.cpu import Cpu
from tests.compiler.support import assert_close, blocks, models, node, noise

WIDEST = Cpu.with_features("x86_64", "x86-64-v4", "+avx512vl,+avx512vnni,+f16c")
rng = np.random.default_rng(0)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def rows(depth, dtype="f4"):
    make = (lambda *shape: noise(rng, *shape)) if dtype == "f4" else lambda *s: integers(dtype, *s)
    return [make(count, depth) for count in (1, 3, 29)]


def images(channels, dtype="f4"):
    shapes = (1, channels, 3, 4), (2, channels, 17, 16)
    return [noise(rng, *s) if dtype == "f4" else integers(dtype, *s) for s in shapes]


IDS = [np.array([5]), np.array([[0, -1, 17], [499, -500, 64]])]
CAST, DEQUANTIZE = node("Cast", "w", "v", to=1), node("DequantizeLinear", "w s", "v", axis=0)
LOOKUP = [node("Gather", "v x", "rows"), node("Transpose", "v", "t"), node("MatMul", "rows t")]
CONV = node("Conv", "x v", pads=[1] * 4)
HALF_LOOKUP = [
    node("Gather", "w x", "halves"),
    node("Cast", "halves", "rows", to=1),
    node("Transpose", "w", "t"),
    node("Cast", "t", "v", to=1),
    node("MatMul", "rows v"),
]
# For each: the nodes, the weights, and some values of the input.
CASES = {
    "matmul": ([node("MatMul", "x w")], {"w": noise(rng, 70, 190)}, rows(70)),
    "deep": ([node("MatMul", "x w")], {"w": noise(rng, 1600, 48)}, rows(1600)),
    "half": ([CAST, node("MatMul", "x v")], {"w": noise(rng, 70, 128).astype("f2")}, rows(70)),
    "winograd": ([CONV], {"v": noise(rng, 64, 180, 3, 3)}, images(180)),
    "half conv": ([CAST, CONV], {"w": noise(rng, 64, 48, 3, 3).astype("f2")}, images(48)),
    "dequantized conv": (
        [DEQUANTIZE, CONV],
        {"w": integers("i1", 64, 48, 3, 3), "s": noise(rng, 64)},
        images(48),
    ),
    "dequantized transpose": (
        [node("DequantizeLinear", "w s", "v"), node("ConvTranspose", "x v", strides=[2, 2])],
        {"w": integers("i1", 48, 64, 3, 3), "s": noise(rng, 64)},
        images(48),
    ),
    "int8": ([node("MatMulInteger", "x w")], {"w": integers("i1", 71, 128)}, rows(71, "u1")),
    "uint8": (
        [node("ConvInteger", "x w _ z", pads=[1] * 4)],
        {"w": integers("u1", 256, 16, 3, 3), "z": integers("u1", 256)},
        images(16, "i1"),
    ),
    "int4": (
        [node("com.microsoft.MatMulNBits", "x w s", opset=1, K=256, N=96, block_size=32)],
        {"w": integers("u1", 96, 8, 16), "s": noise(rng, 96, 8)},
        rows(256),
    ),
    "tied": (LOOKUP, {"v": noise(rng, 500, 40)}, IDS),
    "tied half": (HALF_LOOKUP, {"w": noise(rng, 500, 40).astype("f2")}, IDS),
    "tied int8": ([DEQUANTIZE, *LOOKUP], {"w": integers("i1", 500, 40), "s": noise(rng, 500)}, IDS),
    "added half": (
        [CAST, node("Add", "x v")],
        {"w": noise(rng, 20_000).astype("f2")},
        rows(20_000),
    ),
    "lstm": (
        [node("LSTM", "x w r", hidden_size=32)],
        {"w": noise(rng, 1, 128, 20), "r": noise(rng, 1, 128, 32) / 32},
        [noise(rng, 3, batch, 20) for batch in (1, 9)],
    ),
}


def stored(case, monkeypatch, cpu=None):
    """Run a case with weights packed for the widest CPU, and give the constants that it reads."""
    nodes, weights, inputs = CASES[case]

    def target(*given, **more):
        made = Target(*given, **more)
        return made._replace(cpu=cpu or made.cpu, packed_for=WIDEST)

    monkeypatch.setattr(compiler, "Target", target)
    compiled, reference = models(nodes, ["x"], weights)
    for x in inputs:
        assert_close(compiled.run({"x": x})["y"], reference.run({"x": x})["y"], 1e-5)
    operands = (x for block in blocks(compiled, {"x": x}) for line in block.body for x in line)
    named = {x for x in operands if type(x) is Recipe and x.function is not recipes.zeroed}
    return [compiled._engine(("y",), {"x": x})._weights.kept(recipe) for recipe in named]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("guard_pages")
def test_cpus_share_one_copy_of_the_weights(case, monkeypatch):
    if not compiler.target_cpu().has("avx2"):
        pytest.skip("the host cannot run this code")
    narrow = Cpu.with_features("x86_64", "x86-64-v3", "+avx2,+f16c")
    contents = {x.tobytes() for cpu in (None, narrow) for x in stored(case, monkeypatch, cpu)}
    assert sum(map(len, contents)) < 1.1 * sum(x.nbytes for x in CASES[case][1].values()) + 2048


@pytest.mark.parametrize("case", ["tied", "tied half", "tied int8"])
def test_a_packed_table_is_stored_once_and_checks_its_indices(case, monkeypatch):
    nodes, weights, _ = CASES[case]
    assert sum(x.nbytes > 10_000 for x in stored(case, monkeypatch)) == 1
    with pytest.raises(GraphrunError, match=r"Gather.*index -501 is out of range .* length 500"):
        models(nodes, ["x"], weights)[0].run({"x": np.array([1, -501])})
