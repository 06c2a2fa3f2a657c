"""Small Keras files, written without Keras."""

import io
import json
import zipfile

import h5py
import numpy as np

KERNEL = np.arange(6, dtype=np.float32).reshape(3, 2)


def layer(kind, name, module="keras.layers", **config):
    return {
        "module": module,
        "class_name": kind,
        "config": {"name": name, "trainable": True, **config},
    }


def dense(name="dense", **changes):
    settings = {"units": 2, "activation": "linear", "use_bias": False, "dtype": "float32"}
    return layer("Dense", name, **settings | changes)


def sequential(*layers, shape=(None, 3)):
    first = [layer("InputLayer", "x", batch_shape=shape, dtype="float32")] if shape else []
    return layer("Sequential", "model", "keras", layers=[*first, *layers])


def hdf5(arrays, attributes=None):
    """`attributes` holds a dict for each group, by its path."""
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file.update(arrays)
        for path, values in (attributes or {}).items():
            file.require_group(path).attrs.update(values)
    return stream.getvalue()


def members(config, arrays=None):
    return {
        "metadata.json": b'{"keras_version": "3.9.0"}',
        "config.json": json.dumps(config).encode(),
        "model.weights.h5": hdf5({"layers/dense/vars/0": KERNEL} if arrays is None else arrays),
    }


def zipped(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


def dot_keras(config, arrays=None):
    return zipped(members(config, arrays))


def dot_h5(config, version="2.8.0", backend="tensorflow", names="weight_names"):
    return hdf5(
        {"model_weights/dense/kernel": KERNEL},
        {
            "/": {"model_config": json.dumps(config), "keras_version": version, "backend": backend},
            "model_weights": {"layer_names": np.array([b"dense"])},
            "model_weights/dense": {names: np.array([b"kernel"])},
        },
    )
