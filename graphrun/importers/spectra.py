"""Fourier transforms. ONNX has no complex ops, so the two parts lie on a last axis."""

from collections.abc import Sequence

from graphrun.importers.converter import rank_of
from graphrun.ir.builder import Builder, Var


def rfft(b: Builder, x: Var, lengths: Sequence[int]) -> Var:
    """The transform of real `x` over its last axes, which are cut or padded to `lengths`."""
    last = rank_of(x) - 1
    pairs = b.DFT(b.Unsqueeze(x, [-1]), lengths[-1], last, onesided=1)
    for axis, length in zip(range(last - 1, -1, -1), lengths[-2::-1], strict=False):
        if length != 1 or (x.shape or ())[axis] != 1:
            pairs = b.DFT(pairs, length, axis)
    return pairs
