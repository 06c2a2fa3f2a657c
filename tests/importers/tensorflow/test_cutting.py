"""`inputs=` and --input: a front end that cannot be imported is cut off."""

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import graphrun
from graphrun import GraphrunError
from graphrun.cli import convert, inspect, run
from tests.importers.tensorflow.files import Graph, shape_proto
from tests.importers.tensorflow.test_containers import BIAS, W, X, Y, dense, saved_dense


def shapes(*listed):
    return {"list": {"shape": list(map(shape_proto, listed))}}


def types(values):
    return {name: str(kind) for name, kind in values.items()}


def queued():
    """As a graph for training: a queue of features and labels, and an op that fills it."""
    g, both = Graph(), [np.float32, np.int64]
    queue = g.FIFOQueueV2(component_types=both, shapes=shapes([3], []))
    g.QueueEnqueueV2(queue, g.input("feed", [3]))
    g.QueueDequeueManyV2(queue, 2, component_types=both, name="batch")
    g.Relu(g.BiasAdd(g.MatMul(g.Identity("batch", name="features"), W), BIAS), name="y")
    return g


@pytest.mark.parametrize("name", ["batch:0", "batch", "features:0", "features"])
def test_a_queue_is_cut_off(name):
    model = queued().load(inputs=[name])
    assert (model.inputs[name].shape[1:], list(model.inputs)) == ((3,), [name])
    assert_array_equal(model.run({name: X})["y:0"], Y)


def test_the_refusal_names_the_way_out():
    with pytest.raises(GraphrunError, match=r"QueueDequeueManyV2.*--input"):
        queued().load()


def test_each_output_of_a_node_needs_its_own_cut():
    (g := queued()).Neg("batch:1", name="label")
    with pytest.raises(GraphrunError, match="QueueDequeueManyV2"):
        g.load(inputs=["batch:0"])
    model = g.load(inputs=["batch:0", "batch:1"], shapes={"batch:1": ["n"]})
    assert str(model.inputs["batch:1"]) == "int64[n]"
    assert model.run({"batch:0": X, "batch:1": [4]})["label:0"].tolist() == [-4]


def test_the_type_is_inferred_from_the_op_that_is_unknown_onwards():
    g = Graph()
    pixels = g.DecodeJpeg(g.input("file", [], object), channels=3, name="pixels")
    images = g.ResizeBilinear(g.ExpandDims(g.Cast(pixels, DstT=np.float32), 0), [4, 5])
    g.Relu(g.Mul(images, 0.5, name="scaled"))
    assert types(g.load(inputs=["scaled:0"]).inputs) == {"scaled:0": "float32[1, 4, 5, 3]"}
    assert types(g.load(inputs=["pixels:0"]).inputs) == {"pixels:0": "uint8[?, ?, 3]"}


EXAMPLE = {"sparse_types": [np.int64], "Tdense": [object, np.float32]}


@pytest.mark.parametrize(
    ("op", "attributes", "at", "expected"),
    [
        ("ParseExampleV2", {**EXAMPLE, "dense_shapes": shapes([], [5])}, 4, "float32[batch, 5]"),
        ("ParseExample", EXAMPLE, 0, "int64[?, 2]"),
        ("ParseSingleExample", {**EXAMPLE, "dense_shapes": shapes([], [5])}, 3, "string[]"),
        (
            "IteratorGetNext",
            {"output_types": [object, np.int32], "output_shapes": shapes([], [None, 7])},
            1,
            "int32[?, 7]",
        ),
        ("DecodeWav", {"desired_samples": 16, "desired_channels": 1}, 0, "float32[16, 1]"),
        ("DecodeWav", {}, 1, "int32[]"),
        ("DecodeRaw", {"out_type": np.int16, "_output_shapes": shapes([2, 4])}, 0, "int16[2, 4]"),
        ("Unheard", {"_output_shapes": shapes([2])}, 0, "float64[2]"),
    ],
)
def test_the_type_is_what_the_graph_declares(op, attributes, at, expected):
    g = Graph()
    value = f"{getattr(g, op)(g.input('files', [None], object), **attributes)}:{at}"
    g.Identity(value, T=np.float64)
    assert types(g.load(inputs=[value]).inputs) == {value: expected}


