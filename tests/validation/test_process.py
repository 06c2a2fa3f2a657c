"""onnxruntime's crash or hang is a finding, and never the end of the caller."""

import subprocess
import sys

import onnx
import pytest

import graphrun
from graphrun.validation.references import process
from tests.validation.graphs import backward_slice, model, named

CHAIN = model("g (float[4] x) => (float[4] y) { a = Abs(x) b = Sinh(a) y = Neg(b) }")
CRASH = "os.kill(os.getpid(), signal.SIGKILL)"


def test_a_crash_is_laid_on_its_node_and_the_rest_is_still_checked(sabotage):
    sabotage(f"if b'Sinh' in model: {CRASH}")
    report = graphrun.validate(CHAIN)
    assert named(report) == [["b"]]
    assert report.nodes == {"agree": 2, "differ": 1, "unchecked": 0}
    assert "crashes" in report.findings[0].message
    assert "SIGKILL" in report.findings[0].details[0]


def test_a_hang_is_a_finding(sabotage):
    sabotage("if b'Sinh' in model and b'Neg' not in model: time.sleep(600)")
    [finding] = graphrun.validate(CHAIN, patience=2).findings
    assert (finding.nodes, finding.message) == (["b"], "onnxruntime hangs in node 'b' (Sinh).")


def test_a_fault_that_no_optimizer_name_avoids_gets_a_lower_level(sabotage):
    sabotage("""
if b'Sinh' in model and options.graph_optimization_level.name == 'ORT_ENABLE_ALL':
    raise RuntimeError('no layout for it')""")
    [finding] = graphrun.validate(CHAIN).findings
    assert (finding.nodes, finding.optimizers) == (["b"], [])
    assert finding.remedy.endswith("ORT_ENABLE_EXTENDED")


def test_what_onnxruntime_prints_does_not_disturb_its_answers(sabotage):
    sabotage("print('noise', flush=True)")
    assert graphrun.validate(CHAIN).verdict == "agree"


def test_an_onnxruntime_that_does_not_start_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(process, "_BOOTSTRAP", "raise ImportError('no such module')")
    with pytest.raises(graphrun.GraphrunError, match="does not start: ImportError: no such module"):
        graphrun.validate(CHAIN)


def test_a_script_needs_no_main_guard_and_never_imports_onnxruntime(tmp_path):
    onnx.save(CHAIN, tmp_path / "chain.onnx")
    (tmp_path / "script.py").write_text(
        "import sys, graphrun\n"
        "print(graphrun.validate('chain.onnx').verdict, 'onnxruntime' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed == "agree False\n"


def test_the_real_onnxruntime_is_reached_after_it_is_patched():
    with graphrun.patch_onnxruntime():
        assert named(graphrun.validate(backward_slice())) == [["cut"]]
