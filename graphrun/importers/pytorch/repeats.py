"""Keeps ScatterND's sums only where no index can repeat.

onnxruntime's threads lose updates when they meet at an index. Its ScatterElements is safe, but
several times slower, which counts in a mixture of experts.
"""

from graphrun.importers.pytorch.ops.scatter import index_reduce
from graphrun.importers.slicing import scatter_into
from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.rewrite import Match, Op, only_if, rule

# They give each element of their one input once.
_KEEPING = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
# No router is spelled with more nodes, and a file must not exhaust the stack.
_MOST_STEPS = 8


@rule(Op("ScatterND", "x", "indices", "updates"))
def sum_at_repeated_indices(b: Builder, m: Match) -> Var:
    only_if(m.root.attributes.get("reduction") == "add", "it does not add")
    if (m.indices.shape or ())[1:] != (1,) or not (m.x.rank and m.updates.rank):
        return scatter_into(b, m.x, m.indices, m.updates, "add")
    only_if(not _never_repeats(m, m.indices.name), "no index repeats")
    return index_reduce(b, m.x, 0, m.indices, m.updates, "sum")  # It takes fewer nodes.


def _never_repeats(m: Match, name: str) -> bool:
    """Whether these are coordinates from `torch.where(mask)` that tell its elements apart."""
    while (node := m.producer(name)) and (node.op in _KEEPING or _is_lone_concat(node)):
        name = node.inputs[0]
    if not (node and node.op == "Gather" and (index := _scalar(m, node.inputs[1])) is not None):
        return False
    name, axis = node.inputs[0], node.attributes.get("axis", 0)
    if (turn := m.producer(name, "Transpose")) and list(turn.attributes.get("perm", ())) == [1, 0]:
        name, axis = turn.inputs[0], 1 - axis
    if axis or not (places := m.producer(name, "NonZero")):
        return False
    rank = len(m.scope.shape(mask := places.inputs[0]) or ())
    return rank == 1 or (rank == 2 and _one_hot_axis(m, mask, _MOST_STEPS) == -1 - index % 2)


def _one_hot_axis(m: Match, name: str, steps: int) -> int | None:
    """An axis, counted from the end, along which at most one element is not 0."""
    node, rank = m.producer(name), len(m.scope.shape(name) or ())
    if not (node and rank and steps):
        return None
    if node.op == "Equal":
        axis, other = _ranking_axis(m, node.inputs[0]), m.scope.shape(node.inputs[1])
        return axis if axis and other is not None and (*[1] * rank, *other)[axis] == 1 else None
    if (axis := _one_hot_axis(m, node.inputs[0], steps - 1) if node.inputs else None) is None:
        return None
    if node.op == "Transpose" and (order := node.attributes.get("perm")) is not None:
        return list(order).index(rank + axis) - rank
    if node.op == "Gather" and _scalar(m, node.inputs[1]) is not None:
        dropped = node.attributes.get("axis", 0) % (rank + 1) - (rank + 1)
        return None if dropped == axis else axis + (dropped > axis)
    return axis if node.op in ("Cast", "Identity") else None


def _ranking_axis(m: Match, name: str) -> int | None:
    """For TopK's indices: the axis along which they differ, counted from the end."""
    added = 0
    if (node := m.producer(name, "Unsqueeze")) and _scalar(m, node.inputs[-1], (1,)) == -1:
        name, added = node.inputs[0], 1
    node, rank = m.producer(name, "TopK"), len(m.scope.shape(name) or ())
    if not (node and rank and name == node.outputs[1]):
        return None
    return int(node.attributes.get("axis", -1)) % rank - rank - added


def _scalar(m: Match, name: str, shape: tuple[int, ...] = ()) -> int | None:
    value = m.scope.stored(name)
    return int(value.item()) if value is not None and value.shape == shape else None


def _is_lone_concat(node: Node) -> bool:
    return node.op == "Concat" and len(node.inputs) == 1
