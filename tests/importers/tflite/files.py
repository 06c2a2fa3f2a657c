"""Write small TFLite files, by LiteRT's own schema, which is newer than the importer's."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite

from graphrun.formats.tensors.raw import raw_chunks

# The first version of these has been dropped, or means something else.
_VERSIONS = dict.fromkeys(
    ("BROADCAST_TO", "Landmarks2TransformMatrix", "TransformLandmarks", "TransformTensorBilinear"),
    2,
)


@dataclass(eq=False)
class Tensor:
    """A size of None is free. With a `value`, it is a constant unless it `is_fed`."""

    dtype: str = "float32"
    shape: tuple = ()
    name: str = ""
    value: np.ndarray | None = None
    is_fed: bool = False
    offset: int = 0  # Of its value in the file, if that follows the FlatBuffer.
    is_variable: bool = False
    quantization: dict | None = None
    sparsity: dict | None = None


@dataclass
class Op:
    """`options` are the table `kind`'s. An op with no builtin code is a custom one."""

    op: str
    inputs: list
    outputs: list
    kind: str = ""
    options: dict = field(default_factory=dict)
    custom_options: bytes = b""


@dataclass
class Subgraph:
    inputs: list
    ops: list
    outputs: list


def constant(value, dtype=None, **fields):
    value = np.asarray(value, dtype)
    if dtype is None and value.dtype in (np.int64, np.float64):
        value = value.astype(np.int32 if value.dtype == np.int64 else np.float32)
    return Tensor(value.dtype.name, value.shape, value=value, **fields)


def fed(value, dtype=None, free=(), **fields):
    tensor = constant(value, dtype, is_fed=True, **fields)
    tensor.shape = tuple(None if axis in free else n for axis, n in enumerate(tensor.shape))
    return tensor


def scaled(scale, zero_point=0, axis=0):
    scales = np.atleast_1d(np.float32(scale))
    zero_points = np.full(scales.shape, zero_point, np.int64)
    return {"scale": scales, "zero_point": zero_points, "quantized_dimension": axis}


def model_of(*ops):
    """Its inputs are the tensors that are fed, and its outputs the last op's."""
    inputs = list(dict.fromkeys(x for op in ops for x in op.inputs if x and x.is_fed))
    for prefix, tensors in (("x", inputs), ("y", ops[-1].outputs)):
        for at, x in enumerate(tensors):
            x.name = x.name or f"{prefix}{at}"
    return Subgraph(inputs, list(ops), ops[-1].outputs)


def written(*subgraphs, signatures=(), metadata=None):
    """`signatures` are the keys of the first subgraphs. `metadata` has bytes by name."""
    ops = list(dict.fromkeys(op.op for subgraph in subgraphs for op in subgraph.ops))
    buffers = [("Buffer", {})]
    graphs = [_subgraph(subgraph, ops, buffers) for subgraph in subgraphs]
    codes = list(map(_operator_code, ops))
    model = {"version": 3, "operator_codes": codes, "subgraphs": graphs, "buffers": buffers}
    model["signature_defs"] = [
        _signature(key, at, graphs[at][1]) for at, key in enumerate(signatures)
    ]
    model["metadata"] = []
    for name, content in (metadata or {}).items():
        model["metadata"].append(("Metadata", {"name": name, "buffer": len(buffers)}))
        buffers.append(("Buffer", {"data": np.frombuffer(content, np.uint8)}))
    builder = flatbuffers.Builder()
    builder.Finish(_built(builder, ("Model", model)), b"TFL3")
    return bytes(builder.Output())


def _signature(key, index, subgraph):
    edges = {
        side: [
            ("TensorMap", {"name": f"port{at}", "tensor_index": int(at)}) for at in subgraph[side]
        ]
        for side in ("inputs", "outputs")
    }
    return "SignatureDef", {"signature_key": key, "subgraph_index": index, **edges}


def _operator_code(op):
    code = getattr(tflite.BuiltinOperator, op, tflite.BuiltinOperator.CUSTOM)
    fields = {
        "builtin_code": code,
        "deprecated_builtin_code": min(code, 127),
        "version": _VERSIONS.get(op, 1),
    }
    return "OperatorCode", fields | {"custom_code": None if op.isupper() else op}


def _subgraph(subgraph, ops, buffers):
    tensors = {}

    def indices(some):
        return np.int32([tensors.setdefault(x, len(tensors)) if x else -1 for x in some])

    def operator(op):
        fields = {"inputs": indices(op.inputs), "outputs": indices(op.outputs)}
        if op.kind:
            table = f"{op.kind}Options"
            union = "builtin_options" + "_2" * hasattr(tflite.BuiltinOptions2, table)
            number = getattr(getattr(tflite, _camel(union)), table)
            fields |= {union: (table, op.options), f"{union}_type": number}
        if op.custom_options:
            fields["custom_options"] = np.frombuffer(op.custom_options, np.uint8)
        return "Operator", {"opcode_index": ops.index(op.op), **fields}

    fields = {"inputs": indices(subgraph.inputs), "outputs": indices(subgraph.outputs)}
    fields["operators"] = list(map(operator, subgraph.ops))
    return "SubGraph", {**fields, "tensors": [_tensor(x, buffers) for x in tensors]}


def _tensor(x, buffers):
    fields = {
        "name": x.name,
        "type": getattr(tflite.TensorType, x.dtype.upper().replace("OBJECT", "STRING")),
        "shape": np.int32([1 if size is None else size for size in x.shape]),
        "shape_signature": np.int32([-1 if size is None else size for size in x.shape]),
        "is_variable": x.is_variable,
        "quantization": x.quantization and ("QuantizationParameters", x.quantization),
        "sparsity": x.sparsity and ("SparsityParameters", x.sparsity),
    }
    if x.value is not None and not x.is_fed:
        chunks = _strings(x.value) if x.dtype == "object" else raw_chunks(x.value)
        data = np.frombuffer(b"".join(chunks), np.uint8)
        fields["buffer"] = len(buffers)
        apart = {"offset": x.offset, "size": data.size}
        buffers.append(("Buffer", apart if x.offset else {"data": data}))
    return "Tensor", fields


def _strings(value):
    texts = [text.encode() for text in value.flat]
    offsets = np.cumsum([4 * (len(texts) + 2), *map(len, texts)])
    return [np.int32([len(texts), *offsets]).tobytes(), *texts]


def _built(builder, value):
    """A table is a pair of its name and its fields, and a list is a vector of tables."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        builder.Prep(16, value.nbytes)
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_built(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    if not isinstance(value, tuple):
        return value
    table, fields = value
    members = {name: _built(builder, x) for name, x in fields.items() if x is not None}
    getattr(tflite, f"{table}Start")(builder)
    for name, member in members.items():
        getattr(tflite, f"{table}Add{_camel(name)}")(builder, member)
    return getattr(tflite, f"{table}End")(builder)


def _camel(name):
    return "".join(word.capitalize() for word in name.split("_"))
