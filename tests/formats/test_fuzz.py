"""Damaged files end in a result or a GraphrunError. FUZZ_ROUNDS sets how many each reader gets."""

import itertools
import json
import os
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from graphrun import GraphrunError, Limits
from graphrun.cli import main
from graphrun.formats import read_program, write_program
from graphrun.formats.inputs.output_files import write_values
from graphrun.formats.inputs.sources import read_sources
from graphrun.formats.inputs.tensor_files import read_values
from graphrun.formats.onnx.wire import parse_without_weights
from graphrun.formats.storage.json_text import parse_json
from graphrun.ops.lookup import KnownOps
from tests.formats.support import adding, graph_of, node, passing_through, rich_model, tensor_type

# Protobuf's text parser warns of the bad escapes that it meets.
pytestmark = pytest.mark.filterwarnings("ignore:invalid .*escape:DeprecationWarning")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))
LIMITS = Limits(max_memory=50_000_000)
FLOATS = {"dtype": "float32"}
MATRIX = graph_of(passing_through(x=tensor_type("float32", "n", 2)))
NESTED = graph_of(passing_through(x={"sequence": {"map": {"key": "int64", "value": FLOATS}}}))
ODD_VALUES = [None, True, -1, 0, 2**31, 2**64, 10**400, 1.5, "", "x", "NaN", "int4", "string"]
ODD_VALUES += ["complex64", "tensors", [], [[]], [-1, None], [0, 2**62], {}, {"ref": "alpha"}]

RUNNABLE = {
    "inputs": {"ids": tensor_type("int64", "batch", "n"), "x": tensor_type("float32", 1, None, 3)},
    "constants": {
        "table": {"dtype": "float32", "data": [[1, 2], [3, 4]]},
        "kernel": {"dtype": "float32", "shape": [1, 1, 2], "data": [1, 2]},
    },
    "nodes": [
        node("Gather", "table ids", "vectors", axis=0),
        node("Conv", "x kernel", "maps", group=1, strides=[1]),
        node("MatMul", "vectors table", "mixed"),
        node("Einsum", "mixed maps", "y", equation="abc,dec->ab"),
        node("MaxPool", "maps", "z", kernel_shape=[2]),
    ],
    "outputs": ["y", "z"],
}

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at, other = rng.randrange(len(data) or 1), rng.randrange(len(data) or 1)
        size = rng.choice((0, 1, 1, 1, 8, len(data) * (rng.random() < 0.1)))
        new = (rng.randbytes(1), rng.randbytes(1), b"", b"\xff" * 9, b"9" * 12, data[other:][:size])
        data[at : at + size] = rng.choice(new)
    return bytes(data)


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def mutated_json(data, rng):
    document = json.loads(data)
    parts = list(containers(document))
    part = rng.choice(parts)
    key = rng.choice(list(part) if isinstance(part, dict) else range(len(part)))
    if rng.random() < 0.15:
        del part[key]
    else:
        part[key] = json.loads(json.dumps(rng.choice(ODD_VALUES if rng.random() < 0.8 else parts)))
    return json.dumps(document).encode()


def small_model():
    model = rich_model()
    del model.graph.initializer[0]
    next(a for a in model.graph.node[2].attribute if a.name == "long").ints[:] = [1]
    return model


def model_file(kind, folder):
    if kind == "graph.json":
        write_program(read_program(rich_model()), folder / kind)
        return (folder / kind).read_bytes()
    return {
        "m.onnx": small_model().SerializeToString(),
        "proto.json": json_format.MessageToJson(small_model()).encode(),
        "m.textproto": text_format.MessageToString(small_model()).encode(),
        "m.onnxtxt": onnx.printer.to_text(adding(np.ones(2, np.float32))).encode(),
    }[kind]


def mutants(data, kind):
    rng = random.Random(f"{SEED} {kind}")
    for _ in range(ROUNDS):
        by_structure = kind.endswith(".json") and rng.random() < 0.7
        yield (mutated_json if by_structure else mutated_bytes)(data, rng)


@pytest.mark.parametrize("kind", ["m.onnx", "graph.json", "proto.json", "m.textproto", "m.onnxtxt"])
def test_damaged_models(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    refused = 0
    for at, data in enumerate(mutants(model_file(kind, tmp_path), kind)):
        (tmp_path / kind).write_bytes(data)
        try:
            with LIMITS.enforced():
                program = read_program(tmp_path / kind, KnownOps(strict=at % 4 == 0))
                write_program(program, tmp_path / ("out.json", "out.onnx")[at % 2])
        except GraphrunError:
            refused += 1
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize(
    "kind", ["t.npy", "t.npz", "t.safetensors", "t.pb", "t.json", "t.csv", "maps.pb", "maps.json"]
)
def test_damaged_tensor_files(tmp_path, kind):
    graph = NESTED if kind.startswith("maps") else MATRIX
    value = [{1: 0.5, 2: 1.5}] * 2 if graph is NESTED else np.ones((3, 2), np.float32) / 3
    write_values(path := tmp_path / kind, {"x": value})
    refused = 0
    for data in mutants(path.read_bytes(), kind):
        path.write_bytes(data)
        try:
            with LIMITS.enforced():
                read_values(path, graph)
        except GraphrunError:
            refused += 1
    assert 0 < refused < ROUNDS


def test_commands_on_damaged_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_program(read_program(RUNNABLE, KnownOps()), "m.onnx")
    files = {"m.json": json.dumps(RUNNABLE).encode(), "m.onnx": Path("m.onnx").read_bytes()}
    limits = ["--max-memory", "50MB", "--timeout", "10"]
    commands = [["inspect"], ["inspect", "--dot"], ["run", "--random", "--engine", "numpy"]]
    statuses = set()
    for name, original in files.items():
        for command, data in zip(itertools.cycle(commands), mutants(original, name)):
            Path(name).write_bytes(data)
            result = CliRunner().invoke(main, [*command, name, *limits], catch_exceptions=False)
            statuses.add(result.exit_code)
    assert statuses == {0, 2}


def test_cutting_weights_out_agrees_with_protobuf():
    for data in mutants(adding(np.ones(3, np.float32)).SerializeToString(), "wire"):
        with suppress(DecodeError):
            model, weights = parse_without_weights(memoryview(data))
            whole = onnx.ModelProto.FromString(data)
            assert model.graph.node == whole.graph.node
            assert [bytes(w or b"") for w in weights] == [
                t.raw_data for t in whole.graph.initializer
            ]


@given(json_values, st.sampled_from([None, 1]))
def test_comments_and_trailing_commas_change_nothing(value, indent):
    text = json.dumps(value, indent=indent).replace("Infinity", "1")
    assert parse_json(f'/* " */ [{text}, // ,]\n]') == [json.loads(text)]


@given(json_values.map(json.dumps) | st.text(), st.sampled_from([MATRIX, NESTED]))
def test_any_typed_input_is_read_or_refused(text, graph):
    with suppress(GraphrunError):
        assert list(read_sources([f"x={text}"], graph)) == ["x"]
