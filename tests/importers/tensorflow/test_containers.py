"""Frozen graphs, SavedModels and TF.js models: what is read from them, and what is refused."""

import json

import ml_dtypes
import numpy as np
import pytest
from google.protobuf import text_format
from numpy.testing import assert_allclose, assert_array_equal

import graphrun
from graphrun import GraphrunError
from tests.importers.tensorflow.files import Function, Graph, save_model, save_tfjs, shape_proto

X = np.float32([[1, -2, 3], [0, 1, -1]])
W, BIAS = np.float32([[1, 2], [3, 4], [5, -6]]), np.float32([0.5, -1])
Y = np.maximum(X @ W + BIAS, 0)


def dense():
    g = Graph()
    product = g.MatMul(g.input("x", [None, 3]), g.constant(W, name="w"), name="dense/MatMul")
    g.Relu(g.BiasAdd(product, BIAS), name="y")
    return g


def saved_dense(folder, signatures=("serving_default",), output="scores"):
    g = Graph()

    def layer(f, x, w, bias):
        product = f.MatMul(x, f.ReadVariableOp(w), name="dense/MatMul")
        return [x, f.Relu(f.BiasAdd(product, f.ReadVariableOp(bias)))]

    variables = {g.VarHandleOp(name="bias"): BIAS, g.VarHandleOp(name="kernel"): W}
    function = g.function("layer", "x w bias", layer)
    g.StatefulPartitionedCall(g.input("serve_x", [None, 3]), "kernel", "bias", f=function, name="f")
    signature = {"x": [None, 3]}, {output: "f:1"}
    return save_model(folder / "model", g, variables, dict.fromkeys(signatures, signature))


def test_a_frozen_graph_keeps_its_names_and_a_free_batch():
    model = dense().load()
    assert model.inputs["x:0"].shape == ("batch", 3)
    assert_array_equal(model.run({"x:0": X})["y:0"], Y)
    assert "dense/MatMul" in [node.name for node in model.to_onnx().graph.node]


def test_a_graph_in_text_form():
    text = text_format.MessageToString(dense().proto()) + "versions { producer: 27 }"
    assert_array_equal(graphrun.load(text.encode()).run({"x:0": X})["y:0"], Y)


def test_the_outputs_are_the_loose_ends_that_depend_on_an_input():
    g = dense()
    g.Split(0, "x", num_split=2, name="halves")
    g.Assert(g.Less("x", 9.0))
    g.Neg(W, name="stray")
    g.input("unused", [1])
    model = g.load()
    assert (list(model.inputs), list(model.outputs)) == (["x:0"], ["y:0", "halves:0", "halves:1"])


def test_an_output_may_be_named_without_its_index():
    assert_array_equal(
        dense().load(outputs=["dense/MatMul"]).run({"x:0": X})["dense/MatMul"], X @ W
    )
    with pytest.raises(GraphrunError, match="Did you mean 'dense/MatMul:0'"):
        dense().load(outputs=["dense/Matmul:0"])


def test_a_placeholder_with_a_default_is_an_input_only_if_its_shape_is_given():
    g = dense()
    g.Mul("y", g.PlaceholderWithDefault(2.0, dtype=np.float32, name="gain"), name="z")
    assert_array_equal(g.load().run({"x:0": X})["z:0"], 2 * Y)
    model = g.load(shapes={"gain:0": ()})
    assert_array_equal(model.run({"x:0": X, "gain:0": np.float32(3)})["z:0"], 3 * Y)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"dtype": 1, "float_val": [1, 2]}, np.float32([1, 2, 2])),
        ({"dtype": 3}, np.int32([0, 0, 0])),
        ({"dtype": 19, "half_val": [0x3C00, 0xC000]}, np.float16([1, -2, -2])),
        ({"dtype": 23, "uint64_val": [2**64 - 1, 1]}, np.uint64([2**64 - 1, 1, 1])),
        ({"dtype": 7, "string_val": ["é".encode()]}, np.array(["é"] * 3, object)),
    ],
)
def test_a_list_of_values_may_end_early(fields, expected):
    g = Graph()
    g.Const(value={"tensor": {"tensor_shape": shape_proto([3]), **fields}}, name="c")
    assert_array_equal(g.load().run({})["c:0"], expected, strict=True)


def test_unsupported_ops_are_listed_at_once_and_can_be_cut_off():
    g = dense()
    function = g.function("inner", "x", lambda f, x: [f.Zeta(x, x, name="zeta")])
    g.If("y", g.Svd(g.Svd("y", name="first")), then_branch=function, else_branch=function)
    with pytest.raises(GraphrunError, match=r"'Svd' \(2 nodes, first 'first'\), 'Zeta' \(1 node"):
        g.load()
    assert_array_equal(g.load(outputs=["y:0"]).run({"x:0": X})["y:0"], Y)


