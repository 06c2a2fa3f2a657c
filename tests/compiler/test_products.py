import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphrun import GraphrunError
from graphrun.model import profile
from tests.compiler.support import (
    check,
    models,
    node,
    noise,
    rngs,
    sizes,
    small,
    split_weights,
    threads,
    with_specials,
)

pytestmark = pytest.mark.usefixtures("each_cpu")

stacks = st.sampled_from([((), ()), ((2,), ()), ((2, 3), (3,)), ((3, 1), (1, 2)), ((), (2,))])


@given(rngs, stacks, sizes, sizes | st.just(1100), sizes, st.booleans(), threads)
def test_matmul(rng, stack, rows, depth, columns, is_constant, threads):
    a = with_specials(rng, noise(rng, *stack[0], rows, depth))
    given = split_weights(is_constant, {"a": a}, b=noise(rng, *stack[1], depth, columns))
    ran = check([node("MatMul", "a b")], *given, threads=threads, tolerance=1e-5)
    is_dot = columns == 1 and (rows == 1 or (not stack[1] and depth >= 32))
    assert "numpy" not in ran and (ran[-1] != "matmul") == (is_dot or depth == 1)


@pytest.mark.parametrize("op", ["MatMul", "Gemm"])
@pytest.mark.parametrize(("rows", "depth"), [(1, 20_000), (70, 33)])
def test_one_column_is_a_dot_product_for_each_row(op, rows, depth):
    rng = np.random.default_rng(0)
    nodes = [node(op, "a b", "z"), node("Tanh", "z")]
    ran = check(nodes, {"a": noise(rng, rows, depth) / 64}, {"b": noise(rng, depth, 1)})
    assert not {"matmul", "numpy"} & set(ran)


@pytest.mark.parametrize(
    ("a", "b"),
    [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((0, 5), (5, 3)), ((2, 0), (0, 3))],
)
def test_matmul_of_vectors_and_empty_matrices(a, b):
    rng = np.random.default_rng(0)
    check([node("MatMul", "a b")], {"a": noise(rng, *a), "b": noise(rng, *b)})


@pytest.mark.parametrize("bias", [(), (33,), (9, 1), (9, 33)])
@pytest.mark.parametrize(("trans_a", "trans_b", "alpha"), [(0, 1, 1.0), (1, 0, 0.5)])
def test_gemm_takes_in_its_bias_and_activation(bias, trans_a, trans_b, alpha):
    rng = np.random.default_rng(0)
    a, b = noise(rng, 9, 40), noise(rng, 40, 33)
    gemm = node("Gemm", "a b c", "z", transA=trans_a, transB=trans_b, alpha=alpha)
    constants = {"b": b.T if trans_b else b, "c": noise(rng, *bias)}
    ran = check([gemm, node("Relu", "z")], {"a": a.T if trans_a else a}, constants)
    assert ran.count("matmul") == 1
    assert ran[-1] == "matmul"


@given(rngs, st.integers(100, 300), st.integers(100, 400), st.integers(100, 400), threads)
def test_large_products_are_cut_into_blocks(rng, rows, depth, columns, threads):
    feeds = {"a": noise(rng, rows, depth), "r": np.ascontiguousarray(noise(rng, rows, columns))}
    nodes = [node("MatMul", "a b", "z"), node("Add", "z r")]
    assert check(nodes, feeds, {"b": noise(rng, depth, columns)}, threads=threads) == ["matmul"]


@settings(max_examples=8)
@given(rngs, stacks, sizes, st.integers(1537, 4000), st.booleans(), threads)
def test_deep_products_are_summed_in_parts(rng, stack, rows, depth, is_constant, threads):
    a = with_specials(rng, noise(rng, *stack[0], rows, depth))
    weights = {"b": noise(rng, *stack[1], depth, 20), "c": noise(rng, 20)}
    nodes = [node("MatMul", "a b", "z"), node("Add", "z c", "biased"), node("Relu", "biased")]
    ran = check(nodes, *split_weights(is_constant, {"a": a}, **weights), threads=threads)
    assert "numpy" not in ran
    assert ran.count("matmul") > 1 or not is_constant


