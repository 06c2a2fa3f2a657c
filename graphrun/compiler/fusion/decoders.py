"""What the rule for GroupQueryAttention has to know of the data: how long its samples are."""

from collections.abc import Sequence
from dataclasses import replace

from graphrun.compiler.fusion.patterns import Context, fused_node
from graphrun.ir import Node

_LAST_PLACES = 5


def with_extreme_lengths(nodes: Sequence[Node], context: Context) -> list[Node]:
    """If no sample is shorter than the cache, that can grow in place. All layers share the test."""
    rewritten, extremes = list[Node](), dict[str, list[str]]()
    for node in nodes:
        if node.full_op == "com.microsoft.GroupQueryAttention" and context.bound[node]:
            if (source := node.inputs[_LAST_PLACES]) not in extremes:
                extremes[source] = [
                    context.names.fresh(f"{source}/{end}") for end in ("min", "max")
                ]
                for op, name in zip(("ReduceMin", "ReduceMax"), extremes[source], strict=True):
                    rewritten.append(Node(op, (source,), (name,), origin=node.source))
            node = fused_node("WithExtremes", [node], extremes=extremes[source])
            node = replace(node, inputs=(*node.inputs, *extremes[source]))
        rewritten.append(node)
    return rewritten
