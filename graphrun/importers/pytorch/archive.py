"""The zip of a `.pt2`: its graph, and its weights as views of the file. No pickle is opened."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError, listing, printable, require
from graphrun.formats.failures import damaged
from graphrun.importers.pytorch import schema
from graphrun.importers.pytorch.schema import SYSTEM
from graphrun.ir import Tensor
from graphrun.limits import reserve

_SAVE_AGAIN = (
    "Save it again with torch 2.9 or later: torch.export.save(torch.export.load(FILE), 'model.pt2')"
)
# A member's header ends with the lengths of the two fields that lie between it and the data.
_MEMBER_HEADER = struct.Struct("<26xHH")
# In a larger file, the weights are not read through for their checksums, but left in place.
_CHECKSUM_UP_TO = 16 << 20


class Archive:
    """An opened `.pt2`, with the one program that it holds."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        with _zip_errors():
            self._zip = zipfile.ZipFile(_MemoryFile(data))
        members = {info.filename.partition("/")[2]: info for info in self._zip.infolist()}
        self._members = members
        require("archive_format" in members, f"it is in an older layout of .pt2. {_SAVE_AGAIN}.")
        name = self._program_name()
        text = bytes(self._member(f"models/{name}.json"))
        header = schema.parsed(text, schema.ProgramHeader)
        version = header.schema_version
        require(
            version.major == schema.MAJOR_VERSION,
            f"its graph has version {version.major}.{version.minor} of torch.export's schema, and "
            f"graphrun reads version {schema.MAJOR_VERSION}. Export it with torch 2.9 to 2.13.",
        )
        order = bytes(self._member("byteorder")) if "byteorder" in members else b"little"
        require(order == b"little", "it was saved on a big-endian machine. Save it on another.")
        self.torch_version = printable(header.torch_version)
        program = schema.parsed(text, schema.ExportedProgram)
        self.module, self.ranges = program.graph_module, program.range_constraints
        self.guards = program.guards_code
        self._payloads: dict[str, tuple[str, schema.Payload]] = {}
        for folder in ("weights", "constants"):
            path = f"data/{folder}/{name}_{folder}_config.json"
            is_pickled = f"data/{folder}/{name}.pt" in members
            require(
                not is_pickled, f"its weights are a pickle, which is never opened. {_SAVE_AGAIN}."
            )
            config = schema.parsed(bytes(self._member(path)), schema.PayloadConfig).config
            self._payloads |= {k: (f"data/{folder}/{x.path_name}", x) for k, x in config.items()}

    def storage_of(self, name: str) -> str:
        """The member that holds a tensor's bytes. Tied weights share one."""
        if name not in self._payloads:
            raise damaged(SYSTEM, f"it lacks the tensor {name!r}")
        return self._payloads[name][0]

    def tensor(self, name: str) -> Tensor:
        """A parameter, a buffer or a constant, by its full name in the module."""
        path, meta = self.storage_of(name), self._payloads[name][1].tensor_meta
        if self._payloads[name][1].use_pickle or meta is None:
            raise GraphrunError(
                f"its weight {name!r} is a pickle, which is never opened. PyTorch saves a subclass "
                "of Tensor that way, such as a quantized one. Export the model with plain tensors."
            )
        require(meta.layout == schema.STRIDED, f"its weight {name!r} is sparse. Make it dense.")
        numbers: list[Any] = [x.as_int for x in (meta.storage_offset, *meta.sizes, *meta.strides)]
        if None in numbers or len(meta.sizes) != len(meta.strides):
            raise damaged(SYSTEM, f"the tensor {name!r} has no fixed layout")
        rank, dtype, data = len(meta.sizes), meta.dtype, self._member(path)
        offset, shape, steps = numbers[0], numbers[1 : 1 + rank], numbers[1 + rank :]
        if 0 in shape:
            reserve([max(size, 1) for size in shape])
            return np.zeros(shape, dtype)
        require(
            len(data),
            f"its weight {name!r} has no values, as on the meta device or in FakeTensorMode. "
            "Export the model with its real weights.",
        )
        steps = [step * (size > 1) for size, step in zip(shape, steps, strict=True)]
        end = offset + 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
        if end * dtype.itemsize > len(data):
            raise damaged(SYSTEM, f"the tensor {name!r} reaches past its bytes")
        if np.prod(shape, dtype=float) > end:  # An expanded tensor repeats its elements.
            reserve(shape, dtype.itemsize)
        flat = np.frombuffer(data, dtype, end)
        if dtype == np.bool_:  # Machine code counts on bytes of 0 and 1.
            flat = flat.view(np.uint8) != 0
        return np.ndarray(
            shape, dtype, flat, offset * dtype.itemsize, [step * dtype.itemsize for step in steps]
        )

    def _program_name(self) -> str:
        paths = [path for path in self._members if path.startswith("models/")]
        names = [path[len("models/") : -len(".json")] for path in paths if path.endswith(".json")]
        require(
            names,
            "it holds no graph. AOTInductor's packages hold only machine code. "
            "Save the program itself: torch.export.save(program, 'model.pt2').",
        )
        require(
            len(names) == 1,
            f"it holds several programs: {listing(names)}. Save each with torch.export.save.",
        )
        return names[0]

    def _member(self, path: str) -> memoryview:
        if (info := self._members.get(path)) is None:
            raise damaged(SYSTEM, f"it lacks {path!r}")
        is_raw = info.compress_type == zipfile.ZIP_STORED
        with _zip_errors():
            if not is_raw or len(self._data) < _CHECKSUM_UP_TO or path.endswith(".json"):
                reserve([info.file_size])
                return memoryview(self._zip.read(info))
            lengths = _MEMBER_HEADER.unpack_from(self._data, info.header_offset)
        start = info.header_offset + _MEMBER_HEADER.size + sum(lengths)
        return self._data[start : start + info.file_size]


@contextmanager
def _zip_errors() -> Iterator[None]:
    """All that zipfile raises for a bad archive."""
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError),
        *(ValueError, NotImplementedError, RuntimeError, OverflowError),
    ) as error:
        raise damaged(SYSTEM, printable(str(error))[:100]) from None


class _MemoryFile(io.RawIOBase):
    """Memory as a file. BytesIO would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        at = (0, self._at, len(self._data))[whence] + offset
        if at < 0:
            raise OSError("an offset lies before its start")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        piece = bytes(self._data[self._at : None if size < 0 else self._at + size])
        self._at += len(piece)
        return piece
