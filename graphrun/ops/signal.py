"""Fourier transforms, windows and mel filters. A last axis of 2 holds a complex number."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphrun.concurrency import fork_guard
from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import INTEGERS, STRING, DType, dtype_name, dtype_of_code
from graphrun.limits import reserve
from graphrun.ops.common import normal_axis, scalar
from graphrun.ops.registry import op

SHORT_FRAME = 512
# A tilt far below float32's rounding puts a negative real bin at the phase +pi, as in NumPy.
# With an imaginary part of exactly 0, the atan2 that PyTorch exports would give -pi.
TILT = 1e-12


def _count(name: str, value: Tensor, least: int = 1) -> int:
    count = scalar(name, value)
    require(count >= least, f"its {name} is {count}, but must be at least {least}")
    return count


def _as_numbers(x: Tensor) -> Tensor:
    """Real or complex numbers, without the last axis."""
    require(x.ndim > 1 and x.shape[-1] in (1, 2), "its last axis must be 1 (real) or 2 (complex)")
    if x.shape[-1] == 1:
        return x[..., 0]
    return np.ascontiguousarray(x).view(np.result_type(x.dtype, np.complex64))[..., 0]


def _by_matrix(signal: Tensor, axis: int, onesided: int) -> Tensor:
    """Compute a short DFT as a matrix product. On a nearly constant frame, an FFT's differences
    cancel to exactly 0 in both parts of a bin. Models divide one part by the other for the phase,
    and count on rounding to keep them off 0."""
    frames = np.moveaxis(signal, axis, -1)
    matrix = _fourier_matrix(frames.shape[-1], bool(onesided))
    reserve((*frames.shape[:-1], matrix.shape[1]), matrix.itemsize)
    bins = (frames.reshape(-1, len(matrix)) @ matrix).astype(signal.dtype)
    return np.moveaxis(bins.reshape(*frames.shape[:-1], matrix.shape[1] // 2, 2), -2, axis)


@lru_cache(maxsize=8)
def _fourier_matrix(length: int, onesided: bool) -> Tensor:
    """The DFT matrix in float64, with the real and imaginary parts of each bin side by side."""
    turns = np.outer(np.arange(length), np.arange(length // 2 + 1 if onesided else length))
    return np.exp(turns * (-2j * np.pi / length) - 1j * TILT).view(np.float64)


def _transform(signal: Tensor, length: int, axis: int, inverse: int, onesided: int) -> Tensor:
    if onesided:
        needed = "complex" if inverse else "real"
        require(np.iscomplexobj(signal) == bool(inverse), f"with onesided, it needs {needed} input")
    require(length > 0, f"it cannot transform {length} samples")
    reserve((*signal.shape[:axis], length, *signal.shape[axis + 1 :]), 2 * signal.real.itemsize)
    is_short = length == signal.shape[axis] <= SHORT_FRAME
    if is_short and signal.dtype == np.float32 and not inverse:
        return _by_matrix(signal, axis, onesided)
    with fork_guard():
        from scipy import fft

    forward: Callable[..., Tensor] = fft.rfft if onesided else fft.fft
    backward: Callable[..., Tensor] = fft.irfft if onesided else fft.ifft
    result = np.ascontiguousarray((backward if inverse else forward)(signal, length, axis))
    return result[..., None].view(result.real.dtype)


@op("DFT", since=20, widen=True)
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Tensor:
    signal = _as_numbers(x)
    along = normal_axis(-2 if axis is None else scalar("axis", axis), x.ndim)
    require(along < signal.ndim, "it cannot transform the last axis, which holds complex numbers")
    if dft_length is not None:
        length = _count("dft_length", dft_length)
    else:
        length = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    return _transform(signal, length, along, inverse, onesided)


@op("DFT", since=17, widen=True)
def dft_with_axis_attribute(
    x: Tensor, dft_length: Tensor | None = None, *, axis: int, inverse: int, onesided: int
) -> Tensor:
    return dft(x, dft_length, np.array(axis), inverse=inverse, onesided=onesided)


@op("STFT", since=17, widen=True)
def stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    # PyTorch exports a real signal without its last axis.
    require(x.ndim in (2, 3), "its signal must have the shape [batch, length, 1 or 2]")
    signal = x if x.ndim == 2 else _as_numbers(x)
    length = signal.shape[1] if window is None else window.size
    length = length if frame_length is None else _count("frame_length", frame_length)
    require(window is None or window.shape == (length,), f"its window must have {length} samples")
    require(0 < length <= signal.shape[1], f"frames of {length} samples do not fit in its signal")
    frames = sliding_window_view(signal, length, axis=1)[:, :: _count("frame_step", frame_step)]
    reserve(frames.shape, frames.itemsize)
    if length > SHORT_FRAME and frames.dtype == np.float32:  # See `_by_matrix`.
        frames = frames.astype(np.float64)
    frames = frames if window is None else frames * window
    return _transform(frames, length, 2, 0, onesided).astype(x.dtype, copy=False)


def output_dtype(output_datatype: int) -> DType:
    """The dtype that a window or a matrix of filters is asked for in."""
    dtype = dtype_of_code(output_datatype)
    is_allowed = dtype != STRING and (dtype.kind in "iuf" or dtype.name == "bfloat16")
    require(is_allowed, f"it cannot give {dtype_name(dtype)}")
    return dtype


def _as_output(values: Tensor, output_datatype: int) -> Tensor:
    dtype = output_dtype(output_datatype)
    # By way of float32, a peak that is a hair below 1 is not cut down to the integer 0.
    return (values.astype(np.float32) if dtype in INTEGERS else values).astype(dtype)


def cosine_weights(op: str, alpha: float = 25 / 46, beta: float = 21 / 46) -> tuple[float, ...]:
    """The weight of each cosine in a window. Hamming's defaults hold until opset 29, which makes
    them attributes with other defaults."""
    fixed = {"HannWindow": (0.5, -0.5), "BlackmanWindow": (0.42, -0.5, 0.08)}
    return fixed.get(op, (alpha, -beta))


def _cosine_sum(size: Tensor, weights: Sequence[float], periodic: int, datatype: int) -> Tensor:
    length = _count("size", size, 0)
    reserve((length,), 8)
    angles = 2 * np.pi * np.arange(length) / (length if periodic else length - 1)
    terms = [weight * np.cos(order * angles) for order, weight in enumerate(weights)]
    return _as_output(np.sum(terms, axis=0), datatype)


@op("HannWindow", since=17)
def hann_window(size: Tensor, *, periodic: int, output_datatype: int) -> Tensor:
    return _cosine_sum(size, cosine_weights("HannWindow"), periodic, output_datatype)


@op("HammingWindow", since=17)
def hamming_window(
    size: Tensor, *, periodic: int, output_datatype: int, **weights: float
) -> Tensor:
    return _cosine_sum(size, cosine_weights("HammingWindow", **weights), periodic, output_datatype)


@op("BlackmanWindow", since=17)
def blackman_window(size: Tensor, *, periodic: int, output_datatype: int) -> Tensor:
    return _cosine_sum(size, cosine_weights("BlackmanWindow"), periodic, output_datatype)


@op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int,
) -> Tensor:
    """The spec does not place the triangles. These stand where its conformance case has them."""
    bands, length = _count("num_mel_bins", num_mel_bins, 0), _count("dft_length", dft_length)
    rate, bins = _count("sample_rate", sample_rate), length // 2 + 1
    lower = float(scalar("lower_edge_hertz", lower_edge_hertz))
    upper = float(scalar("upper_edge_hertz", upper_edge_hertz))
    require(
        0 <= lower <= upper <= rate / 2 + rate / length,
        "its edges must rise from 0 to at most half of the sample rate",
    )
    reserve((bins, bands + 2), 8)
    # Even steps in mel are even steps in log(700 + hertz).
    ratios = ((700 + upper) / (700 + lower)) ** (np.arange(bands + 2) / (bands + 2))
    corners = (length + 1) * ((700 + lower) * ratios - 700) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    offsets = np.arange(bins)[:, None] - peak
    widths = np.maximum(np.where(offsets < 0, peak - left, right - peak), 1)
    return _as_output(np.maximum(1 - np.abs(offsets) / widths, 0), output_datatype)
