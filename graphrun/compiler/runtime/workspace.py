"""A program linked for one run at a time. Threads that share a model each borrow their own."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphrun.compiler.memory import Arena, address_of
from graphrun.compiler.program.blocks import (
    Block,
    Fallback,
    Instruction,
    Kernel,
    Operand,
    Placement,
    Position,
    Trap,
)
from graphrun.compiler.program.weights import Recipe, WeightStore
from graphrun.compiler.runtime.registers import Registers, ValueSlot
from graphrun.compiler.runtime.requests import Handler, RequestHandlers
from graphrun.ir import Node, Value
from graphrun.ir.timing import Timing
from graphrun.kernels import loader
from graphrun.kernels.opcodes import HEADER_BYTES, LENGTH_SHIFT, MachineRequest, Opcode, Register
from graphrun.kernels.workers import Workers
from graphrun.limits import check_deadline, may_be_stopped, memory_left, reserve

# Given a position and how many of its blocks a workspace has linked, returns the next one.
BlockSource = Callable[[int, int, Registers], Block]

# Python sees Ctrl-C and deadlines at the first launch after about a hundredth of a second.
_CYCLES_BETWEEN_PAUSES, _ENDLESS = 30_000_000, 1 << 62
_NEXT, _REQUEST, _DETAIL, _FUEL, _ALLOWANCE, _GAP_COUNT, _GAPS = map(int, list(Register)[:7])


class _LinkBlock(NamedTuple):
    """A request for another block, since the guards of all that are linked have failed."""

    position: int


class _LoadConstants(NamedTuple):
    """A request to put constants' addresses in their registers, and then clear `pending`."""

    registers: dict[Recipe, int]
    pending: int


