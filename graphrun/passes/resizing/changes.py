"""An axis of an input that had a fixed size, and gets another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from graphrun.ir import Dim, Graph, TensorType
from graphrun.ops.common import with_size


class AxisChange(NamedTuple):
    """An input axis that gets a new size. If `is_batch`, its samples must stay independent."""

    input: str
    axis: int
    old: int
    new: Dim
    is_batch: bool

    @property
    def symbol(self) -> str:
        """One name for all axes that change alike."""
        return f"{self.new}_was_{self.old}"


def with_sizes(graph: Graph, sizes: Mapping[AxisChange, Dim]) -> Graph:
    """`graph`, with these sizes declared for the axes that change."""
    types = dict(graph.types)
    for change, size in sizes.items():
        kind = types[change.input]
        assert isinstance(kind, TensorType) and kind.shape
        types[change.input] = replace(kind, shape=with_size(kind.shape, change.axis, size))
    return replace(graph, types=types)
