"""The table of rules. A rule lowers one op: it checks shapes, and launches kernels."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from graphrun.compiler.fusion.nodes import DOMAIN, BoundOps, FusionContext, leaves, parts
from graphrun.compiler.fusion.pointwise import pointwise
from graphrun.compiler.lowering.arrays import Array, Opaque
from graphrun.compiler.lowering.chains import Elementwise, Member
from graphrun.compiler.lowering.guards import Unsupported
from graphrun.compiler.lowering.launches import builder, needs
from graphrun.errors import GraphrunError
from graphrun.ir import Node
from graphrun.ir.sizes import maximum, surely_equal
from graphrun.ir.types import MAX_RANK
from graphrun.ops import BoundOp
from graphrun.ops.signature import python_parameters
from graphrun.passes.upgrade import is_upgraded

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ELEMENTS = 1 << 56


class InNumpy(NamedTuple):
    """A rule's result if NumPy has to finish its work, with `function(*inputs)`."""

    function: Callable[..., Any]
    inputs: Sequence[Array]
    reason: str


class Goto(NamedTuple):
    """A rule's result that jumps to the steps inside its own, or to its step's `otherwise`."""

    otherwise: bool = False
    outputs: Sequence[Array] = ()


class Values(dict[str, Any]):
    """A node's inputs, by name. The intermediate values of a fused node are absent."""

    def __missing__(self, name: str) -> None:
        needs(not name, f"it needs {name!r} as a whole")


class _LoweringRule(NamedTuple):
    function: Callable[..., Any]
    outputs: int | None = None
    takes_objects: bool = True
    since: float = math.inf


_RULES: dict[str, _LoweringRule] = {}
PASSED_TO_FILL: dict[str, int] = {}


def rule(
    *names: str, outputs: int | None = 1, takes_objects: bool = False, since: float = math.inf
) -> Callable[[Function], Function]:
    """Register a rule for upgraded nodes with at most so many outputs. It also takes a node that
    could not be upgraded, from the opset `since` on.

    Like an op, a rule takes inputs by position and attributes by keyword. It is not used for a
    node that sets an attribute which it does not take. The keyword `bound` gets the node's BoundOp,
    and `captured` all the values that a node with subgraphs reads.
    For the keyword `finish`, see `epilogues.py`.
    """

    def register(function: Function) -> Function:
        _RULES.update(dict.fromkeys(names, _LoweringRule(function, outputs, takes_objects, since)))
        return function

    return register


def own_rule(op: str) -> Callable[[Function], Function]:
    """Register a rule for an internal op. A fused node's takes its `Values` and its `parts`."""
    return rule(f"{DOMAIN}.{op}", outputs=None, takes_objects=True)


def fill_rule(op: str, passed: int) -> Callable[[Function], Function]:
    """Register the second step of an op whose output sizes come from data.

    The op's own rule counts, and gives a `Goto` with so many arrays. This one gets those, in a new
    block, and the node's attributes.
    """
    PASSED_TO_FILL[op] = passed
    return own_rule(f"Fill{op}")


def ops_with_rules() -> frozenset[str]:
    return frozenset(name for name in _RULES if not name.startswith(f"{DOMAIN}."))


def without_unused_outputs(bound: BoundOp, used: Container[str]) -> Node:
    """Drop the trailing outputs that nothing reads, so that a rule which lacks them applies."""
    node, found = bound.node, _RULES.get(bound.node.full_op)
    count, least = len(node.outputs), max(1, bound.signature.output_counts.start)
    while found and found.outputs and count > least and node.outputs[count - 1] not in used:
        count -= 1
    if count == len(node.outputs):
        return node
    return replace(node, outputs=node.outputs[:count], name=node.label, origin=node.source)


def takes_epilogue(bound: BoundOps, node: Node) -> bool:
    found = _RULES.get(node.full_op)
    if found is None or "finish" not in python_parameters(found.function):
        return False
    return node.domain == DOMAIN or not isinstance(_bound_rule(node, bound), str)


def lowered(node: Node, values: Mapping[str, Any], **keywords: Any) -> Any:
    """Run the node's rule. It gives a tuple of outputs, a `Goto` or an `InNumpy`."""
    current = builder()
    if node not in current.prepared:
        current.prepared[node] = _prepared(node, current.context)
    if isinstance(function := current.prepared[node], str):
        raise Unsupported(function)
    result = function(values, **keywords)
    results = result if isinstance(result, tuple) and type(result) is not Opaque else (result,)
    if type(results) is tuple and node.domain != DOMAIN:
        needs(not any(node.outputs[len(results) :]), "its kernel does not give all its outputs")
    for each in (each for each in results if type(each) is Array):
        # Neither NumPy nor an output's record has room for more.
        needs(each.ndim <= MAX_RANK, "its result has too many axes")
        # No memory limit bounds the other sizes of an empty array, but NumPy does.
        if any(surely_equal(size, 0) for size in each.shape):
            others = math.prod([maximum(1, size) for size in each.shape])
            needs(others < _MOST_ELEMENTS, "its sizes are too large")
    return results


def chain(*nodes: Node, anchor: str | None = None) -> Elementwise:
    """The cached `Elementwise` for some elementwise nodes, fused or not."""
    prepared, context = builder().prepared, builder().context
    if (nodes, anchor) not in prepared:
        bounds = [context.bound[leaf] for node in nodes for leaf in leaves(node)]
        members = [
            Member(bound, found)
            for bound in bounds
            if (found := pointwise(bound, context.constants))
        ]
        prepared[nodes, anchor] = Elementwise(members, anchor)
    return prepared[nodes, anchor]


def _prepared(node: Node, context: FusionContext) -> Callable[..., Any] | str:
    """A function that lowers the node from its values, or the reason why there is none."""
    if parts(node):
        return partial(_with_arrays, partial(_RULES[node.full_op].function, **node.attributes))
    if node.domain == DOMAIN:
        function = partial(_RULES[node.full_op].function, **node.attributes)
        return lambda values: function(*[values[name] for name in node.inputs])
    bound = context.bound[node]
    if pointwise(bound, context.constants):
        return partial(_with_arrays, chain(node))
    if isinstance(bound_rule := _bound_rule(node, context.bound), str):
        return bound_rule

    def call(values: Mapping[str, Any], **keywords: Any) -> Any:
        inputs = [values[name] for name in node.inputs]
        if not _RULES[node.full_op].takes_objects:
            _check_arrays(inputs)
        dtypes = tuple([getattr(x, "dtype", None) for x in inputs])
        if not any(type(x) is Opaque for x in inputs):
            bound.check_dtypes(dtypes)
        return bound_rule(*inputs, **keywords, **({"captured": values} if node.subgraphs else {}))

    return call


def _bound_rule(node: Node, bound: BoundOps) -> Callable[..., Any] | str:
    found = _RULES.get(node.full_op)
    if found is None:
        return "the op has no kernel"
    if not is_upgraded(node) and node.opset < found.since:
        return f"it has no kernel at opset {node.opset}"
    if found.outputs and any(node.outputs[found.outputs :]):
        return f"its kernel gives only {found.outputs} of its outputs"
    try:
        return bound[node].bind(found.function, owner="its kernel", bound=bound[node])
    except GraphrunError as error:
        return str(error).rstrip(".")


def _with_arrays(function: Callable[..., Any], values: Mapping[str, Any], **keywords: Any) -> Any:
    _check_arrays(values.values())
    return function(values, **keywords)


def _check_arrays(values: Any) -> None:
    needs(Opaque not in map(type, values), "kernels hold no strings, complex numbers or sequences")
