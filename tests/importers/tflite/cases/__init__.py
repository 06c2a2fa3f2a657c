"""Small models that together use every TFLite op."""

from tests.importers.tflite.cases import arrays, control, elementwise, layers, quantized
from tests.importers.tflite.support import CASES

__all__ = ["CASES", "arrays", "control", "elementwise", "layers", "quantized"]
