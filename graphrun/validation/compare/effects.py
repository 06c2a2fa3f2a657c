"""How much a change at one place in a graph moves the graph's outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from graphrun.errors import tolerating_failure
from graphrun.ir import Graph, Node, Program, Tensor, Value
from graphrun.limits import current_limits
from graphrun.model import Model
from graphrun.validation.case import Case
from graphrun.validation.compare.metrics import output_error

_WORTH_COMPILING = 16


def effects(case: Case, variants: Iterable[Graph]) -> Iterator[float]:
    """The `output_error` of each variant of the case's graph, or infinity if it fails."""
    for outputs in variant_outputs(case, variants):
        yield math.inf if outputs is None else output_error(case.outputs, outputs)


def effects_of_values(case: Case, values: Mapping[str, Tensor]) -> list[float]:
    """The `output_error` when each of these inner values alone replaces the computed one.

    For many values, compiling the graph once takes less time than the runs that it speeds up.
    """
    if len(values) >= _WORTH_COMPILING:
        with tolerating_failure():
            return _compiled_effects(case, values)
    return list(effects(case, (with_value(case.graph, *item) for item in values.items())))


def variant_outputs(case: Case, variants: Iterable[Graph]) -> Iterator[list[Value] | None]:
    """The outputs of each variant of the case's graph, or None for one that fails.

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
            outputs = _rest_of_run(case, variant, start, values)
        yield outputs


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


def _rest_of_run(
    case: Case, variant: Graph, start: int, live: Mapping[str, Value]
) -> list[Value] | None:
    rest = Graph(variant.nodes[start:], (), variant.outputs, variant.constants)
    known = {**case.feeds, **live}
    feeds = {name: known[name] for name in rest.captures}
    with tolerating_failure():
        return Case(replace(rest, inputs=tuple(feeds)), feeds).run()
    return None


def _compiled_effects(case: Case, values: Mapping[str, Tensor]) -> list[float]:
    """Put a switch behind each value, which chooses between the computed and the given one."""
    graph, feeds = case.graph, dict(case.feeds)
    nodes: list[Node] = []
    for node in graph.nodes:
        outputs = tuple(f"{x}, computed" if x in values else x for x in node.outputs)
        nodes.append(replace(node, outputs=outputs))
        for name in values.keys() & node.outputs:
            switch, given = f"{name}, switch", f"{name}, given"
            nodes.append(Node("Where", (switch, given, f"{name}, computed"), (name,)))
            feeds |= {switch: np.array(False), given: values[name]}
    switched = replace(graph, nodes=tuple(nodes), inputs=tuple(feeds))
    model = Model(
        Program(switched, {}),
        engine="compiled",
        exact=bool(case.epsilon),
        limits=current_limits(),
    )
    usual = list(model.run(feeds).values())
    runs = (model.run(feeds | {f"{name}, switch": np.array(True)}) for name in values)
    return [output_error(usual, list(outputs.values())) for outputs in runs]
