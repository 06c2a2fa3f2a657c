"""The records that a profile consists of."""

from typing import NamedTuple

from graphrun.ir.graph import Node


class Timing(NamedTuple):
    """One piece of a profiled run. `runner` is "numpy" or the name of a kernel."""

    nodes: tuple[Node, ...]
    runner: str
    start: float
    seconds: float
    reason: str = ""  # Why NumPy ran it, in the compiled engine.
