"""A program linked for one run at a time. Threads that share a model each borrow their own."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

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
from graphrun.kernels.opcodes import HEADER_BYTES, LENGTH_SHIFT, Opcode, Register, Request
from graphrun.kernels.workers import Workers
from graphrun.limits import check_deadline, may_be_stopped, memory_left, reserve

# Gives a block for a position that this workspace has not linked, given how many it has.
Supplier = Callable[[int, int, Registers], Block]

# Python sees Ctrl-C and deadlines at the first launch after about a hundredth of a second.
_CYCLES_BETWEEN_PAUSES, _ENDLESS = 30_000_000, 1 << 62
_NEXT, _REQUEST, _DETAIL, _FAULT, _FUEL, _ALLOWANCE, _GAP_COUNT, _GAPS = map(
    int, list(Register)[:8]
)


class Workspace:
    def __init__(self, inputs: Sequence[str], weights: WeightStore, supply: Supplier) -> None:
        self._weights, self._supply = weights, supply
        self._registers = registers = Registers()
        self._host, self._arena = RequestHandlers(registers, weights), Arena()
        self._inputs = [
            (name, ValueSlot(registers, name), registers.new_owner()) for name in inputs
        ]
        self._code, self._arguments = array("q"), array("q", [0])
        # For each position, the register that holds where to go, and the blocks that it has.
        self._entries: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._kernels: dict[int, Kernel] = {}
        self._requests: list[Any] = list(Request)
        self._servers: list[Handler] = [self._pause, self._grow, self._drop, self._wake]
        self._fuel, self._start = 0, self._entry(0)

    @property
    def size(self) -> int:
        """In words."""
        return len(self._code)

    def run(
        self, feeds: Mapping[str, Value], workers: Workers, timings: list[Timing] | None
    ) -> list[Value]:
        words, code, host, servers = self._registers.words, self._code, self._host, self._servers
        is_watched = may_be_stopped() or threading.current_thread() is threading.main_thread()
        self._fuel = (
            0 if timings is not None else _CYCLES_BETWEEN_PAUSES if is_watched else _ENDLESS
        )
        words[_NEXT], words[_FAULT], words[_FUEL] = words[self._start], 0, self._fuel
        words[_GAP_COUNT], words[_ALLOWANCE] = self._arena.clear(), min(memory_left(), _ENDLESS)
        host.feeds, host.has_workers = feeds.values(), False
        try:
            for name, slot, owner in self._inputs:
                slot.put(feeds[name], owner, may_grow=True)
            while True:
                run = workers.run if host.has_workers else workers.run_alone
                if timings is None:
                    run(words.buffer_info()[0], code.buffer_info()[0])
                    outputs = servers[words[_REQUEST]]()
                else:
                    outputs = self._timed_turn(run, timings)
                if outputs is not None:
                    return outputs
        finally:
            host.feeds = ()
            self._registers.objects.clear()

    def _timed_turn(self, run: Callable[[int, int], None], timings: list[Timing]) -> Any:
        words, began = self._registers.words, time.perf_counter()
        run(words.buffer_info()[0], self._code.buffer_info()[0])
        request, paused = self._requests[words[_REQUEST]], time.perf_counter()
        if request is Request.PAUSE and (kernel := self._kernels.get(words[_DETAIL])):
            nodes = tuple(_stand_in(label, op) for label, op in kernel.nodes)
            timings.append(Timing(nodes, kernel.name, began, paused - began))
        outputs = self._servers[words[_REQUEST]]()
        seconds = time.perf_counter() - paused
        if isinstance(request, Fallback):
            timings.append(Timing((request.node,), "numpy", paused, seconds, request.reason))
        elif isinstance(request, Trap):
            reason = "its kernel met values that only NumPy handles"
            timings.append(Timing(request.nodes, "numpy", paused, seconds, reason))
        return outputs

    def _pause(self) -> None:
        check_deadline()
        self._registers.words[_FUEL] = self._fuel

    def _wake(self) -> None:
        self._host.has_workers = True

    def _drop(self) -> None:
        del self._registers.objects[self._registers.words[_DETAIL]]

    def _grow(self) -> None:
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
        """Until a position has a block whose guards hold, it leads to a request for one."""
        if position not in self._entries:
            request = self._request(None, partial(self._miss, position))
            self._entries[position] = self._registers.new(len(self._code))
            self._append(Opcode.REQUEST, [self._registers.number(1), request])
        return self._entries[position]

    def _miss(self, position: int) -> None:
        count = self._counts.get(position, 0)
        self._link(self._supply(position, count, self._registers))
        self._counts[position] = count + 1
        words = self._registers.words
        words[_NEXT] = words[self._entries[position]]

    def _link(self, block: Block) -> None:
        """Its weights are made only once its guards have held."""
        registers, words = self._registers, self._registers.words
        entry, pending = self._entries[block.position], registers.new(1)
        constants: dict[Recipe, int] = {}
        prepare = self._request(None, partial(self._prepare, constants, pending))
        guards, body = (list(self._resolved(part, constants)) for part in block[1:])
        start = len(self._code)
        self._append(Opcode.OTHERWISE, [registers.number(words[entry])])
        for opcode, numbers, _ in guards:
            self._append(opcode, numbers)
        self._append(Opcode.REQUEST, [pending, prepare])
        for opcode, numbers, first in body:
            if opcode == Opcode.LAUNCH:
                self._kernels[len(self._code)] = first
                self._arguments.extend([0] * (len(numbers) - len(self._arguments)))
            self._append(opcode, numbers)
        self._arena.make_room(sum(each[0] in (Opcode.ALLOCATE, Opcode.RETAIN) for each in body))
        words[_GAPS] = self._arena.gaps.buffer_info()[0]
        words[Register.ARGUMENTS], words[entry] = self._arguments.buffer_info()[0], start

    def _prepare(self, constants: Mapping[Recipe, int], pending: int) -> None:
        try:
            for recipe, number in constants.items():
                check_deadline()
                self._registers.words[number] = address_of(self._weights.kept(recipe))
        finally:
            self._weights.forget_recent()
        self._registers.words[pending] = 0

    def _append(self, opcode: int, numbers: Sequence[int]) -> None:
        self._code.extend([opcode | 1 + len(numbers) << LENGTH_SHIFT, *numbers])

    def _resolved(
        self, instructions: Iterable[Instruction], constants: dict[Recipe, int]
    ) -> Iterable[tuple[int, list[int], Operand]]:
        number = self._registers.number
        for opcode, *operands in instructions:
            numbers = [
                number(each) if type(each) in (int, str) else self._symbolic(each, constants)
                for each in operands
            ]
            yield opcode, numbers, operands[0]

    def _symbolic(self, operand: Operand, constants: dict[Recipe, int]) -> int:
        registers = self._registers
        if isinstance(operand, Recipe):
            return constants.setdefault(operand, registers.new(0))
        if isinstance(operand, Kernel):
            return registers.number(loader.address(operand.key) or 0)
        if isinstance(operand, Position):
            return self._entry(operand.step)
        if isinstance(operand, Placement):
            return registers.number(registers.code(operand))
        return self._request(operand, partial(self._first_service, len(self._servers)))

    def _request(self, request: Any, server: Handler) -> int:
        """The register that holds its number."""
        self._requests.append(request)
        self._servers.append(server)
        return self._registers.number(len(self._servers) - 1)

    def _first_service(self, number: int) -> list[Value] | None:
        self._servers[number] = self._host.server(self._requests[number])
        return self._servers[number]()


def _stand_in(label: str, op: str) -> Node:
    domain, _, name = op.rpartition(".")
    return Node(name, (), (), domain=domain, name=label)
