"""Open a Keras file, and give its model with each layer's weights."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any

import numpy as np
import pyfive

from graphrun.errors import GraphrunError, require
from graphrun.formats.failures import damaged
from graphrun.formats.storage.files import file_data
from graphrun.importers.keras import HDF5
from graphrun.importers.keras.config import Layer, Release, checked, read_layer
from graphrun.importers.keras.layers import TABLE
from graphrun.importers.keras.weights import assign_by_order, assign_by_path
from graphrun.importers.request import ModelFile
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve

_SAVE_AGAIN = "Load it in Keras, and save it again with model.save('model.keras')."


def read_model(file: ModelFile) -> Layer:
    """Read the outermost layer, which is the model."""
    return _from_h5(file.data) if file.data[:4] == HDF5 else _from_archive(file)


def _from_archive(file: ModelFile) -> Layer:
    metadata = checked(_json(_member(file, "metadata.json")), dict[str, Any], "its metadata")
    release = _release(metadata.get("keras_version"))
    model = read_layer(_json(_member(file, "config.json")), release, TABLE.knows)
    data = _member(file, "model.weights.h5")
    with _parsing_hdf5():
        arrays = dict(_arrays(pyfive.File(io.BytesIO(data)), ""))
    assign_by_path(model, arrays, lambda name: bytes(_member(file, name)))
    return model


def _member(file: ModelFile, name: str) -> bytes | memoryview:
    missing = f"it is a Keras model that lacks {name}. {_SAVE_AGAIN}"
    if file.is_folder and file.path:
        require((file.path / name).is_file(), missing)
        return file_data(file.path / name)
    try:
        with zipfile.ZipFile(io.BytesIO(file.data)) as archive:
            require(name in archive.namelist(), missing)
            reserve([archive.getinfo(name).file_size])
            return archive.read(name)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise damaged("Keras", "its archive cannot be unpacked") from error


def _from_h5(data: memoryview) -> Layer:
    with _parsing_hdf5():
        root = pyfive.File(io.BytesIO(data))
        attributes = dict(root.attrs)
        require(
            "model_config" in attributes,
            "it is an HDF5 file without a Keras model. If it holds only weights, build the model "
            "in Keras, call model.load_weights(FILE), and then model.save('model.keras').",
        )
        group = root["model_weights"]
        saved = {name: _listed_arrays(group[name]) for name in _names(group, "layer_names")}
        config = _text(attributes["model_config"])
        version, backend = (_text(attributes.get(key, "")) for key in ("keras_version", "backend"))
    release = _release(version)
    require(
        backend != "theano",
        "it was saved by Keras on Theano, whose convolutions graphrun does not import. Load it in "
        "Keras 2.1 on TensorFlow, which converts the kernels, and save it again.",
    )
    model = read_layer(_json(config), release, TABLE.knows)
    assign_by_order(model, saved)
    return model


def _release(version: object) -> Release:
    require(
        str(version)[:2] not in ("", "0.", "1."),
        "it was saved by Keras 1, which graphrun does not import. Load it in Keras 2.1, which "
        "converts its layers, and save it again.",
    )
    if not (found := re.match(r"([23])\.(\d{1,4})", str(version))):
        raise GraphrunError(f"it was saved by Keras {version!r}, but graphrun reads 2 and 3.")
    return int(found[1]), int(found[2])


def _json(text: str | bytes | memoryview) -> Any:
    try:
        return json.loads(text if isinstance(text, str) else bytes(text))
    except ValueError as error:
        raise damaged("Keras", "its configuration is not JSON") from error


@contextmanager
def _parsing_hdf5() -> Iterator[None]:
    """pyfive has no error class: bad bytes fail in whatever way their read does."""
    try:
        yield
    except GraphrunError:
        raise
    except Exception as error:
        raise damaged("Keras", "its HDF5 data cannot be read") from error


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _names(group: Any, key: str) -> list[str]:
    """Read a list of names. Keras splits a long one into numbered attributes."""
    attributes = group.attrs
    keys = takewhile(attributes.__contains__, (f"{key}{n}" for n in count()))
    parts = [attributes[part] for part in ([key] if key in attributes else keys)]
    return [_text(name) for part in parts if isinstance(part, np.ndarray | list) for name in part]


def _listed_arrays(group: Any) -> list[tuple[str, Tensor]]:
    return [(name, _array(group[name])) for name in _names(group, "weight_names")]


def _arrays(group: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Give each array by its path, but skip the optimizer's, which only training needs."""
    for name in group:
        check_deadline()
        if name.partition("\\")[0] != "optimizer":
            item = group[name]
            if isinstance(item, pyfive.Group):
                yield from _arrays(item, f"{path}{name}/")
            else:
                yield path + name, _array(item)


def _array(dataset: Any) -> Tensor:
    check_deadline()
    reserve(dataset.shape, dataset.dtype.itemsize)
    return np.asarray(dataset[()])
