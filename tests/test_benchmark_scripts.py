"""The scripts that make our tables still work, on tiny models. No time is asserted."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx

from benchmarks import coefficients
from graphrun.kernels import coefficients as held_constants
from tests.test_chat_example import DECODER
from tests.validation.graphs import model

COMPARE = Path(__file__).parents[1] / "benchmarks" / "compare.py"


def test_each_model_gets_a_row_and_a_bar_and_a_wrong_one_fails_the_script(tmp_path):
    for name, op in {"steady": "Neg", "noisy": "RandomNormalLike"}.items():
        (tmp_path / name).mkdir()
        proto = model(f"g (float[9] x) => (float[9] y) {{ y = {op}(x) }}")
        onnx.save(proto, tmp_path / name / "model.onnx")
        np.savez(tmp_path / name / "inputs.npz", x=np.ones(9, np.float32))
    options = ["--threads=1", "--rounds=1", "--seconds=0", f"--chart={tmp_path / 'chart.svg'}"]
    command = [sys.executable, COMPARE, tmp_path, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "outputs differ" in result.stderr
    noisy, steady, mean = result.stdout.splitlines()[-3:]
    assert noisy.startswith("| noisy |") and noisy.endswith("**wrong** |")
    assert steady.startswith("| steady |") and steady.endswith("| 0e+00 |")
    assert mean.startswith("| Geometric mean |")
    assert {"noisy", "steady"} <= set(
        ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    )


def test_a_library_is_timed_from_python_and_from_c(tmp_path):
    (folder := tmp_path / "neg").mkdir()
    onnx.save(model("g (float[9] x) => (float[9] y) { y = Neg(x) }"), folder / "model.onnx")
    np.savez(folder / "inputs.npz", x=np.ones(9, np.float32))
    options = ["--threads=1", "--rounds=1", "--seconds=0"]
    command = [sys.executable, COMPARE.with_name("libraries.py"), tmp_path, *options]
    row = subprocess.check_output(command, text=True).splitlines()[-2]
    assert row.startswith("| neg |") and row.endswith("| 0e+00 |") and row.count("|") == 11


def test_the_kernels_hold_the_constants_that_the_script_derives():
    for name, derived in coefficients.constants().items():
        held = getattr(held_constants, name)
        if name in coefficients.FITS:  # The last digit may depend on the system's libm.
            np.testing.assert_allclose(held, derived, rtol=1e-7, err_msg=name)
        else:
            assert held == derived, name


def test_decoding_gives_each_runtime_a_row_and_names_a_model_that_is_too_short(tmp_path):
    for name, length in {"long": 40, "short": 5}.items():
        (tmp_path / name).mkdir()
        onnx.save(model(DECODER), tmp_path / name / "model.onnx")
        np.savez(tmp_path / name / "inputs.npz", input_ids=np.arange(length)[None])
    options = ["--prompt=4", "--tokens=3", "--threads=1", "--rounds=1", "--peers"]
    command = [sys.executable, COMPARE.with_name("decoding.py"), tmp_path, *options]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    theirs, ours, short = result.stdout.splitlines()[-3:]
    assert theirs.startswith("| long | onnxruntime |")
    assert ours.startswith("| long | graphrun |") and ours.endswith("| 0e+00 |")
    assert short.startswith("| short | takes at most 5 tokens |")
