"""Keras 2 and 3: a `.keras` archive, the same unpacked as a folder, or an `.h5` file."""

from graphrun.importers.request import ModelFile, Request
from graphrun.ir import Program

HDF5, _ZIP = b"\x89HDF", b"PK\x03\x04"


def recognizes(file: ModelFile) -> bool:
    if file.is_folder:
        return file.path is not None and (file.path / "model.weights.h5").is_file()
    if file.data[:4] != _ZIP:
        return file.data[:4] == HDF5
    # Keras writes its version first. An archive that was packed again lists its files at the end.
    head, tail = bytes(file.data[:256]), bytes(file.data[-4096:])
    return b"keras_version" in head or (b"config.json" in tail and b"model.weights." in tail)


def read(file: ModelFile, request: Request) -> Program:
    from graphrun.importers.converter import converted
    from graphrun.importers.keras.files import read_model
    from graphrun.importers.keras.graph import source_graph
    from graphrun.importers.keras.layers import TABLE

    return converted(source_graph(read_model(file), request), TABLE, request)
