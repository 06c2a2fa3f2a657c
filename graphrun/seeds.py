"""Where random ops get their seeds in a session, which follows onnxruntime.

`Model.run` sets nothing here: a node with a `seed` then draws the same numbers in every run.
"""

import itertools
import os
import struct
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class SeedStream:
    """A seed for the nodes that have none, and the count of the draws that were made from it."""

    seed: int
    draws: Iterator[int] = field(default_factory=itertools.count)


class SessionRun(NamedTuple):
    """The number of a session's run, and the streams for its Dropouts and its other random ops."""

    number: int = 0
    dropout: SeedStream | None = None
    others: SeedStream | None = None


_NO_SESSION = SessionRun()
session_run: ContextVar[SessionRun] = ContextVar("session run", default=_NO_SESSION)


def run_words() -> tuple[int, ...]:
    """Return the four int64 that a compiled program's random kernels start from, in this run."""
    return *struct.unpack("2q", os.urandom(16)), session_run.get().number, 0
