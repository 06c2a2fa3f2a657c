import json
import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

from graphrun.batch import local
from graphrun.batch.folder import open_batch
from graphrun.batch.ledger import FILE_NAME, ledger_in
from graphrun.batch.task import Runner
from tests.batch.support import scaling
from tests.formats.support import node, saved


class InProcess:
    """Stands in for worker processes, where a test is not about them."""

    width = 2

    def __init__(self, setup, workers, threads):
        self.run = Runner(pickle.loads(pickle.dumps(setup)), threads).run

    def close(self):
        pass


@pytest.fixture
def quick(space, monkeypatch):
    monkeypatch.setattr(local, "LocalPool", InProcess)
    return space


def test_a_worker_that_dies_loses_no_other_input(space):
    space.add(*range(20), 666)
    result = space.run("--workers", "2", *space.make_fragile())
    assert result.exit_code == 2 and "20 done, 0 skipped, 1 failed" in result.stdout
    assert "666.npz: the worker's process was killed by signal 9" in result.stderr
    assert space.firsts() == {str(number): 2 * number for number in range(20)}
    loads = (space.folder / "loads").read_text().split()
    assert len(loads) == len(set(loads)) <= 6  # This process, two workers and three successors.


def test_after_ctrl_c_a_rerun_finishes_the_rest(space):
    space.add(*range(400))
    with subprocess.Popen(
        [sys.executable, "-m", "graphrun", *space.command("--workers", "1")],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and len(list(space.results.glob("*.npz"))) < 10:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("interrupted\n", 130)
    result = space.run("--workers", "1")
    assert result.exit_code == 0 and ", 0 skipped" not in result.stdout
    assert len(list(space.results.iterdir())) == 400 + 1


def test_bad_inputs_fail_alone_and_are_listed(quick):
    quick.add(1, 2)
    (quick.inputs / "cut\x1b.npz").write_bytes(b"PK\x03\x04")
    (quick.inputs / "long.json").write_text("[1, 2, 3]")
    (quick.inputs / "link.npy").symlink_to("nowhere")
    os.mkfifo(quick.inputs / "pipe.npy")
    for counts in ("2 done, 0 skipped", "0 done, 2 skipped"):
        result = quick.run()
        assert result.exit_code == 2 and f"{counts}, 4 failed" in result.stdout
        cut, link, long, pipe, last = result.stderr.splitlines()
        assert "cut\\x1b.npz: it is cut short" in cut and "link.npy: it cannot be read" in link
        assert "long.json: input 'x'" in long and "not a regular file" in pipe
        assert last == "error: 4 of 6 inputs failed."
    assert quick.firsts() == {"1": 2, "2": 4}


def test_a_rerun_does_only_what_has_changed(quick):
    quick.add(1, 2, 3, 4)
    quick.run()
    changed, before = quick.inputs / "1.npz", (quick.inputs / "1.npz").stat()
    np.savez(changed, x=np.float32([7, 1]))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    (quick.results / "2.npz").unlink()
    (quick.results / "3.npz").write_bytes(b"")
    (quick.inputs / "4.npz").touch()
    assert "3 done, 1 skipped" in quick.run().stdout
    assert quick.firsts() == {"1": 14, "2": 4, "3": 6, "4": 8}


def test_another_model_or_other_outputs_redo_everything(quick):
    quick.add(1)
    quick.run()
    for graph, first in ((scaling(3), 3), (scaling(3, "Neg"), -3)):
        saved(quick.model, graph)
        assert "1 done" in quick.run().stdout and quick.firsts() == {"1": first}
    assert "1 done" in quick.run("--output", "h").stdout


def test_an_input_that_goes_bad_loses_its_old_result(quick):
    quick.add(1)
    quick.run()
    (quick.inputs / "1.npz").write_text("no")
    assert quick.run().exit_code == 2 and quick.firsts() == {}


def test_every_input_gets_a_result_of_its_own(quick):
    for number, name in enumerate(["a.json", "A.CSV", "a.json.csv", "b.csv", "\udcff.csv"]):
        (quick.inputs / name).write_text(f"[{number}, 1]" if name == "a.json" else f"{number},1")
    (quick.inputs / "set_0").mkdir()
    onnx.save_tensor(
        onnx.numpy_helper.from_array(np.float32([5, 1])), quick.inputs / "set_0/input_0.pb"
    )
    for other in ("README.md", ".hidden.npz"):
        (quick.inputs / other).touch()
    result = quick.run()
    assert (result.exit_code, result.stderr) == (
        0,
        "Skipped what is not an input: 'README.md'.\n",
    )
    expected = {"a.json": 0, "A.CSV": 2, "a.json.csv": 4, "b": 6, "\udcff": 8, "set_0": 10}
    assert quick.firsts() == expected


def test_what_is_no_tensor_is_saved_as_json(quick):
    quick.add(1)
    saved(quick.model, scaling() | {"nodes": [node("SequenceConstruct", "x x", "y")]})
    assert "holds only tensors" in quick.run("--format", "npz").stderr
    assert quick.run().exit_code == 0
    assert json.loads((quick.results / "1.json").read_text()) == {"y": [[1, 1], [1, 1]]}


def test_only_a_few_inputs_are_under_way_at_once(space):
    space.add(*range(30))
    started = []
    pool = type("Pool", (), {"width": 2, "run": started.append, "close": list})
    with open_batch(space.inputs, space.results, ".npz") as batch:
        for finished, _ in enumerate(batch.run(pool, b"")):
            assert len(started) <= finished + 4
    assert len(started) == 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "hh"], "Did you mean 'h'"),
        (["--output", "h", "--output", "y", "--format", "npy"], "holds one value"),
        (["--workers", "1", "--scheduler", "unused"], "not both"),
    ],
)
def test_bad_usage_is_refused_before_any_work(space, options, message):
    space.add(1)
    result = space.run(*options)
    assert result.exit_code == 2 and message in result.stderr and not space.results.exists()


