"""Checks for the arguments of public functions. Each error names the argument and what it takes."""

import math
import os
import reprlib
from numbers import Integral, Real
from typing import Any, TypeVar

from graphrun.errors import GraphrunError

T = TypeVar("T")


def bad_argument(name: str, value: object, wanted: str) -> GraphrunError:
    return GraphrunError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def as_integer(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """Return `value` as an int, if it is a Python or NumPy integer in that range."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise bad_argument(name, value, "an integer")
    if int(value) < least:
        raise bad_argument(name, int(value), f"at least {least}")
    if most is not None and int(value) > most:
        raise bad_argument(name, int(value), f"at most {most}")
    return int(value)


def as_number(name: str, value: Any, least: float = 0) -> float:
    """Return `value` as a float, if it is a real number of at least `least`. NaN is refused."""
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
        raise bad_argument(name, value, "a number")
    if float(value) < least:
        raise bad_argument(name, value, f"at least {least:g}")
    return float(value)


def as_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text is refused, since "false" would count as true."""
    is_scalar = isinstance(value, Integral | None) or getattr(value, "shape", None) == ()
    if not (is_scalar and value in (None, 0, 1)):
        raise bad_argument(name, value, "True or False")
    return bool(value)


def as_names(name: str, value: Any) -> tuple[str, ...]:
    """Return one name, or a list of names, as a tuple."""
    if isinstance(value, str):
        return (value,)
    try:
        "".join(names := tuple(value))  # The quickest check that all are strings.
    except TypeError:
        raise bad_argument(name, value, "a name or a list of names") from None
    return names


def as_path(name: str, value: Any) -> str:
    """Return a string or a path object as a string."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or "\0" in path:
        raise bad_argument(name, value, "a path")
    return path


def as_instance(name: str, value: Any, kind: type[T], wanted: str) -> T:
    """Return `value` if it is a `kind`, which the error calls `wanted`."""
    if not isinstance(value, kind):
        raise bad_argument(name, value, wanted)
    return value
