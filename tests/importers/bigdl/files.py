"""Writes small BigDL files."""

import hashlib
import struct
from itertools import count

import numpy as np

from graphrun.importers.bigdl.schema import Module

NEW, OLD = "com.intel.analytics.bigdl.dllib.nn.", "com.intel.analytics.bigdl.nn."


def layer(kind, *layers, name="", parameters=(), reads=(), **attributes):
    return kind, layers, name, parameters, reads, attributes


def sequential(*layers):
    return layer("Sequential", *layers)


def graph(inputs, outputs, *layers):
    return layer("StaticGraph", *layers, inputNames=inputs, outputNames=outputs)


def linear(weight, bias=None, **more):
    given = [weight] if bias is None else [weight, bias]
    return layer("Linear", parameters=given, withBias=bias is not None, **more)


class _Writer:
    def __init__(self, package):
        self.package, self.storages, self.postfixes = package, [], count()

    def module(self, module, description):
        kind, layers, module.name, parameters, reads, attributes = description
        module.moduleType, module.namePostfix = self.package + kind, str(next(self.postfixes))
        module.preModules.extend(reads)
        for child in layers:
            self.module(module.subModules.add(), child)
        for array in parameters:
            self.tensor(module.parameters.add(), array)
        for key, value in {"module_tags": ["Float"], **attributes}.items():
            self.value(module.attr[key], value)

    def tensor(self, view, array):
        """Behind one spare number, and transposed, as a view may be."""
        stored = np.asarray(array, np.float32).T.copy()
        view.datatype, view.offset, view.storage.id = 2, 2, len(self.storages)
        view.size.extend(stored.shape[::-1])
        view.stride.extend(step // 4 for step in stored.strides[::-1])
        self.storages.append(np.append(np.float32(9), stored))

    def value(self, value, given):
        scalars = {bool: "boolean", int: "i32", float: "dbl", str: "str"}
        if isinstance(given, np.ndarray):
            self.tensor(value.tensor, given)
        elif isinstance(given, tuple):
            self.module(value.module, given)
        elif isinstance(given, list):
            getattr(value.array, scalars[type(given[0])]).extend(given)
        elif isinstance(given, dict):
            for key, item in given.items():
                self.value(value.named.attr[key], item)
        else:
            setattr(value, scalars[type(given)], given)


def saved(description, package=NEW, input_shape=()):
    root, writer = Module(), _Writer(package)
    writer.module(root, description)
    root.inputShape.sizes.extend(input_shape)
    held = root.attr["global_storage"].named.attr
    for key, storage in enumerate(writer.storages):
        tensor = held[str(1000 + key)].tensor
        tensor.datatype, tensor.storage.id, tensor.storage.floats = 2, key, storage.tobytes()
    return root.SerializeToString(deterministic=True)


def saved_apart(description):
    root, writer = Module(), _Writer(NEW)
    writer.module(root, description)
    body = struct.pack(">ii", 3721, len(writer.storages))
    for key, storage in enumerate(writer.storages):
        body += struct.pack(">iii", key, 0, storage.size) + storage.astype(">f4").tobytes()
    return root.SerializeToString(), body + struct.pack(">i", 16) + hashlib.md5(body).digest()


def sample():
    """A small LeNet, for an input of [2, 1, 6, 6]."""
    normal = np.random.default_rng(0).standard_normal
    window = {"kernelH": 3, "kernelW": 3, "strideH": 1, "strideW": 1, "padH": 0, "padW": 0}
    weights = [normal((1, 2, 1, 3, 3)), normal(2)]
    return saved(
        sequential(
            layer("SpatialConvolution", name="conv", parameters=weights, nOutputPlane=2, **window),
            layer("Tanh", name="squash"),
            layer("SpatialMaxPooling", name="pool", kH=2, kW=2, dH=2, dW=2, padH=0, padW=0),
            layer("Reshape", size=[8], batchMode=0),
            linear(normal((3, 8)), normal(3), name="scores"),
            layer("LogSoftMax"),
        )
    )
