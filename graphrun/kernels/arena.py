"""A run's memory. Each buffer has a header, with a count of its references.

Most buffers are cut from the arena: chunks of the host's memory, whose free gaps form a list in
rising order. An output gets an allocation of its own, so that the caller can keep it.
"""

from collections.abc import Callable

from graphrun.kernels.language import (
    BOOL,
    Pointer,
    Value,
    Variable,
    choice,
    constant,
    larger,
    loop_while,
    smaller,
    when,
    where,
)
from graphrun.kernels.opcodes import (
    HEADER_BYTES,
    HUGE_PAGE,
    BufferKind,
    Header,
    Register,
    SystemFunction,
)
from graphrun.kernels.system import call_system, words_at

# Pages that are never touched cost nothing, but those of an outgrown chunk stay until the run ends.
# So there are no sizes between these.
_SMALL_CHUNK, _LARGE_CHUNK = 1 << 20, 64 << 20
_MADV_HUGEPAGE = 14


def header_of(buffer: Value) -> Pointer:
    """Return a pointer to a buffer's header."""
    return words_at(buffer - HEADER_BYTES)


def with_header(size: Value) -> Value:
    """Return the bytes that a buffer of that size takes."""
    return (larger(size, 0) + 2 * HEADER_BYTES - 1) & -HEADER_BYTES


