"""The whole model as it is deployed: optimizers, sensitivity, random nodes and our own compiler."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphrun
from graphrun.validation.checks import whole
from graphrun.validation.compare.sensitivity import Noise
from graphrun.validation.references import deploy
from tests.validation.graphs import (
    chaotic,
    deep_network,
    double_quantization,
    model,
    named,
    normal,
    notes,
)

PAIRS = ["q1", "d1", "q2", "d2"]


def test_the_optimizer_is_named_with_its_nodes_and_a_remedy():
    report = graphrun.validate(double_quantization())
    [finding] = report.findings
    assert (finding.optimizers, finding.nodes) == (["DoubleQDQPairsRemover"], PAIRS)
    assert "disabled_optimizers=['DoubleQDQPairsRemover']" in finding.remedy
    assert report.nodes == {"agree": 10, "differ": 0, "unchecked": 0}
    assert [run.status for run in report.runs] == ["agree", "differ", "agree", "agree"]


def test_a_fault_is_found_under_the_noise_of_a_sensitive_model():
    # A quarter is 12.5 steps of 0.02, so half of all elements lie on a tie.
    assert named(graphrun.validate(double_quantization(0.02), {"x": normal(64, 16)})) == [PAIRS]


def test_two_rewrite_rules_that_break_loading_get_a_finding_each():
    text = """g (double[3] x, float[3] u, float[3] d) => (double[3] y, float[3] z, float[3] n) {
        wave = Sin(x)
        positive = Relu(wave)
        y = Clip(positive, low, high)
        same = Identity(u)
        inverse = Div(one, d)
        product = Mul(inverse, same)
        z = Neg(product)
        n = Cos(d)
    }"""
    report = graphrun.validate(model(text, low=-1.0, high=0.5, one=np.float32(1)))
    blamed = {finding.optimizers[0]: finding for finding in report.findings}
    assert blamed.keys() == {"FuseReluClip", "DivMulFusion"}
    assert blamed["FuseReluClip"].nodes == ["positive", "y"]
    assert {"inverse", "product"} <= set(blamed["DivMulFusion"].nodes)
    assert "fails to load" in blamed["DivMulFusion"].message


def test_an_optimizer_fault_inside_a_branch_names_the_inner_nodes():
    text = """g (double[3] x, bool c) => (double[3] y) {
        y = If(c) <
            then_branch = t () => (double[3] a) <double low = {-1}, double high = {1}> {
                wave = Sin(x)
                positive = Relu(wave)
                a = Clip(positive, low, high)
            },
            else_branch = e () => (double[3] b) { b = Neg(x) }>
    }"""
    assert named(graphrun.validate(model(text), {"c": True})) == [["positive", "a"]]


def test_amplified_rounding_is_reported_as_sensitivity():
    layers = " ".join(
        f"a{at} = MatMul(x{at}, w) b{at} = Tanh(a{at}) x{at + 1} = Mul(b{at}, gain)"
        for at in range(12)
    )
    amplifier = model(
        f"g (float[8, 64] x0) => (float[8, 64] x12) {{ {layers} }}",
        w=normal(64, 64),
        gain=np.float32(1.7),
    )
    report = graphrun.validate(amplifier)
    assert report.verdict == "agree"
    assert report.runs[0].error > 1e-3
    assert report.sensitivity > 1e-3
    assert "amplifies rounding" in notes(report)["sensitivity"].message


def test_a_far_result_is_unchecked_if_its_parts_were_not_all_searched(monkeypatch):
    def miscompiled(_, case):
        return case.run(Noise(0))

    monkeypatch.setattr(deploy, "run_compiled", miscompiled)
    monkeypatch.setattr(whole, "_SECONDS_FOR_WINDOWS", 0)
    report = graphrun.validate(chaotic())
    assert (report.verdict, report.runs[2].status) == ("incomplete", "unchecked")


@pytest.mark.parametrize("strength", [0, 1])
def test_random_nodes_are_unchecked_and_raise_no_alarm_downstream(strength):
    text = """g (float[64] x, float s) => (float[64] y) {
        noise = RandomNormalLike<seed = 1.0>(x)
        weighted = Mul(noise, s)
        y = Add(x, weighted)
    }"""
    report = graphrun.validate(model(text), {"s": strength})
    assert report.verdict == "incomplete"
    assert report.nodes == {"agree": 2, "differ": 0, "unchecked": 1}
    assert all(run.status == "agree" for run in report.runs)


def test_an_output_of_random_numbers_from_a_subgraph_is_unchecked():
    text = """g (float[8] x, bool c) => (float[8] y) {
        y = If(c) <then_branch = t () => (float[8] a) { a = RandomUniformLike(x) },
                   else_branch = e () => (float[8] b) { b = Neg(x) }>
    }"""
    report = graphrun.validate(model(text), {"c": True})
    assert (report.verdict, report.runs[1].status) == ("incomplete", "unchecked")


def test_a_fault_of_the_compiled_engine_is_laid_on_its_node(monkeypatch):
    def miscompiled(_, case):
        def visit(each):
            factor = np.float32(1.001 if each.node.label == "conv2" else 1)
            return [y * factor for y in each.outputs()]

        return case.run(visit)

    monkeypatch.setattr(deploy, "run_compiled", miscompiled)
    [finding] = graphrun.validate(deep_network()).findings
    assert (finding.kind, finding.nodes) == ("engine", ["conv2"])


def test_a_file_reaches_onnxruntime_untouched_with_its_external_data(tmp_path, sabotage):
    path, log = tmp_path / "net.onnx", tmp_path / "paths"
    onnx.save(deep_network(), path, save_as_external_data=True, size_threshold=256)
    sabotage(f"if isinstance(model, str): print(model, file=open({str(log)!r}, 'a'))")
    assert graphrun.validate(path).verdict == "agree"
    assert log.read_text().split() == [str(path)] * 2


def test_a_model_too_large_to_send_goes_by_file(monkeypatch):
    monkeypatch.setattr(deploy, "_SENT_UP_TO", 100)
    assert graphrun.validate(deep_network()).verdict == "agree"


STEPS = (
    *("MatMul({}, w)", "Add({}, row)", "Mul({}, row)", "LayerNormalization({}, row)"),
    *("Softmax({})", "Tanh({})", "Sigmoid({})", "Erf({})", "Relu({})", "Round({})", "Sign({})"),
    *("CumSum({}, one)", "Hardmax({})", "LogSoftmax({})"),
)


@settings(max_examples=10)
@given(st.lists(st.sampled_from(STEPS), min_size=3, max_size=12), st.booleans())
def test_no_false_alarm_on_any_chain_of_ops(steps, half):
    kind, dtype = ("float16", np.float16) if half else ("float", np.float32)
    body = " ".join(f"x{at + 1} = {step.format(f'x{at}')}" for at, step in enumerate(steps))
    chain = model(
        f"g ({kind}[16, 48] x0) => ({kind}[16, 48] x{len(steps)}) {{ {body} }}",
        w=normal(48, 48, scale=0.2).astype(dtype),
        row=normal(48, seed=1).astype(dtype),
        one=np.int64(1),
    )
    report = graphrun.validate(chain)
    assert report.verdict == "agree", str(report)


def test_an_overflow_that_a_runtime_hides_in_float32_is_reported():
    nodes = "square = Mul(x, x) y = Sqrt(square)"
    report = graphrun.validate(
        model(f"g (float16[2] x) => (float16[2] y) {{ {nodes} }}"), {"x": [300, 2]}
    )
    assert notes(report)["infinity"].nodes == ["square"]
    [finding] = report.findings
    assert (finding.kind, finding.nodes) == ("model", ["square", "y"])
    assert "overflows float16" in finding.message
