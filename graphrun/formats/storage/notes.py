"""Telling the user how a doubtful file was read. Notes are warnings of the logger `graphrun`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphrun.errors import located, printable

_place: ContextVar[str] = ContextVar("place", default="")
_is_hushed: ContextVar[bool] = ContextVar("is_hushed", default=False)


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
def hushed() -> Iterator[None]:
    """For a first look at files that will be read again, so that no note comes twice."""
    token = _is_hushed.set(True)
    try:
        yield
    finally:
        _is_hushed.reset(token)


def note(text: str) -> None:
    import logging

    if not _is_hushed.get():
        logging.getLogger("graphrun").warning(printable(f"note: {_place.get()}{text}"))
