"""Conditionals and loops."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphrun.errors import require
from graphrun.importers.complex_values import Complex
from graphrun.importers.control import branch, while_loop
from graphrun.importers.converter import Converter, fixed
from graphrun.importers.slicing import FAR
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow
from graphrun.importers.tensorflow.ops.lists import Blank, as_var, scanned
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir import Tensor
from graphrun.ir.builder import Var

# Which inputs of a write are the list, the index and the item.
_WRITES = {"TensorListSetItem": (0, 1, 2), "TensorArrayWriteV3": (3, 1, 2)}


class _Carrier:
    """Turns a body's results into Vars, which a branch can give and a loop can carry, and back."""

    def __init__(self, b: Converter) -> None:
        self._b = b
        self._complex_places: set[int] = set()

    def packed(self, values: Sequence[Any]) -> list[Var]:
        self._complex_places |= {at for at, x in enumerate(values) if isinstance(x, Complex)}
        return [x.pairs(self._b) if isinstance(x, Complex) else as_var(self._b, x) for x in values]

    def unpacked(self, values: Sequence[Var]) -> tuple[Any, ...]:
        return tuple(
            Complex.from_pairs(self._b, x) if at in self._complex_places else x
            for at, x in enumerate(values)
        )

    def results(self, body: SourceGraph, values: Sequence[Any]) -> list[Var]:
        return self.packed(self._b.inline(body, *values))


@tf_op("If", "StatelessIf")
def if_(
    b: Converter, condition: Var, *values: Any, then_branch: SourceGraph, else_branch: SourceGraph
) -> tuple[Any, ...]:
    """Run one of two branches. A condition that is no scalar is true unless it is empty."""
    condition = b.Size(condition) > 0 if condition.rank else condition.astype(bool)
    carrier = _Carrier(b)
    then, otherwise = (
        partial(carrier.results, body, values) for body in (then_branch, else_branch)
    )
    return carrier.unpacked(branch(b, condition, then, otherwise))


@tf_op("Case", "StatelessCase")
def case(
    b: Converter, index: Var, *values: Any, branches: Sequence[SourceGraph]
) -> tuple[Any, ...]:
    """Run the branch of that index.

    An index out of range takes the last branch. TensorFlow 1's may be a bool.
    """
    require(len(branches) > (index.dtype == np.bool_), "it has too few branches.")
    if index.dtype == np.bool_:
        return if_(b, index, *values, then_branch=branches[1], else_branch=branches[0])
    carrier = _Carrier(b)
    rest: Callable[[], Sequence[Var]] = partial(carrier.results, branches[-1], values)
    for at in reversed(range(len(branches) - 1)):
        taken = partial(carrier.results, branches[at], values)
        rest = partial(branch, b, b.Equal(index, at), taken, rest)
    return carrier.unpacked(rest())


@tf_op("Switch")
def switch(b: Converter, x: Any, predicate: Var, *, node: SourceNode) -> tuple[Any, Any]:
    """Pass on a value that no Merge follows, as when an output is taken from within a branch."""
    taken = int(fixed(predicate, "predicate, since no Merge follows,").item())
    require(not any(node.outputs[1 - taken : 2 - taken]), "its branch is never taken.")
    return x, x


@tf_op("While", "StatelessWhile")
def while_(
    b: Converter,
    *values: Any,
    cond: SourceGraph,
    body: SourceGraph,
    may_be_ragged: Collection[int] = (),
) -> tuple[Any, ...]:
    """Convert a loop.

    A list that the loop only reads stays outside it, and one that it only fills is scanned,
    unless its items may differ in shape.
    """
    is_valid = len(values) == len(body.inputs) == len(body.outputs) and cond.outputs
    require(is_valid, "its body does not take and give its values, or it has no condition.")
    flow = Dataflow(body.nodes)
    results = dict(zip(body.inputs, map(flow.origin, body.outputs), strict=True))
    found = _fillings(flow, body, results, values)
    fillings = {at: filling for at, filling in found.items() if at not in may_be_ragged}
    changed = (at for at, (name, result) in enumerate(results.items()) if result != name)
    carried = [at for at in changed if at not in fillings]
    outputs = [body.outputs[at] for at in carried] + [filling.item for filling in fillings.values()]

    carrier = _Carrier(b)

    def all_values(current: Sequence[Var]) -> list[Any]:
        now = dict(zip(carried, carrier.unpacked(current[: len(carried)]), strict=True))
        return [now.get(at, value) for at, value in enumerate(values)]

    ends = while_loop(
        b,
        lambda *current: b.inline(cond, *all_values(current))[0].astype(bool),
        lambda *current: carrier.results(replace(body, outputs=outputs), all_values(current)),
        carrier.packed([values[at] for at in carried]),
    )
    finals = all_values(ends)
    for (at, filling), rows in zip(fillings.items(), ends[len(carried) :], strict=True):
        rows = b.Slice(rows, [-1], [FAR], [0]) if filling.overwrites else rows
        finals[at] = scanned(b, rows, values[at])
    return tuple(finals)


class _Filling(NamedTuple):
    """How a loop fills a list: each turn writes `item` at the turn's number, or always at 0."""

    item: str
    overwrites: bool


def _fillings(
    flow: Dataflow, body: SourceGraph, results: dict[str, str], values: Sequence[Any]
) -> dict[int, _Filling]:
    """Find the blank lists that the body writes once and never reads, by their input's index."""
    nodes = (node for node in body.needed(body.outputs) if not node.op.startswith("Identity"))
    reads = Counter(flow.origin(value) for node in nodes for value in node.inputs)
    reads.update(results.values())
    starts = dict(zip(results, values, strict=True))

    def counts_turns(name: str) -> bool:
        start, step = starts.get(name), flow.producer(results.get(name, ""))
        if not isinstance(start, Var) or not step or step.op not in ("Add", "AddV2"):
            return False
        adds_one = flow.origin(step.inputs[0]) == name and _is(flow.constant(step.inputs[1]), 1)
        return adds_one and _is(start.constant, 0)

    found = {}
    for at, (name, result) in enumerate(results.items()):
        write = flow.producer(result)
        if isinstance(values[at], Blank) and write and write.op in _WRITES:
            target, index, item = (flow.origin(write.inputs[k]) for k in _WRITES[write.op])
            overwrites = _is(flow.constant(index), 0)
            is_private = target == name and reads[name] == reads[result] == 1
            if is_private and (overwrites or counts_turns(index)):
                found[at] = _Filling(item, overwrites)
    return found


def _is(constant: Tensor | None, number: int) -> bool:
    return constant is not None and constant.tolist() == number
