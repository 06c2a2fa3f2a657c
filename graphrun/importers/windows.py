"""Convolutions and pools with TensorFlow's padding, at fixed or free sizes.

All take channels first, and weights in ONNX's order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import rank_of
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import INTEGERS, integer_bounds


@dataclass(frozen=True)
class Window:
    """The window of a convolution or a pool.

    One number for each spatial axis. `padding` may list the pads before and after each.
    """

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int] | None = None
    padding: Literal["SAME", "VALID"] | Sequence[tuple[int, int]] = "VALID"

    def __post_init__(self) -> None:
        numbers = (*self.kernel, *self.strides, *(self.dilations or ()))
        require(min(numbers) > 0, "its kernel, strides and dilations must be positive.")

    @property
    def spans(self) -> list[int]:
        """How far the kernel reaches, with its dilation."""
        dilations = self.dilations or [1] * len(self.kernel)
        return [(size - 1) * step + 1 for size, step in zip(self.kernel, dilations, strict=True)]

    @property
    def attributes(self) -> dict[str, Any]:
        """The window as the attributes of an ONNX node, without its padding."""
        dilations = self.dilations if self.spans != list(self.kernel) else None
        return {"kernel_shape": self.kernel, "strides": self.strides, "dilations": dilations}


def filter_from_channels_last(b: Builder, w: Var) -> Var:
    """Transpose a filter from `[*kernel, in, out]` to `[out, in, *kernel]`."""
    rank = rank_of(w)
    return b.Transpose(w, perm=[rank - 1, rank - 2, *range(rank - 2)])


def conv(b: Builder, x: Var, w: Var, bias: Var | None, window: Window, group: int = 1) -> Var:
    """Convolve `x` with the filter `w`."""
    x, padding = _padded(b, x, window, 0)
    return b.Conv(x, w, bias, group=group, **window.attributes, **padding)


def max_pool(b: Builder, x: Var, window: Window, rounds_up: bool = False) -> Var:
    """Take each window's maximum. With `rounds_up`, a last one past the padding counts too."""
    lowest = integer_bounds(x.dtype)[0] if x.dtype in INTEGERS else -np.inf
    x, padding = _padded(b, x, window, lowest)
    return b.MaxPool(x, ceil_mode=rounds_up or None, **window.attributes, **padding)


def average_pool(
    b: Builder, x: Var, window: Window, counts_padding: bool = False, rounds_up: bool = False
) -> Var:
    """Take each window's mean. The padding is left out of it, unless `counts_padding`."""
    count = len(window.kernel)
    if window.padding == "VALID" and _spatial(x, count) == list(window.kernel):
        # Runtimes sum a pool's window in a row, which loses digits over a whole image.
        return b.ReduceMean(x, list(range(2, 2 + count)))
    padded, padding = _padded(b, x, window, 0)
    attributes = {"ceil_mode": rounds_up or None, **window.attributes}
    mean = b.AveragePool(padded, count_include_pad=counts_padding or None, **attributes, **padding)
    if padded is x or counts_padding:
        return mean
    inside, _ = _padded(b, b.Expand(b.CastLike(b.constant(1.0), x), b.Shape(x)), window, 0)
    return mean / b.AveragePool(inside, **attributes)


def conv_transpose(
    b: Builder,
    x: Var,
    w: Var,
    bias: Var | None,
    window: Window,
    output_sizes: Sequence[int | Var] | None = None,
    group: int = 1,
) -> Var:
    """The gradient of a convolution whose input has the spatial `output_sizes`.

    Each is an int or an int64 Var of one element. By default they are the largest that fit for
    SAME, and the least otherwise.
    """
    spans, strides, count = window.spans, window.strides, len(window.kernel)
    given = _spatial(x, count)
    if output_sizes is None:
        # The pads are the same for any input, so one of size 1 stands for it.
        given = [1] * count
        least = [
            span - low - high for span, (low, high) in zip(spans, _listed(window), strict=True)
        ]
        output_sizes = strides if window.padding == "SAME" else least
    wanted: Sequence[Any] = output_sizes
    before = [low for low, _ in _listed(window)]
    if window.padding == "SAME":
        before = [same_pads(b, *axis)[0] for axis in zip(wanted, spans, strides, strict=True)]
    attributes = {"group": group, **window.attributes}
    if all(isinstance(size, int) for size in (*given, *wanted)):
        axes = zip(given, strides, spans, before, wanted, strict=True)
        spare = [(size - 1) * stride + span - low - out for size, stride, span, low, out in axes]
        fits = all(-extra < stride for extra, stride in zip(spare, strides, strict=True))
        require(fits, f"its output cannot have the sizes {list(wanted)}.")
        pads, added = [*before, *(max(n, 0) for n in spare)], [max(-n, 0) for n in spare]
        return b.ConvTranspose(x, w, bias, pads=pads, output_padding=added, **attributes)
    whole = b.ConvTranspose(x, w, bias, output_padding=[s - 1 for s in strides], **attributes)
    ends = [low + size for low, size in zip(before, wanted, strict=True)]
    return b.Slice(whole, before, ends, list(range(2, 2 + count)))


def _padded(b: Builder, x: Var, window: Window, fill: float) -> tuple[Var, dict[str, Any]]:
    """The attributes that pad `x` or, where none can, `x` behind a Pad."""
    if window.padding != "SAME":
        return x, {"pads": _flat(_listed(window))}
    axes = list(zip(_spatial(x, len(window.kernel)), window.spans, window.strides, strict=True))
    if all(isinstance(size, int) or 1 in (span, stride) for size, span, stride in axes):
        pads = [same_pads(b, size or 1, span, stride) for size, span, stride in axes]
        return x, {"pads": _flat(pads)}
    # onnxruntime refuses a dilation with auto_pad, and pads wrongly if a stride exceeds the kernel.
    if window.spans == list(window.kernel) and all(span >= stride for _, span, stride in axes):
        return x, {"auto_pad": "SAME_UPPER"}
    pads = [
        same_pads(b, b.Shape(x, start=axis, end=axis + 1), span, stride)
        for axis, (_, span, stride) in enumerate(axes, 2)
    ]
    return b.Pad(x, _flat([(0, 0), (0, 0), *pads]), fill), {}


def same_pads(b: Builder, size: Any, span: int, stride: int) -> tuple[Any, Any]:
    """The pads before and after an axis that give it ceil(size / stride) windows."""
    total = span - 1 - (size + stride - 1) % stride
    total = b.Max(total, 0) if isinstance(total, Var) else max(total, 0)
    before = total / 2 if isinstance(total, Var) else total // 2
    return before, total - before


def _spatial(x: Var, count: int) -> list[Any]:
    """The sizes after the channels, with None for one that is free."""
    dims = (None,) * count if x.shape is None else x.shape[2:]
    require(len(dims) == count, f"its input must have rank {count + 2}.")
    return [dim if isinstance(dim, int) else None for dim in dims]


def _listed(window: Window) -> Sequence[tuple[int, int]]:
    return [(0, 0)] * len(window.kernel) if isinstance(window.padding, str) else window.padding


def _flat(pads: Sequence[tuple[Any, Any]]) -> list[Any]:
    return [pair[side] for side in (0, 1) for pair in pads]
