"""Ops whose inputs and result declare different scales, which most kernels then ignore."""

from tests.importers.tflite.files import Tensor, constant, fed, scaled
from tests.importers.tflite.support import RELU6, SAME, case, codes, flags


def first(*shape, dtype="int8"):
    return codes(*shape, dtype=dtype, quantization=scaled(0.1, -9 * (dtype == "int8")))


def second(*shape, dtype="int8", make=fed):
    return codes(*shape, dtype=dtype, make=make, quantization=scaled(0.17, 4 * (dtype == "int8")))


def result(dtype="int8"):
    return Tensor(dtype, quantization=scaled(0.23, 11 * (dtype == "int8")))


def rescaled(name, *inputs, dtype="int8", **options):
    case(name, *inputs, to=result(dtype), **options)


rescaled("RESHAPE", first(2, 3), [3, 2])
case("RESHAPE", first(2, 3), [3, 2], to="int8")
rescaled("SQUEEZE", first(1, 3), kind="Squeeze")
rescaled("TRANSPOSE", first(2, 3), [1, 0])
rescaled("SLICE", first(4), [1], [2])
rescaled("STRIDED_SLICE", first(4), [1], [3], [1], kind="StridedSlice")
rescaled("GATHER", first(4), [1, 0], kind="Gather")
rescaled("GATHER_ND", first(4), [[1]])
rescaled("EMBEDDING_LOOKUP", fed([1, 0]), second(2, 3, make=constant))
rescaled("TILE", first(2), [2])
rescaled("BROADCAST_TO", first(2), [2, 2])
rescaled("SPLIT", 0, first(4), kind="Split", num_splits=1)
rescaled("SPLIT_V", first(4), [4], 0, kind="SplitV", num_splits=1)
rescaled("PAD", first(4), [[1, 1]])
rescaled("PADV2", first(4), [[1, 1]], constant([5], "int8", quantization=result().quantization))
rescaled("REVERSE_V2", first(4), [0])
rescaled("SPACE_TO_DEPTH", first(1, 2, 2, 2), kind="SpaceToDepth", block_size=2)
rescaled("DEPTH_TO_SPACE", first(1, 2, 2, 4), kind="DepthToSpace", block_size=2)
window = {"padding": SAME, "stride_h": 1, "stride_w": 2, "filter_height": 2, "filter_width": 2}
for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
    rescaled(name, first(1, 4, 4, 8), kind="Pool2D", fused_activation_function=RELU6, **window)
rescaled("RESIZE_BILINEAR", first(1, 2, 2, 2), [4, 4], kind="ResizeBilinear")
rescaled("RESIZE_NEAREST_NEIGHBOR", first(1, 2, 2, 2), [4, 4], kind="ResizeNearestNeighbor")
for name in ("MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR"):
    left = fed([-100, -77, 101, 55], "int8", quantization=scaled(0.1, -9))
    rescaled(name, left, fed([-70, 3, 50, -9], "int8", quantization=scaled(0.17, 4)))
for name in ("SELECT", "SELECT_V2"):
    rescaled(name, flags(8), first(8), second(8))
for name in ("REDUCE_MAX", "REDUCE_MIN"):
    rescaled(name, first(2, 4), [1], kind="Reducer", xnnpack=True)
rescaled("NEG", first(8))
rescaled("SCATTER_ND", [[1]], first(1), [3])
rescaled("MATRIX_DIAG", first(3))
rescaled("MATRIX_SET_DIAG", first(2, 2), second(2))
rescaled("DYNAMIC_UPDATE_SLICE", first(4), second(2), [1])
rescaled("SPARSE_TO_DENSE", [1], [3], first(1), second(), kind="SparseToDense")
rescaled("ONE_HOT", fed([1]), 3, first(), second(), kind="OneHot", axis=-1)
case("TOPK_V2", first(5), 2, to=[result(), "int32"])
case("UNIQUE", first(5), to=[result(), "int32"], kind="Unique")
case("WHERE", fed([0, -9, 3], "int8", quantization=scaled(0.1, -9)), to="int64")

WIDE = {"dtype": "int16"}
rescaled("CONCATENATION", first(4, **WIDE), second(4, **WIDE), kind="Concatenation", **WIDE)
rescaled("REVERSE_SEQUENCE", first(2, 3, **WIDE), [2, 3], kind="ReverseSequence", seq_dim=1, **WIDE)
for dtype in ("int8", "int16"):
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        left = fed([10, 20, 12, -12], dtype, quantization=scaled(0.25))
        case(name, left, fed([10, 10, 10, -10], dtype, quantization=scaled(0.5)), to="bool")
