"""Repairs the ONNX JSON that athena writes, so that it computes what athena's own layers do.

It works on the protobuf message, since some of these files cannot be read as a graph at all.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from graphrun.errors import GraphrunError, listing, located, require
from graphrun.formats.failures import explained
from graphrun.formats.tensors.raw import checked_shape, from_raw
from graphrun.ir import Tensor
from graphrun.version import __version__

_WINDOWED = ("Conv", "MaxPool", "AveragePool")
_RENAMED = {"AvgPool": "AveragePool", "Linear": "Identity", "None": "Identity"}
# The neural operators, and how many weights each has before its bias.
_OPERATORS = {"DynamicLno": 3, "FixedLno": 2, "NeuralOperator": 2}
_GRAPH_PART = re.compile(r"node_\d+_(edge|edge_index|degree)_in")
_STATE_PADDING = (
    "athena's export leaves out the padding of a convolution. State it among the node's "
    'attributes in the file: {"name": "pads", "type": "INTS", "ints": [0, 0, 0, 0]} for '
    "padding='valid', or (size - 1) / 2 on each side for 'same'. Only zeros can be the padding."
)


def repaired(model: ModelProto) -> ModelProto:
    """Change `model` in place to standard ONNX, and return it."""
    graph = model.graph
    try:
        for node in graph.node:
            has_inputs = node.input or node.op_type == "Constant"
            require(has_inputs and node.output, f"its node {node.name!r} lacks an input or output.")
        _link_message_passing(graph)
        _set_nodes(graph, [new for node in graph.node for new in _standard(node, graph)])
        _refuse_unknown(graph)
        if any(len(x.type.tensor_type.shape.dim) > 2 for x in graph.input):
            _reverse_image_axes(model)
    except (GraphrunError, MemoryError):
        raise
    except Exception as error:
        raise explained(error, "athena") from error
    model.producer_name, model.producer_version = "graphrun", __version__
    return model


def _attributes(node: NodeProto) -> dict[str, onnx.AttributeProto]:
    return {attribute.name: attribute for attribute in node.attribute}


def _weights(node: NodeProto, graph: GraphProto, count: int) -> list[onnx.TensorProto]:
    """The stored tensors that are the node's next `count` inputs, after its first."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    found = [stored[name] for name in dict.fromkeys(node.input[1 : count + 1]) if name in stored]
    require(len(found) == count, f"its node {node.name!r} lacks weights. Export it again.")
    return found


def _set_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    copies = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def _link_message_passing(graph: GraphProto) -> None:
    """Remove repeated constants and copies of absent inputs, and give every layer the edges."""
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
    elif node.op_type == "Dropout":
        rate = _attributes(node).get("ratio")
        if rate is None or rate.type != rate.FLOAT or not 0 <= rate.f < 1:
            raise GraphrunError(
                f"athena scales by 1 - rate at the dropout layer {node.name!r}, but its export "
                "leaves out the rate. Add the layer's rate to that node in the file, as in "
                '"attribute": [{"name": "ratio", "type": "FLOAT", "f": 0.25}].'
            )
        kept = f"{node.output[0]}_kept"
        yield helper.make_node("Constant", [], [kept], kept, value_float=1 - rate.f)
        yield helper.make_node("Mul", [node.input[0], kept], node.output, node.name)
    elif node.op_type in _OPERATORS:
        factors = _weights(node, graph, count := _OPERATORS[node.op_type])
        matrix = _operator_matrix(node.op_type, *map(_array, factors))
        name, bias = factors[0].name, node.input[count + 1 :]
        for factor in factors:
            graph.initializer.remove(factor)
        graph.initializer.append(numpy_helper.from_array(matrix.astype(np.float32), name))
        inputs = [node.input[0], name, *bias]
        yield helper.make_node("Gemm", inputs, node.output, node.name, transB=1)
    else:
        yield node


