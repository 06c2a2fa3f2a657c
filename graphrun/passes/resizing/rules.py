"""Rules for the nodes that have an input's old size built in. Each changed size is a symbol."""

import math
import operator
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.ir.sizes import Size, evaluated, expression, surely_equal
from graphrun.ops import Trait, has_trait
from graphrun.ops.common import Shape, normal_axes, normal_axis
from graphrun.ops.shape import reshaped
from graphrun.rewrite import Match, Op, changed, only_if, rule

# The inputs of LSTM, GRU and RNN that have a batch, and the axis that holds it.
_RECURRENT_BATCH_AXES = {4: 0, 5: 1, 6: 1}


@dataclass
class SizeTracker:
    """Tracks resized axes. `old_sizes` has each symbol's value when the model was exported.

    A Reshape can merge a batch with other axes. `outer` then tells, for the merged size, how many
    runs of the batch it holds: `length` for [length, batch], and 1 for [batch, heads].
    """

    old_sizes: dict[str, int]
    outer: dict[Size, Any] = field(default_factory=dict)

    def old(self, size: Any) -> Any:
        """What a size was when the model was exported."""
        if type(size) is not Size:
            return size
        old, symbol = self.old_sizes, size.symbols.symbol
        return evaluated(expression(size), lambda name: old[name] if name in old else symbol(name))

    def has_changed(self, size: Any) -> bool:
        return not surely_equal(self.old(size), size)


def _size_of(b: Builder, x: Var | str, axis: int) -> Var:
    """The size of one axis of `x`, as a vector of one element."""
    return b.Gather(b.Shape(b.var(x) if isinstance(x, str) else x), [axis])


def _elements(b: Builder, m: Match, vector: Var) -> list[Any]:
    """A vector of sizes: each as an int if it is one, and else as a Var."""
    if vector.constant is not None:
        return vector.constant.ravel().tolist()
    sizes = m.scope.sizes(vector.name)
    only_if(sizes and sizes.elements.ndim == 1, f"{vector.name!r} does not follow from shapes")
    assert sizes
    return [n if type(n) is int else b.Gather(vector, [at]) for at, n in enumerate(sizes.elements)]


