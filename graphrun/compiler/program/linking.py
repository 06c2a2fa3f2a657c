"""Links blocks into what the machine runs: code words, and the first values of the registers.

The result holds no address. A host puts those of the kernels and the constants into registers.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphrun.compiler.program.blocks import (
    Block,
    InMemory,
    Instruction,
    Kernel,
    Operand,
    Placement,
    Position,
    RunFailure,
)
from graphrun.compiler.program.weights import Recipe
from graphrun.ir.dtypes import DType
from graphrun.kernels.opcodes import (
    CAUSE_MARK,
    ENDLESS,
    INTEGER_MARK,
    LENGTH_SHIFT,
    Opcode,
    Register,
    Status,
)

_WORDS_OF_A_JUMP = 2  # As many as for `OTHERWISE`.
_DETAIL = ("$detail",)
_FAILURES = {
    Status.OUT_OF_MEMORY: RunFailure(f"there is no memory left for {INTEGER_MARK} bytes.", _DETAIL),
    Status.OVER_LIMIT: RunFailure(
        f"it needs {INTEGER_MARK} bytes, over the memory limit.", _DETAIL
    ),
    Status.NO_BLOCK: RunFailure("the program has no code for inputs of these sizes."),
    Status.TRAPPED: RunFailure(f"{CAUSE_MARK}."),
}


class RegisterFile:
    """The machine's registers, with a word for each name and each constant."""

    def __init__(self) -> None:
        self.words = array("q", [0] * len(Register))
        self.words[Register.MEMORY_LIMIT] = self.words[Register.FUEL_PER_TURN] = ENDLESS
        self.words[Register.THREADS] = 1
        self.numbers: dict[int | str, int] = {f"${x.name.lower()}": x.value for x in Register}
        self._placements: list[Placement] = []
        self._codes: dict[tuple[type, Placement], int] = {}

    def number(self, operand: int | str) -> int:
        """Return the register of a name or a constant, adding it if it is new."""
        if (number := self.numbers.get(operand)) is None:
            number = self.numbers[operand] = self.new(0 if isinstance(operand, str) else operand)
        return number

    def new(self, value: int) -> int:
        """Add a register with no name, and return its number."""
        self.words.append(value)
        return len(self.words) - 1

    def code(self, placement: Placement) -> int:
        """Return the number that stands for a placement in a register."""
        code = self._codes.setdefault((type(placement), placement), len(self._placements))
        if code == len(self._placements):
            self._placements.append(placement)
        return code

    def placement(self, name: str) -> Placement:
        """Return where the value of that name is now."""
        return self._placements[self[f"{name}.placement"]]

    def __getitem__(self, operand: int | str) -> int:
        return self.words[self.number(operand)]


