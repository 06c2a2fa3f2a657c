"""Telling the user how a doubtful file was read. Notes are warnings of the logger `graphrun`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphrun.errors import located, printable

_place: ContextVar[str] = ContextVar("place", default="")


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Put `place` in front of the enclosed work's notes and errors."""
    token = _place.set(f"{place}: ")
    try:
        with located(place):
            yield
    finally:
        _place.reset(token)


def note(text: str) -> None:
    import logging

    logging.getLogger("graphrun").warning(printable(f"note: {_place.get()}{text}"))
