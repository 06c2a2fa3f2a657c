"""Rewrites a graph so that its sequences need no Python.

A sequence whose items are known disappears. Any other becomes four values, which `If` and `Loop`
pass on like tensors: see `packed_sequence.py`. An insert writes past the end of what the old
sequence can see, so filling one takes time in proportion to its length.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from graphrun.compiler.fusion.nodes import DOMAIN
from graphrun.compiler.lowering.packing.analysis import CHANGES, READERS, SOURCES, packable, uses
from graphrun.compiler.lowering.packing.sequence_map import with_loops_for_maps
from graphrun.inference.folding import FoldPolicy
from graphrun.ir import Graph, Node
from graphrun.ir.names import Names
from graphrun.ops import BoundOp
from graphrun.passes.sequences import STATIC_SEQUENCES
from graphrun.passes.simplify import rewrite_within_memory
from graphrun.rewrite.basic import fold_rules

PACKED_OPS = frozenset({*SOURCES, *CHANGES, *READERS, "SequenceMap"})
_PARTS = ("data", "table", "counts", "ranks")
# The ops whose output sizes come from the table, and what their first step hands to their second.
_PASSED = {"SequenceAt": 1, "ConcatFromSequence": 2}


def with_packed_sequences(graph: Graph, should_fold: FoldPolicy) -> Graph:
    """Rewrite a graph in which no two values share a name. Its inputs and outputs stay."""
    if not any(node.full_op in (*SOURCES, "SequenceMap") for node in graph.all_nodes()):
        return graph
    graph = rewrite_within_memory(graph, [*fold_rules(should_fold), *STATIC_SEQUENCES])
    if not all(_is_jumps(node) for node in graph.all_nodes() if node.subgraphs):
        return graph
    graph = with_loops_for_maps(graph)
    return _SequencePacker(graph).packed()


def _is_jumps(node: Node) -> bool:
    """Whether a node is valid control flow that has jumps. NumPy cannot run our internal ops."""
    bodies = list(node.subgraphs.values())
    if node.full_op == "If":
        return all(not x.inputs and len(x.outputs) == len(node.outputs) for x in bodies)
    is_known = node.full_op in ("Loop", "SequenceMap") or (node.op == "Scan" and node.opset >= 9)
    leading = int(node.op == "Loop")
    inputs = max(2 * leading, len(node.inputs))
    outputs = leading + max(len(node.outputs), leading * (inputs - 2))
    return is_known and len(bodies[0].inputs) == inputs and len(bodies[0].outputs) >= outputs


class _SequencePacker:
    """Replaces each packable sequence by its parts, and the ops on it by internal ones."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._names = graph, Names(graph.all_names())
        names, counts = sorted(packable(graph)), uses(graph)
        # The parts as a sequence is made, and as it is read. They differ if it is shared.
        self._made = {name: self._fresh(name, _PARTS) for name in names}
        self._read = self._made | {x: self._fresh(x, _PARTS) for x in names if counts[x] > 1}

    def packed(self) -> Graph:
        graph = self._graph
        lists = [
            Node("SequenceAsList", self._read[x], (x,), domain=DOMAIN, origin=graph.producers[x])
            for x in dict.fromkeys(graph.outputs)
            if x in self._read
        ]
        return replace(graph, nodes=(*self._nodes(graph), *lists))

    def _fresh(self, stem: str, parts: Iterable[str]) -> tuple[str, ...]:
        return tuple([self._names.fresh(f"{stem}/{part}") for part in parts])

    def _body(self, graph: Graph) -> Graph:
        inputs, outputs = _parts(graph.inputs, self._made), _parts(graph.outputs, self._read)
        return replace(graph, nodes=tuple(self._nodes(graph)), inputs=inputs, outputs=outputs)

    def _nodes(self, graph: Graph) -> Iterator[Node]:
        yield from self._shared(graph.inputs)
        for node in graph.nodes:
            yield from self._replacement(node)
            yield from self._shared(node.outputs)

    def _shared(self, names: Sequence[str]) -> Iterator[Node]:
        for name in names:
            if self._read.get(name) != self._made.get(name):
                yield Node("SequenceShared", self._made[name], self._read[name], domain=DOMAIN)

    def _replacement(self, node: Node) -> Iterator[Node]:
        inputs, outputs = _parts(node.inputs, self._read), _parts(node.outputs, self._made)
        if node.subgraphs:
            opened = node.map_subgraphs(self._body)
            yield replace(opened, inputs=inputs, outputs=outputs, name=node.label)
            return
        if (inputs, outputs) == (node.inputs, node.outputs):
            yield node
            return
        own = Node(node.op, inputs, outputs, BoundOp(node).attributes, domain=DOMAIN, origin=node)
        if node.op == "Optional" and not any(inputs):
            yield replace(own, op="SequenceEmpty", inputs=(), attributes={"is_absent": True})
        elif node.op in ("Identity", "Optional"):
            yield replace(own, op="Move", attributes={})
        elif node.op in _PASSED:
            passed = self._fresh(node.label, ["found"] * _PASSED[node.op])
            yield replace(own, outputs=passed)
            yield replace(own, op=f"Fill{node.op}", inputs=(*passed, *inputs[: len(_PARTS)]))
        else:
            yield own


def _parts(names: Sequence[str], parts: dict[str, tuple[str, ...]]) -> tuple[str, ...]:
    return tuple([part for name in names for part in parts.get(name, (name,))])
