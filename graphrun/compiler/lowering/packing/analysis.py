"""Finds the sequences that can be packed, and how many nodes may insert into each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from graphrun.inference import Scope
from graphrun.ir import Graph, Node
from graphrun.ir.dtypes import is_plain
from graphrun.passes.sequences import has_valid_dtypes

# The ops that make a sequence, those that give one for another, and those that only look at one.
SOURCES = ("SequenceEmpty", "SequenceConstruct", "SplitToSequence")
CHANGES = ("SequenceInsert", "SequenceErase", "Identity", "Optional", "OptionalGetElement")
READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence", "OptionalHasElement")
_ITEMS = {
    "SequenceConstruct": slice(None),
    "SplitToSequence": slice(1),
    "SequenceInsert": slice(1, 2),
}


def packable(graph: Graph) -> set[str]:
    """The sequences of numbers that the graph makes, and that meet only the ops that we pack.

    One that the model gives has to become a Python list, which pays only if a loop fills it.
    """
    neighbours: defaultdict[str, set[str]] = defaultdict(set)
    refused, looped = {*graph.inputs, ""}, set[str]()
    for node, scope in _with_scopes(graph, Scope(trusts_declared=False)):
        links = list(_links(node)) if _holds_numbers(node, scope) else []
        mentioned = Counter((*node.inputs, *node.outputs))
        mentioned.update(x for body in node.subgraphs.values() for x in body.inputs + body.outputs)
        refused.update(mentioned - Counter(name for link in links for name in link))
        looped.update(node.outputs if node.full_op == "Loop" else ())
        for link in links:
            for name in link:
                neighbours[name].update(link)
    refused.update(name for part in graph.walk() for name in part.constants)
    refused |= set(graph.outputs) - _reached(looped, neighbours)
    sources = (node.outputs[0] for node in graph.all_nodes() if node.full_op in SOURCES)
    return _reached(sources, neighbours) - _reached(refused, neighbours)


def _with_scopes(graph: Graph, scope: Scope) -> Iterator[tuple[Node, Scope]]:
    scope.learn(graph)
    for node in graph.nodes:
        yield node, scope
        for body in node.subgraphs.values():
            yield from _with_scopes(body, scope.inside(node, body))


def _holds_numbers(node: Node, scope: Scope) -> bool:
    """Whether a node on sequences is valid, and what it puts into one is a tensor of numbers."""
    if node.full_op not in (*_ITEMS, "SequenceAt", "SequenceErase"):
        return True
    dtypes = map(scope.dtype, node.inputs[_ITEMS.get(node.op, slice(0))])
    return all(x is not None and is_plain(x) for x in dtypes) and has_valid_dtypes(node, scope)


def _links(node: Node) -> Iterable[tuple[str, ...]]:
    """The node's values that may be sequences, in groups that must be stored alike."""
    if node.full_op == "If":
        return zip(node.outputs, *(body.outputs for body in node.subgraphs.values()), strict=True)
    if node.full_op == "Loop":
        body, finals = node.subgraphs["body"], (*node.outputs, *[""] * len(node.inputs))
        return zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], finals, strict=False)
    if node.full_op in SOURCES:
        return [node.outputs]
    if node.full_op in READERS:
        return [node.inputs[:1]]
    return [(*filter(None, node.inputs[:1]), *node.outputs)] if node.full_op in CHANGES else []


def _reached(start: Iterable[str], neighbours: dict[str, set[str]]) -> set[str]:
    found = set(pending := list(start))
    while pending:
        pending += (new := neighbours.get(pending.pop(), set()) - found)
        found |= new
    return found


def uses(graph: Graph) -> Counter[str]:
    """How often one run may hand each value on, or insert into it. 2 stands for any more."""
    counts = Counter(graph.outputs)
    for node in graph.nodes:
        counts.update(() if node.full_op in READERS else node.inputs)
        inside = Counter[str]()
        for body in node.subgraphs.values():
            inside |= (own := uses(body))
            if node.full_op != "If":
                inside.update({name: own[name] for name in body.captures})
        counts.update(inside)
    return counts
