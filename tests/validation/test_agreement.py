"""`agree` means that all was compared, and that a bug would have shown."""

import numpy as np
import onnxruntime
import pytest

import graphrun
from benchmarks import planted_bugs
from tests.export.support import parsed
from tests.validation.graphs import chaotic, deep_network, model, normal, notes

X = {"x": normal(64, 64)}


def sensitive(bias=0.1):
    """Dynamic int8 with an outlier channel, as in a transformer: rounding moves it by percents."""
    lines, constants = [], {"bias": normal(64, seed=9, scale=bias), "gain": np.ones(64, np.float32)}
    constants["gain"][0] = 14
    for at in range(8):
        weight = normal(64, 64, seed=at, scale=0.125) * (np.arange(64) > 0)[:, None]
        constants[f"w{at}"] = np.rint(weight * 250).clip(-63, 63).astype(np.int8)
        lines.append(f"""
            q{at}, s{at}, z{at} = DynamicQuantizeLinear({f"h{at - 1}" if at else "x"})
            i{at} = MatMulInteger(q{at}, w{at}, z{at})
            f{at} = Cast<to = 1>(i{at})
            k{at} = Mul(f{at}, s{at})
            m{at} = Mul(k{at}, step)
            r{at} = Relu(m{at})
            h{at} = LayerNormalization(r{at}, {"gain" if at < 7 else "ones"})
        """)
    text = f"g (float[64, 64] x) => (float[64, 64] y) {{ {''.join(lines)} y = Add(h7, bias) }}"
    return model(text, step=np.float32(0.004), ones=np.ones(64, np.float32), **constants)


def in_onnxruntime(proto, inputs):
    return {"y": onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)[0]}


def test_a_bug_under_the_noise_of_an_int8_model_does_not_pass():
    right, broken = sensitive(), sensitive(bias=0)
    expected = in_onnxruntime(right, X)
    assert graphrun.validate(right, X, expect=expected).verdict == "agree"
    assert graphrun.validate(broken, X, expect=expected).verdict != "agree"
    [finding] = graphrun.validate(right, X, against=broken).findings
    assert "the weight 'bias'" in finding.message


@pytest.mark.parametrize("engine", ["numpy", "compiled", "onnxruntime"])
def test_values_that_an_implementation_reproduces_agree(engine):
    inputs = {"x0": X["x"]}
    if engine == "onnxruntime":
        expected = in_onnxruntime(chaotic(), inputs)
    else:
        expected = graphrun.load(chaotic(), engine=engine).run(inputs)
    assert graphrun.validate(chaotic(), inputs, expect=expected).verdict == "agree"


def test_an_error_among_the_implementations_is_unchecked_until_a_tolerance_accepts_it():
    inputs = {"x0": X["x"]}
    y = X["x"].astype(np.float64)
    for _ in range(8):
        y = np.sin(y @ normal(64, 64, seed=1, scale=0.7))
    report = graphrun.validate(chaotic(), inputs, expect={"y": y})
    assert report.verdict == "incomplete"
    assert "a bug would look the same" in report.outputs[0].reason
    assert graphrun.validate(chaotic(), inputs, expect={"y": y}, atol=0.5).verdict == "agree"


def test_values_that_lie_apart_from_all_implementations_differ():
    """Each element lies on a tie, so simulated rounding alone would excuse any step."""
    text = "g (float[64] x) => (float[64] y) { h = Mul(x, k) y = Floor(h) }"
    proto = model(text, k=np.float32(2))
    x = np.nextafter(np.arange(1, 65, dtype=np.float32), np.float32(0))
    right = graphrun.load(proto).run({"x": x})["y"]
    [finding] = graphrun.validate(proto, {"x": x}, expect={"y": right + (x < 20)}).findings
    assert "lies apart" in finding.details[-1]


