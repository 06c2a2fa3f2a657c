"""Conditionals and loops."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import Converter, fixed
from graphrun.importers.slicing import FAR
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow
from graphrun.importers.tensorflow.ops.lists import COUNTER, FLAG, Blank, as_var, filled, shaped
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Var
from graphrun.passes.inference.facts import either

Branch = Callable[[], Sequence[Any]]

# Which inputs of a write are the list, the index and the item.
_WRITES = {"TensorListSetItem": (0, 1, 2), "TensorArrayWriteV3": (3, 1, 2)}


def _choice(b: Converter, condition: Var, then: Branch, otherwise: Branch) -> tuple[Any, ...]:
    if condition.constant is not None:
        return tuple(then() if condition.constant.item() else otherwise())

    def results(branch: Branch) -> list[Var]:
        return [as_var(b, value) for value in branch()]

    first, second = (b.subgraph(partial(results, branch)) for branch in (then, otherwise))
    return b.If(condition, then_branch=first, else_branch=second, outputs=len(first.outputs))


@tf_op("If", "StatelessIf")
def if_(
    b: Converter, condition: Var, *values: Any, then_branch: SourceGraph, else_branch: SourceGraph
) -> tuple[Any, ...]:
    """A condition that is no scalar is true unless it is empty."""
    condition = b.Size(condition) > 0 if condition.rank else condition.astype(bool)
    then, otherwise = (partial(b.inline, body, *values) for body in (then_branch, else_branch))
    return _choice(b, condition, then, otherwise)


@tf_op("Case", "StatelessCase")
def case(
    b: Converter, index: Var, *values: Any, branches: Sequence[SourceGraph]
) -> tuple[Any, ...]:
    """An index out of range takes the last branch. TensorFlow 1's may be a bool."""
    if index.dtype == np.bool_:
        return if_(b, index, *values, then_branch=branches[1], else_branch=branches[0])

    def from_branch(at: int) -> Sequence[Any]:
        taken = partial(b.inline, branches[at], *values)
        if at == len(branches) - 1:
            return taken()
        return _choice(b, b.Equal(index, at), taken, partial(from_branch, at + 1))

    return tuple(from_branch(0))


@tf_op("Switch")
def switch(b: Converter, x: Any, predicate: Var, *, node: SourceNode) -> tuple[Any, Any]:
    """One that no Merge follows, as when an output is taken from within a branch."""
    taken = int(fixed(predicate, "predicate, since no Merge follows,").item())
    require(not any(node.outputs[1 - taken : 2 - taken]), "its branch is never taken.")
    return x, x


@tf_op("While", "StatelessWhile")
def while_(b: Converter, *values: Any, cond: SourceGraph, body: SourceGraph) -> tuple[Any, ...]:
    """A value that the body only hands on is read from outside, and a list that it only fills
    becomes a scan output. The rest are carried."""
    plan = _Plan.of(body, values)
    body = replace(body, outputs=[*(body.outputs[at] for at in plan.carried), *plan.items.values()])

    def with_carried(carried: Sequence[Any]) -> list[Any]:
        changed = dict(zip(plan.carried, carried, strict=False))
        return [changed.get(at, value) for at, value in enumerate(values)]

    def goes_on(now: Sequence[Any]) -> Var:
        flag = b.inline(cond, *now)[0].astype(bool)
        return flag if flag.rank == 0 else b.Reshape(flag, [])

    def step(_: Var, __: Var, *carried: Var) -> list[Var]:
        results = [as_var(b, value) for value in b.inline(body, *with_carried(carried))]
        return [goes_on(with_carried(results)), *results]

    initial = [as_var(b, values[at]) for at in plan.carried]
    require(initial, "nothing changes in its loop.")
    # A size that changes from one round to the next must not be folded into the body.
    types, settled = [x.type for x in initial], None
    while types != settled:
        graph, settled = b.subgraph(step, COUNTER, FLAG, *types), types
        types = list(map(either, types, map(graph.types.get, graph.outputs[1:])))
    results = b.Loop(None, goes_on(values), *initial, body=graph, outputs=len(body.outputs))
    finals = with_carried(results)
    for at, rows in zip(plan.items, results[len(initial) :], strict=True):
        written = b.Slice(rows, [-1], [FAR], [0]) if at in plan.last else rows
        finals[at] = filled(b, shaped(b, written, values[at].shape, 1), values[at].length)
    return tuple(finals)


@dataclass(frozen=True)
class _Plan:
    """By a loop variable's place: whether it is carried, or else the item that each round writes.

    A list in `last` has each item written over the one before, at index 0.
    """

    carried: list[int]
    items: dict[int, str]
    last: set[int]

    @classmethod
    def of(cls, body: SourceGraph, values: Sequence[Any]) -> "_Plan":
        flow = Dataflow(body.nodes)
        results = dict(zip(body.inputs, map(flow.origin, body.outputs), strict=True))
        nodes = (node for node in body.needed(body.outputs) if not node.op.startswith("Identity"))
        reads = Counter(flow.origin(value) for node in nodes for value in node.inputs)
        reads.update(results.values())

        def counts_rounds(name: str, start: Any) -> bool:
            node = flow.producer(results[name])
            if not isinstance(start, Var) or not node or node.op not in ("Add", "AddV2"):
                return False
            is_step = flow.origin(node.inputs[0]) == name and _is(flow.constant(node.inputs[1]), 1)
            return is_step and _is(start.constant, 0)

        counters = {name for name, x in zip(results, values, strict=True) if counts_rounds(name, x)}
        plan = cls([], {}, set())
        for at, (name, result) in enumerate(results.items()):
            write = flow.producer(result)
            if isinstance(values[at], Blank) and write and write.op in _WRITES:
                target, index, item = (flow.origin(write.inputs[k]) for k in _WRITES[write.op])
                is_first = _is(flow.constant(index), 0)
                is_private = target == name and reads[name] == reads[result] == 1
                if is_private and (is_first or index in counters):
                    plan.items[at] = item
                    plan.last.update([at] * is_first)
            if result != name and at not in plan.items:
                plan.carried.append(at)
        return plan


def _is(constant: Any, number: int) -> bool:
    return constant is not None and constant.tolist() == number
