"""The table of layers, and the builder that runs them.

What passes between layers is a tensor or a table, which is a list of either. Tables are resolved
here, so the graph holds only tensors.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from graphrun.errors import require
from graphrun.importers.converter import Converter, rank_of
from graphrun.importers.source import SourceNode
from graphrun.importers.table import OpTable
from graphrun.ir import Type
from graphrun.ir.builder import Var

Activity: TypeAlias = "Var | list[Any]"
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Used as a decorator, it adds a container or any other layer that takes a tensor or a table.
TABLE = OpTable("BigDL")
TENSOR_LAYERS: set[str] = set()
TABLE_LAYERS: set[str] = set()


def layer(*ops: str) -> Callable[[_Function], _Function]:
    """Adds a layer that takes one tensor."""
    TENSOR_LAYERS.update(ops)
    return TABLE(*ops)


def table_layer(*ops: str) -> Callable[[_Function], _Function]:
    """Adds a layer that takes a table. Its function gets the items as arguments."""
    TABLE_LAYERS.update(ops)
    return TABLE(*ops)


class Network(Converter):
    def __init__(self, inputs: Mapping[str, Type | None]) -> None:
        super().__init__(TABLE, inputs)
        self.results: dict[str, Activity] = {}

    def forward(self, node: SourceNode, x: Activity) -> Any:
        is_table = isinstance(x, list)
        require(
            node.op not in (TENSOR_LAYERS if is_table else TABLE_LAYERS),
            f"{node} cannot take {'a table' if is_table else 'one tensor'}. "
            "Check the number of inputs: input_0, input_1 and so on.",
        )
        is_part = self.prefix == f"{node.name}/"
        y = self.apply(node, *(x if isinstance(x, list) and node.op in TABLE_LAYERS else [x]))
        self.results[node.name] = y
        return y if is_part else self.named(y, node.name)


def leaves(x: Activity) -> list[Var]:
    return [leaf for item in x for leaf in leaves(item)] if isinstance(x, list) else [x]


def element_count(shape: Sequence[object] | None) -> int | None:
    """The number of elements, if it is fixed."""
    fixed = [size for size in shape or () if isinstance(size, int)]
    return math.prod(fixed) if shape is not None and len(fixed) == len(shape) else None


def axis_of(x: Var, dimension: int, sample_rank: int = -1) -> int:
    """An axis from 0. BigDL counts from 1 or back from -1, and may skip a batch axis."""
    rank = rank_of(x)
    axis = rank + dimension if dimension < 0 else dimension - 1 + (0 < sample_rank == rank - 1)
    require(0 <= axis < rank, f"its input has no dimension {dimension}")
    return axis
