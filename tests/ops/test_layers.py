"""Meanings of the neural network ops that onnxruntime cannot vouch for."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from onnx import TensorProto, parser
from scipy import special

import graphrun
from tests.ops.case import Case, assert_same, run_op
from tests.ops.table import case_strategy


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("opset", "axes"), [(1, (1, 2)), (11, (1, 2)), (13, (1,))])
def test_the_softmax_family_flattens_before_opset_13(engine, opset, axes):
    x = normal(2, 3, 4)
    expected = {
        "Softmax": special.softmax(x, axes),
        "LogSoftmax": special.log_softmax(x, axes),
        "Hardmax": (x == x.max(axes, keepdims=True)).astype(np.float32),
    }
    for op, wanted in expected.items():
        assert_same(run_op(op, x, opset=opset, axis=1, engine=engine), wanted)


def test_log_softmax_keeps_tiny_values_and_shares_ties(engine):
    x = np.array([[0, -30], [5, 5], [0, -np.inf]], np.float32)
    expected = np.array([[-np.exp(-30), -30], [-np.log(2)] * 2, [0, -np.inf]], np.float32)
    assert_same(run_op("LogSoftmax", x, engine=engine), expected, atol=0)


def test_sixteen_bit_sums_are_rounded_only_once(engine):
    y = run_op("Softmax", np.zeros(4096, np.float16), engine=engine)
    assert_same(y, np.full(4096, 1 / 4096, np.float16), rtol=0, atol=0)


def test_integer_products_are_exact():
    a, b = np.array([[2**53 + 1]]), np.array([[3]])
    assert run_op("MatMul", a, b).item() == 3 * (2**53 + 1)
    assert run_op("Einsum", a, b, equation="ij,jk").item() == 3 * (2**53 + 1)
    assert run_op("Gemm", a, b, b, alpha=-2.0, beta=2.0).item() == -6 * (2**53 + 1) + 6


def test_gemm_ignores_c_when_beta_is_zero(engine):
    a, c = normal(2, 2), np.full(2, np.nan, np.float32)
    assert_same(run_op("Gemm", a, a, c, beta=0.0, engine=engine), a @ a)


@given(case_strategy("Einsum", 12, smooth=True))
def test_einsum_agrees_with_numpy(case):
    assert_same(case.run()[0], np.asarray(np.einsum(case.attributes["equation"], *case.inputs)))


@pytest.mark.parametrize("shapes", [[(0, 3), (3, 2)], [(2, 0), (0, 2)], [(2, 1), (0, 2)]])
def test_einsum_of_empty_operands(shapes):
    a, b = (np.ones(shape) for shape in shapes)
    assert_same(run_op("Einsum", a, b, equation="ij,jk"), np.einsum("ij,jk", a, b))


def test_grouped_matmul_picks_a_matrix_for_each_choice():
    x, weights, bias = normal(3, 4), normal(2, 4, 5), normal(2, 5)
    groups = np.array([[0, 1], [1, 1], [1, 0]])
    expected = np.einsum("mk,mskn->msn", x, weights[groups]) + bias[groups]
    assert_same(run_op("GroupedMatMul", x, weights, groups, bias), expected)


@pytest.mark.parametrize("opset", [12, 17])
@pytest.mark.parametrize(("shape", "scale"), [((3,), (3,)), ((3, 3), (3, 1)), ((3, 3), ())])
def test_layer_normalization_broadcasts_its_scale_over_the_input(engine, opset, shape, scale):
    x, scale = normal(*shape), normal(*scale)
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale
    assert_same(run_op("LayerNormalization", x, scale, opset=opset, engine=engine), expected)


def test_a_large_mean_does_not_drown_the_variance(engine):
    x, ones = np.array([9999, 10001], np.float32), np.ones(2, np.float32)
    assert_same(run_op("LayerNormalization", x, ones, engine=engine), x - 10000)


@pytest.mark.parametrize("spatial", [0, 1])
def test_old_batch_normalization_trains_when_it_has_the_outputs(spatial):
    x, axes = normal(4, 3, 2), (0, 2) if spatial else (0,)
    mean, variance = x.mean(axes), x.var(axes)
    one, zero = np.ones_like(mean), np.zeros_like(mean)
    results = run_op(
        "BatchNormalization", x, one, zero, zero, one, opset=7, outputs=5, spatial=spatial
    )
    y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    assert_same(results, [y, 0.1 * mean, 0.9 + 0.1 * variance, mean, variance])


def test_lrn_of_even_size_looks_further_up_than_down():
    x = np.array([[1, 2, 3]], np.float32)
    y = run_op("LRN", x, size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_same(y, x / np.array([1 + 4, 4 + 9, 9], np.float32))


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_batch_first_layout_only_moves_axes(op):
    @given(case_strategy(op, 22, smooth=True))
    def check(case):
        inputs = [
            x.swapaxes(0, 1) if x is not None and at in (0, 5, 6) else x
            for at, x in enumerate(case.inputs)
        ]
        attributes = case.attributes | {"layout": 1 - case.attributes["layout"]}
        results = case.run(), replace(case, inputs=inputs, attributes=attributes).run()
        (y, *states), batch_first = results[::-1] if case.attributes["layout"] else results
        assert_same(batch_first, [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)])

    check()


@pytest.mark.parametrize(("precision", "name"), [(None, "float"), (TensorProto.DOUBLE, "double")])
def test_flex_attention_applies_both_modifiers(precision, name):
    def body(expression):
        return parser.parse_graph(
            f"body ({name}[?,?,?,?] x) => ({name}[?,?,?,?] y) {{ y = {expression} }}"
        )

    q, k, v = normal(1, 2, 3, 4), normal(1, 1, 5, 4), normal(1, 1, 5, 2)
    attributes = {"score_mod": body("Neg(x)"), "prob_mod": body("Mul(x, x)")}
    attributes |= {"softmax_precision": precision} if precision else {}
    y = run_op("ai.onnx.preview.FlexAttention", q, k, v, **attributes)
    assert_same(y, special.softmax(-q @ k.mT / 2, -1) ** 2 @ v)


def test_a_query_that_sees_no_key_gives_zeros(engine):
    x, mask = normal(1, 1, 2, 3), np.array([[False, False], [True, False]])
    y = run_op("Attention", x, x, x, mask, engine=engine)
    assert_same(y[0, 0], np.stack([np.zeros(3, np.float32), x[0, 0, 0]]))


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_a_kernel_that_dwarfs_its_input_costs_only_what_it_reads(op):
    x = np.arange(98, dtype=np.float32).reshape(1, 2, 7, 7)
    window = {"kernel_shape": [10**5] * 2, "strides": [10**5] * 2, "ceil_mode": 1}
    [y] = Case(op, 18, (x,), window).run(limits=graphrun.Limits(max_memory=10**6))
    assert y.ravel().tolist() == ([48, 97] if op == "MaxPool" else [24, 73])


@pytest.mark.parametrize("length", [16, 20, 400, 1024])
def test_the_phase_of_a_constant_frame_is_a_number(length):
    signal = np.random.default_rng(0).uniform(-1, 1, (8, 1)).astype("f4").repeat(length, 1)
    window = run_op("HannWindow", np.array(length))
    bins = run_op("STFT", signal, np.array(length), window)
    assert bins.any(-1).all()
    np.testing.assert_allclose(bins.view("c8")[:, 0, :, 0], np.fft.rfft(signal * window), atol=1e-4)


def test_a_negative_real_bin_has_a_positive_phase():
    signal = np.float32([[-3, 1] * 10])
    real, imaginary = run_op("STFT", signal, np.array(20), np.ones(20, "f4"))[0, 0, [0, -1]].T
    assert real.tolist() == [-20, -40]
    assert ((imaginary > 0) & (imaginary < 1e-9)).all()