@pytest.mark.parametrize(
    ("channels", "kernel", "pad"), [(2100, 1, 0), (200, 3, 1), (200, 3, 0), (70, 5, 2), (1, 41, 20)]
)
def test_deep_convolutions_are_summed_in_parts(channels, kernel, pad):
    rng = np.random.default_rng(0)
    nodes = [node("Conv", "x w b", "z", strides=[2, 2], pads=[pad] * 4), node("Relu", "z")]
    weights = {"w": noise(rng, 20, channels, kernel, kernel), "b": noise(rng, 20)}
    ran = check(nodes, {"x": noise(rng, 2, channels, 7, 6)}, weights)
    assert "numpy" not in ran
    assert (ran.count("conv") > 1) == (channels > 16)


def codes(rng, dtype, *shape):
    """Mostly the extremes, where a saturating shortcut would show."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.5, rng.choice([limits.min, limits.max]), values).astype(
        dtype
    )


bytes_ = st.sampled_from([np.uint8, np.int8])


@given(rngs, sizes, sizes, sizes, bytes_, bytes_, st.booleans(), threads)
def test_integer_matmul_is_exact(rng, rows, depth, columns, a_type, b_type, is_symmetric, threads):
    feeds = {"a": codes(rng, a_type, 2, rows, depth), "za": codes(rng, a_type)}
    constants = {"b": codes(rng, b_type, depth, columns), "zb": codes(rng, b_type, columns)}
    matmul = node("MatMulInteger", "a b za" + " zb" * (not is_symmetric))
    ran = check([matmul], feeds, constants, threads=threads)
    assert ran[-1] == "matmul"


@pytest.mark.parametrize("largest", [64, -64, 65, -65])
def test_small_weights_are_exact_up_to_and_past_their_limit(largest):
    feeds, weights = {"a": np.full((7, 41), 255, np.uint8)}, np.full((41, 19), largest, np.int8)
    assert check([node("MatMulInteger", "a b")], feeds, {"b": weights})[-1] == "matmul"


@given(rngs, small, st.sampled_from([1, 3, 8]), st.sampled_from([1, 2, 9]), bytes_, st.booleans())
def test_quantized_convolution_is_exact(rng, groups, inputs, outputs, dtype, is_symmetric):
    maps, scale = groups * outputs, np.float32(0.02)
    constants = {
        "w": codes(rng, np.int8, maps, inputs, 3, 2) // int(rng.integers(1, 3)),
        "sw": rng.uniform(0.01, 0.02, maps).astype(np.float32),
        "zw": np.zeros(maps, np.int8) if is_symmetric else codes(rng, np.int8, maps),
        "b": rng.integers(-999, 999, maps, np.int32),
        "s": scale,
        "sy": 20 * scale,
        "z": codes(rng, dtype),
    }
    conv = node(
        "QLinearConv", "x s z w sw zw sy z b", group=groups, pads=[1, 0, 2, 1], strides=[2, 1]
    )
    assert "numpy" not in check(
        [conv], {"x": codes(rng, dtype, 2, groups * inputs, 7, 5)}, constants
    )


@given(rngs, sizes, sizes, bytes_)
def test_quantized_matmul_is_exact(rng, rows, columns, dtype):
    constants = {"b": codes(rng, np.int8, 21, columns), "zb": np.int8(0), "z": codes(rng, dtype)}
    constants |= {"s": np.float32(0.02), "sy": np.float32(0.7)}
    matmul = node("QLinearMatMul", "a s z b s zb sy z")
    assert check([matmul], {"a": codes(rng, dtype, rows, 21)}, constants)[-1] == "matmul"


@given(rngs, sizes, st.sampled_from([3, 700]), st.sampled_from([0, 1, -9]))
def test_dynamic_quantization_is_exact(rng, rows, columns, shift):
    x = with_specials(rng, noise(rng, rows, columns) * abs(shift) + np.float32(shift))
    ran = check(
        [node("DynamicQuantizeLinear", "x", "y s z")], {"x": x}, outputs="y s z", tolerance=0
    )
    assert "numpy" not in ran


@given(
    rngs,
    st.sampled_from(["LSTM", "GRU", "RNN"]),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    small,
    st.sampled_from([1, 2, 7]),
    sizes,
    st.booleans(),
    st.booleans(),
    threads,
)
def test_recurrent_layers(rng, op, direction, steps, batch, size, layout, is_full, threads):
    count, width = 1 + (direction == "bidirectional"), size * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    leading = (batch, count) if layout else (count, batch)
    feeds = {"x": noise(rng, *((batch, steps) if layout else (steps, batch)), 5)}
    feeds |= {"h": noise(rng, *leading, size), "n": rng.integers(0, steps + 1, batch, np.int32)}
    constants = {"w": noise(rng, count, width, 5), "r": noise(rng, count, width, size) / size}
    constants["b"] = noise(rng, count, 2 * width)
    extra = {"linear_before_reset": int(rng.integers(2))} if op == "GRU" else {}
    outputs = "y last" + " cell" * (op == "LSTM")
    inputs = "x w r" + (" b n h" + " h" * (op == "LSTM")) * is_full
    layer = node(
        op, inputs, outputs, direction=direction, layout=int(layout), hidden_size=size, **extra
    )
    assert op.lower() in check([layer], feeds, constants, outputs, threads=threads, tolerance=5e-6)


@settings(max_examples=8)
@given(rngs, sizes, bytes_, st.booleans(), st.booleans(), threads)
def test_dynamically_quantized_lstm(rng, size, dtype, is_symmetric, has_lengths, threads):
    """A rounding may flip in a later step, so the tolerance is about that of one."""
    feeds = {"x": noise(rng, 4, 3, 6), "h": noise(rng, 2, 3, size)}
    feeds["n"] = rng.integers(0, 4, 3, np.int32)
    feeds["x"][3] *= 50
    weights = {"w": codes(rng, dtype, 2, 6, 4 * size), "r": codes(rng, dtype, 2, size, 4 * size)}
    weights["z"] = codes(rng, dtype, 2, 4 * size)
    if is_symmetric:
        weights["z"][:] = 128 * (dtype == np.uint8)
    weights |= {"s": noise(rng, 2, 4 * size) / (99 * size), "b": noise(rng, 2, 8 * size)}
    inputs = f"x w r b {'n' if has_lengths else '_'} h h _ s z s z"
    attributes = {"opset": 1, "hidden_size": size, "direction": "bidirectional"}
    nodes = [node("com.microsoft.DynamicQuantizeLSTM", inputs, "y last cell", **attributes)]
    ran = check(nodes, feeds, weights, "y last cell", threads=threads, tolerance=2e-4)
    assert "quantized_lstm" in ran and "numpy" not in ran


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_out_of_range_is_refused(length):
    weights = dict.fromkeys("wr", np.ones((1, 6, 2), "f4"))
    feeds = {"x": np.ones((3, 2, 2), "f4"), "n": np.array([1, length], "i4")}
    for model in models([node("GRU", "x w r _ n", direction="reverse")], feeds, weights):
        with pytest.raises(GraphrunError, match=rf"holds {length}, outside the range \[0, 4\)"):
            model.run(feeds)


@settings(max_examples=8)
@given(rngs, stacks, sizes, sizes, bytes_, bytes_)
def test_integer_matmul_of_two_inputs(rng, stack, depth, columns, a_type, b_type):
    feeds = {"a": codes(rng, a_type, *stack[0], 7, depth), "za": codes(rng, a_type)}
    feeds |= {"b": codes(rng, b_type, *stack[1], depth, columns), "zb": codes(rng, b_type)}
    assert "numpy" not in check([node("MatMulInteger", "a b za zb")], feeds)


@settings(max_examples=8)
@given(rngs, st.integers(1, 2), st.booleans())
def test_a_transposed_convolution_multiplies_no_padding(rng, groups, is_constant):
    w, x = noise(rng, 6, 9, 3, 2), with_specials(rng, noise(rng, 2, 6, 4, 5))
    w.flat[rng.integers(w.size, size=3)] = np.inf, -np.inf, np.nan
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1], "group": groups}
    nodes = [node("ConvTranspose", "x w", "z", **geometry), node("Neg", "z")]
    assert "numpy" not in check(nodes, *split_weights(is_constant, {"x": x}, w=w))


@given(rngs, sizes, sizes, st.booleans())
def test_the_fused_quantized_product_of_onnxruntime(rng, rows, columns, has_bias):
    constants = {
        "b": codes(rng, np.int8, 21, columns),
        "s": noise(rng, columns),
        "c": noise(rng, columns),
    }
    matmul = node("com.microsoft.DynamicQuantizeMatMul", "a b s" + " _ c" * has_bias, opset=1)
    assert check([matmul], {"a": noise(rng, rows, 21)}, constants)[-1] == "matmul"


@given(
    rngs, sizes, sizes, small, st.sampled_from([0, 3]), st.sampled_from([bool, "f4"]), st.booleans()
)
def test_attention_op(rng, queries, keys, sharing, past, mask_type, is_causal):
    hidden = rng.random((queries, keys + past)) < 0.4
    feeds = {
        "q": with_specials(rng, noise(rng, 2, queries, 2 * sharing * 8)),
        "k": noise(rng, 2, keys, 2 * 8),
        "mask": ~hidden if mask_type is bool else np.where(hidden, -np.inf, 1).astype("f4"),
        "past": noise(rng, 2, 2, past, 8),
    }
    heads = {"q_num_heads": 2 * sharing, "kv_num_heads": 2}
    inputs = "q k k mask" + " past past" * bool(past)
    attention = node("Attention", inputs, "y keys", is_causal=int(is_causal), opset=23, **heads)
    ran = check([attention], feeds, outputs="y keys")
    # A few queries are read in place too, where guards happen to fix their number.
    kernels = {"attention_in_place": queries <= 4, "attention": queries > 1}
    assert any(kernels.get(name) for name in ran) and "numpy" not in ran


@pytest.mark.parametrize(
    ("op", "shape", "axis", "outputs", "is_integer"),
    [
        ("Conv", (24, 24, 3), 0, "y", True),
        ("MatMul", (40, 40), -1, "y", True),
        ("MatMul", (40, 40), 0, "y", False),
        ("Conv", (24, 24, 3), 1, "y", False),
        ("Conv", (24, 24, 3), 0, "y real", False),
    ],
)
def test_products_of_dequantized_operands(op, shape, axis, outputs, is_integer):
    rng, count = np.random.default_rng(0), shape[axis]
    nodes = [
        node("DequantizeLinear", "codes s z", "x"),
        node("DequantizeLinear", "w scales zeros", "real", axis=axis),
        node(
            op, "x real" + " bias" * (op == "Conv"), "p", **{"pads": [1, 1]} if op == "Conv" else {}
        ),
        node("Add", "p x"),
    ]
    constants = {
        "w": codes(rng, np.int8, *shape),
        "scales": noise(rng, count),
        "zeros": codes(rng, np.int8, count),
    }
    constants |= {"s": np.float32(0.1), "z": np.uint8(7), "bias": noise(rng, 24)}
    feeds = {"codes": codes(rng, np.uint8, 2, 24, 40)}
    assert "pack_panels" not in check(nodes, feeds, constants, outputs)
    compiled, _ = models(nodes, feeds, constants, outputs)
    assert (len(profile(compiled, feeds)[-1].nodes) == 5) == is_integer


@given(rngs, sizes, st.booleans(), st.booleans(), st.sampled_from([1.0, 0.5]))
def test_gemm_of_dequantized_operands(rng, columns, flips_a, flips_b, alpha):
    nodes = [
        node("DequantizeLinear", "codes s z", "x"),
        node("DequantizeLinear", "w scales", "real", axis=int(not flips_b)),
        node("Gemm", "x real bias", transA=int(flips_a), transB=int(flips_b), alpha=alpha),
    ]
    weights, left = codes(rng, np.int8, 33, columns), codes(rng, np.uint8, 5, 33)
    constants = {"w": weights.T if flips_b else weights, "s": np.float32(0.1), "z": np.uint8(7)}
    constants |= {"scales": noise(rng, columns), "bias": noise(rng, columns)}
    assert "numpy" not in check(nodes, {"codes": left.T if flips_a else left}, constants)


@given(rngs, bytes_, small, st.integers(1, 7), small, st.integers(0, 7), st.integers(0, 7))
def test_integer_convolutions_of_few_channels(rng, dtype, channels, taps, stride, before, after):
    geometry = {"pads": [1, before, 2, after], "strides": [2, stride]}
    constants = {"w": codes(rng, np.int8, 9, channels, 3, taps), "z": codes(rng, dtype)}
    feeds = {"x": codes(rng, dtype, 2, channels, 6, 11)}
    assert "numpy" not in check([node("ConvInteger", "x w z", **geometry)], feeds, constants)


@given(rngs, st.sampled_from([np.int8, np.uint8, np.int16, np.uint16]), st.sampled_from("zw"))
def test_quantizing_and_dequantizing_is_exact(rng, dtype, second_zero):
    nodes = [
        node("QuantizeLinear", "x s z", "q"),
        node("DequantizeLinear", f"q s {second_zero}"),
        node("QuantizeLinear", "x s z", "codes"),
    ]
    ties = np.arange(-300, 300, dtype=np.float32) / 8
    x = np.concatenate([ties, ties * 999, noise(rng, 99), np.float32([np.inf, -np.inf, 3e38])])
    constants = {"s": np.float32(0.25), "z": codes(rng, dtype), "w": codes(rng, dtype)}
    assert "numpy" not in check(nodes, {"x": x}, constants, "y codes", tolerance=0)


@given(rngs, sizes, bytes_, st.sampled_from(["QLinearAdd", "QLinearMul"]))
def test_ops_on_codes_are_exact(rng, size, dtype, op):
    nodes = [
        node(f"com.microsoft.{op}", "a s z b s _ t z", "c", opset=1),
        node("MaxPool", "c", kernel_shape=[2], pads=[1, 1]),
    ]
    feeds = {"a": codes(rng, dtype, 2, size, 5), "b": codes(rng, dtype, size, 1)}
    constants = {"s": np.float32(0.02), "t": np.float32(0.05), "z": codes(rng, dtype)}
    assert "numpy" not in check(nodes, feeds, constants)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
@settings(max_examples=8)
@given(rngs, st.sampled_from([1e-14, 1e-3, 1, 1e14, 1e-40, 1e37, -1]))
def test_quantizing_by_a_constant_rounds_as_division_does(dtype, rng, size):
    """Near every tie, for a scale in each column."""
    limits, scales = np.iinfo(dtype), (size * rng.uniform(1, 2, 33)).astype("f4")
    scales[0] = np.nextafter(np.float32(2 ** np.ceil(np.log2(abs(size)))), 0)
    steps = rng.integers(limits.min - 5, limits.max + 5, (400, 1)) + 0.5
    with np.errstate(over="ignore"):
        ties = (steps * scales).astype("f4")
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    far = np.float32([[np.inf], [-np.inf], [3e38], [-3e38], [0], [1e-44]]).repeat(33, 1)
    nodes = [
        node("QuantizeLinear", "x s z", "y"),
        node("QuantizeLinear", "again s z", "q"),
        node("DequantizeLinear", "q s z", "back"),
    ]
    constants = {"s": scales, "z": rng.integers(0, 3, 33).astype(dtype)}
    feeds = dict.fromkeys(("x", "again"), np.concatenate([ties, *near, far]))
    assert "numpy" not in check(nodes, feeds, constants, "y back", tolerance=0)
