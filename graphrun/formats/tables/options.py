"""What a user can say about a file of inputs that does not tell by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class TextOptions:
    """`header` is whether a table's first row holds names. None leaves either to be guessed."""

    encoding: str | None = None
    header: bool | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For each file of inputs that the enclosed work reads."""
        token = _options.set(self)
        try:
            yield
        finally:
            _options.reset(token)


_GUESSED = TextOptions()
_options: ContextVar[TextOptions] = ContextVar("text options", default=_GUESSED)


def text_options() -> TextOptions:
    return _options.get()
