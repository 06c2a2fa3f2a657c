"""Inputs that are given by column: as a DataFrame, a dict of features or a list of records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from graphrun.errors import GraphrunError, counted, listing, located, require
from graphrun.formats.tables.columns import TableInputs, row_size
from graphrun.formats.tables.frames import frame_values
from graphrun.formats.tables.named import Columns, columns_of, with_columns
from graphrun.ir import Graph, TensorType

_TABLE_INPUTS: WeakKeyDictionary[Graph, TableInputs] = WeakKeyDictionary()


class _Features:
    """A dict of features as a table. Each is one value, or a value for each row."""

    def __init__(self, features: Mapping[Any, Any]) -> None:
        self.columns, self._features = list(features), features
        self.records = [features]  # That is all it is, if each feature is one value.

    def __getitem__(self, label: Any) -> Any:
        value = self._features[label]
        if getattr(value, "ndim", 0) or hasattr(value, "to_pylist"):
            return value
        cells = value if isinstance(value, list | tuple | range) else [np.asarray(value).item()]
        return np.fromiter(cells, object, len(cells))


class _Records:
    """A list of dicts as a table."""

    def __init__(self, records: Sequence[Mapping[Any, Any]]) -> None:
        self.columns = list(dict.fromkeys(label for record in records for label in record))
        self.records = records

    def __getitem__(self, label: Any) -> Any:
        for number, record in enumerate(self.records, 1):
            require(label in record, f"record {number} lacks it. For a missing value, give null.")
        return np.fromiter((record[label] for record in self.records), object)


def is_records(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _as_table(value: Any) -> Any:
    """`value` as something with named columns, or None if it has none."""
    if is_records(value):
        require(all(isinstance(x, Mapping) for x in value), "some of its records are not dicts.")
        return _Records(value)
    if hasattr(value, "columns"):
        return value
    if isinstance(value, Mapping) or (hasattr(value, "iloc") and value.index.dtype.kind != "i"):
        return _Features(dict(value.items()))  # A pandas Series is one row.
    return None


def table_feeds(graph: Graph, given: Any) -> dict[str, Any]:
    """The inputs in a DataFrame or a list of records."""
    if (table := _as_table(given)) is None:
        raise GraphrunError(
            "the inputs must be a dict by name, a DataFrame or a list of records, not "
            f"{type(given).__name__}. The names are {listing(graph.required_inputs)}."
        )
    if (wanted := _TABLE_INPUTS.get(graph)) is None:
        wanted = _TABLE_INPUTS[graph] = TableInputs.by(graph)
    try:
        if wanted.only and not wanted.columns and table is not given:
            require(
                wanted.found_in(list(map(str, table.columns))),
                f"the input {wanted.only[0]!r} has no names for its columns. Give an array, or "
                f"name them with `graphrun convert --columns {wanted.only[0]}=A,B,C`.",
            )
        return frame_values(table, wanted)
    except GraphrunError:
        with located("the table"):  # Entered only on failure, as it costs a microsecond.
            raise


def with_features_joined(
    graph: Graph, given: Mapping[str, Any], elsewhere: Iterable[str] = ()
) -> Mapping[str, Any]:
    """`given`, with a matrix in place of the features or the table of each input that has names."""
    if not (named := columns_of(graph)):
        return given
    is_loose = any(key not in graph.input_types for key in given)
    # A feature may be called as its input is.
    shadowed = {name for name in named if is_loose and name in named[name].names}
    feeds = {k: x for k, x in given.items() if k in graph.input_types and k not in shadowed}
    for name in named.keys() & feeds.keys():
        with located(f"input {name!r}"):
            feeds[name] = matrix_by_name(feeds[name], TableInputs.one(graph, name))
    absent = [name for name in named if name not in feeds and name not in elsewhere]
    if not (is_loose and absent):
        return {**given, **feeds}
    for name in absent:
        with located("the features"):
            feeds |= frame_values(_Features(given), TableInputs.one(graph, name))
    return feeds


def matrix_by_name(value: Any, wanted: TableInputs) -> Any:
    """One input's matrix, if both it and `value` have named columns. Otherwise `value` itself."""
    table = _as_table(value) if wanted.columns else None
    return value if table is None else frame_values(table, wanted)[wanted.needed[0]]


def with_column_names(graph: Graph, name: str, names: list[str]) -> Graph:
    """Name an input's columns. Any categories that it has stay with their columns."""
    kind = graph.types.get(name) or TensorType(None)
    if not isinstance(kind, TensorType):
        raise GraphrunError(f"the input {name!r} is a {kind}, which has no columns.")
    require(
        row_size(kind) in (None, len(names)) or kind.shape == (len(names),),
        f"the input {name!r} is {kind}, which does not fit {counted(len(names), 'column name')}.",
    )
    require(all(names), f"one of the names for the columns of {name!r} is empty.")
    for twin in (each for at, each in enumerate(names) if each in names[:at]):
        raise GraphrunError(f"two columns of {name!r} are called {twin!r}. Rename one.")
    old = columns_of(graph).get(name, Columns([]))
    pairs = zip(old.names, names, strict=False)
    categories = {new: old.categories[was] for was, new in pairs if was in old.categories}
    return with_columns(graph, name, replace(old, names=names, categories=categories))
