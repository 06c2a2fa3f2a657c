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
