"""Writes small SameDiff files."""

import json

import flatbuffers
import numpy as np

CODES = {"bool": 1, "float16": 3, "float32": 5, "float64": 6, "int32": 9, "int64": 10}
CONSTANT, COMPUTED, PLACEHOLDER = 1, 2, 3
CUSTOM = 21


def node(op, inputs, outputs="y", **arguments):
    return op, inputs.split(), outputs.split(), arguments


class _Writer(flatbuffers.Builder):
    def table(self, offsets, **numbers):
        """`numbers` are keyed by type and place, as in Int8_2."""
        self.StartObject(24)
        for place, offset in offsets.items():
            self.PrependUOffsetTRelativeSlot(place, offset, 0)
        for key, number in numbers.items():
            kind, place = key.split("_")
            getattr(self, f"Prepend{kind}Slot")(int(place), number, 0)
        return self.EndObject()

    def numbers(self, values, dtype):
        return self.CreateNumpyVector(np.array(values, dtype))

    def offsets(self, items):
        self.StartVector(4, len(items), 4)
        for item in reversed(items):
            self.PrependUOffsetTRelative(item)
        return self.EndVector()

    def texts(self, names):
        return self.offsets([self.CreateString(name) for name in names])

    def pair(self, pair):
        return self.table({}, Int32_0=pair[0], Int32_1=pair[1])

    def array(self, array, order, byte_order):
        record = [array.ndim, *array.shape, *[1] * array.ndim, 8 * (not array.size), 1, ord(order)]
        data = array.astype(array.dtype.newbyteorder(byte_order)).tobytes(order.upper())
        offsets = {0: self.numbers(record, "i8"), 1: self.CreateByteVector(data)}
        return self.table(offsets, Int8_2=CODES[array.dtype.name], Int8_3=int(byte_order == ">"))


def saved(nodes, inputs, constants=None, *, labels=None, order="c", byte_order=">"):
    """`inputs` maps a name to its dtype and shape."""
    w, constants = _Writer(), {k: np.asarray(v) for k, v in (constants or {}).items()}
    ids = {name: (at, 0) for at, name in enumerate([*inputs, *constants], 1)}
    for at, (_, _, outputs, _) in enumerate(nodes, 1000):
        ids |= {name: (at, place) for place, name in enumerate(outputs)}
    variables = []
    for name, pair in ids.items():
        fields, kind, code = {0: w.pair(pair), 1: w.CreateString(name)}, COMPUTED, 5
        if name in inputs:
            kind, code = PLACEHOLDER, CODES[np.dtype(inputs[name][0]).name]
            fields[3] = w.numbers(inputs[name][1], "i8")
        elif name in constants:
            kind, fields[4] = CONSTANT, w.array(constants[name], order, byte_order)
        variables.append(w.table(fields, Int8_2=code, Int8_6=kind))
    written = []
    for op, reads, outputs, given in nodes:
        fields = {
            1: w.CreateString(outputs[0]),
            6: w.offsets([w.pair(ids[name]) for name in reads]),
            8: w.numbers(given.get("floats", []), "f8"),
            9: w.numbers(given.get("ints", []), "i8"),
            10: w.numbers(given.get("bools", []), "u1"),
            11: w.numbers(given.get("dimensions", []), "i4"),
            15: w.texts(outputs),
            16: w.CreateString(op),
            17: w.numbers([CODES[name] for name in given.get("types", ["float32"])], "i1"),
        }
        flags = given.get("flags", {}).items()
        named = [w.table({0: w.CreateString(k), 5: w.numbers([v], "u1")}) for k, v in flags]
        fields[4] = w.offsets(named)
        if "scalar" in given:
            fields[18] = w.array(np.array(given["scalar"]), order, byte_order)
        is_custom = "dimensions" not in given and "scalar" not in given
        written.append(w.table(fields, Int8_2=CUSTOM * is_custom))
    fields = {1: w.offsets(variables), 2: w.offsets(written), 5: w.texts(list(inputs))}
    if labels:
        fields[7] = w.CreateString(json.dumps({"dataSetLabelMapping": labels}))
    w.Finish(w.table(fields))
    return bytes(w.Output())


def sample():
    """A classifier of [batch, 1, 4, 4] that is made for training."""
    random = np.random.default_rng(0)
    shapes = {"kernel": (3, 3, 1, 2), "w": (8, 3), "b": (3,), "weights": ()}
    nodes = [
        node("log_loss", "out weights label", "loss", ints=[3]),
        node("conv2d", "in kernel", "conv", ints=[3, 3, 1, 1, 0, 0, 1, 1, 0, 0]),
        node("relu", "conv", "relu", scalar=0.0),
        node("reshape", "relu", "flat", ints=[-99, -1, 8]),
        node("xw_plus_b", "flat w b", "scores"),
        node("softmax", "scores", "out"),
    ]
    constants = {name: random.standard_normal(shape, "f") for name, shape in shapes.items()}
    return saved(nodes, {"in": ("f", [-1, 1, 4, 4]), "label": ("f", [-1, 3])}, constants)
