"""SameDiff's ops by family, under their `opName`.

Arguments are positional: a function's `ints`, `floats` and `bools` are libnd4j's INT_ARG, T_ARG and
B_ARG. `types` holds the codes of the outputs' dtypes.
"""

from graphrun.importers.samediff.ops import (
    attention,
    convolution,
    elementwise,
    lists,
    matrices,
    recurrent,
    reductions,
    shape,
)
from graphrun.importers.samediff.ops.arguments import TABLE

__all__ = [
    "TABLE",
    "attention",
    "convolution",
    "elementwise",
    "lists",
    "matrices",
    "recurrent",
    "reductions",
    "shape",
]
