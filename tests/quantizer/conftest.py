import pytest

from graphrun.quantizer import runtimes, speed
from tests.quantizer import models


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """Each trial would compile kernels, and each check would start a process for onnxruntime."""

    def in_this_process(model, runs):
        session = models.session(model.to_onnx())
        return [session.run(None, feeds) for feeds in runs]

    monkeypatch.setenv("GRAPHRUN_ENGINE", "numpy")
    monkeypatch.setattr(runtimes, "run_in_onnxruntime", in_this_process)
    monkeypatch.setattr(speed, "_SECONDS_TIMED", 0.01)
