"""Joining tensors, splitting them, and padding."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of
from graphrun.importers.pytorch.calls import AtenCall
from graphrun.importers.pytorch.ops import common as c
from graphrun.importers.pytorch.ops.shapes import at_least, meshgrid
from graphrun.importers.pytorch.ops.table import (
    Axis,
    Converted,
    Number,
    Size,
    aten,
)
from graphrun.importers.slicing import FAR, checked_count
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import sliced


@aten("cat concat concatenate", linear=True)
def cat(b: Builder, tensors: list[Converted], dim: int = 0) -> Var:
    """An empty vector may stand beside tensors of any rank."""
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]
    return b.Concat(*parts, axis=c.axis_of(parts[0], dim)) if len(parts) > 1 else parts[0]


@aten("stack", linear=True)
def stack(b: Builder, tensors: list[Converted], dim: int = 0) -> Var:
    return arrays.pack(b, tensors, c.axis_of(tensors[0], dim, 1))


@aten("hstack")
def hstack(b: Builder, tensors: list[Converted]) -> Var:
    parts = [at_least(b, x, 1) for x in tensors]
    return cat(b, parts, int(parts[0].rank != 1))


@aten("vstack row_stack")
def vstack(b: Builder, tensors: list[Converted]) -> Var:
    return cat(b, [at_least(b, x, 2) for x in tensors])


@aten("dstack")
def dstack(b: Builder, tensors: list[Converted]) -> Var:
    return cat(b, [at_least(b, x, 3) for x in tensors], 2)


@aten("column_stack")
def column_stack(b: Builder, tensors: list[Converted]) -> Var:
    return cat(b, [x if rank_of(x) > 1 else b.Unsqueeze(c.flat(b, x), [1]) for x in tensors], 1)


@aten("cartesian_prod")
def cartesian_prod(b: Builder, tensors: list[Var]) -> Var:
    columns = [c.flat(b, x) for x in meshgrid(b, tensors)]
    return stack(b, columns, 1) if len(columns) > 1 else columns[0]


@aten("block_diag")
def block_diag(b: Builder, tensors: list[Converted]) -> Var:
    blocks = [at_least(b, x, 2) for x in tensors]
    widths = [c.size(b, x, 1) for x in blocks]
    pads = ([sum(widths[:at]), sum(widths[at + 1 :])] for at in range(len(blocks)))
    return cat(b, [constant_pad(b, *pair) for pair in zip(blocks, pads, strict=True)])


@aten("pad_sequence")
def pad_sequence(
    b: Builder,
    sequences: list[Converted],
    batch_first: bool = False,
    padding_value: Number = 0.0,
    padding_side: str = "right",
) -> Var:
    lengths, longest = [c.size(b, x, 0) for x in sequences], 0
    for length in lengths:
        longest = c.most(b, longest, length)
    rows = []
    for x, length in zip(sequences, lengths, strict=True):
        sides = [0, longest - length] if padding_side == "right" else [longest - length, 0]
        rows.append(constant_pad(b, x, [0, 0] * (rank_of(x) - 1) + sides, padding_value))
    return stack(b, rows, 0 if batch_first else 1)


@aten("split_with_sizes unsafe_split_with_sizes", linear=True)
def split_with_sizes(b: Builder, x: Var, split_sizes: list[Size], dim: Axis = 0) -> Any:
    count = len(split_sizes)
    return b.Split(x, split_sizes, axis=dim, outputs=count) if count > 1 else x


@aten("split unsafe_split", linear=True)
def split(b: Builder, x: Var, split_size: Size, call: AtenCall, dim: Axis = 0) -> Any:
    if isinstance(split_size, list):
        return split_with_sizes(b, x, split_size, dim)
    whole = len(call.output_types) - 1
    rest = c.size(b, x, dim) - split_size * whole
    return split_with_sizes(b, x, [*[split_size] * whole, rest], dim)


@aten("chunk unsafe_chunk", linear=True)
def chunk(b: Builder, x: Var, chunks: int, call: AtenCall, dim: Axis = 0) -> Any:
    return split(b, x, c.quotient(b, c.size(b, x, dim) + (chunks - 1), chunks), call, dim)


@aten("tensor_split")
def tensor_split(
    b: Builder,
    x: Var,
    sections: int | None = None,
    indices: list[Size] | None = None,
    dim: Axis = 0,
) -> list[Var]:
    if sections is not None:
        each = c.quotient(b, length := c.size(b, x, dim), sections)
        longer = length - each * sections
        indices = [each * at + c.least(b, at, longer) for at in range(1, checked_count(sections))]
    return [sliced(b, x, dim, *ends) for ends in pairwise([0, *(indices or ()), FAR])]


def _add_split(name: str, axis: int) -> None:
    @aten(name)
    def split_along(
        b: Builder, x: Var, sections: int | None = None, indices: list[Size] | None = None
    ) -> list[Var]:
        return tensor_split(b, x, sections, indices, min(axis, rank_of(x) - 1))


for _axis, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    _add_split(_name, _axis)


@aten("unbind", linear=True)
def unbind(b: Builder, x: Var, call: AtenCall, dim: Axis = 0) -> list[Var]:
    return [b.Gather(x, at, axis=dim) for at in range(len(call.output_types))]


def _margins(x: Var, pad: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Before and after each axis. PyTorch lists them from the last axis back."""
    require(len(pad) % 2 == 0 and len(pad) <= 2 * rank_of(x), "its padding does not fit its input.")
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (rank_of(x) - len(pairs)) + pairs[::-1]


def _padded(b: Builder, x: Var, margins: Sequence[Any], value: Any = None, mode: Any = None) -> Var:
    pads = [pair[side] for side in (0, 1) for pair in margins]
    if all(isinstance(n, int) and n == 0 for n in pads):
        return x
    y = x if c.is_float(x) else c.widened(x)
    value = None if value is None else c.tensor(b, value, y.dtype, x.dtype)
    return b.Pad(y, pads, value, mode=mode).astype(x.dtype)


@aten("constant_pad_nd")
def constant_pad(b: Builder, x: Var, pad: list[Size], value: Number = 0) -> Var:
    is_zero = not isinstance(value, Var) and not value
    return _padded(b, x, _margins(x, pad), None if is_zero else value)


@aten("pad")
def pad_(b: Builder, x: Var, pad: list[Size], mode: str = "constant", value: Number = None) -> Var:
    if mode == "constant":
        return constant_pad(b, x, pad, value)
    modes = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    require(mode in modes, f"its mode {mode!r} is unknown.")
    margins = _margins(x, pad)
    crops = [[c.least(b, n, 0) if isinstance(n, int) else 0 for n in pair] for pair in margins]
    rest = [
        [n - cut if cut else n for n, cut in zip(*x, strict=True)]
        for x in zip(margins, crops, strict=True)
    ]
    # A negative amount crops: before the tensor wraps around, but after it is mirrored.
    if mode == "circular":
        return _padded(b, _padded(b, x, crops), rest, mode="wrap")
    return _padded(b, _padded(b, x, rest, mode=modes[mode]), crops)


@aten("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(b: Builder, x: Var, padding: list[Size]) -> Var:
    return pad_(b, x, padding, "reflect")


@aten("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(b: Builder, x: Var, padding: list[Size]) -> Var:
    return pad_(b, x, padding, "replicate")
