"""Telling the user how a doubtful file was read. Notes are warnings of the logger `graphrun`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphrun.errors import located, printable

_place: ContextVar[str] = ContextVar("place", default="")
_is_suppressed: ContextVar[bool] = ContextVar("is_suppressed", default=False)


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Put `place` in front of the enclosed work's notes and errors."""
    token = _place.set(f"{place}: ")
    try:
        with located(place):
            yield
    finally:
        _place.reset(token)


@contextmanager
def suppress_notes() -> Iterator[None]:
    """Silence notes, for a first look at files that will be read again."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def note(text: str) -> None:
    """Tell the user something about the file that is being read."""
    import logging

    if not _is_suppressed.get():
        logging.getLogger("graphrun").warning(printable(f"note: {_place.get()}{text}"))
