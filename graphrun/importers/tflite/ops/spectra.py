"""The Fourier transform, and the ops that make real numbers of its result."""

from dataclasses import dataclass

from graphrun.errors import require
from graphrun.importers.converter import fixed
from graphrun.importers.source import SourceNode
from graphrun.importers.spectra import rfft
from graphrun.importers.tflite.ops.table import tflite_op
from graphrun.ir.builder import Builder, Var


@dataclass(frozen=True)
class Complex:
    """A complex tensor, with its two parts on one more axis."""

    pairs: Var


@tflite_op("RFFT2D")
def rfft_2d(b: Builder, x: Var, lengths: Var) -> Complex:
    return Complex(rfft(b, x, fixed(lengths, "lengths").tolist()))


@tflite_op("COMPLEX_ABS", "IMAG", "REAL")
def real_part(b: Builder, z: Complex, *, node: SourceNode) -> Var:
    require(isinstance(z, Complex), "its complex input must come from RFFT2D.")
    if node.op == "COMPLEX_ABS":
        return b.ReduceL2(z.pairs, [-1], keepdims=0)
    return b.Gather(z.pairs, int(node.op == "IMAG"), axis=-1)
