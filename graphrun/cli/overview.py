"""The facts that `graphrun inspect` gives about a model, as plain data."""

from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, listing, suggestion
from graphrun.formats.inputs.dimensions import USUAL_SIZE, decided_sizes, free_dims
from graphrun.formats.inputs.roles import Roles
from graphrun.formats.json.writer import type_to_json
from graphrun.formats.tensors.json_values import value_to_json
from graphrun.formats.tensors.raw import raw_size
from graphrun.inference import inferred
from graphrun.ir import Graph, Node, Program, SparseTensor, Tensor, TensorType, Type, describe
from graphrun.ir.dtypes import STRING, dtype_name
from graphrun.ir.schemas import attribute_default, schema_of
from graphrun.ops.binding import unknown_nodes
from graphrun.ops.plugins import load_installed
from graphrun.passes.costs import flops, stored_tensors
from graphrun.passes.inline import inlined

Facts = dict[str, Any]

# Of a longer list or tensor, only the size is given.
_MOST_ITEMS = 16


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
        size += sum(map(len, tensor.ravel())) if is_text else raw_size(tensor.dtype, tensor.shape)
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
            "opset": node.opset,
            "within": within,
            "attributes": {key: _to_json(value) for key, value in node.attributes.items()},
            "defaults": _defaults(node),
            "inputs": [
                _value(name, types) | _role(node, at) | _content(stored.get(name))
                for at, name in enumerate(node.inputs)
                if name
            ],
            "outputs": [_value(name, types) for name in node.outputs if name],
            "parameters": sum(stored[name].size for name in set(node.inputs) if name in stored),
            "flops": flops(node, types),
        }
        for key, body in node.subgraphs.items():
            yield from _nodes(body, types, stored, (*within, f"{node.label}.{key}"))


def _defaults(node: Node) -> Facts:
    """The attributes that the node leaves to the standard."""
    schema = schema_of(node.domain, node.op, node.opset)
    formals = sorted(schema.attributes.items()) if schema else []
    unset = {
        key: attribute_default(formal) for key, formal in formals if key not in node.attributes
    }
    return {key: _to_json(value) for key, value in unset.items() if value is not None}


def _role(node: Node, at: int) -> Facts:
    schema = schema_of(node.domain, node.op, node.opset)
    return {"role": schema.inputs[at].name} if schema and at < len(schema.inputs) else {}


def _content(tensor: Tensor | None) -> Facts:
    if tensor is None:
        return {}
    return {"constant": True} | ({"value": _to_json(tensor)} if tensor.size <= _MOST_ITEMS else {})


def _to_json(value: Any) -> Any:
    """Convert an attribute to JSON. A large one is described, in angle brackets."""
    match value:
        case np.ndarray() if value.size <= _MOST_ITEMS:
            return value_to_json(value)
        case np.ndarray():
            return f"<{describe(value)}>"
        case SparseTensor():
            return f"<sparse {TensorType(value.values.dtype, value.shape)}>"
        case Graph():
            return f"<graph of {len(value.nodes):,}>"
        case tuple():
            return (
                list(map(_to_json, value))
                if len(value) <= _MOST_ITEMS
                else f"<{len(value):,} items>"
            )
        case float():  # The shortest number that gives the same float32, which is what ONNX holds.
            with np.errstate(over="ignore"):
                return value_to_json(np.array(float(str(np.float32(value)))))
    return value if isinstance(value, int | str) else str(value)


def matching(nodes: list[Facts], patterns: Collection[str]) -> list[Facts]:
    """The nodes of such an op or, if a pattern names no op, those with it in their name."""

    def fit(key: str, pattern: str) -> list[Facts]:
        return [node for node in nodes if fnmatchcase(node[key].lower(), pattern)]

    found: set[int] = set()
    for pattern in patterns:
        wanted = pattern.lower().replace("[", "[[]")
        fitting = fit("op", wanted) or fit("op", f"*.{wanted}") or fit("name", f"*{wanted}*")
        if not fitting:
            ops = dict.fromkeys(node["op"] for node in nodes)
            hint = suggestion(pattern, ops) or f" Its ops: {listing(ops)}."
            raise GraphrunError(f"no node has {pattern!r} as its op or in its name.{hint}")
        found.update(map(id, fitting))
    return [node for node in nodes if id(node) in found]


def with_neighbours(nodes: list[Facts], name: str) -> list[Facts]:
    """The node of that name or, for a value's name, what makes it or else what reads it.

    Each input gets the node that it comes `from`, and each output those that it goes `to`.
    """

    def at(side: str, value: str) -> list[Facts]:
        return [node for node in nodes if any(each["name"] == value for each in node[side])]

    def linked(node: Facts, side: str, key: str, other_side: str) -> list[Facts]:
        return [
            value | {key: [x for x in at(other_side, value["name"]) if _share_scope(node, x)]}
            for value in node[side]
        ]

    found = [node for node in nodes if node["name"] == name] or at("outputs", name)
    found = found or at("inputs", name)
    if not found:
        hint = suggestion(name, (node["name"] for node in nodes))
        raise GraphrunError(f"there is no node {name!r}.{hint} --filter finds a part of a name.")
    return [
        node
        | {"inputs": linked(node, "inputs", "from", "outputs")}
        | {"outputs": linked(node, "outputs", "to", "inputs")}
        for node in found
    ]


def _share_scope(node: Facts, other: Facts) -> bool:
    """Whether two nodes can see each other's values.

    Two branches may each have a value of the same name.
    """
    return all(a == b for a, b in zip(node["within"], other["within"], strict=False))
