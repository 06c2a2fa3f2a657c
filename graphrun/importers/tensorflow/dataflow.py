"""What leads to what in a flat list of TensorFlow's nodes, through data and control edges."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from graphrun.importers.source import SourceNode
from graphrun.ir import Tensor
from graphrun.limits import check_deadline

# The attribute that lists the nodes that must run first.
AFTER = "^"


def node_name(value: str) -> str:
    """The `node` of `node:index`."""
    return value.rpartition(":")[0] or value


def port(value: str) -> int:
    """The `index` of `node:index`."""
    return int(value.rpartition(":")[2])


class Dataflow:
    """Looks up nodes by name, and follows the edges between them."""

    def __init__(self, nodes: Sequence[SourceNode]) -> None:
        self.nodes = {node.name: node for node in nodes}

    def producer(self, value: str) -> SourceNode | None:
        """The node that makes `value`. A function's argument and a model's input have none."""
        name, _, index = value.rpartition(":")
        return self.nodes.get(name) if index.isdecimal() else None

    def op(self, value: str) -> str | None:
        """The op of the node that makes `value`, if any does."""
        node = self.producer(value)
        return node.op if node else None

    def origin(self, value: str, *, through_switches: bool = False) -> str:
        """The value of which `value` is a mere copy."""
        for _ in self.nodes:
            node = self.producer(value)
            if node and node.op == "Switch" and through_switches:
                value = node.inputs[0]
            elif node and node.op in ("Identity", "IdentityN") and port(value) < len(node.inputs):
                value = node.inputs[port(value)]
            else:
                break
        return value

    def upstream(self, names: Iterable[str], *, back_edges: bool = True) -> list[SourceNode]:
        """The nodes of these names and all that they wait for, each after what it waits for.

        The edge that closes a loop does not count for that order, nor at all without `back_edges`.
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
                    roots += [name] if back_edges else []
                else:
                    seen.add(name)
                    stack.append((node, waited_for(node)))
        return order

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These names, and those of all the nodes that wait for them."""
        readers: defaultdict[str, list[str]] = defaultdict(list)
        for node in self.nodes.values():
            for name in waited_for(node):
                readers[name].append(node.name)
        found: set[str] = set()
        reached = set(names)
        while reached:
            found |= reached
            reached = {reader for name in reached for reader in readers[name]} - found
        return found

    def constant(self, value: str) -> Tensor | None:
        """The contents of `value`, if it is a Const node's output or a copy of that."""
        node = self.producer(self.origin(value))
        load = node.attributes.get("value") if node and node.op == "Const" else None
        return load() if callable(load) else None


def waited_for(node: SourceNode) -> Iterator[str]:
    """The names of the nodes that must run before `node`, for their data or by a control edge."""
    yield from (node_name(value) for value in node.inputs if ":" in value)
    yield from filter(None, node.attributes.get(AFTER, ()))
