"""Ops that turn labels into other labels, and tensors into maps and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, listing, require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, dtype_name
from graphrun.limits import check_deadline, reserve
from graphrun.ops.caching import Cache, once
from graphrun.ops.common import choose
from graphrun.ops.key_index import ABSENT, KeyIndex
from graphrun.ops.ml.scores import feature_rows, label_list
from graphrun.ops.registry import Trait, op

_LIST_DTYPES: dict[str, Any] = {
    "strings": STRING,
    "int64s": np.int64,
    "floats": np.float32,
    "tensor": None,
}


@dataclass(frozen=True)
class _ValueTable:
    """Maps keys to `values`, which end with the default, where ABSENT points."""

    index: KeyIndex
    values: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        keys = self.index.keys.dtype
        require(x.dtype == keys, f"its keys are {dtype_name(keys)}, so its input must be too")
        return self.values[self.index.find(x).reshape(-1)].reshape(x.shape)


def _table(keys: Tensor, values: Tensor, default: Any) -> _ValueTable:
    require(len(keys) == len(values), f"it has {len(keys)} keys, but {len(values)} values")
    return _ValueTable(KeyIndex(keys), np.append(values, np.array(default, values.dtype)))


def _one_list(attributes: Mapping[str, Any], prefix: str) -> Tensor:
    lists = [
        np.array(given, dtype).reshape(-1)
        for suffix, dtype in _LIST_DTYPES.items()
        if (given := attributes.get(f"{prefix}_{suffix}")) is not None
    ]
    lists = [values for values in lists if values.size] or lists
    require(len(lists) == 1, f"it needs exactly one of the attributes {prefix}_*")
    return lists[0]


def label_table(**attributes: Any) -> _ValueTable:
    keys, values = _one_list(attributes, "keys"), _one_list(attributes, "values")
    default = attributes.get("default_tensor")
    if default is None:
        kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
        return _table(keys, values, attributes[f"default_{kind}"])
    fits = default.size == 1 and default.dtype == values.dtype
    require(fits, f"its default_tensor must be a single {dtype_name(values.dtype)}")
    return _table(keys, values, default)


@op("ai.onnx.ml.LabelEncoder", Trait.EXACT, since=2)
def label_encoder(x: Tensor, *, cache: Cache | None = None, **attributes: Any) -> Tensor:
    return once(cache, label_table, **attributes)(x)


@op("ai.onnx.ml.LabelEncoder", since=1)
def label_encoder_by_position(
    x: Tensor, *, classes_strings: Sequence[str] = (), **keywords: Any
) -> Tensor:
    """In opset 1, a string's number is its position."""
    positions = range(len(classes_strings))
    return category_mapper(x, cats_strings=classes_strings, cats_int64s=positions, **keywords)


def _category_tables(
    *,
    cats_int64s: Sequence[int] | None,
    cats_strings: Sequence[str] | None,
    default_int64: int,
    default_string: str,
) -> tuple[_ValueTable, _ValueTable]:
    numbers, names = np.array(cats_int64s or (), np.int64), np.array(cats_strings or (), STRING)
    return _table(names, numbers, default_int64), _table(numbers, names, default_string)


@op("ai.onnx.ml.CategoryMapper")
def category_mapper(x: Tensor, *, cache: Cache | None = None, **attributes: Any) -> Tensor:
    to_numbers, to_names = once(cache, _category_tables, **attributes)
    return to_numbers(x) if x.dtype == STRING else to_names(x)


def _label_index(integers: Sequence[int] | None, strings: Sequence[str] | None) -> KeyIndex:
    return KeyIndex(label_list(integers, strings))


@op("ai.onnx.ml.OneHotEncoder", Trait.EXACT)
def one_hot_encoder(
    x: Tensor,
    *,
    cats_int64s: Sequence[int] | None,
    cats_strings: Sequence[str] | None,
    zeros: int,
    cache: Cache | None = None,
) -> Tensor:
    index = once(cache, _label_index, integers=cats_int64s, strings=cats_strings)
    is_text = index.keys.dtype == STRING
    require(is_text == (x.dtype == STRING), "its input and categories must both be strings, or not")
    positions = index.find(np.trunc(x) if x.dtype.kind == "f" else x)
    if not zeros and (positions == ABSENT).any():
        raise GraphrunError(f"{x[positions == ABSENT].item(0)!r} is not one of its categories")
    reserve((*x.shape, len(index.keys)), 4)
    encoded = np.zeros((x.size, len(index.keys)), np.float32)
    known = np.flatnonzero(positions != ABSENT)
    encoded[known, positions.take(known)] = 1
    return encoded.reshape(*x.shape, len(index.keys))