def test_one_example_has_no_batch():
    g = Graph()
    g.Neg(
        g.ParseExampleV2(
            g.input("one", [], object), Tdense=[np.int64], dense_shapes=shapes([5]), name="x"
        )
    )
    assert types(g.load(inputs=["x"]).inputs) == {"x": "int64[5]"}


@pytest.mark.parametrize(
    ("op", "first", "second", "ports"),
    [
        ("ParseExampleV2", "sparse_values:0", "dense_values:1", (1, 4)),
        ("Unheard", "left:0", "right:0", (0, 1)),
    ],
)
def test_a_nodes_outputs_stay_apart_inside_a_function(op, first, second, ports):
    def difference(f, text):
        getattr(f, op)(text, name="parsed", sparse_types=[np.float32], Tdense=[object, np.float32])
        return [f.Sub(f"parsed:{first}", f"parsed:{second}")]

    g, names = Graph(), [f"parsed:{at}" for at in ports]
    g.PartitionedCall(g.input("text", [], object), f=g.function("f", "text", difference), name="y")
    model = g.load(inputs=names, dtypes=dict.fromkeys(names, np.float32))
    results = model.run(dict(zip(names, X, strict=True)))
    assert_array_equal(results["y:0"], X[0] - X[1])


def test_state_behind_the_cut_stays():
    g = Graph()
    g.Neg(g.AssignAdd(g.constant(X, name="total"), g.DecodeRaw(X, name="x")), name="y")
    model = g.load(inputs=["x:0"], dtypes={"x:0": np.float32})
    assert_array_equal(model.run({"x:0": X})["total.next"], 2 * X)


def test_state_in_front_of_the_cut_is_dropped():
    g = Graph()
    noise = g.RandomUniform(g.Shape(g.DecodeRaw("file")), dtype=np.float32, seed=1)
    g.input("file", [], object)
    g.Relu(g.Neg(noise, name="x"), name="y")
    model = g.load(inputs=["x:0"], shapes={"x:0": [2]}, dtypes={"x:0": np.float32})
    assert list(model.outputs) == ["y:0"]


def test_a_saved_model_is_cut_inside_its_function(tmp_path):
    model = graphrun.load(saved_dense(tmp_path), inputs=["dense/MatMul:0"])
    assert types(model.inputs) == {"dense/MatMul:0": "float32[batch, 2]"}
    assert_array_equal(model.run({"dense/MatMul:0": X @ W})["scores"], Y)


def test_a_placeholder_with_a_default_can_be_made_an_input():
    g = dense()
    g.Mul("y", g.PlaceholderWithDefault(2.0, dtype=np.float32, name="gain"), name="z")
    model = g.load(inputs=["gain"])
    assert_array_equal(model.run({"x:0": X, "gain": np.float32(3)})["z:0"], 3 * Y)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [(["featurs:0"], "Did you mean 'features:0'"), (["batch:0", "features:0"], "'batch:0'")],
)
def test_a_cut_that_does_nothing_is_refused(inputs, message):
    with pytest.raises(GraphrunError, match=message):
        queued().load(inputs=inputs)


def test_the_commands_cut_too(tmp_path):
    (source := tmp_path / "model.pb").write_bytes(queued().data())

    def output(command, *more):
        result = CliRunner().invoke(command.command, [str(source), "--input", "features", *more])
        assert result.exit_code == 0, result.output
        return result.output

    assert "features" in output(inspect)
    assert "[[1.5, 1. ]]" in output(run, "-i", "features=[[1,0,0]]", "--engine", "numpy")
    output(convert, str(target := tmp_path / "model.onnx"))
    assert_array_equal(graphrun.load(target, engine="numpy").run({"features": X})["y:0"], Y)
