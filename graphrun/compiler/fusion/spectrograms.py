"""Recognises an STFT that is written as a Conv, as it often is for onnxruntime's sake."""

import numpy as np

from graphrun.compiler.fusion.nodes import FusionContext, fused_node
from graphrun.ir import Node
from graphrun.ir.builder import Builder
from graphrun.passes.upgrade import is_upgraded
from graphrun.rewrite import Match, Op, rule

# A weight may have been rounded as a wave, and again after it was multiplied by the window.
_ROUNDING = 2 * np.finfo(np.float32).eps


@rule(Op("Conv", "x", "w", where=is_upgraded))
def fuse_fourier_conv(b: Builder, m: Match, context: FusionContext) -> Node | None:
    """Its filters are a window times the cosines of all bins, then times their negated sines."""
    if not m.is_constant(m.w) or any(m.root.inputs[2:]) or not _is_fourier(m.constant(m.w)):
        return None
    given = context.bound[m.root].attributes
    is_plain = given["group"] == 1 and given["auto_pad"] in ("NOTSET", "VALID")
    if not is_plain or any(given.get("pads") or ()) or set(given.get("dilations") or ()) - {1}:
        return None
    return fused_node("FourierConv", m.nodes)


def _is_fourier(w: np.ndarray) -> bool:
    if w.dtype != np.float32 or w.ndim != 3 or w.shape[:2] != (w.shape[2] // 2 * 2 + 2, 1):
        return False
    window, length = w[0, 0], w.shape[2]
    angles = np.arange(length) * (-2 * np.pi / max(length, 1))
    turns = np.outer(np.arange(len(w) // 2), np.arange(length)) % max(length, 1)
    waves = np.concatenate([np.cos(angles)[turns], np.sin(angles)[turns]])
    return bool((abs(w[:, 0] - waves * window) <= _ROUNDING * abs(window)).all())
