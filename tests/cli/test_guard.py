import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main
from tests.formats.support import adding, node, tensor_type


def contents():
    return {path.name: path.read_bytes() for path in Path().glob("model.*")}


@pytest.mark.parametrize(
    "command",
    [
        "run model.json --random -o model.json",
        "run model.json --random -o model.safetensors",
        "run model.json --random -o link.json",
        "run link.json --random -o in/../model.safetensors",
        "run model.json --random --trace model.json",
        "batch model.json in . --format json",
        "batch model.json in . --format safetensors",
    ],
)
def test_no_output_destroys_the_model(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    graphrun.load(adding(np.ones(2000, np.float32))).save("model.json")
    Path("link.json").symlink_to("model.json")
    Path("in").mkdir()
    np.save("in/model.npy", np.ones(2000))
    before = contents()
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 2 and "holds the model or its weights" in result.stderr
    assert contents() == before and len(before) == 2
    graphrun.load("model.json").save("model.json")  # The protection has ended with the command.


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = {
        "inputs": {"x": tensor_type("float32", "n", 2000)},
        "constants": {"w": {"dtype": "float32", "data": list(range(2000))}},
        "nodes": [node("Add", "x w", "h"), node("Neg", "h", "y") | {"doc": "Flips\nthe sign"}],
        "outputs": ["y"],
    }
    for suffix in ("json", "onnx"):
        graphrun.load(graph).save(f"model.{suffix}")
    Path("samples").mkdir()
    for name in ("in.json", "samples/1.json", "samples/2.json", "samples/3.json"):
        Path(name).write_text(str([[1] * 2000]))
    Path("out.json").write_text(json.dumps({"y": [[1] * 2000]}))
    Path("ops.py").write_text("pass")
    Path("link.json").hardlink_to("in.json")


def invoke(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


def all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run model.json -i in.json -o in.json", "reads that file"),
        ("run model.json -i x=in.json -o link.json", "reads that file"),
        ("run model.json -i in.json --trace in.json", "reads that file"),
        ("run model.json -i in.json --plugin ops.py --trace ops.py", "reads that file"),
        ("validate model.json -i samples --against model.onnx --html samples/3.json", "reads that"),
        ("validate model.json -i in.json --expect out.json --html out.json", "reads that file"),
        ("quantize model.json samples/3.json --to float16 -i samples", "reads that file"),
        ("convert model.onnx model.onnx --output h", "--output cuts"),
        ("convert model.json ./model.json --input h", "--input cuts"),
        ("convert model.onnx model.onnx --dim n=4", "--dim replaces"),
        ("convert model.onnx model.onnx --shape x=4,2000", "--shape replaces"),
    ],
)
def test_no_command_writes_over_what_it_reads(project, command, cause):
    before = all_files()
    result = invoke(command)
    assert result.exit_code == 2 and cause in result.stderr
    assert all_files() == before


def test_convert_keeps_a_source_that_has_comments(project):
    Path("model.json").write_text("// Ours.\n" + Path("model.json").read_text())
    assert "its comments would be lost" in invoke("convert model.json model.json").stderr


def test_convert_keeps_the_weights_that_its_source_shares_with_its_target(project):
    shutil.copy("model.json", "backup.json")
    before = Path("model.safetensors").read_bytes()
    assert invoke("convert backup.json model.json --rename w=v").exit_code == 0
    assert Path("model.safetensors").read_bytes() == before


@pytest.mark.parametrize("modes", [(0o640, 0o600), (0o600, 0o664)])
def test_a_model_that_is_saved_again_keeps_its_modes(project, modes):
    files = Path("model.json"), Path("model.safetensors")
    for file, mode in zip(files, modes, strict=True):
        file.chmod(mode)
    before = all_files().keys()
    assert invoke("convert model.json model.json --opset 17 --rename w=v").exit_code == 0
    assert tuple(file.stat().st_mode & 0o777 for file in files) == modes
    assert all_files().keys() == before and b'"v"' in files[1].read_bytes()


def test_new_weights_are_as_private_as_their_model(project):
    Path("private.json").touch(0o600)
    invoke("convert model.onnx private.json")
    assert Path("private.safetensors").stat().st_mode & 0o777 == 0o600


def test_a_folder_of_outputs_holds_one_runs_results(project):
    command = "run model.json -i in.json --engine numpy -o results/"
    assert invoke(f"{command} --output h --output y").exit_code == invoke(command).exit_code == 0
    (path,) = Path("results").iterdir()
    tensor = onnx.load_tensor(path)
    assert (path.name, tensor.name) == ("output_0.pb", "y")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), [-1 - np.arange(2000)])


@pytest.mark.parametrize("name", ["output_0.pb", "output_1.pb"])
def test_a_folder_of_expected_outputs_is_left_alone(project, name):
    onnx.save_tensor(onnx.numpy_helper.from_array(np.ones(20)), f"samples/{name}")
    before = all_files()
    assert "did not write" in invoke("run model.json -i in.json -o samples/").stderr
    assert all_files() == before
