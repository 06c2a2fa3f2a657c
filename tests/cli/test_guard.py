from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main
from tests.formats.support import adding


def contents():
    return {path.name: path.read_bytes() for path in Path().glob("model.*")}


@pytest.mark.parametrize(
    "command",
    [
        "run model.json --random -o model.json",
        "run model.json --random -o model.safetensors",
        "run model.json --random -o link.json",
        "run link.json --random -o in/../model.safetensors",
        "run model.json --random --trace model.json",
        "batch model.json in . --format json",
        "batch model.json in . --format safetensors",
    ],
)
def test_no_output_destroys_the_model(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    graphrun.load(adding(np.ones(2000, np.float32))).save("model.json")
    Path("link.json").symlink_to("model.json")
    Path("in").mkdir()
    np.save("in/model.npy", np.ones(2000))
    before = contents()
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 2 and "holds the model or its weights" in result.stderr
    assert contents() == before and len(before) == 2
    graphrun.load("model.json").save("model.json")  # The protection has ended with the command.
