"""Mends the ONNX JSON that athena writes, so that it computes what athena's own layers do.

It works on the protobuf message, since some of these files cannot be read as a graph at all.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.version import __version__

_WINDOWED = ("Conv", "MaxPool", "AveragePool")
_RENAMED = {"AvgPool": "AveragePool", "Linear": "Identity", "None": "Identity"}
# The neural operators, and how many weights each has before its bias.
_OPERATORS = {"DynamicLno": 3, "FixedLno": 2, "NeuralOperator": 2}
_GRAPH_PART = re.compile(r"node_\d+_(edge|edge_index|degree)_in")


def mended(model: ModelProto) -> ModelProto:
    """`model`, changed in place to standard ONNX."""
    graph = model.graph
    try:
        _link_message_passing(graph)
        _set_nodes(graph, [new for node in graph.node for new in _standard(node, graph)])
        _refuse_unknown(graph)
        if any(len(x.type.tensor_type.shape.dim) > 2 for x in graph.input):
            _reverse_image_axes(model)
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise GraphrunError(
            f"it says that athena wrote it, but its weights do not fit its layers ({error}). "
            "Export it again."
        ) from None
    if any(node.op_type == "Dropout" for node in graph.node):
        warnings.warn(
            "athena's export leaves out the dropout rate. athena scales by 1 - rate at inference, "
            "and this model does not.",
            stacklevel=1,
        )
    model.producer_name, model.producer_version = "graphrun", __version__
    return model


def _set_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    copies = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def _link_message_passing(graph: GraphProto) -> None:
    """These layers repeat constants, copy inputs that are absent, and only the first gets edges."""
    inputs = [x.name for x in graph.input]
    distinct = {node.SerializeToString(): node for node in graph.node}.values()
    nodes = [n for n in distinct if not n.name.endswith("_rename_edge") or n.input[0] in inputs]
    made = {name for node in nodes for name in node.output}
    for node in nodes:
        for at, name in enumerate(node.input):
            if name not in made and (part := _GRAPH_PART.fullmatch(name)):
                sources = [x for x in inputs if x.endswith(f"_{part[1]}")]
                node.input[at] = sources[0] if len(sources) == 1 else name
    _set_nodes(graph, nodes)
    for output in graph.output:
        dims = output.type.tensor_type.shape.dim
        # Features of vertices are declared as [batch, vertex features, 0 edge features].
        if len(dims) == 3 and dims[2].HasField("dim_value") and not dims[2].dim_value:
            dims[0].dim_param = "num_nodes"
            del dims[2]


def _standard(node: NodeProto, graph: GraphProto) -> Iterator[NodeProto]:
    node.op_type = _RENAMED.get(node.op_type, node.op_type)
    if node.op_type == "Swish":
        gate = f"{node.output[0]}_gate"
        yield helper.make_node("Sigmoid", node.input, [gate], gate)
        yield helper.make_node("Mul", [node.input[0], gate], node.output, node.name)
    elif node.op_type in _OPERATORS:
        stored = {tensor.name: tensor for tensor in graph.initializer}
        x, *names = node.input
        count = _OPERATORS[node.op_type]
        factors, bias = names[:count], names[count:]
        matrix = _operator_matrix(node.op_type, *(_array(stored[name]) for name in factors))
        for name in factors:
            graph.initializer.remove(stored[name])
        graph.initializer.append(numpy_helper.from_array(matrix.astype(np.float32), factors[0]))
        yield helper.make_node("Gemm", [x, factors[0], *bias], node.output, node.name, transB=1)
    else:
        yield node


def _array(tensor: onnx.TensorProto) -> Tensor:
    return np.frombuffer(tensor.raw_data, "<f4").reshape(tensor.dims).astype(np.float64)


def _operator_matrix(op: str, *factors: Tensor) -> Tensor:
    """Each neural operator is linear: a local matrix, plus a path through modes or the mean."""
    if op == "NeuralOperator":
        local, of_mean = factors
        return local + of_mean.reshape(len(local), 1) / local.shape[1]
    if op == "DynamicLno":
        poles, residues, local = factors
        mixing = np.diag(residues.ravel())
    else:
        mixing, local = factors
        poles = np.pi * np.arange(1, len(mixing) + 1)
    decoder, encoder = (np.exp(-np.outer(np.linspace(0, 1, size), poles)) for size in local.shape)
    return local + decoder @ mixing @ encoder.T


def _refuse_unknown(graph: GraphProto) -> None:
    unknown = [n for n in graph.node if not n.domain and not onnx.defs.has(n.op_type)]
    first = {node.op_type: node.name for node in reversed(unknown)}
    counts = Counter(node.op_type for node in unknown)
    listed = ", ".join(f"{op!r} ({n}, first at {first[op]!r})" for op, n in counts.items())
    require(
        not unknown,
        f"athena's export writes layers that are no ONNX ops: {listed}. It calls any pad, reshape, "
        "merge or recurrent layer 'Unknown'. Build the network without them and export it again, "
        "or put standard ops in their place in the file.",
    )


def _reverse_image_axes(model: ModelProto) -> None:
    """athena lists [width, height, channels] in Fortran's order, which ONNX's ops need reversed.

    The model's inputs and outputs keep the shapes that the file declares.
    """
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    windowed = [node for node in graph.node if node.op_type in _WINDOWED]
    kernels = [(node, stored[node.input[1]]) for node in windowed if node.op_type == "Conv"]
    for node, kernel in kernels:
        declared = {a.name: list(a.ints) for a in node.attribute}.get("kernel_shape")
        if declared != list(kernel.dims)[:-2]:
            return  # Something has put this file in ONNX's order already.
    for _, kernel in kernels:
        kernel.dims.reverse()
    for node in windowed:
        for attribute in node.attribute:
            attribute.ints.reverse()

    before: list[NodeProto] = []
    after: list[NodeProto] = []
    for value in (*graph.input, *graph.output):
        if (rank := len(value.type.tensor_type.shape.dim)) > 2:
            inner, is_input = f"{value.name}_reversed", value in graph.input
            for names in (names for node in graph.node for names in (node.input, node.output)):
                names[:] = [inner if name == value.name else name for name in names]
            source, target = (value.name, inner) if is_input else (inner, value.name)
            order = [0, *range(rank - 1, 0, -1)]
            turn = helper.make_node("Transpose", [source], [target], inner, perm=order)
            (before if is_input else after).append(turn)
    _set_nodes(graph, [*before, *graph.node, *after])
    images = _images(model)
    _set_nodes(graph, [new for node in graph.node for new in _over_whole_samples(node, images)])


def _images(model: ModelProto) -> set[str]:
    """The values with several axes to a sample."""
    try:
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    except onnx.shape_inference.InferenceError:
        raise GraphrunError(
            "the sizes of its layers do not fit together. athena's export leaves out the padding "
            "of convolutions, and how it was filled. Build the network with padding='valid'."
        ) from None
    return {x.name for x in inferred.value_info if len(x.type.tensor_type.shape.dim) > 2}


def _over_whole_samples(node: NodeProto, images: set[str]) -> Iterator[NodeProto]:
    """athena's softmax spans all of a sample's axes."""
    if node.op_type != "Softmax" or node.input[0] not in images:
        yield node
        return
    shape, flat, shares = (f"{node.output[0]}_{part}" for part in ("shape", "flat", "shares"))
    yield helper.make_node("Shape", node.input, [shape], shape)
    yield helper.make_node("Flatten", node.input, [flat], flat)
    yield helper.make_node("Softmax", [flat], [shares], node.name)
    yield helper.make_node("Reshape", [shares, shape], node.output, shares)
