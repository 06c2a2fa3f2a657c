import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from graphrun.cli import main
from graphrun.formats.inputs.output_files import write_values
from tests.validation.graphs import backward_slice, model

SOUND = model("g (float[n] x) => (float[n] y) { y = Exp(x) }")
RANDOM = model("g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
GUIDE_MODEL = Path(__file__).parents[2] / "docs" / "examples" / "edges.json"


@pytest.fixture
def validate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def validate(proto, *arguments):
        onnx.save(proto, "m.onnx")
        return CliRunner().invoke(main, ["validate", "m.onnx", *arguments], catch_exceptions=False)

    return validate


@pytest.mark.parametrize(
    ("proto", "verdict", "status"),
    [(SOUND, "agree", 0), (backward_slice(), "differ", 1), (RANDOM, "incomplete", 3)],
)
def test_the_exit_status_follows_the_verdict(validate, proto, verdict, status):
    result = validate(proto, "--json", "--seed", "5")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, report["verdict"], report["seed"]) == (status, verdict, 5)
    assert report["nodes"].keys() == {"agree", "differ", "unchecked"}
    assert all({"nodes", "message", "optimizers"} <= each.keys() for each in report["findings"])
    assert "seed 5" in result.stderr


def test_the_verdict_comes_first_and_names_stay_text(validate):
    proto = backward_slice()
    proto.graph.node[1].name = "\x1b[2J[red]"
    result = validate(proto, "-i", "x=[1,2,3,4,5,6]", "--html", "r.html", "--repro", "bug")
    assert result.stdout.startswith("DIFFER: 1 finding; 2 nodes agree and 1 differs.\n")
    assert r"'\x1b[2J[red]' (Slice)" in result.stdout
    assert "Slice" in Path("r.html").read_text()
    assert Path("bug/repro.py").is_file()


def test_against_compares_two_files(validate):
    onnx.save(model("g (float[n] x) => (float[n] y) { y = Cosh(x) }"), "other.onnx")
    result = validate(SOUND, "--against", "other.onnx")
    assert result.exit_code == 1
    assert "in node 'y' (Exp)" in result.stdout


def test_a_folder_or_several_files_are_samples_and_stored_outputs_are_checked(validate):
    for name, size in (("a", 2), ("b", 3)):
        np.savez(f"{name}.npz", x=np.ones(size, np.float32))
    for arguments in (["-i", "."], ["-i", "a.npz", "-i", "b.npz"]):
        report = json.loads(validate(SOUND, *arguments, "--json").stdout)
        assert report["sample_names"] == ["a.npz", "b.npz"]
    write_values("set/", {"y": np.ones(2, np.float32)})
    write_values("set/input_0.pb", {"x": np.ones(2, np.float32)})
    for arguments in (["-i", "set"], ["-i", "a.npz", "--expect", "set/output_0.pb"]):
        result = validate(SOUND, *arguments)
        assert (result.exit_code, "diverges from" in result.stdout) == (1, True)
    assert "were not checked" in validate(SOUND, "-i", "set", "-i", "x=[5]").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--html", "nowhere/r.html"], "its folder does not exist"),
        (["--html", "."], "it is a folder"),
        (["other.onnx"], "a second model after --against"),
        (["--repro", "m.onnx"], "is not a folder"),
        (["--against", "m.onnx", "--repro", "bug"], "need no reproducer"),
        (["--html", "m.onnx"], "m.onnx"),
        (["--runtime", "tensorrt"], "no runtime 'tensorrt'"),
        (["--dim", "m=3"], "no dimension 'm'"),
    ],
)
def test_bad_usage_is_one_clear_error(validate, arguments, cause):
    result = validate(SOUND, *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_guides_model_shows_the_guides_finding():
    result = CliRunner().invoke(main, ["validate", str(GUIDE_MODEL), "--json"])
    [finding] = json.loads(result.stdout)["findings"]
    assert finding["optimizers"] == ["DoubleQDQPairsRemover"]
    assert finding["nodes"] == ["posterize", "restore", "quantize", "dequantize"]
