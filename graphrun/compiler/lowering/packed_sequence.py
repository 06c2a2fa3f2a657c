"""A sequence of tensors as machine code holds it: a buffer of elements, and a table of items."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphrun.compiler.lowering.arrays import Array, Opaque, constant
from graphrun.compiler.lowering.guards import is_fixed
from graphrun.compiler.lowering.launches import Buffer, launch
from graphrun.compiler.lowering.strides import Ints
from graphrun.compiler.program.weights import Recipe
from graphrun.errors import require
from graphrun.ir.sizes import maximum
from graphrun.kernels.language import INT
from graphrun.kernels.sequences import RANK, SHAPE
from graphrun.ops.common import normal_axis
from graphrun.ops.size_arithmetic import MOST_OPERATIONS

# The shapes that a sequence's items may have: one for each rank, with None for a size that varies.
ItemShapes = tuple[tuple[int | None, ...], ...]


class Counts(NamedTuple):
    """What varies about a sequence.

    Its `length` items have the table's rows from `first` on, and it may write to all that table's
    `rows`. It may write to the data from `used` up to `room`. Its items have `held` elements.
    """

    first: int = 0
    length: int = 0
    rows: int = 0
    used: int = 0
    room: int = 0
    held: int = 0


class PackedSequence(NamedTuple):
    """A sequence as the four values that pass from step to step.

    `data` has the items' elements, and `table` says where each lies. Both are only the first
    element of their buffers, so that a block serves any capacity. `numbers` are the `Counts`, and
    `marker` is a constant with the items' `shapes`, which is None for an empty optional.
    """

    data: Array
    table: Array
    numbers: Array
    marker: Opaque

    @classmethod
    def of(
        cls, data: Array, table: Array, counts: Counts, shapes: ItemShapes | None
    ) -> "PackedSequence":
        marker = Opaque(Buffer(0, Recipe(tuple, ((shapes,),))))
        numbers = constant(counts, INT)
        # Reading them from memory again cuts short the formulas that many steps build up.
        is_heavy = any(getattr(x, "weight", 0) > MOST_OPERATIONS for x in counts)
        return cls(
            data.view((), ()), table.view((), ()), numbers.copy() if is_heavy else numbers, marker
        )

    @property
    def is_absent(self) -> bool:
        return self._marked is None

    @property
    def shapes(self) -> ItemShapes:
        require(not self.is_absent, "its input is an empty optional, and not a sequence")
        return self._marked

    @property
    def _marked(self) -> Any:
        assert self.marker.buffer.recipe
        return self.marker.buffer.recipe.arguments[0][0]

    @property
    def counts(self) -> Counts:
        numbers = self.numbers.elements.tolist() if self.shapes else ()
        return Counts(*(maximum(number, 0) for number in numbers))

    @property
    def width(self) -> int:
        return table_width(self.shapes)

    def rows(self, start: int, count: int) -> Array:
        """Some rows of the table."""
        return self.table.view((count, self.width), (self.width, 1), start * self.width)

    def launch(self, kernel: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Run a kernel once on the table."""
        first, count, *_ = self.counts
        options = {"cycles": count, "may_trap": True, **options}
        launch(
            kernel,
            [self.rows(first, 1)],
            count,
            self.width,
            *arguments,
            size=(1, 1),
            block=(1, 1),
            **options,
        )

    def shape_in(self, row: Array, joined: int | None = None) -> Ints:
        """The shape in a row of the table that an earlier block has written, for one item or for
        all `joined` along an axis."""
        require(self.shapes, "its sequence is empty")
        words, (*others, last) = row.elements, self.shapes
        shape = list(next((each for each in others if words[RANK] == len(each)), last))
        if joined is not None:
            shape[normal_axis(joined, len(shape))] = None
        return tuple(
            [maximum(words[SHAPE + at], 0) if n is None else n for at, n in enumerate(shape)]
        )


def with_shapes(shapes: ItemShapes, *new: Sequence[int | None]) -> ItemShapes:
    """Generalize the shapes of a sequence's items, so that they cover some more."""
    by_rank = {len(shape): shape for shape in shapes}
    for shape in new:
        pairs = zip(by_rank.get(len(shape), shape), shape, strict=True)
        by_rank[len(shape)] = tuple([a if is_fixed(a, b) and a == b else None for a, b in pairs])
    return tuple([by_rank[rank] for rank in sorted(by_rank)])


def table_width(shapes: ItemShapes) -> int:
    return SHAPE + max(map(len, shapes), default=0)
