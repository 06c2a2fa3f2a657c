import io
import json
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper

from graphrun import GraphrunError, Limits
from graphrun.formats.inputs.output_files import OUTPUT_SUFFIXES, write_values
from graphrun.formats.inputs.sources import read_sources
from graphrun.formats.inputs.tensor_files import read_value, read_values
from graphrun.ir import TensorType
from graphrun.ir.dtypes import DTYPES, dtype_name
from tests.formats.support import (
    assert_same,
    graph_of,
    passing_through,
    sample,
    saved,
    tensor_type,
)

FLOATS = {"dtype": "float32"}
TWO = graph_of(passing_through(a=tensor_type("float32", 2), b=tensor_type("int64")))


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_every_dtype_comes_back(tmp_path, suffix):
    for dtype in DTYPES:
        array, path = sample(dtype), tmp_path / f"{dtype_name(dtype)}{suffix}"
        if suffix in (".csv", ".parquet") and dtype.kind == "c":
            with pytest.raises(GraphrunError, match="cannot hold"):
                write_values(path, {"x": array})
            assert not path.exists()
        else:
            write_values(path, {"x": array.T})
            assert_same(read_value(path, TensorType(dtype, (3, 2))), array.T)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".json", ".npy", ".pb"])
@pytest.mark.parametrize("array", [np.array(np.nan), np.zeros((0, 3)), np.array([-np.inf, -0.0])])
def test_scalars_empties_and_infinities_come_back(tmp_path, suffix, array):
    write_values(tmp_path / f"t{suffix}", {"../x": array})
    assert_same(read_value(tmp_path / f"t{suffix}", TensorType(array.dtype), "../x"), array)


def test_safetensors_agrees_with_its_library(tmp_path):
    arrays = {dtype.name: sample(dtype) for dtype in DTYPES if dtype.isbuiltin == 1}
    del arrays["object"], arrays["complex128"]
    write_values(tmp_path / "ours.safetensors", arrays)
    safetensors.numpy.save_file(arrays, tmp_path / "theirs.safetensors")
    for name, array in safetensors.numpy.load_file(tmp_path / "ours.safetensors").items():
        assert_same(array, arrays[name])
        assert_same(read_value(tmp_path / "theirs.safetensors", None, name), array)
    write_values(tmp_path / "all.safetensors", {d.name: sample(d) for d in DTYPES})
    assert len(safetensors.deserialize((tmp_path / "all.safetensors").read_bytes())) == len(DTYPES)


@pytest.mark.parametrize("suffix", [".json", ".pb"])
@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ({"sequence": FLOATS}, [np.ones(1, np.float32), np.zeros((), np.float32)]),
        ({"sequence": FLOATS}, []),
        ({"sequence": {"map": {"key": "int64", "value": FLOATS}}}, [{3: 0.5, 4: 1.0}]),
        ({"map": {"key": "string", "value": FLOATS}}, {"x": 0.5}),
        ({"optional": FLOATS}, None),
        ({"optional": {"sequence": FLOATS}}, [np.ones(1, np.float32)]),
    ],
)
def test_sequences_maps_and_optionals_come_back(tmp_path, suffix, declared, value):
    graph = graph_of(passing_through(x=declared))
    write_values(tmp_path / f"v{suffix}", {"x": value}, graph.types)
    assert read_values(tmp_path / f"v{suffix}", graph) == {"x": value}


def test_every_form_of_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez_compressed("lr=0.1.npz", a=[1, 2], b=3)
    np.save("a.npy", np.array([1, 2], ">f8"))
    saved(tmp_path / "all.json", {"a": {"dtype": "float64", "data": [1, 2]}, "b": 3})
    saved(tmp_path / "a.csv", "1\n2\n")
    (tmp_path / "set").mkdir()
    onnx.save_tensor(numpy_helper.from_array(np.array([1.0, 2])), "set/input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(np.array(3), "b"), "set/input_1.pb")
    np.savez("other.npz", a=[9, 9], b=3)
    for sources in (
        ["lr=0.1.npz"],
        ["all.json"],
        ["set"],
        ["a=a.npy", "b=3"],
        ["a=a.csv", "set/input_1.pb"],
        ["a=all.json", "b=lr=0.1.npz"],
        ['{"a": [1, 2], "b": 3}'],
        ["a=[1,2]", "other.npz"],
    ):
        feeds = read_sources(sources, TWO)
        assert_same(feeds["a"], np.array([1, 2], np.float32))
        assert_same(feeds["b"], np.array(3))
    for sources, message in (
        (["a.npy"], "NAME=FILE"),
        (["aa=a.npy"], "Did you mean 'a'"),
        (["b=1", "b=2"], "given twice"),
        (["a=1,2"], "in brackets"),
        (["a=[1,2"], "input 'a': line 1"),
        (["a=b.npy"], "b.npy: there is no such file"),
    ):
        with pytest.raises(GraphrunError, match=message):
            read_sources(sources, TWO)


def test_a_folder_has_a_file_for_each_input(tmp_path, caplog):
    graph = graph_of(
        passing_through(**{"in/a:0": tensor_type("float32", 2), "b": tensor_type("int16", "n", 2)})
    )
    np.save(tmp_path / "in_a_0.npy", [1, 2])
    np.save(tmp_path / "labels.npy", [1])
    (tmp_path / "B.raw").write_bytes(b"\x1f\x8b\x08\0\1\0\2\0")  # It starts like an archive.
    feeds = read_values(tmp_path, graph)
    assert_same(feeds["in/a:0"], np.float32([1, 2]))
    assert_same(feeds["b"], np.int16([[-29921, 8], [1, 2]]))
    assert "skipped 'labels.npy'" in caplog.text
    with pytest.raises(GraphrunError, match="graphrun batch"):
        read_values(tmp_path, graph_of(passing_through(x=FLOATS)))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2,), "takes 8 bytes"),
        (("n", 2), "multiple of 8"),
        (("n", "m"), "--shape"),
        (None, "--shape"),
    ],
)
def test_a_raw_file_must_fill_a_known_shape(tmp_path, shape, message):
    (tmp_path / "x.raw").write_bytes(bytes(12))
    with pytest.raises(GraphrunError, match=message):
        read_value(tmp_path / "x.raw", TensorType(np.dtype(np.float32), shape))


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        stream, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


def test_a_small_file_cannot_unpack_to_a_huge_one(tmp_path):
    (tmp_path / "claim.npy").write_bytes(npy_header((10**12,)))
    with zipfile.ZipFile(tmp_path / "claim.npz", "w") as archive:
        archive.writestr("a.npy", npy_header((10**12,)))
    np.savez_compressed(tmp_path / "zeros.npz", *[np.zeros(10**5)] * 20)
    for name in ("claim.npy", "claim.npz", "zeros.npz"):
        with Limits(max_memory=10**6).enforced(), pytest.raises(GraphrunError, match="memory"):
            read_value(tmp_path / name, None, "a")


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", a=np.array([{}], object))
    with pytest.raises(GraphrunError, match="pickled"):
        read_values(tmp_path / "objects.npz", TWO)


def test_names_choose_no_path(tmp_path):
    write_values(f"{tmp_path}/out/", {"../escape": np.ones(1), "/abs": np.ones(1)})
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "out",
        "output_0.pb",
        "output_1.pb",
    ]


def test_json_outputs_are_plain_json(tmp_path):
    write_values(tmp_path / "o.json", {"y": np.array([[0.1, np.nan]], np.float32)})
    assert json.loads((tmp_path / "o.json").read_text()) == {"y": [[0.1, "NaN"]]}
