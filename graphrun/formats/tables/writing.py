"""A run's outputs side by side, with one row for each index of their first axes."""

import csv
import io
import math
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from graphrun.errors import GraphrunError, counted, require
from graphrun.formats.tables.frames import require_pyarrow
from graphrun.formats.tensors.arrays import widened
from graphrun.formats.tensors.json_values import flat_data
from graphrun.ir import Tensor, Value, describe
from graphrun.ir.dtypes import STRING

_CELLS_AT_ONCE = 1 << 16
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_HARMLESS = re.compile(r" *([+-]+|[+-](\d[\d.,]*|\.\d+)([eE][+-]?\d+)?%?|[+-]inf)")
# Where a spreadsheet might start a new cell or row, though to the `csv` module it is plain text.
_BREAK = re.compile(r"[;\t\r]")


def write_csv(file: BinaryIO, values: Mapping[str, Value]) -> None:
    """Write outputs as CSV. A lone tensor gets no header, so that it reads back as it is."""
    header, blocks = _side_by_side(values)
    is_lone = len(values) == 1 and all(isinstance(x, np.ndarray) for x in values.values())
    texts = [
        *header,
        *(text for block in blocks if block.dtype == STRING for text in block.ravel()),
    ]
    quoting: Any = csv.QUOTE_NONNUMERIC if _BREAK.search("".join(texts)) else csv.QUOTE_MINIMAL
    if is_lone:
        quoting = csv.QUOTE_ALL if blocks[0].dtype == STRING else csv.QUOTE_MINIMAL
    stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(stream, lineterminator="\n", quoting=quoting)
    if not is_lone:
        writer.writerow(map(_escape_formula, header))
    step = 1 + _CELLS_AT_ONCE // max(1, len(header))
    for start in range(0, len(blocks[0]), step):
        cells = [_cells(block[start : start + step]) for block in blocks]
        writer.writerows(np.concatenate(cells, axis=1).tolist() if header else ())
    stream.detach()


def write_parquet(file: BinaryIO, values: Mapping[str, Value]) -> None:
    require_pyarrow()
    import pyarrow.parquet

    header, blocks = _side_by_side(values)
    try:
        columns = [pyarrow.array(column) for block in blocks for column in widened(block).T]
    except UnicodeEncodeError:
        raise GraphrunError("Parquet cannot hold strings that are not UTF-8. Use .json.") from None
    pyarrow.parquet.write_table(pyarrow.table(columns, header), file)


def _side_by_side(values: Mapping[str, Value]) -> tuple[list[str], list[Tensor]]:
    """The names of all columns, and a matrix for each value."""
    require(values, "the model has no outputs.")
    header, blocks = [], {}
    for name, value in values.items():
        keys, blocks[name] = _matrix(name, value)
        header += [name] if keys is None else [f"{name}_{key}" for key in keys]
    if len({len(block) for block in blocks.values()}) > 1:
        heights = ", ".join(f"{name!r} has {counted(len(x), 'row')}" for name, x in blocks.items())
        raise GraphrunError(
            f"the outputs do not fit side by side in a table: {heights}. "
            "Use .npz or .json, or pick outputs with --output."
        )
    return header, list(blocks.values())


def _matrix(name: str, value: Value) -> tuple[list[Any] | None, Tensor]:
    """Convert an output to a matrix, with the suffixes of its columns' names if it has several."""
    if isinstance(value, np.ndarray):
        require(value.dtype.kind != "c", "a table cannot hold complex numbers. Use .npy or .npz.")
        width = math.prod(value.shape[1:])
        matrix = value.reshape(len(value) if value.ndim else 1, width)
        return (None if width == 1 else list(range(width))), matrix
    maps = [value] if isinstance(value, dict) else value
    if not (isinstance(maps, list) and all(isinstance(item, dict) for item in maps)):
        raise GraphrunError(
            f"a table cannot hold {name!r}, which is a {describe(value)}. "
            "Use .json, or pick the other outputs with --output."
        )
    keys = list(dict.fromkeys(key for item in maps for key in item))
    require(all(len(item) == len(keys) for item in maps), f"the maps in {name!r} differ in keys.")
    matrix = np.array([[item[key] for key in keys] for item in maps]).reshape(len(maps), len(keys))
    if matrix.dtype.kind == "U":
        return keys, matrix.astype(STRING)
    with np.errstate(all="ignore"):  # ZipMap's float32 values have become Python's floats.
        narrow = matrix.astype(np.float32) if matrix.dtype.kind == "f" else matrix
    return keys, narrow if np.array_equal(narrow, matrix, equal_nan=True) else matrix


def _cells(block: Tensor) -> Tensor:
    items = map(_escape_formula, block.ravel()) if block.dtype == STRING else flat_data(block)
    return np.fromiter(items, object, block.size).reshape(block.shape)


def _escape_formula(text: str) -> str:
    """Quote text that a spreadsheet would run as a formula. A label such as -1 runs nothing."""
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text
