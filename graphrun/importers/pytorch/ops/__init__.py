"""PyTorch's ops as ONNX's. See `table` for how a function is written."""

from graphrun.importers.pytorch.ops import (  # noqa: F401 - Each module adds its ops to the table.
    activations,
    arithmetic,
    complex_numbers,
    control,
    convolution,
    creation,
    images,
    indexing,
    joining,
    linalg,
    logic,
    losses,
    matrices,
    normalization,
    pooling,
    reductions,
    scatter,
    sequences,
    shapes,
    sorting,
    special,
    unary,
)
from graphrun.importers.pytorch.ops.table import TABLE

__all__ = ["TABLE"]
