"""Puts a library's folder in place in one step, and loses no file of the user's."""

import ctypes
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphrun.errors import GraphrunError, require
from graphrun.formats.storage.atomic import temporary_path, write_errors
from graphrun.formats.storage.protection import check_writable
from graphrun.formats.storage.termination import unwinding_on_termination
from graphrun.library.toolchain import IMPORT_LIBRARY, LIBRARY_FILES

BINDING, EXAMPLE, HEADER, WEIGHTS = "__init__.py", "example.c", "{}.h", "{}.weights"
BYTECODE = "__pycache__"
_FILES = (BINDING, EXAMPLE, HEADER, WEIGHTS, IMPORT_LIBRARY, *LIBRARY_FILES.values())
_STAMP = "Written by graphrun compile, with the checksum "
# With a library of such a name in the folder, the linker would take it for the system's.
_SYSTEM_LIBRARIES = {"c", "m", "dl", "rt", "pthread", "gcc", "gcc_s", "system", "kernel32"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def library_name(folder: Path) -> str:
    """Return the name of a folder's library, which also starts each of its names in C."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", folder.name).strip("_")
    require(
        name and name.lower() not in _SYSTEM_LIBRARIES,
        f"a library takes its folder's name, and cannot be called {folder.name!r}. "
        "Choose another, in Latin letters.",
    )
    return f"model_{name}" if name[0].isdigit() else name


def write_stamped(path: Path, text: str) -> None:
    """Write source code, with a last line by which a later compile tells that it is unedited."""
    stamp = f"{_STAMP}{zlib.crc32(text.encode()):08x}."
    comment = f"# {stamp}" if path.suffix == ".py" else f"/* {stamp} */"
    path.write_text(f"{text}\n{comment}\n", "utf-8", newline="\n")


@contextmanager
def replacing_folder(folder: Path, name: str) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the enclosed code succeeds.

    Only an empty folder or an earlier library is replaced. Files that were added to it are kept.
    A folder that has to stay where it is gets its new files one by one.
    """
    generated = [pattern.format(name) for pattern in _FILES]
    with write_errors(folder):
        _check_replaceable(folder, generated)
        folder.parent.mkdir(parents=True, exist_ok=True)
        stays = folder.exists() and _has_to_stay(folder)
    new, written = temporary_path(folder / name if stays else folder), None
    with unwinding_on_termination():
        try:
            with write_errors(folder):
                new.mkdir()
                written = new.stat()
                yield new
                _check_replaceable(folder, generated, new)  # It may have changed meanwhile.
                for path in filter(Path.is_file, new.rglob("*")):
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                if stays:
                    _move_files(new, folder, generated)
                elif folder.exists():
                    shutil.copymode(folder, new)
                    _exchange(new, folder)
                else:
                    new.rename(folder)
        finally:
            with suppress(OSError):
                if written and os.path.samestat(written, new.stat()):
                    shutil.rmtree(new)
                else:
                    _empty_into(new, folder, generated)


def _has_to_stay(folder: Path) -> bool:
    """Whether a folder is a mount point, cannot be renamed, or is where the user's shell is."""
    return os.path.ismount(folder) or not os.access(folder.parent, os.W_OK) or folder.samefile(".")


def _move_files(new: Path, folder: Path, generated: list[str]) -> None:
    """Put the files of `new` in place of an earlier library's. Opening refuses a mix of the two."""
    outdated = [folder / name for name in generated if not (new / name).exists()]
    shutil.rmtree(folder / BYTECODE, ignore_errors=True)
    for path in list(new.iterdir()):
        path.replace(folder / path.name)
    for path in outdated:
        path.unlink(missing_ok=True)


def _check_replaceable(folder: Path, generated: list[str], new: Path | None = None) -> None:
    if not folder.exists():
        return
    refusal = f"cannot write {str(folder)!r}"
    require(folder.is_dir(), f"{refusal}: it is a file. Name a folder.")
    present = [folder / name for name in generated if os.path.lexists(folder / name)]
    sources = {path: _read_stamped(path) for path in present if path.suffix in (".py", ".c", ".h")}
    if {*folder.iterdir()} - {new} and not any(stamp for _, stamp in sources.values()):
        raise GraphrunError(
            f"{refusal}: it holds other files, and no compiled library. Name a new folder."
        )
    for path, (text, stamp) in sources.items():
        require(
            stamp.startswith(f"{zlib.crc32(text):08x}") and stamp.count("\n") <= 1,
            f"{refusal}: {path.name!r} has been edited, and would be lost. Rename or delete it.",
        )
    for path in present:
        check_writable(path)


def _read_stamped(path: Path) -> tuple[bytes, str]:
    """Return a file's text before its stamp, and what follows the stamp's words, if it has one."""
    data = path.read_bytes().replace(b"\r\n", b"\n") if path.is_file() else b""
    text, found, rest = data.rpartition(_STAMP.encode())
    return text.rpartition(b"\n")[0], rest.decode("latin-1") if found else ""


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: atomically on Linux, and elsewhere by three renames."""
    if sys.platform == "linux" and (rename := getattr(ctypes.CDLL(None), "renameat2", None)):
        paths = map(os.fsencode, (first, second))
        if not rename(_AT_FDCWD, next(paths), _AT_FDCWD, next(paths), _RENAME_EXCHANGE):
            return
    aside = second.rename(temporary_path(second))
    try:
        first.rename(second)
    finally:
        aside.rename(first if second.exists() else second)


def _empty_into(old: Path, folder: Path, generated: list[str]) -> None:
    """Move what the user added from a replaced folder to the new one, and delete the rest."""
    for path in list(old.iterdir()):
        if path.name == BYTECODE:
            shutil.rmtree(path)
        elif path.name not in generated:
            path.rename(folder / path.name)
    for name in generated:
        (old / name).unlink(missing_ok=True)
    old.rmdir()
