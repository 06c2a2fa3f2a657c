"""What ONNX and onnxruntime demand of a graph, beyond what graphrun needs to run it."""

from dataclasses import replace
from functools import partial

from graphrun.errors import GraphrunError
from graphrun.inference import inferred
from graphrun.inference.facts import completed
from graphrun.ir import Graph, Node, SparseTensor, TensorType, Type
from graphrun.ir.names import Names


def tidied(graph: Graph, flat: Graph, *, dense: bool = False) -> Graph:
    """Give a graph the types, unique node names and subgraph outputs that ONNX needs. `flat` is
    `graph` with its functions inlined. With `dense`, no constant stays sparse."""
    for name in graph.inputs:
        if name not in graph.constants and not _has_dtype(graph.types.get(name)):
            raise GraphrunError(f"ONNX needs a dtype for the input {name!r}. Declare one.")
    graph = _with_typed_interface(graph, flat)
    names = Names(graph.all_names())
    return graph.map_graphs(lambda part: _tidied(part, names, dense))


def _has_dtype(kind: Type | None) -> bool:
    return kind is not None and getattr(kind, "dtype", True) is not None


def _has_rank(kind: Type | None) -> bool:
    return _has_dtype(kind) and getattr(kind, "shape", ()) is not None


def _with_typed_interface(graph: Graph, flat: Graph) -> Graph:
    """Infer what the declared types of the inputs and outputs leave open."""
    vague = [n for n in (*graph.inputs, *graph.outputs) if not _has_rank(graph.types.get(n))]
    if not vague:
        return graph
    found, types = inferred(flat).types, dict(graph.types)
    for name in vague:
        kind = completed(types.get(name), found.get(name))
        if kind is None or not _has_dtype(kind):
            raise GraphrunError(
                f"ONNX needs a dtype for the output {name!r}, and none follows from "
                f"{flat.producers.get(name, 'the graph')}. Check that node's inputs, or declare "
                "the output's type."
            )
        types[name] = kind
    return replace(graph, types=types)


def with_nominal_ranks(graph: Graph, opset: int) -> Graph:
    """Give each output of unknown rank a shape, as ONNX demands. Runtimes do not enforce it.

    Such an output gets one unknown axis, and a node of its own so that no other node is misled.
    """
    vague = [n for n in dict.fromkeys(graph.outputs) if not _has_rank(graph.types.get(n))]
    names = Names(graph.all_names())
    inner = {n: names.fresh(n) for n in vague if n in graph.consumers and n in graph.producers}
    nodes = [node.renamed(inner) for node in graph.nodes] if inner else list(graph.nodes)
    nodes += [Node("Identity", (new,), (old,), opset=opset) for old, new in inner.items()]
    types = dict(graph.types)
    for name in vague:
        if isinstance(kind := types[name], TensorType) and name not in graph.inputs:
            types[name] = replace(kind, shape=(None,))
    return replace(graph, nodes=tuple(nodes), types=types)


def _tidied(graph: Graph, names: Names, dense: bool) -> Graph:
    labels = Names()  # onnxruntime refuses two nodes of one name.
    nodes = []
    for node in graph.nodes:
        name = node.name and labels.fresh(node.name)
        named = node if name == node.name else replace(node, name=name)
        nodes.append(named.map_subgraphs(partial(_with_own_outputs, names=names, opset=node.opset)))
    constants = {
        name: value.dense() if dense and isinstance(value, SparseTensor) else value
        for name, value in graph.constants.items()
    }
    gone = graph.types.keys() - graph.defined - set(graph.captures)
    types = {name: kind for name, kind in graph.types.items() if name not in gone}
    return replace(graph, nodes=tuple(nodes), constants=constants, types=types)


def _with_own_outputs(body: Graph, names: Names, opset: int) -> Graph:
    """Add an Identity for each output of a subgraph that is repeated or comes from outside."""
    outputs: dict[str, None] = {}
    copies = []
    for name in body.outputs:
        if name in outputs or name not in body.defined:
            copies.append(Node("Identity", (name,), (names.fresh(name),), opset=opset))
            name = copies[-1].outputs[0]
        outputs[name] = None
    return replace(body, nodes=(*body.nodes, *copies), outputs=tuple(outputs))
