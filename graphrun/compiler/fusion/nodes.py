"""Fused nodes, and what the steps that make them share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graphrun.ir import Node
from graphrun.ir.names import Names
from graphrun.ops import BoundOp

Key = TypeVar("Key")
Item = TypeVar("Item")

DOMAIN = "graphrun"
_MOST_CACHED = 10_000


class BoundedCache(dict[Key, Item]):
    """A dict that is cleared when full, so that a huge graph's nodes are not all kept bound."""

    def __setitem__(self, key: Key, item: Item) -> None:
        if len(self) >= _MOST_CACHED:
            self.clear()
        super().__setitem__(key, item)


class BoundOps(BoundedCache[Node, BoundOp]):
    def __missing__(self, node: Node) -> BoundOp:
        bound = self[node] = BoundOp(node)
        return bound


@dataclass
class FusionContext:
    """The state that fusion and lowering share. `constants` includes those of subgraphs.

    `overwritable` names the values that their one reader may change in place, and
    `size_operands` those that give another op its sizes.
    """

    constants: dict[str, Any]
    names: Names
    takes_epilogue: Callable[[Node], bool]
    bound: BoundOps = field(default_factory=BoundOps)
    overwritable: set[str] = field(default_factory=set)
    size_operands: set[str] = field(default_factory=set)


def fused_node(op: str, nodes: Sequence[Node], **attributes: Any) -> Node:
    inside = {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys(name for node in nodes for name in node.reads if name not in inside)
    attributes["parts"] = tuple(nodes)
    return Node(op, tuple(reads), nodes[-1].outputs, attributes, domain=DOMAIN)


def parts(node: Node) -> tuple[Node, ...]:
    return node.attributes.get("parts", ()) if node.domain == DOMAIN else ()


def is_internal(node: Node) -> bool:
    """Whether the node is or holds an op of the compiler's own, which NumPy cannot run."""
    inside = (each for body in node.subgraphs.values() for each in body.all_nodes())
    return any(each.domain == DOMAIN and not parts(each) for each in (node, *inside))


def leaves(node: Node) -> tuple[Node, ...]:
    """The graph's own nodes that a node stands for."""
    if node.domain != DOMAIN:
        return (node,)
    if node.origin and not parts(node):
        return (node.origin,)
    return tuple(leaf for part in parts(node) for leaf in leaves(part))


def without_epilogue(node: Node) -> tuple[Node, Node | None]:
    """Split a node into its main node and its epilogue, which may be None."""
    return parts(node) if node.full_op == f"{DOMAIN}.WithEpilogue" else (node, None)  # type: ignore[return-value]
