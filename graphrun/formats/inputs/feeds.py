"""What a caller passes as inputs, checked against what the graph declares."""

from collections.abc import Callable, Mapping
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from graphrun.errors import GraphrunError, listing, located, require, suggestion
from graphrun.formats.inputs.size_guards import size_guards
from graphrun.formats.tables.named import columns_of
from graphrun.formats.tables.thresholds import has_thresholds, thresholds_of
from graphrun.formats.tensors.arrays import as_array, plain_strings
from graphrun.ir import (
    Dim,
    Graph,
    MapType,
    OptionalType,
    SequenceType,
    Tensor,
    TensorType,
    Type,
    Value,
    describe,
)
from graphrun.ir.dtypes import STRING, DType


class _DeclaredTensor(NamedTuple):
    """A declared tensor, in the form that is quickest to check. `fixed` picks from a shape."""

    dtype: DType
    rank: int | None
    fixed: Callable[[tuple[Any, ...]], object]
    sizes: object


_EXPECTED: WeakKeyDictionary[Graph, dict[str, _DeclaredTensor]] = WeakKeyDictionary()


def checked_feeds(
    graph: Graph, given: Mapping[str, Any], *, strided: bool = False
) -> dict[str, Value]:
    """Each of `given` as a value of its declared type. Missing inputs are the caller's concern.

    Sizes that share a symbolic name may differ, as real files reuse names freely. Tensors come
    back in C order, but with `strided` one that needs no conversion stays the object that it is.
    """
    feeds = _typed_feeds(graph, given, strided)
    if guards := size_guards(graph):
        guards.check(feeds)
    return feeds


def accepted_shapes(
    graph: Graph, feeds: Mapping[str, Value]
) -> dict[str, tuple[int | None, ...]] | None:
    """Given checked feeds, the shapes with which arrays of their dtypes would pass the checks too.

    A size that may be anything is None. The result is None if shapes and dtypes do not decide.
    """
    guards, shapes = size_guards(graph), {}
    for name, value in feeds.items():
        declared, is_guarded = graph.types.get(name), guards and name in guards.inputs
        if type(value) is not np.ndarray or not isinstance(declared, TensorType | None):
            return None
        if is_guarded and not value.ndim:  # The guards read a scalar's value.
            return None
        dims = value.shape if is_guarded else getattr(declared, "shape", None)
        shapes[name] = tuple(
            [x if isinstance(x, int) else None for x in dims or [None] * value.ndim]
        )
    return shapes


def _typed_feeds(graph: Graph, given: Mapping[str, Any], strided: bool) -> dict[str, Value]:
    if is_table := type(given) is not dict and not isinstance(given, Mapping):
        given = _features().table_feeds(graph, given)
    if (expected := _EXPECTED.get(graph)) is None:
        expected = _EXPECTED[graph] = _expected_tensors(graph)
    feeds = dict(given)
    for name, value in given.items():
        if type(value) is np.ndarray and name in expected:  # This is on the path of every run.
            dtype, rank, fixed, sizes = expected[name]
            fits = rank is None or (value.ndim == rank and fixed(value.shape) == sizes)
            if dtype is STRING:
                if fits and (strings := plain_strings(value)) is not None:
                    feeds[name] = strings
                    continue
            elif (
                fits
                and (value.dtype is dtype or value.dtype == dtype)
                and (flags := value.flags).aligned
                and (strided or flags.c_contiguous)
            ):
                continue
        if not is_table and columns_of(graph):
            joined = _features().with_features_joined(graph, given)
            return {name: _converted(graph, name, value) for name, value in joined.items()}
        feeds[name] = _converted(graph, name, value)
    return feeds


@cache
def _features() -> Any:
    """The module that matches tables and features to inputs, which most runs need not import."""
    from graphrun.formats.inputs import features

    return features


def _converted(graph: Graph, name: str, value: Any) -> Value:
    check_input_name(graph, name)
    with located(f"input {name!r}"):
        return as_input(graph, name, value)


def as_input(graph: Graph, name: str, value: Any) -> Value:
    """`value` as the graph's input `name` takes it. No rounding crosses a tree's threshold."""
    # LightGBM itself rounds an array of integers to the nearest float32.
    is_narrow = isinstance(value, np.ndarray) and value.dtype.char not in "dO"
    if is_narrow or not has_thresholds(graph, name):
        return as_value(value, graph.types.get(name) or _type_of_default(graph, name))
    declared: Any = graph.types[name]
    rows = _shaped(as_array(value, np.dtype(np.float64)), declared)
    return thresholds_of(graph, name).rounded(rows)


