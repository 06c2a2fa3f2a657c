"""Ops that a model applies to tensors: `keras.ops` in Keras 3, and `tf` in Keras 2.

The functions are named for Keras 3. `aliases.py` gives them TensorFlow's names too.
"""

from graphrun.importers.keras.layers.ops import (  # noqa: F401 - each adds its ops to the table.
    elementwise,
    reductions,
    shapes,
)
