"""TensorFlow Lite and LiteRT: one FlatBuffer, with quantization on its tensors."""

from graphrun.importers.request import ModelFile, Request
from graphrun.ir import Program


def recognizes(file: ModelFile) -> bool:
    return bytes(file.data[4:8]) == b"TFL3"


def read(file: ModelFile, request: Request) -> Program:
    from graphrun.importers.tflite.graphs import imported

    return imported(file.data, request)
