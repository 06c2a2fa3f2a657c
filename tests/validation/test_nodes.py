"""Each node alone: faults are named, and rounding is not."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import graphrun
from tests.validation.graphs import (
    backward_slice,
    counting_loop,
    deep_network,
    model,
    named,
    normal,
    notes,
)


def shifted(y):
    return np.roll(y, 1, axis=-1)


def scaled(y):
    return y * y.dtype.type(1.001)


def one_wrong(y):
    y = y.copy()
    y.flat[y.size // 3] += 0.001
    return y


def test_a_sound_model_agrees_and_its_error_is_split_into_own_and_accumulated():
    report = graphrun.validate(deep_network())
    assert report.verdict == "agree"
    assert report.nodes == {"agree": 24, "differ": 0, "unchecked": 0}
    pad = next(row for row in report.table if row.name == "pad4")
    assert pad.own_error == 0 < pad.accumulated_error < 1e-5


@pytest.mark.parametrize(
    ("op", "fault", "node", "clue"),
    [
        ("Pad", shifted, "pad3", "same numbers in other places"),
        ("Conv", scaled, "conv2", "scaled by 0.999"),
        ("Conv", one_wrong, "conv2", "in 1 of 1,600 elements"),
        ("Tanh", scaled, "tanh2", "by up to 0.1%"),
        ("Add", one_wrong, "x3", "in 1 of 1,600 elements"),
    ],
)
def test_a_fault_deep_inside_is_laid_on_its_node_and_no_other(plant, op, fault, node, clue):
    plant(op, lambda y, *_: fault(y) if y.shape[1] == 16 else y)
    report = graphrun.validate(deep_network())
    assert named(report) == [[node]]
    assert report.nodes == {"agree": 23, "differ": 1, "unchecked": 0}
    assert clue in report.findings[0].details[0]


@pytest.mark.parametrize("terms", [16, 4096])
def test_a_tenth_of_a_percent_shows_in_a_long_sum(plant, terms):
    plant("MatMul", lambda y, *_: scaled(y))
    product = model("g (float[8, n] x) => (float[8, 8] y) { y = MatMul(x, w) }", w=normal(terms, 8))
    assert named(graphrun.validate(product, {"x": normal(8, terms, seed=1)})) == [["y"]]


def test_the_referee_says_which_side_is_further(plant):
    plant("Exp", lambda y, _: scaled(y) if y.dtype == np.float32 else y)
    [finding] = graphrun.validate(model("g (float[9] x) => (float[9] y) { y = Exp(x) }")).findings
    assert finding.further_from_float64 == "graphrun"
    worst = finding.worst_elements[0]
    assert float(worst.actual) == pytest.approx(float(worst.float64), rel=1e-6)


def test_nodes_of_one_faulty_op_share_a_finding(plant):
    plant("Tanh", lambda y, _: scaled(y))
    assert named(graphrun.validate(deep_network())) == [[f"tanh{at}" for at in range(5)]]


def test_a_wrong_shape_in_onnxruntime_is_found():
    report = graphrun.validate(backward_slice())
    assert named(report) == [["cut"]]
    assert "float32[5] in onnxruntime, but float32[0] in graphrun" in report.findings[0].details[0]


def test_integers_are_exact_whatever_the_tolerance(plant):
    plant("Add", lambda y, *_: y + 1)
    adder = model("g (int64[2] x) => (int64[2] y) { y = Add(x, x) }")
    assert named(graphrun.validate(adder, {"x": [2**60, 2**61]}, rtol=0.5, atol=9)) == [["y"]]


def test_an_exact_tie_that_is_rounded_the_wrong_way_is_no_rounding_error(plant):
    plant("QuantizeLinear", lambda y, x, scale, *_: np.floor(x / scale + 0.5).astype(y.dtype))
    text = "g (float[3] x) => (uint8[3] y) { y = QuantizeLinear(x, scale) }"
    report = graphrun.validate(model(text, scale=np.float32(0.5)), {"x": [0.25, 0.75, 1.25]})
    assert named(report) == [["y"]]


def test_a_subnormal_number_may_be_flushed_to_zero(plant):
    plant("Neg", lambda y, _: np.where(np.abs(y) < 1e-38, 0, y))
    negate = model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert graphrun.validate(negate, {"x": [1e-40, 1]}).verdict == "agree"


def test_own_tolerances_replace_the_measured_ones(plant):
    assert graphrun.validate(deep_network(), rtol=0, atol=0).verdict == "differ"
    plant("Conv", lambda y, *_: scaled(y))
    assert graphrun.validate(deep_network(), rtol=0.1).verdict == "agree"


def test_cancellation_and_ill_conditioning_are_rounding():
    text = """g (float[4, 4096] x) => (float[1, 1] total, float[4, n] norm, float[4, n] wave) {
        total = ReduceSum(x)
        far = Add(x, offset)
        norm = LayerNormalization(far, ones)
        wave = Sin(far)
    }"""
    x = np.linspace(-1, 1, 4 * 4096, dtype=np.float32).reshape(4, -1)
    sums = model(text, offset=np.float32(10), ones=np.ones(4096, np.float32))
    assert graphrun.validate(sums, {"x": x}).verdict == "agree"


@pytest.mark.parametrize("iteration", [2, 37])
def test_a_fault_in_one_iteration_of_a_loop_is_laid_on_the_inner_node(plant, iteration):
    plant("Sin", lambda y, x: y + np.float32(0.01) * (x == iteration))
    report = graphrun.validate(counting_loop(50))
    assert named(report) == [["wave"]]
    assert report.nodes["differ"] == 1


def test_nodes_in_functions_and_taken_branches_are_checked(plant):
    plant("Erf", lambda y, _: scaled(y))
    text = """g (float[4] x, bool c) => (float[4] y) {
        y = If(c) <then_branch = t () => (float[4] a) { a = local.F(x) },
                   else_branch = e () => (float[4] b) { b = Neg(x) }>
    }
    <domain: "local", opset_import: ["": 19]> F (u) => (v) { w = Erf(u) v = Abs(w) }"""
    report = graphrun.validate(model(text, domains=', "local": 1'), {"c": True})
    assert named(report) == [["a/w"]]
    assert notes(report)["not run"].nodes == ["b"]


def test_a_lowering_that_disagrees_with_its_function_is_found():
    @graphrun.op("validation.Halve")
    def halve(x):
        return x / 2

    halve.lowering(lambda b, x: x * 0.5005)
    nodes = [{"op": "validation.Halve", "inputs": ["x"], "outputs": ["y"]}]
    inputs = {"x": {"dtype": "float32", "shape": [5]}}
    report = graphrun.validate({"inputs": inputs, "nodes": nodes, "outputs": ["y"]})
    assert named(report) == [["y"]]
    assert "lowering" in report.findings[0].message
    assert "onnxruntime" not in str(report.findings[0])


def test_an_op_with_no_lowering_is_unchecked_for_that_reason():
    graphrun.op("validation.Negate")(lambda x: -x)
    nodes = [{"op": "validation.Negate", "inputs": ["x"], "outputs": ["y"]}]
    inputs = {"x": {"dtype": "float32", "shape": [5]}}
    report = graphrun.validate({"inputs": inputs, "nodes": nodes, "outputs": ["y"]})
    assert report.verdict == "incomplete"
    assert "has no lowering" in report.table[0].reason
    assert "has no lowering" in report.runs[0].reason


def test_a_node_that_onnxruntime_cannot_run_is_unchecked_with_the_reason():
    text = """g (float[1, 1, 7, 7] x) => (float[1, 1, 7, 7] y) {
        c = Conv<auto_pad = "SAME_LOWER", dilations = [2, 2]>(x, w)
        y = Relu(c)
    }"""
    report = graphrun.validate(model(text, w=normal(1, 1, 2, 2)))
    assert report.verdict == "incomplete"
    assert report.nodes == {"agree": 1, "differ": 0, "unchecked": 1}
    assert "Dilation not supported" in report.table[0].reason


def test_an_opset_that_is_too_new_is_checked_at_an_older_one():
    report = graphrun.validate(model("g (float[3] x) => (float[3] y) { y = Tanh(x) }", opset=29))
    assert report.verdict == "agree"
    assert "too new" in notes(report)["opset"].message


def test_an_op_with_a_kernel_only_at_an_older_opset_is_checked_there():
    text = "g (float[1, 2, 5] x) => (float[1, 2, 1] y) { y = GlobalLpPool(x) }"
    report = graphrun.validate(model(text, opset=22))
    assert report.verdict == "agree"
    assert "--opset 21" in notes(report)["opset"].message


def test_types_that_numpy_lacks_reach_onnxruntime():
    text = """g (bfloat16[5] x, int4[5] q) => (float8e4m3fn[5] small, float[5] y) {
        small = Cast<to = 17>(x)
        y = DequantizeLinear(q, scale)
    }"""
    feeds = {
        "x": normal(5).astype(ml_dtypes.bfloat16),
        "q": np.arange(-2, 3).astype(ml_dtypes.int4),
    }
    assert graphrun.validate(model(text, 21, scale=np.float32(2)), feeds).verdict == "agree"


def test_sequences_maps_and_strings_are_compared():
    text = """g (float[2, 2] x) => (seq(map(string, float)) maps, string[2] words, float[2, 2] y) {
        maps = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "a"]>(x)
        best = ArgMax<axis = 1, keepdims = 0>(x)
        words = Cast<to = 8>(best)
        none = SequenceEmpty()
        one = SequenceInsert(none, x)
        y = ConcatFromSequence<axis = 0>(one)
    }"""
    report = graphrun.validate(model(text, domains=', "ai.onnx.ml": 3'))
    assert (report.verdict, report.nodes["agree"]) == ("agree", 6)


def test_health_notes_leave_the_verdict_alone():
    text = """g (float[3] x) => (float[3] y) {
        big = Exp(x)
        root = Sqrt(x)
        inverse = Reciprocal(x)
        y = Sum(big, root, inverse)
    }"""
    report = graphrun.validate(model(text), {"x": [-1, 0, 12]})
    assert report.verdict == "agree"
    assert {kind: note.nodes for kind, note in notes(report).items()} == {
        "nan": ["root"],
        "infinity": ["inverse"],
        "float16": ["big", "y"],
    }


def test_memory_does_not_grow_with_the_number_of_nodes():
    def peak(count):
        body = " ".join(f"x{at + 1} = Sin(x{at})" for at in range(count))
        chain = model(f"g (float[50000] x0) => (float[50000] x{count}) {{ {body} }}")
        tracemalloc.start()
        try:
            assert graphrun.validate(chain).verdict == "agree"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # A first run may also pay for imports and for compiling, which happen only once.
    few, many = (min(peak(count), peak(count)) for count in (5, 100))
    assert few + 10 * 200_000 > many


def test_an_op_that_gives_another_dtype_than_its_lowering_is_blamed_itself():
    @graphrun.op("validation.Widen")
    def widen(x):
        return x.astype(np.float64) / 2

    widen.lowering(lambda b, x: x * 0.5)
    nodes = [
        {"op": "validation.Widen", "inputs": ["x"], "outputs": ["half"]},
        {"op": "Add", "inputs": ["half", "x"], "outputs": ["y"]},
    ]
    inputs = {"x": {"dtype": "float32", "shape": ["n"]}}
    report = graphrun.validate({"inputs": inputs, "nodes": nodes, "outputs": ["y"]})
    assert named(report) == [["half"]]
    assert "float64 in the function, but float32 in the lowering" in report.findings[0].details[0]


def test_a_node_that_is_off_the_standard_gets_a_note():
    text = "g (float[2, 3] x) => (float[2, 3] y) { y = Concat<axis = 0>(x, nothing) }"
    report = graphrun.validate(model(text, nothing=np.zeros((0, 5), np.float32)))
    assert (report.findings, notes(report)["off the standard"].nodes) == ([], ["y"])
