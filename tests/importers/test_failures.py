"""A fault of our own is never called damage, and damage is never called our fault."""

import json

import pytest

import graphrun
from graphrun.formats.failures import InternalError
from tests.formats.test_athena import exported, node
from tests.importers.bigdl.test_bigdl import sample as bigdl_sample
from tests.importers.samediff.files import sample
from tests.importers.tflite.test_models import network

ATHENA = json.dumps(exported([node("Relu", "x", "y")], {"x": [1]}, [1])).encode()
FILES = {"tflite": network(), "samediff": sample(), "bigdl": bigdl_sample(), "athena": ATHENA}


@pytest.mark.parametrize("kind", [AttributeError, IndexError, KeyError, TypeError, ValueError])
@pytest.mark.parametrize(
    ("system", "function"),
    [
        ("tflite", "importers.tflite.reader.read_tensor"),
        ("tflite", "importers.tflite.ops.layers.channels_first"),
        ("samediff", "importers.samediff.reader._array"),
        ("bigdl", "importers.bigdl.reader.name_of"),
        ("athena", "formats.athena._link_message_passing"),
    ],
)
def test_our_own_exception_is_an_internal_error(system, function, kind, monkeypatch):
    def faulty(*_):
        raise kind("oops")

    monkeypatch.setattr(f"graphrun.{function}", faulty)
    with pytest.raises(
        InternalError, match=rf"in graphrun\.\S+ at line \d+ \({kind.__name__}"
    ) as e:
        graphrun.load(FILES[system])
    assert "damaged" not in str(e.value)


@pytest.mark.parametrize("system", ["tflite", "samediff", "bigdl"])
def test_a_file_that_is_cut_short_is_called_so(system):
    data = FILES[system]
    for tenths in range(3, 10):
        with pytest.raises(graphrun.GraphrunError, match="cut short"):
            graphrun.load(data[: len(data) * tenths // 10])
