import json
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from graphrun.cli import main
from graphrun.formats.storage import external
from tests.formats.support import adding, node, rich_model, saved, tensor_type


def zeros(*shape):
    return {"dtype": "float32", "data": np.zeros(shape).tolist()}


GRAPH = {
    "inputs": {"x": tensor_type("float32", "batch", 2, 5, 5)},
    "constants": {"kernel": zeros(4, 2, 3, 3), "w": zeros(10, 36)},
    "nodes": [
        node("Conv", "x kernel", "maps"),
        node("Flatten", "maps", "flat"),
        node("Gemm", "flat w", "scores", transB=1),
        node("my.Mystery", "scores", "y", anything=1),
    ],
    "outputs": ["y"],
}


def inspect(*arguments):
    result = CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path / "g.json", GRAPH)


def test_it_shows_types_weights_and_ops_that_cannot_run(path):
    text = inspect(path)
    assert "maps float32[batch, 4, 3, 3]" in text
    assert re.search(r"parameters +432 \(float32\), 1.73 kB", text)
    assert re.search(r"cannot run +my.Mystery", text)
    assert re.search(r"FLOPs +2,016 at batch=1", text)
    assert "maps" not in inspect(path, "--brief")
    assert "Gemm" not in inspect(path, "--output", "flat")


def test_flops_follow_the_sizes(path):
    facts = json.loads(inspect(path, "--json", "--dim", "batch=3"))
    conv, gemm = 2 * (3 * 4 * 3 * 3) * (2 * 3 * 3), 2 * 3 * 10 * 36
    assert [node["flops"] for node in facts["nodes"]] == [conv, 0, gemm, None]
    assert [node["parameters"] for node in facts["nodes"]] == [72, 0, 360, 0]
    assert (facts["flops"], facts["uncounted_nodes"]) == (conv + gemm, 1)
    assert facts["nodes"][2]["outputs"][0]["shape"] == [3, 10]
    assert facts["unsupported_ops"] == ["my.Mystery"]


def test_it_goes_into_subgraphs_and_functions(tmp_path):
    onnx.save(rich_model(), path := tmp_path / "rich.onnx")
    facts = json.loads(inspect(path, "--json"))
    assert facts["ops"] == {"Neg": 2, "If": 1, "LeakyRelu": 1, "my.lab.Odd.Op": 1}
    assert inspect(path, "--dot").count("subgraph cluster_") == 2
    assert "the\\nodd one" in inspect(path)


def test_it_reads_no_external_weights(tmp_path, monkeypatch):
    onnx.save(adding(np.ones(5000, np.float32)), tmp_path / "m.onnx", save_as_external_data=True)
    monkeypatch.setattr(external, "file_data", None)
    assert json.loads(inspect(tmp_path / "m.onnx", "--json"))["weights"]["bytes"] == 20_000


def test_names_stay_inside_dot_labels(tmp_path):
    name = '"]; evil -> \\N <b>&lt;\x1b\n\\'
    entry = {"op": "Neg", "name": name, "inputs": [name], "outputs": ["y"]}
    graph = {"inputs": [name], "nodes": [entry], "outputs": ["y"]}
    dot = inspect(saved(tmp_path / "g.json", graph), "--dot")
    outside_strings = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", dot)
    assert "evil" not in outside_strings and outside_strings.count("->") == 2
    assert "&amp;lt;" in dot and "\x1b" not in dot


RESIZING = {
    "inputs": {"x": tensor_type("float32", 1, 1, 2, 2)},
    "constants": {"scales": {"dtype": "float32", "data": [1, 1, 2, 2]}},
    "nodes": [
        node("Relu", "x", "positive") | {"name": "first"},
        node("Resize", "positive", "big", mode="linear")
        | {"name": "up[0]", "inputs": ["positive", "", "scales"]},
        node("LeakyRelu", "big", "y", alpha=0.1) | {"name": "last"},
    ],
    "outputs": ["y", "big"],
}


def test_it_shows_attributes(tmp_path):
    path = saved(tmp_path / "g.json", RESIZING)
    assert "mode=linear" in inspect(path) and "alpha=0.1\n" in inspect(path)
    assert json.loads(inspect(path, "--json"))["nodes"][1]["attributes"] == {"mode": "linear"}


@pytest.mark.parametrize("name", ["up[0]", "big", "scales"])
def test_a_node_comes_with_its_neighbours_defaults_and_constants(tmp_path, name):
    text = inspect(saved(tmp_path / "g.json", RESIZING), "--node", name)
    assert text.startswith("up[0]: Resize")
    assert re.search(r"coordinate_transformation_mode +half_pixel +by default", text)
    assert re.search(r"X +positive .* first \(Relu\)", text)
    assert "constant [1.0,1.0,2.0,2.0]" in text
    assert re.search(r"big .* last \(LeakyRelu\)\n +the graph's outputs", text)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("relu", ["first"]),
        ("*relu", ["first", "last"]),
        ("st", ["first", "last"]),
        ("[0]", ["up[0]"]),
    ],
)
def test_a_filter_takes_an_op_or_a_part_of_a_name(tmp_path, pattern, names):
    facts = json.loads(inspect(saved(tmp_path / "g.json", RESIZING), "--json", "--filter", pattern))
    assert [each["name"] for each in facts["nodes"]] == names


@pytest.mark.parametrize(
    ("option", "hint"), [("--node=frist", "mean 'first'"), ("--filter=Resise", "mean 'Resize'")]
)
def test_a_mistyped_name_gets_a_suggestion(tmp_path, option, hint):
    result = CliRunner().invoke(
        main, ["inspect", str(saved(tmp_path / "g.json", RESIZING)), option]
    )
    assert result.exit_code == 2 and hint in result.stderr


def test_a_big_model_fits_a_screen(tmp_path):
    graph = {
        "inputs": {
            f"past.{i}": tensor_type("float32", i + 1 if i == 150 else 2) for i in range(200)
        },
        "nodes": [node("Neg", f"past.{i}", f"present.{i}") for i in range(200)],
        "outputs": [f"present.{i}" for i in range(200)],
    }
    path = saved(tmp_path / "g.json", graph)
    lines = inspect(path).splitlines()
    assert len(lines) < 40 and lines[1].startswith("present.150")
    assert any(line.startswith("past.# (199 of these)") for line in lines)
    assert len(inspect(path, "--all").splitlines()) > 600
