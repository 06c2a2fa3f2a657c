"""How a model that a command has written differs from its source."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from graphrun.cli.overview_text import condensed
from graphrun.cli.terminal import say, table
from graphrun.errors import printable
from graphrun.formats import read_program
from graphrun.formats.storage.protection import files_read
from graphrun.ir import Program
from graphrun.limits import Limits, byte_size
from graphrun.ops.plugins import InstalledOps


@dataclass(frozen=True)
class Summary:
    """The figures that are shown for a model.

    `size` counts the bytes of all of the model's files. `edges` holds names and types.
    """

    nodes: int
    size: int
    opset: int | None
    edges: dict[str, list[tuple[str, str]]]

    @classmethod
    def of(cls, program: Program, files: Iterable[Path]) -> Summary:
        graph = program.graph
        graphs = (graph, *(function.body for function in program.functions))
        sides = {"inputs": graph.required_inputs, "outputs": graph.outputs}
        return cls(
            sum(len(part.nodes) for top in graphs for part in top.walk()),
            sum(
                file.stat().st_size for file in {file.resolve() for file in files} if file.exists()
            ),
            program.opsets.get(""),
            {
                side: [(x, str(graph.types.get(x, "?"))) for x in names]
                for side, names in sides.items()
            },
        )

    @classmethod
    def of_file(cls, path: str, limits: Limits) -> Summary:
        with files_read() as files, limits.enforced():
            program = read_program(path, InstalledOps(strict=False))
        return cls.of(program, files)


def show_changes(target: str, before: Summary, after: Summary) -> None:
    say(f"Wrote {printable(target)}")
    rows = zip(("nodes", "size", "opset"), _figures(before), _figures(after), strict=True)
    table(("", "before", "after"), rows, right=(1, 2))
    for side, edges in after.edges.items():
        if edges != before.edges[side]:
            say()
            table((side, "", ""), condensed([(name, kind, "") for name, kind in edges]))


def _figures(summary: Summary) -> tuple[str, str, str]:
    return f"{summary.nodes:,}", byte_size(summary.size), str(summary.opset or "none")
