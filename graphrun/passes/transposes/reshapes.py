"""The transposes that need not move any data, once the others have cancelled."""

import math
from dataclasses import replace

import numpy as np

from graphrun.ir import Graph, Node, Tensor, pruned
from graphrun.ir.names import Names
from graphrun.passes.transposes.layouts import Layouts, identity
from graphrun.passes.transposes.rules import QUANTIZING, Axes


def with_reshapes(layouts: Layouts, names: Names) -> Graph:
    graph = layouts.graph
    constants = dict(graph.constants)
    replacements: dict[Node, Node] = {}
    reordered: list[str] = []

    def stored(stem: str, value: Tensor) -> str:
        value.flags.writeable = False
        constants[name := names.fresh(stem)] = value
        return name

    for node in graph.nodes:
        if (perm := layouts.perm(node)) is None:
            continue
        if target := _same_data_shape(layouts, node, perm):
            inputs = (*node.inputs, stored(f"{node.label}/shape", np.array(target, np.int64)))
            replacements[node] = replace(node, op="Reshape", inputs=inputs, attributes={}, opset=21)
        elif found := _flattened_for_weight(layouts, node, perm):
            (flatten, *quantizers), reader, at, axis = found
            reordered += [each.outputs[0] for each in (flatten, *quantizers)]
            reordered += reader.outputs if at == 0 else ()
            name, sizes = reader.inputs[at], layouts.shapes[node.inputs[0]][1:]
            order = np.arange(math.prod(sizes)).reshape(1, *sizes).transpose(perm)  # type: ignore[arg-type]
            weight = np.take(layouts.constants[name], np.argsort(order.ravel()), axis)
            inputs = (*reader.inputs[:at], stored(name, weight), *reader.inputs[at + 1 :])
            replacements[reader] = replace(reader, inputs=inputs)
            replacements[flatten] = Node("Flatten", node.inputs, flatten.outputs, name=flatten.name)
    nodes = tuple(replacements.get(node, node) for node in graph.nodes)
    graph = pruned(replace(graph, nodes=nodes, constants=constants))
    renames = {name: names.fresh(f"{name}/reordered") for name in reordered}
    return graph.renamed(renames) if renames else graph


def _same_data_shape(layouts: Layouts, node: Node, perm: Axes) -> list[int] | None:
    """The operand for a Reshape that does as the Transpose, if it only moves axes of size 1."""
    shape = layouts.shapes[node.inputs[0]]
    if layouts.moves_data(node.inputs[0], identity(len(perm)), perm) or 0 in shape:
        return None
    sizes = [shape[axis] for axis in perm]
    target = [
        n if isinstance(n, int) else 0 if perm[at] == at else -1 for at, n in enumerate(sizes)
    ]
    # A size that is inferred has no value if another one is 0.
    return None if -1 in target and sum(size < 1 for size in target) > 1 else target


def _flattened_for_weight(
    layouts: Layouts, node: Node, perm: Axes
) -> tuple[list[Node], Node, int, int] | None:
    """Where features are flattened only for a dense layer, its weights can take the new order.

    Gives the node that flattens and any quantizers after it, the node and input that read the
    stored weight, and its axis.
    """
    sizes = layouts.shapes[node.inputs[0]][1:]
    flatten = _only_reader(layouts, node.outputs[0])
    if perm[0] != 0 or flatten is None or flatten.full_op not in ("Flatten", "Reshape"):
        return None
    features = math.prod(size if isinstance(size, int) else 0 for size in sizes)
    if not features or layouts.shapes.get(flatten.outputs[0], ())[1:] != (features,):
        return None
    chain, dense = [flatten], _only_reader(layouts, flatten.outputs[0])
    while dense and dense.full_op in QUANTIZING and _scale_count(layouts, dense) == 1:
        chain.append(dense)
        dense = _only_reader(layouts, dense.outputs[0])
    if dense is None or dense.full_op not in ("Gemm", "MatMul") or dense.attributes.get("transA"):
        return None
    name, axis = dense.inputs[-1 if dense.op == "MatMul" else 1], dense.attributes.get("transB", 0)
    shape = layouts.shapes.get(name, ())
    if not layouts.is_weight(name) or len(shape) != 2 or shape[axis != 0] != features:
        return None
    if (decoder := layouts.decoder(name)) is None:
        return chain, dense, 1, int(axis != 0)
    by_feature = decoder.op != "Cast" and _scale_count(layouts, decoder) != 1
    by_feature &= decoder.attributes.get("axis", 1) % 2 == (axis != 0)
    is_shared = layouts.graph.consumers[name] != [dense] or name in layouts.graph.outputs
    return None if by_feature or is_shared else (chain, decoder, 0, int(axis != 0))


def _only_reader(layouts: Layouts, name: str) -> Node | None:
    """The node that has `name` as its first input, if nothing else needs it."""
    match layouts.graph.consumers.get(name):
        case [reader] if name not in (*layouts.graph.outputs, *reader.inputs[1:]):
            return reader if len(reader.inputs) > 1 or reader.op == "Flatten" else None
    return None


def _scale_count(layouts: Layouts, node: Node) -> int | None:
    scale = layouts.constants.get(node.inputs[1])
    return None if scale is None else scale.size
