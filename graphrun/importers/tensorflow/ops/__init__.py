"""TensorFlow's ops, by family. An attribute's default is TensorFlow's, as files leave those out."""

from graphrun.importers.tensorflow.ops import (  # noqa: F401 - each adds its ops to the table.
    control,
    elementwise,
    images,
    indexing,
    layers,
    lists,
    lookups,
    matrices,
    recurrent,
    reductions,
    resizing,
    shapes,
    spectra,
    values,
)
from graphrun.importers.tensorflow.ops.table import tf_op as TABLE

__all__ = ["TABLE"]
