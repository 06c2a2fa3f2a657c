"""Kernels in float64 and the integers, held to the numpy engine."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, parser

import graphrun
from graphrun.errors import GraphrunError
from graphrun.model import profile
from tests.compiler.general import count_general_blocks
from tests.compiler.support import check, models, node, rngs, sizes, threads

INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
few = settings(max_examples=8)


def numbers(rng, dtype, *shape):
    """Integers take their whole range, so that sums wrap."""
    if dtype[0] == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def on_kernels(nodes, feeds, *arguments, **options):
    is_double = next(iter(feeds.values())).dtype == "f8"
    ran = check(nodes, feeds, *arguments, **options, tolerance=1e-14 if is_double else 2e-6)
    assert "numpy" not in ran
    return ran


@pytest.mark.parametrize("dtype", ["f8", "i4"])
@few
@given(rngs, sizes | st.just(200), st.sampled_from([0, 2, 7, 129, 300]), sizes, threads)
def test_products_of_any_sizes(each_cpu, dtype, rng, rows, depth, columns, threads):
    feeds = {"a": numbers(rng, dtype, 2, rows, depth), "b": numbers(rng, dtype, depth, columns)}
    nodes = [node("MatMul", "a b", "p"), node("Add", "p bias")]
    on_kernels(nodes, feeds, {"bias": numbers(rng, dtype, columns)}, threads=threads)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_at_the_ends_of_the_range(dtype):
    limits = np.iinfo(dtype)
    some = np.array([limits.min, limits.min + 1, 1, 2, 7, limits.max - 1, limits.max], dtype)
    some = np.concatenate([some, -some])
    feeds = {"a": some[:, None], "b": some[some != 0]}
    nodes = [node("Div", "a b", "q"), node("Mod", "a b", "r"), node("Mod", "a b", "t", fmod=1)]
    on_kernels(nodes, feeds, outputs="q r t")


@pytest.mark.parametrize(
    ("op", "a", "b", "cause"),
    [
        ("Div", 5, 0, "it divides an integer by zero"),
        ("Mod", 5, 0, "it divides an integer by zero"),
        ("Pow", 0, -1, "it raises the integer 0 to a negative power"),
    ],
)
def test_a_bad_integer_names_its_node_even_in_a_chain(op, a, b, cause):
    nodes = [node("Abs", "a", "c"), node(op, "c b", "bad"), node("Neg", "bad")]
    feeds = {"a": np.ones(37, np.int64), "b": np.ones(37, np.int64)}
    on_kernels(nodes, feeds)
    feeds["a"][35], feeds["b"][35] = a, b
    for model in models(nodes, feeds):
        with pytest.raises(GraphrunError, match=rf"'bad' \({op}\) failed: {cause}"):
            model.run(feeds)


@pytest.mark.parametrize("to", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_float64_is_rounded_to_16_bits_only_once(to):
    ties = np.array([1 + 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-11, 1 + 3 * 2.0**-8, 1e300, 1e-300])
    x = np.concatenate([ties * (1 + 2.0**-40), -ties * (1 - 2.0**-40), ties])
    compiled, reference = (
        model.run({"x": x})["y"] for model in models([node("Cast", "x", to=to)], ["x"])
    )
    np.testing.assert_array_equal(compiled.view("u2"), reference.view("u2"))


def test_floats_reach_the_upper_half_of_uint64():
    x = np.array([0, 3.7, 2.0**63 - 1024, 2.0**63, 1.5 * 2.0**63, 2.0**64 - 2048])
    on_kernels([node("Cast", "x", to=TensorProto.UINT64)], {"x": x})


@pytest.mark.parametrize("dtype", ["i4", "i8", "u8"])
def test_the_mean_of_integers_does_not_overflow(dtype):
    x = numbers(np.random.default_rng(0), dtype, 40, 37)
    on_kernels([node("ReduceMean", "x axes")], {"x": x}, {"axes": [1]})


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceLogSumExp"])
@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_one_program_reduces_empty_and_full_axes(guard_pages, op, axes):
    compiled, reference = models([node(op, "x axes")], ["x"], {"axes": axes})
    for shape in [(3, 20), (5, 30), (0, 20), (3, 0), (0, 0), (70, 9000)]:
        feeds = {"x": numbers(np.random.default_rng(0), "f8", *shape)}
        np.testing.assert_allclose(compiled.run(feeds)["y"], reference.run(feeds)["y"], 0, 1e-11)
        assert "numpy" not in [timing.runner for timing in profile(compiled, feeds)]


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "LayerNormalization"])
def test_rows_keep_the_digits_of_float64(each_cpu, op):
    x = numbers(np.random.default_rng(0), "f8", 3, 1100) * 1e-3
    on_kernels([node(op, "x scale" if op[1] == "a" else "x")], {"x": x}, {"scale": x[0]})


DISTANCES = [node("Sub", "a b", "d"), node("Abs", "d", "e"), node("ReduceSum", "e axes")]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@few
@given(rngs, sizes, sizes, sizes, st.permutations(range(3)))
def test_a_reduction_computes_its_input_as_it_reads(dtype, rng, rows, columns, depth, order):
    a, b = numbers(rng, dtype, rows, 1, depth), numbers(rng, dtype, 1, columns, depth)
    feeds = {"a": a.transpose(order), "b": b.transpose(order)}
    ran = on_kernels(DISTANCES, feeds, {"axes": [order.index(2)]})
    assert min(rows, columns, depth) == 1 or {"reduce_rows", "reduce_columns", "tiled_sums"} & {
        *ran
    }


def test_distances_take_the_tiled_kernel_unless_their_terms_are_needed_too():
    rng = np.random.default_rng(0)
    feeds = {"a": numbers(rng, "f8", 20, 1, 5), "b": numbers(rng, "f8", 1, 50, 5)}
    assert "tiled_sums" in on_kernels(DISTANCES, feeds, {"axes": [2]})
    assert "tiled_sums" not in on_kernels(DISTANCES, feeds, {"axes": [2]}, "y e")


def scan_model(body, attributes=""):
    return parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (double[n, 5] x, double[m, 5] train) => (double[n, 5] same, double[m, k] y) {{
            same, y = Scan<num_scan_inputs = 1 {attributes}, body =
                b (double[n, 5] state, double[5] row) => (double[n, 5] next, double[k] out)
                    <int64[1] last = {{1}}, int64[1] first = {{-2}}, int64[1] bad = {{2}}>
                {{ {body} }}>(x, train)
        }}""")


