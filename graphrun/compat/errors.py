"""Errors that a program can catch as `GraphrunError`, or as what onnxruntime would raise."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from graphrun.arguments import bad_argument
from graphrun.errors import GraphrunError

# Where onnxruntime keeps its errors. A program that catches them has imported it.
ERRORS_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"

# onnxruntime's choice within a stage depends on the op that fails, so an error is all of them.
NO_FILE = ("NoSuchFile",)
BAD_FILE = ("InvalidProtobuf", "InvalidGraph", "InvalidArgument", "Fail")
BAD_MODEL = ("InvalidGraph", "InvalidArgument", "NotImplemented", "Fail")
FAILED_RUN = ("InvalidArgument", "RuntimeException", "Fail")
MISSING_INPUT = ("ValueError",)
# Whatever goes wrong with an IOBinding or an OrtValue.
BAD_BINDING = ("RuntimeError",)
BAD_ARGUMENT = ("TypeError", "ValueError")


def catchable(error: GraphrunError, names: tuple[str, ...]) -> GraphrunError:
    """Return `error` as an instance of onnxruntime's or Python's classes of those names too."""
    plain = getattr(error, "plain_class", type(error))
    names += BAD_ARGUMENT if isinstance(error, TypeError) and "TypeError" not in names else ()
    return _rebuilt(plain, names, error.args).with_traceback(error.__traceback__)


def wrong_type(name: str, value: object, wanted: str) -> GraphrunError:
    """Return the error for an argument that onnxruntime refuses with a TypeError or ValueError."""
    return catchable(bad_argument(name, value, wanted), BAD_ARGUMENT)


@contextmanager
def checking_arguments(purpose: str) -> Iterator[None]:
    """Turn what Python or NumPy raise for a bad argument into a GraphrunError."""
    try:
        yield
    except GraphrunError as error:
        raise catchable(error, BAD_ARGUMENT + BAD_BINDING) from None
    except (TypeError, ValueError, BufferError, OverflowError, MemoryError) as error:
        message = f"bad argument for {purpose}: {str(error).rstrip('.')}."
        raise catchable(GraphrunError(message), BAD_ARGUMENT + BAD_BINDING) from None


@contextmanager
def raised_as(names: tuple[str, ...]) -> Iterator[None]:
    """Make any GraphrunError from the enclosed work `catchable` by those names."""
    try:
        yield
    except GraphrunError as error:
        raise catchable(error, names) from error.__cause__


def _rebuilt(plain: type, names: tuple[str, ...], args: tuple[object, ...]) -> GraphrunError:
    known = vars(builtins) | getattr(sys.modules.get(ERRORS_MODULE), "__dict__", {})
    others = tuple(kind for name in names if isinstance(kind := known.get(name), type))
    return _combined_class(plain, names, others)(*args)


@cache
def _combined_class(plain: type, names: tuple[str, ...], others: tuple[type, ...]) -> type:
    """Create the exception class that derives from `plain` and `others`, and can be pickled."""
    members = {
        "__module__": plain.__module__,
        "__reduce__": lambda error: (_rebuilt, (plain, names, error.args)),
        "plain_class": plain,
    }
    return type(plain.__name__, (plain, *others), members)