def test_two_models_that_agree_node_by_node_agree_however_far_rounding_grows():
    report = graphrun.validate(chaotic(), against=chaotic(rounded=True))
    assert report.outputs[0].relative_error > 1e-3
    assert report.verdict == "agree"
    assert "amplifies" in notes(report)["sensitivity"].message


def test_two_models_whose_values_do_not_pair_leave_such_an_error_unchecked():
    report = graphrun.validate(chaotic(), against=chaotic(rounded=True, stem="other_"))
    assert report.verdict == "incomplete"
    assert "too few values" in report.outputs[0].reason


def test_two_models_differ_by_a_change_that_is_smaller_than_their_rounding():
    inputs = {"x0": X["x"] * (np.arange(64) > 0).astype(np.float32)}
    [finding] = graphrun.validate(chaotic(), inputs, against=chaotic(0.01)).findings
    assert "the weight 'bias' is 0.01 instead of 0" in finding.message


def test_two_models_are_compared_on_other_samples_if_the_worst_is_only_rounding():
    samples = [{"x0": X["x"]}, {"x0": 0 * X["x"]}]
    report = graphrun.validate(chaotic(1), samples, against=chaotic(1.0005, rounded=True))
    assert [finding.sample for finding in report.findings] == [1]


PAIR = model("g (float[4] x) => (float[4] a, float[4] b) { a = Neg(x) b = Abs(x) }")
V = np.float32([1, 2, 3, 4])


@pytest.mark.parametrize("outputs_only", [False, True])
@pytest.mark.parametrize(
    ("expected", "words"),
    [
        ({"a": -V}, "The output 'b': there is no value for it"),
        ({"a": -V, "b": V, "c": V}, "matched no value that the model computes: 'c'"),
    ],
)
def test_what_was_not_compared_is_unchecked(expected, words, outputs_only):
    report = graphrun.validate(PAIR, {"x": V}, expect=expected, outputs_only=outputs_only)
    assert report.verdict == "incomplete"
    assert words in " ".join(str(report).split())


ROOT = model("g (float[2] x) => (float[2] y) { y = Sqrt(x) }")


@pytest.mark.parametrize("options", [{}, {"against": ROOT}, {"expect": lambda x: np.sqrt(x)}])
def test_an_output_that_is_all_nan_is_unchecked(options):
    negative, mixed = {"x": [-1, -2]}, {"x": [-1, 4]}
    report = graphrun.validate(ROOT, negative, **options)
    assert (report.verdict, "NaN" in report.outputs[0].reason) == ("incomplete", True)
    assert graphrun.validate(ROOT, [negative, mixed], **options).verdict == "agree"


@pytest.mark.parametrize(("producer", "is_advised"), [("pytorch", True), ("skl2onnx", False)])
def test_only_a_pytorch_export_gets_advice_about_modules(producer, is_advised):
    proto = deep_network()
    proto.producer_name = producer
    report = graphrun.validate(proto, {"x0": normal(1, 3, 10, 10)}, expect=[normal(1, 10)])
    assert ("module" in report.findings[0].remedy) == is_advised


@pytest.mark.parametrize(
    ("build", "inputs", "least"),
    [(deep_network, {"x0": normal(1, 3, 10, 10, scale=0.01)}, 1e-3), (sensitive, X, 0.02)],
)
def test_planted_bugs_never_pass_and_are_explained(build, inputs, least):
    counts = planted_bugs.trial(build(), inputs, count=3, least=least, seed=0)
    assert counts["bugs"] == counts["explained"] == 3
    assert counts["passed"] == counts["false alarms"] == 0


def test_a_dropout_that_only_the_runtimes_optimizer_removes_is_no_agreement():
    model = parsed(
        """g (float[64] x) => (float[64] y) <float ratio = {0.1}, bool training = {1}> {
        a = Abs(x) dropped, mask = Dropout(a, ratio, training) y = Neg(dropped) }"""
    )
    x = np.linspace(1, 2, 64, dtype=np.float32)
    assert graphrun.validate(model, {"x": x}, expect={"y": -x}).verdict == "incomplete"
