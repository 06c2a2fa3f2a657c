"""A whole model: its inputs, the part of it that is asked for, and its outputs."""

import re
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, suggestion
from graphrun.formats.failures import damaged
from graphrun.importers.bigdl.layers import TABLE
from graphrun.importers.bigdl.network import TABLE_LAYERS, Network, leaves
from graphrun.importers.bigdl.reader import layer_of
from graphrun.importers.bigdl.schema import Module
from graphrun.importers.bigdl.weights import Weights
from graphrun.importers.request import ModelFile, Request, require_shapes
from graphrun.importers.source import SourceNode
from graphrun.ir import Dim, Program, TensorType, Type

_SIDE_BY_SIDE = ("Concat", "ConcatTable", "ParallelTable")


def imported(file: ModelFile, request: Request) -> Program:
    module = Module.FromString(file.data)
    if not module.moduleType or not module.attr:
        raise damaged("BigDL", "its last fields are missing")
    root = layer_of(module, Weights(module, file, request.weights))
    types = _input_types(module, root, request)
    wanted, layers = set(request.outputs or ()), list(_names(root))
    _check_names((name for name in wanted if not re.fullmatch(r"output_\d+", name)), layers)
    if wanted and wanted <= set(layers):
        root = _cut(root, wanted)
    TABLE.check([root])
    require_shapes(types, "BigDL saves no input shapes, and its layers' meaning depends on them")

    b = Network(types)
    inputs = [b.var(name) for name in types]
    result = b.forward(root, inputs if len(inputs) > 1 else inputs[0])
    outputs: dict[str, Any] = {f"output_{at}": y for at, y in enumerate(leaves(result))}
    known = {name: b.results[name] for name in layers if name in b.results} | outputs
    _check_names(wanted, known)
    return b.program({name: known[name] for name in request.outputs or outputs})


def _check_names(wanted: Iterable[str], known: Collection[str]) -> None:
    for name in sorted(set(wanted).difference(known)):
        raise GraphrunError(f"it has no layer or output {name!r}.{suggestion(name, known)}")


def _input_types(module: Any, root: SourceNode, request: Request) -> dict[str, Type | None]:
    stored = [part.sizes for part in module.inputShape.parts or [module.inputShape] if part.sizes]
    named = (re.fullmatch(r"input_(\d{1,3})", str(name)) for name in request.shapes)
    count = len(stored) or max([_input_count(root), *(int(m[1]) + 1 for m in named if m)])
    is_double = "Double" in module.attr["module_tags"].array.str[:1]
    dtype = np.dtype(np.float64 if is_double else np.float32)
    shapes = [_stored_shape(stored[at]) if stored else None for at in range(count)]
    return request.input_types({f"input_{at}": TensorType(dtype, s) for at, s in enumerate(shapes)})


def _stored_shape(sizes: list[int]) -> tuple[Dim, ...]:
    return tuple(size if size >= 0 else None if at else "batch" for at, size in enumerate(sizes))


def _input_count(node: SourceNode) -> int:
    """The fewest inputs that the first layers need. Only a graph records how many it takes."""
    layers = node.attributes.get("layers", [])
    if "graph" in node.attributes:
        return len(node.attributes["graph"].inputs)
    if node.op == "ParallelTable":
        return len(layers)
    if node.op == "SelectTable":
        return max(2, min(node.attributes.get("index") or 0, 999))
    if node.op in TABLE_LAYERS:
        return 2
    return max(map(_input_count, layers[:1] if node.op == "Sequential" else layers), default=1)


def _parts(node: SourceNode) -> list[SourceNode]:
    """The children that run once, so that each has one result."""
    if "graph" in node.attributes:
        return list(node.attributes["graph"].nodes)
    return node.attributes.get("layers", []) if node.op in ("Sequential", *_SIDE_BY_SIDE) else []


def _names(node: SourceNode) -> Iterator[str]:
    yield node.name
    for part in _parts(node):
        yield from _names(part)


def _cut(node: SourceNode, wanted: Set[str]) -> SourceNode:
    """`node` without the layers that the `wanted` ones do not need. Its own result is lost."""
    if node.name in wanted:
        return node
    parts = _parts(node)
    holders = [part for part in parts if not wanted.isdisjoint(_names(part))]
    if not holders:
        return replace(node, op="Identity", attributes={})
    if graph := node.attributes.get("graph"):
        outputs = [part.outputs[0] for part in holders]
        read = {name for part in graph.needed(outputs) for name in part.inputs}
        nodes = [part if part.outputs[0] in read else _cut(part, wanted) for part in parts]
        return replace(node, attributes={"graph": replace(graph, nodes=nodes, outputs=outputs)})
    if node.op == "Sequential":
        layers = [*parts[: parts.index(holders[-1])], _cut(holders[-1], wanted)]
        return replace(node, attributes={"layers": layers})
    op = "ConcatTable" if node.op == "Concat" else node.op
    return replace(node, op=op, attributes={"layers": [_cut(part, wanted) for part in parts]})
