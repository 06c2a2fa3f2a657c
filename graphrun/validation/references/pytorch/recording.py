"""What one run of a PyTorch module did, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphrun.errors import GraphrunError
from graphrun.ir import Tensor


class RecordingError(GraphrunError):
    """The module could not be recorded. That is a limit of graphrun, and no fault of the module."""


@dataclass(eq=False)
class Snapshot:
    """A tensor at one moment: an op that works in place makes a new one.

    `name` is that of a weight or an input. It `varies` if it depends on an input.
    """

    value: Tensor
    maker: Operation | None = None
    name: str = ""
    varies: bool = False


@dataclass(eq=False)
class Call:
    """One call of a module, which may have several. `name` is dotted, and empty for the root."""

    name: str
    kind: str
    parent: Call | None
    inputs: list[Snapshot]
    outputs: list[Snapshot] = field(default_factory=list)

    def with_parents(self) -> Iterator[Call]:
        """This call, and then the calls that enclose it."""
        yield self
        yield from self.parent.with_parents() if self.parent else ()

    def __str__(self) -> str:
        return f"module {self.name!r} ({self.kind})" if self.name else f"{self.kind}.forward"


# Runs an operation again, given values for some of its inputs and changes to its arguments.
Rerun = Callable[[Mapping[Snapshot, Tensor], Mapping[str, Any]], list[Tensor]]


@dataclass(eq=False)
class Operation:
    """One call of a torch function. A view only moves or selects elements."""

    name: str
    call: Call
    inputs: list[Snapshot]
    arguments: Callable[[], dict[str, Any]]
    rerun: Rerun
    is_view: bool = False
    outputs: list[Snapshot] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Decision:
    """Python read a tensor's data, which tracing cannot follow. `after` operations had run."""

    call: Call
    after: int
    line: str
    is_branch: bool


@dataclass
class Recording:
    """One run of a module. Lists are in time order, and `outputs` are by key or by position."""

    operations: list[Operation] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    outputs: dict[str | int, Snapshot] = field(default_factory=dict)


def history(snapshots: Iterable[Snapshot]) -> set[Operation]:
    """The operations that these tensors come from."""
    found: set[Operation] = set()
    pending = list(snapshots)
    while pending:
        if (maker := pending.pop().maker) and maker not in found:
            found.add(maker)
            pending += maker.inputs
    return found
