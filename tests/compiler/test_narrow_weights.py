"""Weights that stay in 2 to 16 bits, and are decoded in the kernels."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun import GraphrunError, compiler
from graphrun.ir import Graph, Program, TensorType
from graphrun.ir.dtypes import code_of_dtype
from graphrun.kernels.language.halves import fast_half_dtypes
from graphrun.model import Model, profile
from tests.compiler.support import assert_close, check, models, node, noise, rngs, sizes, threads

N_BITS, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"


def random_bytes(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def n_bits_weights(rng, depth, columns, bits, block, zeros):
    blocks = -(-depth // block)
    weights = {"b": random_bytes(rng, columns, blocks, block * bits // 8)}
    weights["s"] = noise(rng, columns, blocks)
    if zeros == "packed":
        weights["z"] = random_bytes(rng, columns, -(-blocks * bits // 8))
    elif zeros == "float":
        weights["z"] = noise(rng, columns, blocks) + 2 ** (bits - 1)
    return weights


def whole_bytes(rng, *shape):
    """Rounding to int8 changes none of these, since 127 is the largest in every run."""
    values = rng.integers(-127, 128, shape).astype("f4")
    values[..., ::16] = 127
    return values * 2.0 ** rng.integers(-2, 3, (*shape[:-1], 1)).astype("f4")


@pytest.mark.usefixtures("each_cpu")
@pytest.mark.parametrize(
    ("bits", "zeros", "level"),
    [(4, None, 4), (4, "packed", 0), (8, "float", 4), (2, "packed", 4)],
)
@settings(max_examples=12)
@given(rngs, sizes, st.integers(1, 300), sizes, st.sampled_from([16, 32, 64, 256]), threads)
def test_matmul_n_bits(bits, zeros, level, rng, rows, depth, columns, block, threads):
    columns += 1
    weights = n_bits_weights(rng, depth, columns, bits, block, zeros) | {"c": noise(rng, columns)}
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    inputs = f"a b s {'z' if zeros else '_'} _ c"
    nodes = [node(N_BITS, inputs, "p", opset=1, accuracy_level=level, **sizes), node("Neg", "p")]
    feeds = {"a": whole_bytes(rng, 2, rows, depth)}
    ran = check(nodes, feeds, weights, threads=threads, tolerance=1e-5)
    assert ran[-1] == "block_matmul"
    assert level == 4 or "quantize_runs" not in ran


@pytest.mark.usefixtures("each_cpu")
@pytest.mark.parametrize(("zeros", "level"), [(None, 4), ("packed", 0)])
@settings(max_examples=8)
@given(rngs, st.integers(1, 300), st.integers(2, 300), threads)
def test_matmul_n_bits_for_one_row(zeros, level, rng, depth, columns, threads):
    weights = n_bits_weights(rng, depth, columns, 4, 32, zeros)
    sizes = {"K": depth, "N": columns, "block_size": 32}
    nodes = [node(N_BITS, "a b s" + " z" * bool(zeros), opset=1, accuracy_level=level, **sizes)]
    ran = check(nodes, {"a": whole_bytes(rng, 1, depth)}, weights, threads=threads, tolerance=1e-5)
    assert ran[-1] == "block_matvec"


@pytest.mark.usefixtures("each_cpu")
def test_the_largest_codes_do_not_saturate():
    weights = {"b": np.full((3, 1, 128), 255, "u1"), "s": np.ones((3, 1), "f4")}
    nodes = [node(N_BITS, "a b s", opset=1, accuracy_level=4, K=256, N=3, block_size=256)]
    assert "quantize_runs" in check(nodes, {"a": np.full((2, 256), -127, "f4")}, weights)


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (8, True), (2, True)])
@settings(max_examples=8)
@given(rngs, sizes, st.integers(1, 9), st.sampled_from([16, 32, 128]))
def test_gather_from_bytes(bits, has_zeros, rng, count, words, block):
    weights = n_bits_weights(rng, words * 32 // bits, count, bits, block, has_zeros and "packed")
    weights["b"] = random_bytes(rng, count, 4 * words)
    nodes = [node(GATHER, "b i s" + " z" * has_zeros, opset=1, bits=bits, block_size=block)]
    feeds = {"i": rng.integers(-count - 2, count + 2, (2, 5))}
    assert check(nodes, feeds, weights) == ["gather_dequantized"]


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("zeros", ["", "z"])
def test_gather_from_int4(dtype, zeros):
    rng = np.random.default_rng(0)
    codes, z = (random_bytes(rng, 40, length).astype(dtype) for length in (37, 3))
    nodes = [node(GATHER, f"b i s {zeros}", opset=1, block_size=16)]
    weights = {"b": codes, "s": noise(rng, 40, 3), "z": z}
    assert check(nodes, {"i": np.arange(40)}, weights) == ["gather_dequantized"]


CODES = ["int8", "uint8", ml_dtypes.int4, ml_dtypes.uint4]


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize(
    ("stored", "scales", "attributes", "form", "is_narrow"),
    [
        ((70, 48), (), {}, "plain", True),
        ((70, 48), (48,), {"axis": 1}, "plain", True),
        ((300, 48), (48,), {"axis": -1}, "plain", True),
        ((70, 48), (5, 48), {"axis": 0, "block_size": 16}, "plain", True),
        ((48, 70), (48,), {"axis": 0}, "transposed", True),
        ((48, 70), (48, 3), {"axis": 1, "block_size": 32}, "gemm", True),
        ((48, 4, 16), (48, 4, 1), {"axis": 2, "block_size": 16}, "gemm", True),
        ((192, 16), (192,), {"axis": 0}, "transposed", True),
        ((70, 48), (70,), {"axis": 0}, "plain", False),
        ((70, 48), (70, 3), {"axis": 1, "block_size": 16}, "plain", False),
        ((70, 48), (7, 48), {"axis": 0, "block_size": 10}, "plain", False),
        ((48, 70), (70,), {"axis": 1}, "gemm", False),
    ],
)
def test_dequantized_weights(stored, scales, attributes, form, is_narrow):
    rng = np.random.default_rng(0)
    for dtype, zeros in product(CODES, ("", "z")):
        codes, z = (random_bytes(rng, *shape).astype(dtype) for shape in (stored, scales))
        weights = {"b": codes, "s": noise(rng, *scales), "z": z}
        weights["shape"] = np.array([-1, 48] if form == "plain" else [48, -1])
        nodes = [
            node("DequantizeLinear", f"b s {zeros}", "d", **attributes),
            node("Reshape", "d shape", "w"),
            node("Transpose", "w", "t", perm=[1, 0] if form == "transposed" else [0, 1]),
            node("Gemm", "a t", transB=1) if form == "gemm" else node("MatMul", "a t"),
        ]
        ran = check(nodes, {"a": noise(rng, 9, codes.size // 48)}, weights)
        assert ran[-1] == ("block_matmul" if is_narrow else "matmul")


halves = pytest.mark.parametrize("half", [np.dtype("f2"), np.dtype(ml_dtypes.bfloat16)], ids=str)


@pytest.mark.usefixtures("each_cpu")
@halves
def test_casts_of_every_half_and_every_tie(half):
    every = np.arange(1 << 16).astype("u2").view(half)
    with np.errstate(all="ignore"):
        wide = every.astype("f4")
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    floats = np.concatenate([wide, ties, *near, np.array([65520, -1e30, 3.4e38, 1e-30], "f4")])
    for x, dtype in ((every, wide.dtype), (floats, half)):
        compiled, reference = models([node("Cast", "x", to=code_of_dtype(dtype))], ["x"])
        actual, expected = (model.run({"x": x})["y"] for model in (compiled, reference))
        assert actual.dtype == dtype
        assert [each.runner for each in profile(compiled, {"x": x})] == ["elementwise"]
        np.testing.assert_array_equal(actual.astype("f4"), expected.astype("f4"))
        np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


@pytest.mark.usefixtures("each_cpu")
@halves
@settings(max_examples=8)
@given(rngs, sizes, st.sampled_from([33, 70, 1100]), st.booleans(), threads)
def test_weights_of_16_bits(half, rng, rows, depth, is_transposed, threads):
    b = noise(rng, *(45, depth)[:: 1 if is_transposed else -1]).astype(half)
    nodes = [node("Cast", "b", "w", to=1), node("Gemm", "a w", transB=int(is_transposed))]
    feeds = {"a": noise(rng, rows, depth)}
    compiled, reference = models(nodes, feeds, {"b": b}, threads=threads)
    assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"])
    assert kept_dtypes(compiled, feeds) == {half}


def kept_dtypes(model, feeds):
    kept = model._engine(("y",), feeds)._weights._kept.values()
    return {x.dtype for x in kept if isinstance(x, np.ndarray)}


@pytest.mark.usefixtures("each_cpu")
@halves
@settings(max_examples=8)
@given(rngs, sizes, st.sampled_from([70, 1500]), st.booleans(), threads)
def test_floats_that_fit_16_bits_are_kept_so(half, rng, rows, depth, is_transposed, threads):
    """One weight that does not fit, in a column of its own, keeps the others in float32."""
    b = rng.standard_normal((45, depth)).astype(half).astype("f4")
    b[0, :3] = np.inf, -0.0, 2.0**-24
    odd = b.copy()
    odd[-1, -1] = np.nextafter(odd[-1, -1], np.inf)
    nodes, feeds = [node("Gemm", "a b", transB=int(is_transposed))], {"a": noise(rng, rows, depth)}
    (narrow, reference), (wide, _) = (
        models(nodes, feeds, {"b": x if is_transposed else x.T.copy()}, threads=threads)
        for x in (b, odd)
    )
    y = narrow.run(feeds)["y"]
    assert_close(y, reference.run(feeds)["y"])
    np.testing.assert_array_equal(y[:, :-1], wide.run(feeds)["y"][:, :-1])
    is_cheap = half in fast_half_dtypes(compiler.target_cpu())
    assert kept_dtypes(narrow, feeds) == {half if is_cheap else b.dtype}
    assert kept_dtypes(wide, feeds) == {b.dtype}


@halves
def test_embeddings_that_fit_16_bits_are_kept_so(half):
    table = np.random.default_rng(0).standard_normal((4000, 70)).astype(half).astype("f4")
    compiled, _ = models([node("Gather", "table i")], ["i"], {"table": table})
    feeds = {"i": np.array([[0, -1, 17], [3999, 17, -4000]])}
    np.testing.assert_array_equal(compiled.run(feeds)["y"], table[feeds["i"]], strict=True)
    is_cheap = half in fast_half_dtypes(compiler.target_cpu())
    assert kept_dtypes(compiled, feeds) == {half if is_cheap else table.dtype}
    with pytest.raises(GraphrunError, match="4000"):
        compiled.run({"i": np.array([[1, 2], [4000, 3]])})


@pytest.mark.usefixtures("guard_pages")
@halves
@pytest.mark.parametrize("rows", [1, 9])
def test_scales_that_fit_16_bits_are_kept_so(half, rows):
    rng = np.random.default_rng(0)
    weights = n_bits_weights(rng, 256, 70, 4, 16, "packed")
    weights["s"] = weights["s"].astype(half).astype("f4")
    weights["table"] = weights["b"].reshape(70, -1)
    nodes = [
        node(GATHER, "table i s z", "a", opset=1, bits=4, block_size=16),
        node(N_BITS, "a b s z", opset=1, K=256, N=70, block_size=16),
    ]
    feeds = {"i": rng.integers(0, 70, rows)}
    compiled, reference = models(nodes, feeds, weights)
    assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"])
    assert kept_dtypes(compiled, feeds) == {half, np.dtype("i4"), np.dtype("u1")}


@pytest.mark.parametrize(("exact", "expected"), [(False, 300), (True, np.inf)])
def test_float16_overflows_on_the_way_only_if_exact(exact, expected):
    nodes = node("Mul", "x x", "square"), node("Sqrt", "square")
    graph = Graph(nodes, ("x",), ("y",), {}, {"x": TensorType(np.dtype("f2"), (3,))})
    model = Model(Program(graph, {"": 21}), engine="compiled", exact=exact)
    feeds = {"x": np.full(3, 300, "f2")}
    assert_close(model.run(feeds)["y"], np.full(3, expected, "f2"), 0)
    assert [each.runner for each in profile(model, feeds)] == ["elementwise"]
