"""Replace groups of nodes that one kernel can take with one node each.

Only the graph's form is known here. A fused node keeps its `parts`, which run one by one if its
rule declines the shapes or dtypes that turn up.
"""

from collections.abc import Sequence

from graphrun.compiler.fusion import idioms, quantization
from graphrun.compiler.fusion.chains import planned_chains
from graphrun.compiler.fusion.nodes import FusionContext
from graphrun.ir import Graph, Node
from graphrun.rewrite import Rule, node_rule, rewrite


def fused(nodes: Sequence[Node], outputs: Sequence[str], context: FusionContext) -> Sequence[Node]:
    """Fuse the nodes of one graph. Subgraphs stay unfused, as NumPy may have to run them."""

    def applied(graph: Graph, *rules: Rule) -> Graph:
        return rewrite(graph, rules, subgraphs=False, names=context.names)

    known = context.constants
    constants = {name: known[name] for node in nodes for name in node.inputs if name in known}
    graph = Graph(tuple(nodes), (), tuple(outputs), constants)
    if any(node.op == "DequantizeLinear" for node in nodes):
        graph = applied(graph, quantization.unsigned_activations(graph))
        graph = applied(graph, *quantization.RULES)
        known.update(graph.constants)
    gather = idioms.gather_from_packed.given(context=context, matrices=idioms.right_matrices(graph))
    graph = applied(graph, gather, *(rule.given(context=context) for rule in idioms.LAYERS))
    chains = planned_chains(graph, context)
    graph = applied(graph, node_rule(chains.__contains__, lambda _, last: chains[last]))
    return applied(graph, idioms.fuse_attention.given(context=context)).nodes
