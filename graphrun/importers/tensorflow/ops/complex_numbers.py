"""Making complex numbers, taking them apart, and the ordinary ops when they are given some."""

from dataclasses import replace
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.complex_values import Complex, on_parts, part_dtype, product
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.elementwise import atan2
from graphrun.importers.tensorflow.ops.shapes import transpose
from graphrun.importers.tensorflow.ops.table import as_it_is, complex_op, tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import filled

# Their functions in `tf_op` take complex values, or pass any value on.
_AS_THEY_ARE = """Angle ComplexAbs Conj ConjugateTranspose Imag Real
    FFT FFT2D FFT3D IFFT IFFT2D IFFT3D IRFFT IRFFT2D IRFFT3D
    Case EnsureShape Identity IdentityN If ReadVariableOp StatelessCase StatelessIf StatelessWhile
    StopGradient While"""
# They only move, choose or add up elements.
_LINEAR = """Add AddN AddV2 BiasAdd BroadcastTo ConcatV2 Cumsum ExpandDims Fill GatherNd GatherV2
    MatrixBandPart MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3 Mean MirrorPad Neg Pack Pad PadV2
    Reshape ResourceGather ReverseV2 Roll ScatterNd Select SelectV2 Slice Split SplitV Squeeze
    StridedSlice Sub Sum TensorScatterAdd TensorScatterUpdate Tile Transpose Unpack ZerosLike"""

complex_op(*_AS_THEY_ARE.split())(as_it_is)


@complex_op(*_LINEAR.split())
def linear(b: Builder, *inputs: Any, node: SourceNode) -> Any:
    return on_parts(lambda parts: as_it_is(b, *parts, node=node), inputs)


@complex_op("Rank", "Shape", "Size")
def measure(b: Builder, z: Complex, *, node: SourceNode) -> Any:
    return as_it_is(b, z.real, node=node)


@tf_op("Complex")
def from_parts(b: Builder, real: Var, imag: Var) -> Complex:
    return Complex(b.Expand(real, b.Shape(imag)), b.Expand(imag, b.Shape(real)))


@tf_op("Real", "Imag")
def part(b: Builder, z: Complex, *, node: SourceNode) -> Var:
    return z.real if node.op == "Real" else z.imag


@tf_op("ComplexAbs")
def magnitude(b: Builder, z: Complex) -> Var:
    return z.magnitude(b)


@tf_op("Angle")
def angle(b: Builder, z: Complex) -> Var:
    return atan2(b, z.imag, z.real)


@tf_op("Conj")
def conjugate(b: Builder, z: Complex) -> Complex:
    return z.conjugate()


@tf_op("ConjugateTranspose")
def conjugate_transpose(b: Builder, z: Complex, perm: Var) -> Complex:
    return Complex(transpose(b, z.real, perm), transpose(b, -z.imag, perm))


@complex_op("Cast")
def cast(b: Builder, z: Complex, *, DstT: int) -> Var | Complex:
    """Cast to another complex dtype, or take the real part for a real one."""
    dtype = dtype_of(DstT)
    if dtype.kind == "c":
        return Complex(z.real.astype(part_dtype(dtype)), z.imag.astype(part_dtype(dtype)))
    return z.real.astype(dtype)


@complex_op("Bitcast")
def bitcast(b: Builder, z: Complex, *, type: int) -> Var:
    require(dtype_of(type) == z.real.dtype, "complex numbers can only become pairs of floats.")
    return z.pairs(b)


@complex_op("OnesLike")
def ones_like(b: Builder, z: Complex) -> Complex:
    return Complex.of(b, filled(b, z.real, 1))


def _exp(b: Builder, z: Complex) -> Complex:
    size = b.Exp(z.real)
    return Complex(size * b.Cos(z.imag), size * b.Sin(z.imag))


def _log(b: Builder, z: Complex) -> Complex:
    return Complex(b.Log(z.magnitude(b)), angle(b, z))


def _sqrt(b: Builder, z: Complex) -> Complex:
    size, half = b.Sqrt(z.magnitude(b)), angle(b, z) / 2
    return Complex(size * b.Cos(half), size * b.Sin(half))


