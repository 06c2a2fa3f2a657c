"""Weights that stay in 2 to 16 bits, and are decoded in the kernels."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compiler.support import check, node, noise, rngs, sizes, threads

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
    assert check(nodes, feeds, weights) == ["take_columns_decoded"]


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("zeros", ["", "z"])
def test_gather_from_int4(dtype, zeros):
    rng = np.random.default_rng(0)
    codes, z = (random_bytes(rng, 40, length).astype(dtype) for length in (37, 3))
    nodes = [node(GATHER, f"b i s {zeros}", opset=1, block_size=16)]
    weights = {"b": codes, "s": noise(rng, 40, 3), "z": z}
    assert check(nodes, {"i": np.arange(40)}, weights) == ["take_columns_decoded"]
