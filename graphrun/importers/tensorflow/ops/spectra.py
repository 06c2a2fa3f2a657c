"""Spectra of real signals, as in `tf.signal.stft`. A complex value never reaches the program."""

from dataclasses import dataclass

from graphrun.importers.converter import fixed
from graphrun.importers.source import SourceNode
from graphrun.importers.spectra import rfft
from graphrun.importers.tensorflow.ops.elementwise import atan2
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.ir.builder import Builder, Var


@dataclass(frozen=True, repr=False)
class Complex:
    real: Var
    imag: Var

    def __repr__(self) -> str:
        return "a complex tensor"


@tf_op("RFFT", "RFFT2D")
def transform(b: Builder, x: Var, lengths: Var) -> Complex:
    pairs = rfft(b, x, fixed(lengths, "length").tolist())
    return Complex(b.Gather(pairs, 0, axis=-1), b.Gather(pairs, 1, axis=-1))


@tf_op("Real", "Imag")
def part(b: Builder, z: Complex, *, node: SourceNode) -> Var:
    return z.real if node.op == "Real" else z.imag


@tf_op("ComplexAbs")
def magnitude(b: Builder, z: Complex) -> Var:
    return b.Sqrt(z.real * z.real + z.imag * z.imag)


@tf_op("Angle")
def angle(b: Builder, z: Complex) -> Var:
    return atan2(b, z.imag, z.real)
