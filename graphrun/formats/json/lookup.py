"""What reading a JSON graph needs to know about ops, which live in a layer above this one."""

from collections.abc import Mapping
from typing import Protocol

from graphrun.ir import Node


class OpLookup(Protocol):
    # Whether an unknown op or attribute is an error.
    strict: bool

    def attribute_kinds(self, op: str, opset: int) -> Mapping[str, str | None] | None:
        """Each attribute's type, such as `INTS`, or None if the op is unknown at that opset."""

    def hint(self, node: Node) -> str:
        """A sentence on what an unknown op may have been meant as, or nothing."""

    def check(self, node: Node) -> None:
        """Refuse a node whose op cannot take its inputs, outputs or attributes."""
