"""BigDL's models, 0.x and 2.x, as `saveModel` writes them."""

import re

from graphrun.errors import require
from graphrun.importers.request import ModelFile, Request
from graphrun.ir import Program

# The key and length of `moduleType`, and the start of a class's name. A file has no magic number.
_MODULE_TYPE = re.compile(rb":.com\.intel\.analytics\.(bigdl|zoo)\.", re.DOTALL)
_JAVA_STREAM = b"\xac\xed\x00\x05"
WEIGHTS_START = (3721).to_bytes(4, "big")
# The first layer's class comes after the names of the containers around it, and old weights.
_SEARCHED_BYTES = 1 << 16


def recognizes(file: ModelFile) -> bool:
    opening = bytes(file.data[:_SEARCHED_BYTES])
    if opening.startswith(_JAVA_STREAM):
        return b"com.intel.analytics" in opening
    is_module = opening[:1] in (b"\n", b"\x12", b"\x1a", b":") and _MODULE_TYPE.search(opening)
    return bool(is_module) or opening.startswith(WEIGHTS_START)


def read(file: ModelFile, request: Request) -> Program:
    require(
        file.data[:4] != _JAVA_STREAM,
        "it is a BigDL model in Java's serialization, which only BigDL reads. "
        "Load it there, and save it with saveModel or saveModule.",
    )
    require(
        file.data[:4] != WEIGHTS_START,
        "it holds only BigDL's weights. Name the model's file, and this one with --weights.",
    )
    from graphrun.importers.bigdl.model import imported

    return imported(file, request)
