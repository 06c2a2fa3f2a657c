"""Lays out what a library embeds: the machine code, and the tables of its linked programs."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, cast

from graphrun.compiler.program.blocks import Block, Kernel
from graphrun.compiler.program.linking import Image, link
from graphrun.compiler.program.recipes import zeroed
from graphrun.compiler.program.weights import Recipe
from graphrun.kernels import loader
from graphrun.kernels.opcodes import (
    HEADER_BYTES,
    RANDOM_REGISTERS,
    WORTH_SHARING,
    Opcode,
)

# Arm's code finds its constants by their places within pages.
_CODE_ALIGNMENT = {"x86_64": 64, "aarch64": 4096}
# The other holds the number of a session's run, and stays 0.
_ENTROPY_REGISTERS = *RANDOM_REGISTERS[:2], RANDOM_REGISTERS[3]


class Patch(IntEnum):
    """What the C code puts into a register. The first three add an offset to that part's start."""

    CODE = 0
    WEIGHTS = 1
    ZEROS = 2
    CHECK_CHUNK = 3
    MODEL = 4


class EmbeddedProgram(NamedTuple):
    """The fields of `struct program`, in program.h.jinja."""

    level: str
    code: int
    code_count: int
    registers: int
    register_count: int
    patches: int
    patch_count: int
    inputs: int
    random: int
    errors: int


class Section:
    """The bytes of one part of the library, in which equal pieces lie once."""

    def __init__(self, alignment: int) -> None:
        self.data, self._alignment = bytearray(), alignment
        self._offsets: dict[bytes, int] = {}

    def add(self, piece: "bytes | array[int]") -> int:
        """Return a piece's offset."""
        if (piece := bytes(piece)) not in self._offsets:
            self.data += bytes(-len(self.data) % self._alignment)
            self._offsets[piece] = len(self.data)
            self.data += piece
        return self._offsets[piece]


class Embedder:
    """Collects the `machine_code` and the `tables` of a library's programs.

    `zero_bytes` is the most memory that any of them fills when it first runs.
    """

    def __init__(self, architecture: str) -> None:
        self.machine_code, self.tables = Section(_CODE_ALIGNMENT[architecture]), Section(8)
        self.zero_bytes = 0

    def program(self, level: str, image: Image, offsets: Mapping[Recipe, int]) -> EmbeddedProgram:
        """Add a model's program. `offsets` has the place of each constant that is stored."""
        patches, zero_bytes = [], 0
        for key, number in image.kernels.items():
            code = loader.code(key)
            assert code is not None
            patches.append((Patch.CODE, number, self.machine_code.add(code)))
        for recipe, number in image.constants.items():
            if is_stored(recipe):
                patches.append((Patch.WEIGHTS, number, offsets[recipe]))
            else:
                patches.append((Patch.ZEROS, number, zero_bytes))
                zero_bytes += recipe.arguments[0] + -recipe.arguments[0] % HEADER_BYTES
        self.zero_bytes = max(self.zero_bytes, zero_bytes)
        return self._add(level, image, patches)

    def checking_program(self, chunks: int) -> EmbeddedProgram:
        """Add the program that has the pool's threads check the chunks of the weights."""
        # For a few chunks, starting the threads would take longer than the work.
        cycles = WORTH_SHARING * (chunks > 2)
        launch = Opcode.LAUNCH, Kernel("check_chunk", "", ()), chunks, cycles, "model"
        image = link([Block(0, (), (launch, (Opcode.RETURN, 0)))], {})
        patches = (Patch.CHECK_CHUNK, image.kernels[""], 0), (Patch.MODEL, image.names["model"], 0)
        return self._add("", image, patches)

    def _add(
        self, level: str, image: Image, patches: Sequence[tuple[int, int, int]]
    ) -> EmbeddedProgram:
        add = self.tables.add
        random = [image.names[name] for name in _ENTROPY_REGISTERS if name in image.names]
        errors = (
            (
                add(text.replace("\0", "?").encode(errors="replace") + b"\0"),
                add(array("I", numbers)),
            )
            for text, numbers in image.errors
        )
        return EmbeddedProgram(
            level,
            add(_varints(image.code)),
            len(image.code),
            add(image.registers),
            len(image.registers),
            add(_joined("q", patches)),
            len(patches),
            add(_joined("I", ((x.address, x.room, *x.sizes) for x in image.inputs))),
            add(array("I", [*random, 0])),
            add(_joined("I", errors)),
        )


def is_stored(recipe: Recipe) -> bool:
    """Whether a constant lies in the weights file, and is not memory that a kernel fills."""
    return recipe.function is not zeroed


def source_of(unstored: Recipe) -> Recipe:
    """Return the constant from which a kernel fills that memory."""
    _, (source, _) = unstored.arguments
    return cast(Recipe, source)


def _varints(words: Iterable[int]) -> bytes:
    """Encode words as LEB128. A program with many blocks then takes under half the room."""
    encoded = bytearray()
    for word in words:
        while word > 0x7F:
            encoded.append(word & 0x7F | 0x80)
            word >>= 7
        encoded.append(word)
    return bytes(encoded)


def _joined(kind: str, rows: Iterable[Iterable[int]]) -> "array[int]":
    return array(kind, [number for row in rows for number in row])
