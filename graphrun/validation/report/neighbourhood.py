"""A drawing of a finding's nodes and those next to them, laid out from top to bottom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphrun.validation.report.results import Finding, NodeResult

BOX_WIDTH, BOX_HEIGHT = 150, 36
_STEP_X, _STEP_Y, _MARGIN = 166, 54, 24
_MOST_AT_FAULT, _MOST_ON_A_SIDE, _MOST_ABREAST = 9, 3, 3


@dataclass(frozen=True)
class Box:
    """A node's place in the drawing. `row` is its position in the report's table."""

    row: int
    at_fault: bool
    x: float
    y: float


@dataclass(frozen=True)
class Drawing:
    """Boxes, and the SVG paths of the edges between them."""

    boxes: list[Box]
    edges: list[str]
    width: float
    height: float


def neighbourhood(finding: Finding, table: Sequence[NodeResult]) -> Drawing:
    """Lay out the finding's nodes and their nearest neighbours."""
    # The nodes of a "node" finding are unrelated, and its evidence is the first's.
    core = finding.rows[: 1 if finding.kind == "node" else _MOST_AT_FAULT]
    layers = _layers(sorted({*core, *_neighbours(core, table)}), table)
    widest = max(map(len, layers), default=1)
    boxes = {
        row: Box(
            row, row in core, _MARGIN + _STEP_X * (at + (widest - len(layer)) / 2), _STEP_Y * y
        )
        for y, layer in enumerate(layers)
        for at, row in enumerate(layer)
    }
    edges = [
        _edge(boxes[source], box)
        for box in boxes.values()
        for source in table[box.row].sources
        if source in boxes
    ]
    width = 2 * _MARGIN + _STEP_X * (widest - 1) + BOX_WIDTH
    return Drawing(list(boxes.values()), edges, width, _STEP_Y * (len(layers) - 1) + BOX_HEIGHT)


def _neighbours(core: Sequence[int], table: Sequence[NodeResult]) -> list[int]:
    """The nearest nodes before and after. A lone node gets two steps in each direction."""
    before, after = list(core), list(core)
    for _ in range(2 if len(core) == 1 else 1):
        sources = (at for row in before for at in table[row].sources if table[at].op != "Constant")
        reached = set(after)
        readers = (at for at, row in enumerate(table) if not reached.isdisjoint(row.sources))
        before = list(dict.fromkeys((*before, *sources)))[: len(core) + _MOST_ON_A_SIDE]
        after = list(dict.fromkeys((*after, *readers)))[: len(core) + _MOST_ON_A_SIDE]
    return before + after


def _layers(rows: Sequence[int], table: Sequence[NodeResult]) -> list[list[int]]:
    """Each node goes into the first layer with room that lies below all its sources."""
    depths: dict[int, int] = {}
    layers: list[list[int]] = []
    for row in rows:
        depth = max((depths[at] + 1 for at in table[row].sources if at in depths), default=0)
        while depth < len(layers) and len(layers[depth]) >= _MOST_ABREAST:
            depth += 1
        if depth == len(layers):
            layers.append([])
        depths[row] = depth
        layers[depth].append(row)
    return layers


def _edge(source: Box, target: Box) -> str:
    if target.y - source.y > _STEP_Y:  # It passes other layers, so it goes round the side.
        x, y, end_x, end_y = (
            source.x,
            source.y + BOX_HEIGHT / 2,
            target.x,
            target.y + BOX_HEIGHT / 2,
        )
        side = min(x, end_x) - _MARGIN - 4
        return f"M{x} {y}C{side} {y} {side} {end_y} {end_x} {end_y}"
    x, end_x = source.x + BOX_WIDTH / 2, target.x + BOX_WIDTH / 2
    return f"M{x} {source.y + BOX_HEIGHT}L{end_x} {target.y}"
