"""Print the facts that `graphrun inspect` has gathered."""

import json
import re
import textwrap
from collections.abc import Iterator

from graphrun.cli.overview import Facts
from graphrun.cli.terminal import heading, say, table
from graphrun.errors import printable
from graphrun.limits import byte_size

# With these, any model fits about two screens.
_MOST_NODES, _COSTLIEST, _MOST_ROWS = 40, 10, 12
_WIDTH = 100


def show_overview(facts: Facts, in_full: bool) -> None:
    """Print a model's nodes and summary.

    The long table comes first, so that the summary is what stays on the screen.
    """
    nodes = facts.get("nodes", [])
    if len(nodes) > _MOST_NODES and not in_full:
        costliest = sorted(nodes, key=lambda x: (x["flops"] or 0, x["parameters"]), reverse=True)
        show_nodes(costliest[:_COSTLIEST])
        say(f"The {_COSTLIEST} costliest of {len(nodes):,} nodes. See --all, --filter and --node.")
    elif nodes:
        show_nodes(nodes)
    if nodes:
        say()
    _show_ops(facts, in_full)
    for side in ("inputs", "outputs"):
        say()
        rows = list(map(_edge_row, facts[side]))
        table((side, "", ""), rows if in_full else condensed(rows))
    say()
    heading("model")
    for label, text in _summary(facts):
        if text:
            say(f"{printable(label):<12}  {printable(str(text))}")


def show_nodes(nodes: list[Facts]) -> None:
    header = ("node", "op", "parameters", "FLOPs", "outputs", "attributes")
    table(header, map(_node_row, nodes), right=(2, 3))


def show_node(node: Facts, facts: Facts) -> None:
    """Print one node in full, with its neighbours."""
    place = "".join(f", in {outer}" for outer in reversed(node["within"]))
    heading(printable(f"{node['name']}: {node['op']}, opset {node['opset']}{place}"))
    say(f"{node['parameters']:,} parameters, {_count(node['flops'])} FLOPs")
    attributes = [(key, _text(value), "") for key, value in node["attributes"].items()]
    attributes += [(key, _text(value), "by default") for key, value in node["defaults"].items()]
    if attributes:
        say()
        table(("attribute", "value", ""), attributes)
    say()
    rows = [(x.get("role", ""), x["name"], x["type"], _source(x)) for x in node["inputs"]]
    table(("input", "value", "type", "from"), rows)
    say()
    ends = {value["name"] for value in facts["outputs"]}
    table(("output", "type", "to"), [row for x in node["outputs"] for row in _targets(x, ends)])
    say()


def _source(value: Facts) -> str:
    if value.get("constant"):
        return f"constant {_text(value['value'])}" if "value" in value else "constant"
    return ", ".join(map(_neighbour, value["from"])) or "the graph's inputs"


def _targets(value: Facts, ends: set[str]) -> Iterator[tuple[str, str, str]]:
    targets = [*map(_neighbour, value["to"]), *["the graph's outputs"] * (value["name"] in ends)]
    yield value["name"], value["type"], targets[0] if targets else ""
    yield from (("", "", target) for target in targets[1:])


def _neighbour(node: Facts) -> str:
    return f"{node['name']} ({node['op']})"


def _node_row(node: Facts) -> tuple[str, ...]:
    return (
        "  " * len(node["within"]) + node["name"],
        node["op"],
        _count(node["parameters"]),
        _count(node["flops"]),
        ", ".join(_output(value, node) for value in node["outputs"]),
        _clipped(
            " ".join(f"{key}={_text(value)}" for key, value in node["attributes"].items()), 160
        ),
    )


def _output(value: Facts, node: Facts) -> str:
    """Describe a node's output.

    Exporters name an output after its node, which would double the width of each row.
    """
    name, rest = value["name"], value["name"].removeprefix(node["name"])
    return f"{min(name, f'...{rest}', key=len) if rest else name} {value['type']}"


def _show_ops(facts: Facts, in_full: bool) -> None:
    counts, unsupported = facts["ops"].items(), set(facts["unsupported_ops"])
    if in_full or len(counts) <= _MOST_ROWS:
        rows = ((op, f"{n:,}", "cannot run" * (op in unsupported)) for op, n in counts)
        table(("op", "count", ""), rows, right=(1,))
    else:
        heading("ops")
        text = " ".join(f"{printable(op)}:{count}" for op, count in counts)
        say(textwrap.fill(text, _WIDTH))


def _edge_row(value: Facts) -> tuple[str, str, str]:
    return value["name"], value["type"], "" if value.get("required", True) else "has a default"


def condensed(rows: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    """Merge the rows whose names differ only by a number, as a decoder's inputs do."""
    if len(rows) <= _MOST_ROWS:
        return rows
    alike: dict[tuple[str, str, str], list[str]] = {}
    for name, kind, remark in rows:
        alike.setdefault((re.sub(r"\d+", "#", name), kind, remark), []).append(name)
    rows = [
        (names[0] if len(names) == 1 else f"{stem} ({len(names)} of these)", kind, remark)
        for (stem, kind, remark), names in alike.items()
    ]
    rest = [("... and more, which --all lists", "", "")] * (len(rows) > _MOST_ROWS)
    return rows[:_MOST_ROWS] + rest


def _count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}"


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _summary(facts: Facts) -> Iterator[tuple[str, object]]:
    weights = facts["weights"]
    dtypes = f" ({', '.join(weights['by_dtype'])})" if weights["tensors"] else ""
    yield "name", facts["name"]
    yield "producer", facts["producer"]
    yield "IR version", facts["ir_version"]
    yield "opsets", ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())
    yield "functions", ", ".join(facts["functions"])
    for key, text in {"doc": facts["doc"], **facts["metadata"]}.items():
        yield key, _clipped(text, 80)
    yield "nodes", f"{sum(facts['ops'].values()):,}"
    size = byte_size(weights["bytes"])
    yield "parameters", f"{weights['parameters']:,}{dtypes}, {size}"
    sizes = ", ".join(f"{dim}={size}" for dim, size in facts["flops_at"].items())
    yield "FLOPs", f"{facts['flops']:,}" + f" at {sizes} (--dim sets these)" * bool(sizes)
    yield "not counted", facts["uncounted_nodes"] and f"{facts['uncounted_nodes']:,} of the nodes"
    yield "cannot run", ", ".join(facts["unsupported_ops"])
