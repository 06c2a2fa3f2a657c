import json
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import graphrun
from graphrun import GraphrunError
from graphrun.formats import read_program, write_program
from graphrun.formats.json.spec import json_schema
from graphrun.formats.onnx.writer import to_proto
from graphrun.formats.tensors.json_values import flat_data, tensor_from_json
from graphrun.ir import Graph, Program
from graphrun.ir.dtypes import DTYPES, FLOATS, dtype_name
from graphrun.model import loaded
from graphrun.ops.lookup import KnownOps
from tests.formats.support import (
    adding,
    assert_same,
    graph_of,
    node,
    rich_model,
    sample,
    saved,
    tensor_type,
)

SCHEMA = Path(__file__).parents[2] / "docs" / "graph.schema.json"


def document(**changes):
    return {
        "inputs": {"x": tensor_type("float32", "n")},
        "constants": {"w": {"dtype": "float32", "data": [1, 2]}},
        "nodes": [node("LeakyRelu", "s", "y", alpha=1), node("Add", "x w", "s")],
        "outputs": ["y"],
    } | changes


def with_node(*nodes, **keys):
    return document(nodes=[node("Relu", "x", "y"), *nodes], **keys)


def constant(**entry):
    return document(constants={"w": {"dtype": "float32"} | entry})


def test_nodes_come_in_any_order_and_an_int_serves_for_a_float(engine):
    model = graphrun.load(document(), engine=engine)
    assert model.run({"x": [-3, 1]})["y"].tolist() == [-2, 3]
    assert type(loaded(model).graph.nodes[1].attributes["alpha"]) is float
    assert loaded(model).graph.nodes[0].opset == 21


def test_subgraphs_and_functions_written_by_hand():
    leak = node("LeakyRelu", "a", "b", alpha={"ref": "slope"})
    function = {"op": "my.Leak", "attributes": {"slope": 0.5}, "inputs": ["a"], "outputs": ["b"]}
    choice = node(
        "If",
        "flag",
        "y",
        then_branch={"nodes": [node("my.Leak", "x", "t")], "outputs": ["t"]},
        else_branch={"nodes": [node("my.Leak", "x", "e", slope=2)], "outputs": ["e"]},
    )
    inputs = {"x": tensor_type("float32", 1), "flag": tensor_type("bool")}
    functions = [function | {"nodes": [leak]}]
    model = graphrun.load(document(inputs=inputs, nodes=[choice], functions=functions))
    assert [model.run({"x": [-4], "flag": flag})["y"][0] for flag in (True, False)] == [-2, -8]


def test_onnx_to_json_and_back_loses_nothing(tmp_path):
    original = rich_model()
    write_program(read_program(original), tmp_path / "rich.json")
    program = read_program(tmp_path / "rich.json", KnownOps(strict=False))
    write_program(program, tmp_path / "back.onnx")
    back = onnx.load(tmp_path / "back.onnx")
    assert back.SerializeToString() == original.SerializeToString()


@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (33, 33)])
def test_constants_of_every_dtype_survive(tmp_path, shape):
    constants = {dtype_name(dtype): sample(dtype, shape) for dtype in DTYPES}
    write_program(Program(Graph((), (), (), constants), {"": 21}), tmp_path / "m.json")
    assert (tmp_path / "m.safetensors").exists() == (shape == (33, 33))
    read = read_program(tmp_path / "m.json").graph.constants
    for name, expected in constants.items():
        assert_same(read[name], expected)
        assert not read[name].flags.writeable


@given(st.sampled_from(sorted(FLOATS, key=str)), st.data())
def test_every_float_keeps_its_bits(dtype, data):
    bits = data.draw(arrays.arrays(f"u{dtype.itemsize}", 40))
    with np.errstate(all="ignore"):
        values = bits.view(dtype).astype(np.float64).astype(dtype)
        values = values[~np.isnan(values)]
    assert_same(tensor_from_json(json.loads(json.dumps(flat_data(values))), dtype), values)


def test_a_float_whose_shortest_digits_round_twice_keeps_its_bits():
    values = np.array([0x15AE43FD, 0x15AE43FE], np.uint32).view(np.float32)
    assert_same(tensor_from_json(flat_data(values), values.dtype), values)


