"""onnxruntime's own ops as the standard ops that they were made from."""

from graphrun.ops.decompositions.microsoft import fused

__all__ = ["fused"]
