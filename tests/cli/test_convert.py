import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main
from graphrun.formats.onnx import saving
from tests.formats.support import adding, node, saved, tensor_type

X = np.arange(8, dtype=np.float32).reshape(2, 4) - 3
CHAIN = {
    "inputs": {"x": tensor_type("float32", "batch", 4), "bias": tensor_type("float32", 2)},
    "nodes": [
        node("Relu", "x", "positive"),
        node("Split", "positive", "left right", axis=1, num_outputs=2),
        node("Mul", "left right", "product"),
        node("Add", "product bias", "y"),
    ],
    "outputs": ["y"],
}


@pytest.fixture
def convert(tmp_path):
    def run(*options, graph=CHAIN, status=0):
        source, target = saved(tmp_path / "in.json", graph), tmp_path / "out.onnx"
        arguments = ["convert", str(source), str(target), *options]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert (result.exit_code, target.exists()) == (status, not status), result.output
        return None if status else graphrun.load(target, engine="numpy"), result.output

    return run


def types(edges):
    return {name: str(kind) for name, kind in edges.items()}


def test_it_cuts_at_both_ends_and_says_what_changed(convert):
    model, text = convert("--input", "positive", "--output", "product", "--opset", "18")
    assert types(model.inputs) == {"positive": "float32[batch, 4]"}
    np.testing.assert_array_equal(model.run({"positive": X})["product"], X[:, :2] * X[:, 2:])
    assert re.search(r"nodes +4 +2\nsize +\d+ .* \d+ .*\nopset +\d+ +18", text)
    assert re.search(r"outputs\nproduct +float32\[batch, 2\]", text)


def test_a_node_stays_for_its_other_output(convert):
    model, _ = convert("--input", "left", "--shape", "left=1,2")
    assert list(model.inputs) == ["left", "x", "bias"]
    result = model.run({"left": [[10, 100]], "x": X[1:], "bias": [0, 0]})["y"]
    np.testing.assert_array_equal(result, [[30, 400]])


def test_a_cut_leaves_unknown_ops_behind(convert):
    nodes = [node("my.Before", "x", "a"), node("Neg", "a", "b"), node("my.After", "b", "y")]
    options = "--input", "a", "--output", "b", "--shape", "a=3", "--dtype", "a=int64"
    model, _ = convert(*options, graph=CHAIN | {"nodes": nodes})
    assert types(model.inputs) == {"a": "int64[3]"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "'a' cannot be inferred. Give it, as in --dtype a=float32"),
        ("--dtype int64", "not a name and a dtype"),
        ("--dtype a=long", "the dtype of 'a': unknown dtype"),
        ("--dtype a=int64 --dtype c=int64", "a dtype is given for 'c', but the inputs are 'a'"),
    ],
)
def test_the_dtype_behind_an_unknown_op_is_never_guessed(convert, options, message):
    graph = CHAIN | {"nodes": [node("my.Before", "x", "a"), node("Div", "a a", "y")]}
    assert message in convert("--input", "a", *options.split(), graph=graph, status=2)[1]


@pytest.mark.parametrize("option", ["--dim=batch=5", "--dim=x:0=5", "--shape=x=5,4"])
def test_a_fixed_size_reaches_the_outputs(convert, option):
    model, _ = convert(option)
    assert types(model.outputs) == {"y": "float32[5, 2]"}


def reshaping(*target):
    return {
        "inputs": {"x": tensor_type("float32", 1, 4)},
        "constants": {"shape": {"dtype": "int64", "data": target}},
        "nodes": [node("Reshape", "x shape", "y")],
        "outputs": ["y"],
    }


@pytest.mark.parametrize("option", ["--dim=x:0=rows", "--shape=x=rows,4"])
@pytest.mark.parametrize("target", [(1, 2, 2), (1, -1, 2)])
def test_a_freed_size_passes_a_reshape(convert, option, target):
    model, text = convert(option, graph=reshaping(*target))
    np.testing.assert_array_equal(model.run({"x": X})["y"], X.reshape(2, 2, 2))
    assert "warning" not in text


def test_a_size_that_cannot_be_freed_writes_nothing_and_names_the_node(convert):
    nodes = [node("ReduceMean", "x", "mean"), node("Sub", "x mean", "y")]
    graph = reshaping(1, 4) | {"nodes": nodes}
    _, text = convert("--dim", "x:0=batch", graph=graph, status=2)
    assert re.search(r"cannot change x:0 from 1 to batch.*node 'mean'", " ".join(text.split()))


@pytest.mark.parametrize("options", [(), ("--keep-onnxruntime-ops",)])
def test_fused_ops_stay_on_request(convert, tmp_path, options):
    convert(
        "--optimize", *options, graph=CHAIN | {"nodes": [node("com.microsoft.QuickGelu", "x", "y")]}
    )
    ops = [each.op_type for each in onnx.load(tmp_path / "out.onnx").graph.node]
    assert (ops == ["QuickGelu"]) == bool(options)


def test_renames_happen_at_once(convert):
    model, _ = convert("--rename", "x=y", "--rename", "y=x")
    assert (list(model.inputs), list(model.outputs)) == (["y", "bias"], ["x"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input=postive", "Did you mean 'positive'"),
        ("--input=positive --input=product", "no output depends on 'positive'"),
        ("--dim=bacth=1", "Did you mean 'batch'"),
        ("--dim=batch=-1", "is not like batch=4"),
        ("--dim=batch=1 --dim=batch=2", "given twice"),
        ("--rename=x=left", "another value has that name"),
        ("--rename=x=a --rename=y=a", "another value has that name"),
        ("--rename=z=a", "there is no value 'z'"),
    ],
)
def test_a_bad_edit_writes_nothing(convert, options, message):
    assert message in convert(*options.split(), status=2)[1]


@pytest.mark.parametrize("name", ["m.onnx", "m.json"])
def test_a_file_converts_onto_itself_with_its_weights(tmp_path, monkeypatch, name):
    monkeypatch.setattr(saving, "LARGEST_FILE", 10_000)
    weights, path = np.arange(50_000, dtype=np.float32), tmp_path / name
    graphrun.load(adding(weights)).save(path)
    files = sorted(tmp_path.iterdir())
    for old, new in (("x", "a"), ("a", "b")):
        arguments = ["convert", str(path), str(path), "--rename", f"{old}={new}"]
        assert CliRunner().invoke(main, arguments).exit_code == 0
        (result,) = graphrun.load(path, engine="numpy").run({new: weights}).values()
        np.testing.assert_array_equal(result, 2 * weights)
    assert len(files) == 2 and sorted(tmp_path.iterdir()) == files


def test_the_weights_of_the_source_are_not_a_target(tmp_path):
    source, weights = tmp_path / "m.onnx", tmp_path / "weights.onnx"
    model = adding(np.ones(5000, np.float32))
    onnx.save(model, source, save_as_external_data=True, location=weights.name)
    result = CliRunner().invoke(main, ["convert", str(source), str(weights)])
    assert result.exit_code == 2 and weights.stat().st_size == 20_000


def test_explain_says_why_a_rewrite_did_not_apply(convert):
    nodes = [node("Cast", "x", "whole", to=6), node("Cast", "whole", "y", to=1)]
    _, text = convert("--optimize", "--explain", graph=CHAIN | {"nodes": nodes})
    assert "merge_casts does not apply at 'y': the first Cast can change values" in text
