"""Keras's layers and ops, by family. Each follows the current Keras 3, or tf_keras for Keras 2."""

from graphrun.importers.keras.layers import (  # noqa: F401 - each adds its layers to the table.
    activations,
    aliases,
    attention,
    convolutions,
    core,
    graph_ops,
    merging,
    normalization,
    ops,
    preprocessing,
    recurrent,
    reshaping,
)
from graphrun.importers.keras.layers.table import layer as TABLE

__all__ = ["TABLE"]
