"""A graph in Graphviz's DOT language. Names appear only inside quoted labels."""

import itertools
from collections import ChainMap
from collections.abc import Iterator

from graphrun.errors import printable
from graphrun.ir import Graph, Node, describe
from graphrun.passes.costs import stored_tensors

_STYLE = (
    'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", '
    'fillcolor="#e8eef7"];',
    'edge [fontname="Helvetica", fontsize=9];',
)
_LONGEST_LINE, _WEIGHTS_SHOWN = 200, 8


def dot_text(graph: Graph) -> str:
    drawing = _DotWriter()
    shapes = list(drawing.shapes(graph, ChainMap(), None))
    # An edge inside a cluster would pull both of its ends into that cluster.
    lines = "\n".join(f"  {line}" for line in (*_STYLE, *shapes, *drawing.edges))
    return f"digraph model {{\n{lines}\n}}"


def _label(*lines: str) -> str:
    texts = (printable(line[:_LONGEST_LINE]) for line in lines if line)
    # Graphviz reads backslash escapes and HTML entities in any label.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return 'label="' + "\\n".join(text.translate(escapes) for text in texts) + '"'


class _DotWriter:
    def __init__(self) -> None:
        self.edges: list[str] = []
        self._ids = (f"n{number}" for number in itertools.count())

    def shapes(
        self, graph: Graph, outer: ChainMap[str, tuple[str, str]], owner: str | None
    ) -> Iterator[str]:
        """Write a graph's DOT statements.

        `outer` gives each value's shape and type. A weight has no shape: its users list it.
        """
        stored = stored_tensors(graph)
        sources = outer.new_child({name: ("", describe(array)) for name, array in stored.items()})
        for name in graph.required_inputs:
            sources[name] = next(self._ids), str(graph.types.get(name) or "")
            yield self._end(sources[name][0], name, sources[name][1])
        for node in graph.nodes:
            if stored.keys().isdisjoint(node.outputs):
                yield from self._node(node, graph, sources)
        for name in graph.outputs:
            target = next(self._ids)
            yield self._end(target, name, str(graph.types.get(name) or ""))
            if source := sources.get(name, ("", ""))[0]:
                self.edges.append(f"{source} -> {target};")
            if owner:
                self.edges.append(f"{target} -> {owner} [style=dashed];")

    def _node(
        self, node: Node, graph: Graph, sources: ChainMap[str, tuple[str, str]]
    ) -> Iterator[str]:
        target, weights = next(self._ids), []
        for name in dict.fromkeys(filter(None, node.inputs)):
            source, kind = sources.get(name, ("", ""))
            if source:
                self.edges.append(f"{source} -> {target} [{_label(name, kind)}];")
            else:
                weights.append(f"{name} {kind}")
        yield f"{target} [{_label(node.full_op, node.name, *weights[:_WEIGHTS_SHOWN])}];"
        for key, body in node.subgraphs.items():
            yield f"subgraph cluster_{next(self._ids)} {{"
            yield f"  {_label(f'{node.label}: {key}')};"
            yield from (f"  {line}" for line in self.shapes(body, sources, target))
            yield "}"
        for name in node.outputs:
            sources[name] = target, str(graph.types.get(name) or "")

    @staticmethod
    def _end(identifier: str, name: str, kind: str) -> str:
        return f'{identifier} [{_label(name, kind)}, shape=ellipse, fillcolor="#f6efdc"];'
