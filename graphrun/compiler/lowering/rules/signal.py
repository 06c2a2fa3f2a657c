"""Fourier transforms, windows and mel filters. A last axis of 2 holds a complex number."""

from collections.abc import Sequence
from typing import Any

from graphrun.compiler.lowering.arrays import Array, empty
from graphrun.compiler.lowering.guards import is_fixed, typical
from graphrun.compiler.lowering.launches import FLOAT, builder, launch, needs, target
from graphrun.compiler.lowering.lines import axis_as_rows
from graphrun.compiler.lowering.rules.registry import Values, own_rule, rule
from graphrun.compiler.lowering.strides import axis_order
from graphrun.ir import Node
from graphrun.ir.sizes import maximum, minimum
from graphrun.kernels import filters, fourier
from graphrun.kernels.fourier import RADICES, TABLES, Transform, plane_size
from graphrun.kernels.language import DOUBLE
from graphrun.ops import BoundOp
from graphrun.ops.common import normal_axis, with_size
from graphrun.ops.signal import SHORT_FRAME, TILT, cosine_weights, output_dtype

# A task takes fewer signals than a vector holds if they have more samples than this in all.
_SAMPLES_IN_A_TASK = 1 << 16
# Samples are numbered in 64 bits, even when squared.
_LONGEST = (1 << 31) - 1
# Up to this length, a Conv is about as fast as the FFT.
_LONGEST_AS_CONV = 256


def _count(value: Array, least: int = 1) -> Any:
    needs(value.size == 1 and least <= (count := value.elements.item()) <= _LONGEST)
    return count


def _parts(x: Array) -> list[Array]:
    """The real parts, and any imaginary ones."""
    needs(x.ndim > 1 and x.shape[-1] in (1, 2))
    return [x[..., 0]] if x.shape[-1] == 1 else [x[..., 0], x[..., 1]]


@rule("DFT")
def dft(
    x: Array, given: Array | None = None, axis: Array | None = None, *, inverse: int, onesided: int
) -> Array:
    needs(axis is None or axis.size == 1)
    parts, along = _parts(x), normal_axis(-2 if axis is None else axis.value.item(), x.ndim)
    needs(along < x.ndim - 1)
    own = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    length = own if given is None else _count(given)
    needs(0 < length <= _LONGEST)
    return _transformed(parts, along, length, bool(inverse), bool(onesided))


@rule("STFT")
def stft(
    x: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int,
) -> Array:
    needs(x.ndim in (2, 3))
    parts, step = [x] if x.ndim == 2 else _parts(x), _count(frame_step)
    length = _count(frame_length) if frame_length else window.size if window else x.shape[1]
    needs(window is None or window.shape == (length,))
    frames = [_frames(part, length, step) for part in parts]
    windows = [window.contiguous()] if window else []
    return _transformed(frames, 2, length, False, bool(onesided), *windows)


@own_rule("FourierConv")
def fourier_conv(values: Values, *, parts: Sequence[Node]) -> Array:
    """A Conv whose channels are a spectrum's real parts, and then its imaginary ones."""
    x, w = (values[name] for name in parts[0].inputs[:2])
    given, length = builder().context.bound[parts[0]].attributes, w.shape[2]
    needs(length > _LONGEST_AS_CONV and _is_smooth(length))
    step, *others = given.get("strides") or (1,)
    needs(step > 0 and not others and list(given.get("kernel_shape") or [length]) == [length])
    needs(x.dtype == FLOAT and x.ndim == 3 and x.shape[1] == 1)
    frames, window = _frames(x[:, 0], length, step), w[0, 0].contiguous()
    y = _transformed([frames], 2, length, False, True, window, is_planar=True)
    return y.transpose(0, 3, 2, 1).reshape(x.shape[0], w.shape[0], frames.shape[1])


def _frames(x: Array, length: int, step: int) -> Array:
    """A view of [batch, samples] as [batch, frames, length]."""
    (batch, samples), (of_batch, of_sample) = x.shape, x.strides
    needs(0 < length <= samples)
    shape = batch, (samples - length) // step + 1, length
    return x.view(shape, (of_batch, of_sample * step, of_sample))


