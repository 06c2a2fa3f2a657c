"""Turns SequenceMap into a Loop."""

from dataclasses import replace

from graphrun.compiler.fusion.nodes import DOMAIN
from graphrun.ir import Graph, Node, SequenceType, TensorType
from graphrun.ir.builder import Builder, Var
from graphrun.rewrite import node_rule, only_if, rewrite


def with_loops_for_maps(graph: Graph) -> Graph:
    """Replace each SequenceMap whose inputs are known to be sequences or tensors."""
    return rewrite(graph, [node_rule(lambda node: node.full_op == "SequenceMap", _as_loop)])


def _as_loop(b: Builder, node: Node) -> list[Var]:
    body, inputs = node.subgraphs["body"], list(map(b.var, node.inputs))
    is_known = all(isinstance(x.type, SequenceType | TensorType) for x in inputs)
    only_if(is_known and isinstance(inputs[0].type, SequenceType), "its inputs' types are unknown")
    lengths = [b.SequenceLength(x).name for x in inputs if isinstance(x.type, SequenceType)]
    trips, counter, going, next_going = (b.fresh_name(f"{node.label}/pass") for _ in range(4))
    b.add(Node("SequencesLength", tuple(lengths), (trips,), domain=DOMAIN))
    old, new, results = ([b.fresh_name(f"{x}/list") for x in body.outputs] for _ in range(3))
    reads = [
        Node("SequenceAt", (x.name, counter), (name,))
        if isinstance(x.type, SequenceType)
        else Node("Identity", (x.name,), (name,))
        for x, name in zip(inputs, body.inputs, strict=True)
    ]
    writes = [
        Node("SequenceInsert", (before, item), (after,))
        for before, item, after in zip(old, body.outputs, new, strict=True)
    ]
    nodes = (*reads, *body.nodes, *writes, Node("Identity", (going,), (next_going,)))
    looped = replace(body, nodes=nodes, inputs=(counter, going, *old), outputs=(next_going, *new))
    kinds = [getattr(b.var(name).type, "element", None) for name in node.outputs]
    dtypes = [getattr(kind, "dtype", None) for kind in kinds] + [None] * len(old)
    empties = [b.SequenceEmpty(dtype=dtype).name for dtype in dtypes[: len(old)]]
    b.add(Node("Loop", (trips, "", *empties), tuple(results), {"body": looped}))
    return list(map(b.var, results))
