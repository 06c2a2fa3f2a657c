"""From flat nodes to a program: which values are its inputs and outputs, and their names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes

from graphrun.errors import GraphrunError, located, require, suggestion
from graphrun.importers.converter import converted
from graphrun.importers.request import Request
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow, node_name
from graphrun.importers.tensorflow.functions import value_name
from graphrun.importers.tensorflow.ops import TABLE
from graphrun.importers.tensorflow.ops.lookups import with_filled_tables
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.importers.tensorflow.switches import structured
from graphrun.ir import Program, TensorType
from graphrun.ir.names import Names


def program(
    nodes: Sequence[SourceNode],
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    request: Request,
) -> Program:
    """`inputs` and `outputs` map the model's own names to values, which are `node:index`."""
    nodes = with_filled_tables(nodes)
    flow = Dataflow(nodes)
    known = {**{name: f"{name}:0" for name in flow.nodes}, **inputs, **outputs}
    wanted = {name: known.get(name, name) for name in request.outputs or outputs}
    for name, value in wanted.items():
        if flow.producer(value) is None:
            hint = suggestion(name, [*outputs, *map(value_name, flow.nodes)])
            raise GraphrunError(f"there is no value {name!r}.{hint}")
    effects = flow.effects(map(node_name, wanted.values()))
    fed = {node_name(value): name for name, value in inputs.items()}
    needed = structured([_cut(node, fed) for node in nodes], [*wanted.values(), *effects])
    renames = [
        SourceNode("Identity", name, [value], [name])
        for name, value in wanted.items()
        if name != value and name not in inputs
    ]
    graph = SourceGraph([*needed, *renames], _input_types(flow, inputs, request), list(wanted))
    if effects:
        TABLE.check(graph.needed([*wanted, *effects]))
    result = converted(graph, TABLE, request)
    for name in wanted:
        require(
            getattr(result.graph.types.get(name), "dtype", None) != ml_dtypes.bfloat16,
            f"its output {name!r} is bfloat16, which onnxruntime cannot hand to NumPy. "
            "End the model with a cast to float32.",
        )
    return result


def _cut(node: SourceNode, fed: Mapping[str, str]) -> SourceNode:
    """A node whose value is an input only passes it on."""
    if node.name not in fed:
        return node
    name = fed[node.name]
    return replace(node, op="Identity", inputs=[] if name == f"{node.name}:0" else [name])


def _input_types(
    flow: Dataflow, inputs: Mapping[str, str], request: Request
) -> dict[str, TensorType]:
    """Each free size gets a name of its own, as nothing says that two are equal."""
    types, names = {}, Names()
    for name, value in inputs.items():
        node = flow.producer(value)
        if node is None:
            raise GraphrunError(f"its input {name!r} is {value!r}, which nothing defines.")
        attributes: Mapping[str, Any] = node.attributes
        shape = attributes.get("shape")
        if shape == () and name in request.shapes:  # Old graphs write an unknown shape so.
            shape = None
        dims = shape and tuple(
            names.fresh("size" if axis else "batch") if size is None else size
            for axis, size in enumerate(shape)
        )
        with located(f"the input {name!r}"):
            types[name] = TensorType(dtype_of(attributes.get("dtype", 0)), dims)
    return types
