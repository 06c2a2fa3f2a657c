"""Products, bands and diagonals."""

import string

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import fixed
from graphrun.importers.slicing import FAR, int64
from graphrun.importers.tensorflow.ops.quantization import weights_for
from graphrun.importers.tensorflow.ops.table import tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import pad_axes, size_of


@tf_op("MatMul")
def matmul(
    b: Builder, x: Var, y: Var, *, transpose_a: bool = False, transpose_b: bool = False
) -> Var:
    x, y = b.Transpose(x, perm=[1, 0]) if transpose_a else x, weights_for(b, x, y)
    return x @ (b.Transpose(y, perm=[1, 0]) if transpose_b else y)


@tf_op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    b: Builder, x: Var, y: Var, *, adj_x: bool = False, adj_y: bool = False, Tout: int = 0
) -> Var:
    if Tout:
        x, y = x.astype(dtype_of(Tout)), y.astype(dtype_of(Tout))
    return arrays.batch_matmul(b, x, weights_for(b, x, y), adj_x, adj_y)


@tf_op("Einsum")
def einsum(b: Builder, *operands: Var, equation: str) -> Var:
    """Convert an Einsum with its equation in small letters, which every runtime takes."""
    capitals = sorted(set(equation) & set(string.ascii_uppercase))
    unused = (letter for letter in string.ascii_lowercase if letter not in equation)
    renamed = {ord(old): new for old, new in zip(capitals, unused, strict=False)}
    return b.Einsum(*operands, equation=equation.translate(renamed))


@tf_op("MatrixDeterminant")
def determinant(b: Builder, x: Var) -> Var:
    return b.Det(x)


@tf_op("Cross")
def cross(b: Builder, x: Var, y: Var) -> Var:
    def turned(vectors: Var, by: int) -> Var:
        return b.Gather(vectors, [(at + by) % 3 for at in range(3)], axis=-1)

    return turned(x, 1) * turned(y, 2) - turned(x, 2) * turned(y, 1)


@tf_op("MatrixBandPart")
def band_part(b: Builder, x: Var, lower: Var, upper: Var) -> Var:
    if lower.constant is not None and upper.constant is not None:
        limits = {"lower": lower.constant.item(), "upper": upper.constant.item()}
        return b.emit("libnd4j.matrix_band_part", x, **limits)
    rows, columns = (b.Range(0, size_of(b, x, axis), 1) for axis in (-2, -1))
    offset = columns - b.Unsqueeze(rows, [1])
    keep = ((lower < 0) | (-offset <= int64(lower))) & ((upper < 0) | (offset <= int64(upper)))
    return arrays.select(b, keep, x, b.constant(0, x.dtype))


@tf_op("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def diag(b: Builder, v: Var, k: Var | None = None, *settings: Var) -> Var:
    """Make matrices with `v` on the diagonal `k`.

    `settings` are the numbers of rows and columns, where -1 is the least, and the padding.
    """
    offset = _offset(k)
    rows, columns, padding = [fixed(x, "size and padding").item() for x in settings] or (-1, -1, 0)
    if padding:
        ones = arrays.fill(b, b.Shape(v), b.constant(True))
        on_diagonal = diag(b, ones, k, *settings[:2], b.constant(False))
        zero = b.constant(0, v.dtype)
        return arrays.select(b, on_diagonal, diag(b, v, k, *settings[:2], zero), settings[2])
    square = b.emit("libnd4j.matrix_diag", v)
    if (offset, rows, columns) == (0, -1, -1):
        return square
    above, left, length = max(-offset, 0), max(offset, 0), size_of(b, v, -1)
    # With neither size given, the matrix is square.
    is_square = rows == columns == -1
    below = left * is_square if rows == -1 else rows - above - length
    right = above * is_square if columns == -1 else columns - left - length
    return pad_axes(b, square, [above, left, below, right], None, [-2, -1])


@tf_op("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diag_part(b: Builder, x: Var, k: Var | None = None, padding: Var | None = None) -> Var:
    return b.emit("libnd4j.matrix_diag_part", _from_diagonal(b, x, _offset(k)))


@tf_op("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diag(b: Builder, x: Var, v: Var, k: Var | None = None) -> Var:
    offset = _offset(k)
    changed = b.emit("libnd4j.matrix_set_diag", _from_diagonal(b, x, offset), v)
    if not offset:
        return changed
    axis = -1 if offset > 0 else -2
    return b.Concat(b.Slice(x, [0], [abs(offset)], [axis]), changed, axis=axis)


def _offset(k: Var | None) -> int:
    offsets = {0} if k is None else set(fixed(k, "diagonal's offset").ravel().tolist())
    require(len(offsets) == 1, "it takes a band of diagonals. Only one at a time is supported.")
    return offsets.pop()


def _from_diagonal(b: Builder, x: Var, offset: int) -> Var:
    """The part of `x` whose main diagonal is the one at `offset`."""
    return b.Slice(x, [abs(offset)], [FAR], [-1 if offset > 0 else -2]) if offset else x
