"""All printing goes through here, so that names from a file stay text on the terminal."""

import json
import os
import sys
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

import click

from graphrun.errors import printable


def say(text: str = "") -> None:
    """Print a result."""
    print(_escaped(text, sys.stdout))


def note(text: str) -> None:
    """Print progress or an error."""
    print(_escaped(text, sys.stderr), file=sys.stderr, flush=True)


def say_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def heading(text: str) -> None:
    print(bold(_escaped(text, sys.stdout)))


def bold(text: str, color: str | None = None) -> str:
    """Style text for standard output. It stays plain in a pipe, and under NO_COLOR."""
    is_styled = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return click.style(text, fg=color, bold=True) if is_styled else text


@contextmanager
def progress_bar(*, is_steady: bool = False) -> Iterator[Callable[[str, float], None]]:
    """Gives a function to call with a few words and the fraction done. Only a terminal shows it.

    Work that `is_steady` is shown with the time that remains, and other work with the time so far.
    """
    if not sys.stderr.isatty():
        yield lambda words, done: None
        return
    from rich import console, progress

    time = progress.TimeRemainingColumn() if is_steady else progress.TimeElapsedColumn()
    columns = (progress.BarColumn(), time, "{task.description}")
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda words, done: bar.update(task, description=words, completed=done)


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Container[int] = ()
) -> None:
    """Print aligned columns, with nothing cut off. Those numbered in `right` align right."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    # One very long name should not push every other row off the screen.
    widths = [min(60, max(map(_width, column))) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = []
        for at, (cell, width) in enumerate(zip(line, widths, strict=True)):
            padding = " " * (width - _width(cell))
            cells.append(padding + cell if at in right else cell + padding)
        (say if number else heading)("  ".join(cells).rstrip())


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _escaped(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    lines = "\n".join(map(printable, text.split("\n")))
    return lines.encode(encoding, "backslashreplace").decode(encoding)
