"""SameDiff's FlatBuffers, as Deeplearning4j's `save` and `asFlatFile` write them."""

import struct

from graphrun.errors import require
from graphrun.importers.request import ModelFile, Request
from graphrun.ir import Program

_ZIP, _SHARD = b"PK\x03\x04", b"SDNB"
# A FlatGraph has 9 fields, of which `variables` and `nodes` are the second and third.
_FIELDS = range(3, 17)


def recognizes(file: ModelFile) -> bool:
    return _is_sharded(file.data) or _is_flat_graph(file.data)


def read(file: ModelFile, request: Request) -> Program:
    require(
        not _is_sharded(file.data),
        "it is a SameDiff model in the .sdz or .sdnb format, which graphrun does not read. "
        'Load it in Java, and save it as a FlatBuffer with sd.asFlatFile(new File("model.fb")).',
    )
    from graphrun.importers.samediff.model import imported

    return imported(file, request)


def _is_sharded(data: memoryview) -> bool:
    return data[:4] == _SHARD or (data[:4] == _ZIP and b".sdnb" in bytes(data[:512]))


def _is_flat_graph(data: memoryview) -> bool:
    """Look for a root table with a FlatGraph's fields, since the format has no identifier."""
    try:
        (root,) = struct.unpack_from("<I", data)
        vtable = root - struct.unpack_from("<i", data, root)[0]
        size, _, _, variables, nodes = struct.unpack_from("<5H", data, max(vtable, 0))
    except struct.error:
        return False
    return 4 <= vtable < root <= 64 and (size - 4) / 2 in _FIELDS and bool(variables and nodes)
