"""A finding says what a second model changed, and a change that no sample shows is unchecked."""

import numpy as np
import pytest

import graphrun
from tests.validation.graphs import model, named, normal, notes

W, B = normal(8, 8, seed=1), normal(8, seed=2)
LAYERS = "m = MatMul(x, w) s = Add(m, b) a = LeakyRelu<alpha = 0.25>(s) y = Tanh(a)"


def network(old="", new="", head="g (float[n, 8] x) => (float[n, 8] y)", **weights):
    return model(f"{head} {{ {LAYERS.replace(old, new)} }}", **{"w": W, "b": B, **weights})


def with_one(weight, index, value):
    changed = weight.copy()
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    ("second", "node", "what", "words"),
    [
        (network("Add", "Sub"), "s", "op", "the op is Sub instead of Add"),
        (network("0.25", "0.5"), "a", "attribute", "'alpha' is 0.5 instead of 0.25"),
        (network("<alpha = 0.25>"), "a", "attribute", "'alpha' is 0.01 instead of 0.25"),
        (network(w=W * np.float32(0.9)), "m", "weight", "'w' differs in 64 of 64 elements, by 10%"),
        (network(w=W * np.float32(0.9)), "m", "weight", "all are scaled by 0.9"),
        (network(b=0 * B), "s", "weight", "all have become 0"),
        (network(b=np.roll(B, 1)), "s", "weight", "the same numbers in other places"),
        (network(w=W.T), "m", "weight", "'w' is transposed"),
        (network(w=with_one(W, (2, 3), 7)), "m", "weight", "at [2, 3] it is 7 instead of"),
        (network(b=B[:1]), "s", "weight", "'b' is float32[1] instead of float32[8]"),
        (network("Tanh(a)", "Tanh(s)"), "y", "input", "it reads 's' instead of 'a'"),
        (network("y = Tanh(a)", "n = Abs(a) y = Tanh(n)"), "y", "nodes", "has Abs and Tanh where"),
    ],
)
def test_the_finding_names_the_change(second, node, what, words):
    [finding] = graphrun.validate(network(), against=second).to_dict()["findings"]
    assert words in finding["message"]
    assert node in finding["nodes"]
    assert [(change["node"], change["what"]) for change in finding["changes"]] == [(node, what)]


def test_a_small_change_is_reported_beside_a_large_one():
    report = graphrun.validate(network(), against=network("Add", "Sub", w=W * np.float32(1.001)))
    assert named(report) == [["s"], ["m"]]


def test_a_change_is_found_where_no_name_is_the_same():
    nodes = "t0 = MatMul(x, p) t1 = Sub(t0, q) t2 = LeakyRelu<alpha = 0.25>(t1) t3 = Tanh(t2)"
    second = model(f"g (float[n, 8] x) => (float[n, 8] t3) {{ {nodes} }}", p=W, q=B)
    change, renaming = graphrun.validate(network(), against=second).findings
    assert "'s' (Add): the op is Sub" in change.message
    assert "'y' is now 't3'" in renaming.message


def test_a_weight_in_a_constant_node_is_blamed_on_its_reader():
    def scaled(factor):
        nodes = f"k = Constant<value = float {{{factor}}}>() y = Mul(x, k)"
        return model(f"g (float[4] x) => (float[4] y) {{ {nodes} }}")

    [finding] = graphrun.validate(scaled(2), against=scaled(3)).findings
    assert "'y' (Mul): the weight 'k' is 3 instead of 2" in finding.message


def test_a_change_before_a_quantizer_is_blamed_on_its_own_node():
    pair = "q = QuantizeLinear(m, step, zero) d = DequantizeLinear(q, step, zero) s = Add(d, b)"

    def quantized(step=0.05, **weights):
        return network("s = Add(m, b)", pair, step=np.float32(step), zero=np.int8(0), **weights)

    assert named(graphrun.validate(quantized(), against=quantized(w=-W))) == [["m"]]
    [finding] = graphrun.validate(quantized(), against=quantized(0.1)).findings
    assert "'step' is 0.1 instead of 0.05" in finding.message


def test_a_changed_label_is_explained_though_the_scores_agree():
    def classifier(labels):
        text = f"""g (float[5, 2] x) => (int64[5] label, float[5, 2] scores) {{
            label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints = {labels},
                coefficients = [1.0, 2.0, -1.0, 0.5], intercepts = [0.0, 0.0]>(x)
        }}"""
        return model(text, domains=', "ai.onnx.ml": 3')

    [finding] = graphrun.validate(classifier([0, 1]), against=classifier([1, 0])).findings
    assert "'classlabels_ints' is [1, 0] instead of [0, 1]" in finding.message


