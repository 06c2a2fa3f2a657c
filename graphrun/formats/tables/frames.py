"""Tables whose columns have types: DataFrames of pandas or Polars, Arrow tables and Parquet."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from importlib.util import find_spec
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, located, require
from graphrun.formats.tables.columns import Choice, Wanted, row_size, shaped_rows, shaped_table
from graphrun.formats.tables.numbers import is_whole_type
from graphrun.ir import Tensor, TensorType
from graphrun.ir.dtypes import STRING, DType, dtype_name
from graphrun.limits import reserve


def frame_values(frame: Any, wanted: Wanted) -> dict[str, Tensor]:
    """Each input's values, in the declared shape if they plainly have that, but in any dtype."""
    labels = list(frame.column_names if hasattr(frame, "column_names") else frame.columns)
    names = [str(label) for label in labels]
    choice = _chosen(names, wanted, lambda at: _holds_lists(np.asarray(frame[labels[at]])))
    values = {}
    for name, columns in choice.items():
        declared = wanted.types[name]
        table = _table(frame, [labels[at] for at in columns], declared)
        is_whole = wanted.only and len(columns) == len(labels) > 1
        values[name] = (shaped_table if is_whole else shaped_rows)(table, declared)
    return values


def read_parquet(data: memoryview, wanted: Wanted) -> dict[str, Tensor]:
    require_pyarrow()
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        schema, count = file.schema_arrow, file.metadata.num_rows
        # An index that has a name may be an input's column, but is no part of the whole table.
        index = (schema.pandas_metadata or {}).get("index_columns", ()) if wanted.only else ()
        names = [name for name in schema.names if name not in index or name in wanted.types]
        choice = _chosen(
            names, wanted, lambda at: pyarrow.types.is_nested(schema.field(names[at]).type)
        )
        used = sorted({at for columns in choice.values() for at in columns})
        reserve([count, len(used)], 8)
        table = file.read([names[at] for at in used], use_threads=False)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise GraphrunError(f"it is cut short or damaged, or is not Parquet: {error}") from None
    return frame_values(table, wanted)


def require_pyarrow() -> None:
    require(find_spec("pyarrow"), "Parquet needs pyarrow: pip install 'graphrun[parquet]'")


def _chosen(names: list[str], wanted: Wanted, holds_lists: Callable[[int], bool]) -> Choice:
    choice = wanted.found_in(names)
    if wanted.only:
        name, declared = wanted.only
        own = choice.get(name)
        if not (own and (row_size(declared) == len(own) or holds_lists(own[0]))):
            choice = {name: list(range(len(names)))}
    wanted.check_found({name: columns for name, columns in choice.items() if columns}, names)
    return choice


def _table(frame: Any, labels: Sequence[Any], declared: TensorType) -> Tensor:
    require(len(set(labels)) == len(labels), "two of its columns have the same name.")
    columns = []
    for label in labels:
        with located(f"column {label!r}"):
            columns.append(_column(np.asarray(frame[label]), declared.dtype))
    # NumPy would blur big integers that stand beside floats.
    is_mixed = is_whole_type(declared.dtype) and len({column.dtype for column in columns}) > 1
    return np.concatenate(columns, axis=1, dtype=object if is_mixed else None)


def _column(values: Tensor, dtype: DType | None) -> Tensor:
    """One row for each cell. A cell that holds a list gives a row of that length."""
    if values.ndim > 1:
        return values.reshape(len(values), -1)
    require(values.dtype.kind not in "mM", "it holds dates or times. Make them numbers or text.")
    if values.dtype != object and dtype != STRING:
        is_missing = np.isnan(values) if values.dtype.kind == "f" else np.zeros(0, bool)
    else:
        items = values.tolist()
        if _holds_lists(values):
            lengths = {len(item) if isinstance(item, list | np.ndarray) else -1 for item in items}
            require(len(lengths) == 1, "its lists are not all of the same length.")
            return np.array(items).reshape(len(items), -1)
        is_missing = np.array([_is_missing(item) for item in items], bool)
        values = np.fromiter((_plain(item, dtype) for item in items), object, len(items))
        values[is_missing] = "" if dtype == STRING else np.nan
    if dtype is not None and is_whole_type(dtype) and is_missing.any():
        row = int(is_missing.argmax()) + 1
        raise GraphrunError(f"row {row} has no value, and the input is {dtype_name(dtype)}.")
    return values[:, None]


def _holds_lists(values: Tensor) -> bool:
    return any(isinstance(item, list | np.ndarray) for item in values[:1])


def _is_missing(item: Any) -> bool:
    is_nan = isinstance(item, float | np.floating) and item != item
    return item is None or is_nan or type(item).__name__ == "NAType"


def _plain(item: Any, dtype: DType | None) -> Any:
    """A category such as 3 is an integer when pandas has read it, and text to the model."""
    if dtype == STRING:
        is_whole = isinstance(item, float) and item.is_integer()
        return str(int(item) if is_whole else item) if is_whole or isinstance(item, int) else item
    return float(item) if isinstance(item, Decimal) else item