def test_a_change_that_cannot_be_imported_is_not_dropped():
    g = dense()
    step = g.ResourceApplyGradientDescent(g.VarHandleOp(), 0.1, "y")
    g.Identity("y", f"^{g.NoOp(f'^{step}')}")
    with pytest.raises(GraphrunError, match="ResourceApplyGradientDescent"):
        g.load()


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda g: g.Add("y", g.Variable()), "no value for this variable"),
        (lambda g: g.Add("y", g.VariableV2()), "no value for this variable"),
        (lambda g: g.Add("y", g.ReadVariableOp(g.VarHandleOp())), "no value for this variable"),
        (lambda g: g.GatherNd("y", [[0]], bad_indices_policy="WRAP"), "policy 'WRAP' is unknown"),
        (lambda g: g.TensorListPushBack(g.TensorListFromTensor("y", -1), "x"), "is a list"),
        (lambda g: g.Neg(g.Switch("y")), "damaged: node 'Switch_6' .* lacks an input"),
        (lambda g: g.TopKV2("x", 2, sorted=False), "sorted=True"),
        (lambda g: g.Cast("y", DstT=ml_dtypes.bfloat16), "cast to float32"),
        (lambda g: g.Cast("y", DstT=np.complex64), "is complex, which ONNX's ops cannot give"),
        (lambda g: g.Real(g.input("z", [2], np.complex64)), "input 'z:0' is complex"),
        (lambda g: g.Real(g.Tanh(g.Complex("y", "y"))), r"\(Tanh\).* only for real numbers"),
        (lambda g: g.Cast("y", DstT={"type": 11}), "DT_QINT8"),
        (lambda g: g.Neg("y", name="x"), "same name"),
        (lambda g: g.Add("y", "nowhere"), "'nowhere:0', which nothing defines"),
        (lambda g: g.Neg(g.Add("y", "again", name="again")), "depends on its own result"),
        (lambda g: g.PartitionedCall("y", f=Function("gone")), "'gone', which the file lacks"),
        (lambda g: g.self("y") + g.function("self", "x", lambda f, x: [f.self(x)]), "nests over"),
    ],
)
def test_what_cannot_be_imported_is_explained(add, message):
    add(g := dense())
    with pytest.raises(GraphrunError, match=message):
        g.load()


def test_calls_that_multiply_stop_at_the_limit_of_nodes():
    g = dense()
    g.function("f0", "x", lambda f, x: [f.Neg(x)])
    for at in range(40):
        g.function(f"f{at + 1}", "x", lambda f, x, at=at: [(g := getattr(f, f"f{at}"))(g(x))])
    g.f40("y")
    with pytest.raises(GraphrunError, match="--max-nodes"):
        g.load(limits=graphrun.Limits(max_nodes=1000))


@pytest.mark.parametrize("inside", ["", "saved_model.pb"])
def test_a_saved_model_takes_its_variables_from_the_checkpoint(tmp_path, inside):
    model = graphrun.load(saved_dense(tmp_path) / inside)
    assert_array_equal(model.run({"x": X})["scores"], Y)
    assert "dense/MatMul" in [node.name for node in model.to_onnx().graph.node]


def test_a_value_inside_a_function_can_be_an_output(tmp_path):
    model = graphrun.load(saved_dense(tmp_path), outputs=["dense/MatMul:0"])
    assert_array_equal(model.run({"x": X})["dense/MatMul:0"], X @ W)


def test_a_placeholder_that_the_signature_lacks_is_named(tmp_path):
    g = Graph()
    g.Add(g.input("serve_x", [3]), g.input("keep", []), name="y")
    folder = save_model(tmp_path, g, {}, {"serving_default": ({"x": [3]}, {"y": "y:0"})})
    with pytest.raises(GraphrunError, match=r"'keep'.* an input that the signature lacks"):
        graphrun.load(folder)
    model = graphrun.load(folder, inputs=["keep"], engine="numpy")
    assert_array_equal(model.run({"x": X[0], "keep": np.float32(1)})["y"], X[0] + 1)


def test_an_output_that_has_an_inputs_key_gets_a_number(tmp_path):
    assert_array_equal(graphrun.load(saved_dense(tmp_path, output="x")).run({"x": X})["x_1"], Y)


def test_the_signature_must_be_the_default_or_the_only_one(tmp_path):
    assert list(graphrun.load(saved_dense(tmp_path / "a", ["__init", "only"])).outputs) == [
        "scores"
    ]
    with pytest.raises(GraphrunError, match="--output: 'one' has 'f:1'; 'two' has 'f:1'"):
        graphrun.load(saved_dense(tmp_path / "b", ["one", "two"]))


