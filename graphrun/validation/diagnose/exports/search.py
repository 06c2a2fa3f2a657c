"""Find the first place where the graph diverges from the module, and prove it by experiment.

The proof: with one value of the graph replaced by the module's tensor, what follows agrees again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from graphrun.ir import Node
from graphrun.ops import Trait, has_trait
from graphrun.validation.case import upstream
from graphrun.validation.compare.distance import is_continuous
from graphrun.validation.compare.rounding import is_exact, is_sum
from graphrun.validation.diagnose.exports.alignment import Alignment, is_distinctive, rough_error
from graphrun.validation.diagnose.exports.scopes import Scopes
from graphrun.validation.references.pytorch.recording import Call, Operation, Snapshot, history

_MOST_OPERATIONS, _MOST_VALUES = 8, 2
# A trial is given up after this many sums, or nodes, have given nothing that the module has.
_MOST_SUMS, _MOST_NODES = 6, 120
_UNRELATED = 0.7  # A relative error.


@dataclass
class Site:
    """The module's `operations` and the graph's `nodes` start from the same values, and diverge.

    Either may be empty. They end in `tensor` and in the value `name`, if that was found.
    """

    operations: list[Operation]
    nodes: list[Node]
    call: Call
    tensor: Snapshot
    name: str | None = None


def first_site(alignment: Alignment, scopes: Scopes, wrong: Sequence[Snapshot]) -> Site | None:
    """The earliest site, or None if the graph computes all that the `wrong` outputs come from."""
    unverified = history(wrong) - alignment.verified_operations
    suspects = [
        operation
        for operation in alignment.recording.operations
        if operation in unverified
        and not operation.is_view
        and any(is_distinctive(x.value) or x in wrong for x in operation.outputs)
    ]
    if (node := _failing_first(alignment)) is not None:
        return site_of_node(alignment, scopes, node, suspects, wrong)
    if not suspects:
        return None
    # An input of the first suspect is tried too, for nodes that the module has nothing for.
    tensors = [x for x in suspects[0].inputs if x.varies]
    tensors += [x for each in suspects[:_MOST_OPERATIONS] for x in each.outputs]
    for tensor in filter(lambda x: is_distinctive(x.value), tensors):
        for name in _counterparts(alignment, scopes, tensor):
            if _repairs(alignment, name, tensor, wrong):
                return _site(alignment, scopes, tensor, name, suspects[0])
    return _unproven_site(alignment, scopes, suspects)


def innermost(alignment: Alignment, call: Call) -> Call:
    """The first call, from this one outwards, whose inputs the graph has."""

    def is_verified(x: Snapshot) -> bool:
        is_given = x.maker is None or x.maker in alignment.verified_operations
        return is_given or not (x.varies and is_distinctive(x.value))

    return next(each for each in call.with_parents() if all(map(is_verified, each.inputs)))


def nodes_before(alignment: Alignment, name: str) -> list[Node]:
    """The unverified nodes that compute a value or, if there are none, those that read it."""
    graph, verified = alignment.graph, alignment.verified_nodes
    nodes = [node for node in upstream(graph, [name], alignment.pairs) if node not in verified]
    return (
        _computing(alignment, nodes)
        or graph.consumers.get(name, [])[:1]
        or [node for node in graph.nodes if name in node.outputs]
    )


def _computing(alignment: Alignment, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that compute on floats, and do not just work out sizes or pass on a constant."""
    return [
        node
        for node in nodes
        if any(
            is_continuous(alignment.values.get(name)) for name in (*node.outputs, *node.inputs[:1])
        )
        and not has_trait(node, Trait.SHAPE_ONLY)
        and not (is_exact(node) and alignment.constants.issuperset(node.reads))
    ]


def _counterparts(alignment: Alignment, scopes: Scopes, tensor: Snapshot) -> Iterator[str]:
    """The values that may stand for a tensor: the nearest, else its module's, else the first."""
    graph, values, maker = alignment.graph, alignment.values, tensor.maker
    unverified = (node for node in graph.nodes if node not in alignment.verified_nodes)
    names = [name for node in unverified for name in node.outputs]
    if not tensor.varies:
        names += graph.constants.keys() - alignment.pairs.keys()

    def fits(name: str) -> bool:
        return is_continuous(values.get(name)) and values[name].size == tensor.value.size

    def dissimilarity(name: str) -> tuple[float, bool]:
        call = scopes.call_of(graph.producers[name]) if name in graph.producers else None
        is_its_own = call and maker and call.name == maker.call.name
        return min(rough_error(tensor.value, values[name]), _UNRELATED), not is_its_own

    yield from sorted(islice(filter(fits, names), 16), key=dissimilarity)[:_MOST_VALUES]
    if maker and maker not in alignment.verified_operations:  # The graph may have left it out.
        yield from [*filter(fits, alignment.names_of(maker.inputs[:1]))][-1:]


