"""Make findings of a second model's losses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphrun.errors import counted
from graphrun.ir import Node, Value
from graphrun.validation.compare.sensitivity import MARGIN
from graphrun.validation.diagnose.changes import change_of, rewritten, summary
from graphrun.validation.diagnose.evidence import describe_difference
from graphrun.validation.diagnose.losses import LEAST_SHARE, Loss, Losses, precision_of
from graphrun.validation.report.results import Change, Finding
from graphrun.validation.report.words import SIDES_OF_MODELS, amount, joined, named

# This many losses get a finding each, and the rest share one.
_RANKED = 5


class LossFindings:
    """Words the losses of one sample, the most harmful first."""

    def __init__(self, losses: Losses) -> None:
        self._losses, self._case, self._table = losses, losses.case, losses.table

    def findings(self, wrong: Mapping[str, Value], error: float) -> list[Finding]:
        """Explain the `wrong` outputs, which are off by `error`, and mark the nodes to blame."""
        for node, source in self._losses.inherited.items():
            self._table.mark(node, "unchecked", f"it inherits the overflow in {source}")
        found = [*self._overflow_findings(), *self._loss_findings([*wrong], error)]
        for _, nodes in found:
            for node in nodes:
                self._table.mark(node, "differ", "the second model gives another result")
        found = found or [self._output_finding(*next(iter(wrong.items())))]
        for finding, nodes in found:
            self._table.attach(finding, nodes)
        return [finding for finding, _ in found]

    def _overflow_findings(self) -> Iterator[tuple[Finding, list[Node]]]:
        """A finding for each op that overflows. One infinity can ruin all that follows."""
        for op, (first, (*nodes,)) in self._losses.overflows.items():
            place = f"{len(nodes)} {op} nodes" if nodes[1:] else nodes[0]
            finding = self._finding(f"The second model overflows {first.value.dtype} in {place}.")
            if nodes[1:]:
                finding.details.append(f"They are {joined([repr(n.label) for n in nodes], 3)}.")
            describe_difference(finding, first.name, first.right, first.value)
            if readers := [x for x, source in self._losses.inherited.items() if source in nodes]:
                finding.details.append(f"It spreads to the nodes after: {_by_op(readers)}.")
            these = f"{_these(nodes)}, and those that read the result,"
            finding.remedy = _keep_precise(
                these, precision_of(self._losses.diff.second) or "float16"
            )
            yield finding, nodes

    def _loss_findings(
        self, outputs: Sequence[str], error: float
    ) -> Iterator[tuple[Finding, list[Node]]]:
        ranked = [loss for loss in self._losses.ranked(outputs) if loss.effect]
        # A loss that alone would do far more harm than there is must be undone by another.
        ranked = [loss for loss in ranked if loss.effect <= MARGIN * error] or ranked
        largest = (
            error if self._losses.overflows else max((loss.effect for loss in ranked), default=0)
        )
        least = min(LEAST_SHARE * largest, 1)
        ranked = [loss for loss in ranked if loss.effect >= least or self._losses.edits_of(loss)]
        for loss in ranked[:_RANKED]:
            yield self._loss_finding(loss, error, is_alone=len(ranked) == 1)
        if rest := ranked[_RANKED:]:
            yield self._rest_finding(rest, error)

    def _loss_finding(self, loss: Loss, error: float, is_alone: bool) -> tuple[Finding, list[Node]]:
        edits, effect = (
            self._losses.edits_of(loss),
            f"alone moves the outputs by {_size(loss.effect)}",
        )
        nodes = list(dict.fromkeys([*(each.node for each in edits), loss.node]))
        changes = [*map(change_of, edits or self._losses.differences_of(loss))]
        if not edits and (clause := rewritten(self._losses.diff, *loss.segments)):
            changes.append(Change(loss.node.label, "nodes", "", clause))
        if changes and (edits or not self._losses.precision):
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
        if math.isfinite(loss.size):
            opening += f"The node's own result is off by {amount(loss.size)} (RMS). "
        finding.details.append((opening if is_alone else opening + _gain([loss], error)).strip())
        finding.details += (f"At {each.node!r}, {each.description}." for each in others[:_RANKED])
        describe_difference(finding, loss.name, loss.right, loss.value)
        return finding, nodes

    def _rest_finding(self, losses: Sequence[Loss], error: float) -> tuple[Finding, list[Node]]:
        nodes = [loss.node for loss in losses]
        edits = [each for loss in losses for each in self._losses.edits_of(loss)]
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

    def _output_finding(self, name: str, value: Value) -> tuple[Finding, list[Node]]:
        graph = self._case.graph
        finding = self._finding(f"The output {name!r} differs, though no single node loses much.")
        describe_difference(finding, name, self._case.outputs[graph.outputs.index(name)], value)
        finding.remedy = "If that is close enough for you, say how close with `--rtol`."
        return finding, [graph.producers[name]] if name in graph.producers else []

    def _finding(self, message: str) -> Finding:
        return Finding("accuracy", message, [], sides=SIDES_OF_MODELS, sample=self._case.sample)

    def _remedy(self, nodes: Sequence[Node], is_edited: bool) -> str:
        if self._losses.precision and not is_edited:
            return _keep_precise(_these(nodes), self._losses.precision)
        return "Undo the change. If it is intended, say how far the outputs may move with `--rtol`."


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


def _together(losses: Sequence[Loss]) -> float:
    """Estimate the joint effect. Separate errors are nearly independent, so their squares add."""
    return math.hypot(*(loss.effect for loss in losses))


def _gain(losses: Sequence[Loss], error: float) -> str:
    """A sentence on what error would be left without these losses."""
    if not math.isfinite(error + _together(losses)):
        return ""
    left = math.sqrt(max(error**2 - _together(losses) ** 2, 0))
    after = f"to about {amount(left)}" if left > error / 10 else "nearly to nothing"
    return f"Without this, the outputs' error would fall from {amount(error)} {after}."