class Workspace:
    """The registers, the arena and the linked code that one run works on.

    A `GraphrunError` leaves it sound. Any other exception, such as Ctrl-C, can strike in the middle
    of an update, so its owner must then drop it. It holds no reference cycle, not even a bound
    method of its own, so that a dropped model's memory is freed at once.
    """

    def __init__(self, inputs: Sequence[str], weights: WeightStore) -> None:
        self._weights = weights
        self._registers = registers = Registers()
        self._python, self._arena = RequestHandlers(registers, weights), Arena()
        self._inputs = [
            (name, ValueSlot(registers, name), registers.new_owner()) for name in inputs
        ]
        self._code, self._arguments = array("q"), array("q", [0])
        # For each position, the register that holds where to go, and the number of its blocks.
        self._entries: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._kernels: dict[int, Kernel] = {}
        # Both by a request's number. A program's request gets its handler when it is first made.
        self._requests: list[Any] = list(MachineRequest)
        self._handlers: dict[int, Handler] = {}
        self._fuel, self._start = 0, self._entry(0)

    def run(
        self,
        feeds: Mapping[str, Value],
        workers: Workers,
        blocks: BlockSource,
        timings: list[Timing] | None,
    ) -> list[Value]:
        """Run the machine and serve its requests in turn, until one gives the outputs."""
        words, code, python = self._registers.words, self._code, self._python
        is_watched = may_be_stopped() or threading.current_thread() is threading.main_thread()
        self._fuel = (
            0 if timings is not None else _CYCLES_BETWEEN_PAUSES if is_watched else _ENDLESS
        )
        words[_NEXT], words[_FUEL] = words[self._start], self._fuel
        words[Register.TRAPPED] = words[Register.CAUSE] = 0
        words[_GAP_COUNT], words[_ALLOWANCE] = self._arena.clear(), min(memory_left(), _ENDLESS)
        python.feeds, python.has_workers = feeds.values(), False
        try:
            for name, slot, owner in self._inputs:
                slot.put(feeds[name], owner, may_grow=True)
            while True:
                run = workers.run if python.has_workers else workers.run_alone
                if timings is None:
                    run(words.buffer_info()[0], code.buffer_info()[0])
                    handler = self._handlers.get(words[_REQUEST])
                    outputs = handler() if handler else self._serve(blocks)
                else:
                    outputs = self._timed_turn(run, blocks, timings)
                if outputs is not None:
                    return outputs
        finally:
            python.feeds = ()
            self._registers.objects.clear()

    def _timed_turn(
        self, run: Callable[[int, int], None], blocks: BlockSource, timings: list[Timing]
    ) -> list[Value] | None:
        """Run to the next request and serve it, timing the kernel or the NumPy step."""
        words, began = self._registers.words, time.perf_counter()
        run(words.buffer_info()[0], self._code.buffer_info()[0])
        request, paused = self._requests[words[_REQUEST]], time.perf_counter()
        if request is MachineRequest.PAUSE and (kernel := self._kernels.get(words[_DETAIL])):
            nodes = tuple(_named_node(label, op) for label, op in kernel.nodes)
            timings.append(Timing(nodes, kernel.name, began, paused - began))
        handler = self._handlers.get(words[_REQUEST])
        outputs = handler() if handler else self._serve(blocks)
        seconds = time.perf_counter() - paused
        if isinstance(request, Fallback):
            timings.append(Timing((request.node,), "numpy", paused, seconds, request.reason))
        elif isinstance(request, Trap):
            reason = "its kernel met values that only NumPy handles"
            timings.append(Timing(request.nodes, "numpy", paused, seconds, reason))
        return outputs

    def _serve(self, blocks: BlockSource) -> list[Value] | None:
        """Serve a request that has no handler: the workspace's own, or one that is new."""
        words = self._registers.words
        match request := self._requests[number := words[_REQUEST]]:
            case MachineRequest.WAKE:
                self._python.has_workers = True
            case MachineRequest.PAUSE:
                check_deadline()
                words[_FUEL] = self._fuel
            case MachineRequest.DROP:
                del self._registers.objects[words[_DETAIL]]
            case MachineRequest.GROW:
                self._grow_arena()
            case _LinkBlock(position):
                count = self._counts.get(position, 0)
                self._link(blocks(position, count, self._registers))
                self._counts[position], words[_NEXT] = count + 1, words[self._entries[position]]
            case _LoadConstants():
                self._load_constants(request)
            case _:
                self._handlers[number] = self._python.handler(request)
                return self._handlers[number]()
        return None

    def _grow_arena(self) -> None:
        """Make room for the allocation that failed, or raise if it is over the memory limit."""
        words, left = self._registers.words, memory_left()
        size = words[_DETAIL]
        if size + 2 * HEADER_BYTES > words[_ALLOWANCE]:
            reserve([left - words[_ALLOWANCE] + size + 2 * HEADER_BYTES])
            words[_ALLOWANCE] = size + 2 * HEADER_BYTES
            return
        self._arena.grow(size, left, words[_GAP_COUNT])
        words[_GAP_COUNT] += 1
        words[_GAPS] = self._arena.gaps.buffer_info()[0]

    def _entry(self, position: int) -> int:
        """Return the register that points at a position's code. At first, that asks for a block."""
        if position not in self._entries:
            request = self._request(_LinkBlock(position))
            self._entries[position] = self._registers.new(len(self._code))
            self._append(Opcode.REQUEST, [self._registers.number(1), request])
        return self._entries[position]

    def _link(self, block: Block) -> None:
        """Put a block first at its position. Its constants are made once its guards hold."""
        registers, words = self._registers, self._registers.words
        entry, constants = self._entries[block.position], _LoadConstants({}, registers.new(1))
        guards, body = (list(self._resolved(part, constants.registers)) for part in block[1:])
        start = len(self._code)
        self._append(Opcode.OTHERWISE, [registers.number(words[entry])])
        for opcode, numbers, _ in guards:
            self._append(opcode, numbers)
        self._append(Opcode.REQUEST, [constants.pending, self._request(constants)])
        for opcode, numbers, first in body:
            if opcode == Opcode.LAUNCH:
                self._kernels[len(self._code)] = first
                self._arguments.extend([0] * (len(numbers) - len(self._arguments)))
            self._append(opcode, numbers)
        self._arena.make_room(sum(each[0] in (Opcode.ALLOCATE, Opcode.RETAIN) for each in body))
        words[_GAPS] = self._arena.gaps.buffer_info()[0]
        words[Register.ARGUMENTS], words[entry] = self._arguments.buffer_info()[0], start

    def _load_constants(self, request: _LoadConstants) -> None:
        try:
            for recipe, number in request.registers.items():
                check_deadline()
                self._registers.words[number] = address_of(self._weights.kept(recipe))
        finally:
            self._weights.forget_recent()
        self._registers.words[request.pending] = 0

    def _append(self, opcode: int, numbers: Sequence[int]) -> None:
        self._code.extend([opcode | 1 + len(numbers) << LENGTH_SHIFT, *numbers])

    def _resolved(
        self, instructions: Iterable[Instruction], constants: dict[Recipe, int]
    ) -> Iterable[tuple[int, list[int], Operand]]:
        """Yield each instruction's opcode, its operands' registers, and its first operand."""
        number = self._registers.number
        for opcode, *operands in instructions:
            numbers = [
                number(each) if type(each) in (int, str) else self._register_of(each, constants)
                for each in operands
            ]
            yield opcode, numbers, operands[0]

    def _register_of(self, operand: Operand, constants: dict[Recipe, int]) -> int:
        """Return the register that stands for an operand that is no number and no name."""
        registers = self._registers
        if isinstance(operand, Recipe):
            return constants.setdefault(operand, registers.new(0))
        if isinstance(operand, Kernel):
            return registers.number(loader.address(operand.key) or 0)
        if isinstance(operand, Position):
            return self._entry(operand.step)
        if isinstance(operand, Placement):
            return registers.number(registers.code(operand))
        return self._request(operand)

    def _request(self, request: Any) -> int:
        """Give a request a number, and return the register that holds it."""
        self._requests.append(request)
        return self._registers.number(len(self._requests) - 1)


def _named_node(label: str, op: str) -> Node:
    """Return a node with only a label and an op, which is all that a stored program keeps."""
    domain, _, name = op.rpartition(".")
    return Node(name, (), (), domain=domain, name=label)
