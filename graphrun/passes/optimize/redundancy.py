"""Nodes that do nothing, and pairs that one node can stand for."""

from dataclasses import replace

import numpy as np

from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import DType, code_of_dtype
from graphrun.ir.sizes import all_surely_equal, surely_equal
from graphrun.passes.optimize.common import VIEWS, Modern, int64s
from graphrun.rewrite import Match, Op, changed, only_if, rule

# The second operand that changes nothing.
_NEUTRAL = {"Add": 0, "And": True, "Div": 1, "Mul": 1, "Or": False, "Pow": 1, "Sub": 0}
_REDUCTIONS = "ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum"
# Or a long chain of Concats would take quadratic time.
_MOST_PARTS = 64


def _if_same_shape(m: Match, source: Var) -> Var | None:
    """`source`, if the root's output has its shape in every run."""
    shape = m.scope.shape(source.name)
    return source if shape is not None and all_surely_equal(shape, m.shape(m.output)) else None


@rule(Op("If", "condition"))
def inline_known_branch(b: Builder, m: Match) -> list[Var] | None:
    """Replace an If on a constant with its branch. Names must be unique across subgraphs."""
    condition = m.condition.constant
    if condition is None or condition.size != 1:
        return None
    branch = m.root.subgraphs["then_branch" if condition.item() else "else_branch"]
    only_if(len(branch.outputs) == len(m.root.outputs), "its branch has other outputs")
    for name, value in branch.constants.items():
        key = "value" if isinstance(value, np.ndarray) else "sparse_value"
        b.add(Node("Constant", (), (name,), {key: value}))
    for node in branch.nodes:
        b.add(node)
    return [b.Identity(b.var(name), opset=m.root.opset) for name in branch.outputs]


@rule(Modern("Dropout", "x"))
def drop_dropout(b: Builder, m: Match) -> Var:
    only_if(m.operand(m.root, 2) in ([], [False]), "it is in training mode")
    return m.x


@rule(Modern(f"Expand Split Tile {VIEWS}", "x"))
def drop_unchanged_shape(b: Builder, m: Match) -> Var | None:
    return _if_same_shape(m, m.x)


@rule(Modern("Slice", "x"))
def drop_whole_slice(b: Builder, m: Match) -> Var | None:
    same = _if_same_shape(m, m.x)
    return same if same is not None and min(m.operand(m.root, 4), default=1) > 0 else None


@rule(Modern("Pad", "x"))
def drop_empty_padding(b: Builder, m: Match) -> Var | None:
    pads = m.operand(m.root, 1, "pads")
    return m.x if pads and not any(pads) else None


@rule(Modern(" ".join(_NEUTRAL), "x", "other"))
def drop_neutral_operand(b: Builder, m: Match) -> Var | None:
    if not m.is_constant(m.other) or np.any(m.constant(m.other) != _NEUTRAL[m.root.op]):
        return None
    is_same = m.other.shape == () or _if_same_shape(m, m.x) is not None
    only_if(is_same, f"{m.other.name!r} may broadcast {m.x.name!r}")
    return m.x


@rule(Modern("Where", Modern("Not", "condition"), "yes", "no"), absorbs=True)
def swap_negated_where(b: Builder, m: Match) -> Node:
    return changed(m.root, m.condition, m.no, m.yes)


@rule(Modern("Where", "condition", "yes", "no"))
def drop_decided_where(b: Builder, m: Match) -> Var | None:
    value = m.scope.stored(m.condition.name)
    if value is None or not value.size or value.all() != value.any():
        return None
    return _if_same_shape(m, m.yes if value.all() else m.no)


@rule(Modern("Concat", "x"))
def merge_concats(b: Builder, m: Match) -> Node | Var | None:
    """Drop empty inputs, and inline an input that is a Concat on the same axis."""
    node = m.root
    if len(node.inputs) == 1:
        return m.x
    rank = len(m.shape(m.output)) or 1
    axis, parts = node.attributes["axis"] % rank, list[str]()
    for name in node.inputs:
        inner = m.producer(name, "Concat") if m.is_read_once(name) else None
        if (
            inner
            and inner.attributes.get("axis", 1) % rank == axis
            and len(inner.inputs) < _MOST_PARTS
        ):
            parts += inner.inputs
        elif not any(surely_equal(n, 0) for n in (m.scope.shape(name) or ())[axis : axis + 1]):
            parts.append(name)
    return changed(node, *parts) if parts and tuple(parts) != node.inputs else None


@rule(Modern("Cast CastLike", "x"))
def drop_needless_cast(b: Builder, m: Match) -> Node | Var | None:
    source, target = m.x.dtype, m.output.dtype
    if source is None or target is None:
        return None
    if source == target:
        return m.x
    if m.root.op == "CastLike":
        return replace(changed(m.root, m.x, to=code_of_dtype(target)), op="Cast")
    return None


