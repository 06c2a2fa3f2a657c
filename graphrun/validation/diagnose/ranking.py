"""The nodes at which a second model loses the most accuracy, as findings."""

from __future__ import annotations

import math
from dataclasses import dataclass

from graphrun.ir import Node, Value
from graphrun.validation.compare.pairing import overflows
from graphrun.validation.diagnose.evidence import describe_difference
from graphrun.validation.report.results import Finding
from graphrun.validation.report.table import Table
from graphrun.validation.report.words import amount

SIDES = ("the first model", "the second model")
_RANKED = 5
# A loss is ranked if it is at least this share of the largest.
_SHARE_OF_LARGEST = 0.1


@dataclass
class _Loss:
    node: Node | None
    finding: Finding
    size: float = 0.0
    overflows: bool = False

    @property
    def rank(self) -> tuple[bool, float]:
        """One infinity among a million elements can ruin all that follows."""
        return self.overflows, self.size


class Ranking:
    """Losses count against the second model only once an output is known to differ."""

    def __init__(self, table: Table) -> None:
        self.sample = 0
        self._table = table
        self._worst: list[_Loss] = []
        self._lossy: set[Node] = set()
        self._heirs: dict[Node, Node] = {}
        self._first_wrong_output: _Loss | None = None

    def add_loss(self, node: Node, name: str, right: Value, own: Value, size: float) -> None:
        self._lossy.add(node)
        loss = _Loss(node, self._finding(), size, overflows(right, own))
        rivals = [each for each in self._worst if each.node is node] or self._worst[_RANKED - 1 :]
        if rivals and loss.rank <= rivals[0].rank:
            return
        finding = loss.finding
        describe_difference(finding, name, right, own)
        if loss.overflows:
            finding.message = f"The second model overflows {own.dtype} in {node}."
            finding.details.append("Keep it, and the nodes that read it, in higher precision.")
        else:
            decibels = -20 * math.log10(max(size, 1e-300))
            lost = f"{amount(size)} (RMS; {decibels:.0f} dB)"
            finding.message = f"The second model loses {lost} in {node}."
        kept = [each for each in self._worst if each not in rivals]
        self._worst = sorted([*kept, loss], key=lambda each: each.rank, reverse=True)

    def add_heir(self, node: Node, source: Node) -> None:
        """`node` reads what has overflowed in `source`, so its own loss cannot be measured."""
        self._heirs[node] = source

    def add_wrong_output(self, node: Node | None, name: str, right: Value, own: Value) -> None:
        """The first is the finding if no single node stands out."""
        if self._first_wrong_output is None:
            finding = self._finding()
            finding.message = f"The output {name!r} differs, though no single node loses much."
            describe_difference(finding, name, right, own)
            self._first_wrong_output = _Loss(node, finding)

    def findings(self) -> list[Finding]:
        """Also marks their nodes in the table."""
        if self._first_wrong_output is None:
            return []
        least = _SHARE_OF_LARGEST * max((loss.size for loss in self._worst), default=math.inf)
        losses = [loss for loss in self._worst if loss.overflows or loss.size >= least]
        ranked = {loss.node for loss in losses}
        for node in self._lossy:
            if node in ranked or (self._table[node].own_error or 0.0) >= least:
                self._table.mark(node, "differ", "it loses accuracy")
        for node, source in self._heirs.items():
            self._table.mark(node, "unchecked", f"it inherits the overflow in {source}")
        losses = losses or [self._first_wrong_output]
        for loss in losses:
            self._table.attach(loss.finding, filter(None, [loss.node]))
        return [loss.finding for loss in losses]

    def _finding(self) -> Finding:
        return Finding("accuracy", "", [], sides=SIDES, sample=self.sample)
