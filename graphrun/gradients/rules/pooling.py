"""Pools."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.gradients.registry import rule
from graphrun.gradients.rules.indexing import last_written
from graphrun.gradients.sliding import ConvGeometry, sliding
from graphrun.gradients.tensors import nonzero, scattered_back, size_vector
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import filled, flat, pad_axes, reshaped, shaped_like
from graphrun.ops.windows import Sizes


@rule("MaxPool")
def max_pool(b: Builder, g: Var, y: Var, x: Var, *, storage_order: int = 0, **geometry: Any) -> Var:
    """The first maximum of each window gets the gradient. A window of padding alone has none."""
    _, sources = b.MaxPool(x, outputs=2, **geometry)
    return scattered_back(b, b.Where(sources < 0, 0, g), sources, x)


@rule("MaxUnpool")
def max_unpool(b: Builder, g: Var, y: Var, x: Var, indices: Var, *_: Var, **__: Any) -> Var:
    g, indices, updates = (flat(b, value) for value in (g, indices, x))
    return shaped_like(b, last_written(b, g, indices, updates, b.ScatterElements, b.Gather), x)


@rule("AveragePool")
def average_pool(
    b: Builder, g: Var, y: Var, x: Var, *, count_include_pad: int = 0, **geometry: Any
) -> Var:
    slide, taps = _windows(b, g, y, x, **geometry)
    margins = slide.margins.constant
    is_inside = margins is not None and (margins <= 0).all()
    overhangs = geometry.get("ceil_mode") and not geometry["auto_pad"].startswith("SAME")
    is_dilated = max(slide.dilations) > 1  # Then the overhang counts as padding.
    if is_inside or (count_include_pad and (is_dilated or not overhangs)):
        return _spread(b, g / math.prod(geometry["kernel_shape"]), x, slide, taps)
    # Count the taps of each window. Those that reach past the padding never count.
    counted, counter = filled(b, g, 1, [1, 1, b.Shape(x, start=2)]), slide
    if count_include_pad and (pads := geometry.get("pads")):
        counted = pad_axes(b, counted, pads, 1, slide.space)
        counter = replace(slide, margins=slide.margins - pads)
    return _spread(b, g / nonzero(b, counter.to_narrow(counted, taps)), x, slide, taps)


@rule("LpPool")
def lp_pool(b: Builder, g: Var, y: Var, x: Var, *, p: float, **geometry: Any) -> Var:
    shares = _spread(b, g / nonzero(b, y) ** (p - 1), x, *_windows(b, g, y, x, **geometry))
    return shares * _signed_power(b, x, p - 1)


def _windows(
    b: Builder, g: Var, y: Var, x: Var, *, kernel_shape: Sizes, ceil_mode: int = 0, **geometry: Any
) -> tuple[ConvGeometry, Var]:
    """The pool's windows, and the kernel that sums each."""
    slide = sliding(b, x, y, b.constant(kernel_shape, np.int64), len(kernel_shape), **geometry)
    return slide, filled(b, g, 1, [1, 1, *kernel_shape])


def _spread(b: Builder, g: Var, x: Var, slide: ConvGeometry, taps: Var) -> Var:
    """Each window's element of `g`, added to all that the window covers."""
    planes = reshaped(b, g, [size_vector(b, x, 0) * size_vector(b, x, 1), 1, b.Shape(g, start=2)])
    return shaped_like(b, slide.to_wide(planes, taps), x)


@rule("GlobalLpPool")
def global_lp_pool(b: Builder, g: Var, y: Var, x: Var, *, p: float) -> Var:
    return g / nonzero(b, y) ** (p - 1) * _signed_power(b, x, p - 1)


def _signed_power(b: Builder, x: Var, power: float) -> Var:
    return x if power == 1 else b.Sign(x) * abs(nonzero(b, x)) ** power
