"""Where a second model's results differ, ranked by the effect on the outputs.

A large loss may fade on its way, and a small one grow. So each is planted alone in the first model,
which then runs on to its outputs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import counted
from graphrun.ir import Graph, Node, Value, pruned
from graphrun.validation.case import Case, constant_values
from graphrun.validation.compare.changes import Difference, GraphDiff
from graphrun.validation.compare.distance import Tolerance, converted, flat, is_continuous
from graphrun.validation.compare.effects import effects_of_values
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.compare.pairing import overflows
from graphrun.validation.compare.sensitivity import MARGIN, Judge
from graphrun.validation.compare.verdict import Status, is_minor, verdict_on
from graphrun.validation.diagnose.changes import change_of, rewritten, summary
from graphrun.validation.diagnose.evidence import describe_difference
from graphrun.validation.report.results import Change, Finding
from graphrun.validation.report.table import Table
from graphrun.validation.report.words import SIDES_OF_MODELS, amount, joined, named

_RANKED = 5
# A loss of precision is reported if its effect is at least this share of the largest.
_SHARE_OF_LARGEST = 0.1
# The effect is measured for this many of the largest losses, if their values fit in these bytes.
_MOST_MEASURED, _MOST_BYTES = 96, 1 << 30
# Beside an overflow, a smaller loss than this is not worth measuring.
_BESIDE_OVERFLOW = 0.01
# In up to this many nodes, rounding has no room to grow.
_FEW_NODES = 12


@dataclass(eq=False)
class _Loss:
    """`value` is what the second model makes of `right`, when its nodes get the right inputs.

    `name` is the first model's name for it, and `own_name` the second's.
    """

    diff: GraphDiff
    own_name: str
    right: Value
    value: Value
    size: float
    effect: float = 0.0

    @property
    def name(self) -> str:
        return self.diff.pairs[self.own_name].partner

    @property
    def node(self) -> Node:
        return self.diff.first.producers[self.name]

    @cached_property
    def segments(self) -> tuple[list[Node], list[Node]]:
        return self.diff.segments(self.own_name)


class Losses:
    """The values of one sample that the second model computes otherwise from equal inputs."""

    def __init__(self, case: Case, diff: GraphDiff, table: Table) -> None:
        self._case, self._diff, self._table = case, diff, table
        self.nodes: set[Node] = set()  # Those with any loss, even one too small to be kept.
        self.is_complete = True  # Whether all was compared, up to the outputs.
        self._losses: dict[str, _Loss] = {}
        self._overflows: dict[str, tuple[Finding, list[Node]]] = {}
        self._inherited: dict[Node, Node] = {}
        self._ranking: list[_Loss] | None = None

    def add(self, own_name: str, right: Value, own: Value, size: float) -> None:
        """Record what the second model makes of a paired value, which is off by `size`."""
        loss = _Loss(self._diff, own_name, right, converted(own, flat(right).dtype), size)
        self.nodes.update(loss.segments[0])
        if overflows(right, own):
            self._add_overflow(loss.node, loss.name, right, own)
        elif loss.name not in self._losses or size > self._losses[loss.name].size:
            self._losses[loss.name] = loss
            while len(self._losses) > _RANKED and self._is_too_much():
                del self._losses[min(self._losses.values(), key=lambda loss: loss.size).name]

    def add_inherited(self, node: Node, source: Node) -> None:
        """`node` reads what has overflowed in `source`, so its own loss cannot be measured."""
        self._inherited[node] = source

    def status(self, outputs: Sequence[str], error: float) -> Status:
        """What the nodes say about outputs that are off by `error`.

        They differ if a loss that is no rounding accounts for that error, and agree if all losses
        are rounding. Values that are paired wrongly can leave the question open.
        """
        if self._overflows:
            return "differ"
        by_size = sorted(self._losses.values(), key=lambda loss: -loss.size)
        if self.is_complete and all(self._status(loss) == "agree" for loss in by_size):
            return "agree"
        causes = (
            loss
            for loss in self._ranked(outputs)
            if _SHARE_OF_LARGEST * error <= loss.effect <= MARGIN * error
        )
        return "differ" if any(self._status(loss) == "differ" for loss in causes) else "unchecked"

    def findings(self, wrong: Mapping[str, Value], error: float) -> list[Finding]:
        """Explain the `wrong` outputs, which are off by `error`, and mark the nodes to blame."""
        for node, source in self._inherited.items():
            self._table.mark(node, "unchecked", f"it inherits the overflow in {source}")
        found = [*self._overflow_findings(), *self._loss_findings([*wrong], error)]
        for _, nodes in found:
            for node in nodes:
                self._table.mark(node, "differ", "the second model gives another result")
        found = found or [self._output_finding(*next(iter(wrong.items())))]
        for finding, nodes in found:
            self._table.attach(finding, nodes)
        return [finding for finding, _ in found]

    def edits(self, differences: Iterable[Difference]) -> list[Difference]:
        """Drop the differences that come from the second model's being a smaller copy."""
        return [x for x in differences if not self._precision or _is_edit(x, self._diff)]

    def _status(self, loss: _Loss) -> Status:
        """Whether one loss is more than the rounding of the few nodes that make it."""
        is_small = is_minor(loss.right, loss.value, self._case.epsilon)
        if not is_small and self._edits(loss):
            return "differ"
        nodes = loss.segments[0]
        graph = Graph(tuple(nodes), (), (loss.name,), self._case.graph.constants)
        feeds = {name: self._segment_inputs[name] for name in graph.captures}
        part = Case(replace(graph, inputs=tuple(feeds)), feeds)
        status, _ = verdict_on(Judge(part, [loss.right], Tolerance(), worst=True), 0, loss.value)
        varying = [node for node in nodes if self._constants.isdisjoint(node.outputs)]
        is_short = len(varying) <= _FEW_NODES and not any(node.subgraphs for node in nodes)
        return "unchecked" if status == "agree" and not (is_small or is_short) else status

    @cached_property
    def _constants(self) -> set[str]:
        return constant_values(self._case.graph)

    @cached_property
    def _segment_inputs(self) -> dict[str, Value]:
        graph = self._case.graph
        parts = (Graph(tuple(loss.segments[0]), (), ()) for loss in self._losses.values())
        names = {name: None for part in parts for name in part.captures if name in graph.producers}
        return {**self._case.feeds, **self._case.values(names)}

    def _differences(self, loss: _Loss) -> list[Difference]:
        found = self._diff.differences_in(loss.segments[0])
        return [each for each in found if each.node in self._table.ran]

    def _edits(self, loss: _Loss) -> list[Difference]:
        return self.edits(self._differences(loss))

    @cached_property
    def _precision(self) -> str:
        """The smaller type that the second model is a copy in, if it is one."""
        second = _precision(self._diff.second)
        return second if second != _precision(self._diff.first) else ""

    def _is_too_much(self) -> bool:
        held = sum(2 * flat(loss.value).nbytes for loss in self._losses.values())
        return len(self._losses) > _MOST_MEASURED or held > _MOST_BYTES

    def _add_overflow(self, node: Node, name: str, right: Value, own: Value) -> None:
        if node.full_op not in self._overflows:
            finding = self._finding(f"The second model overflows {own.dtype} in")
            describe_difference(finding, name, right, own)
            self._overflows[node.full_op] = finding, []
        nodes = self._overflows[node.full_op][1]
        nodes += [node] * (node not in nodes)

    def _overflow_findings(self) -> Iterator[tuple[Finding, list[Node]]]:
        """A finding for each op that overflows. One infinity can ruin all that follows."""
        for op, (finding, nodes) in self._overflows.items():
            if len(nodes) == 1:
                finding.message += f" {nodes[0]}."
            else:
                finding.message += f" {len(nodes)} {op} nodes."
                finding.details.insert(0, f"They are {joined([repr(n.label) for n in nodes], 3)}.")
            if readers := [node for node, source in self._inherited.items() if source in nodes]:
                finding.details.append(f"It spreads to the nodes after: {_by_op(readers)}.")
            these = f"{_these(nodes)}, and those that read the result,"
            finding.remedy = _keep_precise(these, _precision(self._diff.second) or "float16")
            yield finding, nodes

    def _loss_findings(
        self, outputs: Sequence[str], error: float
    ) -> Iterator[tuple[Finding, list[Node]]]:
        ranked = [loss for loss in self._ranked(outputs) if loss.effect]
        # A loss that alone would do far more harm than there is must be undone by another.
        ranked = [loss for loss in ranked if loss.effect <= MARGIN * error] or ranked
        largest = error if self._overflows else max((loss.effect for loss in ranked), default=0)
        least = min(_SHARE_OF_LARGEST * largest, 1)
        ranked = [loss for loss in ranked if loss.effect >= least or self._edits(loss)]
        for loss in ranked[:_RANKED]:
            yield self._loss_finding(loss, error, is_alone=len(ranked) == 1)
        if rest := ranked[_RANKED:]:
            yield self._rest_finding(rest, error)

    def _loss_finding(
        self, loss: _Loss, error: float, is_alone: bool
    ) -> tuple[Finding, list[Node]]:
        edits, effect = self._edits(loss), f"alone moves the outputs by {_size(loss.effect)}"
        nodes = list(dict.fromkeys([*(each.node for each in edits), loss.node]))
        changes = [*map(change_of, edits or self._differences(loss))]
        if not edits and (clause := rewritten(self._diff, *loss.segments)):
            changes.append(Change(loss.node.label, "nodes", "", clause))
        if changes and (edits or not self._precision):
            first, *others = changes
            finding = self._finding(f"The second model differs in {nodes[0]}: {first.description}.")
            opening = f"That {effect}. "
        else:
            finding = self._finding(
                f"The second model loses accuracy in {loss.node}, which {effect}."
            )
            opening, others = "", changes
        finding.effect, finding.changes = loss.effect, changes
        finding.remedy = self._remedy(nodes, bool(edits))
        own = f"The node's own result is off by {amount(loss.size)} (RMS). " * math.isfinite(
            loss.size
        )
        finding.details.append(f"{opening}{own}{'' if is_alone else _gain([loss], error)}".strip())
        finding.details += (f"At {each.node!r}, {each.description}." for each in others[:_RANKED])
        describe_difference(finding, loss.name, loss.right, loss.value)
        return finding, nodes

    def _rest_finding(self, losses: Sequence[_Loss], error: float) -> tuple[Finding, list[Node]]:
        nodes = [loss.node for loss in losses]
        edits = [each for loss in losses for each in self._edits(loss)]
        finding = self._finding(
            f"It {'differs' if edits else 'loses'} less in {counted(len(nodes), 'more node')}: "
            f"{_by_op(nodes)}."
        )
        finding.effect, finding.changes = _together(losses), [*map(change_of, edits)]
        finding.remedy = self._remedy(nodes, bool(edits))
        finding.details.append(
            f"Each alone moves the outputs by up to {_size(losses[0].effect)}, most of all "
            f"{named(nodes, 3)}. {_gain(losses, error)}".strip()
        )
        finding.details += [f"What changed: {summary(edits)}."] * bool(edits)
        return finding, [*nodes, *(each.node for each in edits)]

    def _ranked(self, outputs: Sequence[str]) -> list[_Loss]:
        """Each node's worst loss, by its effect on these outputs."""
        if self._ranking is None:
            self._measure_effects(outputs)
            ranked = sorted(self._losses.values(), key=lambda loss: -loss.effect)
            worst = {loss.node: loss for loss in reversed(ranked)}
            self._ranking = [loss for loss in ranked if worst[loss.node] is loss]
            for loss in self._ranking:
                self._table[loss.node].effect = loss.effect
        return self._ranking

    def _measure_effects(self, outputs: Sequence[str]) -> None:
        case = Case(pruned(self._case.graph, outputs), self._case.feeds)
        case.set_outputs([self._case.outputs[self._case.graph.outputs.index(x)] for x in outputs])
        least = _BESIDE_OVERFLOW if self._overflows else 0
        planted = {}
        for name in filter(self._losses.__contains__, case.graph.producers):
            loss = self._losses[name]
            if isinstance(loss.value, np.ndarray) and least <= loss.size < math.inf:
                planted[name] = loss.value
            elif loss.size >= least:  # A sequence or another shape cannot be planted.
                loss.effect = relative_error(loss.right, loss.value)
        for name, effect in zip(planted, effects_of_values(case, planted), strict=True):
            self._losses[name].effect = effect

    def _output_finding(self, name: str, value: Value) -> tuple[Finding, list[Node]]:
        graph = self._case.graph
        finding = self._finding(f"The output {name!r} differs, though no single node loses much.")
        describe_difference(finding, name, self._case.outputs[graph.outputs.index(name)], value)
        finding.remedy = "If that is close enough for you, say how close with `--rtol`."
        return finding, [graph.producers[name]] if name in graph.producers else []

    def _finding(self, message: str) -> Finding:
        return Finding("accuracy", message, [], sides=SIDES_OF_MODELS, sample=self._case.sample)

    def _remedy(self, nodes: Sequence[Node], is_edited: bool) -> str:
        if self._precision and not is_edited:
            return _keep_precise(_these(nodes), self._precision)
        return "Undo the change. If it is intended, say how far the outputs may move with `--rtol`."


