"""What leads to what in a flat list of TensorFlow's nodes, through data and control edges."""

import re
from collections.abc import Iterable, Iterator, Sequence

from graphrun.importers.source import SourceNode, with_nested
from graphrun.ir import Tensor
from graphrun.limits import check_deadline

# The attribute that lists the nodes that must run first.
AFTER = "^"

_WRITES_STATE = re.compile(
    r"Assign|Resource(Scatter|Apply|Sparse|Strided|CountUpTo)|LookupTable(Insert|Remove)"
    r"|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)$"
)


def node_name(value: str) -> str:
    return value.rpartition(":")[0] or value


def port(value: str) -> int:
    return int(value.rpartition(":")[2])


class Dataflow:
    def __init__(self, nodes: Sequence[SourceNode]) -> None:
        self.nodes = {node.name: node for node in nodes}

    def producer(self, value: str) -> SourceNode | None:
        return self.nodes.get(node_name(value)) if ":" in value else None

    def op(self, value: str) -> str | None:
        node = self.producer(value)
        return node.op if node else None

    def origin(self, value: str) -> str:
        """The value of which `value` is a mere copy."""
        for _ in self.nodes:
            node = self.producer(value)
            if node is None or node.op not in ("Identity", "IdentityN"):
                break
            value = node.inputs[port(value)]
        return value

    def upstream(self, names: Iterable[str], *, round_loops: bool = True) -> list[SourceNode]:
        """The nodes of these names and all that they wait for, each after what it waits for.

        The edge that closes a loop does not count for that order, nor at all without `round_loops`.
        """
        order: list[SourceNode] = []
        seen: set[str] = set()
        roots = list(names)
        stack: list[tuple[SourceNode | None, Iterator[str]]] = [(None, iter(roots))]
        while stack:
            check_deadline()
            reader, waits = stack[-1]
            if (name := next(waits, None)) is None:
                stack.pop()
                order += [reader] if reader else []
            elif name in self.nodes and name not in seen:
                node = self.nodes[name]
                if reader and node.op == "NextIteration":
                    roots += [name] if round_loops else []
                else:
                    seen.add(name)
                    stack.append((node, waited_for(node)))
        return order

    def constant(self, value: str) -> Tensor | None:
        node = self.producer(self.origin(value))
        return node.attributes["value"]() if node and node.op == "Const" else None

    def effects(self, names: Iterable[str]) -> list[str]:
        """A value for each node that changes a variable when the nodes of these names run."""
        return [
            f"{node.name}:0"
            for node in self.upstream(names)
            if any(_WRITES_STATE.match(part.op) for part in with_nested([node]))
        ]


def waited_for(node: SourceNode) -> Iterator[str]:
    yield from (node_name(value) for value in node.inputs if ":" in value)
    yield from filter(None, node.attributes.get(AFTER, ()))
