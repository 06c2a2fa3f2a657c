"""Where a second model loses accuracy, ranked by the effect on the outputs.

A large loss may fade on its way, and a small one grow. So each is planted alone in the first model,
which then runs on to its outputs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphrun.errors import counted
from graphrun.ir import Graph, Node, Value
from graphrun.validation.case import Case
from graphrun.validation.compare.distance import converted, flat
from graphrun.validation.compare.effects import effects, with_value
from graphrun.validation.compare.pairing import overflows
from graphrun.validation.diagnose.evidence import describe_difference
from graphrun.validation.report.results import Finding
from graphrun.validation.report.table import Table
from graphrun.validation.report.words import amount, joined, named

SIDES = ("the first model", "the second model")
_RANKED = 5
# A loss is reported if its effect is at least this share of the largest.
_SHARE_OF_LARGEST = 0.1
# The effect is measured for this many of the largest losses, if their values fit in these bytes.
_MOST_MEASURED, _MOST_BYTES = 96, 1 << 30
# Beside an overflow, a smaller loss than this is not worth measuring.
_BESIDE_OVERFLOW = 0.01


@dataclass
class _Loss:
    """`value` is what the second model makes of `name` when its node's inputs are right."""

    node: Node
    name: str
    value: Value
    size: float
    effect: float = 0.0


class Losses:
    def __init__(self, case: Case, table: Table) -> None:
        self._case, self._table = case, table
        self._losses: dict[Node, _Loss] = {}
        self._overflows: dict[str, tuple[Finding, list[Node]]] = {}
        self._inherited: dict[Node, Node] = {}

    def add(self, name: str, right: Value, own: Value, size: float) -> None:
        node = self._case.graph.producers[name]
        if overflows(right, own):
            self._add_overflow(node, name, right, own)
        elif node not in self._losses or size > self._losses[node].size:
            self._losses[node] = _Loss(node, name, converted(own, flat(right).dtype), size)
            while len(self._losses) > _RANKED and self._is_too_much():
                del self._losses[min(self._losses.values(), key=lambda loss: loss.size).node]

    def add_inherited(self, node: Node, source: Node) -> None:
        """`node` reads what has overflowed in `source`, so its own loss cannot be measured."""
        self._inherited[node] = source

    def findings(self, wrong: Mapping[str, Value], error: float, second: Graph) -> list[Finding]:
        """For the `wrong` outputs, which are off by `error`. Also marks the nodes in the table."""
        for node, source in self._inherited.items():
            self._table.mark(node, "unchecked", f"it inherits the overflow in {source}")
        found = [*self._overflow_findings(), *self._loss_findings(error)]
        for finding, nodes in found:
            for node in nodes:
                self._table.mark(node, "differ", "it loses accuracy")
            finding.remedy = _remedy(finding, len(nodes), second)
        found = found or [self._output_finding(*next(iter(wrong.items())))]
        for finding, nodes in found:
            self._table.attach(finding, nodes)
        return [finding for finding, _ in found]

    def _is_too_much(self) -> bool:
        held = sum(flat(loss.value).nbytes for loss in self._losses.values())
        return len(self._losses) > _MOST_MEASURED or held > _MOST_BYTES

    def _add_overflow(self, node: Node, name: str, right: Value, own: Value) -> None:
        if node.full_op not in self._overflows:
            finding = self._finding(f"The second model overflows {own.dtype} in")
            describe_difference(finding, name, right, own)
            self._overflows[node.full_op] = finding, []
        nodes = self._overflows[node.full_op][1]
        nodes += [node] * (node not in nodes)

    def _overflow_findings(self) -> Iterator[tuple[Finding, list[Node]]]:
        """One for each op. One infinity among a million elements can ruin all that follows."""
        for op, (finding, nodes) in self._overflows.items():
            if len(nodes) == 1:
                finding.message += f" {nodes[0]}."
            else:
                finding.message += f" {len(nodes)} {op} nodes."
                finding.details.insert(0, f"They are {joined([repr(n.label) for n in nodes], 3)}.")
            if readers := [node for node, source in self._inherited.items() if source in nodes]:
                finding.details.append(f"It spreads to the nodes after: {_by_op(readers)}.")
            yield finding, nodes

    def _loss_findings(self, error: float) -> Iterator[tuple[Finding, list[Node]]]:
        ranked = self._ranked()
        least = _SHARE_OF_LARGEST * (
            error if self._overflows else ranked[0].effect if ranked else 0
        )
        ranked = [loss for loss in ranked if loss.effect >= min(least, 1) and loss.effect]
        right = self._case.values([loss.name for loss in ranked[:_RANKED]])
        for loss in ranked[:_RANKED]:
            finding = self._finding(
                f"The second model loses accuracy in {loss.node}, which alone moves the outputs by "
                f"{_size(loss.effect)}."
            )
            finding.effect = loss.effect
            finding.details.append(
                f"The node's own result is off by {amount(loss.size)} (RMS). "
                + _gain([loss], error)
            )
            describe_difference(finding, loss.name, right[loss.name], loss.value)
            yield finding, [loss.node]
        if rest := ranked[_RANKED:]:
            finding = self._finding(
                f"It loses less in {counted(len(rest), 'more node')}: "
                f"{_by_op([loss.node for loss in rest])}."
            )
            finding.effect = _together(rest)
            finding.details.append(
                f"Each alone moves the outputs by up to {_size(rest[0].effect)}, most of all "
                f"{named([loss.node for loss in rest], 3)}. {_gain(rest, error)}"
            )
            yield finding, [loss.node for loss in rest]

    def _ranked(self) -> list[_Loss]:
        graph = self._case.graph
        losses = [self._losses[node] for node in graph.nodes if node in self._losses]
        least = _BESIDE_OVERFLOW if self._overflows else 0
        tensors = [x for x in losses if isinstance(x.value, np.ndarray) and x.size >= least]
        variants = (with_value(graph, loss.name, loss.value) for loss in tensors)
        for loss, effect in zip(tensors, effects(self._case, variants), strict=True):
            loss.effect = self._table[loss.node].effect = effect
        return sorted(losses, key=lambda loss: -loss.effect)

    def _output_finding(self, name: str, value: Value) -> tuple[Finding, list[Node]]:
        graph = self._case.graph
        finding = self._finding(f"The output {name!r} differs, though no single node loses much.")
        describe_difference(finding, name, self._case.outputs[graph.outputs.index(name)], value)
        finding.remedy = "If that is close enough for you, say how close with `--rtol`."
        return finding, [graph.producers[name]] if name in graph.producers else []

    def _finding(self, message: str) -> Finding:
        return Finding("accuracy", message, [], sides=SIDES, sample=self._case.sample)


