"""Files that are unusual, damaged or of another kind."""

import json
import sys
import zipfile
from collections import Counter

import numpy as np
import pytest

import graphrun
from tests.importers.checks import compare
from tests.importers.mutation import check_mutants, outcome
from tests.importers.pytorch.files import (
    BY_NAME,
    GRAPH,
    WEIGHTS,
    edited,
    members,
    node_of,
    zipped,
)

NETWORK = BY_NAME["network"]
FILES = members(NETWORK.model)


def refused(data, message):
    with pytest.raises(graphrun.GraphrunError, match=message):
        graphrun.load(data)


def test_a_file_that_was_zipped_again_still_reads():
    data = zipped(dict(sorted(FILES.items(), reverse=True)), "other/", zipfile.ZIP_DEFLATED)
    compare(NETWORK, graphrun.load(data, engine="numpy").run)


def test_no_trace_guard_or_size_is_evaluated_or_copied(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"

    def plant(document):
        graph = document["graph_module"]["graph"]
        graph["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = code
        for node in graph["nodes"]:
            node["metadata"]["stack_trace"] = code

    exported = graphrun.load(edited("network", plant)).to_onnx().SerializeToString()
    assert b"open(" not in exported
    refused(edited("network", lambda x: x.update(guards_code=[code])), "guard.*cannot check")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_pickle": True}, "'head.bias' is a pickle, which is never opened"),
        ({"path_name": "../../../etc"}, "damaged: it lacks"),
        ({"path_name": "../../archive_format"}, "damaged: it lacks"),
    ],
)
def test_a_weight_that_cannot_be_read(change, message):
    refused(edited("network", lambda x: x["config"]["head.bias"].update(change), WEIGHTS), message)


def test_a_weight_must_lie_within_its_bytes():
    def shift(document):
        document["config"]["head.bias"]["tensor_meta"]["storage_offset"] = {"as_int": 1}

    refused(edited("network", shift, WEIGHTS), "'head.bias' reaches past its bytes")


def test_another_schema_is_named():
    data = edited("network", lambda x: x.update(schema_version={"major": 9, "minor": 1}))
    refused(data, r"version 9\.1 of torch.export's schema")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped({"serialized_exported_program.json": "{}"}, ""), "older layout.*torch 2.9"),
        (zipped(FILES | {"data/weights/model.pt": ""}), "weights are a pickle.*torch 2.9"),
        (zipped({k: x for k, x in FILES.items() if k != GRAPH}), "holds no graph.*AOTInductor"),
        (zipped(FILES | {"models/second.json": ""}), "several programs: 'model', 'second'"),
        (zipped(FILES | {"byteorder": "big"}), "big-endian"),
        (NETWORK.model[:-100], "cut short or damaged"),
        (zipped({"data.pkl": "", "code/a.py": "", "constants.pkl": ""}), "TorchScript.*export"),
    ],
    ids=["torch 2.7", "torch 2.8", "compiled", "several", "big-endian", "cut", "torchscript"],
)
def test_other_archives_are_named(data, message):
    refused(data, message)


def test_a_hugging_face_folder_is_named(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    refused(tmp_path, r"Hugging Face folder.*from_pretrained.*torch\.export\.save")


def test_an_unknown_op_or_argument_is_refused_by_name():
    unknown = {"name": "stretch", "arg": {"as_int": 2}}
    data = edited("network", lambda x: node_of(x, "conv1d")["inputs"].append(unknown))
    refused(data, r"'stem.0' \(aten.conv1d\).*argument 'stretch' is not supported")
    data = edited(
        "network", lambda x: node_of(x, "conv1d").update(target="torch.ops.my.op.default")
    )
    refused(data, r"'my.op' \(1 node, first 'stem.0'\)")


@pytest.mark.parametrize("has_result", [False, True])
def test_an_unknown_op_may_write_or_make_a_view(has_result):
    """Nothing reads these nodes' results, yet they change the output."""

    def rename(document):
        node = node_of(document, "select" if has_result else "mul_", at=0 if has_result else 1)
        node.update(target="torch.ops.my.op.default", outputs=node["outputs"] * has_result)

    refused(edited("write_to_copies_or_views", rename), "'my.op")


def test_dropout_in_training_mode_is_refused():
    def train(document):
        node_of(document, "dropout")["inputs"][2]["arg"] = {"as_bool": True}

    refused(edited("network", train), r"training mode. Call model.eval\(\)")


def test_damaged_bytes():
    check_mutants(BY_NAME["state"].model, 100)


def mutated(value, rng):
    """A JSON value with one part changed. The zip's checksum would catch a change of bytes."""
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        weights = np.array([len(json.dumps(value[key])) ** 0.7 for key in keys])
        key = keys[rng.choice(len(keys), p=weights / weights.sum())]
        value[key] = mutated(value[key], rng)
        return value
    choices = (0, 1, 2, -1, 7, 2**40) if isinstance(value, int) else (None, "", "x", [], {}, 1)
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("name", ["state", "branch", "write_by_index"])
def test_damaged_graphs(name):
    tally = Counter()
    for rng in map(np.random.default_rng, range(40)):
        tally[outcome(edited(name, lambda x, rng=rng: mutated(x, rng)), strict=True)] += 1
    assert set(tally) == {"ran", "refused"}


@pytest.mark.parametrize("is_installed", [False, True], ids=["absent", "broken"])
def test_validating_against_pytorch_without_it_says_what_to_install(
    monkeypatch, tmp_path, is_installed
):
    monkeypatch.setitem(sys.modules, "torch", None)
    if is_installed:
        del sys.modules["torch"]
        (tmp_path / "torch.py").write_text("raise OSError('libtorch_cpu.so is missing')")
        monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(graphrun.GraphrunError, match=r"needs PyTorch \(.+\)\. Install it with"):
        graphrun.validate(BY_NAME["from_data"].model, runtime="torch")
