"""Expected values: where they come from, how they are matched, and which node is blamed."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphrun
from tests.validation.graphs import double_quantization, model, named, normal, notes

X = {"x": normal(1, 4, 4, 4)}
NAMES = ["/stem/conv:0", "/stem/act:0", "/body/conv:0", "/body/sum:0", "y"]


def network(gain=1.0):
    """`gain` spoils the second convolution."""
    text = """g (float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y) {
        a = Conv(x, w) b = Tanh(a) c = Conv(b, v) d = Add(c, b) y = Sin(d)
    }"""
    v = normal(4, 4, 1, 1, seed=2) * np.float32([gain, 1, 1, 1]).reshape(4, 1, 1, 1)
    proto = model(text, w=normal(4, 4, 1, 1, seed=1), v=v)
    names = dict(zip("abcdy", NAMES, strict=True))
    for node in proto.graph.node:
        node.name = node.output[0].upper()
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names[name] for name in node.output]
    return proto


def right(inputs=X, names=NAMES):
    return graphrun.load(network(), engine="numpy").run(inputs, names)


def save_test_data(folder, inputs, outputs):
    folder.mkdir()
    for stem, values in (("input", inputs), ("output", outputs)):
        for at, value in enumerate(values.values()):
            onnx.save_tensor(numpy_helper.from_array(value), folder / f"{stem}_{at}.pb")
    return folder


def test_only_the_node_that_goes_wrong_by_itself_is_named():
    assert graphrun.validate(network(), X, expect=right()).verdict == "agree"
    report = graphrun.validate(network(1.01), X, expect=right())
    [finding] = report.findings
    assert (finding.kind, finding.nodes, finding.module) == ("expected", ["C"], None)
    assert "index 0 of axis 1" in " ".join(finding.details)
    assert finding.remedy
    assert report.nodes == {"agree": 4, "differ": 1, "unchecked": 0}
    assert [output.status for output in report.outputs] == ["differ", "agree"]


def test_with_few_values_the_nodes_between_them_are_named():
    report = graphrun.validate(network(2), X, expect=right(names=[NAMES[1], NAMES[3], "y"]))
    assert named(report) == [["C", "D"]]


@pytest.mark.parametrize(("error", "verdict"), [(1e-5, "agree"), (1e-4, "differ")])
def test_a_long_sum_is_granted_its_own_bound(error, verdict):
    text = "g (float[8, 1024] x) => (float[8, 8] y) { s = MatMul(x, w) y = Relu(s) }"
    proto, inputs = model(text, w=abs(normal(1024, 8, seed=1))), {"x": abs(normal(8, 1024))}
    y = graphrun.load(proto, engine="numpy").run(inputs)["y"] * np.float32(1 + error)
    assert graphrun.validate(proto, inputs, expect={"y": y}).verdict == verdict


@pytest.mark.parametrize(("value", "verdict"), [(2e-39, "agree"), (2e-37, "differ")])
def test_a_subnormal_number_may_be_flushed(value, verdict):
    proto = model("g (float[1] x) => (float[1] y) { y = Sigmoid(x) }")
    report = graphrun.validate(proto, {"x": [-200.0]}, expect={"y": np.float32([value])})
    assert report.verdict == verdict


def test_a_wrong_shape_is_blamed_once():
    expected = {name: x if name in NAMES[:2] else x[:, :2] for name, x in right().items()}
    assert named(graphrun.validate(network(), X, expect=expected)) == [["C"]]


def test_a_function_gets_generated_inputs_by_keyword():
    def reference(x):
        return {"y": np.exp(x.astype(np.float64))}

    proto = model("g (float[n] x) => (float[n] y) { y = Exp(x) }")
    assert graphrun.validate(proto, expect=reference).verdict == "agree"
    assert named(graphrun.validate(proto, expect=lambda x: {"y": 1 + x})) == [["y"]]


def test_the_outputs_of_a_test_data_set_are_checked_unasked(tmp_path):
    folder = save_test_data(tmp_path / "test_data_set_0", X, right(names=["y"]))
    assert graphrun.validate(network(), folder).verdict == "agree"
    report = graphrun.validate(network(2), folder)
    assert [finding.kind for finding in report.findings] == ["expected"]
    assert "onnxruntime" in report.against


@pytest.mark.parametrize("suffix", [".npy", ".pb", ".raw"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_dump_is_matched_despite_its_names_and_layout(tmp_path, suffix, dtype):
    for name, value in {**right(), "stray": X["x"]}.items():
        path = tmp_path / f"{name.replace('/', '_').replace(':', '_')}{suffix}"
        last = np.ascontiguousarray(value.transpose(0, 2, 3, 1), dtype)
        if suffix == ".pb":
            onnx.save_tensor(numpy_helper.from_array(last), path)
        else:
            np.save(path, last) if suffix == ".npy" else last.tofile(path)
    report = graphrun.validate(network(), X, expect=tmp_path)
    assert report.verdict == "agree"
    assert "'stray'" in notes(report)["unmatched"].message
    assert "5 values" in notes(report)["layout"].message
    assert named(graphrun.validate(network(-1), X, expect=tmp_path)) == [["C"]]


def test_maps_and_plain_lists_can_be_expected():
    text = """g (float[1, 2] x) => (seq(map(string, float)) s, float[1, 2] y) {
        s = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "a"]>(x)
        y = Neg(x)
    }"""
    proto, inputs = model(text, domains=', "ai.onnx.ml": 3'), {"x": [[1, 2]]}
    expected = {"s": [{"b": 1, "a": 2}], "y": [[-1, -2]]}
    assert graphrun.validate(proto, inputs, expect=expected).verdict == "agree"
    expected["s"][0]["a"] = 3
    assert named(graphrun.validate(proto, inputs, expect=expected)) == [["s"]]


def test_a_transposed_array_in_a_dict_is_a_difference():
    expected = {"y": right()["y"].transpose(0, 2, 3, 1)}
    assert graphrun.validate(network(), X, expect=expected).verdict == "differ"


def test_a_tolerance_also_bounds_what_accumulates():
    proto = model("g (float[3] x) => (float[3] y) { a = Neg(x) y = Neg(a) }")
    x = np.float32([1, 2, 3])
    expected = {"a": -x * 1.008, "y": x * 1.016}
    assert graphrun.validate(proto, {"x": x}, expect=expected, rtol=0.02).verdict == "agree"
    assert named(graphrun.validate(proto, {"x": x}, expect=expected, rtol=0.01)) == [["y"]]


def test_a_fault_of_the_runtime_is_still_found_in_a_right_model():
    proto, inputs = double_quantization(), {"x": normal(8, 16)}
    expected = graphrun.load(proto, engine="numpy").run(inputs)
    [finding] = graphrun.validate(proto, inputs, expect=expected).findings
    assert finding.optimizers == ["DoubleQDQPairsRemover"]


def test_a_random_output_is_unchecked():
    proto = model("g (float[9] x) => (float[9] y) { y = RandomNormalLike<seed = 1.0>(x) }")
    assert graphrun.validate(proto, expect=lambda x: {"y": x}).verdict == "incomplete"


def test_many_inputs_name_the_worst(tmp_path):
    for folder in ("in", "out"):
        (tmp_path / folder).mkdir()
    for number in (1, 2, 10):
        x = normal(2, 5, seed=number)
        np.savez(tmp_path / "in" / f"{number}.npz", x=x)
        np.savez(tmp_path / "out" / f"{number}.npz", y=x if number == 2 else -x)
    proto = model("g (float[2, 5] x) => (float[2, 5] y) { y = Neg(x) }")
    report = graphrun.validate(proto, tmp_path / "in", expect=tmp_path / "out")
    output = report.outputs[0]
    assert report.sample_names[output.worst_sample].endswith("2.npz")
    assert (output.relative_error, output.cosine, output.top1) == pytest.approx((2, -1, 4 / 6))
    assert "2.npz" in str(report)


@pytest.mark.parametrize(
    ("inputs", "expect", "cause"),
    [
        (None, {"y": X["x"]}, "need the inputs that they were computed from"),
        (X, {"why": X["x"]}, "none of 'why'"),
        (X, {"x": -X["x"], "y": X["x"]}, "holds another 'x'"),
        (X, "nowhere.npz", "no such file"),
        ([X, X], {"y": X["x"]}, "2 samples, but expected values for 1"),
        ([], None, "list of inputs is empty"),
        (X, lambda image: {}, "fails on the keywords 'x'"),
    ],
)
def test_a_bad_expectation_is_one_clear_error(inputs, expect, cause):
    with pytest.raises(graphrun.GraphrunError, match=cause):
        graphrun.validate(network(), inputs, expect=expect)
