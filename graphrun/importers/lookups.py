"""Lookup tables that are filled once, as TensorFlow and TFLite both have them."""

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import fixed
from graphrun.importers.slicing import int64
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import INTEGERS, STRING


def find(b: Builder, keys: Var, values: Var, x: Var, default: Var) -> Var:
    """Look up each element of `x` among the keys.

    LabelEncoder finds each key's place, so the values and the default can be of any dtype.
    """
    listed = _places(keys)
    require(values.shape == keys.shape, "its table needs one value for each key.")
    if not listed:
        return b.Expand(b.Squeeze(default), b.Shape(x))
    is_text = keys.dtype == STRING
    found = b.emit(
        "ai.onnx.ml.LabelEncoder",
        x if is_text else int64(x),
        opset=2,
        keys_strings=list(listed) if is_text else None,
        keys_int64s=None if is_text else list(listed),
        values_int64s=list(listed.values()),
        default_int64=-1,
    )
    return b.Gather(b.Concat(values, b.Reshape(default, [1]), axis=0), found)


def size(b: Builder, keys: Var) -> Var:
    """Count the distinct keys."""
    return b.constant(len(_places(keys)), np.int64)


def _places(keys: Var) -> dict[int | str, int]:
    """Where each key first stands."""
    listed = fixed(keys, "table's keys")
    is_valid = listed.ndim == 1 and (listed.dtype == STRING or listed.dtype in INTEGERS)
    require(is_valid, "its table's keys must be a list of strings or of integers.")
    places: dict[int | str, int] = {}
    for place, key in enumerate(listed.tolist()):
        places.setdefault(key, place)
    return places
