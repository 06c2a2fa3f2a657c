"""Round float64 rows for a float32 input so that no tree takes another branch.

LightGBM compares in float64. Its thresholds are kept in the input's metadata, by column.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.formats.tensors.arrays import as_array
from graphrun.ir import Graph, Tensor, TensorType, Type

METADATA_KEY = "graphrun.thresholds"
_FLOAT, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_INFINITY = np.float32(np.inf)
_VALUES_AT_ONCE = 1 << 15


def rounded_down(values: Tensor) -> Tensor:
    """The greatest float32 that is at most each value."""
    with np.errstate(all="ignore"):
        nearest = values.astype(_FLOAT)
        return np.where(nearest > values, np.nextafter(nearest, -_INFINITY), nearest)


class Thresholds:
    """The numbers `t` for which a model tests whether a column is at most `t`."""

    def __init__(self, name: str, by_column: Mapping[int, list[float]]) -> None:
        self._name = name
        columns = np.array([at for at, values in by_column.items() for _ in values], float)
        values = np.array([value for values in by_column.values() for value in values], float)
        self._sorted = np.sort(_keys(columns, values))
        # Only a value that rounds to a threshold's neighbour can cross it. A hash table of their
        # bits rules out nearly all others, which is far quicker than a search.
        self._may_cross = np.zeros(256 << min(len(values).bit_length(), 14), bool)
        below = rounded_down(values)
        with np.errstate(all="ignore"):
            self._may_cross[self._hash(np.append(below, np.nextafter(below, _INFINITY)))] = True

    def rounded(self, rows: Tensor) -> Tensor:
        """Round each float64 to the nearest float32 on its own side of every threshold."""
        result = as_array(rows, _FLOAT)
        given, flat = rows.reshape(-1), result.reshape(-1)
        for start in range(0, len(flat), _VALUES_AT_ONCE):
            (at,) = self._may_cross.take(
                self._hash(flat[start : start + _VALUES_AT_ONCE])
            ).nonzero()
            if len(at):
                self._move_back(flat, given, at + start, rows.shape[-1])
        return result

    def _move_back(self, flat: Tensor, given: Tensor, at: Tensor, width: int) -> None:
        """Give those of the values `at` that have crossed a threshold their other neighbour."""

        def rank(values: Tensor) -> Tensor:
            return self._sorted.searchsorted(_keys(at % width, values))

        at = at[(flat[at] < given[at]) | (flat[at] > given[at])]
        if len(at) and len(at := at[rank(flat[at]) != rank(given[at])]):
            flat[at] = np.nextafter(flat[at], np.where(flat[at] < given[at], _INFINITY, -_INFINITY))
            for first in at[rank(flat[at]) != rank(given[at])][:1]:
                raise self._too_close(*divmod(int(first), width), float(given[first]))

    def _hash(self, values: Tensor) -> Tensor:
        return values.view(np.uint32) & (len(self._may_cross) - 1)

    def _too_close(self, row: int, column: int, value: float) -> GraphrunError:
        return GraphrunError(
            f"{value!r}, in row {row + 1} and the model's column {column + 1}, lies between two "
            "thresholds that float32 cannot tell apart. Load or convert the LightGBM file with "
            f"--dtype {self._name}=float64 or, in Python, dtypes={{{self._name!r}: 'float64'}}."
        )


def _keys(columns: Tensor, values: Tensor) -> Tensor:
    """Pair them as complex numbers, which NumPy sorts by column and then by value."""
    keys = columns.astype(np.complex128)
    keys.imag = values
    return keys


def has_thresholds(graph: Graph, name: str) -> bool:
    """Whether an input is float32, but its model decides in float64."""
    notes = graph.value_notes.get(name)
    is_noted = notes is not None and METADATA_KEY in notes.metadata
    return is_noted and getattr(graph.types.get(name), "dtype", None) == _FLOAT


def unrounded_type(graph: Graph, name: str) -> Type | None:
    """The type in which to read an input's data: its own, or float64 if it has thresholds."""
    kind = graph.types.get(name)
    if isinstance(kind, TensorType) and has_thresholds(graph, name):
        return replace(kind, dtype=_DOUBLE)
    return kind


_THRESHOLDS: WeakKeyDictionary[Graph, dict[str, Thresholds]] = WeakKeyDictionary()


def thresholds_of(graph: Graph, name: str) -> Thresholds:
    """The thresholds of an input that has them."""
    if name not in (known := _THRESHOLDS.setdefault(graph, {})):
        import msgspec

        text = graph.value_notes[name].metadata[METADATA_KEY]
        try:
            known[name] = Thresholds(name, msgspec.json.decode(text, type=dict[int, list[float]]))
        except (msgspec.DecodeError, UnicodeError, OverflowError) as error:
            raise GraphrunError(
                f"its metadata {METADATA_KEY!r} is not valid ({error}). "
                "Convert the model from its source again."
            ) from None
    return known[name]


def with_thresholds(graph: Graph, name: str, by_column: Mapping[int, list[float]]) -> Graph:
    """Put the thresholds in the metadata of the input `name`."""
    return graph.with_metadata(name, METADATA_KEY, json.dumps(by_column, separators=(",", ":")))