def test_the_file_has_a_line_for_each_node_and_is_stable(tmp_path):
    graphrun.load(with_node(node("Elu", "y", "z", alpha=0.1))).save(tmp_path / "a.json")
    graphrun.load(tmp_path / "a.json").save(tmp_path / "b.json")
    text = (tmp_path / "a.json").read_text()
    line = '    {"op": "Elu", "inputs": ["y"], "outputs": ["z"], "attributes": {"alpha": 0.1}}'
    assert line in text.splitlines()
    assert text == (tmp_path / "b.json").read_text()


def test_the_committed_schema_is_current_and_fits_what_we_write(tmp_path):
    assert SCHEMA.read_text().strip() == json_schema(), "python -m graphrun.formats.json.spec"
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    write_program(read_program(rich_model()), tmp_path / "rich.json")
    validator.validate(json.loads((tmp_path / "rich.json").read_text()))
    validator.validate(document())
    assert not validator.is_valid(document(node=[]))
    assert not validator.is_valid(constant(dtype="float", data=[1]))


MISTAKES = [
    (document(graphrun=2, novelty=1), "version 2", "Upgrade graphrun"),
    (document(output=["y"]), "output: unknown key", "Did you mean 'outputs'"),
    (document(graphrun=1.0, opset="new"), "opset: it must be a whole number", '"new"'),
    (document(opset=999), "nodes[0]", "opset 999"),
    ({"nodes": []}, "the graph", "'outputs' is missing"),
    (document(inputs={"a b": {"shap": []}}), "inputs['a b'].shap", "Did you mean 'shape'"),
    (document(inputs={"x": tensor_type("flaot32")}), "inputs.x.dtype", "Did you mean 'float32'"),
    (document(inputs={"x": tensor_type("bool", 1.5)}), "inputs.x.shape[0]", "but is 1.5"),
    (constant(shape=[3], data=[1, 2]), "constants.w.data", "2 values, but the shape [3] needs 3"),
    (constant(shape=[2, 1], data=[[1, 2]]), "constants.w.data", "nested as [1, 2]"),
    (constant(shape=[2**40, 2**40], data=[1]), "constants.w.data", "impossible"),
    (constant(data=[[1, 2], [3]]), "constants.w.data", "same length"),
    (constant(data=[1e39]), "constants.w.data", "overflow"),
    (constant(data=[None]), "constants.w.data", "null"),
    (constant(dtype="int8", data=[1.5]), "constants.w.data", "not a whole number"),
    (constant(dtype="int8", data=[128]), "constants.w.data", "range of int8"),
    (constant(value=[1]), "constants.w.value", "Did you mean 'data'"),
    (constant(), "constants.w", '"data" or "weights"'),
    (constant(shape=[2], data=[1], indices={"dtype": "int64", "data": [2]}), "w", "outside"),
    (with_node(node("Reluu", "x", "a")), "nodes[1].op", "Did you mean 'Relu'"),
    (with_node(node("mergemax", "x", "a")), "nodes[1].op", "'libnd4j.mergemax'"),
    (with_node(node("Foo", "x", "a"), node("Bar", "x", "b")), "nodes[1].op", "nodes[2].op"),
    (with_node(node("Gelu", "x", "a"), opset=17), "nodes[1].op", '"opset": 20'),
    (with_node(node("Elu", "x", "a", alfa=1)), "nodes[1].attributes.alfa", "'alpha'"),
    (with_node(node("Elu", "x", "a", alpha="1")), "nodes[1].attributes.alpha", "not a number"),
    (with_node(node("Elu", "x", "a", alpha=1e39)), "nodes[1].attributes.alpha", "overflow"),
    (with_node(node("Elu", "x", "a", alpha=[1])), "nodes[1].attributes.alpha", "a single float"),
    (with_node(node("Elu", "x", "a", alpha={"ref": "a"})), "attributes.alpha.ref", "function"),
    (with_node(node("Elu", "x", "a") | {"alpha": 1}), "nodes[1].alpha", '"attributes"'),
    (with_node(node("Transpose", "x", "a", perm=0)), "nodes[1].attributes.perm", "a list of ints"),
    (with_node(node("Cast", "x", "a", to="int64")), "nodes[1].attributes.to", "is 7"),
    (with_node(node("Cast", "x", "a")), "nodes[1]", "'to' is required"),
    (with_node(node("Add", "x", "a")), "nodes[1]", "needs at least 2"),
    (with_node(node("Neg", "x", "y")), "defined twice", "nodes[1]"),
    (with_node(node("Neg", "yy", "a")), "nodes[1]", "Did you mean 'y'"),
    (with_node(node("Neg", "b", "a"), node("Neg", "a", "b")), "cycle", "nodes[2]"),
    (
        with_node(node("If", "x", "a", then_branch={"nodes": [{"opp": "Neg"}], "outputs": []})),
        "nodes[1].attributes.then_branch.nodes[0].opp",
        "Did you mean 'op'",
    ),
    (document(onnx={"graph": {"name": "g"}}), "onnx", "does not go here"),
    ('{"nodes": [{"op": "A", "op": "B"}]}', "nodes[0].op", "repeated"),
    ('{\n"nodes": []\n"outputs": []}', "line 3, column 1", "comma"),
    ("{'nodes': []}", "line 1", "double quotes"),
    ('{"nodes": [', "line 1", "cut short"),
    ('{"opset": 1e999}', "line 1, column 11", "overflow"),
    ('{"name": "\\ud800"}', "surrogate", "pair"),
    ("[" * 100_000, "nest", "too deep"),
]


