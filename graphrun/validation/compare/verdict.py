"""Whether a value from outside, which may be of another precision, agrees with ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from graphrun.interpreter import Visit
from graphrun.ir import Graph, Node, Value
from graphrun.ir.dtypes import INTEGERS
from graphrun.ops import is_random, leaves_order_open
from graphrun.validation.case import downstream
from graphrun.validation.compare.distance import (
    SINGLE_EPSILON,
    converted,
    distance,
    epsilon,
    flat,
    is_continuous,
    is_surprising,
)
from graphrun.validation.compare.metrics import relative_error
from graphrun.validation.compare.open_order import in_order
from graphrun.validation.compare.sensitivity import Judge

Status: TypeAlias = Literal["agree", "differ", "unchecked", "not run"]
# A status, with a sentence on the evidence or on what is missing.
Ruling: TypeAlias = tuple[Status, str]

# In epsilons: the error that needs no closer look, and the RMS error of a narrower type.
PLAIN_ROUNDING, _NARROW_ROUNDING = 64, 4
# In float32, the relative error of a whole value, and of one element, that counts as minor.
_MINOR_RMS, _MINOR_LARGEST = 1e-4, 1e-2


def verdict_on(judge: Judge, at: int, theirs: Value) -> Ruling:
    """Whether rounding could explain the difference in one of the judged outputs.

    That alone does not show agreement, unless the error `is_minor`.
    """
    graph = judge.case.graph
    maker = graph.producers.get(graph.outputs[at])
    ours, theirs = (in_fixed_order(graph, at, value) for value in (judge.ours[at], theirs))
    if not judge.tolerance and is_plain_rounding(ours, theirs):
        return "agree", ""
    # The judge's own runs would draw other random numbers, and take that for rounding.
    if source := _decided_by(judge, at, lambda node: is_random(node, graph.constants)):
        return "unchecked", f"it depends on the random {source}"
    if judge.accepts(at, like(ours, theirs), [ours]):
        return "agree", ""
    if source := _decided_by(judge, at, lambda node: leaves_order_open(node) and node is not maker):
        return "unchecked", f"it depends on the order of {source}, which the standard leaves open"
    return "differ", ""


def is_undetermined(graph: Graph, at: int) -> bool:
    """Whether an output may depend on random numbers, or on an order that is left open."""
    sources = downstream(graph, lambda x: is_random(x, graph.constants) or leaves_order_open(x))
    return graph.outputs[at] in sources


def in_fixed_order(graph: Graph, at: int, value: Value) -> Value:
    """Sort an output whose order the standard leaves open. Any other stays as it is."""
    maker = graph.producers.get(graph.outputs[at])
    return in_order(maker, value) if maker and leaves_order_open(maker) else value


def is_plain_rounding(ours: Value, theirs: Value) -> bool:
    """Whether the two are so close that the graph need not be asked how it amplifies errors."""
    apart, stored = distance(ours, theirs), epsilon(flat(theirs).dtype)
    if is_continuous(flat(ours)) and stored > epsilon(flat(ours).dtype):
        return apart.rms <= _NARROW_ROUNDING * stored and not is_surprising(apart.largest, theirs)
    return apart.largest <= PLAIN_ROUNDING * min(epsilon(flat(ours).dtype), SINGLE_EPSILON)


def is_minor(ours: Value, theirs: Value, working_epsilon: float = 0.0) -> bool:
    """Whether the error is no more than rounding leaves in a model that does not amplify it.

    A larger one could hide a bug, so the model's sensitivity alone cannot excuse it.
    """
    unit = max(working_epsilon, *(epsilon(flat(value).dtype) for value in (ours, theirs)))
    if relative_error(ours, theirs) > max(_MINOR_RMS, _NARROW_ROUNDING * unit):
        return False
    return distance(ours, theirs).largest <= max(_MINOR_LARGEST, min(100 * unit, 0.5))


def like(ours: Value, theirs: Value) -> Value:
    """`theirs` in our dtype, where that changes nothing but rounding."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return list(map(like, ours, theirs))
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
        return theirs
    if is_continuous(ours) and is_continuous(theirs):
        return converted(theirs, ours.dtype)
    if all(is_continuous(x) or x.dtype in INTEGERS or x.dtype == bool for x in (ours, theirs)):
        cast = theirs.astype(ours.dtype)
        return cast if np.array_equal(cast, theirs) else theirs
    return theirs


def _decided_by(judge: Judge, at: int, is_open: Callable[[Node], bool]) -> Node | None:
    """A node of that kind, if the output changes when such nodes give their elements in reverse."""

    def in_reverse(visit: Visit) -> Sequence[Value]:
        outputs = visit.outputs()
        if not is_open(visit.node):
            return outputs
        return [y if y is None else np.flip(y, visit.op.attributes.get("axis")) for y in outputs]

    graph = judge.case.graph
    source = downstream(graph, is_open).get(graph.outputs[at])
    is_steady = not source or is_plain_rounding(judge.ours[at], judge.case.run(in_reverse)[at])
    return None if is_steady else source
