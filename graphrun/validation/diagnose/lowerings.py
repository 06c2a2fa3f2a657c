"""Tell a custom op whose function and lowering disagree from a fault of a runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphrun.errors import tolerating_failure
from graphrun.interpreter import Visit
from graphrun.ir import Graph, Node, Value
from graphrun.passes.lower import lowered
from graphrun.validation.case import Case
from graphrun.validation.references.deploy import is_custom, type_of
from graphrun.validation.report.results import Finding

SIDES = ("the function", "the lowering")
REMEDY = (
    "Make the op's function and its lowering agree: graphrun runs the one, and exports the other."
)


def lowering_outputs(case: Case) -> list[Value] | None:
    """What the numpy engine makes of the case once its custom ops are lowered."""
    with tolerating_failure():
        return replace(case, graph=lowered(case.graph, is_custom)).run()
    return None


def lowering_finding(node: Node, sample: int) -> Finding:
    """The finding for a custom op whose function and lowering disagree."""
    message = f"The function and the lowering of {node} disagree."
    return Finding("node", message, [], remedy=REMEDY, sides=SIDES, sample=sample)


def mistyped_op(case: Case) -> tuple[Node, Finding] | None:
    """The first custom op that gives another dtype than its lowering, which fails a later node."""
    found: list[tuple[Node, Finding]] = []

    def visitor(visit: Visit) -> Sequence[Value]:
        node, outputs = visit.node, visit.outputs()
        if found or not is_custom(node):
            return outputs
        feeds = {name: visit.scope[name] for name in node.reads}
        types = {name: kind for name in feeds if (kind := type_of(feeds[name]))}
        ours = {name: y for name, y in zip(node.outputs, outputs, strict=True) if name}
        alone = Case(Graph((node,), node.reads, tuple(ours), {}, types), feeds)
        for (name, y), other in zip(ours.items(), lowering_outputs(alone) or (), strict=False):
            if isinstance(y, np.ndarray) and y.dtype != getattr(other, "dtype", y.dtype):
                finding = lowering_finding(node, case.sample)
                finding.details.append(
                    f"{name!r} is {y.dtype} in {SIDES[0]}, but {other.dtype} in {SIDES[1]}."
                )
                found.append((node, finding))
        return outputs

    with tolerating_failure():
        case.run(visitor)
    return found[0] if found else None
