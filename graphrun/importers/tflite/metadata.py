"""A file's description, its metadata, and the labels and other files that are zipped onto it."""

import io
import re
import zipfile
import zlib
from base64 import b64encode
from collections.abc import Iterator

import numpy as np
import tflite

from graphrun.formats.failures import damaged
from graphrun.importers.tflite.tensors import buffer_data, text
from graphrun.ir.graph import Notes
from graphrun.limits import check_deadline, reserve

# A zip archive ends with this record, of 22 bytes if it has no comment.
_ZIP_END, _ZIP_END_BYTES = b"PK\x05\x06", 22
# Each file in the archive starts with this.
_ZIP_MEMBER = re.compile(b"PK\x03\x04")


def read_notes(data: memoryview) -> Notes:
    """Read each metadata entry and associated file by name. Binary ones are kept in Base64."""
    model, metadata = tflite.Model.GetRootAs(data), {}
    for name, content in (*_entries(model, data), *_associated_files(model, data)):
        try:
            # A version is padded with zeros.
            decoded = content.rstrip(b"\0").decode()
        except UnicodeDecodeError:
            decoded = None
        if decoded is None or "\0" in decoded:
            metadata[f"{name}.base64"] = b64encode(content).decode()
        else:
            metadata[name] = decoded
    return Notes(text(model.Description()), metadata)


def _entries(model: tflite.Model, data: memoryview) -> Iterator[tuple[str, bytes]]:
    for at in range(model.MetadataLength()):
        check_deadline()
        entry = model.Metadata(at)
        yield text(entry.Name()), bytes(buffer_data(model, entry.Buffer(), data))


def _end_of_weights(model: tflite.Model, data: memoryview) -> int:
    buffers = (buffer_data(model, at, data) for at in range(model.BuffersLength()))
    ends = (_address(buffer) + len(buffer) - _address(data) for buffer in buffers if buffer)
    return max(ends, default=0)


def _address(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def _associated_files(model: tflite.Model, data: memoryview) -> Iterator[tuple[str, bytes]]:
    has_end = _ZIP_END in bytes(data[-_ZIP_END_BYTES - 0xFFFF :])
    if not (has_end and zipfile.is_zipfile(stream := io.BytesIO(data))):
        # Weights may hold any bytes.
        if _ZIP_MEMBER.search(data, _end_of_weights(model, data)):
            raise damaged("TFLite", "it ends in the middle of its labels or other files")
        return
    try:
        with zipfile.ZipFile(stream) as archive:
            reserve([sum(member.file_size for member in archive.infolist())], 3)
            files = [(x.filename, archive.read(x)) for x in archive.infolist() if not x.is_dir()]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise damaged("TFLite", "the labels or other files at its end cannot be read") from error
    yield from files
