"""Make sure that an export is valid, and name the node if it is not."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from graphrun.errors import GraphrunError, tolerating_failure
from graphrun.export.tidying import tidied, with_nominal_ranks
from graphrun.formats.onnx.writer import least_ir_version, to_proto
from graphrun.inference import inferred
from graphrun.ir import Graph, Node, Program, SparseTensor, Tensor, TensorType
from graphrun.ir.builder import OPSET
from graphrun.ops import BoundOp, check_ops
from graphrun.passes.inline import inlined

# The checker is not shown the elements of larger tensors, which no shape depends on.
_MOST_ELEMENTS_SHOWN = 4096
_MICROSOFT = "com.microsoft"


def check_nodes(graph: Graph) -> None:
    """Refuse what running would: an unknown op or attribute, or a wrong number of inputs."""
    check_ops(graph)
    for node in graph.all_nodes():
        BoundOp(node)


def is_onnxruntimes(node: Node) -> bool:
    return node.domain == _MICROSOFT or node.full_op == "SimplifiedLayerNormalization"


def checked(program: Program) -> Program:
    """Run ONNX's full check. Gives `program` with its declared types, or else inferred ones."""
    for attempt in _typings(program):
        graph = with_nominal_ranks(attempt.graph, program.opsets.get("", OPSET))
        attempt = replace(attempt, graph=graph)
        if (complaint := _checker_error(attempt)) is None:
            return attempt
    _check_convolutions(inferred(inlined(program)))
    raise GraphrunError(f"the result would not be valid ONNX: {complaint}")


def _typings(program: Program) -> Iterator[Program]:
    """`program`, and then copies that keep ever less of its declared types."""
    yield program
    graph = typed = program.graph
    program = replace(program, ir_version=max(program.ir_version or 0, least_ir_version(program)))
    edge = (*graph.inputs, *graph.outputs)
    for keep, dtypes in ((edge, edge), (graph.inputs, edge), (graph.inputs, ())):
        bare = _keeping_types(graph, keep, dtypes)
        with tolerating_failure():  # The type of an output may not follow from the nodes.
            typed = tidied(bare, inlined(replace(program, graph=bare)))
            yield replace(program, graph=typed)
    yield replace(program, graph=_with_open_outputs(typed))


def _with_open_outputs(graph: Graph) -> Graph:
    """Drop the outputs' fixed sizes, which the checker infers wrongly for some pools."""
    types = dict(graph.types)
    for name in set(graph.outputs) - set(graph.inputs):
        if isinstance(kind := types[name], TensorType) and kind.shape is not None:
            shape = tuple(dim if isinstance(dim, str) else None for dim in kind.shape)
            types[name] = replace(kind, shape=shape)
    return replace(graph, types=types)


def _check_convolutions(graph: Graph) -> None:
    """Name a Conv that does not fit its weights. The checker would blame a later node."""
    for node in (node for node in graph.nodes if node.full_op == "Conv"):
        x, weights = (getattr(graph.types.get(name), "shape", None) for name in node.inputs[:2])
        if not x or not weights or len(x) < 2 or not all(type(n) is int for n in (x[1], *weights)):
            continue
        kernel = node.attributes.get("kernel_shape", weights[2:])
        if (x[1] // max(1, node.attributes.get("group", 1)), *kernel) != weights[1:]:
            raise GraphrunError(
                f"{node}: its weights {graph.types[node.inputs[1]]} do not fit its input "
                f"{graph.types[node.inputs[0]]} and kernel {list(kernel)}. ONNX orders weights "
                "as [filters, channels, *kernel], and inputs as [batch, channels, *space]."
            )


def _keeping_types(graph: Graph, keep: Iterable[str], dtypes: Iterable[str]) -> Graph:
    """Keep only the types of `keep` and the dtypes of `dtypes`, as many are out of date."""
    types = {name: graph.types[name] for name in keep if name in graph.types}
    for name in dtypes:
        if kind := graph.types.get(name):
            types.setdefault(name, TensorType(kind.dtype) if isinstance(kind, TensorType) else kind)

    def bare(node: Node, body: Graph) -> Graph:
        # onnxruntime makes a Loop's counter and condition in the shapes that its body declares.
        counters = body.inputs[:2] if node.op == "Loop" else ()
        return _keeping_types(body, counters, (*body.inputs, *body.outputs))

    nodes = (node.map_subgraphs(partial(bare, node)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes), types=types)


def _checker_error(program: Program) -> str | None:
    shown = replace(
        program, graph=_for_checker(program.graph), opsets={_MICROSOFT: 1, **program.opsets}
    )
    proto = to_proto(shown, _leave_out_if_large)
    # An input of any rank is the user's choice, though the checker would have a shape.
    unranked = [
        info.type.tensor_type
        for info in (*proto.graph.input, *proto.graph.output)
        if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape")
    ]
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
        for kind in unranked:
            kind.shape.SetInParent()
        onnx.checker.check_model(proto)
    except Exception as error:  # Its C++ errors come as many classes.
        return _reworded(str(error))
    return None


def _for_checker(graph: Graph) -> Graph:
    """Name every node, for the messages, and replace sparse constants, which it cannot type."""
    nodes = [replace(n.map_subgraphs(_for_checker), name=n.label) for n in graph.nodes]
    nodes = [replace(n, domain=_MICROSOFT, opset=1) if is_onnxruntimes(n) else n for n in nodes]
    constants = {
        name: _stand_in(value) if isinstance(value, SparseTensor) else value
        for name, value in graph.constants.items()
    }
    return replace(graph, nodes=tuple(nodes), constants=constants)


def _stand_in(sparse: SparseTensor) -> Tensor:
    if math.prod(sparse.shape) <= _MOST_ELEMENTS_SHOWN or sparse.values.dtype == object:
        return sparse.dense()
    return np.broadcast_to(np.zeros((), sparse.values.dtype), sparse.shape)


def _leave_out_if_large(proto: onnx.TensorProto, array: Tensor) -> bool:
    if array.size <= _MOST_ELEMENTS_SHOWN:
        return False
    proto.data_location = onnx.TensorProto.EXTERNAL
    proto.external_data.add(key="location", value="#")  # The checker's mark for data in memory.
    return True


def _reworded(message: str) -> str:
    """The first fault, with its node named as graphrun names nodes."""
    first = re.sub(r"\[\w+Error\] |Inference error\(s\): ", "", message.strip()).split("\n(op_")[0]
    named = re.sub(r"\(op_type:(\w+), node name: (.*?)\): ", r"node '\2' (\1): ", first)
    return " ".join(named.split())[:1000]
