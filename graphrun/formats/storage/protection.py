"""Keeping a command from writing over a file that it reads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeAlias

from graphrun.errors import GraphrunError

AnyPath: TypeAlias = str | os.PathLike[str]


class _FileSet:
    """A set of files, in which each is found under any of its names."""

    def __init__(self) -> None:
        self._paths: dict[tuple[int, int] | None, AnyPath] = {}

    def add(self, path: AnyPath) -> None:
        if identity := _identity(path):
            self._paths[identity] = path

    def discard(self, path: AnyPath) -> None:
        self._paths.pop(_identity(path), None)

    def __contains__(self, path: AnyPath) -> bool:
        known = self._paths.get(_identity(path))
        # A new file can get the inode of one that is gone.
        return known is not None and is_same_file(known, path)


class Guard:
    """The files that a command has read, and those that it is going to write. None may be both."""

    def __init__(self) -> None:
        self.read, self.targets = _FileSet(), _FileSet()


_listed: ContextVar[list[Path] | None] = ContextVar("files read", default=None)
_guard: ContextVar[Guard | None] = ContextVar("guard", default=None)


@contextmanager
def protecting_reads() -> Iterator[None]:
    """Refuse to write any file that the enclosed code has read."""
    token = _guard.set(Guard())
    try:
        yield
    finally:
        _guard.reset(token)


@contextmanager
def files_read() -> Iterator[list[Path]]:
    """Yield a list that collects each file that the enclosed code reads."""
    paths: list[Path] = []
    token = _listed.set(paths)
    try:
        yield paths
    finally:
        _listed.reset(token)


def record_read(path: Path) -> None:
    """Protect a file that is being read. It is an error if the command is going to write it."""
    if (paths := _listed.get()) is not None:
        paths.append(path)
    if guard := _guard.get():
        guard.read.add(path)
        if path in guard.targets:
            check_writable(path)


def declare_target(path: AnyPath) -> None:
    """Say that `path` will be written, so that reading it fails before any work is done."""
    check_writable(path)
    if guard := _guard.get():
        guard.targets.add(path)


def unprotect(path: AnyPath) -> None:
    """Allow a file that was read to be replaced, for a command that works in place."""
    if guard := _guard.get():
        guard.read.discard(path)


def is_protected(path: AnyPath) -> bool:
    guard = _guard.get()
    return guard is not None and path in guard.read


def check_writable(path: AnyPath) -> None:
    if is_protected(path):
        raise GraphrunError(
            f"cannot write {os.fspath(path)!r}: this command reads that file, which holds the "
            "model or its weights, or an input. Choose another path."
        )


def is_same_file(first: AnyPath, second: AnyPath) -> bool:
    identity = _identity(first)
    return identity is not None and identity == _identity(second)


def _identity(path: AnyPath) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
