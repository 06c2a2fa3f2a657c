"""How much a change at one place in a graph moves the graph's outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from graphrun.errors import tolerating_failure
from graphrun.ir import Graph, Tensor, Value
from graphrun.validation.case import Case
from graphrun.validation.compare.metrics import output_error


def effects(case: Case, variants: Iterable[Graph]) -> Iterator[float]:
    """The `output_error` of each variant of the case's graph. One that fails has an infinite one.

    A variant starts with the very nodes of the graph, and only the rest of it is run. So it is
    quickest if the variants come in the order of the first node that they change.
    """
    values, done = dict(case.feeds), 0
    steps = case.steps(values)
    for variant in variants:
        start = _first_change(case.graph, variant)
        if start < done:
            values, done = dict(case.feeds), 0
            steps = case.steps(values)
        with np.errstate(all="ignore"):
            done += sum(1 for _ in islice(steps, start - done))
            effect = _effect(case, variant, start, values)
        yield effect


def with_value(graph: Graph, name: str, value: Tensor) -> Graph:
    """The variant in which `name` is `value`, whatever its node computes."""
    maker = graph.producers[name]
    outputs = tuple(f"{each}, replaced" if each == name else each for each in maker.outputs)
    nodes = tuple(replace(node, outputs=outputs) if node is maker else node for node in graph.nodes)
    return replace(graph, nodes=nodes, constants={**graph.constants, name: value})


def _first_change(graph: Graph, variant: Graph) -> int:
    changed = {name for name, x in variant.constants.items() if x is not graph.constants.get(name)}
    for at, (old, new) in enumerate(zip(graph.nodes, variant.nodes, strict=False)):
        if old is not new or not changed.isdisjoint(old.reads):
            return at
    return min(len(graph.nodes), len(variant.nodes))


def _effect(case: Case, variant: Graph, start: int, live: Mapping[str, Value]) -> float:
    rest = Graph(variant.nodes[start:], (), variant.outputs, variant.constants)
    known = {**case.feeds, **live}
    feeds = {name: known[name] for name in rest.captures}
    with tolerating_failure():
        return output_error(case.outputs, Case(replace(rest, inputs=tuple(feeds)), feeds).run())
    return math.inf
