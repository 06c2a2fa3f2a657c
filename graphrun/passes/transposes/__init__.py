"""Cancel transposes, such as those around each convolution of a model with channels last.

Many ops work on their tensors' axes in any order (`rules`). Each connected region of such ops takes
the order that leaves the fewest transposes at its border (`regions`). Transposes that then meet are
merged, and those of weights are carried out (`rewriter`). Some others move no data (`reshapes`).
"""

from dataclasses import replace

from graphrun.ir import Graph, TensorType
from graphrun.ir.names import Names
from graphrun.passes.infer import inferred
from graphrun.passes.scopes import without_final_copies
from graphrun.passes.transposes.layouts import Layouts
from graphrun.passes.transposes.regions import connected_regions, lone_quantizers, planned
from graphrun.passes.transposes.reshapes import with_reshapes
from graphrun.passes.transposes.rewriter import Rewriter
from graphrun.passes.transposes.rules import Shapes

# A round moves all the regions that share no border.
_MOST_ROUNDS = 16


def without_transposes(graph: Graph) -> Graph:
    """`graph`, which has been `simplified`, with the same inputs and outputs.

    An inner value whose axes now have another order is called `NAME/transposed`. A flattened
    one whose features are in another order is called `NAME/reordered`.
    """
    if not any(node.full_op == "Transpose" for node in graph.all_nodes()):
        return graph
    result = _cancelled(inferred(graph), {}, Names(graph.all_names()))
    return replace(result, types={n: t for n, t in graph.types.items() if n in result.defined})


def _cancelled(graph: Graph, outer: Shapes, names: Names) -> Graph:
    # A name of this graph's own hides an outer one, even if its shape is unknown.
    shapes = {name: outer[name] for name in graph.captures if name in outer}
    tensors = {name: kind for name, kind in graph.types.items() if isinstance(kind, TensorType)}
    shapes |= {name: kind.shape for name, kind in tensors.items() if kind.shape is not None}
    itemsizes = {name: x.dtype.itemsize for name, x in tensors.items() if x.dtype is not None}
    nodes = (
        node.map_subgraphs(lambda body: _cancelled(body, shapes, names)) for node in graph.nodes
    )
    layouts = Layouts(replace(graph, nodes=tuple(nodes)), shapes, itemsizes)
    layouts = replace(layouts, graph=Rewriter(layouts, names).rewritten({}))
    for regions in (connected_regions, lone_quantizers):
        for _ in range(_MOST_ROUNDS):
            if not (plan := planned(layouts, regions(layouts))):
                break
            moved = replace(layouts, graph=Rewriter(layouts, names).rewritten(plan))
            if moved.total_cost > layouts.total_cost:
                break
            layouts = moved
    result = without_final_copies(with_reshapes(layouts, names))
    edges = (*result.inputs, *result.outputs)
    return replace(result, types={name: graph.types[name] for name in edges if name in graph.types})
