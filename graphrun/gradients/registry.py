"""The table of gradient rules, and the decorators that fill it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from graphrun.ir import Node
from graphrun.ir.builder import Var
from graphrun.passes.upgrade import is_upgraded

F = TypeVar("F", bound=Callable[..., Any])

# One for each input of a node. None, or a list that ends early, says that there is no rule for it.
Gradients: TypeAlias = Sequence[Var | None]


@dataclass(frozen=True, slots=True)
class GradientRule:
    function: Callable[..., Var | Gradients]
    broadcasts: bool
    all_outputs: bool
    until: int


_RULES: dict[str, GradientRule] = {}


def rule(
    *ops: str, broadcasts: bool = False, all_outputs: bool = False, until: int = sys.maxsize
) -> Callable[[F], F]:
    """Register `function(b, g, y, *inputs, **attributes)`, which gives each input's gradient.

    `y` is the node's output and `g` its gradient; with `all_outputs`, both are lists. With
    `broadcasts`, each gradient has the shape of `y`, and is then summed to that of its input.
    A rule builds all that it can: what is not wanted is pruned. It sees only upgraded nodes,
    and none from the opset `until` on.
    """

    def register(function: F) -> F:
        _RULES.update(dict.fromkeys(ops, GradientRule(function, broadcasts, all_outputs, until)))
        return function

    return register


def find_rule(node: Node) -> GradientRule | None:
    found = _RULES.get(node.full_op)
    return found if found and is_upgraded(node) and node.opset < found.until else None


def ops_with_rules() -> list[str]:
    return sorted(_RULES)
