"""The first run of each sample, which notes what holds whatever the reference is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphrun.errors import counted
from graphrun.interpreter import Visit
from graphrun.ir import Node, Program, Value
from graphrun.ops.leniency import off_standard
from graphrun.passes.inline import spare_attributes
from graphrun.validation.case import Case
from graphrun.validation.diagnose.ranges import RangeMonitor
from graphrun.validation.report.results import Note
from graphrun.validation.report.table import Table
from graphrun.validation.report.words import named


class FirstRun:
    """Runs each sample once, and notes the nodes' types and what is unusual in their values."""

    def __init__(self, program: Program, table: Table) -> None:
        self._table = table
        self._ranges = RangeMonitor()
        # By op: the first way in which a node is off the standard, and all the nodes that are.
        self._off_standard: dict[str, tuple[str, dict[Node, None]]] = {}
        for node, name in spare_attributes(program):
            self._note_off_standard(node, f"Its function has no attribute {name!r}")

    def run(self, case: Case) -> None:
        """Compute the outputs. A model that fails does so now, and not after minutes of checks."""
        self._ranges.next_sample(case.graph)
        case.set_outputs(case.run(self._visit))

    def _visit(self, visit: Visit) -> Sequence[Value]:
        node, outputs = visit.node, visit.outputs()
        self._ranges.watch(node, visit.inputs, outputs)
        if node not in self._table.ran:
            self._table.describe(node, visit.inputs, outputs)
        for sentence in off_standard(visit.op, visit.inputs):
            self._note_off_standard(node, sentence)
        return outputs

    def _note_off_standard(self, node: Node, sentence: str) -> None:
        self._off_standard.setdefault(node.full_op, (sentence.rstrip("."), {}))[1][node] = None

    def notes(self, is_complete: bool) -> Iterator[Note]:
        """The notes on all samples. Without `is_complete`, a run failed before its end."""
        yield from self._ranges.notes()
        for sentence, nodes in self._off_standard.values():
            message = (
                f"{named([*nodes], 3)} {'is' if len(nodes) == 1 else 'are'} off the standard. "
                f"{sentence}. graphrun does as onnxruntime does, but other runtimes may not."
            )
            yield Note("off the standard", message, [node.label for node in nodes])
        idle = []
        for node, row in self._table.items():
            if node not in self._table.ran:
                idle.append(row.name)
            elif row.status == "not run":
                row.reason = "the reference has no value to compare it with"
        if idle and is_complete:
            count = counted(len(idle), "node")
            yield Note(
                "not run", f"{count} did not run: no output needed them on these inputs.", idle
            )
