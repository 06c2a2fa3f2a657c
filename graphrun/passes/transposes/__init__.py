"""Cancel transposes, such as those around each convolution of a model with channels last.

Many ops work on their tensors' axes in any order (`axes`). Each connected region of such ops takes
the order that leaves the fewest transposes at its border (`regions`). The `rules` then apply that
plan, merge the transposes that meet, carry out those of weights, and replace any that move no data.
"""

from dataclasses import replace

from graphrun.inference import Scope
from graphrun.ir import Graph, Node
from graphrun.ir.names import Names
from graphrun.passes.scopes import without_final_copies
from graphrun.passes.transposes.layouts import Layouts
from graphrun.passes.transposes.regions import connected_regions, lone_quantizers, planned
from graphrun.passes.transposes.rules import CANCEL, RESHAPE, transpose_region
from graphrun.rewrite import Rule, rewrite

# A round moves all the regions that share no border.
_MOST_ROUNDS = 16


def without_transposes(graph: Graph) -> Graph:
    """Cancel the transposes of a `simplified` graph. Its inputs and outputs stay.

    An inner value whose axes now have another order is called `NAME/transposed`. A flattened
    one whose features are in another order is called `NAME/reordered`.
    """
    if not any(node.full_op == "Transpose" for node in graph.all_nodes()):
        return graph
    return without_final_copies(_cancelled(graph, Scope(), Names(graph.all_names())))


def _cancelled(graph: Graph, scope: Scope, names: Names) -> Graph:
    def applied(graph: Graph, *rules: Rule) -> Layouts:
        return Layouts(rewrite(graph, rules, subgraphs=False, scope=scope, names=names), scope)

    def with_bodies(node: Node) -> Node:
        return node.map_subgraphs(lambda body: _cancelled(body, scope.inside(node, body), names))

    scope.learn(graph)
    layouts = applied(replace(graph, nodes=tuple(map(with_bodies, graph.nodes))), *CANCEL)
    for regions in (connected_regions, lone_quantizers):
        for _ in range(_MOST_ROUNDS):
            if not (plan := planned(layouts, regions(layouts))):
                break
            moved = applied(layouts.graph, transpose_region.given(plan=plan), *CANCEL)
            if moved.total_cost > layouts.total_cost:
                break
            layouts = moved
    return applied(layouts.graph, *RESHAPE).graph
