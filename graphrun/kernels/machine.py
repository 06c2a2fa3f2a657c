"""The native loop that runs a program. `opcodes.py` describes it for its hosts."""

from collections.abc import Callable

import numpy as np

from graphrun.kernels.arena import Arena, header_of, with_header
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
    ENDLESS,
    LENGTH_SHIFT,
    OUTPUT_WORDS,
    WORTH_SHARING,
    BufferKind,
    Command,
    Header,
    Opcode,
    Output,
    Register,
    Status,
    SystemFunction,
)
from graphrun.kernels.scheduler import ThreadPool, serve
from graphrun.kernels.system import Routine, call_system, words_at

_LARGEST_PRODUCT = float(1 << 58)
_CYCLES_OF_A_JUMP = 500
_INTEGERS = tuple(map(np.dtype, ("i1", "i2", "i4", "i8")))
_RUNNING = -1


def run_program(address: Value, command: Value) -> Value:
    """Carry out a `Command` on the registers at an address, and return a status."""
    return _Machine(words_at(address)).obey(command)


ROUTINES = Routine(run_program), Routine(serve)


class _Machine:
    """Emits the dispatch loop. Each opcode is the method of its name."""

    def __init__(self, registers: Pointer) -> None:
        self._registers, self._arena, self._pool = (
            registers,
            Arena(registers),
            ThreadPool(registers),
        )
        self._code = Pointer.at(registers[Register.CODE], np.dtype(np.uint32))
        self._next, self._status = Variable(registers[Register.NEXT]), Variable(_RUNNING)

    def obey(self, command: Value) -> Value:
        """Emit the whole routine, and return its status."""
        for case in cases(command, (Command.START, Command.FREE_ARENA, Command.STOP_THREADS)):
            if case == Command.STOP_THREADS:
                self._pool.stop()
            else:
                self._arena.free_outputs()  # Those of a run that was never resumed.
                self._start() if case == Command.START else self._arena.free_chunks()
            self._status.set(_RUNNING if case == Command.START else Status.DONE)
        self._has_ended = Variable(0)
        with loop_while(lambda: self._status.equals(_RUNNING)):
            self._at = self._next.get()
            head = self._code[self._at].to(INT)
            self._length = head >> LENGTH_SHIFT
            self._next += self._length
            for opcode in cases(head & (1 << LENGTH_SHIFT) - 1, Opcode):
                getattr(self, f"_{opcode.name.lower()}")()
        self._registers[Register.NEXT] = self._next.get()
        self._pool.release()
        with when(self._has_ended > 0):
            self._arena.free_outputs(is_kept=self._status.equals(Status.DONE))
        return self._status.get()

    def _start(self) -> None:
        registers = self._registers
        self._arena.clear()
        self._next.set(registers[Register.ENTRY])
        registers[Register.FUEL] = registers[Register.FUEL_PER_TURN]
        registers[Register.ALLOWANCE] = registers[Register.MEMORY_LIMIT]
        registers[Register.TRAPPED] = registers[Register.HAS_SHARED] = 0

    def _operand(self, place: Number) -> Value:
        return self._registers[self._code[self._at + 1 + place].to(INT)]

    def _set_result(self, result: Value, place: int = 0) -> None:
        self._registers[self._code[self._at + 1 + place].to(INT)] = result

    def _combine(self, operation: Callable[[Value, Value], Value]) -> None:
        self._set_result(operation(self._operand(1), self._operand(2)))

    def _guard(self, holds: Value) -> None:
        """Jump to the address in OTHERWISE unless the condition holds."""
        self._next.set(where(holds, self._next, self._registers[Register.OTHERWISE]))

    def _leave(self, status: Number, detail: Number = 0) -> None:
        """Return to the host after this instruction. It may resume the run."""
        self._status.set(status)
        self._registers[Register.DETAIL] = detail

    def _end(self, status: Number, detail: Number = 0) -> None:
        """End the run after this instruction."""
        self._leave(status, detail)
        self._has_ended.set(1)

    def _spend_fuel(self, cycles: Number) -> None:
        """Count work, and pause for the host's deadline and Ctrl-C when enough is done."""
        self._registers[Register.FUEL] = fuel = self._registers[Register.FUEL] - cycles
        with when(fuel < 0):
            self._registers[Register.FUEL] = self._registers[Register.FUEL_PER_TURN]
            self._leave(Status.PAUSED, self._at)

    def _new_buffer(self, size: Value, allocate: Callable[[Value], Value]) -> Value:
        """Return a buffer from `allocate`, or else end the run and return 0."""
        size, allowance = with_header(size), self._registers[Register.ALLOWANCE]
        buffer = Variable(0)
        with choice(size <= allowance) as (allowed, too_large):
            with allowed:
                buffer.set(allocate(size))
                with when(buffer.equals(0)):
                    self._end(Status.OUT_OF_MEMORY, size)
            with too_large:
                in_use = self._registers[Register.MEMORY_LIMIT] - allowance
                self._end(Status.OVER_LIMIT, in_use + size)
        return buffer.get()

    def _new_output(self, size: Value, grows: Value | int) -> Value:
        return self._new_buffer(size, lambda whole: self._arena.allocate_output(whole, grows))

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
        self._set_result(self._new_buffer(self._operand(1), self._arena.allocate))

    def _allocate_output(self) -> None:
        self._set_result(self._new_output(self._operand(1), self._operand(2)))

    def _retain(self) -> None:
        with when(self._operand(0) > 0):
            header_of(self._operand(0))[Header.REFERENCES] += 1

    def _release(self) -> None:
        owner = self._operand(0)
        with when(owner > 0), when(self._arena.release(owner)):
            self._leave(Status.DROP, owner)

    def _launch(self) -> None:
        kernel, tasks, cycles = map(self._operand, range(3))
        words = self._registers + self._registers[Register.ARGUMENTS]
        with loop(self._length - 4) as place:
            words[place] = self._operand(place + 3)
        self._pool.run_tasks(kernel, tasks, words, cycles >= WORTH_SHARING)
        self._spend_fuel(cycles + _CYCLES_OF_A_JUMP)

    def _extend(self) -> None:
        """Give a buffer that starts with a growing cache's rows, in each of so many runs.

        It is the cache's own, if that has room and no other run has claimed the rows after them.
        A plain input has a capacity of 0, and no header.
        """
        past, past_rows, past_capacity, rows, capacity, runs, row_bytes, axis = map(
            self._operand, range(2, 10)
        )
        claimed, address, owner = header_of(past) + Header.CLAIMED, Variable(0), Variable(0)
        has_room = capacity.equals(past_capacity) & (past_capacity > past_rows)
        with when(has_room), when(claimed.atomic_read().equals(past_rows)):
            address.set(where(claimed.atomic("max", rows).equals(past_rows), past, 0))
        with when(address.equals(0)):
            owner.set(self._new_output(runs * capacity * row_bytes, axis))
            address.set(owner)
            with when(owner.differs(0)):
                header_of(owner)[Header.CLAIMED] = rows
                with loop(runs) as run:
                    source = past + run * larger(past_capacity, past_rows) * row_bytes
                    self._copy(owner + run * capacity * row_bytes, source, past_rows * row_bytes)
        self._set_result(address.get())
        self._set_result(owner.get(), 1)

    def _output(self) -> None:
        """Fill a record. Unless the output is all of a buffer that was made for it, copy it."""
        owner, address, size, dtype = map(self._operand, range(1, 5))
        record, buffer = self._record(rows=-1), Variable(0)
        kind = Variable(where(owner < 0, BufferKind.OBJECT, BufferKind.PLAIN))
        with when(owner > 0):
            header = header_of(owner)
            kind.set(header[Header.KIND])
            is_whole = address.equals(owner) & with_header(size).equals(header[Header.BYTES])
            buffer.set(where(kind.equals(BufferKind.OUTPUT) & is_whole, owner, 0))
        with when(buffer.equals(0) & kind.differs(BufferKind.OBJECT) & dtype.differs(0)):
            buffer.set(self._new_output(size, -1))
            with when(buffer.differs(0)):
                self._copy(buffer, address, size)
        with when(buffer.differs(0)):
            header_of(buffer)[Header.CLAIMED] = ENDLESS  # It is writable, so it is never shared.
            _hand_over(record, buffer)

    def _output_cache(self) -> None:
        owner, address, rows = map(self._operand, range(1, 4))
        record, header = self._record(rows), header_of(address)
        record[Output.GROWS] = axis = header[Header.GROWS]
        with when(owner > 0):
            _hand_over(record, owner)
            with when(rows.equals(record[Output.SIZES + axis])):  # With no room, it is plain.
                record[Output.ROWS], header[Header.CLAIMED] = -1, ENDLESS

    def _record(self, rows: Number) -> Pointer:
        """Start the record of the output that this instruction describes."""
        record = words_at(self._registers[Register.OUTPUTS]) + self._operand(0) * OUTPUT_WORDS
        record[Output.OWNER], record[Output.ADDRESS] = self._operand(1), self._operand(2)
        record[Output.ALLOCATION], record[Output.GROWS], record[Output.ROWS] = 0, -1, rows
        record[Output.DTYPE] = self._operand(4)
        record[Output.RANK] = rank = self._length - 6
        with loop(rank) as axis:
            record[Output.SIZES + axis] = self._operand(5 + axis)
        return record

    def _copy(self, target: Value, source: Value, size: Value) -> None:
        system = words_at(self._registers[Register.SYSTEM])
        with when(size > 0):
            call_system(system[SystemFunction.COPY], target, source, size)

    def _return(self) -> None:
        has_trapped = self._registers[Register.TRAPPED].differs(0)
        self._end(where(has_trapped, Status.TRAPPED, Status.DONE), self._operand(0))

    def _fail(self) -> None:
        with when(self._operand(0).differs(0)):
            self._end(self._operand(1))

    def _request(self) -> None:
        with when(self._operand(0).differs(0)):
            self._leave(self._operand(1))

    def _missing(self) -> None:
        self._leave(Status.NO_BLOCK, self._operand(0))


def _hand_over(record: Pointer, buffer: Value) -> None:
    """Make an output's buffer the caller's."""
    header = header_of(buffer)
    header[Header.KIND] = BufferKind.RETURNED
    record[Output.ADDRESS], record[Output.GROWS] = buffer, header[Header.GROWS]
    record[Output.ALLOCATION] = header[Header.ALLOCATION]
