import gzip
import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import json_format, text_format
from onnx import TensorProto, helper, numpy_helper

import graphrun
from graphrun import GraphrunError, Limits
from graphrun.formats import read_program, write_program
from graphrun.formats.onnx import saving as onnx_file
from graphrun.formats.storage import files
from graphrun.formats.storage.mapping import mapped_file
from graphrun.ir.dtypes import DTYPES, code_of_dtype
from tests.formats.support import adding, assert_same, rich_model, sample

WEIGHT = np.array([1, 2, 0.1], np.float32)


def external(location, dims=(3,), **place):
    tensor = TensorProto(name="w", data_type=1, dims=dims, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **place}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def written(path, model):
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def folder(tmp_path):
    """A model's folder with w.bin in it, and secret.bin just outside."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "w.bin").write_bytes(bytes(4) + WEIGHT.tobytes())
    (tmp_path / "secret.bin").write_bytes(WEIGHT.tobytes())
    return tmp_path / "model"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_read_from_raw_bytes_and_from_typed_fields(dtype):
    expected = sample(dtype, (5,))
    typed = helper.make_tensor("w", code_of_dtype(dtype), [5], expected)
    for tensor in (typed, numpy_helper.from_array(expected, "w")):
        assert_same(read_program(adding(tensor)).graph.constants["w"], expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("camel.json", json_format.MessageToJson),
        ("snake.json", lambda m: json_format.MessageToJson(m, preserving_proto_field_name=True)),
        ("model.ONNXTXT", onnx.printer.to_text),
        ("model.textproto", text_format.MessageToString),
        ("misnamed.onnx", json_format.MessageToJson),
    ],
)
def test_onnx_as_text(tmp_path, name, text):
    (tmp_path / name).write_text(text(adding(WEIGHT)), "utf-8-sig", newline="\r\n")
    assert_same(read_program(tmp_path / name).graph.constants["w"], WEIGHT)


def test_onnx_text_is_written_exactly_or_not_at_all(tmp_path):
    write_program(read_program(adding(WEIGHT / 3)), tmp_path / "m.onnxtxt")
    assert_same(read_program(tmp_path / "m.onnxtxt").graph.constants["w"], WEIGHT / 3)
    with pytest.raises(GraphrunError, match="cannot hold this model"):
        write_program(read_program(rich_model()), tmp_path / "rich.onnxtxt")


def checkpoint():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps([1]), "pickle"),
        (gzip.compress(b"model"), "Unpack it"),
        (b"\x08\0\0\0\0\0\0\0" + b'{"a": 1}', "safetensors"),
        (b"", "empty"),
        (adding(WEIGHT).SerializeToString()[:40], "cut short"),
        (b'{"graph": {"nodez": []}}', "nodez"),
        (b"<ir_version: 8> g (float x) => (", "not valid ONNX text"),
        (b"<ir_version: 8> g (" + b"seq(" * 100_000, "too deep"),
    ],
    ids=range(11),
)
def test_what_is_no_model_is_explained(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(GraphrunError, match=f"model.onnx: .*{message}"):
        graphrun.load(tmp_path / "model.onnx")


def test_what_is_no_file_is_explained(tmp_path):
    written(tmp_path / "model.onnx", adding(WEIGHT))
    for source in (tmp_path / "modle.onnx", tmp_path):
        with pytest.raises(GraphrunError, match=r"Did you mean '.*model.onnx'"):
            graphrun.load(source)
    with pytest.raises(GraphrunError, match="not int"):
        graphrun.load(3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [2], "raw_data": b"123"}, "takes 8 bytes, but it has 3"),
        ({"dims": [10**12], "float_data": [1]}, "needs 1,000,000,000,000 values, not 1"),
        ({"dims": [10**12], "raw_data": b"1", "data_type": TensorProto.INT4}, "but it has 1"),
        ({"dims": [-1], "float_data": [1]}, "impossible"),
        ({"dims": [0, 2**62, 2**62]}, "impossible"),
        ({"dims": [1] * 65, "float_data": [1]}, "65 dimensions"),
        ({"data_type": 99}, "element type"),
    ],
)
def test_a_damaged_tensor_is_named(fields, message):
    with pytest.raises(GraphrunError, match=f"the tensor 'w'.*{message}"):
        read_program(adding(TensorProto(**{"name": "w", "data_type": 1} | fields)))


@pytest.mark.parametrize(
    ("indices", "dims"),
    [([4], [4]), ([-1], [4]), ([0, 1], [4]), ([[0, 2]], [2, 2]), ([0.0], [4]), ([0], [-4])],
)
def test_a_damaged_sparse_tensor_is_named(indices, dims):
    model = adding(WEIGHT)
    parts = numpy_helper.from_array(WEIGHT[:1], "s"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    with pytest.raises(GraphrunError, match="the sparse tensor 's'"):
        read_program(model)


def test_bools_are_only_zero_or_one():
    tensor = TensorProto(name="w", data_type=TensorProto.BOOL, dims=[2], raw_data=b"\0\7")
    assert read_program(adding(tensor)).graph.constants["w"].tobytes() == b"\0\1"


def test_names_that_are_not_utf8_are_spelt_out(tmp_path):
    data = adding(WEIGHT).SerializeToString().replace(b"\x01y", b"\x01\xe9")
    model = graphrun.load(data)
    assert list(model.run({"x": WEIGHT})) == ["\\xe9"]
    model.save(tmp_path / "m.onnx")


def test_deep_nesting_is_refused():
    model = adding(WEIGHT)
    graph = model.graph
    for _ in range(70):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
    with pytest.raises(GraphrunError, match="--max-depth"):
        graphrun.load(model)
    with pytest.raises(GraphrunError, match="nests deeper than protobuf allows"):
        graphrun.load(model.SerializeToString())


def test_external_data_is_read_at_its_offset(folder):
    path = written(folder / "m.onnx", adding(external("./w.bin", offset=4)))
    assert_same(read_program(path).graph.constants["w"], WEIGHT)


@pytest.mark.parametrize("where", ["initializer", "subgraph", "function"])
@pytest.mark.parametrize(
    "location", ["../secret.bin", "..\\secret.bin", "link", "up/secret.bin", ""]
)
def test_external_data_stays_in_the_folder(folder, location, where):
    (folder / "link").symlink_to(folder.parent / "secret.bin")
    (folder / "up").symlink_to(folder.parent)
    tensor = external(location or folder.parent / "secret.bin")
    model = adding(tensor if where == "initializer" else WEIGHT)
    constant = helper.make_node("Constant", [], ["c"], value=tensor)
    if where == "subgraph":
        body = helper.make_graph([constant], "body", [], [])
        model.graph.node.append(helper.make_node("If", ["x"], ["z"], then_branch=body))
    elif where == "function":
        model.functions.add(name="f", node=[constant])
    with pytest.raises(GraphrunError, match="outside the model's folder"):
        read_program(written(folder / "m.onnx", model))


def test_a_download_cache_of_links_works(folder):
    blob = written(folder / "blob", adding(external("m.onnx_data", offset=4)))
    (snapshot := folder.parent / "snapshot").mkdir()
    (snapshot / "m.onnx").symlink_to(blob)
    (snapshot / "m.onnx_data").symlink_to(folder / "w.bin")
    assert_same(read_program(snapshot / "m.onnx").graph.constants["w"], WEIGHT)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (external("m.onnx_data"), "'m.onnx_data' is missing"),
        (external("w.bin", offset=8), "cut short"),
        (external("w.bin", offset=-4), "offset"),
        (external("w.bin", length="many"), "length"),
        (external("w.bin", length=16), "takes 12 bytes"),
        (external("w.bin", dims=[10**12]), "cut short"),
        (external("pointer"), "Git LFS"),
    ],
)
@pytest.mark.parametrize("weights", [True, False])
def test_bad_external_data_is_explained(folder, tensor, message, weights):
    (folder / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(GraphrunError, match=message):
        read_program(written(folder / "m.onnx", adding(tensor)), weights=weights)


def test_tensors_that_share_their_data_count_against_the_memory_limit(folder):
    model = adding(WEIGHT)
    model.graph.initializer.extend(external("w.bin") for _ in range(1000))
    with pytest.raises(GraphrunError, match="--max-memory"):
        graphrun.load(written(folder / "m.onnx", model), limits=Limits(max_memory=10_000))


def test_large_weights_are_mapped_not_read(tmp_path):
    weight = np.arange(files.MAP_FILES_FROM // 4, dtype=np.float32)
    program = read_program(written(tmp_path / "m.onnx", adding(weight)))
    assert mapped_file(program.graph.constants["w"])
    write_program(program, tmp_path / "m.onnx")
    assert_same(numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0]), weight)


def test_weights_go_to_external_data_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "LARGEST_FILE", 2000)
    weight, path = np.arange(1000, dtype=np.float32), tmp_path / "m.onnx"
    write_program(read_program(adding(weight)), path)
    write_program(read_program(path), path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    onnx.checker.check_model(path, full_check=True)
    assert_same(onnxruntime.InferenceSession(path).run(None, {"x": weight})[0], 2 * weight)


def test_loading_onnx_imports_no_other_format(tmp_path):
    path = written(tmp_path / "m.onnx", adding(WEIGHT))
    code = "import sys, graphrun; graphrun.load(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert "graphrun.formats.onnx.reader" in loaded
    assert {
        "msgspec",
        "graphrun.formats.storage.json_text",
        "graphrun.formats.tables.csv_file",
    }.isdisjoint(loaded)


def annotated_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "my": 1]>
        main (bool c, float[n, 2] x) => (float[n, 2] y) <float[2] w = {1, 2}, float[n, 2] h> {
            h = my.Flip(x)
            y = If(c) <then_branch = a () => (float[n, 2] t) { t = Add(h, w) },
                       else_branch = b () => (float[n, 2] t) { t = Softmax<axis = 0>(h) }>
        }
        <domain: "my", opset_import: ["": 21]>
        Flip (a) => (b) { b = Neg(a) }
    """)
    graph, (flip,) = model.graph, model.functions
    inner = [branch.g.node[0] for branch in graph.node[1].attribute]
    values = (*graph.input, *graph.output, *graph.value_info)
    for at, part in enumerate((model, graph, *graph.node, *inner, *values, flip, *flip.node)):
        part.doc_string = f'{at}: "bär"\n\\n'
        part.metadata_props.add(key=f"key {at}.doc_string", value=str(at))
    inner[1].attribute[0].doc_string = "down"
    graph.input[1].type.denotation = "IMAGE"
    graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return model


