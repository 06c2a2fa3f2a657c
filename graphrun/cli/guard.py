"""Checking a command's targets early. `main` itself protects every file that a command reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def protecting_model(*targets: str | None) -> Iterator[list[Path]]:
    """Load the model inside this. It yields the list of the model's files.

    If one of `targets` is such a file, or an input that is read later, the command fails then,
    and not after its work is done.
    """
    from graphrun.formats.storage.protection import declare_target, files_read

    with files_read() as read:
        yield read
    for target in filter(None, targets):
        declare_target(target)