def _expected_tensors(graph: Graph) -> dict[str, _DeclaredTensor]:
    expected = {}
    for name, kind in graph.input_types.items():
        if isinstance(kind, TensorType) and kind.dtype is not None:
            shape = kind.shape or ()
            axes = [axis for axis, dim in enumerate(shape) if isinstance(dim, int)]
            fixed = itemgetter(*axes) if axes else len
            rank = None if kind.shape is None else len(shape)
            dtype = STRING if kind.dtype == STRING else kind.dtype
            expected[name] = _DeclaredTensor(dtype, rank, fixed, fixed(shape))
    return expected


def check_input_name(graph: Graph, name: str) -> None:
    if name not in graph.input_types:
        raise GraphrunError(
            f"there is no input {name!r}; the inputs are {listing(graph.required_inputs)}."
            + suggestion(str(name), graph.inputs)
        )


def as_value(value: Any, declared: Type | None) -> Value:
    """`value` as the engines take it, converted where that changes nothing but rounding."""
    match declared:
        case OptionalType(element):
            return None if value is None else as_value(value, element)
        case SequenceType(element):
            require(isinstance(value, list | tuple), f"it must be a list, as it is a {declared}.")
            return [_as_item(at, item, element) for at, item in enumerate(value)]
        case MapType(key, element):
            require(isinstance(value, Mapping), f"it must be a dict, as it is a {declared}.")
            keys = as_array(list(value), key).tolist()
            items = (_as_item(name, item, element) for name, item in value.items())
            return {name: _unwrap_scalar(item) for name, item in zip(keys, items, strict=True)}
        case TensorType():
            if value is None:
                raise GraphrunError(f"it is None, but must be {declared}.")
            return _shaped(as_array(value, declared.dtype), declared)
    is_sequence = isinstance(value, list) and all(type(item) is np.ndarray for item in value)
    is_maps = isinstance(value, list) and value and all(type(item) is dict for item in value)
    if value is None or is_maps or isinstance(value, dict):
        return value
    return [as_array(item, None) for item in value] if is_sequence else as_array(value, None)


def size_conflicts(graph: Graph, feeds: Mapping[str, Value]) -> list[str]:
    """A sentence for each input that gives a symbolic dimension another size than it first had."""
    first: dict[str, tuple[int, str]] = {}
    conflicts = []
    for name, value in feeds.items():
        for dim, size in symbolic_sizes(graph.types.get(name), value):
            known, where = first.setdefault(dim, (size, name))
            if known != size and where != name:
                conflicts.append(f"{dim!r} is {known} in {where!r} but {size} in {name!r}.")
    return conflicts


def symbolic_sizes(declared: Type | None, value: Value) -> list[tuple[str, int]]:
    if not (isinstance(declared, TensorType) and isinstance(value, np.ndarray)):
        return []
    pairs = zip(declared.shape or (), value.shape, strict=False)
    return [(dim, size) for dim, size in pairs if isinstance(dim, str) and dim != "?"]


def _fits(shape: tuple[int, ...], declared: tuple[Dim, ...] | None) -> bool:
    if declared is None:
        return True
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(
        size == dim or not isinstance(dim, int) for size, dim in pairs
    )


def _shaped(array: Tensor, declared: TensorType) -> Tensor:
    shape = declared.shape
    if shape is None or _fits(array.shape, shape):
        return array
    if not shape and array.shape == (1,):
        return array.reshape(())
    if array.ndim != len(shape):
        cause = f"It has rank {array.ndim}, not {len(shape)}."
        if _fits((1, *array.shape), shape):
            cause += " Add an axis of size 1 in front."
    else:
        axis = next(at for at, dim in enumerate(shape) if not _fits((array.shape[at],), (dim,)))
        cause = f"Axis {axis} has size {array.shape[axis]}, not {shape[axis]}."
    raise GraphrunError(f"its shape must fit {declared}, but it is {describe(array)}. {cause}")


def _as_item(key: object, item: Any, declared: Type | None) -> Value:
    """Convert one item of a sequence or map.

    The shapes declared for items are often only those of the first, so they are not checked.
    """
    if isinstance(declared, TensorType):
        declared = TensorType(declared.dtype)
    with located(f"item {key!r}"):
        return as_value(item, declared)


def _unwrap_scalar(item: Value) -> Value:
    return item[()] if isinstance(item, np.ndarray) and not item.ndim else item


def _type_of_default(graph: Graph, name: str) -> Type | None:
    default = graph.constants.get(name)
    return TensorType(default.dtype) if isinstance(default, np.ndarray) else None
