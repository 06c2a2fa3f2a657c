"""A folder of inputs names the files in it that are not read."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from graphrun.cli import main

MODEL = str(Path(__file__).parents[2] / "docs" / "examples" / "dense.json")
X = np.ones((1, 3), np.float32)


def notes_for(command, names, folder, caplog):
    for path in (folder / name for name in names.split()):
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".npy":
            np.save(path, X)
        elif path.name == "input_0.pb":
            onnx.save_tensor(onnx.numpy_helper.from_array(X), path)
        else:
            path.write_text("1\t2\t3\n")
    against = ["--against", MODEL] if command == "validate" else []
    arguments = [command, MODEL, "-i", str(folder), "--engine", "numpy", *against]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    return caplog.messages


@pytest.mark.parametrize(
    ("command", "read", "unread"),
    [
        ("run", "x.npy", "photo.png"),
        ("run", "x.npy", "more.npz"),
        ("run", "input_0.pb", "x.npy"),
        ("validate", "x.npy", "photo.png"),
        ("validate", "input_0.pb", "x.npy"),
        ("validate", "a.npy b.npy", "c.tsv"),
        ("validate", "test_data_set_0/input_0.pb", "a.npy"),
    ],
)
def test_a_file_that_is_not_read_gets_one_note(command, read, unread, tmp_path, caplog):
    (message,) = notes_for(command, f"{read} {unread}", tmp_path, caplog)
    assert f"skipped {unread!r}, as" in message


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("run", "x.npy .hidden"),
        ("run", "input_0.pb output_0.pb"),
        ("validate", "test_data_set_0/input_0.pb model.onnx"),
    ],
)
def test_what_belongs_there_gets_none(command, names, tmp_path, caplog):
    assert not notes_for(command, names, tmp_path, caplog)
