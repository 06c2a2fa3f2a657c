"""Programs on disk: used when they fit, and never when they do not."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphrun
from graphrun.compiler import lowering
from graphrun.compiler.program import store
from graphrun.formats.onnx import reader
from graphrun.formats.storage import files
from graphrun.ir import dtypes
from graphrun.kernels import loader
from tests.compiler.support import assert_close, blocks, models, node, noise

rng = np.random.default_rng(0)
FEEDS = {"x": noise(rng, 3, 40)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache. The kernels that this process has loaded stay with it."""
    monkeypatch.setenv("GRAPHRUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    made, block = [], lowering.Compiler.block
    monkeypatch.setattr(lowering.Compiler, "block", lambda *a: made.append(1) or block(*a))
    return made


def network(weights, alpha=0.5, **options):
    nodes = [node("MatMul", "x w", "a"), node("LeakyRelu", "a", alpha=alpha)]
    return models(nodes, ["x"], {"w": weights}, **options)


def is_right(pair):
    assert_close(pair[0].run(FEEDS)["y"], pair[1].run(FEEDS)["y"])
    return True


def test_a_program_is_plain_data_and_comes_back_equal(folder, compilations):
    weights = noise(rng, 40, 40)
    first, second = network(weights), network(weights.copy(), threads=3)
    assert is_right(first) and is_right(second)
    assert len(compilations) == 1
    assert blocks(second[0], FEEDS) == blocks(first[0], FEEDS)


@pytest.mark.parametrize("change", ["weight", "attribute", "cpu", "code"])
def test_a_program_is_not_used_if_anything_differs(folder, compilations, monkeypatch, change):
    weights = noise(rng, 40, 40)
    assert is_right(network(weights))
    other = weights.copy()
    other[7, 7] += change == "weight"
    if change == "cpu":
        narrower = graphrun.compiler.target_cpu()._replace(byte_products=False, lanes=4)
        monkeypatch.setattr(graphrun.compiler, "target_cpu", lambda: narrower)
    if change == "code":
        monkeypatch.setattr(store, "_PACKAGES", store._PACKAGES[1:])
    assert is_right(network(other, 0.25 if change == "attribute" else 0.5))
    assert len(compilations) == 2


@pytest.mark.parametrize("harm", ["cut", "flipped", "swapped", "no kernels"])
def test_a_damaged_program_is_made_again(folder, compilations, monkeypatch, harm):
    weights = noise(rng, 40, 40)
    assert is_right(network(weights)) and is_right(network(-weights))
    entries = {path: path.read_bytes() for path in folder.iterdir()}
    for (path, data), other in zip(entries.items(), [*[*entries.values()][1:], b""], strict=True):
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.write_bytes({"cut": data[:-9], "flipped": flipped, "swapped": other}.get(harm, data))
    if harm == "no kernels":
        with monkeypatch.context() as patch:
            patch.setattr(loader, "address", lambda _: None)
            assert all(store.load(path.stem) == [] for path in entries if b"Block" in entries[path])
    else:
        assert is_right(network(weights))
        assert len(compilations) == 3


@pytest.mark.parametrize("mapped_from", [0, 1 << 30])
def test_a_file_that_is_written_over_is_read_again(tmp_path, folder, monkeypatch, mapped_from):
    monkeypatch.setattr(files, "MAP_FILES_FROM", mapped_from)
    path, results = tmp_path / "model.onnx", []
    for weights in (noise(rng, 40, 40), noise(rng, 40, 40)):
        write(path, weights)
        os.utime(path, (1, 1))
        results = [graphrun.load(path, engine="compiled").run(FEEDS)["y"] for _ in range(2)]
        for result in results:
            assert_close(result, FEEDS["x"] @ weights)


@pytest.mark.parametrize("mapped_from", [0, 1 << 30])
def test_external_data_is_found_and_checked_at_each_load(
    tmp_path, folder, monkeypatch, mapped_from
):
    def save(weights):
        write(path, weights)
        data.unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=data.name)

    monkeypatch.setattr(files, "MAP_FILES_FROM", mapped_from)
    (tmp_path / "model").mkdir()
    path, data = tmp_path / "model/model.onnx", tmp_path / "model/weights"
    for weights in (noise(rng, 40, 40), noise(rng, 40, 40)):
        save(weights)
        assert_close(graphrun.load(path, engine="compiled").run(FEEDS)["y"], FEEDS["x"] @ weights)
        with monkeypatch.context() as patch:
            patch.setattr(reader, "read_binary", None)
            warm = graphrun.load(path, engine="compiled")
        assert_close(warm.run(FEEDS)["y"], FEEDS["x"] @ weights)
    data.rename(outside := tmp_path / "weights")
    with pytest.raises(graphrun.GraphrunError, match=r"'w'.*'weights' is missing"):
        graphrun.load(path)
    data.symlink_to(outside)
    with pytest.raises(graphrun.GraphrunError, match="outside the model's folder"):
        graphrun.load(path)


def write(path, weights, body="y = MatMul(x, w)"):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[n, 40] x) => (float[n, 40] y) '
        f"{{ {body} }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)


SESSION = "InferenceSession(PATH); s.get_inputs(); assert s.get_outputs()[0].shape == ['n', 40]"


@pytest.mark.parametrize("start", ["load(PATH).run(x)", f"{SESSION}; s.run(None, x)"])
def test_a_warm_start_needs_no_llvm_and_no_onnx(tmp_path, start):
    write(path := tmp_path / "model.onnx", noise(rng, 40, 40), "v = Abs(w) y = MatMul(x, v)")
    slow = ["hashlib", "llvmlite.binding", "ml_dtypes", "onnx"]
    script = (
        "import sys, numpy, graphrun; x = {'x': numpy.ones((3, 40), 'f4')};"
        f"s = graphrun.{start.replace('PATH', repr(str(path)))};"
        f"print(*sorted({slow} & sys.modules.keys()))"
    )
    environment = {**os.environ, "GRAPHRUN_ENGINE": "compiled"}
    seen = [subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in "12"]
    assert b"llvmlite.binding ml_dtypes onnx" in seen[0] and seen[1].split() == []


def test_a_folded_node_s_result_is_kept_for_its_own_model_and_inputs(folder, monkeypatch):
    def pair(weights):
        nodes = [node("Abs", "v", "a"), node("Abs", "w", "b"), node("MatMul", "x a", "c")]
        return models([*nodes, node("MatMul", "c b")], ["x"], {"v": weights, "w": weights + 1})

    weights = noise(rng, 40, 40)
    assert is_right(pair(weights)) and is_right(pair(2 * weights))
    expected = pair(weights)[1].run(FEEDS)["y"]
    monkeypatch.setattr(graphrun.ops, "BoundOp", None)
    assert_close(pair(weights)[0].run(FEEDS)["y"], expected)


def test_the_dtypes_are_those_of_the_installed_onnx():
    for code in set(onnx.TensorProto.DataType.values()) - {0}:
        assert dtypes.dtype_of_code(code) == onnx.helper.tensor_dtype_to_np_dtype(code)
        name = onnx.TensorProto.DataType.Name(code).lower()
        assert dtypes.schema_name(dtypes.dtype_of_code(code)) == name
