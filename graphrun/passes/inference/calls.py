"""What a rule for a node's shapes gets to see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from graphrun.ir import Dim, Node
from graphrun.passes.inference.dims import Dims
from graphrun.passes.inference.facts import MOST_ELEMENTS, UNKNOWN, Fact

Shape: TypeAlias = tuple[Dim, ...]


class UnknownError(Exception):
    """A rule needs what is not known."""


@dataclass(frozen=True, slots=True)
class Call:
    """A node with what is known of its inputs. A rule gives the shape of the output `at`."""

    node: Node
    inputs: Sequence[Fact]
    dims: Dims
    at: int = 0

    def has(self, at: int) -> bool:
        return any(self.node.inputs[at : at + 1])

    def fact(self, at: int) -> Fact:
        return self.inputs[at] if self.has(at) else UNKNOWN

    def shape(self, at: int) -> Shape:
        if (shape := self.fact(at).shape) is None:
            raise UnknownError
        return shape

    def values(self, at: int, attribute: str = "") -> list[Any]:
        """An input's elements, with None for those unknown. Older opsets have an `attribute`."""
        if not self.has(at):
            return list(self.node.attributes.get(attribute, ()))
        if (content := self.inputs[at].content) is not None:
            return content.reshape(-1).tolist()
        match self.shape(at) or (1,):
            case (int(length),) if length <= MOST_ELEMENTS:
                return [None] * length
        raise UnknownError

    def setting(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def broadcast(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
        return tuple(reduce(self.dims.broadcast, dims) for dims in zip(*padded, strict=True))


Rule: TypeAlias = Callable[[Call], Sequence[Dim]]


def attempted(rule: Rule, call: Call) -> Shape | None:
    try:
        return tuple(
            d if isinstance(d, str) or (type(d) is int and d >= 0) else None for d in rule(call)
        )
    except (UnknownError, LookupError, TypeError, ValueError, ArithmeticError):
        return None  # The node may also be faulty.
