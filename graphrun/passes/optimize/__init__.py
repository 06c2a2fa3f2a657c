"""`--optimize`: fewer nodes, with the same results but for the last bits of a fused product.

Beside folding, it has rules for nodes that do nothing or undo each other (`redundancy`), for
computed sizes (`sizes`) and for arithmetic that fits into weights (`fusions`).
"""

from collections.abc import Sequence

from graphrun.inference.folding import FoldPolicy, keeps_size
from graphrun.ir import Graph, Node, Tensor
from graphrun.passes.optimize import fusions, redundancy, sizes
from graphrun.passes.scopes import with_unique_names, without_final_copies
from graphrun.passes.simplify import rewrite_within_memory, simplified
from graphrun.rewrite.basic import fold_rules

RULES = (*redundancy.RULES, *sizes.RULES, *fusions.RULES)
# A round can free a value of its other readers, which lets a rule apply in the next.
_MOST_ROUNDS = 12


def folds_into_a_file(node: Node, inputs: Sequence[Tensor]) -> bool:
    """Fold what `keeps_size` does, and Casts of masks or indices, which decode no weight."""
    is_plain_cast = node.op == "Cast" and (inputs[0].dtype == bool or inputs[0].itemsize >= 4)
    return is_plain_cast or keeps_size(node, inputs)


def optimized(graph: Graph, should_fold: FoldPolicy = folds_into_a_file) -> Graph:
    """Optimize a graph whose functions are inlined. Its inputs and outputs stay.

    A new node has the opset of the one that it replaces.
    """
    graph = simplified(with_unique_names(graph), should_fold)
    rules = [*fold_rules(should_fold, merge_weights=True), *RULES]
    for _ in range(_MOST_ROUNDS):
        graph, before = rewrite_within_memory(graph, rules), graph
        if graph is before:
            break
    return without_final_copies(graph)
