"""Fourier transforms, and the audio features of TensorFlow's speech examples."""

from graphrun.importers import spectra
from graphrun.importers.complex_values import Complex
from graphrun.importers.slicing import int64, length_of
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Builder, Var


def _lengths(b: Builder, lengths: Var) -> list[int | Var]:
    if lengths.constant is not None:
        return list(lengths.constant.tolist())
    return [b.Gather(int64(lengths), at) for at in range(length_of(lengths))]


@tf_op("FFT", "FFT2D", "FFT3D", "IFFT", "IFFT2D", "IFFT3D")
def fft(b: Builder, z: Complex, *, node: SourceNode) -> Complex:
    count = int(node.op[-2]) if node.op.endswith("D") else 1
    return Complex.from_pairs(b, spectra.fft(b, z.pairs(b), count, node.op.startswith("I")))


@tf_op("RFFT", "RFFT2D", "RFFT3D")
def rfft(b: Builder, x: Var, lengths: Var) -> Complex:
    return Complex.from_pairs(b, spectra.rfft(b, x, _lengths(b, lengths)))


@tf_op("IRFFT", "IRFFT2D", "IRFFT3D")
def irfft(b: Builder, z: Complex, lengths: Var) -> Var:
    return spectra.irfft(b, z.pairs(b), _lengths(b, lengths))


@tf_op("AudioSpectrogram")
def audio_spectrogram(
    b: Builder, audio: Var, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Var:
    return spectra.audio_spectrogram(b, audio, window_size, stride, magnitude_squared)


@tf_op("Mfcc")
def mfcc(
    b: Builder,
    spectrogram: Var,
    rate: Var,
    *,
    lower_frequency_limit: float = 20,
    upper_frequency_limit: float = 4000,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Var:
    limits = lower_frequency_limit, upper_frequency_limit
    return spectra.mfcc(
        b, spectrogram, rate, *limits, filterbank_channel_count, dct_coefficient_count
    )