@pytest.mark.parametrize(("graph", "place", "fix"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_gives_its_place_and_a_fix(tmp_path, graph, place, fix):
    with pytest.raises(GraphrunError) as caught:
        graphrun.load(saved(tmp_path / "graph.json", graph))
    assert all(part in str(caught.value) for part in ("graph.json", place, fix)), caught.value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = """// By hand
    {"inputs": {"é //,]": null,}, /* no
    type */ "nodes": [], "outputs": ["é //,]",],}""".replace("\n", "\r\n")
    path = tmp_path / "mon modèle.JSON"
    path.write_bytes(text.encode(encoding))
    assert read_program(path).graph.outputs == ("é //,]",)


def test_a_file_that_is_not_unicode_is_refused(tmp_path):
    (path := tmp_path / "m.json").write_text('{"nodes": [], "outputs": ["é"]}', "cp1252")
    with pytest.raises(graphrun.GraphrunError, match="Save it as UTF-8"):
        read_program(path)


def test_whole_numbers_may_have_a_point():
    graph = graph_of(constant(shape=[2.0], data=[1, 2]) | {"opset": 17.0})
    assert (graph.constants["w"].shape, graph.nodes[0].opset) == ((2,), 17)


def test_floats_are_float32_where_onnx_will_hold_them():
    custom = node("athena.merge_over_channels", "x x", "b", fsource=0.1)
    _, standard, lowered = graph_of(with_node(node("Elu", "x", "a", alpha=0.1), custom)).nodes
    assert standard.attributes["alpha"] == float(np.float32(0.1))
    assert lowered.attributes["fsource"] == 0.1


def test_weights_must_be_there_and_fit(tmp_path):
    path = tmp_path / "m.json"
    write_program(read_program(adding(np.ones(2000, np.float32))), path)
    good = json.loads(path.read_text())
    assert to_proto(read_program(path)).graph.initializer[0].dims == [2000]
    entry = good["constants"]["w"]
    for changes, message in [
        ({"weights": "gone.safetensors"}, "is missing"),
        ({"weights": f"../{tmp_path.name}/m.safetensors"}, "outside the model's folder"),
        ({"constants": {"w": entry | {"shape": [3]}}}, r"holds float32\[2000\]"),
        ({"constants": {"w": entry | {"weights": "ww"}}}, "Did you mean 'w'"),
    ]:
        with pytest.raises(GraphrunError, match=message):
            read_program(saved(path, good | changes))
    with pytest.raises(GraphrunError, match="by its path"):
        read_program(good)
