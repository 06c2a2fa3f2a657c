"""Some platforms have no onnxruntime. What needs it says so, and the rest works."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "docs" / "examples" / "dense.json"


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("run --random", 0, "y: float32"),
        ("convert m.onnx --optimize", 0, "opset"),
        ("validate", 2, "pip install onnxruntime"),
        ("bench --seconds 0", 0, "onnxruntime is not installed"),
        ("quantize m.onnx --to float16 --random", 0, "onnxruntime, which is not installed."),
    ],
)
def test_a_command(command, status, words, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ModuleNotFoundError('no onnxruntime')")
    name, *options = command.split()
    result = subprocess.run(
        [sys.executable, "-m", "graphrun", name, MODEL, *options],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status
    assert words in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
