"""Tables whose columns have types: DataFrames of pandas or Polars, Arrow tables and Parquet."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from importlib.util import find_spec
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, counted, located, require
from graphrun.formats.tables.columns import ColumnsByInput, TableInputs, row_size
from graphrun.formats.tables.named import Columns, is_missing
from graphrun.formats.tables.numbers import is_whole_type
from graphrun.formats.tensors.arrays import as_array, plain_strings
from graphrun.ir import Tensor, TensorType
from graphrun.ir.dtypes import FLOATS, STRING, DType, dtype_name
from graphrun.limits import reserve

_FEW_ROWS = 100
_PLAIN_TYPES = frozenset([int, float, bool, type(None), np.float32, np.float64, np.int64])


def frame_values(frame: Any, wanted: TableInputs) -> dict[str, Tensor]:
    """Each input's values, in the declared shape if they plainly have that, but in any dtype."""
    # The class is asked, as a DataFrame is slow to deny an attribute, and may have such a column.
    columns = frame.column_names if hasattr(type(frame), "column_names") else frame.columns
    labels = columns.to_numpy(object).tolist() if hasattr(columns, "to_numpy") else list(columns)
    if wanted.only and labels and labels == wanted.last_whole:
        name, declared = wanted.only
        if (table := _float_matrix(frame, declared)) is not None:
            return {name: wanted.shaped(name, table, False)}
    names = list(map(str, labels))
    choice = _choose_columns(
        names, wanted, lambda at: _holds_lists(_array(frame[labels[at]], None))
    )
    values = {}
    for name, used in choice.items():
        declared, named = wanted.types[name], wanted.columns.get(name)
        named = named if named and len(named.names) == len(used) else None
        is_plain = len(used) == len(labels) and not (named and named.categories)
        if is_plain and (table := _float_matrix(frame, declared)) is not None:
            if used != sorted(used):
                table = table[:, used]
            elif len(used) > 1:
                wanted.last_whole[:] = labels
        elif (table := _from_rows(frame, labels, used, declared, named)) is None:
            table = _table(frame, [labels[at] for at in used], declared, named)
        is_whole = wanted.only and len(used) == len(labels) > 1
        values[name] = wanted.shaped(name, table, not is_whole)
    return values


def read_parquet(data: memoryview, wanted: TableInputs) -> dict[str, Tensor]:
    require_pyarrow()
    import pyarrow.parquet

    with _parsing_parquet():
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        schema, count = file.schema_arrow, file.metadata.num_rows
        # An index that has a name may be an input's column, but is no part of the whole table.
        is_whole = wanted.only and not wanted.columns
        index = (schema.pandas_metadata or {}).get("index_columns", ()) if is_whole else ()
        nested = {field.name: pyarrow.types.is_nested(field.type) for field in schema}
    names = [name for name in schema.names if name not in index or name in wanted.types]
    choice = _choose_columns(names, wanted, lambda at: nested[names[at]])
    used = sorted({at for columns in choice.values() for at in columns})
    reserve([count, len(used)], 8)
    with _parsing_parquet():
        table = file.read([names[at] for at in used], use_threads=False)
    return frame_values(table, wanted)


@contextmanager
def _parsing_parquet() -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise GraphrunError(f"it is cut short or damaged, or is not Parquet: {error}") from None


def require_pyarrow() -> None:
    require(find_spec("pyarrow"), "Parquet needs pyarrow: pip install pyarrow")


def _choose_columns(
    names: list[str], wanted: TableInputs, holds_lists: Callable[[int], bool]
) -> ColumnsByInput:
    choice = wanted.found_in(names)
    if wanted.only:
        name, declared = wanted.only
        own = choice.get(name)
        is_by_name = own and (row_size(declared) == len(own) or holds_lists(own[0]))
        if not (is_by_name or wanted.columns):
            choice = {name: list(range(len(names)))}
    wanted.check_found({name: columns for name, columns in choice.items() if columns}, names)
    return choice


def _float_matrix(frame: Any, declared: TensorType) -> Tensor | None:
    """A whole pandas frame of numbers in one call, which is far quicker than by column."""
    if declared.dtype not in FLOATS or not hasattr(frame, "iloc"):
        return None
    matrix = frame.to_numpy()
    return _widened(matrix, declared) if matrix.dtype.kind in "fiub" else None


def _widened(table: Tensor, declared: TensorType) -> Tensor:
    """Make integers float64 if that is wanted, so that they are then rounded as float64 is."""
    is_wanted = declared.dtype == np.float64 and table.dtype.kind in "iu"
    return table.astype(np.float64) if is_wanted else table


def _from_rows(
    frame: Any, labels: Sequence[Any], used: list[int], declared: TensorType, named: Columns | None
) -> Tensor | None:
    """Records, or a few rows of pandas, in one call. Gives None if a cell needs a closer look."""
    if not named or declared.dtype not in FLOATS:
        return None
    is_pandas = hasattr(frame, "iloc")
    if not is_pandas and hasattr(frame, "records"):
        records, keys = frame.records, [labels[at] for at in used]
    elif is_pandas and len(frame) <= _FEW_ROWS and all(named.categories.values()):
        records, keys = frame.to_numpy(object).tolist(), used
    else:
        return None
    pairs = list(zip(keys, named.known_codes, strict=True))
    try:
        cells = [codes[row[key]] if codes else row[key] for row in records for key, codes in pairs]
        is_plain = _PLAIN_TYPES.issuperset(map(type, cells))
        return np.array(cells, float).reshape(-1, len(pairs)) if is_plain else None
    except (KeyError, TypeError, OverflowError):
        return None