def _is_zero(b: Builder, z: Complex) -> Var:
    return b.Equal(z.real, 0) & b.Equal(z.imag, 0)


def _zero_where(b: Builder, condition: Var, z: Complex) -> Complex:
    return Complex(b.Where(condition, 0, z.real), b.Where(condition, 0, z.imag))


def _sign(b: Builder, z: Complex) -> Complex:
    size = z.magnitude(b)
    return _zero_where(b, _is_zero(b, z), Complex(z.real / size, z.imag / size))


def _squared_distance(b: Builder, z: Complex, w: Complex) -> Complex:
    difference = Complex(z.real - w.real, z.imag - w.imag)
    return difference * difference.conjugate()


def _equal(b: Builder, z: Complex, w: Complex) -> Var:
    return b.Equal(z.real, w.real) & b.Equal(z.imag, w.imag)


_FORMULAS: dict[str, Any] = {
    "Cos": lambda b, z: Complex(b.Cos(z.real) * b.Cosh(z.imag), -b.Sin(z.real) * b.Sinh(z.imag)),
    "Div": lambda b, z, w: z / w,
    "DivNoNan": lambda b, z, w: _zero_where(b, _is_zero(b, w), z / w),
    "Equal": _equal,
    "Exp": _exp,
    "Log": _log,
    "Mul": lambda b, z, w: z * w,
    "MulNoNan": lambda b, z, w: _zero_where(b, _is_zero(b, w), z * w),
    "NotEqual": lambda b, z, w: ~_equal(b, z, w),
    "Pow": lambda b, z, w: _zero_where(b, _is_zero(b, z) & (w.real > 0), _exp(b, w * _log(b, z))),
    "RealDiv": lambda b, z, w: z / w,
    "Reciprocal": lambda b, z: ones_like(b, z) / z,
    "Rsqrt": lambda b, z: ones_like(b, z) / _sqrt(b, z),
    "Sign": _sign,
    "Sin": lambda b, z: Complex(b.Sin(z.real) * b.Cosh(z.imag), b.Cos(z.real) * b.Sinh(z.imag)),
    "Sqrt": _sqrt,
    "Square": lambda b, z: z * z,
    "SquaredDifference": _squared_distance,
}
for _name, _formula in _FORMULAS.items():
    complex_op(_name)(_formula)


@complex_op("MatMul", "Einsum")
def contract(b: Builder, *operands: Complex, node: SourceNode) -> Any:
    if len(operands) == 1:
        return linear(b, *operands, node=node)
    return product(lambda x, y: as_it_is(b, x, y, node=node), *operands)


@complex_op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    b: Builder, z: Complex, w: Complex, *, adj_x: bool = False, adj_y: bool = False
) -> Complex:
    return product(
        lambda x, y: arrays.batch_matmul(b, x, y, adj_x, adj_y),
        z.conjugate() if adj_x else z,
        w.conjugate() if adj_y else w,
    )


# Which input of a list's op, if any, is the shape of an item.
_ITEM_SHAPES = {
    "TensorListFromTensor": None,
    "TensorListGetItem": 2,
    "TensorListReserve": 0,
    "TensorListSetItem": None,
    "TensorListStack": 1,
}


@complex_op(*_ITEM_SHAPES)
def on_list(b: Builder, *inputs: Any, element_dtype: int, node: SourceNode) -> Any:
    """Convert an op on a list of complex items, which the list holds as pairs."""
    values = [x.pairs(b) if isinstance(x, Complex) else x for x in inputs]
    if (at := _ITEM_SHAPES[node.op]) is not None and values[at].rank:
        values[at] = b.Concat(values[at], [2], axis=0)
    real_type = 1 if dtype_of(element_dtype) == np.complex64 else 2
    node = replace(node, attributes={**node.attributes, "element_dtype": real_type})
    result = as_it_is(b, *values, node=node)
    gives_items = node.op in ("TensorListGetItem", "TensorListStack")
    return Complex.from_pairs(b, result) if gives_items else result
