"""Writes a library's weights: each distinct constant once, in the form that kernels read."""

from array import array
from typing import BinaryIO

import google_crc32c
import numpy as np
import xxhash

from graphrun.ir import Tensor
from graphrun.kernels.opcodes import HEADER_BYTES, HUGE_PAGE

# Each chunk is checked as four equal parts.
CHUNK_BYTES, _PARTS = HUGE_PAGE, 4
# Linux maps as one page what was written at once: a whole chunk, or in the cold part so much.
_COLD_WRITE_BYTES = 64 << 10
_MAGIC = b"graphrun weights"


class WeightsWriter:
    """Appends constants to a file. The library holds its `size`, `checksums` and `cold_offset`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._pending = file, bytearray()
        self._offsets: dict[bytes, int] = {}
        self.size, self.checksums = 0, array("I")
        self.cold_offset, self._write_bytes = 0, CHUNK_BYTES
        self._append(_MAGIC)

    def add(self, tensor: Tensor) -> int:
        """Return the offset of a tensor's bytes, which are written unless they are there."""
        data = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data
        if (digest := xxhash.xxh3_128_digest(data)) not in self._offsets:
            self._offsets[digest] = self.size
            self._append(data)
        return self._offsets[digest]

    def start_cold_part(self) -> None:
        """Say that a run may read little of what follows, as of a table of embeddings.

        The library gives those pages back once it has checked them.
        """
        self.cold_offset, self._write_bytes = self.size, _COLD_WRITE_BYTES

    def finish(self) -> None:
        """Write the last chunk."""
        self._append(bytes(HEADER_BYTES))  # So that an empty tensor's address is in the file too.
        self._write_chunk()

    def _append(self, data: bytes | memoryview) -> None:
        """Add bytes, and zeros up to the next cache line."""
        for rest in (memoryview(data), memoryview(bytes(-len(data) % HEADER_BYTES))):
            self.size += len(rest)
            while len(rest) >= (room := CHUNK_BYTES - len(self._pending)):
                self._pending += rest[:room]
                rest = rest[room:]
                self._write_chunk()
            self._pending += rest

    def _write_chunk(self) -> None:
        chunk, part = memoryview(self._pending), len(self._pending) // _PARTS
        parts = (bytes(chunk[at * part :][:part]) for at in range(_PARTS))
        self.checksums.extend(map(google_crc32c.value, parts))
        for start in range(0, len(chunk), self._write_bytes):
            self._file.write(chunk[start : start + self._write_bytes])
        self._pending = bytearray()
