"""Standard ops for which ONNX has no function body, or a poor one."""

from graphrun.ops.decompositions.standard import basic, losses, normalization

__all__ = ["basic", "losses", "normalization"]