class Arena:
    """Emits the allocator for one set of registers. Sizes here include a header."""

    def __init__(self, registers: Pointer) -> None:
        self._registers, self._system = registers, words_at(registers[Register.SYSTEM])

    def allocate(self, size: Value) -> Value:
        """Return a new buffer, or 0. It takes the lowest gap, to reuse warm cache lines."""
        link = Variable(self._link_to(Register.GAPS, lambda gap: gap[Header.BYTES] >= size))
        with when(words_at(link)[0].equals(0)):
            link.set(self._grow(size))
        buffer, start = Variable(0), words_at(link)[0]
        with when(start.differs(0)):
            gap = words_at(start)
            left, following = gap[Header.BYTES] - size, gap[Header.NEXT]
            words_at(link)[0] = where(left > 0, start + size, following)
            with when(left > 0):
                rest = words_at(start + size)
                rest[Header.BYTES], rest[Header.NEXT] = left, following
            gap[Header.BYTES] = size
            buffer.set(self._claim(gap, BufferKind.PLAIN))
        return buffer.get()

    def allocate_output(self, size: Value, grows: Value | int) -> Value:
        """Return a new buffer that the caller can keep, or 0."""
        buffer, start = Variable(0), self._from_host(size, Register.NEW_OUTPUTS)
        with when(start.differs(0)):
            words_at(start)[Header.GROWS] = grows
            buffer.set(self._claim(words_at(start), BufferKind.OUTPUT))
        return buffer.get()

    def release(self, buffer: Value) -> Value:
        """Drop a reference, and return whether it was the last one to a Python object."""
        header = header_of(buffer)
        kind = header[Header.KIND]
        header[Header.REFERENCES] = references = header[Header.REFERENCES] - 1
        with when(references.equals(0)):
            self._registers[Register.ALLOWANCE] += header[Header.BYTES]
            with choice(kind.equals(BufferKind.OUTPUT)) as (output, in_arena):
                with output:
                    link = self._link_to(
                        Register.NEW_OUTPUTS, lambda each: each.address.equals(header.address)
                    )
                    words_at(link)[0] = header[Header.NEXT]
                    call_system(header[Header.FREE], header[Header.ALLOCATION])
                with in_arena:
                    self._add_gap(header)
        return references.equals(0) & kind.equals(BufferKind.OBJECT)

    def free_outputs(self, is_kept: Value | None = None) -> None:
        """Free the outputs' buffers. If `is_kept` holds, the caller gets those in a record."""
        self._free_list(self._registers + Register.NEW_OUTPUTS, is_kept)

    def clear(self) -> None:
        """Free all buffers, and all but the newest chunk."""
        self._registers[Register.GAPS] = 0
        chunk = self._registers[Register.CHUNKS]
        with when(chunk.differs(0)):
            self._free_list(words_at(chunk) + Header.NEXT)
            self._open(chunk, (self._registers + Register.GAPS).address)

    def free_chunks(self) -> None:
        """Give all of the arena back to the host."""
        self._free_list(self._registers + Register.CHUNKS)

    def _claim(self, header: Pointer, kind: BufferKind) -> Value:
        header[Header.REFERENCES], header[Header.KIND] = 1, kind
        self._registers[Register.ALLOWANCE] -= header[Header.BYTES]
        return header.address + HEADER_BYTES

    def _link_to(self, first: Register, is_wanted: Callable[[Pointer], Value]) -> Value:
        """Return the address of the word that points at a list's first wanted header, or at 0."""
        link = Variable((self._registers + first).address)

        def is_passed() -> Value:
            result, header = Variable(constant(False, BOOL, 1)), words_at(link)[0]
            with when(header.differs(0)):
                result.set(~is_wanted(words_at(header)))
            return result

        with loop_while(is_passed):
            link.set((words_at(words_at(link)[0]) + Header.NEXT).address)
        return link.get()

    def _add_gap(self, header: Pointer) -> None:
        """Give a buffer's range back, merging it with the gaps beside it."""
        start = header.address
        link = words_at(
            self._link_to(Register.GAPS, lambda gap: gap.address + gap[Header.BYTES] >= start)
        )
        near, merged = link[0], Variable(start)
        with choice(near.differs(0) & (near < start)) as (joins_one_below, stands_apart):
            with joins_one_below:
                words_at(near)[Header.BYTES] += header[Header.BYTES]
                merged.set(near)
            with stands_apart:
                header[Header.NEXT], link[0] = near, start
        gap = words_at(merged)
        with when((merged + gap[Header.BYTES]).equals(gap[Header.NEXT])):
            above = words_at(gap[Header.NEXT])
            gap[Header.BYTES] += above[Header.BYTES]
            gap[Header.NEXT] = above[Header.NEXT]

    def _grow(self, size: Value) -> Value:
        """Add a chunk with room for `size`. Return the link to its gap, or to 0 if that fails."""
        held, chunk = Variable(0), Variable(self._registers[Register.CHUNKS])
        with loop_while(lambda: chunk.differs(0)):
            held += words_at(chunk)[Header.BYTES]
            chunk.set(words_at(chunk)[Header.NEXT])
        ample = larger(4 * size, 2 * held)
        ample = where(ample > _SMALL_CHUNK, larger(ample, _LARGE_CHUNK), _SMALL_CHUNK)
        ample = smaller(ample, self._registers[Register.MEMORY_LIMIT]) & -HEADER_BYTES
        wanted = Variable(larger(ample, size))
        with loop_while(lambda: chunk.equals(0) & (wanted > 0)):
            chunk.set(self._from_host(wanted + HEADER_BYTES, Register.CHUNKS))
            wanted.set(where(wanted > size, size, 0))
        link = self._link_to(Register.GAPS, lambda gap: chunk.differs(0) & (gap.address > chunk))
        with when(chunk.differs(0)):
            self._open(chunk.get(), link)
        return link

    def _open(self, chunk: Value, link: Value) -> None:
        """Put all of a chunk into the list of gaps, at `link`."""
        gap = words_at(chunk + HEADER_BYTES)
        gap[Header.BYTES] = words_at(chunk)[Header.BYTES] - HEADER_BYTES
        gap[Header.NEXT], words_at(link)[0] = words_at(link)[0], gap.address

    def _from_host(self, size: Value, first: Register) -> Value:
        """Allocate aligned memory and put it first in a list. Return its header's address, or 0."""
        # On new memory, the faults of small pages cost five times as much as the writing.
        advise = self._system[SystemFunction.ADVISE]
        is_huge = (size > HUGE_PAGE) & advise.differs(0)
        alignment, start = where(is_huge, HUGE_PAGE, HEADER_BYTES), Variable(0)
        allocation = call_system(self._system[SystemFunction.ALLOCATE], size + alignment)
        with when(allocation.differs(0)):
            buffer = (allocation + HEADER_BYTES + alignment - 1) & -alignment
            with when(is_huge):
                call_system(advise, buffer, allocation + size + alignment - buffer, _MADV_HUGEPAGE)
            header = header_of(buffer)
            header[Header.BYTES], header[Header.NEXT] = size, self._registers[first]
            header[Header.ALLOCATION] = allocation
            header[Header.FREE] = self._system[SystemFunction.FREE]
            self._registers[first] = header.address
            start.set(header.address)
        return start.get()

    def _free_list(self, link: Pointer, is_kept: Value | None = None) -> None:
        """Empty a list of the host's allocations."""
        following = Variable(link[0])
        link[0] = 0
        with loop_while(lambda: following.differs(0)):
            header = words_at(following)
            following.set(header[Header.NEXT])
            if is_kept is None:
                call_system(header[Header.FREE], header[Header.ALLOCATION])
            else:
                with when(~is_kept | header[Header.KIND].differs(BufferKind.RETURNED)):
                    call_system(header[Header.FREE], header[Header.ALLOCATION])
