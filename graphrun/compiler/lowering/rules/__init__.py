"""How each op is lowered to kernels, one module per family. Importing one registers its rules."""

from graphrun.compiler.lowering.rules import (  # noqa: F401
    attention,
    block_quantized,
    caches,
    control_flow,
    convolution,
    copies,
    dequantized,
    elementwise,
    embeddings,
    features,
    fused,
    indexing,
    linalg,
    losses,
    microsoft,
    ml,
    normalization,
    pooling,
    quantized,
    random,
    ranges,
    recurrent,
    reductions,
    resize,
    sampling,
    scatter,
    selection,
    sequences,
    signal,
    trees,
    variadic,
    views,
)
from graphrun.compiler.lowering.rules.registry import ops_with_rules, takes_epilogue

__all__ = ["ops_with_rules", "takes_epilogue"]
