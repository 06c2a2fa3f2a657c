"""BigDL's container, and the layers whose meaning is a trap. test_against_bigdl.py has them all."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphrun
from graphrun import GraphrunError
from graphrun.importers.bigdl.layers import TABLE
from tests.importers.bigdl.files import (
    OLD,
    graph,
    layer,
    linear,
    sample,
    saved,
    saved_apart,
    sequential,
)
from tests.importers.mutation import check_mutants

RANDOM = np.random.default_rng(0)
X, Y, Z, W = (RANDOM.standard_normal((2, 3)).astype(np.float32) for _ in range(4))
CUBE = RANDOM.standard_normal((2, 3, 4)).astype(np.float32)
IMAGES = {"input_0": ("batch", 1, 6, 6)}


def run(data, *inputs, **options):
    feeds = {f"input_{at}": np.float32(x) for at, x in enumerate(inputs)}
    shapes = {name: x.shape for name, x in feeds.items()}
    outputs = graphrun.load(data, shapes=shapes, engine="numpy", **options).run(feeds)
    return list(outputs.values()) if len(outputs) > 1 else next(iter(outputs.values()))


def close(got, wanted):
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("model", "inputs", "wanted"),
    [
        (linear(W, X[0, :2]), [X], X @ W.T + X[0, :2]),
        (layer("SelectTable", index=-1), [X, Y, Z], Y),
        (layer("Select", dimension=2, index=-1), [X], X[:, -1]),
        (layer("JoinTable", dimension=1, nInputDims=1), [X, Y], np.hstack([X, Y])),
        (layer("JoinTable", dimension=1, nInputDims=2), [X, Y], np.vstack([X, Y])),
        (layer("Reshape", size=[4, 3], batchMode=0), [CUBE], CUBE.reshape(2, 4, 3)),
        (layer("Reshape", size=[4, 3], batchMode=0), [CUBE[0]], CUBE[0].reshape(4, 3)),
        (layer("CMulTable"), [X[:, :1], Y[:, 0]], X[:, :1] * Y[:, :1]),
        (layer("View", sizes=[4]), [CUBE], CUBE.reshape(6, 4)),
        (layer("Narrow", dimension=3, offset=2, length=-2), [CUBE], CUBE[..., 1:3]),
        (layer("CMul", parameters=[X[0]]), [CUBE], CUBE * X[0, :, None]),
        (layer("Dropout", initP=0.25, scale=False), [X], X * 0.75),
        (layer("Mean", dimension=1, nInputDims=2), [CUBE], CUBE.mean(1)),
        (layer("SoftMax"), [CUBE], softmax(CUBE, -1)),
        (layer("tf.SplitAndSelect", dimension=3, index=2, numSplit=2), [CUBE], CUBE[..., 2:]),
        (layer("ops.Sum", keepDims=False), [CUBE, [1, 3]], CUBE.sum((0, 2))),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_layer(model, inputs, wanted):
    close(run(saved(model), *inputs), wanted)


def test_softmax_took_the_channels_before_version_2():
    close(run(saved(layer("SoftMax"), OLD), CUBE), softmax(CUBE, 0))
    close(run(saved(layer("SoftMax"), OLD), CUBE[None]), softmax(CUBE[None], 1))


def test_ids_count_from_one_and_zero_is_refused():
    settings = {"paddingValue": 0.0, "maxNorm": 1e9, "normType": 2.0}
    model = saved(layer("LookupTable", parameters=[W], **settings))
    close(run(model, [2, 1]), W[::-1])
    with pytest.raises(GraphrunError, match="Gather"):
        run(model, [0, 1])


def test_a_graph_runs_in_the_order_of_its_edges():
    model = graph(
        ["a", "b"],
        ["less", "halves"],
        layer("CSubTable", name="less", reads=["b", "a"]),
        layer("Identity", name="halves", reads=["split"]),
        layer("SplitTable", name="split", reads=["a"], dimension=1, nInputDims=-1),
        layer("Tanh", name="b"),
        layer("Input", name="a"),
    )
    model[-1]["halves_edges"] = {"halves": {"split": 2}}
    less, half = run(saved(model), X, Y)
    close(less, np.tanh(Y) - X)
    close(half, X[1])


def test_a_recurrent_layer_scans_its_cell():
    into, around = RANDOM.standard_normal((2, 4)), RANDOM.standard_normal((2, 2))
    step = sequential(
        layer("ParallelTable", layer("Identity"), linear(around)),
        layer("CAddTable"),
        layer("Tanh"),
        layer("ConcatTable", layer("Identity"), layer("Identity")),
    )
    cell = layer("RnnCell", cell=step, is_cell_module=True, hiddenSize=2)
    before = layer("TimeDistributed", layer=linear(into))
    states = [np.zeros((2, 2))]
    for x in CUBE.swapaxes(0, 1):
        states.append(np.tanh(x @ into.T + states[-1] @ around.T))
    model = saved(layer("Recurrent", topology=cell, preTopology=before))
    close(run(model, CUBE), np.stack(states[1:], 1))


def test_a_keras_style_model_knows_its_shape_and_keeps_its_names():
    dense = layer("keras.Dense", linear(W), name="dense", is_keras_module=True)
    data = saved(layer("keras.Sequential", sequential(dense)), input_shape=[-1, 3])
    model = graphrun.load(data, engine="numpy")
    assert [node.name for node in model.to_onnx().graph.node] == ["dense"]
    close(model.run({"input_0": CUBE[0].T})["output_0"], CUBE[0].T @ W.T)


def test_a_converted_model_has_the_layers_names_and_a_free_batch(engine):
    model = graphrun.load(sample(), shapes=IMAGES, engine=engine)
    exported = model.to_onnx().graph
    assert {"conv", "squash", "pool", "scores"} <= {node.name for node in exported.node}
    assert exported.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    for batch in (1, 3):
        assert model.run({"input_0": np.ones((batch, 1, 6, 6), "f")})["output_0"].shape == (
            batch,
            3,
        )


def test_without_shapes_it_asks_for_them():
    with pytest.raises(GraphrunError, match=r"saves no input shapes.*'input_0'.*--shape"):
        graphrun.load(sample())


def test_unknown_layers_are_listed_together_and_can_be_cut_off():
    odd = [layer("Nms", name="first"), layer("Nms"), layer("RoiAlign", name="align")]
    branches = layer("Concat", layer("Abs", name="size"), odd[0], dimension=1)
    data = saved(sequential(layer("Tanh", name="squash"), branches, *odd[1:]))
    with pytest.raises(GraphrunError, match=r"'Nms' \(2 nodes, first 'first'\), 'RoiAlign'"):
        run(data, X)
    close(run(data, X, outputs=["size", "squash"]), [abs(np.tanh(X)), np.tanh(X)])
    with pytest.raises(GraphrunError, match="Did you mean 'squash'"):
        run(data, X, outputs=["sqash"])


def test_a_table_where_a_tensor_belongs_is_named():
    with pytest.raises(GraphrunError, match=r"'squash' \(Tanh\) cannot take a table"):
        run(saved(layer("Tanh", name="squash")), X, Y)


def test_weights_that_are_apart(tmp_path):
    path, (model, weights) = tmp_path / "net.model", saved_apart(linear(W))
    path.write_bytes(model)
    with pytest.raises(GraphrunError, match=r"saved apart.*--weights"):
        run(path, X)
    (tmp_path / "other").write_bytes(weights)
    close(run(path, X, weights=tmp_path / "other"), X @ W.T)
    (tmp_path / "net.bin").write_bytes(weights)
    close(run(path, X), X @ W.T)
    with pytest.raises(GraphrunError, match="only BigDL's weights"):
        run(tmp_path / "net.bin", X)
    (tmp_path / "net.bin").write_bytes(weights[:30] + b"?" + weights[31:])
    with pytest.raises(GraphrunError, match=r"net\.bin: its checksum is wrong"):
        run(path, X)


def test_javas_serialization_is_named():
    with pytest.raises(GraphrunError, match="saveModel"):
        graphrun.load(b"\xac\xed\x00\x05sr\x00'com.intel.analytics.bigdl.nn.Sequential")


@given(st.integers(1, len(sample()) - 8))
def test_a_cut_file_is_refused(length):
    with pytest.raises(GraphrunError, match="cut short"):
        graphrun.load(sample()[:length], shapes=IMAGES, engine="numpy")


def test_a_damaged_file_gets_a_clear_error():
    check_mutants(sample(), strict=True, shapes={"input_0": (2, 1, 6, 6)})


def test_every_layer_has_a_case_against_bigdl():
    cases = Path(__file__).with_name("cases.txt").read_text()
    # The containers and parts that the cases build without naming them.
    implied = """Sequential StaticGraph DynamicGraph Input Cell tf.Const InternalRecurrent
        InternalTimeDistributed InternalCAddTable InternalCMulTable InternalERF InternalMax
        InternalMM InternalParameter InternalConstant"""
    assert [op for op in TABLE.functions if op not in cases + implied] == []
