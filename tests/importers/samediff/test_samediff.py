"""SameDiff's container, and what becomes of a whole graph."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import graphrun
from graphrun import GraphrunError
from tests.importers.mutation import check_mutants
from tests.importers.samediff.files import CODES, node, sample, saved

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ROWS = {"x": ("f", [2, 3])}


def run(data, **feeds):
    return graphrun.load(data, engine="numpy").run(feeds)


@given(
    arrays(st.sampled_from(sorted(CODES)), array_shapes(min_dims=0, min_side=0)),
    st.sampled_from("cf"),
    st.sampled_from("<>"),
)
def test_an_array_is_read_in_any_order(array, order, byte_order):
    data = saved([node("identity", "a")], {}, {"a": array}, order=order, byte_order=byte_order)
    np.testing.assert_array_equal(run(data)["y"], array, strict=True)


def test_a_training_graph_gives_its_predictions(tmp_path, engine):
    (path := tmp_path / "model.zip").write_bytes(sample())
    model = graphrun.load(path, engine=engine)
    assert (list(model.inputs), list(model.outputs)) == (["in"], ["out"])
    np.testing.assert_allclose(model.run({"in": np.ones((5, 1, 4, 4), "f")})["out"].sum(1), 1, 1e-6)
    exported = model.to_onnx().graph
    assert {"conv", "relu", "scores", "out"} <= {node.name for node in exported.node}
    assert exported.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert list(graphrun.load(path, outputs=["relu"]).outputs) == ["relu"]


def test_a_loss_that_is_spelt_out_is_found_by_its_label():
    nodes = [node("tanh", "x"), node("subtract", "y t", "miss"), node("square", "miss", "cost")]
    data = saved(nodes, ROWS | {"t": ROWS["x"]}, labels=["t"])
    assert list(run(data, x=X)) == ["y"]
    cost = graphrun.load(data, outputs=["cost"]).run({"x": X * 0, "t": X})["cost"]
    np.testing.assert_array_equal(cost, X * X)


def test_unknown_ops_are_listed_together():
    nodes = [node("svd", "x again", "a"), node("svd", "a", "b"), node("tanh", "b")]
    nodes.append(node("next_iteration", "b", "again"))
    with pytest.raises(GraphrunError, match=r"'next_iteration' .*'svd' \(2 nodes, first 'a'"):
        graphrun.load(saved(nodes, ROWS))


def test_a_tensor_array_is_read_at_an_index_that_is_fed():
    nodes = [
        node("tensorarrayv3", "two", "list start"),
        node("tensorarrayscatterv3", "list every x start", "flow"),
        node("read_list", "list at flow"),
    ]
    data = saved(nodes, ROWS | {"at": ("i4", [])}, {"two": 2, "every": [-1]})
    np.testing.assert_array_equal(run(data, x=X, at=np.int32(1))["y"], X[1])


def test_an_sdz_says_how_to_save_a_flatbuffer():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("model.shard0-of-1.sdnb", b"SDNB")
    with pytest.raises(GraphrunError, match=r"\.sdz.*asFlatFile"):
        graphrun.load(data.getvalue())


@given(st.integers(1, len(sample()) - 8))
def test_a_cut_file_is_refused(length):
    with pytest.raises(GraphrunError, match="cut short"):
        graphrun.load(sample()[:length], engine="numpy")


def test_a_damaged_file_gets_a_clear_error():
    check_mutants(sample(), strict=True)
