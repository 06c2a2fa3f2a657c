"""Links an ELF object from LLVM into code that runs at any page-aligned address.

A kernel is one function with its constants, and calls nothing by name. So loading it later needs no
LLVM, which would take longer to import, and more memory, than a small model does.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

_ALLOCATED, _RELOCATIONS, _SYMBOLS = 2, 4, 2


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_size: int


def _relative(target: int, place: int, _: int) -> int:
    return target - place


def _page(target: int, place: int, instruction: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return instruction | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(shift: int, target: int, _: int, instruction: int) -> int:
    return instruction | (target & 0xFFF) >> shift << 10


# By ELF's number for a relocation: the 32 bits to put in a place, from those that are there.
_PATCHES: dict[int, Callable[[int, int, int], int]] = {
    2: _relative,  # R_X86_64_PC32
    261: _relative,  # R_AARCH64_PREL32
    275: _page,  # R_AARCH64_ADR_PREL_PG_HI21
    # R_AARCH64_ADD_ABS_LO12_NC, and R_AARCH64_LDST8_ABS_LO12_NC to its form for 128 bits.
    **{
        kind: partial(_within_page, shift)
        for kind, shift in {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}.items()
    },
}


def linked(elf: bytes) -> bytes:
    """Lay out the sections and apply the relocations. The function starts at the first byte."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    rows = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    sections = [_Section(*row) for row in rows]

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(1, section.alignment))
            starts[number] = len(image)
            image += contents(section)
    (names,) = (section for section in sections if section.kind == _SYMBOLS)
    symbols = list(struct.iter_unpack("<6xHQ8x", contents(names)))
    for section in sections:
        for offset, kind, symbol, addend in struct.iter_unpack(
            "<QIIq", contents(section) if section.kind == _RELOCATIONS else b""
        ):
            defined_in, value = symbols[symbol]
            if defined_in not in starts or kind not in _PATCHES:
                raise RuntimeError("a kernel needs a library function on this CPU")
            place = starts[section.target] + offset
            (old,) = struct.unpack_from("<I", image, place)
            new = _PATCHES[kind](starts[defined_in] + value + addend, place, old)
            struct.pack_into("<I", image, place, new & 0xFFFFFFFF)
    return bytes(image)
