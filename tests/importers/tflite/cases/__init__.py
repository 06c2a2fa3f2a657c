"""Small models that together use every TFLite op."""

from tests.importers.tflite.cases import arrays, control, elementwise, layers, quantized, two_scales
from tests.importers.tflite.support import MODELS

__all__ = ["MODELS", "arrays", "control", "elementwise", "layers", "quantized", "two_scales"]
