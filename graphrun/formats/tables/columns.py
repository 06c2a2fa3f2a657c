"""Which columns of a table go to which input."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeAlias
from weakref import ref

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, listing, require, suggestion
from graphrun.formats.tables.named import Columns, columns_of
from graphrun.formats.tables.thresholds import unrounded_type
from graphrun.ir import Graph, OptionalType, Tensor, TensorType, Type

# For each input, the numbers of its columns.
ColumnsByInput: TypeAlias = Mapping[str, list[int]]


@dataclass(frozen=True)
class TableInputs:
    """The inputs that a table may give. Those in `needed` it must give.

    An input in `columns` takes the columns of those names. `graph` gives their graph, if any.
    """

    types: Mapping[str, TensorType]
    needed: tuple[str, ...]
    columns: Mapping[str, Columns] = field(default_factory=dict)
    graph: Callable[[], Graph | None] = field(default=lambda: None, compare=False)
    # The columns of the last frame that was one matrix as it stood. A server's are always the same.
    last_whole: list[object] = field(default_factory=list, init=False, compare=False)

    @classmethod
    def of_type(cls, name: str, declared: Type | None) -> "TableInputs":
        """A single value, which the user has named."""
        return cls({name: _tensor_type(declared)}, (name,))

    @classmethod
    def one(cls, graph: Graph, name: str) -> "TableInputs":
        """A single input of a graph."""
        named = {key: columns for key, columns in columns_of(graph).items() if key == name}
        return cls({name: _tensor_type(unrounded_type(graph, name))}, (name,), named, ref(graph))

    @classmethod
    def by(cls, graph: Graph, given: Iterable[str] = ()) -> "TableInputs":
        """The inputs of a graph. `given` are those that come from elsewhere."""
        names = graph.required_inputs or graph.inputs
        require(names, "the model has no inputs.")
        if len(names) == 1:
            return cls.one(graph, names[0])
        used = {*graph.consumers, *graph.outputs} if graph.outputs else set(names)
        needed = (used & set(graph.required_inputs)) - set(given)
        types = {name: _tensor_type(unrounded_type(graph, name)) for name in graph.inputs}
        in_order = tuple(name for name in names if name in needed)
        return cls(types, in_order, columns_of(graph), ref(graph))

    @cached_property
    def only(self) -> tuple[str, TensorType] | None:
        """The one input, which takes the whole table unless a column has its name."""
        return next(iter(self.types.items())) if len(self.types) == 1 else None

    @cached_property
    def _widths(self) -> tuple[tuple[str, int | None], ...]:
        return tuple((name, row_size(kind)) for name, kind in self.types.items())

    def found_in(self, header: Sequence[str]) -> ColumnsByInput:
        """Each input's columns: those that it names, the one of its name, or NAME_0 and so on."""
        choice = dict(_columns_by_name(tuple(header), self._widths))
        for name in self.columns:
            places = self.places_in(header, name)
            if found := [at for at in places if at is not None]:
                choice.pop(name, None)
                choice |= {name: found} if len(found) == len(places) else {}
        return choice

    def places_in(self, header: Sequence[str], name: str) -> tuple[int | None, ...]:
        """Where each of an input's named columns is, if it is there."""
        return _places(tuple(header), tuple(self.columns[name].names))

    def shaped(self, name: str, table: Tensor, is_by_name: bool) -> Tensor:
        """An input's matrix in its declared shape, if it plainly has that."""
        is_rows = is_by_name and name not in self.columns
        return (shaped_rows if is_rows else shaped_table)(table, self.types[name])

    def check_found(self, choice: ColumnsByInput, header: Sequence[str]) -> None:
        """Raise an error if a needed input has no column."""
        missing = [name for name in self.needed if name not in choice]
        if missing or not choice:
            taken = {at for columns in choice.values() for at in columns}
            spare = [name for at, name in enumerate(header) if at not in taken]
            missing = missing or list(self.types)
            if missing[0] in self.columns:
                raise self._missing_columns(missing[0], header)
            raise GraphrunError(
                f"it has no column for {listing(missing)}.{suggestion(missing[0], spare)} "
                f"Its columns are {listing(name[:40] for name in header)}. "
                "Name a column after each input, or give that input apart, as in -i NAME=FILE."
            )

    def _missing_columns(self, name: str, header: Sequence[str]) -> GraphrunError:
        places = self.places_in(header, name)
        pairs = zip(self.columns[name].names, places, strict=True)
        missing = [column for column, at in pairs if at is None]
        spare = [column for at, column in enumerate(header) if at not in places]
        return GraphrunError(
            f"it has no column {listing(missing)}, which the input {name!r} needs."
            f"{suggestion(missing[0], spare)} Its columns are {listing(x[:40] for x in header)}."
        )