def _array(tensor: onnx.TensorProto) -> Tensor:
    with located(f"weight {tensor.name!r}"):
        shape = checked_shape(tensor.dims)
        return from_raw(memoryview(tensor.raw_data), np.dtype(np.float32), shape).astype(np.float64)


def _operator_matrix(op: str, *factors: Tensor) -> Tensor:
    """Compute the matrix of a neural operator, which is linear.

    It is a local matrix, plus a path through the modes or through the mean.
    """
    misfit = f"the weights of its {op} layer do not fit together. Export it again."
    local = factors[0 if op == "NeuralOperator" else -1]
    require(local.ndim == 2 and local.size, misfit)
    if op == "NeuralOperator":
        require(factors[1].size == len(local), misfit)
        return local + factors[1].reshape(-1, 1) / local.shape[1]
    if op == "DynamicLno":
        poles, mixing = factors[0], np.diag(factors[1].ravel())
    else:
        poles, mixing = np.pi * np.arange(1, math.isqrt(factors[0].size) + 1), factors[0]
    require(mixing.shape == (poles.size, poles.size), misfit)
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
    windowed = [node for node in graph.node if node.op_type in _WINDOWED]
    kernels = [(node, _weights(node, graph, 1)[0]) for node in windowed if node.op_type == "Conv"]
    for node, kernel in kernels:
        declared = {a.name: list(a.ints) for a in node.attribute}.get("kernel_shape")
        if declared != list(kernel.dims)[:-2]:
            return  # Something has put this file in ONNX's order already.
    for _, kernel in kernels:
        kernel.dims.reverse()
    for node in windowed:
        for attribute in node.attribute:
            attribute.ints.reverse()
        if pads := _attributes(node).get("pads"):  # Those before each axis must stay first.
            half = len(pads.ints) // 2
            pads.ints[:] = [*pads.ints[half:], *pads.ints[:half]]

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
    _refuse_hidden_padding(model)
    _set_nodes(graph, [new for node in graph.node for new in _over_whole_samples(node, images)])


def _inferred(model: ModelProto) -> GraphProto | None:
    """The graph with its inferred shapes, or None if its layers' sizes do not fit together."""
    try:
        return onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    except (onnx.shape_inference.InferenceError, ValueError):
        return None


def _images(model: ModelProto) -> set[str]:
    """Name the values that have several axes for each sample."""
    if (graph := _inferred(model)) is None:
        raise GraphrunError(f"the sizes of its layers do not fit together. {_STATE_PADDING}")
    return {x.name for x in graph.value_info if len(x.type.tensor_type.shape.dim) > 2}


def _refuse_hidden_padding(model: ModelProto) -> None:
    """Refuse a convolution whose padding is not stated, if the sizes would fit with padding too.

    Padding only makes sizes grow. So if several layers could be padded, each one alone could be.
    A pool cannot be: athena fails to run one that is padded.
    """
    unclear = []
    for node in model.graph.node:
        given = _attributes(node)
        if node.op_type == "Conv" and "kernel_shape" in given and "pads" not in given:
            pads = [(size - 1) // 2 for size in given["kernel_shape"].ints]
            node.attribute.add(name="pads", type=onnx.AttributeProto.INTS, ints=pads * 2)
            if any(pads) and _inferred(model) is not None:
                unclear.append(node.name)
            del node.attribute[-1]
    require(
        not unclear,
        f"its sizes fit both with and without padding at {listing(unclear)}. {_STATE_PADDING}",
    )


def _over_whole_samples(node: NodeProto, images: set[str]) -> Iterator[NodeProto]:
    """Make a Softmax span all of a sample's axes, as athena's does."""
    if node.op_type != "Softmax" or node.input[0] not in images:
        yield node
        return
    shape, flat, shares = (f"{node.output[0]}_{part}" for part in ("shape", "flat", "shares"))
    yield helper.make_node("Shape", node.input, [shape], shape)
    yield helper.make_node("Flatten", node.input, [flat], flat)
    yield helper.make_node("Softmax", [flat], [shares], node.name)
    yield helper.make_node("Reshape", [shares, shape], node.output, shares)
