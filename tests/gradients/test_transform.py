"""What `graphrun.grad` makes of whole graphs, and what it refuses."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphrun
from graphrun import GraphrunError
from tests.gradients.helpers import in_onnxruntime, model_of, noise

LAYER = """(float[n, 3] x) => (float loss) <float[3, 2] w = {1, -2, 3, 0.5, 0, 2}> {
    h = MatMul(x, w)
    t = Tanh(h)
    loss = ReduceSumSquare<keepdims=0>(t)
}"""


def ops_of(model):
    return [node.op_type for node in model.to_onnx().graph.node]


def test_outputs_are_of_and_then_each_gradient_in_order(engine):
    gradients = graphrun.grad(model_of(LAYER, engine=engine), of="loss", wrt=["w", "x", "h"])
    w = np.array([[1, -2], [3, 0.5], [0, 2]])
    assert gradients.engine == engine
    for x in (noise(4, 3), noise(1, 3), noise(0, 3)):
        t = np.tanh(x @ w)
        to_h = 2 * t * (1 - t * t)
        expected = {
            "loss": (t * t).sum(),
            "w_grad": x.T @ to_h,
            "x_grad": to_h @ w.T,
            "h_grad": to_h,
        }
        results = gradients.run({"x": x})
        assert list(results) == list(expected)
        for name, value in expected.items():
            assert_allclose(results[name], value, rtol=1e-4, atol=1e-5)


def test_by_default_it_takes_the_only_output_and_the_float_inputs():
    gradients = graphrun.grad(model_of(LAYER))
    assert {name: str(kind) for name, kind in gradients.outputs.items()} == {
        "loss": "float32[]",
        "x_grad": "float32[n, 3]",
    }


def test_a_weight_can_be_fed(engine):
    gradients = graphrun.grad(model_of(LAYER, engine=engine), "loss", "w")
    feeds = {"x": noise(2, 3), "w": np.zeros((3, 2), np.float32)}
    assert list(gradients.inputs) == ["x"]
    assert gradients.run(feeds)["loss"] == 0
    assert in_onnxruntime(gradients.to_onnx(), feeds)[0] == 0


def test_a_tensor_is_summed_unless_its_upstream_gradient_is_fed(engine):
    model = model_of("(float[n] x) => (float[n] y) { y = Mul(x, x) }", engine=engine)
    x, weights = noise(3), noise(3, seed=1)
    assert_allclose(graphrun.grad(model).run({"x": x})["x_grad"], 2 * x)
    weighted = graphrun.grad(model, upstream=True)
    assert_allclose(weighted.run({"x": x, "y_upstream": weights})["x_grad"], 2 * x * weights)
    with pytest.raises(GraphrunError):
        weighted.run({"x": x, "y_upstream": noise(4)})


def test_a_saved_gradient_can_be_differentiated_again_and_again(tmp_path):
    model = model_of("(float[n] x) => (float[n] y) { y = Sin(x) }")
    x = noise(5)
    for suffix, expected in ((".onnx", np.cos(x)), (".json", -np.sin(x)), (".onnx", -np.cos(x))):
        graphrun.grad(model, list(model.outputs)[-1], "x").save(tmp_path / f"g{suffix}")
        model = graphrun.load(tmp_path / f"g{suffix}")
        assert_allclose(list(model.run({"x": x}).values())[1], expected, atol=1e-6)
    assert list(model.outputs) == ["x_grad_grad", "x_grad"]


def test_a_mixed_derivative_sees_a_weight_that_the_first_took_as_constant():
    model = model_of("(float[1] x) => (float[1] y) <float[1] p = {2}> { y = Pow(x, p) }")
    mixed = graphrun.grad(graphrun.grad(model), "x_grad", "p")
    assert_allclose(mixed.run({"x": [3]})["p_grad"], [3 + 6 * np.log(3)], rtol=1e-5)


def test_an_inner_value_gives_up_the_name_of_a_gradient():
    model = model_of("(float x) => (float y) { x_grad = Exp(x) y = Neg(x_grad) }")
    assert graphrun.grad(model).run({"x": 0}) == {"y": -1, "x_grad": -1}


@pytest.mark.parametrize(("a", "b"), [(1, 3), (3, 1), (3, 3), (1, 0)])
@pytest.mark.parametrize("types", ["float[n] a, float[m] b", "float[n] a, float[n] b"])
def test_a_symbolic_size_may_turn_out_to_broadcast(types, a, b, engine):
    gradients = graphrun.grad(model_of(f"({types}) => (y) {{ y = Add(a, b) }}", engine=engine))
    feeds = {"a": noise(a), "b": noise(b)}
    expected = [np.full(a, b if a == 1 else 1), np.full(b, a if b == 1 else 1)]
    for results in (
        list(gradients.run(feeds).values()),
        in_onnxruntime(gradients.to_onnx(), feeds),
    ):
        assert_array_equal(results[1], expected[0])
        assert_array_equal(results[2], expected[1])


def test_even_ranks_may_be_unknown():
    model = model_of("(float[] a, float[] b) => (float[] y) { y = Mul(a, b) }")
    assert graphrun.check_gradients(model, {"a": noise(2, 1, 3), "b": noise(4, 1)}, order=2) < 1e-6


def test_nothing_is_summed_where_shapes_show_that_nothing_broadcasts():
    model = model_of("(float[n, 3] x, float[3] c) => (y) { t = Add(x, c) y = Mul(t, c) }")
    assert {"ReduceSum", "Reshape"}.isdisjoint(ops_of(graphrun.grad(model, wrt="x")))


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("padding", ["pads=[1, 0, 2, 1]", 'auto_pad="SAME_LOWER"'])
def test_one_gradient_serves_images_of_any_size(stride, padding, engine):
    window = f"strides=[{stride}, 2], {padding}"
    model = model_of(
        f"""(float[n, 4, h, w] x, float[4, 2, 3, 3] k) => (y) {{
            a = Conv<group=2, {window}>(x, k)
            b = AveragePool<kernel_shape=[3, 3], {window}>(a)
            y = ConvTranspose<group=2, {window}>(b, k)
        }}""",
        engine=engine,
    )
    gradients = graphrun.grad(model)
    for shape in ((1, 4, 9, 10), (2, 4, 11, 13)):
        feeds = {"x": noise(*shape), "k": noise(4, 2, 3, 3)}
        assert graphrun.check_gradients(model, feeds) < 1e-6
        theirs = in_onnxruntime(gradients.to_onnx(), feeds)
        for ours, expected in zip(gradients.run(feeds).values(), theirs, strict=True):
            assert_allclose(ours, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("flag", "expected"), [(True, [6, 0]), (False, [1, 1])])
def test_if_takes_the_gradient_of_the_branch_that_ran(flag, expected, engine):
    model = model_of(
        """(float x, float z, bool flag) => (float y) {
            y = If(flag) <
                then_branch = a() => (float square) { square = Mul(x, x) },
                else_branch = b() => (float total) { total = Add(x, z) }
            >
        }""",
        engine=engine,
    )
    feeds = {"x": np.array(3, np.float32), "z": np.array(5, np.float32), "flag": np.array(flag)}
    assert list(graphrun.grad(model).run(feeds).values())[1:] == expected
    assert in_onnxruntime(graphrun.grad(model).to_onnx(), feeds)[1:] == expected
    assert graphrun.check_gradients(model, feeds, order=2) < 1e-6


def test_dropout_in_training_drops_the_same_elements_going_back(engine):
    model = model_of(
        "(float[200] x) => (y) <float r = {0.5}, bool on = {1}> { y = Dropout(x, r, on) }",
        engine=engine,
    )
    results = graphrun.grad(model).run({"x": np.ones(200, np.float32)})
    assert set(results["y"]) == {0, 2}
    assert_array_equal(results["x_grad"], results["y"])


@pytest.mark.parametrize(
    ("nodes", "x", "expected"),
    [
        ("y = Relu(x)", [0, 1, -1], [0, 1, 0]),
        ("y = Abs(x)", [0, 2, -2], [0, 1, -1]),
        ("y = ReduceMax(x)", [2, 2, 1], [0.5, 0.5, 0]),
        ("y = ReduceProd(x)", [0, 2, 3], [6, 0, 0]),
        ("y = ReduceProd(x)", [0, 0, 3], [0, 0, 0]),
        ("y = ReduceL2(x)", [0, 0, 0], [0, 0, 0]),
        ("y = Elu(x)", [1000, -1000, 1], [1, 0, 1]),
        ("y = Softplus(x)", [1000, -1000, 0], [1, 0, 0.5]),
        ("y = Mish(x)", [1000, -1000, 0], [1, 0, 0.6]),
        ("y = LogSoftmax(x)", [1000, -1000, 0], [-2, 1, 1]),
        ("p = Constant<value_floats=[0, 1, 2]>() y = Pow(x, p)", [0, 0, 0], [0, 1, 0]),
        ("m = Constant<value_float=0.0>() y = Clip(x, m)", [0, -1, 1], [1, 0, 1]),
    ],
)
def test_kinks_and_extremes_give_no_nan(nodes, x, expected, engine):
    gradients = graphrun.grad(model_of(f"(float[3] x) => (y) {{ {nodes} }}", engine=engine))
    assert_allclose(gradients.run({"x": x})["x_grad"], expected, atol=1e-6)


def test_attention_that_is_wholly_masked_out_has_no_gradient(engine):
    model = model_of(
        """(float[1, 1, 2, 4] q, float[1, 1, 3, 4] k, bool[2, 3] mask) => (y) {
            y = Attention(q, k, k, mask)
        }""",
        opset=23,
        engine=engine,
    )
    mask = np.array([[False] * 3, [True, False, True]])
    feeds = {"q": noise(1, 1, 2, 4), "k": noise(1, 1, 3, 4), "mask": mask}
    assert not graphrun.grad(model).run(feeds)["q_grad"][0, 0, 0].any()
    assert graphrun.check_gradients(model, feeds) < 1e-6


def test_float16_gradients_stay_float16_and_run_in_onnxruntime():
    model = model_of(
        """(float16[5, 4] table, int64[3] rows, float16[4] scale) => (y) {
            picked = Gather(table, rows)
            y = LayerNormalization(picked, scale)
        }"""
    )
    feeds = {
        "table": noise(5, 4).astype("f2"),
        "rows": np.array([1, 1, 4]),
        "scale": noise(4).astype("f2"),
    }
    gradients = graphrun.grad(model)
    theirs = in_onnxruntime(gradients.to_onnx(), feeds)
    for ours, expected in zip(gradients.run(feeds).values(), theirs, strict=True):
        assert ours.dtype == expected.dtype == np.float16
        assert_allclose(ours, expected, atol=2e-2)


def test_a_long_chain_needs_no_recursion():
    chain = " ".join(f"v{at + 1} = Neg(v{at})" for at in range(2001))
    model = model_of(f"(float v0) => (float v2001) {{ {chain} }}", engine="numpy")
    assert graphrun.grad(model).run({"v0": 1})["v0_grad"] == -1


@pytest.mark.parametrize(
    "nodes", ["y = Neg(x)", "f = Floor(z) y = Add(x, f)", "s = Shape(z) y = Expand(x, s)"]
)
def test_a_value_with_no_effect_gets_zeros_and_a_warning(nodes):
    model = model_of(f"(float[1] x, float[n] z) => (y) {{ {nodes} }}")
    with pytest.warns(UserWarning, match="the gradient for 'z' is zero"):
        gradients = graphrun.grad(model)
    assert_array_equal(gradients.run({"x": [1], "z": noise(3)})["z_grad"], [0, 0, 0])


LOOP = """(float x, float z, int64 count) => (float y) {
    looped = Loop(count, , z) <body = b(int64 i, bool c, float v) => (bool more, float next) {
        more = Identity(c)
        next = Mul(v, z)
    }>
    y = Mul(looped, x)
}"""


def test_an_op_with_no_rule_is_an_error_only_on_the_path():
    with pytest.raises(GraphrunError, match=r"node 'looped' \(Loop\).*no gradient rule"):
        graphrun.grad(model_of(LOOP), wrt="z")
    gradients = graphrun.grad(model_of(LOOP), wrt="x")
    assert gradients.run({"x": 1, "z": 2, "count": 3})["x_grad"] == 16


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Add(d, x)", "'q' is quantized"),
        ("q = QuantizeLinear(x, s) d = Cast<to=1>(q) y = Add(d, x)", "'q' is quantized"),
        ("r = Resize(x, , x) y = Add(r, x)", "no gradient rule for its input 'x'"),
        ('c = Constant<value_ints=[0]>() y = ScatterElements<reduction="mul">(x, c, x)', "'mul'"),
        ("l = SequenceConstruct(x) y = ConcatFromSequence<axis=0>(l)", "ConcatFromSequence"),
    ],
)
def test_no_path_is_dropped_in_silence(nodes, message):
    model = model_of(f"(float[1] x) => (float[1] y) <float s = {{0.1}}> {{ {nodes} }}")
    with pytest.raises(GraphrunError, match=message):
        graphrun.grad(model)


@pytest.mark.parametrize(
    ("of", "wrt", "message"),
    [
        ("y", "count", "'count' is int64"),
        ("count", "x", "'count' is int64"),
        ("y", ["x", "cuont"], "no value 'cuont'. Did you mean 'count'"),
        ("nothing", "x", "no value 'nothing'"),
        ("y", [], "wrt is empty"),
    ],
)
def test_bad_names_are_refused(of, wrt, message):
    with pytest.raises(GraphrunError, match=message):
        graphrun.grad(model_of(LOOP), of, wrt)


def test_the_result_is_valid_at_an_older_opset():
    proto = graphrun.grad(model_of(LAYER, opset=11), wrt="w").to_onnx(opset=14)
    onnx.checker.check_model(proto, full_check=True)
    assert in_onnxruntime(proto, {"x": noise(2, 3)})[1].shape == (3, 2)


@pytest.mark.parametrize("include", [0, 1])
@pytest.mark.parametrize("size", [2, 4, 6])
@pytest.mark.parametrize("opset", [17, 22])
def test_an_average_does_not_count_what_overhangs_the_padding(size, include, opset):
    window = "kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1"
    pool = f"AveragePool<{window}, count_include_pad={include}>"
    model = model_of(f"(float[1, 2, {size}] x) => (y) {{ y = {pool}(x) }}", opset=opset)
    assert graphrun.check_gradients(model) < 1e-6


@pytest.mark.parametrize("reduction", ["none", "add", "mean", "max", "min"])
def test_a_scatter_may_write_one_place_twice(reduction):
    scatter = f'ScatterElements<reduction="{reduction}">(x, places, u)'
    text = f"(float[3] x, float[3] u) => (y) <int64[3] places = {{2, 0, 2}}> {{ y = {scatter} }}"
    assert graphrun.check_gradients(model_of(text, opset=29)) < 1e-6


def test_onnxruntime_can_move_a_transpose_past_the_gradient_of_a_slice():
    model = model_of("""(float[2, 3, 4] x) => (float[2, 2, 3] y)
        <int64[1] start = {1}, int64[1] end = {3}, int64[1] axis = {2}> {
        cut = Slice(x, start, end, axis)
        y = Transpose<perm=[2, 0, 1]>(cut)
    }""")
    feeds = {"x": noise(2, 3, 4), "y_upstream": noise(2, 2, 3)}
    proto = graphrun.grad(model, "y", ["x"], upstream=True).to_onnx()
    assert all(len(node.input) < 4 for node in proto.graph.node if node.op_type == "Pad")
    expected = np.pad(feeds["y_upstream"].transpose(1, 2, 0), [(0, 0), (0, 0), (1, 1)])
    assert_array_equal(in_onnxruntime(proto, feeds)[1], expected)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (22, "AveragePool<kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1, {pads}>(x)"),
        (11, 'Resize<mode="linear", {shifting}>(x, none, scales)'),
        (11, 'Resize<mode="cubic", {shifting}>(x, none, scales)'),
        (11, 'Resize<nearest_mode="ceil", {shifting}>(x, none, scales)'),
    ],
)
def test_gradients_follow_the_corners_of_the_standard(opset, node):
    shifting = 'coordinate_transformation_mode="tf_half_pixel_for_nn"'
    node = node.format(pads="count_include_pad=1", shifting=shifting)
    constants = "float[0] none = {}, float[3] scales = {1, 1, 2}"
    model = model_of(f"(double[2, 3, 4] x) => (y) <{constants}> {{ y = {node} }}", opset)
    assert graphrun.check_gradients(model, {"x": np.float64(noise(2, 3, 4))}, of="y") < 1e-6
