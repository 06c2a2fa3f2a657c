"""The errors that a user can cause, and helpers for wording them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class GraphrunError(Exception):
    """Bad input or bad usage. The message names the place, the cause and the way out."""


class LimitError(GraphrunError):
    """The work asks for more memory, time or nesting than the limits allow."""


def require(condition: object, message: str) -> None:
    """Raise a GraphrunError with `message` unless `condition` holds."""
    if not condition:
        raise GraphrunError(message)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place`, such as a file's name, in front of any GraphrunError raised inside."""
    try:
        yield
    except GraphrunError as error:
        if place and not str(error).startswith(f"{place}: "):
            error.args = (f"{place}: {error}",)
        raise


@contextmanager
def tolerating_failure() -> Iterator[None]:
    """Suppress a GraphrunError of work that is only a trial. A limit still stops everything."""
    try:
        yield
    except LimitError:
        raise
    except GraphrunError:
        pass


def listing(names: Iterable[str], most: int = 12) -> str:
    """Quoted names for a message. Quoting also disarms terminal escapes in them."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    from difflib import get_close_matches

    by_lowercase = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name[:200].lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in `1 row` or `2,000 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """`text` on one line, with its control characters spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def cause_of(error: BaseException) -> str:
    """An exception's message, with its class's name unless it is a GraphrunError."""
    return str(error) if isinstance(error, GraphrunError) else f"{type(error).__name__}: {error}"
