"""Everything in models/ runs, and exports to a model that gives the same in onnxruntime."""

from pathlib import Path

import numpy as np
import pytest

import graphrun
from graphrun.formats.inputs.random_feeds import random_feeds
from graphrun.formats.inputs.tensor_files import read_values
from graphrun.model import loaded
from tests.export.support import assert_all_close, in_onnxruntime

MODELS = Path(__file__).parents[1] / "models"
PATHS = sorted(
    p for p in MODELS.rglob("*") if p.suffix in (".json", ".onnx") and "inputs" not in p.name
)


def feeds_for(path, model):
    file = path.with_suffix(".inputs.json")
    return (
        read_values(file, loaded(model).graph)
        if file.exists()
        else random_feeds(loaded(model).graph, {})
    )


def run(name):
    model = graphrun.load(path := MODELS / name)
    feeds = feeds_for(path, model)
    return feeds, model.run(feeds)


@pytest.mark.parametrize("options", [{}, {"opset": 13}, {"optimize": True}], ids=str)
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_it_runs_and_exports(path, options, engine):
    model = graphrun.load(path, engine=engine)
    feeds = feeds_for(path, model)
    exported = in_onnxruntime(model.to_onnx(**options), feeds)
    assert_all_close(exported, model.run(feeds).values(), rtol=1e-4, atol=1e-4)


def test_each_token_attends_to_itself_and_the_two_before():
    feeds, outputs = run("windowed_attention.json")
    tokens = feeds["tokens"][0]
    for at, token in enumerate(tokens):
        near = tokens[max(0, at - 2) : at + 1]
        weights = np.exp(near @ token / 2)
        expected = token + weights @ near / weights.sum()
        np.testing.assert_allclose(outputs["y"][0, at], expected, atol=1e-5)


def test_the_maxout_layer_gives_the_manhattan_distance():
    assert run("maxout.json")[1]["distance"].tolist() == [7, 2.5, 0]


def test_dropblock_drops_one_block_from_every_channel_and_keeps_the_mean():
    feeds, outputs = run("dropblock.json")
    expected = feeds["x"] * 16 / 12
    expected[..., :2, :2] = 0
    np.testing.assert_allclose(outputs["y"], expected, rtol=1e-6)
