import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from graphrun import GraphrunError
from graphrun.formats import read_program, write_program
from graphrun.formats.onnx import saving as onnx_file
from graphrun.formats.storage.atomic import replacing, write_text
from tests.formats.support import adding

DISK_CALLS = ("fsync", "replace", "link", "unlink")


def model(fill):
    """Old and new differ in size, so that either with the other's weights would not load."""
    return read_program(adding(np.full(2000 + fill, fill, np.float32)))


def fill_of(path):
    return read_program(path).graph.constants["w"][0]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def before_each_disk_call(monkeypatch, action):
    def watched(call):
        return lambda *args, **keywords: (action(), call(*args, **keywords))[1]

    for name in DISK_CALLS:
        monkeypatch.setattr(os, name, watched(getattr(os, name)))


@pytest.fixture(params=["m.json", "m.onnx"])
def target(request, tmp_path, monkeypatch):
    """A saved model with its weights alongside."""
    monkeypatch.setattr(onnx_file, "LARGEST_FILE", 2000)
    (tmp_path / "work").mkdir()
    write_program(model(1), path := tmp_path / "work" / request.param)
    return path


def test_a_kill_at_any_moment_leaves_a_whole_model(target, monkeypatch):
    copies, before = [], names(target.parent)

    def copy_folder():
        copies.append(shutil.copytree(target.parent, f"{target.parent}{len(copies)}"))

    with monkeypatch.context() as patch:
        before_each_disk_call(patch, copy_folder)
        write_program(model(2), target)
    fills = [fill_of(f"{copy}/{target.name}") for copy in copies]
    assert fills == sorted(fills) and set(fills) == {1, 2}
    assert names(target.parent) == before and fill_of(target) == 2


@pytest.mark.parametrize("failing", range(3))
def test_a_full_disk_leaves_a_whole_model(target, monkeypatch, failing):
    calls, before = itertools.count(), names(target.parent)

    def fsync(_descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    if failing < 2:
        with pytest.raises(GraphrunError, match=r"cannot write .*No space left"):
            write_program(model(2), target)
        assert names(target.parent) == before and fill_of(target) == 1
    else:  # Only the tidying up fails.
        write_program(model(2), target)
        assert fill_of(target) == 2


def test_weights_of_another_model_are_left_alone(target):
    moved = target.rename(target.with_stem("kept"))
    for _ in range(2):
        write_program(model(2), target)
    assert (fill_of(moved), fill_of(target), len(names(target.parent))) == (1, 2, 4)


def test_an_interrupted_write_leaves_nothing_behind(tmp_path):
    write_text(path := tmp_path / "f", "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_text(), names(tmp_path)) == ("old", ["f"])


def test_links_and_permissions_survive(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_text(link, "new")
    assert link.is_symlink() and real.read_text() == "new"
    assert real.stat().st_mode & 0o777 == 0o600


def test_a_missing_folder_is_explained(tmp_path):
    with pytest.raises(GraphrunError, match="its folder does not exist"):
        write_text(tmp_path / "no" / "f", "")


@pytest.mark.parametrize("files_written", [1, 2])
def test_sigterm_leaves_only_the_old_model(tmp_path, files_written):
    write_program(model(1), path := tmp_path / "m.json")
    before = names(tmp_path)
    program = f"""
import itertools, os, signal, sys
from graphrun.formats import read_program, write_program
calls = itertools.count(1)
os.fsync = lambda _: next(calls) == {files_written} and signal.raise_signal(signal.SIGTERM)
write_program(read_program(sys.argv[1]), sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGTERM
    assert names(tmp_path) == before and fill_of(path) == 1


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_a_programs_own_handler_is_kept(tmp_path, handler):
    previous = signal.signal(signal.SIGTERM, handler)
    with replacing(tmp_path / "f"):
        during = signal.getsignal(signal.SIGTERM)
    assert signal.signal(signal.SIGTERM, previous) == handler
    assert (during == handler) == (handler != signal.SIG_DFL)
