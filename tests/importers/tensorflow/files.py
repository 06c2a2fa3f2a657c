"""Small TensorFlow files, written without TensorFlow."""

import json
import struct

import numpy as np
from google.protobuf import json_format

import graphrun
from graphrun.importers.tensorflow import INDEX_MAGIC
from graphrun.importers.tensorflow.checkpoint import checksum
from graphrun.importers.tensorflow.schema import DATA_TYPES, MESSAGES

NUMBERS = {np.dtype(dtype): number for number, dtype, _ in reversed(DATA_TYPES.values()) if dtype}


class Function(str):
    """The name of a function, as an attribute."""


def shape_proto(shape):
    return {"dim": [{"size": -1 if size is None else size} for size in shape]}


def attribute(value):
    if isinstance(value, dict):
        return value
    if isinstance(value, np.ndarray):
        tensor = {"dtype": NUMBERS[value.dtype], "tensor_shape": shape_proto(value.shape)}
        if value.dtype == object:
            return {"tensor": tensor | {"string_val": [text.encode() for text in value.flat]}}
        return {"tensor": tensor | {"tensor_content": value.tobytes()}}
    if isinstance(value, list):
        items = [next(iter(attribute(item).items())) for item in value]
        return {"list": {field: [item for _, item in items] for field, _ in items}}
    if isinstance(value, Function):
        return {"func": {"name": value}}
    if isinstance(value, type | np.dtype):
        return {"type": NUMBERS[np.dtype(value)]}
    if isinstance(value, str):
        return {"s": value.encode()}
    return {{bool: "b", int: "i", float: "f"}[type(value)]: value}


class Graph:
    """`g.Op(*inputs, **attributes)` adds a node and gives its name. A non-string is a constant."""

    def __init__(self, in_function=False):
        self.nodes, self.functions, self._in_function = [], [], in_function

    def __getattr__(self, op):
        def add(*inputs, name=None, **attributes):
            inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            name = name or f"{op}_{len(self.nodes)}"
            attr = {key: attribute(value) for key, value in attributes.items()}
            self.nodes.append({"name": name, "op": op, "input": inputs, "attr": attr})
            return f"{name}:output:0" if self._in_function else name

        return add

    def constant(self, value, *after, name=None):
        array = np.asarray(value)
        if not isinstance(value, np.ndarray):
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int32)
        return self.Const(*after, value=array, dtype=array.dtype, name=name)

    def input(self, name, shape, dtype=np.float32):
        return self.Placeholder(name=name, dtype=dtype, shape={"shape": shape_proto(shape)})

    def function(self, name, arguments, build, effects=()):
        """`build` gets a Graph and the arguments' names, and gives the results."""
        body, arguments = Graph(in_function=True), arguments.split()
        results = {f"result{at}": x for at, x in enumerate(build(body, *arguments))}
        signature = {
            "name": name,
            "input_arg": [{"name": argument} for argument in arguments],
            "output_arg": [{"name": result} for result in results],
        }
        function = {"signature": signature, "node_def": body.nodes, "ret": results}
        self.functions.append(function | {"control_ret": {name: name for name in effects}})
        return Function(name)

    def proto(self):
        return MESSAGES["GraphDef"](node=self.nodes, library={"function": self.functions})

    def data(self):
        return self.proto().SerializeToString()

    def load(self, **options):
        return graphrun.load(self.data(), engine="numpy", **options)


