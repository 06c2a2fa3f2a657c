"""TFLite's ops, by family."""

from graphrun.importers.tflite.ops import (
    control,
    detection,
    elementwise,
    indexing,
    layers,
    lookups,
    mediapipe,
    quantization,
    recurrent,
    reductions,
    shapes,
    spectra,
    warping,
)
from graphrun.importers.tflite.ops.table import tflite_op as TABLE

__all__ = [
    "TABLE",
    "control",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "lookups",
    "mediapipe",
    "quantization",
    "recurrent",
    "reductions",
    "shapes",
    "spectra",
    "warping",
]
