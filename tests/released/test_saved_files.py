"""What users saved with a release opens, whole, in every later one."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main
from graphrun.formats.onnx.writer import to_proto
from graphrun.model import loaded
from tests.released.make import BATCHES, FEEDS, FIRST, RESULT_TIME_NS, SECOND, batch_command, proto

SAVED = Path(__file__).with_name("0.1")


def assert_whole(model):
    sums = FEEDS["x"] @ FIRST @ SECOND.astype(np.float32) + [0, 5]
    outputs = model.run(FEEDS)
    np.testing.assert_array_equal(outputs["y"], np.where(sums < 0, sums / 4, sums))
    assert outputs["words"].tolist() == ["a", "é"]
    assert to_proto(loaded(model).program) == to_proto(loaded(graphrun.load(proto())).program)


def test_a_json_graph_with_its_safetensors_file(engine):
    assert_whole(graphrun.load(SAVED / "model.json", engine=engine))


def test_a_pickled_model():
    model = pickle.loads((SAVED / "model.pickle").read_bytes())
    assert_whole(model)
    assert (model.engine, model.threads) == ("numpy", 1)
    assert model.limits == graphrun.Limits(max_memory=10**9, timeout=60)


@pytest.mark.parametrize("target", BATCHES)
def test_a_batch_record_opens_and_its_results_are_computed_once_more(target, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "copy"))
    result = Path(target, "first.npz")
    os.utime(result, ns=(RESULT_TIME_NS,) * 2)
    before = dict(np.load(result))
    for counts in ("1 done, 0 skipped", "0 done, 1 skipped"):
        assert counts in CliRunner().invoke(main, batch_command(target)).stdout
    np.testing.assert_equal(dict(np.load(result)), before)
