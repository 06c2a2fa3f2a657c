"""Exporters compute every size anew from a Shape. Most are constant, or were computed before."""

from dataclasses import replace

from graphrun.ir import Node
from graphrun.passes.inference.calls import Shape
from graphrun.passes.optimize.optimizer import Optimizer, Replacement, Rule

# These keep the elements in their order.
VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def _known_content(o: Optimizer, node: Node) -> Replacement:
    name = node.outputs[0]
    content = o.scope.content(name)
    if content is None or content.dtype != object:
        return content
    formulas = tuple(content.flat)
    if None in formulas:
        return None
    first = o.first_with((o.dtype(name), content.shape, formulas), name)
    return None if first == name else first


def _reshape_by_constant(o: Optimizer, node: Node) -> Replacement:
    """One Reshape with a constant target, for one with a computed target or for two views."""
    before = o.producer(node.inputs[0], *VIEWS)
    is_computed = node.op == "Reshape" and o.constant(node.inputs[1]) is None
    sources = [before.inputs[0]] if before else []
    for source in sources + [node.inputs[0]] * is_computed:
        target = constant_target(o, o.shape(source), o.shape(node.outputs[0]))
        if target is not None:
            shape = o.add_ints(f"{node.label}/shape", target)
            return replace(node, op="Reshape", inputs=(source, shape), attributes={})
    if before and node.op == "Reshape" and _copies_no_size(o, node):
        return replace(node, inputs=(before.inputs[0], node.inputs[1]))
    return None


def constant_target(o: Optimizer, source: Shape | None, result: Shape | None) -> list[int] | None:
    """For a Reshape. 0 copies a size from the source, and -1 stands for the one that is left."""
    if result is None or 0 in result:
        return None
    target, may_be_empty = [], False
    for at, dim in enumerate(result):
        is_copied = isinstance(dim, str) and (source or ())[at : at + 1] == (dim,)
        target.append(dim if isinstance(dim, int) else 0 if is_copied else -1)
        may_be_empty |= is_copied and o.scope.dims.least(str(dim)) < 1
    # Beside an empty axis, -1 could be anything.
    return target if target.count(-1) <= (0 if may_be_empty else 1) else None


def _copies_no_size(o: Optimizer, reshape: Node) -> bool:
    target = o.constant(reshape.inputs[1])
    return bool(reshape.attributes.get("allowzero")) or (target is not None and bool(target.all()))


def _expand_by_constant(o: Optimizer, node: Node) -> Replacement:
    """A size that the input has already can be asked for as 1."""
    source, result = o.shape(node.inputs[0]), o.shape(node.outputs[0])
    if source is None or result is None or o.constant(node.inputs[1]) is not None:
        return None
    padded = (1,) * (len(result) - len(source)) + source
    target = [1 if old == new else new for old, new in zip(padded, result, strict=True)]
    sizes = [dim for dim in target if isinstance(dim, int)]
    if len(sizes) < len(target):
        return None
    return replace(node, inputs=(node.inputs[0], o.add_ints(f"{node.label}/shape", sizes)))


def _sizes_as_one_node(o: Optimizer, node: Node) -> Replacement:
    """Sizes that are picked from a Shape and put together again are one Gather from it."""
    content = o.scope.content(node.outputs[0])
    if content is None or content.ndim != 1 or not content.size:
        return None
    picked = o.producer(node.inputs[0], "Gather")
    if node.op == "Concat" and not all(o.producer(name, "Gather") for name in node.inputs):
        return None
    whole = o.scope.content(picked.inputs[0]) if picked else None
    if picked is None or whole is None or whole.ndim != 1:
        return None
    sizes = whole.tolist()
    if not all(dim is not None and dim in sizes for dim in content):
        return None
    places = o.add_ints(f"{node.label}/axes", list(map(sizes.index, content)))
    return replace(picked, inputs=(picked.inputs[0], places), name=node.name)


RULES = (
    Rule((), _known_content),
    Rule(("Concat", "Reshape", "Unsqueeze"), _sizes_as_one_node),
    Rule(VIEWS, _reshape_by_constant),
    Rule(("Expand",), _expand_by_constant),
)
