"""`graphrun compile`: its options, and what it does to the folder."""

import os

import onnx
import pytest
from click.testing import CliRunner

import graphrun
from graphrun import GraphrunError
from graphrun.cli import main
from graphrun.kernels import loader
from graphrun.library import toolchain
from graphrun.library.folder import replacing_folder, write_stamped
from graphrun.library.toolchain import Platform, Toolchain
from graphrun.library.weights_file import WeightsWriter
from tests.library.support import LEVEL, imported, scaling_model
from tests.validation.graphs import model, normal

PRODUCT = "g (float[batch, ?, 40] x) => (float[batch, ?, 40] y) { y = MatMul(x, w) }"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(proto, *options, status=0):
        onnx.save(proto, "model.onnx")
        result = CliRunner().invoke(main, ["compile", "model.onnx", "dist/net", *options])
        assert result.exit_code == status, result.output
        return result.output

    return run


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def test_it_writes_the_folder_with_the_sizes_that_were_asked_for(command, tmp_path):
    options = ["--dim", "batch=2", "--dim", "x:1=3..5", "--cpu", LEVEL]
    assert "agrees with the numpy engine" in command(model(PRODUCT, w=normal(40, 40)), *options)
    assert {"__init__.py", "example.c", "net.h", "net.weights"} < {*contents(tmp_path / "dist/net")}
    assert [path.name for path in (tmp_path / "dist").iterdir()] == ["net"]
    module = imported(tmp_path / "dist/net")
    assert module.load().run({"x": normal(2, 5, 40)})["y"].shape == (2, 5, 40)
    for shape in [(1, 5, 40), (2, 2, 40), (2, 6, 40)]:
        with pytest.raises(module.Error, match=r"must be float32\[2, \?=3..5, 40\]"):
            module.load().run({"x": normal(*shape)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dim batch=5..2", "the greatest size of 'batch' must be at least 5, not 2"),
        ("--dim bacth=1", "no dimension 'bacth'. Did you mean 'batch'?"),
        ("--dim x:2=7", "the model fixes 'x:2'"),
        ("--dim batch=1-4", "is not like batch=1 or length=1..512"),
        ("--target x86_64-linux --cpu neon", "x86_64 has no CPU level 'neon'"),
        ("--target riscv64-linux", "the target 'riscv64-linux' is not known"),
        ("--target aarch64-linux-android", "is not known"),
    ],
)
def test_a_bad_option_is_explained(command, tmp_path, options, message):
    assert message in command(model(PRODUCT, w=normal(40, 40)), *options.split(), status=2)
    assert list(contents(tmp_path)) == ["model.onnx"]


def test_all_that_needs_python_is_refused_in_one_message(command):
    text = """g (int64[n] ids, float[n] x) => (string[n] labels, string[n] digits) {
        labels = Cast <to = 8> (ids)
        digits = Cast <to = 8> (x)
    }"""
    message = command(model(text), status=2)
    assert "'labels'" in message and "'digits'" in message


def test_a_wrong_library_is_caught_and_the_old_one_stays(tmp_path, monkeypatch):
    proto, add = model(PRODUCT, w=normal(40, 40)), WeightsWriter.add
    graphrun.compile(proto, tmp_path / "net", cpu=LEVEL)
    before = contents(tmp_path)

    def add_with_one_weight_off(writer, tensor):
        changed = tensor.copy()
        changed.reshape(-1)[:1] *= 1.05
        return add(writer, changed)

    monkeypatch.setattr(WeightsWriter, "add", add_with_one_weight_off)
    with pytest.raises(GraphrunError, match="differs from the numpy engine: the output 'y'"):
        graphrun.compile(proto, tmp_path / "net", cpu=LEVEL)
    assert contents(tmp_path) == before


