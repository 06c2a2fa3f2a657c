import numpy as np
import pytest

import graphrun
from graphrun import GraphrunError
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.ir.dtypes import DTYPES, dtype_name
from graphrun.model import loaded
from tests.formats.support import graph_of, node, passing_through, tensor_type

TOKENS = tensor_type("int64", "batch_size", "tokens")
TEXT = graph_of(
    {
        "inputs": {
            "ids": TOKENS,
            "attentionMask": TOKENS,
            "input_lengths": tensor_type("int64", "batch_size"),
            "rate": tensor_type("int64"),
            "variance": tensor_type("float32", 50),
            "features": tensor_type("float32", None, None),
        },
        "constants": {
            "table": {"dtype": "float32", "data": [[1], [2], [3]]},
            "usual": {"dtype": "int64", "data": 16000},
        },
        "nodes": [
            node("Transpose", "ids", "turned"),
            node("Gather", "table turned", "vectors"),
            node("Equal", "rate usual", "is_usual"),
            node("Sqrt", "variance", "deviation"),
            node("MatMul", "features table", "scores"),
        ],
        "outputs": ["vectors"],
    }
)


def reshaping(size):
    return graphrun.load(
        {
            "inputs": {"x": tensor_type("float32", None)},
            "constants": {"shape": {"dtype": "int64", "data": [size]}},
            "nodes": [node("Reshape", "x shape", "y")],
            "outputs": ["y"],
        },
        engine="numpy",
    )


def test_values_suit_their_use():
    feeds = random_feeds(TEXT, dims={"batch": 8, "tokens": 20})
    assert set(feeds["ids"].flat) == {0, 1, 2}
    assert set(feeds["attentionMask"].flat) == {0, 1} and feeds["attentionMask"][:, :15].all()
    assert feeds["input_lengths"].tolist() == [20] * 8
    assert feeds["rate"] == 16000
    assert (feeds["variance"] > 0).all()
    assert feeds["features"].shape == (8, 3)


def test_given_inputs_decide_the_sizes_of_the_rest():
    feeds = random_feeds(TEXT, {"ids": [[0, 1, 2], [2, 1, 0]]})
    assert feeds["ids"].tolist() == [[0, 1, 2], [2, 1, 0]]
    assert feeds["attentionMask"].shape == (2, 3)
    assert feeds["input_lengths"].tolist() == [3, 3]


def test_the_seed_decides_the_values():
    first, again, other = (random_feeds(TEXT, seed=seed)["variance"] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("shape", [(), (0,), (2, "n")])
def test_every_type_can_be_made(shape):
    tensors = {dtype_name(dtype): tensor_type(dtype_name(dtype), *shape) for dtype in DTYPES}
    floats = tensors["float32"]
    table = {"map": {"key": "string", "value": floats}}
    graph = graph_of(passing_through(**tensors, list={"sequence": floats}, table=table))
    feeds = random_feeds(graph, dims={"n": 3} if "n" in shape else {})
    assert [feeds[dtype_name(dtype)].dtype for dtype in DTYPES] == list(DTYPES)
    assert feeds["list"][0].ndim == len(shape) and feeds["table"]


def test_sizes_are_tried_until_the_model_runs():
    model = reshaping(512)
    assert random_feeds(loaded(model).graph, trial=model.run)["x"].shape == (512,)
    model = reshaping(77)
    with pytest.raises(GraphrunError, match="--dim x:0=N"):
        random_feeds(loaded(model).graph, trial=model.run)
    assert random_feeds(loaded(model).graph, dims={"x:0": 77}, trial=model.run)["x"].shape == (77,)


@pytest.mark.parametrize(
    ("dims", "message"), [({"token": 2}, "Did you mean 'tokens'"), ({"tokens": 10**13}, "memory")]
)
def test_bad_sizes_are_refused(dims, message):
    with pytest.raises(GraphrunError, match=message):
        random_feeds(TEXT, dims=dims)