def _by_op(nodes: Sequence[Node]) -> str:
    ops = Counter(node.full_op for node in nodes)
    return joined([f"{count} {op}" for op, count in ops.most_common()])


def _size(effect: float) -> str:
    return amount(effect) if math.isfinite(effect) else "any amount"


def _together(losses: Sequence[_Loss]) -> float:
    """Errors from separate places are close to independent, so their squares add up."""
    return math.hypot(*(loss.effect for loss in losses))


def _gain(losses: Sequence[_Loss], error: float) -> str:
    if not math.isfinite(error + _together(losses)):
        return ""
    left = math.sqrt(max(error**2 - _together(losses) ** 2, 0))
    after = f"to about {amount(left)}" if left > error / 10 else "nearly to nothing"
    return f"Without this, the outputs' error would fall from {amount(error)} {after}."


def _remedy(finding: Finding, count: int, second: Graph) -> str:
    these = "this node" if count == 1 else "these nodes"
    if not (precision := _precision(second)):
        return f"Compare the weights and attributes of {these} in the two models."
    readers = ", and those that read the result," * (finding.effect is None)
    return (
        f"Keep {these}{readers} in higher precision. `graphrun quantize MODEL SMALL.onnx --to "
        f"{precision} -i INPUTS --max-error 0.01` finds all that must stay, and writes that model."
    )


def _precision(graph: Graph) -> str:
    """The smaller type that the graph's weights are mostly in, if they are in one."""
    if any(node.attributes.get("bits") == 4 for node in graph.all_nodes()):
        return "int4"
    sizes: Counter[str] = Counter()
    for constant in graph.constants.values():
        if isinstance(constant, np.ndarray):
            sizes[constant.dtype.name.removeprefix("u")] += constant.size
    for kind in graph.types.values():
        sizes[getattr(getattr(kind, "dtype", None), "name", "")] += 1
    return max(filter(sizes.get, ("int4", "int8", "float16")), key=sizes.__getitem__, default="")
