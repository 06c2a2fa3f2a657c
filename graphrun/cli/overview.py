"""The facts that `graphrun inspect` gives about a model: gathered as plain data, then printed."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from graphrun.cli.terminal import heading, say, table
from graphrun.errors import printable
from graphrun.formats.inputs.dimensions import USUAL_SIZE, decided_sizes, free_dims
from graphrun.formats.inputs.roles import Roles
from graphrun.formats.json.writer import type_to_json
from graphrun.formats.tensors.raw import raw_size
from graphrun.ir import Graph, Program, Tensor, TensorType, Type
from graphrun.ir.dtypes import STRING, dtype_name
from graphrun.limits import byte_size
from graphrun.ops.binding import unknown_nodes
from graphrun.ops.plugins import load_installed
from graphrun.passes.costs import flops, stored_tensors
from graphrun.passes.infer import inferred
from graphrun.passes.inline import inlined

Facts = dict[str, Any]


def typed_graph(program: Program, dims: Mapping[str, int]) -> Graph:
    """The graph with its functions inlined, and each value's type inferred."""
    graph = inlined(program)
    if unknown_nodes(graph):
        load_installed()
    return inferred(_resized(graph, _sizes(graph, dims)) if dims else graph)


def _sizes(graph: Graph, dims: Mapping[str, int]) -> dict[str, int]:
    """A size for each dimension that varies: the one that --random would start with."""
    decided = decided_sizes(graph, Roles(graph), dims, {})
    return {dim: USUAL_SIZE if size is None else size for dim, size in decided.items()}


def _resized(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    types = dict(graph.types)
    for name, kind in graph.input_types.items():
        if isinstance(kind, TensorType) and kind.shape:
            given = {axis: sizes[dim] for axis, dim in free_dims(name, kind).items()}
            shape = tuple(given.get(axis, dim) for axis, dim in enumerate(kind.shape))
            types[name] = replace(kind, shape=shape)
    return replace(graph, types=types)


def overview(program: Program, dims: Mapping[str, int]) -> Facts:
    graph = typed_graph(program, dims)
    nodes = list(_nodes(graph, ChainMap(), ChainMap(), ()))
    sizes = _sizes(inlined(program), dims)
    if sizes and not dims:  # The types stay symbolic, but a count needs numbers.
        sized = _nodes(typed_graph(program, sizes), ChainMap(), ChainMap(), ())
        for node, with_sizes in zip(nodes, sized, strict=True):
            node["flops"] = with_sizes["flops"]
    counts = Counter(node["op"] for node in nodes)
    # What is inside a branch or a loop may run any number of times.
    counted = [node["flops"] for node in nodes if not node["within"]]
    return {
        "name": graph.name,
        "producer": f"{program.producer_name} {program.producer_version}".strip(),
        "ir_version": program.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in program.opsets.items()},
        "doc": program.notes.doc,
        "metadata": dict(program.notes.metadata),
        "functions": [f"{function.domain}.{function.name}" for function in program.functions],
        "inputs": [
            _value(name, graph.types) | {"required": name not in graph.constants}
            for name in graph.inputs
        ],
        "outputs": [_value(name, graph.types) for name in graph.outputs],
        "ops": dict(counts.most_common()),
        "unsupported_ops": sorted({node.full_op for node in unknown_nodes(graph)}),
        "weights": _weights(t for part in graph.walk() for t in stored_tensors(part).values()),
        "flops": sum(filter(None, counted)),
        "flops_at": sizes,
        "uncounted_nodes": counted.count(None),
        "nodes": nodes,
    }


def _value(name: str, types: Mapping[str, Type]) -> Facts:
    kind = types.get(name)
    return {"name": name, "type": str(kind or "?"), **type_to_json(kind)}


def _weights(tensors: Iterable[Tensor]) -> Facts:
    by_dtype: Counter[str] = Counter()
    count = size = 0
    for tensor in tensors:
        by_dtype[dtype_name(tensor.dtype)] += tensor.size
        count += 1
        is_text = tensor.dtype == STRING
        size += sum(map(len, tensor.flat)) if is_text else raw_size(tensor.dtype, tensor.shape)
    dtypes = dict(by_dtype.most_common())
    return {"tensors": count, "parameters": by_dtype.total(), "bytes": size, "by_dtype": dtypes}


def _nodes(
    graph: Graph, types: ChainMap[str, Type], stored: ChainMap[str, Tensor], within: tuple[str, ...]
) -> Iterator[Facts]:
    types, stored = types.new_child(dict(graph.types)), stored.new_child(stored_tensors(graph))
    for node in graph.nodes:
        yield {
            "name": node.label,
            "op": node.full_op,
            "within": within,
            "inputs": [_value(name, types) for name in node.inputs if name],
            "outputs": [_value(name, types) for name in node.outputs if name],
            "parameters": sum(stored[name].size for name in set(node.inputs) if name in stored),
            "flops": flops(node, types),
        }
        for key, body in node.subgraphs.items():
            yield from _nodes(body, types, stored, (*within, f"{node.label}.{key}"))


def show_overview(facts: Facts) -> None:
    """The long table comes first, so that the summary is what stays on the screen."""
    if facts.get("nodes"):
        header = ("node", "op", "parameters", "FLOPs", "outputs")
        table(header, map(_node_row, facts["nodes"]), right=(2, 3))
        say()
    unsupported = set(facts["unsupported_ops"])
    rows = ((op, f"{n:,}", "cannot run" * (op in unsupported)) for op, n in facts["ops"].items())
    table(("op", "count", ""), rows, right=(1,))
    for side in ("inputs", "outputs"):
        say()
        table((side, "", ""), map(_edge_row, facts[side]))
    say()
    heading("model")
    for label, text in _summary(facts):
        if text:
            say(f"{printable(label):<12}  {printable(str(text))}")


def _node_row(node: Facts) -> tuple[str, ...]:
    return (
        "  " * len(node["within"]) + node["name"],
        node["op"],
        f"{node['parameters']:,}",
        "?" if node["flops"] is None else f"{node['flops']:,}",
        ", ".join(f"{value['name']} {value['type']}" for value in node["outputs"]),
    )


def _edge_row(value: Facts) -> tuple[str, ...]:
    return value["name"], value["type"], "" if value.get("required", True) else "has a default"


def _summary(facts: Facts) -> Iterator[tuple[str, object]]:
    weights = facts["weights"]
    dtypes = f" ({', '.join(weights['by_dtype'])})" if weights["tensors"] else ""
    yield "name", facts["name"]
    yield "producer", facts["producer"]
    yield "IR version", facts["ir_version"]
    yield "opsets", ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())
    yield "functions", ", ".join(facts["functions"])
    for key, text in {"doc": facts["doc"], **facts["metadata"]}.items():
        yield key, text if len(text) <= 80 else f"{text[:77]}..."
    yield "nodes", f"{sum(facts['ops'].values()):,}"
    size = byte_size(weights["bytes"])
    yield "parameters", f"{weights['parameters']:,}{dtypes}, {size}"
    sizes = ", ".join(f"{dim}={size}" for dim, size in facts["flops_at"].items())
    yield "FLOPs", f"{facts['flops']:,}" + f" at {sizes} (--dim sets these)" * bool(sizes)
    yield "not counted", facts["uncounted_nodes"] and f"{facts['uncounted_nodes']:,} of the nodes"
    yield "cannot run", ", ".join(facts["unsupported_ops"])
