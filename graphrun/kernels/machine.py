"""The native loop that runs a program, until it has a request for Python. See `opcodes.py`."""

from collections.abc import Callable

import numpy as np

from graphrun.kernels import arena
from graphrun.kernels.language import (
    FLOAT,
    INT,
    Number,
    Pointer,
    Value,
    Variable,
    cases,
    choice,
    larger,
    loop,
    loop_while,
    smaller,
    when,
    where,
)
from graphrun.kernels.opcodes import (
    LENGTH_SHIFT,
    RUNNING,
    WORTH_SHARING,
    MachineRequest,
    Opcode,
    Register,
)
from graphrun.kernels.scheduler import run_tasks

_LARGEST_PRODUCT = float(1 << 58)
_CYCLES_OF_A_JUMP = 500
_INTEGERS = tuple(map(np.dtype, ("i1", "i2", "i4", "i8")))


def run_program(registers: Pointer, code: Pointer, threads: Value, board: Pointer) -> None:
    """Run a program on the caller's thread. With `threads` above 1, claim the pool on `board`."""
    usable = Variable(threads)
    with when(threads > 1), when((board + RUNNING).atomic("xchg", 1).differs(0)):
        usable.set(1)  # Another run has the pool.
    _Machine(registers, code, usable.get(), board).run()
    with when(usable > 1):
        (board + RUNNING).atomic("xchg", 0)


class _Machine:
    """Emits the dispatch loop. Each opcode is the method of its name."""

    def __init__(self, registers: Pointer, code: Pointer, threads: Value, board: Pointer) -> None:
        self._registers, self._code, self._threads, self._board = registers, code, threads, board
        self._next, self._request_number = Variable(registers[Register.NEXT]), Variable(-1)

    def run(self) -> None:
        with loop_while(lambda: self._request_number < 0):
            self._at = self._next.get()
            head = self._code[self._at]
            self._length = head >> LENGTH_SHIFT
            self._next += self._length
            for opcode in cases(head & (1 << LENGTH_SHIFT) - 1, Opcode):
                getattr(self, f"_{opcode.name.lower()}")()
        self._registers[Register.NEXT] = self._next.get()
        self._registers[Register.REQUEST] = self._request_number.get()

    def _operand(self, place: Number) -> Value:
        return self._registers[self._code[self._at + 1 + place]]

    def _set_result(self, result: Value) -> None:
        self._registers[self._code[self._at + 1]] = result

    def _combine(self, operation: Callable[[Value, Value], Value]) -> None:
        self._set_result(operation(self._operand(1), self._operand(2)))

    def _guard(self, holds: Value) -> None:
        """Jump to the address in OTHERWISE unless the condition holds."""
        self._next.set(where(holds, self._next, self._registers[Register.OTHERWISE]))

    def _yield_to_python(self, request: Number, detail: Number) -> None:
        """Leave the loop after this instruction, with a request."""
        self._request_number.set(request)
        self._registers[Register.DETAIL] = detail

    def _spend_fuel(self, cycles: Number) -> None:
        """Count work, and pause for Python's deadline and Ctrl-C when enough is done."""
        self._registers[Register.FUEL] = fuel = self._registers[Register.FUEL] - cycles
        with when(fuel < 0):
            self._yield_to_python(MachineRequest.PAUSE, self._at)

    def _add(self) -> None:
        self._combine(Value.__add__)

    def _multiply(self) -> None:
        a, b = self._operand(1), self._operand(2)
        self._set_result(a * b)
        self._guard(abs(a.to(FLOAT) * b.to(FLOAT)) < _LARGEST_PRODUCT)

    def _divide(self) -> None:
        a, b = self._operand(1), self._operand(2)
        sign = a >> 63
        self._set_result((a ^ sign) // larger(b, 1) ^ sign)
        self._guard(b > 0)

    def _least(self) -> None:
        self._combine(smaller)

    def _greatest(self) -> None:
        self._combine(larger)

    def _load(self) -> None:
        for dtype in _INTEGERS:
            with when(self._operand(2).equals(dtype.itemsize)):
                self._set_result(Pointer.at(self._operand(1), dtype)[0].to(INT))

    def _store(self) -> None:
        for dtype in _INTEGERS:
            with when(self._operand(2).equals(dtype.itemsize)):
                Pointer.at(self._operand(0), dtype)[0] = self._operand(1).to(dtype)

    def _otherwise(self) -> None:
        self._registers[Register.OTHERWISE] = self._operand(0)

    def _within(self) -> None:
        value = self._operand(0)
        self._guard((value >= self._operand(1)) & (value <= self._operand(2)))

    def _unlike(self) -> None:
        self._guard(self._operand(0).differs(self._operand(1)))

    def _jump(self) -> None:
        self._next.set(self._operand(0))
        self._spend_fuel(_CYCLES_OF_A_JUMP)

    def _allocate(self) -> None:
        size = self._operand(1)
        address = arena.allocate(self._registers, size)
        self._set_result(address)
        with when(address.equals(0)):
            self._next.set(self._at)
            self._yield_to_python(MachineRequest.GROW, size)

    def _retain(self) -> None:
        with when(self._operand(0) > 0):
            arena.retain(self._operand(0))

    def _release(self) -> None:
        owner = self._operand(0)
        with when(owner > 0), when(arena.release(self._registers, owner)):
            self._yield_to_python(MachineRequest.DROP, owner)

    def _launch(self) -> None:
        kernel, tasks, cycles = map(self._operand, range(3))
        threads = where((tasks > 1) & (cycles >= WORTH_SHARING), self._threads, 1)
        with choice(threads.equals(0)) as (asleep, ready):
            with asleep:
                self._next.set(self._at)
                self._yield_to_python(MachineRequest.WAKE, 0)
            with ready:
                words = Pointer.at(self._registers[Register.ARGUMENTS], INT)
                with loop(self._length - 4) as place:
                    words[place] = self._operand(place + 3)
                run_tasks(kernel, tasks, words, self._registers, threads, self._board)
                self._spend_fuel(cycles + _CYCLES_OF_A_JUMP)

    def _request(self) -> None:
        with when(self._operand(0).differs(0)):
            self._request_number.set(self._operand(1))
