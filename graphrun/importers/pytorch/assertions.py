"""Which of a graph's runtime assertions can fail.

The export asserts the range of each size that comes from data. Most of those only restate what the
op that made the size guarantees, and would cost nodes for nothing.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from graphrun.importers.pytorch import schema
from graphrun.importers.pytorch.calls import leaves, op_name, value_of

CHECK_ERRORS = "aten._linalg_check_errors"
ASSERTIONS = ("aten._assert_scalar", "aten._assert_async", CHECK_ERRORS)
# An assertion's nodes are named after its condition, since any runtime's error names the node.
ASSERTION_PREFIX = "assert "
# PyTorch's upper bound for a size that has none.
_UNBOUNDED = (1 << 63) - 2
# A size of their result counts some of the elements of their input or mask.
_SELECTIONS = (
    *("aten.nonzero", "aten.nonzero_numpy", "aten.argwhere", "aten.where", "aten.masked_select"),
    *("aten.index", "aten._unique", "aten._unique2", "aten.unique_consecutive"),
)
_SIGNS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "eq": "==", "ne": "!="}


class AssertionReader:
    """Follows an assertion's condition back through one graph."""

    def __init__(
        self, graph: schema.ExportedGraph, ranges: Mapping[str, schema.RangeConstraint]
    ) -> None:
        self._graph, self._ranges = graph, ranges
        self._producers = {x.name: node for node in graph.nodes for x in _values(node.outputs)}

    def can_fail(self, assertion: schema.ExportedNode) -> bool:
        condition, *_ = *_operands(assertion), None
        match self._source(condition):
            case "operator.ge", [size, int(least)] if self._source(size)[0] == "aten.sym_size":
                return least > 0
            case "operator.le", [size, int(most)]:
                return most < self._most(size)
        return condition is not True

    def described(self, assertion: schema.ExportedNode) -> str:
        """What is asserted, in the graph's names, or else in the author's message."""
        condition, message, *_ = *_operands(assertion), None, None
        if op_name(assertion.target) == "aten._assert_async" and isinstance(message, str):
            return message[:200]
        if op_name(assertion.target) == CHECK_ERRORS:
            return f"{str(message)[:200]} succeeds"
        op, operands = self._source(condition)
        if sign := _SIGNS.get(op.removeprefix("operator.")):
            return f" {sign} ".join(map(self._spelled, operands))
        # Not the rest of the message, which may hold the author's paths.
        formula = re.search(r"for expression (.{1,200}) on node", str(message))
        return formula[1] if formula else self._spelled(condition)

    def _spelled(self, value: Any) -> str:
        match self._source(value):
            case "aten.sym_size", [schema.Named(name), axis]:
                return f"{name}.shape[{axis}]"
        return str(getattr(value, "name", value))

    def _source(self, value: Any) -> tuple[str, list[Any]]:
        """The op that made a value, and its arguments."""
        node = self._producers.get(value.name) if isinstance(value, schema.Named) else None
        return (op_name(node.target), _operands(node)) if node else ("", [])

    def _most(self, size: Any) -> float:
        """The largest value that a size can have."""
        op, operands = self._source(size)
        if op != "aten.sym_size" or not operands:
            return _UNBOUNDED
        op, operands = self._source(operands[0])
        names = (x.name for x in leaves(operands) if isinstance(x, schema.Named))
        metas = [x for x in map(self._graph.tensor_values.get, names) if x]
        if op == "aten.index":
            metas = [x for x in metas[1:] if x.dtype.kind in "bu"]
        if op not in _SELECTIONS or not metas or (op == "aten.index" and len(metas) > 1):
            return _UNBOUNDED
        # A mask is broadcast against its tensor.
        rank = max(len(x.sizes) for x in metas)
        shapes = ([1] * (rank - len(x.sizes)) + [*map(self._high, x.sizes)] for x in metas)
        return min(math.prod(map(max, zip(*shapes, strict=True))), _UNBOUNDED)

    def _high(self, size: schema.SymInt) -> int:
        high = size.as_int if size.as_expr is None else None
        if isinstance(size.dim, str):
            high = self._ranges.get(size.dim, schema.RangeConstraint()).max_val
        return _UNBOUNDED if high is None else high


def _operands(node: schema.ExportedNode) -> list[Any]:
    return [value_of(x.arg, schema.Named) for x in node.inputs]


def _values(arguments: list[schema.Argument]) -> list[schema.Named]:
    items = leaves([value_of(x, schema.Named) for x in arguments])
    return [x for x in items if isinstance(x, schema.Named)]
