"""Keeping a command from writing its results over the files of the model that it works on."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from graphrun.errors import GraphrunError

_read: ContextVar[list[Path] | None] = ContextVar("read", default=None)
_protected: ContextVar[tuple[Path, ...]] = ContextVar("protected", default=())


@contextmanager
def files_read() -> Iterator[list[Path]]:
    """Gives a list that gets each file that the enclosed work reads, whatever its format."""
    paths: list[Path] = []
    token = _read.set(paths)
    try:
        yield paths
    finally:
        _read.reset(token)


def record_read(path: Path) -> None:
    if (paths := _read.get()) is not None:
        paths.append(path)


@contextmanager
def write_protected(paths: Iterable[Path]) -> Iterator[None]:
    token = _protected.set((*_protected.get(), *paths))
    try:
        yield
    finally:
        _protected.reset(token)


def check_writable(path: str | os.PathLike[str]) -> None:
    if any(is_same_file(path, protected) for protected in _protected.get()):
        raise GraphrunError(
            f"cannot write {os.fspath(path)!r}: that file holds the model or its weights. "
            "Choose another path."
        )


def is_same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    try:
        return Path(first).samefile(second)
    except (OSError, ValueError):
        return False
