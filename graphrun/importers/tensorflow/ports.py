"""Numbering a node's outputs. A graph calls one `node:port`, but a function `node:argument:index`.

An op's definition would tell how its arguments follow each other, but files leave those out.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

# These ops have several output arguments.
OUTPUT_ARGUMENTS = {
    op: arguments.split()
    for ops, arguments in {
        "BlockLSTM BlockLSTMV2 LSTMBlockCell": "i cs f o ci co h",
        "CTCGreedyDecoder": "decoded_indices decoded_values decoded_shape log_probability",
        "CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
        "DecodeWav": "audio sample_rate",
        "DenseToDenseSetOperation": "result_indices result_values result_shape",
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": "y batch_mean batch_variance "
        "reserve_space_1 reserve_space_2 reserve_space_3",
        "GRUBlockCell": "r u c h",
        "ListDiff": "out idx",
        "MaxPoolWithArgmax": "output argmax",
        "Merge": "output value_index",
        "NonMaxSuppressionV4": "selected_indices valid_outputs",
        "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
        "ReaderRead ReaderReadV2": "key value",
        "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
        "StatelessRandomGetKeyCounter": "key counter",
        "StringSplit StringSplitV2": "indices values shape",
        "Switch": "output_false output_true",
        "TensorArrayConcatV3": "value lengths",
        "TensorArrayV3": "handle flow",
        "TensorListConcat TensorListConcatV2": "tensor lengths",
        "TensorListPopBack": "output_handle tensor",
        "TopKV2": "values indices",
        "Unique UniqueWithCounts": "y idx count",
    }.items()
    for op in ops.split()
}
_PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")
# Their output arguments are lists, each as long as this attribute.
_PARSER_ARGUMENTS = {
    "sparse_indices": "sparse_types",
    "sparse_values": "sparse_types",
    "sparse_shapes": "sparse_types",
    "dense_values": "Tdense",
    "ragged_values": "ragged_value_types",
    "ragged_row_splits": "ragged_value_types",
}


def first_ports(function: Any, library: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    """For each node of a FunctionDef, the port at which each of its output arguments starts."""
    lengths: dict[str, dict[str, int]] = {node.name: {} for node in function.node_def}
    inputs = (reference for node in function.node_def for reference in node.input)
    for reference in sorted({*inputs, *function.ret.values()}):
        name, *port = reference.split(":")
        if name in lengths and len(port) == 2 and port[1].isdecimal():
            lengths[name][port[0]] = max(int(port[1]) + 1, lengths[name].get(port[0], 0))
    ports = {}
    for node in function.node_def:
        # If the op is unknown, the order is a guess. At least no two outputs share a number.
        arguments = _known_lengths(node, library) or lengths[node.name]
        ports[node.name] = dict(zip(arguments, accumulate([0, *arguments.values()]), strict=False))
    return ports


def _known_lengths(node: Any, library: Mapping[str, Any]) -> dict[str, int]:
    """The number of values in each output argument of a node, in their order."""
    if node.op in _PARSERS:
        return {
            argument: len(node.attr[key].list.type) if key in node.attr else 0
            for argument, key in _PARSER_ARGUMENTS.items()
        }
    if node.op in library:
        return {formal.name: 1 for formal in library[node.op].signature.output_arg}
    return dict.fromkeys(OUTPUT_ARGUMENTS.get(node.op, ()), 1)
