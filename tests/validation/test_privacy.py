"""A page or a reproducer that is passed on gives away none of the user's data."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphrun
from graphrun.validation.references import deploy
from tests.validation.graphs import double_quantization, model, normal
from tests.validation.test_reproducer import run_script

ML = ', "ai.onnx.ml": 3'
INTEGER, FLOAT, WORD = 31415, 27.125, "classified"


def assert_keeps_secrets(report):
    page = report.to_html()
    assert [each for each in (INTEGER, f"{INTEGER:,}", FLOAT, WORD) if str(each) in page] == []


@pytest.mark.parametrize(
    ("kind", "x", "body"),
    [
        ("float", FLOAT, "y = Identity(x)"),
        ("string", WORD, "y = Identity(x)"),
        ("int64", INTEGER, "start = Sub(x, x) y = Slice(x, start, x)"),
        ("int64", 1, f"w = Constant<value_int = {INTEGER}>() y = Add(x, w)"),
        ("int64", 1, f"w = Constant<value_ints = [{INTEGER}]>() y = Add(x, w)"),
        ("float", 1, f"w = Constant<value_float = {FLOAT}>() y = Add(x, w)"),
        ("float", 1, f"w = Constant<value = float[1] {{{FLOAT}}}>() y = Add(x, w)"),
        ("string", "a", f'y = Constant<value_strings = ["{WORD}"]>()'),
        ("string", "a", f'y = StringNormalizer<stopwords = ["{WORD}"], locale = "C">(x)'),
        ("string", "a", f'm = RegexFullMatch<pattern = "{WORD}">(x) y = Where(m, x, x)'),
        ("float", 1, f"y = ai.onnx.ml.Scaler<offset = [{FLOAT}], scale = [1.0]>(x)"),
        ("float", 1, f"y = ai.onnx.ml.Binarizer<threshold = {FLOAT}>(x)"),
        (
            "int64",
            1,
            f"y = ai.onnx.ml.LabelEncoder<keys_int64s = [{INTEGER}], values_int64s = [{INTEGER}], "
            f'default_int64 = {INTEGER}, default_string = "{WORD}">(x)',
        ),
        (
            "float",
            FLOAT,
            "c = Equal(x, x) y = If(c) <then_branch = a () => (float[1] t) "
            f"<float[1] w = {{{FLOAT}}}> {{ t = Mul(x, w) }}, "
            "else_branch = b () => (float[1] e) { e = Neg(x) }>",
        ),
    ],
)
def test_the_page_holds_no_input_weight_or_vocabulary(kind, x, body):
    proto = model(f"g ({kind}[1] x) => ({kind}[1] y) {{ {body} }}", 20, ML)
    assert_keeps_secrets(graphrun.validate(proto, {"x": [x]}, against=proto))


def test_the_page_does_not_quote_a_runtimes_error(sabotage):
    sabotage(f"if b'Abs' in model: raise ValueError('cannot parse {WORD}')")
    report = graphrun.validate(model("g (float[1] x) => (float[1] y) { y = Abs(x) }"))
    assert WORD in str(report)
    assert_keeps_secrets(report)


def test_sizes_and_settings_are_still_shown():
    text = """g (float[2, 3] x) => (float[3, 2] y) {
        size = Shape(x) a = Reshape(x, size) b = Transpose<perm = [1, 0]>(a)
        y = Gelu<approximate = "tanh">(b)
    }"""
    _, reshape, transpose, gelu = graphrun.validate(model(text, 20), against=model(text, 20)).table
    assert reshape.inputs == {"x": "float32[2, 3]", "size": "int64[2] = [2, 3]"}
    assert (transpose.attributes, gelu.attributes) == ({"perm": "[1, 0]"}, {"approximate": "tanh"})


def written(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_reproducer_of_an_optimizers_fault_holds_generated_values(tmp_path):
    proto, x = double_quantization(), normal(4, 16)
    proto.graph.node[2].doc_string = WORD
    [finding] = graphrun.validate(proto, {"x": x}, repro=tmp_path).findings
    inner = graphrun.load(proto, engine="numpy", outputs=["b"]).run({"x": x})["b"]
    held = numpy_helper.to_array(onnx.load_tensor(tmp_path / "test_data_set_0" / "input_0.pb"))
    assert held.shape == inner.shape and not np.isin(held, inner).any()
    assert np.float32(0.03).tobytes() not in written(tmp_path)
    assert WORD.encode() not in written(tmp_path)
    assert "only generated values" in finding.details[-1]
    assert run_script(tmp_path)[0] == 1


def test_a_reproducer_holds_neither_weights_nor_vocabulary(tmp_path, plant):
    plant("MatMul", lambda y, *_: -y)
    plant("StringNormalizer", lambda y, *_: y[::-1])
    text = f"""g (float[2, 2] x, string[3] s) => (float[2, 2] y, string[n] t) {{
        y = MatMul(x, w)
        t = StringNormalizer<stopwords = ["{WORD}"], locale = "C">(s)
    }}"""
    x, w = normal(2, 2), normal(2, 2, seed=1)
    feeds = {"x": x, "s": [WORD, "ann@example.com", "Müller"]}
    assert len(graphrun.validate(model(text, w=w), feeds, repro=tmp_path).findings) == 2
    secrets = [each.tobytes() for each in (*x.flat, *w.flat, *(x @ w).flat)]
    secrets += [word.encode(code) for word in feeds["s"] for code in ("utf-8", "utf-32-le")]
    assert [each for each in secrets if each in written(tmp_path)] == []
    assert run_script(tmp_path)[0] == run_script(tmp_path / "finding_2")[0] == 1


def test_a_reproducer_says_which_of_the_users_values_it_needs(tmp_path, plant):
    plant("Add", lambda y, x, _: np.where(x == FLOAT, -y, y))
    proto = model("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=(w := normal(2)))
    report = graphrun.validate(proto, {"x": [1, FLOAT]}, repro=tmp_path)
    for text in (str(report), report.to_html(), (tmp_path / "repro.py").read_text()):
        assert "holds your own values of" in " ".join(text.replace("#", "").split())
    assert "values of 'x', as" in report.findings[0].details[-1]
    assert w.tobytes() not in written(tmp_path)
    assert run_script(tmp_path)[0] == 1


def test_a_reproducer_of_a_crash_holds_no_weight_of_a_subgraph(tmp_path, sabotage):
    sabotage("if b'else_branch' in model: os.kill(os.getpid(), signal.SIGKILL)")
    text = f"""g (bool c, float[1] x) => (float[1] y) {{ y = If(c) <
        then_branch = a () => (float[1] t) <float[1] w = {{{FLOAT}}}> {{ t = Mul(x, w) }},
        else_branch = b () => (float[1] e) {{ v = Constant<value_float = {FLOAT}>() e = Add(x, v) }}
    > }}"""
    report = graphrun.validate(model(text), {"c": True, "x": [FLOAT]}, repro=tmp_path)
    assert "crashes" in report.findings[0].message and "SIGKILL" in report.to_html()
    assert np.float32(FLOAT).tobytes() not in written(tmp_path)


def test_a_reproducer_for_the_compiled_engine_holds_generated_values(tmp_path, monkeypatch):
    monkeypatch.setattr(deploy, "run_compiled", lambda _, case: [-y for y in case.run()])
    proto = model("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=(w := normal(2)))
    [finding] = graphrun.validate(proto, {"x": [1, FLOAT]}, repro=tmp_path).findings
    assert finding.kind == "engine"
    assert all(each not in written(tmp_path) for each in (w.tobytes(), np.float32(FLOAT).tobytes()))
    # The real engine has no such fault.
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == 0