@pytest.mark.parametrize(
    "second",
    [
        network("m = MatMul(x, w) s = Add(m, b)", "s = Gemm<transB = 1>(x, w, b)", w=W.T),
        network("Add(m, b)", "Sub(m, b)", b=-B),
        network("Add(m, b)", "Add(b, m)"),
        # As when a BatchNorm is folded: a value keeps its name, and means something else.
        network(
            "s = Add(m, b)", "h = Div(m, k) s = Add(h, b)", w=W * np.float32(3), k=np.float32(3)
        ),
    ],
)
def test_another_way_to_compute_the_same_agrees(second):
    assert graphrun.validate(network(), against=second).verdict == "agree"


def test_a_row_that_no_sample_looks_up_is_unchecked():
    def embedding(table):
        return model("g (int64[2] i) => (float[2, 8] y) { y = Gather(w, i) }", w=table)

    first, second = embedding(W), embedding(with_one(W, 5, 0))
    report = graphrun.validate(first, {"i": [0, 1]}, against=second)
    assert report.verdict == "incomplete"
    assert "'w' differs in 8 of 64 elements" in report.unchecked[0]
    assert graphrun.validate(first, {"i": [0, 5]}, against=second).verdict == "differ"


def test_a_change_that_reaches_no_output_is_unchecked():
    def masked(op):
        nodes = f"a = {op}(x) y = Where(keep, a, x)"
        return model(f"g (float[4] x, bool keep) => (float[4] y) {{ {nodes} }}")

    report = graphrun.validate(masked("Sin"), {"keep": False}, against=masked("Cos"))
    assert report.verdict == "incomplete"
    assert "the op is Cos instead of Sin" in str(report.unchecked)


def branching(other="b = Abs(x)", **weights):
    text = f"""g (float[4] x, bool c) => (float[4] y) {{
        y = If(c) <then_branch = t () => (float[4] a) {{ a = Relu(x) }},
                   else_branch = e () => (float[4] b) {{ {other} }}>
    }}"""
    return model(text, **weights)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (branching(), branching("b = Neg(x)"), "the op is Neg instead of Abs"),
        (branching(), branching("n = Sin(x) b = Abs(n)"), "'b'"),
        (branching("b = Mul(x, k)", k=B[:4]), branching("b = Mul(x, k)", k=B[4:]), "weight 'k'"),
        (branching(), model("g (float[4] x, bool c) => (float[4] y) { y = Relu(x) }"), "'b'"),
    ],
)
def test_a_branch_that_differs_is_unchecked_until_a_sample_takes_it(first, second, words):
    taken, skipped = {"c": False}, {"c": True}
    assert graphrun.validate(first, skipped, against=first).verdict == "agree"
    for outputs_only in (False, True):
        report = graphrun.validate(first, skipped, against=second, outputs_only=outputs_only)
        assert report.verdict == "incomplete"
        assert words in report.unchecked[0]
    assert graphrun.validate(first, [skipped, taken], against=second).verdict == "differ"


def test_a_change_inside_a_branch_is_named():
    [finding] = graphrun.validate(
        branching(), {"c": False}, against=branching("b = Neg(x)")
    ).findings
    assert finding.nodes == ["b", "y"]
    assert "'b' (Abs): the op is Neg" in finding.message


def ports(inputs="float[n, 4] x", outputs="float[n, 4] y", nodes="y = Neg(x)"):
    return model(f"g ({inputs}) => ({outputs}) {{ {nodes} }}")


TWO_OUTPUTS = ports(outputs="float[n, 4] y, float[n, 4] z", nodes="y = Neg(x) z = Abs(x)")
TWO_INPUTS = ports("float[n, 4] x, int64[1] mask")


@pytest.mark.parametrize("outputs_only", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (TWO_OUTPUTS, ports(), "lost an output: 'z' float32[n, 4]"),
        (ports(), TWO_OUTPUTS, "added an output: 'z'"),
        (TWO_INPUTS, ports(), "lost an input: 'mask'"),
        (ports(), TWO_INPUTS, "added an input: 'mask'"),
        (ports(), ports("float[n, 4] u", nodes="y = Neg(u)"), "renamed an input: 'x' is now 'u'"),
        (
            ports(),
            ports(outputs="double[n, 4] y", nodes="m = Neg(x) y = Cast<to = 11>(m)"),
            "retyped an output: 'y' is float64[n, 4] instead of float32[n, 4]",
        ),
        (
            TWO_INPUTS,
            ports("float[n, 4] x, int32[1] mask"),
            "retyped an input: 'mask' is int32[1] instead of int64[1]",
        ),
        (ports(), ports("float[1, 4] x"), "resized an input: 'x' is float32[1, 4] instead of"),
    ],
)
def test_a_changed_input_or_output_is_a_finding(first, second, words, outputs_only):
    [finding] = graphrun.validate(first, against=second, outputs_only=outputs_only).findings
    assert finding.kind == "interface"
    assert words in finding.message


def test_a_freed_size_breaks_no_caller():
    report = graphrun.validate(ports("float[1, 4] x", "float[1, 4] y"), against=ports())
    assert report.verdict == "agree"
    assert "more sizes of 'x'" in notes(report)["interface"].message
