"""`--optimize`: fewer nodes, with the same results but for the last bits of a fused product.

Each round walks the graph once (`optimizer`), with rules for computed sizes (`sizes`), for nodes
that do nothing or undo each other (`redundancy`) and for arithmetic that fits into weights
(`fusions`). `simplified` then folds and merges what the round has laid bare.
"""

from collections.abc import Sequence

from graphrun.ir import Graph, Node, Tensor
from graphrun.passes.optimize import fusions, redundancy, sizes
from graphrun.passes.optimize.optimizer import Optimizer
from graphrun.passes.scopes import with_unique_names, without_final_copies
from graphrun.passes.simplify import FoldPolicy, keeps_size, simplified

_RULES = (*redundancy.RULES, *sizes.RULES, *fusions.RULES)
_MOST_ROUNDS = 12


def folds_into_a_file(node: Node, inputs: Sequence[Tensor]) -> bool:
    """Also a Cast of masks or indices, which are no compressed weights."""
    is_plain_cast = node.op == "Cast" and (inputs[0].dtype == bool or inputs[0].itemsize >= 4)
    return is_plain_cast or keeps_size(node, inputs)


def optimized(graph: Graph, should_fold: FoldPolicy = folds_into_a_file) -> Graph:
    """`graph`, whose functions have been inlined, with the same inputs and outputs.

    A new node has the opset of the one that it replaces.
    """
    graph = simplified(with_unique_names(graph), should_fold)
    for _ in range(_MOST_ROUNDS):
        optimizer = Optimizer(graph, _RULES)
        rewritten = optimizer.result()
        if not optimizer.has_changed:
            break
        graph = simplified(rewritten, should_fold)
    return without_final_copies(graph)
