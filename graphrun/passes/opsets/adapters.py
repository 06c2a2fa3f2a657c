"""What the adapters between two versions of an op share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from graphrun.errors import GraphrunError, require
from graphrun.ir import Node, Tensor
from graphrun.ir.builder import Builder, Var
from graphrun.ir.schemas import attribute_defaults, formal_at, schema_of
from graphrun.rewrite import changed

Adapted: TypeAlias = Node | Var | Sequence[Var]
# Gets a node at one version. Gives the node for the other version, or values that stand for its
# outputs, or raises a GraphrunError that says what stands in the way.
Adapter: TypeAlias = Callable[[Builder, Node], Adapted]

REDUCTIONS = " ".join(
    f"Reduce{name}"
    for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
GRID_SAMPLE_MODES = {"bilinear": "linear", "bicubic": "cubic", "nearest": "nearest"}


class Adapters(dict[tuple[str, int], Adapter]):
    """A table of adapters, keyed by the op and the version that brought the change."""

    def at(self, **ops_by_version: str) -> Callable[[Adapter], Adapter]:
        """Decorate an adapter, as in `at(v13="Squeeze Unsqueeze")`."""

        def register(adapter: Adapter) -> Adapter:
            for version, ops in ops_by_version.items():
                self.update({(op, int(version[1:])): adapter for op in ops.split()})
            return adapter

        return register


def input_at(b: Builder, node: Node, at: int) -> Var | None:
    return b.var(node.inputs[at]) if any(node.inputs[at : at + 1]) else None


def first_input(b: Builder, node: Node) -> Var:
    return b.var(node.inputs[0])


def attribute(node: Node, name: str) -> Any:
    """The node's own value, or the default."""
    return node.attributes.get(name, attribute_defaults(node.domain, node.op, node.opset).get(name))


def constant_of(x: Var, what: str) -> Tensor:
    if x.constant is None:
        raise GraphrunError(f"its {what} must then be constant, and {x.name!r} is not")
    return x.constant


def adapted(b: Builder, node: Node, steps: Iterable[tuple[int, Adapter | None]]) -> Adapted:
    """Convert `node` to each of these opsets in turn, until other nodes replace it."""
    for opset, adapter in steps:
        result = adapter(b, node) if adapter else node
        if not isinstance(result, Node):
            return result
        node = _fitted(result, opset)
    return node


def _fitted(node: Node, opset: int) -> Node:
    """`node` at the neighbouring version of its op, if it uses nothing that this lacks."""
    old, new = (schema_of(node.domain, node.op, at) for at in (node.opset, opset))
    before, after = (attribute_defaults(node.domain, node.op, at) for at in (node.opset, opset))
    updates: dict[str, Any] = {"consumed_inputs": None}  # A hint about memory, in opset 1.
    for name, default in before.items():
        value = node.attributes.get(name, default)
        if name in after:
            if default != after[name]:
                updates[name] = value
        elif name not in updates:
            is_idle = value is default or (
                isinstance(value, int | float | str) and value == default
            )
            require(is_idle, f"opset {opset} lacks its attribute {name!r}")
            updates[name] = None
    inputs, outputs = _trimmed(node.inputs), _trimmed(node.outputs)
    for names, most, kind in (
        (inputs, new.max_input, "inputs"),
        (outputs, new.max_output, "outputs"),
    ):
        if len(names) > most:
            last = formal_at(getattr(old, kind), len(names) - 1)
            raise GraphrunError(f"opset {opset} lacks its {last.name}")
    require(len(inputs) >= new.min_input, f"opset {opset} needs {new.min_input} inputs")
    return replace(changed(node, **updates), inputs=inputs, outputs=outputs, opset=opset)


def _trimmed(names: tuple[str, ...]) -> tuple[str, ...]:
    while names and not names[-1]:
        names = names[:-1]
    return names
