"""Other runtimes than onnxruntime's CPU provider, and none at all."""

import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

import graphrun
from graphrun.validation.references import process
from tests.importers.tflite.files import Tensor, model_of, scaled, written
from tests.importers.tflite.support import SAME, codes, numbers, op, x
from tests.validation.graphs import deep_network, model, named, notes

NEGATE = model("g (float[4] x) => (float[4] y) { y = Neg(x) }")
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="openvino is not installed")
needs_litert = pytest.mark.skipif(
    not find_spec("ai_edge_litert"), reason="ai-edge-litert is not installed"
)


@needs_openvino
def test_openvino_agrees_on_a_sound_model():
    report = graphrun.validate(deep_network(), runtime="openvino")
    assert (report.verdict, report.nodes["agree"]) == ("agree", 24)
    assert report.against.startswith("OpenVINO 20")
    assert report.runs[0].error_from_float64 < 1e-5


@needs_openvino
def test_a_difference_from_openvino_has_its_node_and_a_reproducer(plant, tmp_path):
    plant("Tanh", lambda y, _: y * y.dtype.type(1.01 if y.shape[1] == 16 else 1))
    report = graphrun.validate(deep_network(), runtime="openvino", repro=tmp_path)
    assert named(report) == [["tanh2"]]
    assert "onnxruntime" not in str(report) + (tmp_path / "repro.py").read_text()
    script = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True)
    assert (script.returncode, "Mismatched elements" in script.stdout) == (1, True)


@needs_litert
def test_an_import_is_compared_with_litert_op_by_op(plant, tmp_path):
    window = {"padding": SAME, "stride_h": 1, "stride_w": 1}
    ops = [op("CONV_2D", x(1, 3, 3, 3), numbers(3, 1, 1, 3), numbers(3), kind="Conv2D", **window)]
    for name in ("ABS", "TANH", "LOGISTIC"):
        ops[-1].outputs[0].name = f"before {name}"
        ops.append(op(name, *ops[-1].outputs))
    (path := tmp_path / "model.tflite").write_bytes(written(model_of(*ops)))
    report = graphrun.validate(path, runtime="litert")
    assert (report.verdict, report.against[:7]) == ("agree", "LiteRT ")
    plant("Tanh", lambda y, _: y / 2, opset=21)
    report = graphrun.validate(path, runtime="litert")
    assert [report.table[row].op for row in report.findings[0].rows] == ["Tanh"]


@needs_litert
def test_litert_runs_the_signature_that_is_chosen(plant, tmp_path):
    second = op("TANH", x(3, name="code"), to=Tensor(name="decoded"))
    data = written(model_of(op("NEG", x(2))), model_of(second), signatures=["encode", "decode"])
    (path := tmp_path / "model.tflite").write_bytes(data)
    model = graphrun.load(path, outputs=["decoded"])
    assert graphrun.validate(model, runtime="litert").verdict == "agree"
    plant("Tanh", lambda y, _: y / 2, opset=21)
    assert graphrun.validate(model, runtime="litert").verdict == "differ"


def test_an_import_reaches_the_runtime_at_the_opset_that_convert_writes():
    # At 21, onnxruntime's optimizer adds a QuantizeLinear here, and then refuses it.
    ops = [op("DEQUANTIZE", codes(2, 3, quantization=scaled(0.1, 3)))]
    ops += [op("EXPAND_DIMS", *ops[-1].outputs, 0)]
    ops += [op("SIN", *ops[-1].outputs)]
    assert graphrun.validate(written(model_of(*ops))).verdict == "agree"


def test_a_provider_reaches_every_session_and_the_reproducer(sabotage, plant, tmp_path):
    provider = ("CPUExecutionProvider", {"use_arena": "0"})
    sabotage(f"assert keywords['providers'] == [{provider}]")
    plant("Neg", lambda y, _: y + 1)
    report = graphrun.validate(NEGATE, providers=[provider], repro=tmp_path)
    assert report.against.endswith("(CPUExecutionProvider)")
    assert named(report) == [["y"]]
    assert "use_arena" in (tmp_path / "repro.py").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runtime": "openvno"}, "Did you mean 'openvino'"),
        ({"runtime": "litert"}, "only .tflite files"),
        ({"runtime": "openvino", "providers": ["CPUExecutionProvider"]}, "OpenVINO has none"),
        (
            {"providers": ["NoExecutionProvider"]},
            "no 'NoExecutionProvider'.*'CPUExecutionProvider'",
        ),
    ],
)
def test_a_bad_choice_is_one_clear_error(options, cause):
    with pytest.raises(graphrun.GraphrunError, match=cause):
        graphrun.validate(NEGATE, **options)


def test_expected_values_and_a_second_model_need_no_onnxruntime(monkeypatch):
    hidden = "import sys; sys.modules['onnxruntime'] = None\n"
    monkeypatch.setattr(process, "_BOOTSTRAP", hidden + process._BOOTSTRAP)
    with pytest.raises(graphrun.GraphrunError, match="pip install onnxruntime"):
        graphrun.validate(NEGATE)
    assert graphrun.validate(NEGATE, against=NEGATE).verdict == "agree"
    report = graphrun.validate(NEGATE, expect=lambda x: {"y": -x})
    assert report.verdict == "agree"
    assert "is not installed" in notes(report)["runtime"].message


def test_outputs_that_were_chosen_on_loading_reach_the_runtime(tmp_path):
    onnx.save(deep_network(), tmp_path / "net.onnx")
    report = graphrun.validate(graphrun.load(tmp_path / "net.onnx", outputs=["x2"]))
    assert (report.verdict, report.outputs[0].name) == ("agree", "x2")


def test_it_works_from_bytecode_in_a_zip(tmp_path):
    package = Path(graphrun.__file__).parent
    with zipfile.PyZipFile(tmp_path / "graphrun.zip", "w") as archive:
        archive.writepy(package)
        for template in (package / "validation" / "report" / "templates").iterdir():
            archive.write(template, template.relative_to(package.parent))
    onnx.save(NEGATE, tmp_path / "negate.onnx")
    code = (
        "import sys; sys.path.insert(0, 'graphrun.zip'); import graphrun;"
        "report = graphrun.validate('negate.onnx');"
        "print('.zip' in graphrun.__file__, report.verdict, '<table' in report.to_html())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed == "True agree True\n"
