"""Turns a block's actions into instructions: sizes get registers, and buffers get lifetimes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from graphrun.compiler.lowering.arrays import Array, Opaque
from graphrun.compiler.lowering.guards import typical
from graphrun.compiler.lowering.launches import BlockBuilder, Buffer, Launch, Strided
from graphrun.compiler.program.blocks import (
    Argument,
    HoldConstant,
    Instruction,
    Kernel,
    ObjectRef,
    Operand,
    RunFailure,
    View,
)
from graphrun.errors import LimitError
from graphrun.ir.dtypes import code_of_dtype
from graphrun.ir.sizes import Size, maximum, round_up, surely_equal
from graphrun.kernels.jit import compiled
from graphrun.kernels.opcodes import HEADER_BYTES, Opcode, Register
from graphrun.ops.common import with_size

_MOST_SHARED_SCRATCH = 512 << 10
_OPCODES = {
    "+": Opcode.ADD,
    "*": Opcode.MULTIPLY,
    "//": Opcode.DIVIDE,
    "min": Opcode.LEAST,
    "max": Opcode.GREATEST,
}


class Action(NamedTuple):
    """Any action but a kernel launch. `write` emits it, once `buffers` are allocated."""

    buffers: Sequence[Buffer]
    write: Callable[[], None]


class Emitter:
    def __init__(self) -> None:
        self.guards: list[Instruction] = []
        self.body: list[Instruction] = []
        # The arrays that go to the caller, and so are not in the arena.
        self.handed_over: dict[Buffer, Array] = {}
        self._registers: dict[Size, Operand] = {}
        self._places: dict[Buffer, tuple[Operand, Operand]] = {}
        self._scratch: dict[str, Operand] = {}
        self._count = 0

    def register(self) -> str:
        self._count += 1
        return f"%{self._count}"

    def size(self, size: Any) -> Operand:
        """The operand that holds a size. It is computed among the guards, so that an overflow stops
        the block before it starts."""
        if type(size) is not Size:
            if not -1 << 63 <= int(size) < 1 << 63:
                raise LimitError("its sizes are too large to count in 64 bits.")
            return int(size)
        if isinstance(parts := size.parts, str):
            return parts
        if size not in self._registers:
            operands = self.size(parts[1]), self.size(parts[2])
            self._registers[size] = self.register()
            self.guards.append((_OPCODES[parts[0]], self._registers[size], *operands))
        return self._registers[size]

    def guard(self, opcode: Opcode, size: Any, *numbers: Operand) -> None:
        self.guards.append((opcode, size if isinstance(size, str) else self.size(size), *numbers))

    def copied(self, operand: Operand) -> Operand:
        """An operand that keeps the value which `operand` had at the start of the block."""
        if not isinstance(operand, str) or operand.startswith("%"):
            return operand
        self.guards.append((Opcode.ADD, copy := self.register(), operand, 0))
        return copy

    def assign(self, name: str, operand: Operand) -> None:
        self.body.append((Opcode.ADD, name, operand, 0))

    def request(self, request: Any, condition: Operand = 1) -> None:
        self.body.append((Opcode.REQUEST, condition, request))

    def fail(self, failure: RunFailure, condition: Operand = 1) -> None:
        """End the run with an error, unless `condition` is 0."""
        self.body.append((Opcode.FAIL, condition, failure))

    def return_outputs(self, outputs: Sequence[Array | Opaque]) -> None:
        """End the run with these outputs. Arrays must be contiguous, constant or growing caches."""
        for number, value in enumerate(outputs):
            if isinstance(value, Array) and _is_extended(value.buffer):
                self.body.append((Opcode.OUTPUT_CACHE, number, *self._cache_output(value)))
            else:
                self.body.append((Opcode.OUTPUT, number, *self._output(value)))
        self.body.append((Opcode.RETURN, len(outputs)))

    def _output(self, value: Array | Opaque) -> tuple[Operand, ...]:
        """The operands that describe an output. A Python object has only its owner."""
        if isinstance(value, Opaque) and value.buffer.recipe:
            self.request(HoldConstant(value.buffer.recipe, owner := self.register()))
            return owner, 0, 0, 0
        if isinstance(value, Opaque):
            return self.owner(value.buffer), 0, 0, 0
        place = (
            (0, value.recipe)
            if value.is_constant
            else (self.owner(value.buffer), self.address(value))
        )
        size = self.size(value.size * value.dtype.itemsize)
        return *place, size, code_of_dtype(value.dtype), *map(self.size, value.shape)

    def _cache_output(self, cache: Array) -> tuple[Operand, ...]:
        assert cache.buffer.continues
        (address, owner), (_, axis, capacity) = self._places[cache.buffer], cache.buffer.continues
        rows, shape = self.size(cache.shape[axis]), with_size(cache.shape, axis, capacity)
        return owner, address, rows, code_of_dtype(cache.dtype), *map(self.size, shape)

    def address(self, array: Strided) -> Operand:
        start = self._places[array.buffer][0]
        if surely_equal(array.offset, 0):
            return start
        offset = self.size(array.offset * array.dtype.itemsize)
        self.body.append((Opcode.ADD, address := self.register(), start, offset))
        return address

    def owner(self, buffer: Buffer) -> Operand:
        return self._places[buffer][1]

    def view(self, array: Array) -> View:
        shape = tuple(map(self.size, array.shape))
        strides = tuple([self.size(stride * array.dtype.itemsize) for stride in array.strides])
        if not isinstance(address := self.address(array), str):
            self.assign(register := self.register(), address)
            address = register
        return View(array.dtype, shape, strides, address, self.owner(array.buffer))

    def argument(self, value: Array | Opaque) -> Argument:
        """Describe a value for a request to Python. A constant needs no address."""
        if isinstance(value, Opaque):
            return value.buffer.recipe or ObjectRef(self.owner(value.buffer))
        return value.recipe if value.is_constant else self.view(value)

    def write(self, builder: BlockBuilder, taken: Iterable[Buffer]) -> None:
        """Emit the block's instructions. `taken` are the values of earlier blocks to release."""
        actions, last_uses = _needed(builder.actions)
        variants = dict.fromkeys(each.variant for each, _ in actions if type(each) is Launch)
        keys = {each: compiled(each, builder.target.cpu) for each in reversed(variants)}
        for buffer in last_uses:
            if buffer.name is not None:
                self._places[buffer] = (
                    self.copied(f"{buffer.name}.address"),
                    self.copied(f"{buffer.name}.owner"),
                )
            elif buffer.recipe is not None:
                self._places[buffer] = buffer.recipe, 0
        counted = {buffer for buffer in last_uses if buffer not in self._places}
        for buffer in taken:
            if buffer in last_uses:
                counted.add(buffer)
            else:
                self.body.append((Opcode.RELEASE, f"{buffer.name}.owner"))
            self.assign(f"{buffer.name}.owner", 0)
        shared = 0
        for needed in {each.scratch: 0 for each, _ in actions if type(each) is Launch}:
            # Each maximum gets its register at once, or a long chain of them would recurse deeply.
            self.size(shared := maximum(shared, 0 if _is_large(needed) else needed))
        with self._scratch_space(shared, builder.threads):
            for at, (action, buffers) in enumerate(actions):
                for buffer in buffers:
                    if buffer not in self._places:
                        self._extend(buffer) if _is_extended(buffer) else self._allocate(buffer)
                if type(action) is Launch:
                    own = action.scratch if _is_large(action.scratch) else 0
                    with self._scratch_space(own, builder.threads):
                        self._launch(action, keys[action.variant])
                else:
                    action.write()
                ending = (each for each in buffers if last_uses[each] == at and each in counted)
                self.body += [(Opcode.RELEASE, self.owner(buffer)) for buffer in ending]

    @contextmanager
    def _scratch_space(self, size: int, threads: int) -> Iterator[None]:
        """Give each thread `size` bytes for the launches within, unless that is 0."""
        if surely_equal(size, 0):
            yield
            return
        size, address, outer = round_up(size, HEADER_BYTES), self.register(), self._scratch
        owner = self._allocate_bytes(address, self.size(size * threads))
        self._use_scratch({"$scratch": address, "$scratch_bytes": self.size(size)})
        yield
        self.body.append((Opcode.RELEASE, owner))
        self._use_scratch(outer)

    def _use_scratch(self, registers: dict[str, Operand]) -> None:
        self._scratch = registers
        for name, operand in registers.items():
            self.assign(name, operand)

    def _extend(self, buffer: Buffer) -> None:
        """Emit the claim on a growing cache's next rows, which copies it if that fails."""
        assert buffer.continues
        array, (past, axis, capacity) = buffer.whole, buffer.continues
        place = self._places[buffer] = self.register(), self.register()
        rows = past.whole.shape[axis], past.capacity, array.shape[axis], capacity
        row = math.prod(array.shape[:axis]), array.strides[axis] * array.dtype.itemsize
        self.size(math.prod(row) * capacity)  # It must not overflow.
        start = self.copied(f"{past.name}.address")
        self.body.append((Opcode.EXTEND, *place, start, *map(self.size, (*rows, *row)), axis))

    def _allocate(self, buffer: Buffer) -> None:
        address, size = self.register(), self.size(buffer.size)
        if buffer in self.handed_over or buffer.continues:
            grows = buffer.continues[1] if buffer.continues else -1
            self._places[buffer] = address, self._allocate_output(address, size, grows)
        else:
            self._places[buffer] = address, self._allocate_bytes(address, size)
        if buffer.elements is not None:
            width = buffer.size // len(buffer.elements)
            for at, element in enumerate(buffer.elements):
                self.body.append((Opcode.ADD, place := self.register(), address, at * width))
                self.body.append((Opcode.STORE, place, self.size(element), width))

    def _allocate_bytes(self, address: str, size: Operand) -> Operand:
        """Emit an allocation, and return the operand that owns it."""
        self.body.append((Opcode.ALLOCATE, address, size))
        return address

    def _allocate_output(self, address: str, size: Operand, grows: int) -> Operand:
        self.body.append((Opcode.ALLOCATE_OUTPUT, address, size, grows))
        return address

    def _word(self, word: Strided | Register | int) -> Operand:
        if isinstance(word, Strided):
            return self.address(word)
        return f"${word.name.lower()}" if isinstance(word, Register) else self.size(word)

    def _launch(self, launch: Launch, key: str) -> None:
        words = [self._word(x) for x in launch.words]
        sources = dict.fromkeys(node.source for node in launch.nodes)
        nodes = tuple([(node.label, node.full_op) for node in sources])
        kernel = Kernel(launch.variant.function.__name__, key, nodes)
        self.body.append(
            (Opcode.LAUNCH, kernel, self.size(launch.tasks), self.size(launch.cycles), *words)
        )


def _is_large(scratch: int) -> bool:
    """Whether scratch space is held for one launch only, so that it adds nothing to a later peak.

    A block's other launches share theirs, which stays in the cache.
    """
    return typical(scratch) > _MOST_SHARED_SCRATCH


def _is_extended(buffer: Buffer) -> bool:
    """Whether it is a growing cache that has come back."""
    return buffer.continues is not None and buffer.continues[2] is not None


def _needed(actions: Sequence[Any]) -> tuple[list[tuple[Any, list[Buffer]]], dict[Buffer, int]]:
    """The actions that have an effect, each with its buffers, and each buffer's last action."""
    kept, used = [], set[Buffer]()
    for action in reversed(actions):
        if type(action) is not Launch:
            buffers = action.buffers
        elif action.output is None or action.output in used:
            buffers = [word.buffer for word in action.words if isinstance(word, Strided)]
        else:
            continue
        kept.append((action, list(dict.fromkeys(buffers))))
        used.update(buffers)
    kept.reverse()
    return kept, {buffer: at for at, (_, buffers) in enumerate(kept) for buffer in buffers}
