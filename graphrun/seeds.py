"""Where random ops get their seeds in a session, which follows onnxruntime.

`Model.run` sets nothing here: a node with a `seed` then draws the same numbers in every run.
"""

import itertools
import os
from _blake2 import blake2b  # hashlib has the same, but first loads OpenSSL.
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

# `passes/seeding.py` gives these out. float32 holds them exactly, and no model is likely to.
LENT_SEEDS = range(13_579_000, 13_679_000)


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


def fresh_word(stream: SeedStream | None) -> int:
    """Return an int64 to draw from: the next of a stream or, without one, the system's."""
    if stream is None:
        return int.from_bytes(os.urandom(8), signed=True)
    digest = blake2b(f"{stream.seed} {next(stream.draws)}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def run_words() -> tuple[int, ...]:
    """Return the four int64 that a compiled program's random kernels start from, in this run.

    They are for nodes with no seed, for such Dropouts, the number of the session's run, and what
    stands for that number with one of `LENT_SEEDS`. A compiled library puts fresh bits in the last.
    """
    run = session_run.get()
    return fresh_word(run.others), fresh_word(run.dropout), run.number, run.number
