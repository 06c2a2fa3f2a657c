"""TensorFlow's ops, by family. An attribute's default is TensorFlow's, as files leave those out."""

from graphrun.importers.tensorflow.ops import (  # noqa: F401 - each adds its ops to the table.
    complex_numbers,
    control,
    decoding,
    elementwise,
    images,
    indexing,
    layers,
    lists,
    lookups,
    matrices,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    spectra,
    values,
    variables,
)
from graphrun.importers.tensorflow.ops.table import complex_op as COMPLEX_TABLE
from graphrun.importers.tensorflow.ops.table import tf_op as TABLE

__all__ = ["COMPLEX_TABLE", "TABLE"]
