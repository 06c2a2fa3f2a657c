"""The scripts that make our tables still work, on tiny models. No time is asserted."""

import importlib
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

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
    noisy, steady, mean, _ = result.stdout.splitlines()[-4:]
    assert noisy.startswith("| noisy |") and noisy.endswith("**wrong** |")
    assert steady.startswith("| steady |") and steady.endswith("| 0e+00 |")
    assert mean.startswith("| Geometric mean |")
    assert {"noisy", "steady"} <= set(
        ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    )


def test_a_brief_table_serves_text_and_maps_and_ends_with_the_worst(tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 18, "ai.onnx.ml" : 3]>
    g (string[2] s, float[2, 2] x) => (string[2] same, seq(map(string, float)) scores) {
        same = Identity(s)
        y = OP(x)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "a"]>(y)
    }"""
    for name, op in {"steady": "Neg", "noisy": "RandomNormalLike"}.items():
        (folder := tmp_path / name).mkdir()
        onnx.save(onnx.parser.parse_model(text.replace("OP", op)), folder / "model.onnx")
        np.savez(folder / "inputs.npz", s=["é", "no"], x=np.eye(2, dtype=np.float32))
    command = [sys.executable, COMPARE, tmp_path, "--brief", "--rounds=1", "--seconds=0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "outputs differ" in result.stderr
    lines = result.stdout.splitlines()[2:]
    header, _, noisy, steady, _, worst = (line[2:-2].split(" | ") for line in lines)
    assert header[:2] + header[3:] == ["Model", "graphrun (ms)", "Start", "Memory"]
    assert (noisy[0], steady[0], worst[0]) == ("noisy **wrong**", "steady", "Worst")
    pairs = zip(noisy[2:], steady[2:], strict=True)
    assert worst[2:] == [f"**{max(pair, key=float)}**" for pair in pairs]


@pytest.fixture
def script(monkeypatch):
    """Imports a script, which finds the others beside it."""
    monkeypatch.syspath_prepend(COMPARE.parent)
    return importlib.import_module


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([np.array(["a"])], [np.array(["a"], object)], 0),
        ([np.array(["a"])], [np.array(["b"], object)], np.inf),
        ([[{1: 4.0, 0: 1.0}]], [[{0: 2.0, 1: 4.0}]], 0.25),
        ([[{"a": 1.0}]], [[{"b": 1.0}]], np.inf),
        ([np.ones(2), np.uint8([1, 4])], [np.ones(2), np.uint8([3, 4])], 0.5),
        ([np.ones(2)], [np.ones(2), np.ones(2)], np.inf),
        ([np.ones(2), np.array([np.nan])], [np.ones(2), np.ones(1)], np.nan),
    ],
)
def test_the_error_covers_each_kind_of_output(script, got, wanted, error):
    trials = (SimpleNamespace(outputs=script("trial").arrays_in(each)) for each in (got, wanted))
    np.testing.assert_equal(script("compare").error_of(*trials), error)


def test_short_runs_are_timed_many_at_once(script, monkeypatch):
    trial, calls = script("trial"), []
    monkeypatch.setattr(trial, "time", SimpleNamespace(perf_counter=lambda: 2e-6 * len(calls)))
    times = trial.samples(calls.append, {}, seconds=0.1)
    assert len(calls) >= 50_000 and len(times) <= 100
    np.testing.assert_allclose(times, 2e-6)


def test_the_readme_describes_each_model_of_the_wide_zoo(script):
    section = COMPARE.with_name("README.md").read_text("utf-8").split("### The wide zoo")[1]
    rows = re.findall(r"^\| (`.+?) \|", section.split("###")[0], re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(rows))) == sorted(script("wide").WIDE)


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
