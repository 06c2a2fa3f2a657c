"""Matrix products, and the merges and diagonals that are graphrun's own libnd4j ops."""

from graphrun.errors import require
from graphrun.importers import arrays
from graphrun.importers.converter import rank_of
from graphrun.importers.samediff.ops.arguments import int_list, samediff_op, with_defaults
from graphrun.importers.samediff.reader import dtype_of
from graphrun.importers.source import SourceNode
from graphrun.ir.builder import Builder, Var

_INT32 = 9
_SAME_NAME = ("mergemax", "mergeadd", "mergeavg", "matrix_diag_part", "matrix_set_diag")
_CUSTOM = {name: name for name in (*_SAME_NAME, "matrix_diag")} | {
    "MergeMax": "mergemax",
    "MatrixSetDiag": "matrix_set_diag",
    **dict.fromkeys(("mergesum", "add_n", "addn", "accumulaten", "accumulate_n"), "mergeadd"),
}


@samediff_op("matmul", "mmul")
def matmul(b: Builder, x: Var, y: Var, *, ints: list[int], floats: list[float]) -> Var:
    flip_x, flip_y, flip_result = with_defaults(ints, 0, 0, 0)
    product = _flipped(b, x, flip_x) @ _flipped(b, y, flip_y)
    (alpha,) = with_defaults(floats, 1)
    return _flipped(b, product if alpha == 1 else product * alpha, flip_result)


def _flipped(b: Builder, x: Var, wanted: int) -> Var:
    return arrays.flipped(b, x) if wanted and rank_of(x) > 1 else x


@samediff_op("xw_plus_b")
def linear(b: Builder, x: Var, weight: Var, bias: Var, *, ints: list[int]) -> Var:
    return b.Gemm(x, weight, bias, transB=ints[:1] == [1])


@samediff_op("relu_layer")
def relu_layer(b: Builder, x: Var, weight: Var, bias: Var, *, floats: list[float]) -> Var:
    y = b.Gemm(x, weight, bias)
    return b.Max(y, floats[0]) if any(floats) else b.Relu(y)


@samediff_op("tensordot", "tensormmul")
def tensordot(b: Builder, x: Var, y: Var, *, ints: list[int]) -> Var:
    """Contract two tensors. `ints` has a count and that many axes, for each operand."""
    count, letters = ints[0], "abcdefghijklmnopqrstuvwxyz"
    left, right = list(letters[: rank_of(x)]), list(letters[13:][: rank_of(y)])
    for ours, theirs in zip(ints[1 : count + 1], ints[count + 2 :], strict=True):
        right[theirs] = left[ours]
    kept = [letter for letter in left + right if (letter in left) != (letter in right)]
    return b.Einsum(x, y, equation=f"{''.join(left)},{''.join(right)}->{''.join(kept)}")


@samediff_op("triu")
def upper_triangle(b: Builder, x: Var, *, ints: list[int]) -> Var:
    return b.Trilu(x, with_defaults(ints, 0)[0])


@samediff_op(*_CUSTOM)
def custom(b: Builder, *inputs: Var, node: SourceNode) -> Var:
    return b.emit(f"libnd4j.{_CUSTOM[node.op]}", *inputs)


@samediff_op("mergemaxindex", "MergeMaxIndex")
def mergemaxindex(b: Builder, *inputs: Var, ints: list[int]) -> Var:
    return b.emit("libnd4j.mergemaxindex", *inputs).astype(dtype_of(with_defaults(ints, _INT32)[0]))


@samediff_op("mergemax_bp")
def mergemax_bp(b: Builder, *inputs: Var) -> tuple[Var, ...]:
    return b.emit("libnd4j.mergemax_bp", *inputs, outputs=len(inputs) - 1)


@samediff_op("matrix_band_part", "band_part")
def matrix_band_part(b: Builder, x: Var, *bounds: Var, ints: list[int]) -> Var:
    given = [int_list(bound, ())[0] for bound in bounds] or ints[:2]
    require(len(given) == 2, "it needs a lower and an upper bound")
    return b.emit("libnd4j.matrix_band_part", x, lower=given[0], upper=given[1])