def _is_edit(difference: Difference, diff: GraphDiff) -> bool:
    """Whether a difference in a smaller copy is more than its conversion brings about.

    A conversion changes the types of weights and Casts, and swaps in ops that take more weights.
    """
    old, new = difference.old, difference.new
    if difference.node.op in ("Cast", "ConstantOfShape") or difference.what == "input":
        return False
    if any(x.what == "weight" and x.old is None for x in diff.differences[difference.node]):
        return False
    is_retyped = getattr(old, "dtype", None) != getattr(new, "dtype", None)
    if is_retyped and is_continuous(old) and is_continuous(new) and old.size > 1:
        return not difference.is_precision
    return not is_retyped


def _these(nodes: Sequence[Node]) -> str:
    return "this node" if len(nodes) == 1 else "these nodes"


def _keep_precise(these: str, precision: str) -> str:
    return (
        f"Keep {these} in higher precision. `graphrun quantize MODEL SMALL.onnx --to "
        f"{precision} -i INPUTS --max-error 0.01` finds all that must stay, and writes that model."
    )


def _by_op(nodes: Iterable[Node]) -> str:
    ops = Counter(node.full_op for node in nodes)
    return joined([f"{count} {op}" for op, count in ops.most_common()])


def _size(effect: float) -> str:
    return amount(effect) if math.isfinite(effect) else "any amount"


def _together(losses: Sequence[_Loss]) -> float:
    """Estimate the joint effect. Separate errors are nearly independent, so their squares add."""
    return math.hypot(*(loss.effect for loss in losses))


def _gain(losses: Sequence[_Loss], error: float) -> str:
    """A sentence on what error would be left without these losses."""
    if not math.isfinite(error + _together(losses)):
        return ""
    left = math.sqrt(max(error**2 - _together(losses) ** 2, 0))
    after = f"to about {amount(left)}" if left > error / 10 else "nearly to nothing"
    return f"Without this, the outputs' error would fall from {amount(error)} {after}."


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
