"""Fourier transforms, spectrograms and MFCCs. A last axis of 2 holds a complex number's parts."""

import math
from collections.abc import Sequence

import numpy as np

from graphrun.errors import require
from graphrun.importers.converter import rank_of
from graphrun.ir.builder import Builder, Var
from graphrun.limits import reserve
from graphrun.ops.portable import pad_axes, size_of

# The least energy of a mel band, which keeps its logarithm finite.
_ENERGY_FLOOR = 1e-12


def fft(b: Builder, pairs: Var, count: int, inverse: bool = False) -> Var:
    """The complex transform over the last `count` axes."""
    last = rank_of(pairs) - 2
    for axis in range(last, last - count, -1):
        pairs = b.DFT(pairs, None, axis, inverse=inverse)
    return pairs


def rfft(b: Builder, x: Var, lengths: Sequence[int | Var]) -> Var:
    """The transform of real `x` over its last axes, which are cut or padded to `lengths`."""
    last = rank_of(x) - 1
    pairs, length = b.Unsqueeze(x, [-1]), lengths[-1]
    if isinstance(length, int):
        pairs = b.DFT(pairs, length, last, onesided=1)
    else:
        pairs = b.Slice(_transformed(b, pairs, length, last), [0], [length / 2 + 1], [last])
    for axis, length in zip(range(last - 1, -1, -1), lengths[-2::-1], strict=False):
        if length != 1 or (x.shape or ())[axis] != 1:
            pairs = _transformed(b, pairs, length, axis)
    return pairs


def _transformed(
    b: Builder, pairs: Var, length: int | Var, axis: int, inverse: bool = False
) -> Var:
    """Transform one axis, which is cut or padded to `length`."""
    if isinstance(length, int):
        return b.DFT(pairs, length, axis, inverse=inverse)
    # onnxruntime infers wrong sizes from a computed length, and then fails in another node.
    pairs = pad_axes(b, pairs, [0, length - size_of(b, pairs, axis)], None, [axis])
    return b.DFT(pairs, None, axis, inverse=inverse)


def irfft(b: Builder, pairs: Var, lengths: Sequence[int | Var]) -> Var:
    """The inverse of `rfft`. The spectrum is mirrored first, as few runtimes invert half of one."""
    last, length = rank_of(pairs) - 2, lengths[-1]
    for axis, size in zip(range(last - 1, -1, -1), lengths[-2::-1], strict=False):
        pairs = _transformed(b, pairs, size, axis, inverse=True)
    bins = b.Range(0, length, 1)
    mirrored = b.Min(bins, length - bins)
    conjugating = b.Where(b.Unsqueeze(mirrored < bins, [1]), np.array([1.0, -1.0]), 1)
    whole = b.Gather(pairs, mirrored, axis=last) * conjugating.astype(pairs.dtype)
    return b.Gather(b.DFT(whole, None, last, inverse=1), 0, axis=-1)


def audio_spectrogram(
    b: Builder, audio: Var, window_size: int, stride: int, magnitude_squared: bool
) -> Var:
    """From [samples, channels] to [channels, frames, bins], with a periodic Hann window."""
    require(window_size > 1 and stride > 0, "its window_size or its stride is too small.")
    reserve([window_size], 8)
    starts = b.Range(0, size_of(b, audio, 0) - (window_size - 1), stride)
    places = b.Unsqueeze(starts, [1]) + np.arange(window_size)
    frames = b.Gather(b.Transpose(audio, perm=[1, 0]), places, axis=1)
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window_size) / window_size)
    # In float64, as in TensorFlow: a logarithm often follows, which magnifies the quiet bins.
    pairs = rfft(b, frames.astype(np.float64) * window, [1 << (window_size - 1).bit_length()])
    power = b.ReduceSumSquare(pairs, [-1], keepdims=0)
    return (power if magnitude_squared else b.Sqrt(power)).astype(np.float32)


def mfcc(
    b: Builder, spectrogram: Var, rate: Var, lower: float, upper: float, channels: int, count: int
) -> Var:
    """The first `count` cepstral coefficients of a power spectrogram, from `channels` mel bands."""
    require(0 <= lower < upper, "its frequency limits must rise from 0 or more.")
    require(0 < count <= channels, "it needs at least as many mel bands as coefficients.")
    reserve([channels, count], 8)
    weights = _mel_weights(b, size_of(b, spectrogram, -1), rate, lower, upper, channels)
    energies = b.Max(b.Sqrt(spectrogram) @ weights.astype(np.float32), _ENERGY_FLOOR)
    angles = np.outer(np.arange(channels) + 0.5, np.arange(count)) * (np.pi / channels)
    return b.Log(energies) @ (np.cos(angles) * math.sqrt(2 / channels)).astype(np.float32)


def _mel_weights(b: Builder, bins: Var, rate: Var, lower: float, upper: float, bands: int) -> Var:
    """A [bins, bands] matrix of triangles that are evenly spaced on the mel scale."""
    numbers = b.Unsqueeze(b.Range(0, bins, 1), [1]).astype(np.float64)
    step = 0.5 * rate.astype(np.float64) / (bins - 1).astype(np.float64)
    is_used = (numbers >= b.Floor(1.5 + lower / step)) & (numbers <= upper / step)
    first, last = (math.log1p(hertz / 700) for hertz in (lower, upper))
    position = (b.Log(1 + numbers * step / 700) - first) * ((bands + 1) / (last - first))
    return b.Where(is_used, b.Max(1 - abs(position - np.arange(1.0, bands + 1)), 0), 0)
