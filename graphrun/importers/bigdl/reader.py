"""A saved module as a tree of SourceNodes.

A node's op is its class's name below `nn`, and its attributes are its constructor's arguments. To
those are added a container's `layers`, a graph's `graph`, or else `parameters` and `isOld`, which
tells 0.x from 2.x. Any recurrent cell has the op `Cell`, and its own name as `class`.
"""

import re
from dataclasses import replace
from typing import Any

from graphrun.importers.bigdl.weights import Weights
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.limits import check_deadline

_PACKAGE = re.compile(
    r"com\.intel\.analytics\."
    r"(bigdl\.(dllib\.)?(nn\.)?|zoo\.pipeline\.api\.)(keras\.(layers\.internal|layers|autograd)\.)?"
)
_KERAS_CONTAINERS = ("Sequential", "Model")
_FORMATS = {0: "NCHW", 1: "NHWC"}
_SCALARS = ("i32", "i64", "flt", "dbl", "str", "boolean")
# What only training, or nothing, reads.
_UNUSED = re.compile(r"global_storage|init(Grad|\w*Weight|Bias).*|save(Mean|Std)|indices")


def layer_of(module: Any, weights: Weights, owner: str = "") -> SourceNode:
    """Read a module and its children. One inside a Keras-style layer takes its `owner`'s name."""
    check_deadline()
    op, name = _PACKAGE.sub("", module.moduleType), owner or name_of(module)
    is_container = op.rpartition(".")[2] in _KERAS_CONTAINERS and "." in op
    is_keras = is_container or "is_keras_module" in module.attr
    inner_owner = name if is_keras and not is_container else owner

    def child(inner: Any) -> SourceNode:
        return layer_of(inner, weights, inner_owner)

    def value_of(value: Any) -> Any:
        for field, held in value.ListFields():
            match field.name:
                case "module":
                    return child(held)
                case "tensor":
                    return weights.tensor(held)
                case "dataFormat" if held in _FORMATS:
                    return _FORMATS[held]
                case "array" if held.module:
                    return [child(inner) for inner in held.module]
                case "array":
                    return [item for kind in _SCALARS for item in getattr(held, kind)]
                case kind if kind in _SCALARS:
                    return held
        return None

    layers = [child(inner) for inner in module.subModules]
    if op.endswith("KerasIdentityWrapper") and not layers:
        layers = [child(module.attr["layer"].module)]
    if is_keras and layers:
        # It runs the plain layers that it was built into. Its own attributes only repeat them.
        return SourceNode("Sequential", name, attributes={"layers": layers})
    attributes = {k: value_of(v) for k, v in module.attr.items() if not _UNUSED.fullmatch(k)}
    if "inputNames" in attributes:
        return SourceNode(op, name, attributes={"graph": _graph(module, layers)})
    if layers:
        return SourceNode(op, name, attributes=attributes | {"layers": layers})
    old = [getattr(module, field) for field in ("weight", "bias") if module.HasField(field)]
    attributes["parameters"] = [weights.tensor(view) for view in module.parameters or old]
    attributes["isOld"] = ".dllib." not in module.moduleType
    if "is_cell_module" in attributes and "cell" in attributes:
        attributes["class"], op = op, "MultiRNNCell" if "cells" in attributes else "Cell"
    return SourceNode(op, name, attributes=attributes)


def name_of(module: Any) -> str:
    return module.name or module.moduleType.rpartition(".")[2] + module.namePostfix


def _graph(module: Any, layers: list[SourceNode]) -> SourceGraph:
    """Read a graph's edges. Each node writes one value, named as the node is in the file."""
    first, last = (list(module.attr[key].array.str) for key in ("inputNames", "outputNames"))
    nodes = []
    for inner, layer in zip(module.subModules, layers, strict=True):
        name = name_of(inner)
        edges = module.attr[f"{name}_edges"].named.attr[name].named.attr
        reads = [f"{name} input"] if name in first else list(inner.preModules)
        for at, source in enumerate(reads):
            if source in edges and (index := edges[source].i32) != -1:
                reads[at] = item = f"{source} item {index}"
                nodes.append(SourceNode("SelectTable", item, [source], [item], {"index": index}))
        nodes.append(replace(layer, inputs=reads, outputs=[name]))
    return SourceGraph(nodes, dict.fromkeys(f"{name} input" for name in first), last)
