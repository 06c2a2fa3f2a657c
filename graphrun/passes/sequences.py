"""Rules that remove the sequences whose items are known before the graph runs."""

import numpy as np

from graphrun.errors import tolerating_failure
from graphrun.inference import Scope
from graphrun.ir import Node, Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.sizes import ceil_div
from graphrun.ops import BoundOp
from graphrun.rewrite import Match, Op, only_if, rule

# A longer sequence is left whole, since each of its items would become a node.
_MOST_ITEMS = 256

_LISTED = Op("SequenceConstruct SequenceEmpty", name="listed")


def has_valid_dtypes(node: Node, scope: Scope) -> bool:
    """Whether the node's op takes the dtypes that its inputs are known to have."""
    with tolerating_failure():
        BoundOp(node).check_dtypes(tuple([scope.dtype(name) for name in node.inputs]))
        return True
    return False


def _items(b: Builder, m: Match) -> list[Var]:
    """The items of the root's sequence. A faulty node stays, for whatever runs it to report."""
    only_if(all(has_valid_dtypes(node, m.scope) for node in m.nodes), "its dtypes are not valid")
    items = list(map(b.var, m["listed"].inputs))
    only_if(all(item.dtype is not None for item in items), "its items may not be tensors")
    return items


def _position(m: Match, at: int, count: int, last: int) -> int:
    """The root's constant position in `count` items, from their start. The default is `last`."""
    positions = m.operand(m.root, at) if any(m.root.inputs[at:]) else [last]
    only_if(len(positions) == 1 and -count <= positions[0] <= last, "its position is not valid")
    return positions[0] + count * (positions[0] < 0)


@rule(Op("SequenceInsert", _LISTED, "item"))
def insert_into_listed(b: Builder, m: Match) -> Var:
    items = _items(b, m)
    only_if(len(items) < _MOST_ITEMS, "its sequence is long")
    only_if(all(item.dtype == m.item.dtype for item in items[:1]), "its item has another dtype")
    items.insert(_position(m, 2, len(items), len(items)), m.item)
    return b.SequenceConstruct(*items)


@rule(Op("SequenceErase", _LISTED))
def erase_from_listed(b: Builder, m: Match) -> Var:
    items = _items(b, m)
    erased = items.pop(_position(m, 1, len(items), len(items) - 1))
    return b.SequenceConstruct(*items) if items else b.SequenceEmpty(dtype=erased.dtype)


@rule(Op("SequenceAt", _LISTED))
def pick_from_listed(b: Builder, m: Match) -> Var:
    items = _items(b, m)
    return items[_position(m, 1, len(items), len(items) - 1)]


@rule(Op("SequenceLength", _LISTED))
def count_listed(b: Builder, m: Match) -> Tensor:
    return np.array(len(_items(b, m)), np.int64)


@rule(Op("ConcatFromSequence", _LISTED))
def concat_listed(b: Builder, m: Match) -> Var:
    items, attributes = _items(b, m), BoundOp(m.root).attributes
    only_if(items, "its sequence is empty")
    axis = attributes["axis"]
    parts = [b.Unsqueeze(item, [axis]) for item in items] if attributes["new_axis"] else items
    return b.Concat(*parts, axis=axis)


@rule(Op("SplitToSequence", "x"))
def split_to_listed(b: Builder, m: Match) -> Var:
    """Use Split where the number of pieces is known."""
    only_if(has_valid_dtypes(m.root, m.scope), "its dtypes are not valid")
    attributes, split = BoundOp(m.root).attributes, (*m.root.inputs, "")[1]
    axis = attributes["axis"]
    if split and len(m.shape(split)) == 1:
        (count,), lengths = m.shape(split), b.var(split).astype(np.int64)
        only_if(type(count) is int and 0 < count <= _MOST_ITEMS, "its pieces may be many, or none")
    else:
        shape, each = m.shape(m.x), m.constant(split) if split else np.array(1)
        only_if(-len(shape) <= axis < len(shape), "its axis is out of range")
        only_if(each.ndim == 0 and each > 0, "its split is not valid")
        count, step = ceil_div(shape[axis], each.item()), each.item()
        only_if(type(shape[axis]) is int and 0 < count <= _MOST_ITEMS, "its pieces may be many")
        lengths = b.constant([min(step, shape[axis] - at * step) for at in range(count)])
    pieces = b.Split(m.x, lengths, axis=axis, outputs=count)
    is_squeezed = not split and not attributes["keepdims"]
    return b.SequenceConstruct(*(b.Squeeze(x, [axis]) if is_squeezed else x for x in pieces))


STATIC_SEQUENCES = (
    insert_into_listed,
    erase_from_listed,
    pick_from_listed,
    count_listed,
    concat_listed,
    split_to_listed,
)
