"""Call an op's lowering for one node."""

from contextvars import ContextVar
from typing import Any

from graphrun.errors import GraphrunError, cause_of, require
from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.ops.binding import BoundOp
from graphrun.ops.registry import find_op

_under_way: ContextVar[tuple[str, ...]] = ContextVar("lowerings", default=())
_MOST_NESTED = 16


def has_lowering(node: Node) -> bool:
    definition = find_op(node)
    return definition is not None and definition.lower is not None


def apply_lowering(b: Builder, node: Node) -> dict[str, Var]:
    """Build `node` from other ops. Gives the value that stands for each of its outputs."""
    bound = BoundOp(node)
    assert bound.op.lower is not None
    callers = _under_way.get()
    token = _under_way.set((*callers, node.full_op))
    try:
        require(len(callers) < _MOST_NESTED, "its lowering uses the op itself")
        lower = bound.bind(bound.op.lower, leading=1, owner="its lowering")
        return _outputs(node, lower(b, *(b.var(name) if name else None for name in node.inputs)))
    except Exception as error:
        given = ", ".join(f"{x!r} {b.var(x).type or '?'}" for x in node.inputs[:12] if x)
        raise GraphrunError(
            f"{node} cannot be lowered to standard ops: {_sentence(error)} Its inputs: {given}."
        ) from error
    finally:
        _under_way.reset(token)


def _sentence(error: Exception) -> str:
    cause = cause_of(error).rstrip(".")
    if isinstance(error, TypeError) and "'Var' does not support ufuncs" in cause:
        return "a lowering builds nodes, so write b.Sin(x), not np.sin(x)."
    return cause if cause.endswith("?") else f"{cause}."


def _outputs(node: Node, result: Any) -> dict[str, Var]:
    results = result if isinstance(result, tuple | list) else (result,)
    if any(node.outputs[len(results) :]):
        raise GraphrunError(f"it has {len(node.outputs)} outputs, but the op gives {len(results)}")
    outputs = {name: var for name, var in zip(node.outputs, results, strict=False) if name}
    for var in outputs.values():
        require(isinstance(var, Var), f"its lowering returns {type(var).__name__}, not a Var")
    return outputs
