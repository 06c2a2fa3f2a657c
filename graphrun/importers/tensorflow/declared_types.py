"""The types that a graph's attributes state for its values, where none can be inferred."""

from typing import Any

from graphrun.errors import tolerating_failure
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.dataflow import Dataflow, port
from graphrun.importers.tensorflow.schema import DATA_TYPES, dtype_of, shape_of
from graphrun.ir import TensorType

OUTPUT_SHAPES = "_output_shapes"

_FLOAT, _INT32, _INT64, _UINT8 = (
    DATA_TYPES[f"DT_{name}"][0] for name in ("FLOAT", "INT32", "INT64", "UINT8")
)
# The attributes that may give an op's output dtype, from the most specific on.
_DTYPE_KEYS = "component_types output_types OUT_TYPE Tout out_type output_type DstT dtype"
_IMAGE_DECODERS = ("DecodeAndCropJpeg", "DecodeBmp", "DecodeImage", "DecodeJpeg", "DecodePng")

# The number of a DataType, or 0, and a shape.
_Declared = tuple[Any, Any]


def declared_type(flow: Dataflow, value: str) -> TensorType | None:
    """What the node that makes `value` says of it or, failing that, a node that reads it."""
    node = flow.producer(value)
    if node is None:
        return None
    number, shape = _declared(flow, node, port(value))
    shape = _stated_shape(node, port(value)) if shape is None else shape
    dtype = None
    with tolerating_failure():  # A queue's handle has no dtype of ours.
        dtype = dtype_of(number or _dtype_in_reader(flow, value))
    return TensorType(dtype, shape if isinstance(shape, tuple) else None)


def _stated_shape(node: SourceNode, at: int) -> Any:
    """A placeholder's shape, or the one that TensorFlow inferred and noted on any other node."""
    if node.op == "Placeholder":
        return node.attributes.get("shape")
    noted = _item(node.attributes.get(OUTPUT_SHAPES), at)
    return None if noted is None else shape_of(noted)


def _declared(flow: Dataflow, node: SourceNode, at: int) -> _Declared:
    """The dtype and shape that a node's attributes give its output number `at`."""
    get = node.attributes.get
    if node.op in _IMAGE_DECODERS:
        image = (None, None, get("channels") or None)
        may_be_animated = node.op == "DecodeImage" and get("expand_animations", True)
        return get("dtype", _UINT8), None if may_be_animated else image
    if node.op == "DecodeWav":
        sizes = (get(f"desired_{part}", -1) for part in ("samples", "channels"))
        return (_INT32, ()) if at else (_FLOAT, tuple(n if n > 0 else None for n in sizes))
    if node.op.startswith(("ParseExample", "ParseSingleExample")):
        return _parsed_feature(flow, node, at)
    number = next((get(key) for key in _DTYPE_KEYS.split() if get(key)), 0)
    number = _item(number, at) if isinstance(number, list) else number
    if node.op.startswith("QueueDequeue") and node.inputs:
        queue = flow.producer(flow.origin(node.inputs[0])) or node
        shape = _item(queue.attributes.get("shapes"), at)
        takes_many = not node.op.removesuffix("V2").endswith("Dequeue")
        return number, ("batch", *shape) if takes_many and shape is not None else shape
    return number, _item(get("output_shapes"), at)


def _parsed_feature(flow: Dataflow, node: SourceNode, at: int) -> _Declared:
    """The dtype and shape of an output of ParseExample.

    The outputs are the sparse features' indices, values and shapes, and then the dense ones.
    """
    records = flow.producer(flow.origin(node.inputs[0])) if node.inputs else None
    is_single = "Single" in node.op or (records and _stated_shape(records, 0) == ())
    sparse, batch = node.attributes.get("sparse_types", []), () if is_single else ("batch",)
    if at < 3 * len(sparse):
        part, feature = divmod(at, len(sparse))
        rank = len(batch) + 1
        return [(_INT64, (None, rank)), (sparse[feature], (None,)), (_INT64, (rank,))][part]
    at -= 3 * len(sparse)
    shape = _item(node.attributes.get("dense_shapes"), at)
    return _item(node.attributes.get("Tdense"), at), None if shape is None else (*batch, *shape)


def _dtype_in_reader(flow: Dataflow, value: str) -> Any:
    """The dtype that a node declares for `value` as its first input."""
    readers = (node.attributes for node in flow.nodes.values() if value in node.inputs[:1])
    numbers = (attributes.get(key) for attributes in readers for key in ("T", "SrcT", "Tparams"))
    return next((number for number in numbers if isinstance(number, int)), 0)


def _item(listed: Any, at: int) -> Any:
    return listed[at] if listed and at < len(listed) else None