@rule(Modern("Cast", Modern("Cast", "x")))
def merge_casts(b: Builder, m: Match) -> Node:
    between = b.var(m.root.inputs[0]).dtype
    only_if(_loses_nothing(m.x.dtype, between, m.output.dtype), "the first Cast can change values")
    return changed(m.root, m.x)


def _loses_nothing(*dtypes: DType | None) -> bool:
    """Whether going by way of the middle dtype gives what a direct Cast does."""
    plain = [x for x in dtypes if x is not None and x.isbuiltin == 1 and x.kind in "biuf"]
    if len(plain) < len(dtypes):
        return False
    first, between, last = plain
    if first.kind in "iu" and between.kind == "f":  # Integers wrap around, and floats do not.
        return first.itemsize < between.itemsize and last.kind in "bf"
    return bool(np.can_cast(first, between))


def perm_of(m: Match, transpose: Node) -> tuple[int, ...]:
    """The order of axes that a valid Transpose gives."""
    every = list(range(len(transpose.attributes.get("perm") or m.shape(transpose.inputs[0]))))
    perm = tuple(transpose.attributes.get("perm") or every[::-1])
    only_if(sorted(perm) == every, f"the perm of {transpose} is not valid")
    return perm


@rule(Op("Transpose", [Op("Transpose", "x", name="first"), "x"]))
def merge_transposes(b: Builder, m: Match) -> Node | Var | None:
    perm = perm_of(m, m.root)
    if "first" in m:
        first = perm_of(m, m["first"])
        only_if(len(first) == len(perm), "their ranks differ")
        perm = tuple(first[axis] for axis in perm)
    if perm == tuple(range(len(perm))):
        return m.x
    return changed(m.root, m.x, perm=perm) if "first" in m else None


@rule(Modern("Slice", Modern("Slice", "x")), absorbs=True)
def merge_slices(b: Builder, m: Match) -> Node:
    only_if(min(node.opset for node in m.nodes) >= 10, "their bounds are attributes")
    rank, columns = len(m.shape(m.x)) or 1, [list[int]() for _ in range(4)]
    for node in m.nodes:
        starts, ends, axes, steps = (m.operand(node, at) for at in range(1, 5))
        axes = [axis % rank for axis in axes or range(len(starts))]
        given = starts, ends, axes, steps or [1] * len(starts)
        for column, values in zip(columns, given, strict=True):
            column += values
    only_if(len(set(columns[2])) == len(columns[2]), "both slice the same axis")
    names = ("starts", "ends", "axes", "steps")
    return changed(m.root, m.x, *(int64s(b, *pair) for pair in zip(names, columns, strict=True)))


@rule(Modern("Unsqueeze", Modern("Unsqueeze", "x", name="first")))
def merge_unsqueezes(b: Builder, m: Match) -> Node:
    rank = len(m.shape(m.output)) or 1
    added = {axis % rank for axis in m.operand(m.root, 1, "axes")}
    first, others = m.operand(m["first"], 1, "axes"), sorted({*range(rank)} - added)
    only_if(all(-len(others) <= axis < len(others) for axis in first), "an axis is out of range")
    axes = sorted(added | {others[axis] for axis in first})
    if len(m.root.inputs) == 1:
        return changed(m.root, m.x, axes=tuple(axes))
    return changed(m.root, m.x, int64s(b, "axes", axes))


@rule(Modern("Unsqueeze", Modern(_REDUCTIONS, "x", name="reduction")), absorbs=True)
def keep_reduced_axes(b: Builder, m: Match) -> Node:
    rank = len(m.shape(m.output)) or 1
    added, dropped = ({axis % rank for axis in m.operand(n, 1, "axes")} for n in m.nodes[::-1])
    only_if(dropped and added == dropped and len(m.shape(m.x)) == rank, "their axes differ")
    return changed(m["reduction"], keepdims=1)


@rule(*(Modern(op, Modern(op, "x")) for op in ("Abs", "Neg", "Not", "Relu")))
def drop_repeated_op(b: Builder, m: Match) -> Var:
    return m.x if m.root.op in ("Neg", "Not") else b.var(m.root.inputs[0])


RULES = (
    inline_known_branch,
    drop_dropout,
    drop_unchanged_shape,
    drop_whole_slice,
    merge_slices,
    merge_unsqueezes,
    keep_reduced_axes,
    drop_empty_padding,
    drop_neutral_operand,
    swap_negated_where,
    drop_decided_where,
    merge_concats,
    drop_needless_cast,
    merge_casts,
    merge_transposes,
    drop_repeated_op,
)