@op("ai.onnx.ml.ZipMap", Trait.MOVES)
def zip_map(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] | None,
    classlabels_strings: Sequence[str] | None,
) -> list[dict[Any, float]]:
    labels = classlabels_int64s or classlabels_strings or ()
    is_usual = x.dtype.char == "f" and x.shape[1:] == (len(labels),)
    if not is_usual or bool(classlabels_int64s) == bool(classlabels_strings):
        x, count = feature_rows(x), len(label_list(classlabels_int64s, classlabels_strings))
        require(x.shape[1] == count, f"it has {count} labels, so needs as many columns")
        require(x.dtype == np.float32, "its input must be float32")
    if len(x) == 1:
        return [dict(zip(labels, *x.tolist(), strict=False))]
    maps: list[dict[Any, float]] = [{} for _ in range(len(x))]
    for label, column in zip(labels, x.T.tolist(), strict=True):  # Twice as quick as by rows.
        check_deadline()
        for row, score in zip(maps, column, strict=True):
            row[label] = score
    return maps


def _map_values(mapping: Mapping[Any, Any]) -> Tensor:
    """A map's values as a vector. Those of an empty map count as float32."""
    require(isinstance(mapping, Mapping), "its input must be a map")
    values = np.array(list(mapping.values())) if mapping else np.zeros(0, np.float32)
    require(values.ndim == 1, "the values of its map must be scalars")
    return values.astype(STRING) if values.dtype.kind == "U" else values


def _sparse_row(length: int, positions: Tensor, values: Tensor, filler: object) -> Tensor:
    reserve((length,), values.itemsize)
    row = np.full((1, length), filler, values.dtype)
    row[0, positions] = values
    return row


@op("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(
    x: Mapping[Any, Any],
    *,
    int64_vocabulary: Sequence[int] | None,
    string_vocabulary: Sequence[str] | None,
    cache: Cache | None = None,
) -> Tensor:
    """Gives one row, and skips unknown keys, as the models that are converted to it do."""
    index = once(cache, _label_index, integers=int64_vocabulary, strings=string_vocabulary)
    values, is_text = _map_values(x), index.keys.dtype == STRING
    wrong = [str(key) for key in x if isinstance(key, str) != is_text]
    require(not wrong, f"the keys {listing(wrong)} are not {dtype_name(index.keys.dtype)}")
    positions = index.find(np.array(list(x), index.keys.dtype))
    known, filler = positions != ABSENT, "" if values.dtype == STRING else 0
    return _sparse_row(len(index.keys), positions[known], values[known], filler)


def _as_strings(values: Tensor) -> Tensor:
    return values if values.dtype == STRING else np.char.mod("%f", values).astype(STRING)


_MAP_CASTS: dict[str, Any] = {
    "TO_FLOAT": lambda values: values.astype(np.float32),
    "TO_INT64": lambda values: values.astype(np.int64),
    "TO_STRING": _as_strings,
}


@op("ai.onnx.ml.CastMap")
def cast_map(x: Mapping[int, Any], *, cast_to: str, map_form: str, max_map: int) -> Tensor:
    values = choose("cast_to", cast_to, _MAP_CASTS)(_map_values(x))
    require(not any(isinstance(key, str) for key in x), "the keys of its map must be integers")
    keys = np.array(list(x), np.int64)
    if choose("map_form", map_form, {"DENSE": True, "SPARSE": False}):
        return values[None, keys.argsort()]
    require(((keys >= 0) & (keys < max_map)).all(), f"its keys must be 0 to {max_map - 1}")
    return _sparse_row(max_map, keys, values, "0.f" if values.dtype == STRING else 0)
