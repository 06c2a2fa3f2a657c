import subprocess
import sys
import types

import onnxruntime

import graphrun
from tests.compat.support import MODEL, feeds

CLIENT = "import onnxruntime as ort\nfrom onnxruntime import InferenceSession, OrtValue"


def imported(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    exec(CLIENT, vars(module))
    return module


def test_clients_switch_whenever_they_were_imported_and_switch_back(monkeypatch):
    before = dict(vars(onnxruntime))
    early = imported(monkeypatch, "early_client")
    early.kept_real, early.IOBinding = early.InferenceSession, graphrun.IOBinding
    with graphrun.patch_onnxruntime():
        with graphrun.patch_onnxruntime():
            late = imported(monkeypatch, "late_client")
        for client in (early, late):
            assert (
                client.InferenceSession is client.ort.InferenceSession is graphrun.InferenceSession
            )
        assert early.kept_real is before["InferenceSession"]
    assert vars(onnxruntime) == before
    assert early.OrtValue is late.OrtValue is before["OrtValue"]
    assert early.IOBinding is graphrun.IOBinding is not onnxruntime.IOBinding


def test_validate_still_reaches_the_real_onnxruntime(monkeypatch):
    monkeypatch.setattr(graphrun.InferenceSession, "__init__", None)
    with graphrun.patch_onnxruntime():
        assert graphrun.validate(MODEL, feeds()).verdict == "agree"


def test_onnxruntime_need_not_be_installed():
    program = """
import importlib.util, sys, graphrun
sys.modules["onnxruntime"] = None
with graphrun.patch_onnxruntime():
    import onnxruntime as ort
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    assert importlib.util.find_spec("onnxruntime") and ort.__version__
    session = ort.InferenceSession("docs/examples/dense.json", ort.SessionOptions())
    try:
        session.run(None, {"x": [[1, 2]]})
    except InvalidArgument:
        print(session.run(None, {"x": [[1, 2, 3]]})[0].shape)
assert not any(name.startswith("onnxruntime") for name in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(1, 2)\n"
