"""onnxruntime's own ops as standard ops. Importing a module attaches its lowerings."""

from graphrun.ops.decompositions.microsoft import (  # noqa: F401
    attention,
    block_quantized,
    experts,
    extras,
    fused,
    gated,
    group_query_attention,
    quantized,
)
