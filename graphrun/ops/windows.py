"""Where a sliding kernel lands: the geometry of convolution and pooling, from shapes alone."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

from graphrun.errors import require
from graphrun.ir.sizes import at_least, ceil_div, if_decidable, is_general, maximum, minimum
from graphrun.ops.common import choose

Sizes: TypeAlias = tuple[int, ...]

# Whether the pads follow from the sizes. Some exporters write "" for NOTSET.
_IS_SAME = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    """The geometry of a convolution or a pool. Each field has one entry per spatial axis.

    Tap `k` of output position `o` reads input position `o * stride + k * dilation - before`.
    With `ceil_mode`, the last window may reach past `after`: see `reach_after`.

    In a transposed convolution the roles swap: tap `k` of input position `i` adds to output
    position `i * stride + k * dilation - before`. There, a negative `after` lengthens the output.
    """

    input: Sizes
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes
    after: Sizes
    output: Sizes

    @property
    def rank(self) -> int:
        return len(self.input)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def extents(self) -> Sizes:
        """The kernel's size with its dilation."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def reach_after(self) -> Sizes:
        """How far past the input's end the last window reads."""
        axes = zip(self.input, self.extents, self.strides, self.before, self.output, strict=True)
        return tuple(
            maximum(0, (count - 1) * stride + extent - before - size)
            for size, extent, stride, before, count in axes
        )

    def trimmed(self) -> "SlidingWindow":
        """A copy without the taps that only ever read padding, so that a pool costs what it
        reads."""
        axes = []
        for at, (size, dilation) in enumerate(zip(self.input, self.dilations, strict=True)):
            last_start = (self.output[at] - 1) * self.strides[at] - self.before[at]
            first = minimum(maximum(-last_start // dilation, 0), self.kernel[at] - 1)
            last = minimum((size - 1 + self.before[at]) // dilation, self.kernel[at] - 1)
            axes.append((maximum(last - first, 0) + 1, self.before[at] - first * dilation))
        kernel, before = zip(*axes, strict=True)
        return replace(self, kernel=kernel, before=before)

    def transposed(self) -> "SlidingWindow":
        """The window of a convolution as that of its transpose, or the other way round."""
        return replace(self, input=self.output, output=self.input)


@lru_cache(maxsize=1024)
def sliding_window(
    size: Sizes,
    kernel: Sizes,
    *,
    strides: Sizes | None = None,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    at_least_one: bool = False,
) -> SlidingWindow:
    """The window of a convolution or a pool over an input whose spatial shape is `size`.

    With `at_least_one`, a kernel that overhangs by less than its stride still makes one window.
    """
    rank = len(size)
    kernel, strides, dilations, pads = _checked(rank, kernel, strides, dilations, pads)
    is_same, is_explicit = _pad_mode(auto_pad)
    axes = []
    for at, (length, stride) in enumerate(zip(size, strides, strict=True)):
        extent = (kernel[at] - 1) * dilations[at] + 1
        before, after = (pads[at], pads[rank + at]) if is_explicit else (0, 0)
        least = slack = 0
        if is_same:
            count = ceil_div(length, stride)
            before, after = _split((count - 1) * stride + extent - length, auto_pad)
        else:
            slack = length + before + after - extent
            count = slack // stride + 1
            # A partial last window counts, unless it would start in the end padding.
            if ceil_mode and is_explicit:
                count = minimum(ceil_div(slack, stride) + 1, ceil_div(before + length, stride))
            elif at_least_one and stride > 1:
                least = minimum(length, 1)
        with if_decidable:
            # It fits if any of these is positive. To ask that at once takes one guard.
            ways = count, 1 - length, least * (slack + stride)
            require(
                maximum(*ways) > 0
                if at_least_one and is_general(length)
                else any(way > 0 for way in ways),
                f"its kernel spans {extent} along axis {at + 2}, but the padded input has only "
                f"{length + before + after}. Give a larger input, or pad it",
            )
        axes.append((before, after, at_least(count, least)))
    befores, afters, output = zip(*axes, strict=True)
    _check_pads_agree(pads, befores + afters, auto_pad)
    return SlidingWindow(size, kernel, strides, dilations, befores, afters, output)


@lru_cache(maxsize=1024)
def transposed_window(
    size: Sizes,
    kernel: Sizes,
    *,
    strides: Sizes | None = None,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
) -> SlidingWindow:
    """The window of a transposed convolution. `output_padding` is taken off `after`."""
    rank = len(size)
    kernel, strides, dilations, pads = _checked(rank, kernel, strides, dilations, pads)
    extra = _per_axis("output_padding", output_padding, rank, least=0)
    is_same, is_explicit = _pad_mode(auto_pad)
    if output_shape:
        # Some exporters put the batch and channel sizes in front.
        spatial = output_shape[2:] if len(output_shape) == rank + 2 else output_shape
        output_shape = _per_axis("output_shape", spatial, rank, least=0)
    axes = []
    for at, (length, stride) in enumerate(zip(size, strides, strict=True)):
        require(
            extra[at] < max(stride, dilations[at]),
            f"its output_padding {list(extra)} must be less than its strides or dilations",
        )
        full = (length - 1) * stride + (kernel[at] - 1) * dilations[at] + 1
        if output_shape or is_same:
            count = output_shape[at] if output_shape else length * stride
            before, _ = _split(full + extra[at] - count, auto_pad)
        else:
            before, after = (pads[at], pads[rank + at]) if is_explicit else (0, 0)
            count = full + extra[at] - before - after
        with if_decidable:
            is_valid = count > 0 or length == 0
            require(is_valid, f"its output would have size {count} on axis {at + 2}")
        axes.append((before, full - before - count, at_least(count, 0)))
    befores, afters, output = zip(*axes, strict=True)
    if not output_shape:
        cut = tuple(after + more for after, more in zip(afters, extra, strict=True))
        _check_pads_agree(pads, befores + cut, auto_pad)
    return SlidingWindow(size, kernel, strides, dilations, befores, afters, output)


def conv_window(
    x_shape: Sizes,
    w_shape: Sizes,
    *,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    **geometry: Any,
) -> SlidingWindow:
    """Conv's window, from its inputs' whole shapes and its attributes, all checked."""
    _check_weights(x_shape, w_shape, group, kernel_shape)
    _check_channels(x_shape[1], w_shape[1] * group)
    return sliding_window(x_shape[2:], w_shape[2:], **geometry)


def conv_transpose_window(
    x_shape: Sizes,
    w_shape: Sizes,
    *,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    **geometry: Any,
) -> SlidingWindow:
    """ConvTranspose's window, checked. Its weights list the input's channels first."""
    _check_weights(x_shape, w_shape, group, kernel_shape)
    _check_channels(x_shape[1], w_shape[0])
    return transposed_window(x_shape[2:], w_shape[2:], **geometry)


def _check_channels(given: int, taken: int) -> None:
    with if_decidable:
        require(given == taken, f"its input has {given} channels, but its weights take {taken}")


def _check_weights(x_shape: Sizes, w_shape: Sizes, group: int, kernel_shape: Sizes | None) -> None:
    require(len(w_shape) == len(x_shape), "its input and its weights must have the same rank")
    require(len(x_shape) > 2, "its input needs a batch axis, a channel axis and a spatial axis")
    with if_decidable:
        require(
            group > 0 and w_shape[0] % group == 0,
            f"its group is {group}, but must divide the weights' first axis, of {w_shape[0]}",
        )
        is_same = kernel_shape in (None, (), w_shape[2:])
        require(is_same, "its kernel_shape is not that of its weights")


def _checked(
    rank: int, kernel: Sizes, strides: Sizes | None, dilations: Sizes | None, pads: Sizes | None
) -> tuple[Sizes, Sizes, Sizes, Sizes]:
    require(rank > 0, "its input needs a batch axis, a channel axis and a spatial axis")
    require(kernel, "it needs a kernel_shape")
    return (
        _per_axis("kernel_shape", kernel, rank, least=1),
        _per_axis("strides", strides, rank, least=1),
        _per_axis("dilations", dilations, rank, least=1),
        _per_axis("pads", pads, 2 * rank, least=0),
    )


def _per_axis(name: str, values: Sizes | None, count: int, least: int) -> Sizes:
    """An attribute with `count` entries. The least allowed value is also the default."""
    if not values:
        return (least,) * count
    require(len(values) == count, f"its {name} must have {count} entries, not {len(values)}")
    with if_decidable:
        require(min(values) >= least, f"its {name} {list(values)} must each be at least {least}")
    return values


def _pad_mode(auto_pad: str) -> tuple[bool, bool]:
    """Whether the pads keep the size, and whether they are the attribute `pads`."""
    mode = auto_pad or "NOTSET"
    return choose("auto_pad", mode, _IS_SAME), mode == "NOTSET"


def _split(total: int, auto_pad: str) -> tuple[int, int]:
    total = maximum(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _check_pads_agree(given: Sizes, used: Sizes, auto_pad: str) -> None:
    with if_decidable:
        require(
            not any(given) or given == used,
            f"its pads {list(given)} contradict its auto_pad {auto_pad!r}. Give only one of them",
        )


def pads_with_margins(
    margins: Sequence[tuple[int, int]], *, pads: Sizes | None, auto_pad: str, **_: Any
) -> Sizes | None:
    """The pads of a convolution that also does the work of a Pad with zeros before it, if any can.

    `margins` are the Pad's, for every axis. The keywords are the convolution's attributes.
    """
    added = [margin[side] for side in (0, 1) for margin in margins[2:]]
    own = pads or (0,) * len(added)
    if _pad_mode(auto_pad)[0] or (auto_pad == "VALID" and any(own)) or len(own) != len(added):
        return None
    if any(size for margin in margins[:2] for size in margin) or any(n < 0 for n in (*own, *added)):
        return None
    return tuple(map(operator.add, own, added))