class BlockLinker:
    """Adds blocks to one program's code and registers.

    `kernels`, by key, and `constants` give the registers that need their addresses. `requests` has
    what each status stands for, and `launches` the kernel at each place in the code. `outputs` has
    the dtypes that each output can have, as ONNX's numbers, with their ranks.
    """

    def __init__(self, registers: RegisterFile) -> None:
        self._registers, self.code = registers, array("I")
        self.kernels: dict[str, int] = {}
        self.constants: dict[Recipe, int] = {}
        self.requests: list[Any] = [_FAILURES.get(status) for status in Status]
        self.launches: dict[int, Kernel] = {}
        self.outputs: dict[int, set[tuple[int, int]]] = {}
        self._failures: dict[RunFailure, int] = {}
        self._entries: dict[int, int] = {}
        self._most_arguments = 0
        self.entry(0)

    def entry(self, position: int) -> int:
        """Return the register that points at the block to try next at a position."""
        if position not in self._entries:
            self._entries[position] = entry = self._registers.new(0) if position else Register.ENTRY
            first = self._registers.number(f"$first:{position}")
            self._registers.words[entry] = self._registers.words[first] = len(self.code)
            self._append([(Opcode.MISSING, position)], {})
        return self._entries[position]

    def add(self, block: Block) -> dict[Recipe, int]:
        """Put a block first at its position. Return the registers of the constants that it uses."""
        words, entry = self._registers.words, self.entry(block.position)
        if block.body[-1][0] == Opcode.JUMP:
            self.entry(block.body[-1][1].step)
        used, body, first = dict[Recipe, int](), block.body, f"$first:{block.position}"
        if block.is_sticky:
            # A run that enters here tries this block, and then all from the first.
            body = (Opcode.ADD, Position(block.position), len(self.code), 0), *body
            guards = len(self.code) + 3 * _WORDS_OF_A_JUMP
            self._append([(Opcode.OTHERWISE, first), (Opcode.JUMP, guards)], used)
        start = len(self.code)
        self._append([(Opcode.OTHERWISE, self._registers[first]), *block.guards, *body], used)
        words[entry] = words[self._registers.number(first)] = start
        return used

    def _append(self, instructions: Iterable[Instruction], used: dict[Recipe, int]) -> None:
        code, known = self.code, self._registers.numbers.get
        for opcode, *operands in instructions:
            if opcode == Opcode.LAUNCH:
                self.launches[len(code)] = operands[0]
                if len(operands) > self._most_arguments:
                    self._make_room(2 * len(operands))
            elif opcode in (Opcode.OUTPUT, Opcode.OUTPUT_CACHE):
                self.outputs.setdefault(operands[0], set()).add((operands[4], len(operands) - 5))
            code.append(opcode | 1 + len(operands) << LENGTH_SHIFT)
            # A start waits for this loop, which has tens of thousands of operands.
            code.extend([
                (not isinstance(each, tuple) and known(each)) or self._register_of(each, used)
                for each in operands
            ])  # fmt: skip

    def _make_room(self, count: int) -> None:
        words, self._most_arguments = self._registers.words, count
        words[Register.ARGUMENTS] = len(words)
        words.extend([0] * count)

    def _register_of(self, operand: Operand, used: dict[Recipe, int]) -> int:
        registers = self._registers
        if isinstance(operand, int | str):
            return registers.number(operand)
        if isinstance(operand, Recipe):
            used[operand] = number = self.constants.setdefault(operand, len(registers.words))
            return registers.new(0) if number == len(registers.words) else number
        if isinstance(operand, Kernel):
            if operand.key not in self.kernels:
                self.kernels[operand.key] = registers.new(0)
            return self.kernels[operand.key]
        if isinstance(operand, Position):
            return self._entries[operand.step]
        if isinstance(operand, Placement):
            return registers.number(registers.code(operand))
        status = len(self.requests)
        if isinstance(operand, RunFailure):
            status = self._failures.setdefault(operand, status)
        self.requests += [operand] * (status == len(self.requests))
        return registers.number(status)


class InputRegisters(NamedTuple):
    """Where a host writes an input's address, a growing cache's capacity, and the axes' sizes."""

    address: int
    room: int
    sizes: tuple[int, ...]


class ErrorText(NamedTuple):
    """A `RunFailure`, with the registers that hold its numbers."""

    message: str
    registers: tuple[int, ...]


class Image(NamedTuple):
    """A whole program that needs no Python, as data that can lie at any address.

    `names` has the registers that have one. `errors` has an entry for each status, which is empty
    if that is no error. The rest is as in `BlockLinker`.
    """

    code: "array[int]"
    registers: "array[int]"
    kernels: Mapping[str, int]
    constants: Mapping[Recipe, int]
    names: Mapping[str, int]
    inputs: Sequence[InputRegisters]
    outputs: Sequence[set[tuple[int, int]]]
    errors: Sequence[ErrorText]


def link(
    blocks: Sequence[Block],
    inputs: Mapping[str, tuple[DType, int]],
    caches: Mapping[str, int] | None = None,
) -> Image:
    """Link a program for inputs of these dtypes and ranks. `caches` grow along the axes given.

    The blocks of one position are tried in the order given. None may make a request of Python.
    """
    linker = BlockLinker(registers := RegisterFile())
    for block in reversed(blocks):
        linker.add(block)
        for opcode, *operands in block.body:
            if opcode == Opcode.REQUEST or (opcode == Opcode.OUTPUT and not operands[4]):
                raise ValueError(f"the block at step {block.position} needs Python")
    places = []
    for name, (dtype, rank) in inputs.items():
        shape = [f"{name}:{axis}" for axis in range(rank)]
        layout = InMemory.of_input(name, dtype, rank, (caches or {}).get(name))
        placement = registers.number(f"{name}.placement")
        registers.words[placement] = registers.code(layout)
        address, room, *sizes = map(registers.number, [f"{name}.address", f"{name}:room", *shape])
        places.append(InputRegisters(address, room, tuple(sizes)))
    failures = (each or RunFailure("") for each in linker.requests)
    errors = [ErrorText(text, tuple(map(registers.number, numbers))) for text, numbers in failures]
    names = {name: at for name, at in registers.numbers.items() if isinstance(name, str)}
    types = [each for _, each in sorted(linker.outputs.items())]
    return Image(
        linker.code, registers.words, linker.kernels, linker.constants, names, places, types, errors
    )
