"""Layers that run other layers."""

from typing import Any

from graphrun.errors import require
from graphrun.importers.bigdl.network import TABLE, Activity, Network, axis_of, layer, table_layer
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.ir.builder import Var


@TABLE("Sequential")
def sequential(b: Network, x: Activity, *, layers: list[SourceNode] | None = None) -> Activity:
    for child in layers or ():
        x = b.forward(child, x)
    return x


@TABLE("StaticGraph", "DynamicGraph")
def static_graph(b: Network, x: Activity, *, graph: SourceGraph) -> Activity:
    count = len(graph.inputs)
    given = x if isinstance(x, list) and count > 1 else [x]
    require(count in (0, len(given)), f"it takes {count} inputs, not {len(given)}")
    values = dict(zip(graph.inputs, given, strict=False))

    def gathered(names: Any) -> Activity:
        return values[names[0]] if len(names) == 1 else [values[name] for name in names]

    for node in graph.needed(graph.outputs):
        values[node.outputs[0]] = b.forward(node, gathered(node.inputs))
    return gathered(graph.outputs)


@TABLE("ConcatTable")
def concat_table(b: Network, x: Activity, *, layers: list[SourceNode]) -> Activity:
    return [b.forward(child, x) for child in layers]


@TABLE("Concat")
def concat(b: Network, x: Activity, *, layers: list[SourceNode], dimension: int) -> Var:
    parts = [b.forward(child, x) for child in layers]
    return b.Concat(*parts, axis=axis_of(parts[0], dimension))


@table_layer("ParallelTable")
def parallel_table(b: Network, *items: Activity, layers: list[SourceNode]) -> Activity:
    require(len(items) == len(layers), f"it takes {len(layers)} inputs, not {len(items)}")
    return [b.forward(child, x) for child, x in zip(layers, items, strict=True)]


@table_layer("MapTable")
def map_table(b: Network, *items: Activity, layers: list[SourceNode]) -> Activity:
    return [b.forward(layers[0], x) for x in items]


@TABLE("ops.ModuleToOperation", "tf.TensorModuleWrapper")
def wrapper(b: Network, x: Activity, *, module: SourceNode) -> Activity:
    return b.forward(module, x)


@layer("Bottle")
def bottle(b: Network, x: Var, *, module: SourceNode, nInputDim: int) -> Var:
    return _over_leading_axes(b, x, module, max(rank_of(x) - nInputDim + 1, 1))


@layer("TimeDistributed", "InternalTimeDistributed")
def time_distributed(b: Network, x: Var, *, layer: SourceNode, maskZero: bool = False) -> Var:
    # Linear takes any rank here, which saves two Reshapes.
    y = b.forward(layer, x) if layer.op == "Linear" else _over_leading_axes(b, x, layer, 2)
    if not maskZero:
        return y
    is_step = b.ReduceMax(abs(x), [2]) > 0
    extra = list(range(3, rank_of(y)))
    return b.Where(b.Unsqueeze(is_step, extra) if extra else is_step, y, 0)


def _over_leading_axes(b: Network, x: Var, module: SourceNode, count: int) -> Var:
    """Runs `module` with the first `count` axes as its batch."""
    shape = sizes(b, x)
    y = b.forward(module, b.Reshape(x, [-1, *shape[count:]]))
    return b.Reshape(y, [*shape[:count], *sizes(b, y)[1:]])