def test_code_for_another_system_is_never_loaded_and_a_twin_is_checked(tmp_path, monkeypatch):
    linked, link = [], Toolchain.link

    def link_only_for_the_host(self, sources, work, name, folder):
        linked.append((work / "machine_code.bin").read_bytes())
        if self.platform.is_host:
            link(self, sources, work, name, folder)

    monkeypatch.setattr(toolchain, "find_spec", lambda _: not linked)
    monkeypatch.setattr(Toolchain, "link", link_only_for_the_host)
    monkeypatch.setattr(loader, "_executable", None)
    other = "aarch64" if Platform.host().architecture == "x86_64" else "x86_64"
    with pytest.warns(RuntimeWarning, match="cannot be run here.*compiled for this machine"):
        graphrun.compile(scaling_model(), tmp_path / "net", target=f"{other}-pc-windows-msvc")
    assert len(set(linked)) == 2 and "net.dll" in (tmp_path / "net/__init__.py").read_text()


def test_a_missing_compiler_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "find_spec", lambda _: None)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(GraphrunError, match=r"needs a C compiler\. Run `pip install ziglang`"):
        graphrun.compile(scaling_model(), tmp_path / "net")


@pytest.mark.parametrize(
    ("triple", "meaning"),
    [
        ("aarch64-unknown-linux-gnu", "aarch64-linux"),
        ("x86_64-unknown-linux-musl", "x86_64-linux-musl"),
        ("x86_64-w64-mingw32", "x86_64-windows"),
        ("arm64-apple-darwin", "aarch64-macos"),
    ],
)
def test_triples_are_read_as_other_tools_spell_them(triple, meaning):
    assert str(Platform.parse(triple)) == meaning


def write_library(folder, version):
    with replacing_folder(folder, "net") as new:
        write_stamped(new / "example.c", f"{version}\n")
        (new / "net.weights").write_text(version)


def test_files_that_were_added_to_a_library_outlast_the_next_compile(tmp_path):
    write_library(folder := tmp_path / "net", "old")
    (folder / "data").mkdir()
    for name in ("a.out", "data/notes.txt", "net.dll"):
        (folder / name).write_text("kept")
    example = folder / "example.c"
    example.write_bytes(example.read_bytes().replace(b"\n", b"\r\n"))  # As git may check it out.
    write_library(folder, "new")
    after = contents(tmp_path)
    assert after.pop("net/example.c").startswith(b"new")
    assert after == {"net/a.out": b"kept", "net/data/notes.txt": b"kept", "net/net.weights": b"new"}


@pytest.mark.parametrize("is_mounted", [False, True])
def test_the_current_folder_and_a_volume_stay_where_they_are(tmp_path, monkeypatch, is_mounted):
    (folder := tmp_path / "net").mkdir()
    before = folder.stat()
    if is_mounted:
        monkeypatch.setattr(os.path, "ismount", lambda path: path == folder)
    else:
        monkeypatch.chdir(folder)
    write_library(folder, "old")
    (folder / "notes.txt").write_text("kept")
    (folder / "net.dll").write_text("outdated")
    write_library(folder, "new")
    with pytest.raises(KeyError), replacing_folder(folder, "net") as new:
        (new / "net.weights").write_text("unchecked")
        raise KeyError
    assert os.path.samestat(before, folder.stat())
    assert sorted(x.name for x in folder.iterdir()) == ["example.c", "net.weights", "notes.txt"]
    assert (folder / "net.weights").read_text() == "new"


@pytest.mark.parametrize("edit", [lambda text: f"int x;\n{text}", lambda text: f"{text}int x;\n"])
def test_an_edited_example_is_not_written_over(tmp_path, edit):
    write_library(folder := tmp_path / "net", "old")
    (folder / "example.c").write_text(edit((folder / "example.c").read_text()))
    before = contents(tmp_path)
    with pytest.raises(GraphrunError, match=r"'example\.c' has been edited"):
        write_library(folder, "new")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["net", "net/notes.txt", "net/__init__.py", "net/net.weights"])
def test_what_is_not_a_library_is_not_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(GraphrunError, match=r"it is a file|it holds other files"):
        write_library(tmp_path / "net", "new")
    assert contents(tmp_path) == {name: b"mine"}