def _transformed(
    parts: list[Array],
    axis: int,
    length: int,
    inverse: bool,
    onesided: bool,
    *window: Array,
    is_planar: bool = False,
) -> Array:
    """With `is_planar`, all real parts lie before all imaginary ones."""
    x, is_real = parts[0], len(parts) == 1
    needs(not onesided or is_real != inverse)
    # As in `fourier._Plan`, or else the most that it can be.
    points = length // 2 if is_real and is_fixed(length) and length % 2 == 0 else length
    kind = Transform(is_real, inverse, may_convolve=not (is_fixed(points) and _is_smooth(points)))
    size = 3 * points if kind.may_convolve else points
    # Models take the logarithm and the phase of a spectrum's quiet bins, so those need float64.
    # An inverse is computed in its own dtype, as in the numpy engine.
    dtype = x.dtype if inverse else DOUBLE
    tables = empty((2 * len(TABLES), maximum(size, length) + 16), dtype)
    launch(
        fourier.fourier_tables,
        [tables],
        length,
        block=(tables.shape[0], tables.shape[1]),
        cycles=16 * size,
        scratch=4 * dtype.itemsize * plane_size(size) if kind.may_convolve else 0,
        kind=kind,
    )
    bins, count = length // 2 + 1 if onesided and is_real else length, 2 - (onesided and inverse)
    # The signals lie side by side, along an axis that can fill a vector.
    others = [each for each in axis_order(x.strides) if each != axis]
    others.sort(key=lambda each: min(typical(x.shape[each]), 16))
    order = (x.ndim, axis, *others) if is_planar else (axis, x.ndim, *others)
    out = empty((*with_size(x.shape, axis, bins), count), x.dtype, order)
    matrices = axis_as_rows(axis, *(out[..., at] for at in range(count)), *parts)
    width = maximum(
        minimum(target().cpu.lanes, _SAMPLES_IN_A_TASK // size, matrices[0].shape[-1]), 1
    )
    launch(
        fourier.fourier_transform,
        matrices,
        length,
        x.shape[axis],
        tables,
        tables.strides[0],
        *window,
        block=(bins, width),
        cycles=out.size * (24 if kind.may_convolve else 6),
        scratch=4 * dtype.itemsize * plane_size(size * width),
        kind=kind,
        outputs=count,
        tilt=(TILT, SHORT_FRAME) if x.dtype == FLOAT and not inverse else None,
    )
    return out


def _is_smooth(length: int) -> bool:
    """Whether a length is a product of the radices."""
    factor = next((radix for radix in RADICES if length % radix == 0), 0)
    return _is_smooth(length // factor) if factor else length == 1


@rule("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(
    size: Array, *, bound: BoundOp, periodic: int, output_datatype: int, **weights: float
) -> Array:
    out = empty((length := _count(size, 0),), DOUBLE)
    launch(
        filters.cosine_window,
        [out[None]],
        length if periodic else length - 1,
        block=(1, 2048),
        cycles=12 * length,
        weights=cosine_weights(bound.node.op, **weights),
    )
    return _as_output(out, output_datatype)


@rule("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower: Array,
    upper: Array,
    *,
    output_datatype: int,
) -> Array:
    needs(lower.size == upper.size == 1)
    counts = bands, length, _ = _count(num_mel_bins, 0), _count(dft_length), _count(sample_rate)
    out = empty((length // 2 + 1, bands), DOUBLE)
    launch(
        filters.mel_filters,
        [out],
        counts,
        lower,
        upper,
        block=(256, 64),
        cycles=out.size,
        may_trap=True,
    )
    return _as_output(out, output_datatype)


def _as_output(values: Array, output_datatype: int) -> Array:
    """Cast as `ops/signal.py` does: to integers by way of float32."""
    dtype = output_dtype(output_datatype)
    for step in [FLOAT, dtype] if dtype.kind in "iu" else [dtype]:
        values = values.astype(step)
    return values
