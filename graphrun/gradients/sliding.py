"""The three products of a sliding kernel. Any two of the tensors give the third's gradient.

`wide` is the tensor that the kernel slides over, and `narrow` has an element for each window. So
Conv goes from wide to narrow, and ConvTranspose from narrow to wide.
"""

from dataclasses import dataclass

import numpy as np

from graphrun.gradients.tensors import size_vector
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import pad_axes, reshaped
from graphrun.ops.windows import Sizes


@dataclass(frozen=True)
class ConvGeometry:
    """A convolution's geometry. `margins` pads `wide` to what the windows cover, or cuts it."""

    b: Builder
    margins: Var
    strides: Sizes
    dilations: Sizes
    group: int

    @property
    def space(self) -> list[int]:
        return list(range(2, 2 + len(self.strides)))

    def to_narrow(self, wide: Var, kernel: Var) -> Var:
        return self._convolved(wide, kernel, self.strides, self.dilations)

    def to_wide(self, narrow: Var, kernel: Var) -> Var:
        b, rank, margins = self.b, len(self.strides), self.margins.constant
        steps = {"strides": self.strides, "dilations": self.dilations, "group": self.group}
        if margins is None or (-margins[rank:] >= self.strides).any():
            return self._padded(b.ConvTranspose(narrow, kernel, **steps), -self.margins)
        pads, uncovered = margins.clip(0).tolist(), (-margins[rank:]).clip(0).tolist()
        return b.ConvTranspose(narrow, kernel, pads=pads, output_padding=uncovered, **steps)

    def to_kernel(self, wide: Var, narrow: Var) -> Var:
        """The kernel's gradient: a convolution with samples as channels and `narrow` as kernel."""
        b, space = self.b, self.space
        samples, sizes = size_vector(b, wide, 0), b.Shape(wide, start=2)
        channels = size_vector(b, wide, 1) / self.group
        if self.group == 1:
            by_channel = b.Transpose(wide, perm=[1, 0, *space])
        else:
            groups = reshaped(b, wide, [samples, self.group, channels, sizes])
            groups = b.Transpose(groups, perm=[2, 1, 0, *(axis + 1 for axis in space)])
            by_channel = reshaped(b, groups, [channels, samples * self.group, sizes])
        kernel = b.Transpose(narrow, perm=[1, 0, *space])
        taps = self._convolved(by_channel, kernel, self.dilations, self.strides)
        return b.Transpose(taps, perm=[1, 0, *space])

    def _convolved(self, x: Var, kernel: Var, strides: Sizes, dilations: Sizes) -> Var:
        margins, pads = self.margins.constant, None
        if margins is None or (margins < 0).any():
            x = self._padded(x, self.margins)
        else:
            pads = margins.tolist()
        return self.b.Conv(
            x, kernel, pads=pads, strides=strides, dilations=dilations, group=self.group
        )

    def _padded(self, x: Var, amounts: Var) -> Var:
        return pad_axes(self.b, x, amounts, None, self.space)


def sliding(
    b: Builder,
    wide: Var,
    narrow: Var,
    kernel: Var,
    rank: int,
    *,
    auto_pad: str = "NOTSET",
    pads: Sizes | None = None,
    strides: Sizes | None = None,
    dilations: Sizes | None = None,
    group: int = 1,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
) -> ConvGeometry:
    """The geometry of a node with these attributes, and `kernel` as its kernel's sizes."""
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    covered = (b.Shape(narrow, start=2) - 1) * strides + (kernel - 1) * dilations + 1
    total = covered - b.Shape(wide, start=2)
    if output_shape or auto_pad.startswith("SAME"):
        both = b.Max(total + (output_padding or 0), 0)
        before = both / 2 if auto_pad == "SAME_UPPER" else both - both / 2
        return ConvGeometry(b, b.Concat(before, total - before, axis=0), strides, dilations, group)
    pads = pads if pads and auto_pad != "VALID" else (0,) * (2 * rank)
    if set(strides) == {1} and not any(output_padding or ()):  # Then the sizes do not matter.
        return ConvGeometry(b, b.constant(pads, np.int64), strides, dilations, group)
    margins = b.Concat(pads[:rank], total - pads[:rank], axis=0)
    return ConvGeometry(b, margins, strides, dilations, group)
