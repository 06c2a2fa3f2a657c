"""The way in for every model: tell its format by content, and read it as the caller asks.

Each importer is a subpackage with two functions, `recognizes(file)` and `read(file, request)`. Its
`__init__` imports the rest only in `read`, so that asking costs nothing.
"""

import os
from importlib import import_module
from pathlib import Path
from types import ModuleType

from graphrun.errors import GraphrunError, require
from graphrun.formats import Source, read_data, read_program
from graphrun.formats.json.lookup import OpLookup
from graphrun.formats.storage.files import file_data
from graphrun.importers.request import ModelFile, Request
from graphrun.ir import Program

# Those with the surest signs come first.
FORMATS = {
    "tflite": "TFLite",
    "pytorch": "PyTorch",
    "keras": "Keras",
    "bigdl": "BigDL",
    "trees": "XGBoost or LightGBM",
    "tensorflow": "TensorFlow",
    "samediff": "SameDiff",
}


def read_model(
    source: Source, request: Request, ops: OpLookup | None = None, *, weights: bool = True
) -> Program:
    """Read a model in any format. `ops` and `weights` are as for `formats.read_program`."""
    file = _opened(source)
    package = file and format_of(file)
    require(
        request.weights is None or package == "bigdl",
        "only a BigDL model has its weights in a file that must be named. Leave out --weights.",
    )
    if file and package:
        program = _imported(package, file, request)
    elif file and not file.is_folder:
        program = request.applied(read_data(file.data, file.path, ops, weights))
    else:
        program = request.applied(read_program(source, ops, weights=weights))
    return request.with_dtypes(program)


def format_of(file: ModelFile) -> str | None:
    """Name the importer for `file`, or give None for ONNX and the JSON graph."""
    if is_plain_onnx(file.data):
        return None
    return next((name for name in FORMATS if _importer(name).recognizes(file)), None)


def _importer(package: str) -> ModuleType:
    return import_module(f"{__name__}.{package}")


def is_plain_onnx(data: memoryview) -> bool:
    """Tell whether the data starts with an `ir_version` of 3 or more.

    A SavedModel has 1 there, and a FlatBuffer has 0.
    """
    return len(data) > 2 and data[0] == 8 and data[1] >= 3 and data[2] != 0


def _opened(source: Source) -> ModelFile | None:
    if isinstance(source, bytes | bytearray | memoryview):
        return ModelFile(memoryview(bytes(source)))
    if not isinstance(source, str | os.PathLike):
        pytorch = _importer("pytorch")
        return pytorch.as_file(source) if pytorch.is_exported_program(source) else None
    path = Path(source)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for some bad names.
        return ModelFile(memoryview(b""), path, is_folder=True)
    return ModelFile(file_data(path), path)


def _imported(package: str, file: ModelFile, request: Request) -> Program:
    try:
        program = _importer(package).read(file, request)
        # These make the cut themselves, as a name there may be that of an assertion.
        return program if package in ("tensorflow", "tflite", "samediff") else request.cut(program)
    except (GraphrunError, MemoryError, RecursionError, ImportError):
        raise
    except Exception as error:
        from graphrun.formats.failures import explained  # It imports protobuf.

        raise explained(error, FORMATS[package]) from error
