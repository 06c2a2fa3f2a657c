"""Where the standard leaves an order open, a result other than ours may be right too."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphrun.errors import tolerating_failure
from graphrun.interpreter import Visit
from graphrun.ir import Node, Tensor, Value
from graphrun.ops import leaves_order_open
from graphrun.validation.compare.distance import distance, form

_Test = Callable[[Visit, Sequence[Value], Sequence[Value]], bool]


def is_also_right(visit: Visit, ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
    """Whether the node gives `theirs` in another order that is allowed. Both are by position."""
    test = _TESTS.get(visit.node.full_op)
    if test and form(list(ours)) == form(list(theirs)):
        with tolerating_failure():
            return test(visit, ours, theirs)
    return False


def in_order(node: Node, value: Value) -> Value:
    """An output of `node` in a form that does not depend on an open order."""
    is_open = leaves_order_open(node) and isinstance(value, np.ndarray)
    return np.sort(value, _axis(node)) if is_open and value.ndim > _axis(node) else value


def _axis(node: Node) -> int:
    return int(node.attributes.get("axis", -1))


def _same(ours: Value, theirs: Value) -> bool:
    return not distance(ours, theirs).largest


def _top_k(visit: Visit, ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
    """Unsorted, the same elements may come in any order, each beside its own index."""
    node = visit.node
    if not leaves_order_open(node):
        return False
    if not all(
        _same(in_order(node, x), in_order(node, y)) for x, y in zip(ours, theirs, strict=True)
    ):
        return False
    values, indices = theirs
    if values is None or indices is None:
        return True
    return _same(np.take_along_axis(visit.inputs[0], indices, _axis(node)), values)


def _scatter(visit: Visit, ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
    """Of several updates to one place, any may be the last."""
    data, indices, updates = visit.inputs
    if visit.op.attributes.get("reduction", "none") != "none":
        return False
    places = _places(visit, data.shape, indices).ravel()
    unexplained = (ours[0] != theirs[0]).ravel()
    unexplained[places[updates.ravel() == theirs[0].ravel()[places]]] = False
    return not unexplained.any()


def _places(visit: Visit, shape: tuple[int, ...], indices: Tensor) -> Tensor:
    """For each update, the flat position that it is written to."""
    numbers = np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)
    if visit.node.op == "ScatterND":
        return numbers[tuple(np.moveaxis(indices, -1, 0))]
    grid: list[Tensor] = list(np.indices(indices.shape, sparse=True))
    grid[visit.op.attributes.get("axis", 0)] = indices
    return numbers[tuple(grid)]


def _max_pool(visit: Visit, ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
    """Of equal maxima in a window, the index may be any one's."""
    x = visit.inputs[0]
    if len(theirs) < 2 or theirs[1] is None or not _same(ours[0], theirs[0]):
        return False
    spatial = range(x.ndim - 1, 1, -1) if visit.op.attributes["storage_order"] else range(2, x.ndim)
    numbers = np.arange(x.size, dtype=np.float64).reshape(x.shape)
    stored = x.transpose(0, 1, *spatial).ravel()
    if not ((theirs[1] >= 0) & (theirs[1] < x.size)).all() or not _same(stored[theirs[1]], ours[0]):
        return False
    # Each must also lie between the first and the last element of its own window.
    chosen = numbers.transpose(0, 1, *spatial).ravel()[theirs[1]]
    first, last = (sign * visit.op([sign * numbers])[0] for sign in (-1, 1))
    return bool(((first <= chosen) & (chosen <= last)).all())


def _suppression(visit: Visit, _: Sequence[Value], theirs: Sequence[Value]) -> bool:
    """Boxes of equal score may be taken in any order, and the rows have no order either."""
    boxes, scores, *limits = visit.inputs
    [rows] = theirs
    if not ((rows >= 0) & (rows < scores.shape)).all():
        return False
    # Ranks in place of scores, with the ties broken in favour of their choice.
    favour = np.zeros(scores.shape)
    favour[tuple(rows.T)] = np.arange(len(rows), 0, -1)
    ranks = np.lexsort((favour, scores)).argsort().astype(np.float32) + 1
    if len(limits) > 2 and limits[2] is not None:
        ranks, limits[2] = ranks * (scores > limits[2]), np.zeros(1, np.float32)
    [taken] = visit.op([boxes, ranks, *limits])
    return sorted(taken.tolist()) == sorted(rows.tolist())


_TESTS: dict[str, _Test] = {
    "TopK": _top_k,
    "Scatter": _scatter,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "MaxPool": _max_pool,
    "NonMaxSuppression": _suppression,
}