@rule(Op("Reshape", "x", "target"))
def reshape_with_new_sizes(b: Builder, m: Match, tracker: SizeTracker) -> Node | None:
    """Put each changed size on the axis of a Reshape's target that holds its old elements."""
    shape, target = m.shape(m.x), _elements(b, m, m.target)
    if m.root.origin or not any(map(tracker.has_changed, shape)):
        return None
    old_shape = tuple(map(tracker.old, shape))
    sizes = m.scope.sizes(m.target.name)
    old_target = list(map(tracker.old, sizes.elements)) if sizes else target
    old_input = SimpleNamespace(shape=old_shape, ndim=len(shape))
    result = reshaped(old_input, old_target, allowzero=m.root.attributes.get("allowzero", 0))
    only_if(all(size is not None for size in result), "its target is not known")
    new = list(target)
    for axis, size in enumerate(shape):
        if not tracker.has_changed(size):
            continue
        before = math.prod(old_shape[:axis]) * tracker.outer.get(size, 1)
        at = _axis_at(result, before, was_one=_was_one(tracker, size))
        if type(result[at]) is type(old_shape[axis]) is int and before:
            tracker.outer[result[at] * size // old_shape[axis]] = before // math.prod(result[:at])
        if type(target[at]) is not int or target[at] <= 0:
            continue  # It follows the input already.
        if new[at] is target[at] and at == axis and surely_equal(result[at], old_shape[axis]):
            new[at] = 0
        elif new[at] is target[at] and not any(type(n) is int and n == -1 for n in new):
            new[at] = -1
        elif not (type(new[at]) is int and new[at] == -1):
            only_if(type(old_shape[axis]) is int, "a changed size is merged with a free one")
            so_far = _size_of(b, m.x, at) if type(new[at]) is int and not new[at] else new[at]
            new[at] = _size_of(b, m.x, axis) * so_far / old_shape[axis]
    if all(map(operator.is_, new, target)):
        return None
    return changed(m.root, m.x, _vector(b, new), allowzero=None)


def _was_one(tracker: SizeTracker, size: Size) -> bool:
    """Whether the size is a multiple of a symbol that was 1, and so left no trace in the shapes."""
    names = (size.symbols.atoms[at].parts for term in size.terms for at in term)
    return len(size.terms) == 1 and any(tracker.old_sizes.get(name) == 1 for name in names)


def _axis_at(shape: Shape, before: Any, was_one: bool) -> int:
    """The axis that starts to vary after `before` steps of the slower ones.

    A size that was 1 lies between two axes. It takes an axis of size 1 if there is one, or else
    joins the next axis, unless that is the last, which holds features.
    """
    starts = list(accumulate(shape, operator.mul, initial=1))[:-1]
    exact = [at for at, start in enumerate(starts) if surely_equal(start, before)]
    if exact and not was_one:
        return exact[-1]
    if ones := [at for at in exact if surely_equal(shape[at], 1)]:
        return ones[0]
    if exact and (exact[0] < len(shape) - 1 or not exact[0]):
        return exact[0]
    only_if(shape, "it gives a scalar")
    return max(at for at, start in enumerate(starts) if not at or start < before)


def _vector(b: Builder, sizes: list[Any]) -> Var:
    parts = [size if isinstance(size, Var) else b.constant([size]) for size in sizes]
    return b.Concat(*parts, axis=0) if Var in map(type, sizes) else b.constant(sizes, np.int64)


@rule(Op("Resize", "x", where=lambda node: any(node.inputs[3:])))
def resize_keeps_new_sizes(b: Builder, m: Match, tracker: SizeTracker) -> Node | None:
    """Make a Resize follow its input on each axis that it used to leave at the same size."""
    shape, sizes = m.shape(m.x), _elements(b, m, b.var(m.root.inputs[3]))
    axes = normal_axes(m.root.attributes.get("axes") or range(len(shape)), len(shape))
    kept = [
        type(size) is int and _stood_for(tracker, shape[axis], size)
        for axis, size in zip(axes, sizes, strict=False)
    ]
    if not any(kept):
        return None
    pairs = zip(axes, sizes, kept, strict=False)
    new = [_size_of(b, m.x, axis) if is_kept else size for axis, size, is_kept in pairs]
    return changed(m.root, *m.root.inputs[:3], _vector(b, new))


def _stood_for(tracker: SizeTracker, size: Any, number: Any) -> bool:
    """Whether `number` is the old value of a size that has changed."""
    return tracker.has_changed(size) and surely_equal(tracker.old(size), number)


@rule(Op("Expand", "x", "target"))
def expand_keeps_new_sizes(b: Builder, m: Match, tracker: SizeTracker) -> Node | None:
    sizes, shape = _elements(b, m, m.target), m.shape(m.x)
    new = list(sizes)
    for at, (own, size) in enumerate(zip(shape[::-1], sizes[::-1], strict=False), 1):
        if type(size) is int and _stood_for(tracker, own, size):
            new[-at] = 1
    return None if new == sizes else changed(m.root, m.x, _vector(b, new))


@rule(Op("Slice", "x", "starts", "ends"))
def slice_keeps_new_sizes(b: Builder, m: Match, tracker: SizeTracker) -> Node | None:
    """Make a Slice that took all of an axis take all of it at the new size too."""
    shape = m.shape(m.x)
    if not any(map(tracker.has_changed, shape)):
        return None
    starts, ends, axes = (m.scope.constant(name) for name in (*m.root.inputs, "")[1:4])
    if starts is None or ends is None or (axes is None and any(m.root.inputs[3:4])):
        return None
    chosen = normal_axes(range(starts.size) if axes is None else axes.ravel(), len(shape))
    is_whole = [
        start == 0 and _stood_for(tracker, shape[axis], end)
        for axis, start, end in zip(chosen, starts.tolist(), ends.tolist(), strict=True)
    ]
    if not any(is_whole):
        return None
    new = np.where(is_whole, np.iinfo(ends.dtype).max, ends)
    return changed(m.root, m.x, m.starts, b.constant(new), *m.root.inputs[3:])


def _repeated(b: Builder, m: Match, name: str, axis: int, size: Var) -> Var:
    """Expand a value that is the same for each sample, such as a class token, to `size`."""
    x, shape = b.var(name), m.shape(name)
    if not surely_equal(shape[axis], 1):
        x = _first_of_equal_rows(b, m, name, axis)
    return b.Expand(x, _vector(b, [size, *[1] * (len(shape) - axis - 1)]))


def _first_of_equal_rows(b: Builder, m: Match, name: str, axis: int) -> Var:
    value = m.constant(name)
    first = value.take([0], axis)
    only_if(np.all(value == first), f"{name!r} has other values for each sample")
    return b.constant(first)


@rule(Op("Concat"))
def concat_with_new_sizes(b: Builder, m: Match, tracker: SizeTracker) -> Node | None:
    shapes, parts = list(map(m.shape, m.root.inputs)), list[Any](m.root.inputs)
    joined = normal_axis(m.root.attributes.get("axis", 1), len(shapes[0]))
    for axis, sizes in enumerate(zip(*shapes, strict=False)):
        source = next((at for at, size in enumerate(sizes) if tracker.has_changed(size)), None)
        for at, size in enumerate(sizes):
            if axis != joined and source is not None and _stood_for(tracker, sizes[source], size):
                name = getattr(parts[at], "name", parts[at])
                parts[at] = _repeated(b, m, name, axis, _size_of(b, m.root.inputs[source], axis))
    return changed(m.root, *parts) if Var in map(type, parts) else None


@rule(Op("GRU LSTM RNN", "x"))
def initial_states_for_new_batch(b: Builder, m: Match, tracker: SizeTracker) -> Node | None:
    is_batch_first = m.root.attributes.get("layout")
    own, inputs = 0 if is_batch_first else 1, list[Any](m.root.inputs)
    for at, name in enumerate(m.root.inputs):
        if name and at in _RECURRENT_BATCH_AXES:
            axis = 0 if is_batch_first else _RECURRENT_BATCH_AXES[at]
            if _stood_for(tracker, m.shape(m.x)[own], m.shape(name)[axis]):
                inputs[at] = _repeated(b, m, name, axis, _size_of(b, m.x, own))
    return changed(m.root, *inputs) if Var in map(type, inputs) else None


@rule(Op(where=lambda node: has_trait(node, Trait.ELEMENTWISE) and len(node.reads) > 1))
def broadcast_repeated_constants(b: Builder, m: Match, tracker: SizeTracker) -> Node | None:
    """Keep one row of a constant that an exporter has expanded to a fixed batch."""
    shapes, inputs = {name: m.shape(name) for name in m.root.reads}, list[Any](m.root.inputs)
    for at, name in enumerate(m.root.inputs):
        for axis in range(-len(shapes[name]), 0) if m.is_constant(name) else ():
            size = shapes[name][axis]
            others = (shape[axis] for shape in shapes.values() if len(shape) >= -axis)
            if size != 1 and any(_stood_for(tracker, other, size) for other in others):
                inputs[at] = _first_of_equal_rows(b, m, name, axis)
    return changed(m.root, *inputs) if Var in map(type, inputs) else None


RULES = (
    reshape_with_new_sizes,
    resize_keeps_new_sizes,
    expand_keeps_new_sizes,
    slice_keeps_new_sizes,
    concat_with_new_sizes,
    initial_states_for_new_batch,
    broadcast_repeated_constants,
)
