"""Gives random nodes seeds for a while, so that two runs of a graph can be compared."""

from graphrun.ir import Graph, Node
from graphrun.ir.builder import Builder
from graphrun.ops import Trait, has_trait
from graphrun.rewrite import changed, node_rule, rewrite
from graphrun.seeds import LENT_SEEDS


def seeded(graph: Graph) -> Graph:
    """The graph with a seed on each random node, so that its copies draw the same numbers."""
    seeds = iter(LENT_SEEDS)

    def lacks_seed(node: Node) -> bool:
        takes_one = node.is_standard and (node.op != "Dropout" or node.opset >= 12)
        return takes_one and has_trait(node, Trait.RANDOM) and "seed" not in node.attributes

    def add_seed(_: Builder, node: Node) -> Node:
        return changed(node, seed=next(seeds) if node.op == "Dropout" else float(next(seeds)))

    return rewrite(graph, [node_rule(lacks_seed, add_seed)], keep_values=True)


def unseeded(graph: Graph) -> Graph:
    """The graph without the seeds that `seeded` gave it."""

    def has_our_seed(node: Node) -> bool:
        return has_trait(node, Trait.RANDOM) and int(node.attributes.get("seed", 0)) in LENT_SEEDS

    remove_seed = node_rule(has_our_seed, lambda _, node: changed(node, seed=None))
    return rewrite(graph, [remove_seed], keep_values=True)
