"""How a model shows itself at the prompt and in a notebook."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from graphrun.errors import counted, printable
from graphrun.ir import Graph, Type
from graphrun.passes.costs import stored_tensors

_MOST_IN_TEXT, _MOST_IN_HTML = 4, 40

_HTML = """\
<table>
<caption style="text-align: left"><b>Model {{ title }}</b><br/>{{ size }}</caption>
{% for label, name, detail in rows %}
<tr style="text-align: left">
<th>{{ label }}</th><td><code>{{ name }}</code></td><td>{{ detail }}</td>
</tr>
{% endfor %}
</table>
"""


@dataclass(frozen=True)
class Display:
    """Renders a model's inputs, outputs and size as a line of text or as an HTML table."""

    origin: str
    engine: str
    graph: Graph
    inputs: Mapping[str, Type | None]
    outputs: Mapping[str, Type | None]

    def text(self) -> str:
        title = f" {self._title!r}" if self._title else ""
        return f"<Model{title}: {_line(self.inputs)} -> {_line(self.outputs)}; {self._size}>"

    def html(self) -> str:
        import jinja2

        ops = Counter(node.full_op for node in self.graph.all_nodes())
        rows = [
            *_rows("inputs", self.inputs),
            *_rows("outputs", self.outputs),
            *_rows("ops", dict(ops.most_common())),
        ]
        template = jinja2.Template(_HTML, autoescape=True, trim_blocks=True)
        return template.render(title=self._title, size=self._size, rows=rows)

    @property
    def _title(self) -> str:
        return self.origin or self.graph.name

    @property
    def _size(self) -> str:
        graphs = list(self.graph.walk())
        nodes = sum(len(graph.nodes) for graph in graphs)
        weights = sum(tensor.size for graph in graphs for tensor in stored_tensors(graph).values())
        return f"{counted(nodes, 'node')}, {counted(weights, 'parameter')}, {self.engine} engine"


def _line(values: Mapping[str, Type | None]) -> str:
    shown = [f"{name} {kind or '?'}" for name, kind in islice(values.items(), _MOST_IN_TEXT)]
    if len(values) > len(shown):
        shown.append(f"{len(values) - len(shown):,} more")
    return f"({printable(', '.join(shown))})"


def _rows(label: str, details: Mapping[str, object]) -> list[tuple[str, str, object]]:
    shown = enumerate(islice(details.items(), _MOST_IN_HTML))
    rows = [("" if at else label, name, detail or "?") for at, (name, detail) in shown]
    if len(details) > len(rows):
        rows.append(("", "", f"and {len(details) - len(rows):,} more"))
    return rows
