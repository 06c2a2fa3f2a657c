"""Tensor arrays outside loops. One is a dict by index, so the graph holds only its items.

A write changes the dict, and gives it as its flow. Reading that flow puts a node after the write.
"""

from typing import TypeAlias

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.samediff.ops.arguments import int_list, samediff_op
from graphrun.ir.builder import Builder, Var

Items: TypeAlias = dict[int, Var]

_WRITE = ("tensorarraywritev3",)
_SCATTER = ("tensorarrayscatterv3", "scatter_list")
_SPLIT = ("tensorarraysplitv3", "split_list")
_READ = ("tensorarrayreadv3", "read_list")
_GATHER = ("tensorarraygatherv3", "gather_list")
_CONCAT = ("tensorarrayconcatv3", "stack_list")
_SIZE = ("tensorarraysizev3", "size_list")
WRITES = (*_WRITE, *_SCATTER, *_SPLIT)
# How many inputs each op that reads has before its flow.
READS = dict.fromkeys((*_READ, *_GATHER), 2) | dict.fromkeys((*_CONCAT, *_SIZE), 1)
_EVERY_INDEX = [-1]


@samediff_op("tensorarrayv3", "create_list")
def create(b: Builder, *_: Var) -> tuple[Items, Items]:
    items: Items = {}
    return items, items


@samediff_op(*_WRITE)
def write(b: Builder, items: Items, index: Var, value: Var, *_: object) -> Items:
    items[slicing.axis_of(index)] = value
    return items


@samediff_op(*_SCATTER)
def scatter(b: Builder, items: Items, indices: Var, rows: Var, *_: object) -> Items:
    places = int_list(indices, ())
    count = slicing.length_of(rows) if places == _EVERY_INDEX else len(places)
    parts = slicing.unpack(b, rows, 0, count)
    items.update(enumerate(parts) if places == _EVERY_INDEX else zip(places, parts, strict=True))
    return items


@samediff_op(*_SPLIT)
def split(b: Builder, items: Items, whole: Var, lengths: Var, *_: object) -> Items:
    items.update(enumerate(slicing.split_sizes(b, whole, lengths, 0)))
    return items


@samediff_op(*_READ)
def read(b: Builder, items: Items, index: Var, *_: object) -> Var:
    if index.constant is None:
        return b.Gather(arrays.pack(b, _items_at(items, _EVERY_INDEX), 0), index)
    return _items_at(items, int_list(index, ()))[0]


@samediff_op(*_GATHER)
def gather(b: Builder, items: Items, indices: Var, *_: object) -> Var:
    return arrays.pack(b, _items_at(items, int_list(indices, ())), 0)


@samediff_op(*_CONCAT)
def concat(b: Builder, items: Items, *_: object) -> Var:
    return b.Concat(*_items_at(items, _EVERY_INDEX), axis=0)


@samediff_op(*_SIZE)
def size(b: Builder, items: Items, *_: object) -> Var:
    return b.constant(max(items, default=-1) + 1, "int32")


def _items_at(items: Items, places: list[int]) -> list[Var]:
    places = list(range(len(items))) if places == _EVERY_INDEX else places
    require(places and items.keys() >= set(places), "it reads an item that nothing has written")
    return [items[at] for at in places]