def _repairs(alignment: Alignment, name: str, tensor: Snapshot, wrong: Sequence[Snapshot]) -> bool:
    """Whether, with the module's tensor for this value, the graph computes more of the module."""
    known = alignment.verified_operations | history([tensor])
    if name in alignment.graph.outputs:
        return any(all(each.is_view for each in history([x]) - known) for x in wrong)
    sums = 0
    for node, found in islice(alignment.trial(name, tensor), _MOST_NODES):
        if any(not each.is_view for each in history(found) - known):
            return True
        if not set(found).isdisjoint(wrong) and set(node.outputs) & set(alignment.graph.outputs):
            return True
        if (sums := sums + is_sum(node)) > _MOST_SUMS:
            break
    return False


def _site(
    alignment: Alignment, scopes: Scopes, tensor: Snapshot, name: str, following: Operation
) -> Site:
    """The site that ends where the value `name` has been shown to stand for `tensor`."""
    operations, nodes = _operations_before(alignment, tensor), nodes_before(alignment, name)
    if computing := [each for each in operations if not each.is_view]:
        first = next((each for each in computing if each.outputs[0].varies), computing[0])
        return Site(operations, nodes, innermost(alignment, first.call), tensor, name)
    if operations and (name in alignment.pairs or not scopes.call_of(nodes[0])):
        return Site(operations, nodes, innermost(alignment, operations[0].call), tensor, name)
    # The nodes lie between two operations of the module.
    before = (
        {*tensor.maker.call.with_parents()} if tensor.maker else {*alignment.recording.calls[:1]}
    )
    around = next(call for call in following.call.with_parents() if call in before)
    return Site(operations, nodes, scopes.call_of(nodes[0]) or around, tensor, name)


def _operations_before(alignment: Alignment, tensor: Snapshot) -> list[Operation]:
    unverified = history([tensor]) - alignment.verified_operations
    return [each for each in alignment.recording.operations if each in unverified]


def _unproven_site(alignment: Alignment, scopes: Scopes, suspects: Sequence[Operation]) -> Site:
    """The best guess where shapes differ, or too much is wrong for one value to repair."""
    first = next((each for each in suspects if each.outputs[0].varies), suspects[0])
    tensor, graph = first.outputs[0], alignment.graph
    # An exporter folds a BatchNorm into the op before it.
    tensor = next(
        (x.outputs[0] for x in suspects if x.name == "batch_norm" and tensor in x.inputs), tensor
    )
    operations = _operations_before(alignment, tensor)
    read = set(alignment.names_of([x for each in operations for x in each.inputs if x.varies]))
    unverified = _computing(
        alignment, [n for n in graph.nodes if n not in alignment.verified_nodes]
    )
    readers = [node for node in unverified if read.intersection(node.reads)]
    named = [n for n in unverified if (call := scopes.call_of(n)) and call.name == first.call.name]
    own = [node for node in readers if node in named]
    if readers and not own and (call := scopes.call_of(readers[0])):
        # Another module's nodes come first, so the graph does more there than that module did.
        source = next(name for name in readers[0].reads if name in read)
        return Site([], readers[:1], call, alignment.pairs[source][-1])
    nodes = own or readers or named[:8] or unverified[:1]
    return Site(operations, nodes, innermost(alignment, first.call), tensor)


def _failing_first(alignment: Alignment) -> Node | None:
    """The node at which the graph fails, if nothing before it computes other numbers."""
    if not alignment.failure:
        return None
    node = alignment.failure[0]
    before = upstream(alignment.graph, node.outputs, alignment.pairs)[:-1]
    unverified = _computing(
        alignment, [each for each in before if each not in alignment.verified_nodes]
    )
    return node if all(map(is_exact, unverified)) else None


def site_of_node(
    alignment: Alignment,
    scopes: Scopes,
    node: Node,
    suspects: Sequence[Operation],
    wrong: Sequence[Snapshot],
) -> Site:
    """The site of a node that fails or gives another shape, with the node that fixed the size."""
    culprit = with_fixed_size(alignment, node) or node
    held = {x for name in culprit.reads for x in alignment.pairs.get(name, ()) if x.varies}
    readers = (each for each in alignment.recording.operations if held.intersection(each.inputs))
    reader = next(readers, suspects[0] if suspects else None)
    call = scopes.call_of(culprit) or (reader.call if reader else alignment.recording.calls[0])
    return Site([], list(dict.fromkeys((culprit, node))), call, wrong[0])


def with_fixed_size(alignment: Alignment, node: Node) -> Node | None:
    """The node, or one that only moves data to it, whose shape comes from constant integers."""
    graph, current = alignment.graph, node
    while True:
        sizes = [alignment.values[name] for name in current.inputs if name in alignment.constants]
        if any(x.dtype == np.int64 and x.ndim == 1 and x.size > 1 for x in sizes):
            return current
        makers = (
            graph.producers.get(name) for name in current.inputs if name not in alignment.constants
        )
        mover = next((each for each in makers if each and has_trait(each, Trait.MOVES)), None)
        if mover is None:
            return None
        current = mover
