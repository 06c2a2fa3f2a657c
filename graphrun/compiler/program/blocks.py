"""What a program is made of. It holds no closure and no address.

A program is a set of blocks. Each starts at a position in the graph's schedule, and runs to where
the next sizes come from data: an `If`, a loop's head, or a node that runs in NumPy. It begins with
guards. If one fails, the next block for that position is tried, and in the end a new one is made.

A value that passes from block to block has three registers: `NAME.placement`, `NAME.address` and
`NAME.owner`. Symbols are registers too: `NAME:2` is the size of an axis, and `NAME[2]` an element.
A block's own registers are `%1`, `%2` and so on.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphrun.compiler.program.weights import Recipe
from graphrun.ir import Node
from graphrun.ir.dtypes import DType
from graphrun.ir.sizes import Expression

# A number, a register's name, or one of the classes below, which stands for its address or number.
# A recipe stands for the address of its result.
Operand: TypeAlias = Any
# An opcode and its operands. See `kernels/opcodes.py`.
Instruction: TypeAlias = tuple[Operand, ...]


class Kernel(NamedTuple):
    """The kernel of a launch. `nodes` has the label and the op of each node that it computes."""

    name: str
    key: str
    nodes: tuple[tuple[str, str], ...]


class Position(NamedTuple):
    """A jump's target: the step at which a block starts."""

    step: int


class Block(NamedTuple):
    """Straight-line code from one position. `guards` check and compute sizes, then `body` runs.

    Once a block that `is_sticky` has run, it is tried before the others of its position.
    """

    position: int
    guards: tuple[Instruction, ...]
    body: tuple[Instruction, ...]
    is_sticky: bool = False


class InMemory(NamedTuple):
    """A tensor at its address. If it `grows` along an axis, there may be room after its end."""

    dtype: DType
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    grows: int | None = None

    @classmethod
    def dense(
        cls, dtype: DType, shape: Sequence[Expression], room: tuple[int, Expression] | None = None
    ) -> "InMemory":
        """Lay a tensor out in C order. `room` is its growing axis, and that axis's capacity."""
        grows, capacity = room or (None, "")
        strides: list[Expression] = [1]
        for axis in reversed(range(len(shape))):
            strides.insert(0, ("*", strides[0], capacity if axis == grows else shape[axis]))
        return cls(dtype, tuple(shape), tuple(strides[1:]), grows)

    @classmethod
    def of_input(cls, name: str, dtype: DType, rank: int, grows: int | None = None) -> "InMemory":
        """Lay out a library's input. One that `grows` is dense too if its `NAME:room` is 0."""
        shape = [f"{name}:{axis}" for axis in range(rank)]
        room = None if grows is None else (grows, ("max", shape[grows], f"{name}:room"))
        return cls.dense(dtype, shape, room)


class InRegisters(NamedTuple):
    """A few integers that follow from symbols, such as a shape."""

    dtype: DType
    shape: tuple[int, ...]
    elements: tuple[Expression, ...]


class InWeights(NamedTuple):
    """A constant. `view` is its dtype, shape, strides and offset, if it is a plain tensor."""

    recipe: Recipe
    view: tuple[DType, tuple[int, ...], tuple[int, ...], int] | None


class InPython(NamedTuple):
    """A value that kernels cannot hold, such as strings or a sequence, found by its owner."""


Placement: TypeAlias = InMemory | InRegisters | InWeights | InPython


class View(NamedTuple):
    """A tensor in the machine's memory, as an argument for Python. The strides count bytes."""

    dtype: DType
    shape: tuple[Operand, ...]
    strides: tuple[Operand, ...]
    address: Operand
    owner: Operand


class ObjectRef(NamedTuple):
    """A Python object that the run holds, as an argument."""

    owner: Operand


Argument: TypeAlias = View | ObjectRef | Recipe | None


class HoldConstant(NamedTuple):
    """A request to make a constant one of the run's objects, and to put its key in `owner`."""

    recipe: Recipe
    owner: str


class Fallback(NamedTuple):
    """A request to run a node in NumPy, or `function` in its place.

    The arguments are what the node reads, by name, and the results its outputs that are needed.
    `within` names the nodes around it. A random node also needs the `passes` that loops are in.
    """

    node: Node
    reason: str
    within: tuple[str, ...]
    arguments: Mapping[str, Argument]
    results: tuple[str, ...]
    passes: tuple[Operand, ...] = ()
    function: Callable[..., Any] | None = None


class RunFailure(NamedTuple):
    """An error that ends the run. `kernels/opcodes.py` has the marks that `message` may hold."""

    message: str
    numbers: tuple[Operand, ...] = ()