def run_op(op, *inputs, fed=1, outputs=1, **attributes):
    """The first `fed` inputs are given at run time with free sizes, and the rest are constants."""
    g = Graph()
    feeds = {f"x{at}:0": x for at, x in enumerate(inputs[:fed])}
    names = [g.input(name[:-2], [None] * x.ndim, x.dtype) for name, x in feeds.items()]
    getattr(g, op)(*names, *inputs[fed:], name="y", **attributes)
    model = g.load(outputs=[f"y:{at}" for at in range(outputs)])
    results = list(model.run({name: feeds[name] for name in model.inputs}).values())
    return results if outputs > 1 else results[0]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def table(entries):
    """LevelDB's format, with a block for each two entries."""
    data = b""

    def block(pairs):
        nonlocal data
        content, before = b"", b""
        for key, value in pairs:
            shared = next((n for n, pair in enumerate(zip(key, before)) if len({*pair}) > 1), 0)  # noqa: B905
            content += varint(shared) + varint(len(key) - shared) + varint(len(value))
            content, before = content + key[shared:] + value, key
        content += struct.pack("<IIB", 0, 1, 0)
        handle = varint(len(data)) + varint(len(content) - 1)
        data += content + struct.pack("<I", checksum(content))
        return handle

    pairs = sorted(entries.items())
    index = [(pairs[at][0], block(pairs[at : at + 2])) for at in range(0, len(pairs), 2)]
    footer = block([]) + block(index)
    return data + footer.ljust(40, b"\0") + INDEX_MAGIC


def save_model(folder, g, variables, signatures):
    """`variables` are by node name. A signature is its inputs' shapes, and its outputs' values."""
    keys = np.array([f"layer/{at}/VARIABLE_VALUE" for at in range(len(variables))], object)

    def restore(f, prefix, *handles):
        f.RestoreV2(prefix, keys, np.full(len(keys), "", object), name="read")
        for at, handle in enumerate(handles):
            f.AssignVariableOp(handle, f.Identity(f"read:tensors:{at}"), name=f"assign{at}")
        return [prefix]

    arguments = " ".join(["prefix", *(f"v{at}" for at in range(len(variables)))])
    effects = [f"assign{at}" for at in range(len(variables))]
    function = g.function("restore", arguments, restore, effects)
    g.StatefulPartitionedCall(g.input("file", [], object), *variables, f=function, name="restore")
    entries, shard = {b"": MESSAGES["BundleHeaderProto"](num_shards=1).SerializeToString()}, b""
    for key, value in zip(keys, variables.values(), strict=True):
        entry = MESSAGES["BundleEntryProto"](
            dtype=NUMBERS[value.dtype],
            shape=shape_proto(value.shape),
            offset=len(shard),
            size=value.nbytes,
            crc32c=checksum(value.tobytes()),
        )
        entries[key.encode()], shard = entry.SerializeToString(), shard + value.tobytes()
    meta = {"graph_def": g.proto(), "saver_def": {"restore_op_name": "restore"}}
    meta["signature_def"] = {
        name: {
            "inputs": {
                key: {"name": f"serve_{key}:0", "dtype": 1, "tensor_shape": shape_proto(shape)}
                for key, shape in inputs.items()
            },
            "outputs": {key: {"name": value} for key, value in outputs.items()},
        }
        for name, (inputs, outputs) in signatures.items()
    }
    (folder / "variables").mkdir(parents=True)
    (folder / "variables/variables.index").write_bytes(table(entries))
    (folder / "variables/variables.data-00000-of-00001").write_bytes(shard)
    saved = MESSAGES["SavedModel"](meta_graphs=[meta])
    (folder / "saved_model.pb").write_bytes(b"\x08\x01" + saved.SerializeToString())
    return folder


def save_tfjs(folder, g, packed=None, **fields):
    """In two shards. `packed` has, by name, a constant's stored array and its `quantization`."""
    graph, weights, data = g.proto(), [], b""
    for node in graph.node:
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            shape = [dim.size for dim in tensor.tensor_shape.dim]
            dtype = "float32" if tensor.dtype == 1 else "int32"
            weights.append({"name": node.name, "shape": shape, "dtype": dtype})
            if node.name in (packed or {}):
                stored, weights[-1]["quantization"] = packed[node.name]
                tensor.tensor_content = stored.tobytes()
            data += tensor.tensor_content
            tensor.ClearField("tensor_content")
    paths = ["group1-shard1of2.bin", "group1-shard2of2.bin"]
    for path, shard in zip(paths, (data[:5], data[5:]), strict=True):
        (folder / path).write_bytes(shard)
    document = {
        "format": "graph-model",
        "modelTopology": json_format.MessageToDict(graph),
        "weightsManifest": [{"paths": paths, "weights": weights}],
    }
    (folder / "model.json").write_text(json.dumps(document | fields))
    return folder / "model.json"
