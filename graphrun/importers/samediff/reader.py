"""A FlatGraph as a SourceGraph. The numbers are fields' places in libnd4j's .fbs files."""

import json
import math
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from graphrun.errors import require
from graphrun.formats.failures import damaged
from graphrun.formats.tensors.raw import checked_shape
from graphrun.importers.source import SourceGraph, SourceNode
from graphrun.ir import Tensor, TensorType, Type
from graphrun.ir.dtypes import DType, dtype_named
from graphrun.limits import check_deadline

_DTYPES = {
    1: "bool",
    3: "float16",
    5: "float32",
    6: "float64",
    17: "bfloat16",
    7: "int8",
    8: "int16",
    9: "int32",
    10: "int64",
    11: "uint8",
    12: "uint16",
    13: "uint32",
    14: "uint64",
}
_COMPUTED, _PLACEHOLDER = 2, 3
_EMPTY_FLAG, _BIG_ENDIAN = 8, 1
_CUSTOM = 21


class _Fields:
    """One table of a FlatBuffer. A field that is absent reads as 0 or as empty."""

    def __init__(self, data: memoryview, reference: int) -> None:
        check_deadline()
        self._table = Table(data, Table(data, 0).Indirect(reference))

    def _offset(self, field: int) -> int:
        return self._table.Offset(4 + 2 * field)

    def integer(self, field: int, kind: Any = number_types.Int8Flags) -> int:
        return self._table.GetSlot(4 + 2 * field, 0, kind)

    def numbers(self, field: int, kind: Any) -> Tensor:
        offset = self._offset(field)
        return self._table.GetVectorAsNumpy(kind, offset) if offset else np.zeros(0, np.uint8)

    def text(self, field: int) -> str:
        offset = self._offset(field)
        return self._string(self._table.Pos + offset) if offset else ""

    def table(self, field: int) -> "_Fields | None":
        offset = self._offset(field)
        return _Fields(self._table.Bytes, self._table.Pos + offset) if offset else None

    def tables(self, field: int) -> list["_Fields"]:
        return [_Fields(self._table.Bytes, at) for at in self._items(field)]

    def texts(self, field: int) -> list[str]:
        return [self._string(at) for at in self._items(field)]

    def _string(self, reference: int) -> str:
        found = self._table.String(reference)
        length = self._table.Get(number_types.Uint32Flags, self._table.Indirect(reference))
        _check(len(found) == length, "a name runs past the end")
        return found.decode(errors="replace")

    def _items(self, field: int) -> range:
        count = len(self.numbers(field, number_types.Uint32Flags))
        start = self._table.Vector(self._offset(field)) if count else 0
        return range(start, start + 4 * count, 4)


def _check(condition: object, sign: str) -> None:
    if not condition:
        raise damaged("SameDiff", sign)


def graph_of(data: memoryview) -> tuple[SourceGraph, list[str]]:
    """The graph as it is saved, and the inputs that its training took labels from."""
    root = _Fields(data, 0)
    names: dict[tuple[int, int], str] = {}
    inputs: dict[str, Type | None] = {}
    constants: dict[str, Tensor] = {}
    placeholders, unread = root.texts(5), []
    for variable in root.tables(1):
        name, kind, array = variable.text(1), variable.integer(6), variable.table(4)
        names[_pair(variable.table(0))] = name
        if kind == _PLACEHOLDER or name in placeholders:
            inputs[name] = _input_type(variable)
        elif array and array.integer(2) not in _DTYPES:
            unread.append(SourceNode("constant of text", name, (), [name]))
        elif array and kind != _COMPUTED:
            constants[name] = _array(array)
    nodes = [_node(node, names) for node in root.tables(2)]
    for name in (name for node in nodes for name in node.outputs):
        constants.pop(name, None)  # An old file may hold a node's last result, and no kinds.
    outputs = _variables(root.tables(3), names)
    return SourceGraph([*nodes, *unread], inputs, outputs, constants), _labels(root.text(7))


def _labels(training: str) -> list[str]:
    try:
        settings = json.loads(training or "{}")
    except json.JSONDecodeError:
        settings = None
    _check(isinstance(settings, dict), "its training settings are not JSON")
    return settings.get("dataSetLabelMapping") or []


def _variables(references: list[_Fields], names: dict[tuple[int, int], str]) -> list[str]:
    pairs = list(map(_pair, references))
    _check(all(pair in names for pair in pairs), "it refers to a variable that it lacks")
    return [names[pair] for pair in pairs]


def _pair(pair: _Fields | None) -> tuple[int, int]:
    """A node's id, and the place of one of its outputs."""
    kind = number_types.Int32Flags
    return (pair.integer(0, kind), pair.integer(1, kind)) if pair else (0, 0)


def dtype_of(code: int) -> DType:
    require(code in _DTYPES, f"it uses SameDiff's data type {code}, which is not supported")
    return dtype_named(_DTYPES[code])


def _input_type(variable: _Fields) -> TensorType:
    sizes = variable.numbers(3, number_types.Int64Flags).tolist()
    shape = tuple(size if size > 0 else None if at else "batch" for at, size in enumerate(sizes))
    code = variable.integer(2)
    return TensorType(dtype_of(code) if code in _DTYPES else None, shape or None)


def _array(array: _Fields) -> Tensor:
    """Read an array. Its shape record is the rank, sizes, strides, flags, a step and the order."""
    record = array.numbers(0, number_types.Int64Flags).tolist()
    _check(len(record) >= 4 and 0 <= record[0] <= len(record) - 4, "an array has no shape")
    shape, (flags, _, order) = checked_shape(record[1 : record[0] + 1]), record[-3:]
    dtype = dtype_of(array.integer(2))
    if flags & _EMPTY_FLAG:
        return np.zeros(shape if 0 in shape else 0, dtype)
    stored = np.dtype(f"{'>' if array.integer(3) == _BIG_ENDIAN else '<'}u{dtype.itemsize}")
    raw = array.numbers(1, number_types.Uint8Flags)
    _check(len(raw) >= math.prod(shape) * dtype.itemsize, "an array lacks some of its data")
    bits = np.frombuffer(raw, stored, math.prod(shape))
    values = bits != 0 if dtype == np.bool_ else bits.astype(f"u{dtype.itemsize}").view(dtype)
    return values.reshape(shape, order="F" if order == ord("f") else "C")


def _node(node: _Fields, names: dict[tuple[int, int], str]) -> SourceNode:
    stored = node.table(18)
    scalar = _array(stored) if stored else None
    _check(scalar is None or scalar.size == 1, "an op's scalar is not one number")
    attributes = {
        "floats": node.numbers(8, number_types.Float64Flags).tolist(),
        "ints": node.numbers(9, number_types.Int64Flags).tolist(),
        "bools": [bool(flag) for flag in node.numbers(10, number_types.Uint8Flags)],
        "dimensions": node.numbers(11, number_types.Int32Flags).tolist(),
        "types": node.numbers(17, number_types.Int8Flags).tolist(),
        "scalar": None if scalar is None else scalar.reshape(()),
        "flags": {p.text(0): any(p.numbers(5, number_types.Uint8Flags)) for p in node.tables(4)},
        "is_custom": node.integer(2) == _CUSTOM,
    }
    inputs = _variables(node.tables(6), names)
    return SourceNode(node.text(16), node.text(1), inputs, node.texts(15), attributes)