@lru_cache(maxsize=16)
def _places(header: tuple[str, ...], names: tuple[str, ...]) -> tuple[int | None, ...]:
    return tuple(map(NameMatcher(header, names).find, names))


@lru_cache(maxsize=16)  # A server scores one row at a time, always with the same columns.
def _columns_by_name(
    header: tuple[str, ...], widths: tuple[tuple[str, int | None], ...]
) -> ColumnsByInput:
    names = NameMatcher(header, dict(widths))
    choice = {}
    for name, width in widths:
        if (at := names.find(name)) is not None:
            choice[name] = [at]
        elif name and width and width <= len(header):
            parts = [at for k in range(width) if (at := names.find(f"{name}_{k}")) is not None]
            choice |= {name: parts} if len(parts) == width else {}
    return choice


class NameMatcher:
    """Names of columns or files, found whatever their letter case and punctuation.

    Exporters change names too: skl2onnx makes `width__cm_` of `width (cm)`.
    """

    def __init__(self, names: Sequence[str], inputs: Iterable[str]) -> None:
        self._names, self._inputs = names, list(inputs)
        self._places: dict[tuple[int, str], list[int]] = {}
        for at, name in enumerate(names):
            for spelling in _spellings(name):
                self._places.setdefault(spelling, []).append(at)
        self._claims: dict[tuple[int, str], set[str]] = {}
        for name in self._inputs:
            for spelling in _spellings(name):
                self._claims.setdefault(spelling, set()).add(name)

    def find(self, name: str) -> int | None:
        """Find a name by the strictest spelling that matches, unless another input is spelled so
        too.
        """
        for spelling in _spellings(name):
            places = self._places.get(spelling)
            if places and spelling[1] and self._claims.get(spelling, set()) <= {name}:
                twins = listing(self._names[at] for at in places)
                require(len(places) == 1, f"{twins} could each be {name!r}. Keep one of them.")
                return places[0]
        return None


def _spellings(name: str) -> Iterable[tuple[int, str]]:
    folded = unicodedata.normalize("NFKC", name).strip().casefold()
    underscored = re.sub(r"\W", "_", folded)
    return enumerate((name, folded, underscored, re.sub("_+", "_", underscored).strip("_")))


def _tensor_type(declared: Type | None) -> TensorType:
    declared = declared.element if isinstance(declared, OptionalType) else declared
    return declared if isinstance(declared, TensorType) else TensorType(None)


def row_size(declared: TensorType) -> int | None:
    """How many values each index of the first axis holds, if that is fixed."""
    if declared.shape is None:
        return None
    sizes = [size for size in declared.shape[1:] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(declared.shape[1:]) else None


def shaped_rows(table: Tensor, declared: TensorType) -> Tensor:
    """Reshape a table whose rows are the input's first axis."""
    rest = (declared.shape or (None, None))[1:]
    if table.shape[1] in (1, row_size(declared)):
        sizes = [size if isinstance(size, int) else 1 for size in rest]
        return table.reshape(len(table), *sizes) if math.prod(sizes) == table.shape[1] else table
    return table


def shaped_table(table: Tensor, declared: TensorType) -> Tensor:
    """Reshape a table to the input's shape.

    One row or column is a vector, and a row is a sample.
    """
    shape = declared.shape
    if shape is None:
        return table
    is_line = 1 in table.shape
    if len(shape) < 2:
        return table.reshape(-1) if is_line else table
    sample = [size for size in shape[1:] if isinstance(size, int)]
    if len(sample) < len(shape) - 1:
        return table.reshape((1,) * (len(shape) - 2) + table.shape)
    size = math.prod(sample)
    whole = size and table.size % size == 0
    if table.shape[1] == size or (whole and len(shape) > 2 and table.shape[1] == sample[-1]):
        return table.reshape(-1, *sample)
    all_values = size * shape[0] if isinstance(shape[0], int) else size
    return table.reshape(-1, *sample) if is_line and table.size == all_values else table
