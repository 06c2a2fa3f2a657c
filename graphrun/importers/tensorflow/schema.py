"""The parts of TensorFlow's protobuf messages that inference needs, and their values in NumPy."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from google.protobuf.message import DecodeError

from graphrun.errors import GraphrunError, require
from graphrun.importers.protobufs import message_classes
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType
from graphrun.ir.types import MAX_RANK
from graphrun.limits import reserve

# Each DataType's number, its dtype if we have one, and the TensorProto field that lists its values.
DATA_TYPES: dict[str, tuple[int, Any, str]] = {
    "DT_INVALID": (0, None, ""),
    "DT_FLOAT": (1, np.float32, "float_val"),
    "DT_DOUBLE": (2, np.float64, "double_val"),
    "DT_INT32": (3, np.int32, "int_val"),
    "DT_UINT8": (4, np.uint8, "int_val"),
    "DT_INT16": (5, np.int16, "int_val"),
    "DT_INT8": (6, np.int8, "int_val"),
    "DT_STRING": (7, STRING, "string_val"),
    "DT_COMPLEX64": (8, np.complex64, "scomplex_val"),
    "DT_INT64": (9, np.int64, "int64_val"),
    "DT_BOOL": (10, np.bool_, "bool_val"),
    "DT_QINT8": (11, None, ""),
    "DT_QUINT8": (12, np.uint8, "int_val"),
    "DT_QINT32": (13, None, ""),
    "DT_BFLOAT16": (14, ml_dtypes.bfloat16, "half_val"),
    "DT_UINT16": (17, np.uint16, "int_val"),
    "DT_COMPLEX128": (18, np.complex128, "dcomplex_val"),
    "DT_HALF": (19, np.float16, "half_val"),
    "DT_RESOURCE": (20, None, ""),
    "DT_VARIANT": (21, None, ""),
    "DT_UINT32": (22, np.uint32, "uint32_val"),
    "DT_UINT64": (23, np.uint64, "uint64_val"),
}
_NAMES = {number: name for name, (number, _, _) in DATA_TYPES.items()}

MESSAGES = message_classes(
    "tensorflow",
    DataType={name: number for number, name in _NAMES.items()},
    GraphDef="repeated NodeDef node = 1; FunctionDefLibrary library = 2",
    NodeDef="""string name = 1; string op = 2; repeated string input = 3;
        map<string, AttrValue> attr = 5""",
    AttrValue="""ListValue list = 1; bytes s = 2; int64 i = 3; float f = 4; bool b = 5;
        DataType type = 6; TensorShapeProto shape = 7; TensorProto tensor = 8;
        NameAttrList func = 10""",
    ListValue="""repeated bytes s = 2; repeated int64 i = 3; repeated float f = 4;
        repeated bool b = 5; repeated DataType type = 6; repeated TensorShapeProto shape = 7;
        repeated NameAttrList func = 9""",
    NameAttrList="string name = 1",
    TensorShapeProto="repeated Dim dim = 2; bool unknown_rank = 3",
    Dim="int64 size = 1",
    TensorProto="""DataType dtype = 1; TensorShapeProto tensor_shape = 2; bytes tensor_content = 4;
        repeated float float_val = 5; repeated double double_val = 6; repeated int32 int_val = 7;
        repeated bytes string_val = 8; repeated int64 int64_val = 10; repeated bool bool_val = 11;
        repeated int32 half_val = 13; repeated uint32 uint32_val = 16;
        repeated uint64 uint64_val = 17; repeated float scomplex_val = 9;
        repeated double dcomplex_val = 12""",
    FunctionDefLibrary="repeated FunctionDef function = 1",
    FunctionDef="""OpDef signature = 1; repeated NodeDef node_def = 3; map<string, string> ret = 4;
        map<string, string> control_ret = 6""",
    OpDef="string name = 1; repeated ArgDef input_arg = 2; repeated ArgDef output_arg = 3",
    ArgDef="string name = 1",
    SavedModel="repeated MetaGraphDef meta_graphs = 2",
    MetaGraphDef="""MetaInfoDef meta_info_def = 1; GraphDef graph_def = 2; SaverDef saver_def = 3;
        map<string, CollectionDef> collection_def = 4; map<string, SignatureDef> signature_def = 5;
        repeated AssetFileDef asset_file_def = 6""",
    AssetFileDef="TensorInfo tensor_info = 1; string filename = 2",
    CollectionDef="AnyList any_list = 5",
    AnyList="repeated Any value = 1",
    Any="bytes value = 2",
    MetaInfoDef="repeated string tags = 4",
    SaverDef="string restore_op_name = 3",
    SignatureDef="map<string, TensorInfo> inputs = 1; map<string, TensorInfo> outputs = 2",
    TensorInfo="string name = 1; DataType dtype = 2; TensorShapeProto tensor_shape = 3",
    BundleHeaderProto="int32 num_shards = 1; int32 endianness = 2",
    BundleEntryProto="""DataType dtype = 1; TensorShapeProto shape = 2; int32 shard_id = 3;
        int64 offset = 4; int64 size = 5; fixed32 crc32c = 6; repeated bytes slices = 7""",
)


def parsed(message: str, data: bytes | memoryview) -> Any:
    """Parse `data` as the message of that name."""
    reserve([len(data)])
    try:
        return MESSAGES[message].FromString(data)
    except DecodeError:
        raise GraphrunError(
            f"it is cut short or damaged: it does not read as TensorFlow's {message}. "
            "Download or export it again."
        ) from None


def dtype_of(number: int) -> DType:
    """The NumPy dtype for the number of a DataType."""
    name = _NAMES.get(number, f"number {number}")
    dtype = DATA_TYPES[name][1] if name in DATA_TYPES else None
    require(dtype is not None, f"TensorFlow's dtype {name} is not supported.")
    return np.dtype(dtype)


def shape_of(proto: Any) -> tuple[int | None, ...] | None:
    """Read a TensorShapeProto. None stands for a free size, or for an unknown rank."""
    if proto.unknown_rank:
        return None
    require(len(proto.dim) <= MAX_RANK, f"a shape has {len(proto.dim)} axes.")
    return tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def fixed_shape(proto: Any) -> tuple[int, ...]:
    """The shape of a stored tensor, which has no free size."""
    shape = tuple(dim.size for dim in proto.dim)
    require(shape_of(proto) == shape, f"a tensor's shape {list(shape)} is not valid.")
    return shape


def raw_tensor(data: bytes | memoryview, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    """Read a tensor from its little-endian bytes."""
    reserve([max(size, 1) for size in shape], dtype.itemsize)
    needed = math.prod(shape) * dtype.itemsize
    require(dtype != STRING, "strings that are packed in bytes are not supported.")
    require(
        len(data) == needed,
        f"a tensor of shape {list(shape)} needs {needed:,} bytes, and has {len(data):,}. "
        "The file is damaged.",
    )
    array = np.frombuffer(data, np.uint8 if dtype == np.bool_ else dtype).reshape(shape)
    return np.require(array, dtype, "A")


def tensor_of(proto: Any) -> Tensor:
    """Read a TensorProto."""
    dtype, shape = dtype_of(proto.dtype), fixed_shape(proto.tensor_shape)
    if content := proto.tensor_content:
        return raw_tensor(content, dtype, shape)
    reserve([max(size, 1) for size in shape], dtype.itemsize)
    field = DATA_TYPES[_NAMES[proto.dtype]][2]
    listed = getattr(proto, field)
    if dtype == STRING:
        values = np.array([text.decode(errors="replace") for text in listed] or [""], STRING)
    elif field == "half_val":
        values = np.array(listed or [0]).astype(np.uint16).view(dtype)
    elif dtype.kind == "c":
        require(len(listed) % 2 == 0, "a complex tensor lacks a part. The file is damaged.")
        values = np.array(listed or [0, 0], np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(listed or [0], np.uint64 if dtype == np.uint64 else None).astype(dtype)
    count = math.prod(shape)
    require(len(values) <= max(count, 1), f"a tensor of shape {list(shape)} has too many values.")
    # The list may end early, and then its last value repeats.
    array = np.full(count, values[-1], dtype)
    array[: len(values)] = values[:count]
    return array.reshape(shape)
