"""A compiled library, from C."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import graphrun
from tests.library.support import LEVEL, built, checked_output, imported

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's tools")


def test_the_example_prints_what_python_gets_and_leaks_nothing(lookup, tmp_path):
    scores, ones = checked_output(lookup, lookup / "example.c", tmp_path).splitlines()
    shape, numbers = re.fullmatch(r"scores \[(.+)\]: (.+) \.\.\.", scores).groups()
    batch, length, _ = map(int, shape.split(","))
    zeros = {"ids": np.zeros((batch, length), int), "bias": np.zeros((batch, 1, 48)), "count": [1]}
    expected = imported(lookup).load().run(zeros)["scores"].ravel()[:10]
    np.testing.assert_allclose([float(x) for x in numbers.split()], expected, 1e-4)
    assert re.fullmatch(r"ones \[\d, \d\]:( 1)+", ones)


def test_each_misuse_is_a_code_and_a_message_and_threads_share_a_model(lookup, tmp_path):
    printed = checked_output(lookup, Path(__file__).with_name("client.c"), tmp_path)
    reports = dict(line.split(": ", 1) for line in printed.splitlines())
    expected = {
        "no file": "3 cannot read the weights 'absent.weights': No such file",
        "a folder": "3 cannot read the weights '.': It is not a file",
        "threads": "1 threads must be from 0 to 4096, not -1",
        "no model": "1 the model is NULL",
        "dtype": r"4 input 'bias': it must be float32\[batch, 1, 48\], but it is float64\[1, 1, 48",
        "rank": r"4 input 'bias': .* float32\[1, 1, 48, 0, 0, 0, 0, 0, \.\.\.\]",
        "size": r"4 input 'bias': .* float32\[1, 1, 47\]",
        "negative": r"4 input 'ids': it must be int64\[batch, length=0..300\], .*\[1, -1\]",
        "batches": r"4 .* 'ids' int64\[1, 40\], 'bias' float32\[2, 1, 48\]",
        "no data": "4 input 'ids': its data is NULL",
        "unaligned": "4 input 'ids': its data is not aligned",
        "index": "5 .*'rows'.*30000",
        "memory": r"6 there is no memory left for \d{16} bytes",
    }
    assert reports.keys() == expected.keys()
    assert {x: reports[x] for x in expected if not re.match(expected[x], reports[x])} == {}


def test_it_needs_only_the_c_library_and_has_no_writable_code(lookup):
    def read(*options):
        return subprocess.check_output(
            ["readelf", "-W", *options, lookup / "liblookup.so"], text=True
        )

    needed = re.findall(r"\(NEEDED\).*\[(\w+)", read("-d"))
    assert "libc" in needed and set(needed) <= {"libc", "libpthread", "libdl", "ld"}
    assert "GNU_STACK" in read("-l") and "RWE" not in read("-l") and "TEXTREL" not in read("-d")
    symbols = [line.split() for line in read("--dyn-syms").splitlines()]
    exported = [each[7] for each in symbols if "GLOBAL" in each and each[6] != "UND"]
    assert "lookup_run" in exported and all(name.startswith("lookup_") for name in exported)


def test_names_from_the_model_stay_text(tmp_path):
    source, result = 'a*/ #error "x" /* \\', "%s%n\n??/\x01é\"''' {{ 1 }}"
    size = "*/ #error ??/"
    values = [helper.make_tensor_value_info(x, TensorProto.INT64, [size]) for x in (source, result)]
    table = helper.make_tensor("table", TensorProto.INT64, [10], range(10))
    node = helper.make_node("Gather", ["table", source], [result], name="%s\x01\x02\x03")
    graph = helper.make_graph([node], "g", values[:1], values[1:], [table])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    graphrun.compile(proto, folder := tmp_path / "2 odd-names", cpu=LEVEL)

    program = built(folder, folder / "example.c", tmp_path / "example", "-std=c99")
    assert subprocess.check_output([program], encoding="utf-8").startswith(f"{result} [")
    library = imported(folder)
    model = library.load()
    assert model.inputs[source].shape == (size,) and list(model.run({source: [1]})) == [result]
    with pytest.raises(library.Error, match=r"%s.*\b77\b"):
        model.run({source: [77]})
