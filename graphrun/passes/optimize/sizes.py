"""Simplifies shape arithmetic: most sizes that exporters compute are constant or repeated."""

from dataclasses import replace

import numpy as np

from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.ir.sizes import surely_equal
from graphrun.ops.size_arithmetic import SIZE_OPS
from graphrun.passes.optimize.common import VIEWS, Modern, constant_target, int64s
from graphrun.rewrite import Match, changed, only_if, rule
from graphrun.rewrite.basic import use_known_constants


@rule(Modern(" ".join(("Shape", "Size", *SIZE_OPS))))
def reuse_known_sizes(b: Builder, m: Match) -> Var | None:
    """Replace a tensor of sizes with the first value that has the same formulas."""
    name = m.output.name
    if (sizes := m.scope.sizes(name)) is None:
        return None
    formulas = tuple(sizes.elements.ravel())
    if any(size is None for size in formulas):
        return None
    first = m.first((sizes.dtype, sizes.elements.shape, formulas), name)
    return None if first == name else b.var(first)


@rule(
    Modern(
        "Concat Gather Reshape Slice Squeeze Unsqueeze", Modern("Gather", "source", name="picked")
    )
)
def gather_sizes_at_once(b: Builder, m: Match) -> Node | None:
    """Replace sizes that are picked from a Shape and joined again with one Gather from it."""
    sizes, whole = m.scope.sizes(m.output.name), m.scope.sizes(m.source.name)
    if not sizes or not whole or sizes.elements.ndim > 1 or whole.elements.ndim != 1:
        return None
    if m.root.op == "Concat" and not all(m.producer(name, "Gather") for name in m.root.inputs):
        return None
    places = {size: at for at, size in enumerate(whole.elements) if size is not None}
    only_if(all(size in places for size in sizes.elements.ravel()), "they come from several shapes")
    axes = int64s(
        b, "axes", np.reshape([places[n] for n in sizes.elements.ravel()], sizes.elements.shape)
    )
    return replace(changed(m["picked"], m.source, axes), name=m.root.name)


@rule(Modern(VIEWS, [Modern(VIEWS, "x", name="first"), "x"]))
def reshape_by_constant(b: Builder, m: Match) -> Node | None:
    """Replace a Reshape to a computed target, or two views, with one constant Reshape."""
    node = m.root
    if "first" not in m and (node.op != "Reshape" or m.is_constant(node.inputs[-1])):
        return None
    target = constant_target(m.scope.shape(m.x.name) or (), m.shape(m.output))
    inputs = m.x.name, int64s(b, "shape", target).name
    return replace(node, op="Reshape", inputs=inputs, attributes={})


@rule(Modern("Reshape", Modern(VIEWS, "x"), "target"))
def reshape_past_view(b: Builder, m: Match) -> Node:
    copies_none = m.root.attributes.get("allowzero") or m.constant(m.target).all()
    only_if(copies_none, "its target copies a size of the view")
    return changed(m.root, m.x, m.target)


@rule(Modern("Expand", "x", "target"))
def expand_by_constant(b: Builder, m: Match) -> Node | None:
    """Make an Expand's target constant, by writing 1 for each size that the input has."""
    if m.is_constant(m.target):
        return None
    source, result = m.shape(m.x), m.shape(m.output)
    pairs = zip((1,) * (len(result) - len(source)) + source, result, strict=True)
    target = [1 if surely_equal(old, new) else new for old, new in pairs]
    only_if(all(type(size) is int for size in target), "it expands to a free size")
    return changed(m.root, m.x, int64s(b, "shape", target))


RULES = (
    use_known_constants,
    reuse_known_sizes,
    gather_sizes_at_once,
    reshape_by_constant,
    reshape_past_view,
    expand_by_constant,
)
