"""The guard of every command that writes: no output may destroy the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click


@contextmanager
def protecting_model(*targets: str | None, replaceable: str | None = None) -> Iterator[list[Path]]:
    """Load the model inside. This gives its files, and protects them until the command ends.

    `targets` are checked at once, so that no work is done in vain. `replaceable` is the model's
    own path, for a command that loses nothing by working in place.
    """
    from graphrun.formats.storage import protection

    with protection.files_read() as read:
        yield read
    kept = [p for p in read if not (replaceable and protection.is_same_file(p, replaceable))]
    click.get_current_context().with_resource(protection.write_protected(kept))
    for target in filter(None, targets):
        protection.check_writable(target)
