"""Find and call an op's decomposition. For an op outside the standard, that is its lowering."""

from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from graphrun.errors import GraphrunError, cause_of, require
from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.ir.schemas import is_standard_op
from graphrun.ops.binding import BoundOp
from graphrun.ops.registry import find_op

_active_lowerings: ContextVar[tuple[str, ...]] = ContextVar("lowerings", default=())
_MOST_NESTED = 16


def find_decomposition(node: Node) -> Callable[..., Any] | None:
    definition = find_op(node)
    if definition is None:
        return None
    if definition.decomposition is None:  # Few runs need these, so they are imported late.
        kind = "standard" if is_standard_op(node.domain, node.op) else "microsoft"
        import_module(f"graphrun.ops.decompositions.{kind}")
    return definition.decomposition


def has_lowering(node: Node) -> bool:
    """Whether the node's op is not the standard's, but can be built from those."""
    return not is_standard_op(node.domain, node.op) and find_decomposition(node) is not None


def apply_lowering(b: Builder, node: Node) -> dict[str, Var]:
    """Build `node` by its decomposition. Gives the value that stands for each of its outputs."""
    bound, decomposition = BoundOp(node), find_decomposition(node)
    assert decomposition is not None
    callers = _active_lowerings.get()
    token = _active_lowerings.set((*callers, node.full_op))
    try:
        require(len(callers) < _MOST_NESTED, "its lowering uses the op itself")
        inputs = [b.var(name) if name else None for name in node.inputs]
        if all(x is None or x.dtype is not None for x in inputs):
            bound.check_dtypes(tuple(None if x is None else x.dtype for x in inputs))
        lower = bound.bind(decomposition, leading=1, owner="its lowering")
        return _outputs(node, lower(b, *inputs))
    except Exception as error:
        given = ", ".join(f"{x!r} {b.var(x).type or '?'}" for x in node.inputs[:12] if x)
        simpler = "standard" if has_lowering(node) else "simpler"
        raise GraphrunError(
            f"{node} cannot be lowered to {simpler} ops: {_sentence(error)} Its inputs: {given}."
        ) from error
    finally:
        _active_lowerings.reset(token)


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