def test_onnx_text_keeps_the_docs_and_metadata_of_every_part(tmp_path):
    program = read_program(annotated_model())
    write_program(program, tmp_path / "direct.onnx")
    write_program(program, tmp_path / "m.onnxtxt")
    write_program(read_program(tmp_path / "m.onnxtxt"), tmp_path / "back.onnx")
    assert onnx.load(tmp_path / "back.onnx") == onnx.load(tmp_path / "direct.onnx")


def test_a_doc_stays_with_its_node_when_the_text_is_edited(tmp_path):
    write_program(read_program(annotated_model()), path := tmp_path / "m.onnxtxt")
    text = path.read_text("utf-8").replace("h = my.Flip (x)", "z = Abs (x) h = my.Flip (z)")
    graph = read_program(text.encode()).graph
    assert [node.notes.doc[:1] for node in graph.nodes] == ["", "2", "3"]


def test_strings_with_more_axes_than_numpy_iterates_over_are_saved():
    shape = [1] * 39 + [2]
    text = {"dtype": "string", "shape": shape, "data": ["a", "b"]}
    proto = graphrun.load({"constants": {"c": text}, "nodes": [], "outputs": ["c"]}).to_onnx()
    assert graphrun.load(proto, engine="numpy").run({})["c"].ravel().tolist() == ["a", "b"]
