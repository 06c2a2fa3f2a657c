"""Cut a graph down to the fewest nodes that still show a fault."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from graphrun.interpreter import Visit
from graphrun.ir import Graph, Node, Value, pruned
from graphrun.validation.case import Case, downstream
from graphrun.validation.references.deploy import type_of

T = TypeVar("T")

_SHORTEST_WINDOW, _LONGEST_WINDOW = 8, 24


def fewest(
    items: Sequence[T], suffice: Callable[[list[T]], bool], deadline: float = math.inf
) -> list[T]:
    """Items that suffice, of which none can be spared. Earlier ones are dropped first."""
    kept = list(items)
    size = len(kept)
    while True:
        size, before, start = max(1, min(size, len(kept)) // 2), len(kept), 0
        while start < len(kept) and time.monotonic() < deadline:
            rest = kept[:start] + kept[start + size :]
            if rest and suffice(rest):
                kept = rest
            else:
                start += size
        if size == 1 and len(kept) == before:
            return kept


def shrunk(case: Case, shows: Callable[[Case], bool], deadline: float) -> Case:
    """The smallest part found by the deadline. It is `case` itself if no part shows the fault."""

    def suffice(nodes: list[Node]) -> bool:
        nonlocal case
        smaller = part(case, set(nodes))
        if found := bool(smaller.graph.outputs) and shows(smaller):
            case = smaller
        return found

    fewest(case.graph.nodes[::-1], suffice, deadline)
    if len(case.graph.nodes) == 1:
        for body in _bodies(case):
            if body.graph.nodes and shows(body):
                return shrunk(body, shows, deadline)
    return case


def windows(case: Case, deadline: float, short_deadline: float) -> Iterator[Case]:
    """Short, overlapping parts of several lengths, until this thread's CPU time is `deadline`.

    The longest cover the whole graph, and shorter ones come only until `short_deadline`.
    By the wall clock, a busy machine would search less, and might reach another verdict.
    """
    graph = case.graph
    varying = _varying(case)
    nodes = [node for node in graph.nodes if not varying.keys().isdisjoint(node.outputs)]
    if len(nodes) <= _SHORTEST_WINDOW:
        return
    length = (len(nodes) + 1) // 2 + min(max(len(nodes) // 8, 2), 8)
    for half in (nodes[:length], nodes[-length:]):
        if time.thread_time() > deadline:
            return
        # What prepares a weight stays with its readers, as optimizers fuse the two.
        weights = [name for node in half for name in node.reads if name not in varying]
        smaller = part(case, {*half, *pruned(graph, weights).nodes})
        if length <= _LONGEST_WINDOW:
            yield smaller
        if length > _LONGEST_WINDOW or time.thread_time() < short_deadline:
            yield from windows(smaller, deadline, short_deadline)


def _varying(case: Case) -> dict[str, Node]:
    """The values that depend on an input."""
    return downstream(case.graph, lambda node: not case.feeds.keys().isdisjoint(node.reads))


def part(case: Case, kept: Collection[Node]) -> Case:
    """Only these nodes. What they read from the others comes in with the value that it had."""
    graph = case.graph
    nodes = tuple(node for node in graph.nodes if node in kept)
    # Optimizers look at who else reads a value, so one that a dropped node read stays visible.
    wanted = {name for node in graph.nodes if node not in kept for name in node.reads}
    wanted.update(graph.outputs)
    outputs = tuple(name for node in nodes for name in node.outputs if name in wanted)
    reads = Graph(nodes, (), outputs).captures
    values = {**case.feeds, **case.values(name for name in reads if name in graph.producers)}
    varying = _varying(case)
    known = {**graph.constants, **values}
    feeds = {
        name: known[name]
        for name in reads
        if name in case.feeds or name in varying or isinstance(known[name], list | dict | None)
    }
    constants = {name: known[name] for name in reads if name not in feeds}
    return _case(replace(graph, nodes=nodes, outputs=outputs, constants=constants), feeds, graph)


def _case(graph: Graph, feeds: Mapping[str, Value], original: Graph) -> Case:
    """The original's inputs keep their declared types, and new ones get their exact shapes."""
    graph = replace(graph, inputs=tuple(feeds))
    types = {name: kind for name, kind in original.types.items() if name in graph.defined}
    for name, value in feeds.items():
        if (name not in original.inputs or name not in types) and (kind := type_of(value)):
            types[name] = kind
    return Case(replace(graph, types=types), feeds)


def _bodies(case: Case) -> list[Case]:
    """The subgraphs of the case's one node that run, each with the inputs of its first run."""
    found: dict[str, Case] = {}

    def visitor(visit: Visit) -> Sequence[Value]:
        for key, body in case.graph.nodes[0].subgraphs.items():
            if key not in found and body.nodes and visit.node is body.nodes[0]:
                fixed = {n: case.graph.constants[n] for n in body.captures if n not in case.feeds}
                given = (*body.required_inputs, *body.captures)
                feeds = {name: visit.scope[name] for name in given if name not in fixed}
                graph = replace(body, constants={**body.constants, **fixed})
                found[key] = _case(graph, feeds, replace(body, inputs=()))
        return visit.outputs()

    if case.graph.nodes[0].subgraphs:
        case.run(visitor)
    return list(found.values())
