"""Two models: values are paired, and losses ranked."""

import numpy as np
import pytest

import graphrun
from tests.validation.graphs import model, normal

WEIGHTS = [normal(16, 16, seed=at, scale=0.3) for at in range(4)]


def network(weights=WEIGHTS, stem="h", kind="float"):
    layers = " ".join(
        f"{stem}m{at} = MatMul({stem}{at}, w{at}) {stem}{at + 1} = Tanh({stem}m{at})"
        for at in range(4)
    )
    text = f"g ({kind}[8, 16] {stem}0) => ({kind}[8, 16] {stem}4) {{ {layers} }}"
    return model(text, **{f"w{at}": w for at, w in enumerate(weights)})


def named(report):
    return [finding.nodes for finding in report.findings if finding.kind != "interface"]


def coarse(**steps):
    sizes = [steps.get(f"w{at}") for at in range(4)]
    return [
        w if not s else np.rint(w / s) * np.float32(s) for w, s in zip(WEIGHTS, sizes, strict=True)
    ]


def test_a_model_agrees_with_itself():
    report = graphrun.validate(network(), against=network())
    assert (report.verdict, report.nodes["agree"]) == ("agree", 8)


def test_losses_are_ranked_and_what_is_inherited_does_not_count():
    report = graphrun.validate(network(), against=network(coarse(w0=0.02, w2=0.1)))
    assert named(report) == [["hm2"], ["hm0"]]
    last = report.table[-1]
    assert last.own_error == 0 < last.accumulated_error


def test_values_pair_by_their_place_and_findings_name_the_first_models_nodes():
    report = graphrun.validate(network(), against=network(coarse(w1=0.1), stem="other"))
    assert named(report) == [["hm1"]]


def test_float16_differs_until_a_tolerance_accepts_it():
    half = network([w.astype(np.float16) for w in WEIGHTS], kind="float16")
    for rtol, status in ((None, "differ"), (0.02, "agree")):
        report = graphrun.validate(network(), against=half, rtol=rtol)
        assert (report.outputs[0].status, bool(named(report))) == (status, not rtol)


def test_a_changed_weight_is_told_from_the_rounding_of_a_float16_copy():
    halves = [w.astype(np.float16) for w in (*WEIGHTS[:3], WEIGHTS[3] / 2)]
    finding = graphrun.validate(network(), against=network(halves, kind="float16")).findings[0]
    assert "'w3' differs in 256 of 256 elements, by 50%" in finding.message


def test_a_value_is_compared_after_its_quantization():
    plain = model("g (float[99] x) => (float[99] y) { a = Sin(x) b = Exp(a) y = Neg(b) }")
    text = """g (float[99] x) => (float[99] y) {
        a = Sin(x)
        codes = QuantizeLinear(a, scale, zero)
        restored = DequantizeLinear(codes, scale, zero)
        b = Exp(restored)
        y = Neg(b)
    }"""
    quantized = model(text, scale=np.float32(0.1), zero=np.int8(0))
    assert named(graphrun.validate(plain, against=quantized)) == [["a"]]


def test_codes_are_decoded_and_stand_for_the_activation_that_was_dropped():
    plain = model("g (float[99] x) => (float[99] y) { a = Sin(x) b = Relu(a) y = Exp(b) }")
    text = """g (float[99] x) => (float[99] y) {
        wave = Sin(x)
        a_quantized = QuantizeLinear(wave, a_scale, a_zero_point)
        b = DequantizeLinear(a_quantized, a_scale, a_zero_point)
        y = Exp(b)
    }"""
    quantized = model(text, a_scale=np.float32(0.01), a_zero_point=np.uint8(0))
    report = graphrun.validate(plain, against=quantized)
    assert len(report.findings) == 1
    assert max(row.own_error or 0 for row in report.table) < 0.02


def test_outputs_of_other_shapes_differ():
    first = model("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    second = model("g (float[4] x) => (float[1] y) { y = ReduceMax(x) }")
    finding, _ = graphrun.validate(first, against=second).findings
    assert "the op is ReduceMax instead of Neg" in finding.message
    assert "float32[1] in the second model" in finding.details[-1]


def squares(kind):
    nodes = "big = Mul(x, x) less = Neg(big) mean = ReduceMean(less) y = Div(x, mean)"
    return model(f"g ({kind}[4000] x) => ({kind}[4000] y) {{ {nodes} }}")


def test_an_overflow_is_blamed_on_its_node_and_not_on_those_that_read_it():
    x = np.ones(4000, np.float32)
    x[7] = 300
    report = graphrun.validate(squares("float"), {"x": x}, against=squares("float16"))
    assert named(report) == [["big"]]
    assert "overflows float16" in report.findings[0].message
    assert "1 of 4,000 elements, which are infinite" in report.findings[0].details[0]
    assert [row.status for row in report.table] == ["differ", "unchecked", "unchecked", "agree"]


def test_a_cast_that_overflows_is_named():
    plain = model("g (float[2] x) => (float[2] y) { a = Identity(x) y = Sqrt(a) }")
    nodes = "a = Cast<to=10>(x) root = Sqrt(a) y = Cast<to=1>(root)"
    half = model(f"g (float[2] x) => (float[2] y) {{ {nodes} }}")
    assert named(graphrun.validate(plain, {"x": [1e6, 4]}, against=half))[0] == ["a"]


def test_losses_are_ranked_by_their_effect_and_not_by_their_size():
    def build(faint, loud):
        nodes = "a = Mul(x, faint) b = Mul(x, loud) c = Mul(a, tenth) y = Add(b, c)"
        factors = {"faint": faint, "loud": loud, "tenth": 0.1}
        constants = {name: np.float32(x) for name, x in factors.items()}
        return model(f"g (float[9] x) => (float[9] y) {{ {nodes} }}", **constants)

    report = graphrun.validate(build(1, 1), against=build(1.22, 1.11))
    assert named(report) == [["b"], ["a"]]
    assert [finding.effect for finding in report.findings] == pytest.approx([0.1, 0.02], 1e-4)
    assert report.outputs[0].relative_error == pytest.approx(0.12, 1e-4)
    assert all(finding.remedy for finding in report.findings)


def test_overflows_of_one_op_share_a_finding():
    def build(kind):
        nodes = " ".join(f"s{at} = Mul(x{at}, x{at}) x{at + 1} = Max(x{at}, x0)" for at in range(7))
        outputs = ", ".join(f"{kind}[2] s{at}" for at in range(7))
        return model(f"g ({kind}[2] x0) => ({outputs}) {{ {nodes} }}")

    report = graphrun.validate(build("float"), {"x0": [300, 1]}, against=build("float16"))
    assert named(report) == [[f"s{at}" for at in range(7)]]
    assert "--to float16" in report.findings[0].remedy


def test_of_many_inputs_the_worst_is_looked_into():
    samples = [{"x": np.full(4000, size, np.float32)} for size in (1, 300, 2)]
    report = graphrun.validate(squares("float"), samples, against=squares("float16"))
    assert (report.findings[0].sample, report.outputs[0].worst_sample) == (1, 1)