def _is_dictionary(column: Any) -> bool:
    """Whether it is a column of Arrow's categories."""
    return hasattr(getattr(column, "type", None), "index_type")


def _array(column: Any, dtype: DType | None) -> Tensor:
    """A column's values. With nulls, NumPy alone would round integers and mix up categories."""
    if _is_dictionary(column):
        column = column.cast(column.type.value_type)
    values = np.asarray(column)
    is_exact = dtype == STRING or is_whole_type(dtype)
    if is_exact and values.ndim == 1 and values.dtype.kind == "f" and np.isnan(values).any():
        items = column.to_pylist() if hasattr(column, "to_pylist") else list(column)
        return np.fromiter(items, object, len(values))
    return values


def _table(
    frame: Any, labels: Sequence[Any], declared: TensorType, named: Columns | None
) -> Tensor:
    require(len(set(labels)) == len(labels), "two of its columns have the same name.")
    columns: list[Tensor] = []
    for at, label in enumerate(labels):
        with located(f"column {label!r}"):
            if named and named.names[at] in named.categories:
                column = _codes(frame[label], named, named.names[at])[:, None]
            else:
                column = _column(_array(frame[label], declared.dtype), declared.dtype)
            if named and column.dtype == object and declared.dtype is not None:
                column = as_array(column, declared.dtype)  # So that an error names the column.
            require(not named or column.shape[1] == 1, "it must hold one value for each row.")
            rows = len(columns[0] if columns else column)
            require(
                len(column) == rows,
                f"it has {counted(len(column), 'value')}, but {labels[0]!r} has {rows:,}.",
            )
        columns.append(column)
    # NumPy would blur big integers that stand beside floats.
    is_mixed = is_whole_type(declared.dtype) and len({column.dtype for column in columns}) > 1
    return _widened(np.concatenate(columns, axis=1, dtype=object if is_mixed else None), declared)


def _codes(column: Any, named: Columns, name: str) -> Tensor:
    has_categories = str(getattr(column, "dtype", "")) == "category" or _is_dictionary(column)
    require(
        named.categories[name] or not has_categories,
        "it holds categories, but the model's file has only their codes. "
        "Give the codes that it was trained with, as in `column.cat.codes`.",
    )
    return named.codes(name, _array(column, None).ravel().tolist())


def _column(values: Tensor, dtype: DType | None) -> Tensor:
    """Convert a column to a matrix with a row for each cell. A list gives a row of that length."""
    if values.ndim > 1:
        return values.reshape(len(values), -1)
    require(values.dtype.kind not in "mM", "it holds dates or times. Make them numbers or text.")
    if values.dtype.kind == "f" and (dtype == STRING or is_whole_type(dtype)):
        _require_exact(values.dtype, float(np.abs(values[np.isfinite(values)]).max(initial=0)))
    if dtype == STRING and (strings := plain_strings(values)) is not None:
        return strings[:, None]
    if values.dtype != object and dtype != STRING:
        gaps = np.isnan(values) if values.dtype.kind == "f" else np.zeros(0, bool)
    else:
        items = values.tolist()
        if _holds_lists(values):
            lengths = {len(item) if isinstance(item, list | np.ndarray) else -1 for item in items}
            require(len(lengths) == 1, "its lists are not all of the same length.")
            return np.array(items).reshape(len(items), -1)
        gaps = np.array([is_missing(item) for item in items], bool)
        values = np.fromiter((_python_value(item, dtype) for item in items), object, len(items))
        values[gaps] = "" if dtype == STRING else np.nan
    if dtype is not None and is_whole_type(dtype) and gaps.any():
        row = int(gaps.argmax()) + 1
        raise GraphrunError(f"row {row} has no value, and the input is {dtype_name(dtype)}.")
    return values[:, None]


def _require_exact(floats: DType, largest: float) -> None:
    """Refuse floats that are too large to tell one id from the next."""
    require(
        largest < 2 ** (np.finfo(floats).nmant + 1),
        f"it holds {largest:.17g} as a float, which may have been rounded. "
        "Read the column as integers or as text.",
    )


def _holds_lists(values: Tensor) -> bool:
    return any(isinstance(item, list | np.ndarray) for item in values[:1])


def _python_value(item: Any, dtype: DType | None) -> Any:
    """Convert one cell to a Python value for `dtype`.

    A category such as 3 is an integer when pandas has read it, and text to the model.
    """
    item = item.item() if isinstance(item, np.generic) else item
    if dtype == STRING or is_whole_type(dtype):
        if isinstance(item, float) and item.is_integer():
            _require_exact(np.dtype(float), abs(item))
            item = int(item)
        elif isinstance(item, Decimal) and item.is_finite() and item == int(item):
            item = int(item)
    if dtype == STRING:
        return str(item) if isinstance(item, int) else item
    return float(item) if isinstance(item, Decimal) else item