def test_unfit_folders_are_refused(space):
    assert "holds no inputs" in space.run().stderr
    space.add(1)
    space.results.mkdir()
    with ledger_in(space.results):
        assert "another batch is writing" in space.run().stderr
    (space.results / FILE_NAME).write_text("damaged " * 100)
    assert "Choose another folder" in space.run().stderr
    space.results = space.inputs
    assert "another folder" in space.run().stderr
    space.inputs = space.folder / "inn"
    assert "Did you mean 'in'" in space.run().stderr
    space.inputs = space.results.parent / "one.json"
    space.inputs.write_text("[]")
    assert "For one input, use `graphrun run`" in space.run().stderr


def test_a_file_that_no_batch_made_is_not_replaced(quick):
    quick.add(1, 2)
    quick.results.mkdir()
    (quick.results / "2.npz").write_text("labels")
    result = quick.run()
    assert result.exit_code == 2 and "2.npz': that file exists, and no batch" in result.stderr
    assert (quick.results / "2.npz").read_text() == "labels"
    assert not (quick.results / "1.npz").exists()


def test_the_name_of_a_failed_result_is_no_longer_the_batchs(quick):
    quick.add(1)
    quick.run()
    (quick.inputs / "1.npz").write_text("no")
    quick.run()
    (quick.results / "1.npz").write_text("mine")
    assert "no batch has made it" in quick.run().stderr


def test_a_result_under_a_name_that_has_changed_does_not_go_stale(quick):
    quick.add(1)
    quick.run()
    np.savez(quick.inputs / "1.npz", x=np.float32([5, 1]))
    (quick.inputs / "1.csv").write_text("7,1")
    quick.run()
    assert quick.firsts() == {"1.npz": 10, "1.csv": 14}


def test_a_result_in_another_format_stays_only_while_it_is_right(quick):
    quick.add(1, 2)
    quick.run()
    np.savez(quick.inputs / "1.npz", x=np.float32([5, 1]))
    quick.run("--format", "json")
    assert quick.firsts() == {"2": 4}


def test_a_result_whose_input_is_gone_is_moved_aside(quick):
    quick.add(1, 2, 3)
    quick.run()
    np.savez(quick.results / "3.npz", y=[-1.0])  # It is now the user's.
    for name in ("2.npz", "3.npz"):
        (quick.inputs / name).unlink()
    assert "Moved 1 result whose input is gone" in quick.run().stderr
    assert quick.firsts() == {"1": 2, "3": -1}
    assert np.load(quick.results / ".graphrun-orphans" / "2.npz")["y"][0] == 4


def test_the_results_of_another_input_folder_stay(quick):
    quick.add(1)
    quick.run()
    quick.inputs = quick.folder / "more"
    quick.inputs.mkdir()
    quick.add(2)
    quick.run()
    assert quick.firsts() == {"1": 2, "2": 4}


def test_a_change_in_what_a_plugin_uses_redoes_everything(space):
    plugin = """
import pathlib, graphrun, early
FROM_FILE = int(pathlib.Path(__file__).with_name("data.txt").read_text())

@graphrun.op("batchtest.Fragile")
def scale(x):
    import late
    return x * early.GAIN * late.GAIN * FROM_FILE
"""
    options = space.make_fragile()
    saved(options[1], plugin)
    space.add(1)
    files = {"early.py": "GAIN = 1", "late.py": "GAIN = 1", "data.txt": "1"}

    def run():
        for name, text in files.items():
            (space.folder / name).write_text(text)
        command = [sys.executable, "-m", "graphrun", *space.command(*options)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    run()
    assert "1 skipped" in run()
    for count, name in enumerate(files, 1):
        files[name] += "0"
        run()
        assert space.firsts() == {"1": 2 * 10**count}
