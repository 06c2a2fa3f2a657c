"""Put the differences between two models into words."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from graphrun.errors import counted
from graphrun.ir import Graph, Node, Tensor, describe
from graphrun.validation.case import constant_values
from graphrun.validation.compare.changes import Difference, GraphDiff, as_tensor, with_inner
from graphrun.validation.compare.distance import gaps, is_continuous
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.diagnose.evidence import common_pattern
from graphrun.validation.report.results import Change
from graphrun.validation.report.table import attribute_text
from graphrun.validation.report.words import amount, joined, named

# Sizes and axes are shown whole. Of other data, a report shows at most one element.
_MOST_AXES = 8


def change_of(difference: Difference) -> Change:
    """Describe a difference in a clause, such as "the op is Sub instead of Add"."""
    what, name, old, new = difference.what, difference.name, difference.old, difference.new
    if what == "op":
        text = f"the op is {new} instead of {old}"
    elif what == "input":
        text = f"it reads {new!r} instead of {old!r}"
    elif what == "weight" and (old is None or new is None):
        text = f"the weight {name!r} is {'new' if old is None else 'missing'}"
    elif difference.is_precision:
        text = f"the {what} {name!r} is rounded from {old.dtype} to {new.dtype}"
    else:
        text = f"the {what} {name!r} {_contrast(old, new)}"
    return Change(difference.node.label, what, name, text)


def rewritten(diff: GraphDiff, ours: Iterable[Node], theirs: Iterable[Node]) -> str:
    """A clause on the nodes that have no counterpart, or nothing if all have one."""
    old, new = (
        [x.full_op for x in with_inner(nodes) if x not in diff.aligned and x.op != "Constant"]
        for nodes in (ours, theirs)
    )
    if old == new:
        return ""
    return f"it has {joined(new) or 'no node'} where the first model has {joined(old) or 'none'}"


def summary(differences: Sequence[Difference], most: int = 3) -> str:
    """List the first few differences, each with its node."""
    shown = [f"in {each.node}, {change_of(each).description}" for each in differences[:most]]
    rest = len(differences) - most
    return "; ".join(shown + [f"and {counted(rest, 'more change')}"] * (rest > 0))


def changed_branches(diff: GraphDiff, ran: Container[Node] = ()) -> str:
    """A sentence on how the two models differ in subgraph nodes that are not among `ran`."""
    ours, theirs = (
        [x for x in _conditional_nodes(graph) if not (x in ran or x in diff.unchanged)]
        for graph in (diff.first, diff.second)
    )
    in_place_first = sorted(ours, key=lambda node: node not in diff.aligned)
    differences = [each for node in in_place_first for each in diff.differences.get(node, ())]
    if differences:
        return f"The models differ in a branch: {summary(differences)}."
    if ours or theirs:
        side = "first" if ours else "second"
        return f"Only the {side} model has this in a branch: {named(ours or theirs, 3)}."
    return ""


def _conditional_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes that run for some inputs and not for others."""
    constants = constant_values(graph)
    for node in graph.nodes:
        if node.subgraphs and not (node.op == "If" and node.inputs[0] in constants):
            yield from (x for x in with_inner([node]) if x is not node and x.op != "Constant")


def _contrast(old: object, new: object) -> str:
    first, second = as_tensor(old), as_tensor(new)
    if first is None or second is None:
        return f"is {_shown(new)} instead of {_shown(old)}"
    if is_continuous(first) and is_continuous(second) and first.dtype != second.dtype:
        first, second = first.astype(np.float64), second.astype(np.float64)
    size = max(first.size, second.size)
    is_small = size == 1 or (first.dtype == np.int64 and size <= _MOST_AXES)
    is_tensor = isinstance(old, np.ndarray)
    if (first.dtype != second.dtype and is_tensor) or (
        first.shape != second.shape and not is_small
    ):
        if first.shape == second.T.shape and np.array_equal(first, second.T) and first.ndim > 1:
            return "is transposed"
        return f"is {describe(second)} instead of {describe(first)}"
    if is_small:
        return f"is {_shown(new)} instead of {_shown(old)}"
    return _element_contrast(first, second)


def _element_contrast(old: Tensor, new: Tensor) -> str:
    changed = gaps(old, new) > 0
    count = int(np.count_nonzero(changed))
    text = f"differs in {count:,} of {counted(old.size, 'element')}"
    if old.ndim == 2 and len(old) == old.shape[1] and np.array_equal(old, new.T):
        return "is transposed"
    if count < 4 or old.dtype == object:
        index = np.unravel_index(changed.argmax(), old.shape)
        values = [_shown(np.asarray(each[index], each.dtype)) for each in (new, old)]
        return f"{text}: at {[*map(int, index)]} it is {values[0]} instead of {values[1]}"
    if is_continuous(old):
        text += f", by {amount(relative_error(old, new))} (RMS)"
    pattern = common_pattern(old, new, changed).strip(" .")
    return f"{text}: {pattern[0].lower()}{pattern[1:]}" if pattern else text


def _shown(value: object) -> str:
    if isinstance(value, np.ndarray):
        items = tuple(value.ravel().tolist())
        value = items if value.ndim else items[0]
    if isinstance(value, str):
        return repr(attribute_text(value))
    return "unset" if value is None else attribute_text(value)