@pytest.mark.parametrize("output", ["negated", "minus:0"])
def test_an_output_chooses_its_signature(tmp_path, output):
    g = Graph()
    g.Abs(g.input("serve_x", [None, 3]), name="plus")
    g.Neg(g.input("serve_z", [None, 3]), name="minus")
    signatures = {
        "serving_default": ({"x": [None, 3]}, {"y": "plus:0"}),
        "other": ({"z": [None, 3]}, {"y": "minus:0", "negated": "minus:0"}),
    }
    folder = save_model(tmp_path, g, {g.VarHandleOp(name="bias"): BIAS}, signatures)
    assert_array_equal(graphrun.load(folder, outputs=[output]).run({"z": X})[output], -X)
    assert_array_equal(graphrun.load(folder, outputs=["y"]).run({"x": X})["y"], abs(X))


@pytest.mark.parametrize("name", ["variables.index", "variables.data-00000-of-00001"])
def test_a_damaged_checkpoint_is_named(tmp_path, name):
    path = saved_dense(tmp_path) / "variables" / name
    data = path.read_bytes()
    for damaged in (data[:-3], data[:9] + bytes([data[9] ^ 1]) + data[10:]):
        path.write_bytes(damaged)
        with pytest.raises(GraphrunError, match=f"{name}.*cut short"):
            graphrun.load(tmp_path / "model")
    path.unlink()
    with pytest.raises(GraphrunError, match=f"{name}' is missing"):
        graphrun.load(tmp_path / "model")


def test_a_saved_model_that_was_not_downloaded_is_named(tmp_path):
    (tmp_path / "saved_model.pb").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(GraphrunError, match="Git LFS"):
        graphrun.load(tmp_path)


def test_a_shape_may_replace_the_scalar_that_an_old_graph_declares():
    g = Graph()
    g.MatMul(g.input("x", []), W, name="y")
    assert_array_equal(g.load(shapes={"x:0": ("n", 3)}).run({"x:0": X})["y:0"], X @ W)


def test_a_checkpoint_is_no_model(tmp_path):
    with pytest.raises(GraphrunError, match="part of a TensorFlow checkpoint"):
        graphrun.load(saved_dense(tmp_path) / "variables/variables.index")


@pytest.mark.parametrize(
    "packed",
    [
        None,
        {"w": (W.astype(np.float16), {"dtype": "float16"})},
        {"w": ((2 * W + 12).astype(np.uint8), {"dtype": "uint8", "scale": 0.5, "min": -6})},
        {"w": ((W + 6).astype(np.uint8), {"dtype": "uint8", "scale": 1, "min": -6})},
    ],
)
def test_tfjs_weights_run_across_shards_and_may_be_quantized(tmp_path, packed):
    path = save_tfjs(tmp_path, dense(), packed)
    for source in (path, tmp_path):
        assert_array_equal(graphrun.load(source).run({"x:0": X})["y:0"], Y)


def test_tfjs_has_fused_ops_and_a_signature(tmp_path):
    g = Graph()
    g.function("Prelu", "x slope", lambda f, *xs: [f.Add(*xs)])
    x, fused = g.input("x", [None, 3]), ["BiasAdd", "Prelu"]
    y = g._FusedMatMul(x, W.T.copy(), BIAS, [0.5], transpose_b=True, fused_ops=fused)
    g.Neg(g.Prelu(y, [0.2], name="y"))
    path = save_tfjs(tmp_path, g, signature={"outputs": {"scores": {"name": "y:0"}}})
    outputs = graphrun.load(path).run({"x:0": X})
    assert list(outputs) == ["y:0"]
    assert_allclose(outputs["y:0"], np.maximum(X @ W + BIAS, 0.1 * (X @ W + BIAS)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.update(modelTopology={"model_config": {}}), "layers model"),
        (lambda model: model["weightsManifest"][0].pop("paths"), "damaged.* field `paths`"),
        (lambda model: model["modelTopology"].update(node=3), "damaged.* node"),
        (lambda model: model.update(weightsManifest=[]), "lacks the constant 'w'"),
        (lambda model: model["weightsManifest"][0]["paths"].pop(), "cut short"),
        (lambda model: model["weightsManifest"][0]["weights"].pop(), "not as long"),
        (lambda model: model["weightsManifest"][0].update(paths=["../x"]), "outside the model's"),
    ],
)
def test_a_faulty_tfjs_model_is_explained(tmp_path, change, message):
    path = save_tfjs(tmp_path, dense())
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(GraphrunError, match=message):
        graphrun.load(path)
