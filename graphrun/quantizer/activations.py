"""Statistics of what a weight is multiplied by, which tell the rounding errors that matter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphrun.ir import Node, Tensor

# Correlations are kept within spans of so many columns, which bounds the memory and the time.
_SPAN = 512
_MOST_ROWS_PER_RUN = 512
# Few rows show correlations by chance, so the diagonal is raised by this much of its average: a
# constant, and a factor of the span's columns over the rows.
_LEAST_DAMPING, _DAMPING = 0.01, 2.0


@dataclass(frozen=True, slots=True)
class Activations:
    """The sums of `x.T @ x` over `count` rows, as one matrix for each span of columns."""

    moments: tuple[Tensor, ...]
    count: int

    @classmethod
    def of(cls, rows: Tensor) -> Activations:
        spans = np.array_split(rows, math.ceil(rows.shape[1] / _SPAN), axis=1)
        return cls(tuple(span.T @ span for span in spans), len(rows))

    def __add__(self, other: Activations) -> Activations:
        return Activations(
            tuple(map(np.add, self.moments, other.moments)), self.count + other.count
        )

    @property
    def is_usable(self) -> bool:
        """Whether the rows were finite, and not all zero."""
        return bool(0 < sum(np.trace(x, dtype=np.float64) for x in self.moments) < np.inf)

    def spans(self) -> Iterator[tuple[slice, Tensor]]:
        """Each span's columns and its damped moments, scaled so that a typical column has 1."""
        typical = np.concatenate([x.diagonal() for x in self.moments]).mean(dtype=np.float64)
        start = 0
        for moments in self.moments:
            damping = _LEAST_DAMPING + _DAMPING * len(moments) / self.count
            yield (
                slice(start, start + len(moments)),
                moments / typical + damping * np.eye(len(moments)),
            )
            start += len(moments)


def multiplied_rows(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """Some of the vectors that a product or a convolution multiplies with each output channel."""
    if node.op == "Conv":
        x = _patches(node, x, weight.shape[2:])
    places = x.shape[: -(weight.ndim - 1)]
    count = math.prod(places)
    picks = np.random.default_rng(0).choice(count, min(count, _MOST_ROWS_PER_RUN), replace=False)
    return x[np.unravel_index(picks, places)].reshape(len(picks), -1) if places else x[None]


def _patches(conv: Node, x: Tensor, kernel: tuple[int, ...]) -> Tensor:
    """A view of the shape [batch, *places, channels, *kernel]. Padding is only approximated."""
    dilations = conv.attributes.get("dilations", (1,) * len(kernel))
    reaches = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    is_padded = any(conv.attributes.get("pads", ())) or "SAME" in conv.attributes.get(
        "auto_pad", ""
    )
    if is_padded and max(reaches) > 1:
        x = np.pad(x, [(0, 0), (0, 0), *((reach // 2, reach // 2) for reach in reaches)])
    windows = sliding_window_view(x, reaches, tuple(range(2, x.ndim)))
    taps = windows[tuple(slice(None, None, step) for step in (*[1] * x.ndim, *dilations))]
    return np.moveaxis(taps, 1, x.ndim - 1)
