"""The Fourier transform, the parts of its complex result, and audio features."""

from graphrun.errors import require
from graphrun.importers import spectra
from graphrun.importers.complex_values import Complex
from graphrun.importers.converter import fixed
from graphrun.importers.source import SourceNode
from graphrun.importers.tflite.ops.table import CustomOptions, tflite_op
from graphrun.ir.builder import Builder, Var


@tflite_op("RFFT2D")
def rfft_2d(b: Builder, x: Var, lengths: Var) -> Complex:
    return Complex.from_pairs(b, spectra.rfft(b, x, fixed(lengths, "lengths").tolist()))


@tflite_op("COMPLEX_ABS", "IMAG", "REAL")
def real_part(b: Builder, z: Complex, *, node: SourceNode) -> Var:
    require(isinstance(z, Complex), "its input must be complex.")
    if node.op == "COMPLEX_ABS":
        return z.magnitude(b)
    return z.real if node.op == "REAL" else z.imag


@tflite_op("AudioSpectrogram")
def audio_spectrogram(b: Builder, audio: Var, *, custom_options: bytes) -> Var:
    option = CustomOptions(custom_options).number
    window_size, stride = int(option("window_size")), int(option("stride"))
    is_squared = bool(option("magnitude_squared", 0))
    return spectra.audio_spectrogram(b, audio, window_size, stride, is_squared)


@tflite_op("Mfcc")
def mfcc(b: Builder, spectrogram: Var, rate: Var, *, custom_options: bytes) -> Var:
    """Compute MFCCs. LiteRT reads each option as an integer, even the limits in hertz."""
    option = CustomOptions(custom_options).number
    lower, upper = (int(option(f"{side}_frequency_limit")) for side in ("lower", "upper"))
    bands, count = int(option("filterbank_channel_count")), int(option("dct_coefficient_count"))
    return spectra.mfcc(b, spectrogram, rate, lower, upper, bands, count)
