import copy
import pickle

import numpy as np
import pytest

import graphrun
from graphrun.formats.onnx import reader as onnx_reader
from graphrun.formats.storage import files
from graphrun.ir.pickling import PackedProgram
from graphrun.model import loaded
from tests.formats.support import node, tensor_type

GRAPH = {
    "inputs": {"x": tensor_type("float32", 2)},
    "constants": {
        "w": {"dtype": "float32", "data": [[1, 2]] * 4096},
        "small": {"dtype": "bfloat16", "data": [1.5]},
        "words": {"dtype": "string", "data": ["a"]},
    },
    "nodes": [node("MatMul", "w x", "y")],
    "outputs": ["y", "small", "words"],
}
FEEDS = {"x": [1, 10]}


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    graphrun.load(GRAPH).save(tmp_path / "m.onnx")
    for module in (files, onnx_reader):
        monkeypatch.setattr(module, "MAP_FILES_FROM", 1)
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    "copied",
    [copy.deepcopy, *(lambda m, p=p: pickle.loads(pickle.dumps(m, p)) for p in (2, 4, 5))],
)
def test_a_copy_runs_without_the_file(mapped, engine, copied):
    model = graphrun.load(mapped, engine=engine, threads=1, limits=graphrun.Limits(timeout=99))
    expected = model.run(FEEDS)
    twin = copied(model)
    assert loaded(model).files and not loaded(twin).files and not twin._engine._engines
    mapped.write_bytes(bytes(mapped.stat().st_size))
    np.testing.assert_equal(twin.run(FEEDS), expected)
    assert (twin.engine, twin.threads, twin.limits) == (engine, 1, model.limits)
    assert not any(weight.flags.writeable for weight in loaded(twin).graph.constants.values())
    assert twin.inputs["x"].dtype is model.inputs["x"].dtype


def test_weights_that_were_written_over_are_not_pickled(mapped):
    model = graphrun.load(mapped)
    mapped.write_bytes(bytes(mapped.stat().st_size + 1))
    with pytest.raises(graphrun.GraphrunError, match="written over"):
        pickle.dumps(model)


def test_what_a_graph_has_cached_is_left_out():
    program = loaded(graphrun.load(GRAPH)).program
    before = PackedProgram.of(program).structure
    assert program.graph.consumers
    assert PackedProgram.of(program).structure == before


@pytest.mark.parametrize("rank", [33, 64])
def test_strings_may_have_more_axes_than_numpy_pickles(rank):
    shape = [1] * (rank - 2) + [2, 1]
    words = {"dtype": "string", "shape": shape, "data": ["a", "b"]}
    model = graphrun.load(
        GRAPH | {"constants": GRAPH["constants"] | {"words": words}}, engine="numpy"
    )
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        result = twin.run(FEEDS)["words"]
        assert (list(result.shape), result.ravel().tolist()) == (shape, ["a", "b"])
