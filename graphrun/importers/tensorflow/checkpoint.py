"""A SavedModel's variables: an index in LevelDB's table format, and shards of raw bytes."""

import io
import math
import struct
from collections.abc import Iterator

import google_crc32c
import numpy as np

from graphrun.concurrency import cached_property
from graphrun.errors import GraphrunError, located, require
from graphrun.formats.storage.external import ExternalFiles
from graphrun.formats.storage.files import refuse_placeholder
from graphrun.importers.tensorflow import INDEX_MAGIC
from graphrun.importers.tensorflow.schema import dtype_of, fixed_shape, parsed, raw_tensor
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING
from graphrun.limits import check_deadline, reserve

_STEM = "variables/variables"
_FOOTER_BYTES = 48
_DAMAGED = "it is cut short or damaged. Download or export the model again."


class Checkpoint:
    """Reads variables by key. Nothing is read until one is asked for, as a model may have none."""

    def __init__(self, files: ExternalFiles) -> None:
        self._files = files

    def tensor(self, key: str) -> Tensor:
        """Read the variable that is stored under `key`, and verify its checksum."""
        require(key in self._entries, f"the checkpoint lacks {key!r}, so it is another model's.")
        header = parsed("BundleHeaderProto", self._entries.get("", b""))
        entry = parsed("BundleEntryProto", self._entries[key])
        require(not header.endianness, "big-endian checkpoints are not supported.")
        require(not entry.slices, f"{key!r} is saved in slices. Save it without a partitioner.")
        require(min(entry.offset, entry.size) >= 0, f"the checkpoint's entry {key!r} is damaged.")
        shard = f"{_STEM}.data-{entry.shard_id:05}-of-{header.num_shards:05}"
        data = self._files.part(shard, entry.offset, entry.size)
        dtype, shape = dtype_of(entry.dtype), fixed_shape(entry.shape)
        if dtype == STRING:
            tensor, data = _strings(bytes(data), shape)
        else:
            tensor = raw_tensor(data, dtype, shape)
        require(checksum(data) == entry.crc32c, f"{shard!r}: {_DAMAGED}")
        return tensor

    @cached_property
    def _entries(self) -> dict[str, bytes]:
        index = self._files.whole(f"{_STEM}.index")
        with located(repr(f"{_STEM}.index")):
            refuse_placeholder(index)
            return {key.decode(errors="replace"): entry for key, entry in _table(bytes(index))}


def _strings(data: bytes, shape: tuple[int, ...]) -> tuple[Tensor, memoryview]:
    """Read the strings' lengths, a checksum of those, and then the strings.

    Also gives the bytes that the entry's checksum covers, in which each length takes 4 bytes.
    """
    stream = io.BytesIO(data)
    lengths = [_varint(stream) for _ in range(math.prod(shape))]
    require(sum(lengths) + 4 == len(data) - stream.tell(), _DAMAGED)
    covered = np.array(lengths, "<u4").tobytes() + data[stream.tell() :]
    stream.read(4)
    texts = [stream.read(length).decode(errors="replace") for length in lengths]
    return np.array(texts, STRING).reshape(shape), memoryview(covered)


def checksum(data: bytes | memoryview) -> int:
    """CRC-32C, rotated and offset as LevelDB stores it."""
    crc = google_crc32c.value(np.frombuffer(data, np.uint8))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """List the keys and values of a table in LevelDB's format.

    The footer points to an index block, whose values point to the blocks of entries.
    """
    require(len(data) >= _FOOTER_BYTES and data.endswith(INDEX_MAGIC), _DAMAGED)
    footer = io.BytesIO(data[-_FOOTER_BYTES:])
    _varint(footer), _varint(footer)  # Where the unused meta index lies.
    for _, handle in _block(data, footer):
        yield from _block(data, io.BytesIO(handle))


def _block(data: bytes, handle: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    """List the keys and values of the block that `handle` points to."""
    start, size = _varint(handle), _varint(handle)
    require(size >= 4 and start + size + 5 <= len(data), _DAMAGED)
    restarts, is_compressed, stored = struct.unpack_from("<IBI", data, start + size - 4)
    require(checksum(data[start : start + size + 1]) == stored, _DAMAGED)
    require(not is_compressed, "compressed checkpoints are not supported. Save the model again.")
    stream, key, held = io.BytesIO(data[start : start + size]), b"", 0
    while stream.tell() < size - 4 * (restarts + 1):
        check_deadline()
        # A key repeats the first bytes of the one before it.
        shared, own, length = _varint(stream), _varint(stream), _varint(stream)
        key = key[:shared] + stream.read(own)
        reserve([held := held + len(key)])
        yield key, stream.read(length)


def _varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 63, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise GraphrunError(_DAMAGED)
