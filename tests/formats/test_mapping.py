import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import external_data_helper, numpy_helper, parser, save_model

import graphrun
from graphrun.formats import read_program
from graphrun.formats.onnx import reader
from graphrun.formats.storage import files
from graphrun.formats.storage.mapping import mapped_file, release, resident
from graphrun.passes.optimize import optimized
from tests.formats.support import adding

SIZE = 100_000
X = {"x": np.zeros(SIZE, np.float32)}


def model_bytes(last):
    """Two of these differ in a single weight, which no sample of the file would find."""
    weight = np.arange(SIZE, dtype=np.float32)
    weight[-1] = last
    return adding(weight).SerializeToString()


@pytest.fixture
def path(tmp_path, monkeypatch):
    for module in (files, reader):
        monkeypatch.setattr(module, "MAP_FILES_FROM", 1)
    (tmp_path / "m.onnx").write_bytes(model_bytes(1))
    return tmp_path / "m.onnx"


def same_size(path):
    path.write_bytes(model_bytes(2))


def same_size_and_time(path):
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # A file system's clock is coarse.
        same_size(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_short(path):
    path.write_bytes(b"short")


def touched(path):
    os.utime(path, (1, 1))


def written_again(path):
    path.write_bytes(model_bytes(1))


def replaced(path):
    (other := path.with_name("other")).write_bytes(model_bytes(2))
    other.replace(path)


@pytest.mark.parametrize("change", [same_size, same_size_and_time, cut_short])
@pytest.mark.parametrize("read", [resident, lambda w: resident(w[::2]), release])
def test_no_way_to_read_a_weight_gives_the_new_files(path, change, read):
    weight = read_program(path).graph.constants["w"]
    mapped_file(weight).check_unchanged()
    change(path)
    with pytest.raises(graphrun.GraphrunError, match="written over"):
        read(weight)


@pytest.mark.parametrize("change", [same_size, cut_short])
def test_a_warm_model_goes_on_with_its_own_weights(path, engine, change):
    model = graphrun.load(path, engine=engine, threads=1)
    model.run(X)
    change(path)
    assert model.run(X)["y"][-1] == 1
    with pytest.raises(graphrun.GraphrunError, match="written over"):
        model.save(path.with_name("copy.onnx"))


@pytest.mark.parametrize("change", [touched, written_again, replaced, os.unlink])
def test_what_leaves_the_weights_as_they_were_does_no_harm(path, engine, change):
    model = graphrun.load(path, engine=engine, threads=1)
    change(path)
    assert model.run(X)["y"][-1] == 1
    model.save(path.with_name("copy.onnx"))
    assert model.run({"x": X["x"][:1]})["y"][-1] == 1


def test_reading_alone_does_not_go_through_the_file(path):
    assert mapped_file(read_program(path).graph.constants["w"]).checksum is None


def test_a_resident_copy_has_the_views_elements(path):
    weight = read_program(path).graph.constants["w"]
    for view in (
        weight,
        weight[7:],
        weight[::-3],
        weight.reshape(100, -1).T,
        weight[3:4].reshape(()),
    ):
        copy = resident(view)
        assert mapped_file(copy) is None
        np.testing.assert_array_equal(copy, view, strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_optimizing_leaves_the_weights_of_a_product_in_their_file(path):
    model = adding(np.arange(SIZE, dtype=np.float32))
    model.graph.node[0].op_type = "MatMul"
    path.write_bytes(model.SerializeToString())
    program = read_program(path)
    optimized(program.graph)
    maps = Path("/proc/self/smaps").read_text()
    assert re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", maps) == ["0"]


def test_a_new_shape_does_not_read_a_sparse_weight_from_a_file_that_was_written_over(path):
    proto, data = adding(ones := np.ones(SIZE, np.float32)), path.with_name("values")
    sparse = proto.graph.sparse_initializer.add(dims=[SIZE], values=proto.graph.initializer.pop())
    sparse.indices.CopyFrom(numpy_helper.from_array(np.arange(SIZE)))
    external_data_helper.set_external_data(sparse.values, data.name)
    sparse.values.ClearField("raw_data")
    data.write_bytes(ones.tobytes())
    path.write_bytes(proto.SerializeToString())
    model = graphrun.load(path, engine="compiled")
    assert model.run(X)["y"][-1] == 1
    data.write_bytes((2 * ones).tobytes())
    os.utime(data, (1, 1))  # A file system's clock is coarse.
    with pytest.raises(graphrun.GraphrunError, match="written over"):
        model.run({"x": X["x"][:1]})


def test_a_warm_model_goes_on_with_the_indices_that_pick_its_strings(path, engine):
    proto = parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 4]>
        pick (string[2] x) => (int64[1] y) {
            picked = Gather(x, at)
            lower = StringNormalizer<case_change_action = "LOWER">(picked)
            y = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [5, 6]>(lower)
        }""")
    proto.graph.initializer.append(numpy_helper.from_array(np.array([0]), "at"))
    save_model(proto, path, save_as_external_data=True, location="at", size_threshold=0)
    model, feeds = graphrun.load(path, engine=engine), {"x": np.array(["A", "B"])}
    assert model.run(feeds)["y"] == [5]
    path.with_name("at").write_bytes(np.array([1]).tobytes())
    assert model.run(feeds)["y"] == [5]
