"""BigDL's layers by family. A function's keywords are its Scala constructor's arguments."""

from graphrun.importers.bigdl.layers import (
    containers,
    convolution,
    elementwise,
    linear,
    normalization,
    operations,
    pooling,
    recurrent,
    shape,
    tables,
)
from graphrun.importers.bigdl.network import TABLE

__all__ = [
    "TABLE",
    "containers",
    "convolution",
    "elementwise",
    "linear",
    "normalization",
    "operations",
    "pooling",
    "recurrent",
    "shape",
    "tables",
]