SQUARES = "d = Sub(state, row) out = ReduceSumSquare<keepdims = 0>(d, last)"


@pytest.mark.parametrize(
    ("body", "attributes", "is_vectorized"),
    [
        (f"next = Identity(state) {SQUARES}", "", True),
        (
            "next = Identity(state) e = Exp(row) d = Mul(x, e)"
            " out = ReduceMax<keepdims = 0>(d, first)",
            "",
            True,
        ),
        (f"next = Neg(state) {SQUARES}", "", False),
        (f"next = Identity(state) {SQUARES}", ", scan_input_directions = [1]", False),
        ("next = Identity(state) d = Neg(state) out = ReduceSum<keepdims = 0>(d, last)", "", False),
    ],
)
def test_a_scan_runs_all_at_once_if_its_iterations_are_independent(body, attributes, is_vectorized):
    rng, proto = np.random.default_rng(0), scan_model(body, attributes)
    feeds = {"x": numbers(rng, "f8", 7, 5), "train": numbers(rng, "f8", 30, 5)}
    model, reference = (graphrun.load(proto, engine=engine) for engine in ("compiled", "numpy"))
    for name, expected in reference.run(feeds).items():
        np.testing.assert_allclose(model.run(feeds)[name], expected, 1e-14)
    assert ("Scan" not in "".join(model._engine(("same", "y"), feeds).listing())) == is_vectorized


def test_a_scan_still_refuses_an_axis_that_its_body_lacks():
    model = graphrun.load(scan_model(f"next = Identity(state) {SQUARES.replace('last', 'bad')}"))
    with pytest.raises(GraphrunError, match="axis 2"):
        model.run({"x": np.ones((7, 5)), "train": np.ones((30, 5))})


def test_a_range_of_floats_is_counted_by_a_kernel():
    nodes, start = [node("Range", "start limit delta")], {"start": np.float32(1)}

    def feeds(limit, delta):
        return {"limit": np.array(limit, "f4"), "delta": np.array(delta, "f4")}

    cases = [feeds(*each) for each in [(9, 2), (1.7, 0.1), (-40, -0.3), (0, 1), (-np.inf, 1)]]
    assert count_general_blocks(nodes, cases, start) <= 3
    compiled, _ = models(nodes, cases[0], start)
    causes = {(3, 0): "delta cannot be 0", (np.inf, 1): "no finite range", (1e30, 1): "memory"}
    for bad, cause in causes.items():
        with pytest.raises(GraphrunError, match=cause):
            compiled.run(feeds(*bad))


@pytest.mark.parametrize(
    "last",
    [
        node("MatMul", "x w"),
        node("Einsum", "x w x", equation="ij,jk,ij->k"),
        node("ReduceMax", "x"),
        node("Softmax", "x"),
        node("LayerNormalization", "x one"),
    ],
    ids=lambda last: last.op,
)
def test_few_blocks_serve_all_sizes_of_float64(guard_pages, last):
    rng = np.random.default_rng(0)
    shapes = [(30, 20), (1, 1), (0, 5), (5, 0), (200, 300), (7, 1)]
    cases = [{"x": numbers(rng, "f8", n, k), "w": numbers(rng, "f8", k, n)} for n, k in shapes]
    count = count_general_blocks([last], cases, {"one": [1.0]}, tolerance=1e-13)
    assert count <= (4 if last.op == "Einsum" else 2)  # Its reshapes tell 0 and 1 from the rest.


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    "geometry",
    [
        {"pads": [1, 0, 2, 3], "strides": [2, 3], "dilations": [2, 1]},
        {"auto_pad": "SAME_LOWER", "strides": [4, 4]},
    ],
)
def test_convolutions_of_float64(guard_pages, op, geometry):
    rng = np.random.default_rng(0)
    weights = {"w": numbers(rng, "f8", 4, 2, 3, 2), "b": numbers(rng, "f8", 4)}
    cases = [{"x": numbers(rng, "f8", n, 4, size, 21)} for n, size in [(2, 9), (1, 16), (0, 7)]]
    count_general_blocks([node(op, "x w b", group=2, **geometry)], cases, weights, tolerance=1e-14)
