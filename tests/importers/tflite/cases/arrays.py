from itertools import product

import numpy as np
from flatbuffers import flexbuffers

from tests.importers.tflite.files import constant, fed, scaled
from tests.importers.tflite.support import (
    RNG,
    case,
    chain,
    codes,
    flags,
    integers,
    numbers,
    op,
    positive,
    x,
)

for name, keep in product(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), (0, 1)):
    case(name, x(2, 3, 4), [-1, 0, 2] if keep else 1, kind="Reducer", keep_dims=keep)
for name in ("REDUCE_ALL", "REDUCE_ANY"):
    case(name, flags(6, 2), [1], to="bool", kind="Reducer")
case("ARG_MAX", x(2, 3, 4), -2, to="int32", kind="ArgMax", output_type=2)
case("ARG_MIN", integers(4, 9), [1], to="int64", kind="ArgMin", output_type=4)
case("CUMSUM", x(3, 4), 1, kind="Cumsum", exclusive=True, reverse=True)
case("TOPK_V2", integers(3, 9), 4, to=["int32", "int32"])
case("UNIQUE", integers(12), to=["int32", "int32"], kind="Unique")
case("SEGMENT_SUM", x(4, 2), fed([0, 0, 1, 1]))
for name in ("MAX", "MIN", "PROD", "SUM"):
    case(f"UNSORTED_SEGMENT_{name}", x(4, 2), fed([2, -3, 0, 2]), 3)
case("UNSORTED_SEGMENT_MAX", integers(4, 2), fed([2, -1, 0, 2]), 3, to="int32")
case("UNSORTED_SEGMENT_SUM", x(2, 3, 4), fed([[2, 0, 2], [1, 1, 0]]), 3)
case("ARG_MAX", flags(4, 5), 1, to="int32", kind="ArgMax", output_type=2)
case("UNIQUE", fed([0.5, 0.25, 0.5]), to=["float32", "int32"], kind="Unique")

case("RESHAPE", x(2, 3, 4), [4, -1])
case("RESHAPE", x(2, 3, 4), fed([4, -1]))
case("RESHAPE", x(2, 3, 4), kind="Reshape", new_shape=np.int32([-1, 2]))
case("RESHAPE", x(2, 1, 4, free=[0]), [-1, 4])
case("RESHAPE", x(2, 4, free=[0]), [1, -1, 4])
case("RESHAPE", x(2, 4, free=[0, 1]), [1, 4, -1])
case("SQUEEZE", x(1, 3, 1), kind="Squeeze", squeeze_dims=np.int32([-1]))
case("RESHAPE", x(1, 1), kind="Reshape", new_shape=np.int32([0]))
for before, after in (((1, 6), (2, 3)), ((2, 1, 3), (3, 2)), ((2, 3), (2, 1, 3)), ((6, 1), (1, 6))):
    case("RESHAPE", x(*before), after)
case("SQUEEZE", x(1, 3, 1), kind="Squeeze")
case("EXPAND_DIMS", x(2, 3), -1)
case("TRANSPOSE", x(2, 3, 4), [1, -1, 0])
case("SHAPE", x(2, 3, free=[1]), to="int64", kind="Shape", out_type=4)
case("RANK", x(2, 3), to="int32")
case("CONCATENATION", x(2, 3), x(2, 1), kind="Concatenation", axis=-1)
case("PACK", x(2, 3), x(2, 3), kind="Pack", values_count=2, axis=-2)
case("UNPACK", x(3, 2), to=["float32"] * 2, kind="Unpack", num=2, axis=-1)
case("TILE", x(2, 3), [2, 1])
case("BROADCAST_TO", x(3, 1), fed([2, 3, 4]))
case("BROADCAST_ARGS", fed([3, 1]), fed([2, 1, 4]), to="int32")
case("BROADCAST_ARGS", fed([3]), fed([1, 2, 1]), to="int32")
case("FILL", fed([2, 3]), fed(1.5))
case("RANGE", fed(7), fed(1), -2, to="int32")
case("ONE_HOT", fed([[0, -1], [2, 5]]), 3, 2.0, -1.0, kind="OneHot", axis=1)
case("PAD", x(2, 3), [[0, 1], [2, 0]])
case("PADV2", x(2, 3), fed([[0, 1], [2, 0]]), 1.5)
for mode in (0, 1):
    case("MIRROR_PAD", x(3, 4), [[0, 2], [3, 1]], kind="MirrorPad", mode=mode)
case("MATRIX_DIAG", x(2, 3))
case("MATRIX_DIAG", x(2, 4, 3))
case("MATRIX_SET_DIAG", x(4, 2), x(2))
case("MATRIX_SET_DIAG", x(2, 5, 4, 3), x(2, 5, 3))
for shape in ((2, 3, 4), (2, 4, 3)):
    case("MATRIX_SET_DIAG", x(*shape), x(2, 3))
case("SPACE_TO_BATCH_ND", x(2, 5, 4, 2, free=[0]), [3, 2], [[1, 0], [0, 2]])
case("BATCH_TO_SPACE_ND", x(12, 2, 3, 2, free=[0]), [3, 2], [[1, 0], [0, 2]])

for masks in (
    {},
    {"begin_mask": 1, "end_mask": 2},
    {"shrink_axis_mask": 1},
    {"new_axis_mask": 1},
    {"ellipsis_mask": 1},
):
    case("STRIDED_SLICE", x(4, 5, 6), [1, -1], [3, 0], [1, -2], kind="StridedSlice", **masks)
case("STRIDED_SLICE", x(4, 5), fed([1, 2]), [2, 2], [1, 1], kind="StridedSlice", offset=True)
case("SLICE", x(4, 5), fed([1, 2]), [2, -1])
case("SPLIT", -1, x(2, 6), to=["float32"] * 3, kind="Split", num_splits=3)
case("SPLIT_V", x(2, 6), [1, -1, 2], 1, to=["float32"] * 3, kind="SplitV", num_splits=3)
case("GATHER", x(2, 3, 4), fed([[0, 2]]), kind="Gather", axis=1)
case("GATHER", x(2, 3, 4), fed([[0, 2], [3, 1]]), kind="Gather", axis=2, batch_dims=1)
case("GATHER_ND", x(2, 3, 4), fed([[0, 2], [1, 1]]))
case("EMBEDDING_LOOKUP", fed([2, 0]), numbers(3, 4))
case("SCATTER_ND", fed([[1], [0], [1]]), x(3, 2), [4, 2])
case("SPARSE_TO_DENSE", fed([[0, 1], [1, 2]]), [2, 3], x(2), 0.5, kind="SparseToDense")
case("SPARSE_TO_DENSE", fed([0, 3]), [5], 1.0, 0.5, kind="SparseToDense")
case("DYNAMIC_UPDATE_SLICE", x(4, 5), x(2, 2), fed([1, 9]))
case("DYNAMIC_UPDATE_SLICE", x(4, 5), x(2, 2), fed([-1, 0]))
case("REVERSE_V2", x(2, 3, 4), [1])
case("REVERSE_SEQUENCE", x(4, 2, 3), fed([2, 4, 1]), kind="ReverseSequence", seq_dim=0, batch_dim=2)
case("WHERE", flags(3, 4), to="int64")

for part, lengths in (("REAL", [4, 8]), ("IMAG", [2, 4]), ("COMPLEX_ABS", [1, 8])):
    chain(
        part,
        op("RFFT2D", x(2, 3, 6), lengths, to="complex64"),
        lambda z: op("RESHAPE", z, [2, 1, -1], to="complex64"),
        lambda z: op("SQUEEZE", z, to="complex64", kind="Squeeze", squeeze_dims=np.int32([-2])),
        lambda z, part=part: op(part, z),
    )


def on_spectrum(name, *operands, **options):
    """The op on a complex value, whose result is seen through its imaginary part."""
    chain(
        f"complex {name}",
        op("RFFT2D", x(2, 3, 6), [2, 4], to="complex64"),
        lambda z: op(name, z, *operands, to="complex64", **options),
        lambda z: op("IMAG", z),
    )


on_spectrum("MUL", constant([1 + 2j, -3j, 0.5], "complex64"), kind="Mul")
on_spectrum("TRANSPOSE", [2, 0, 1])
on_spectrum("SLICE", [0, 1, 1], [2, 1, 2])
on_spectrum("STRIDED_SLICE", [0, 0, 1], [2, 2, 3], [1, 1, 1], kind="StridedSlice")
on_spectrum("EXPAND_DIMS", -1)
on_spectrum("TILE", [1, 2, 1])
on_spectrum("CAST")
for last in ("CAST", "IMAG", "COMPLEX_ABS"):
    chain("complex CAST", op("CAST", x(3), to="complex64"), lambda z, last=last: op(last, z))
chain(
    "complex SHAPE",
    op("RFFT2D", x(2, 3, 6), [2, 4], to="complex64"),
    lambda z: op("SHAPE", z, to="int32", kind="Shape", out_type=2),
)
for is_squared in (False, True):
    settings = {"window_size": 6, "stride": 4, "magnitude_squared": is_squared}
    case("AudioSpectrogram", x(21, 2), custom_options=bytes(flexbuffers.Dumps(settings)))
settings = {"lower_frequency_limit": 120.9, "upper_frequency_limit": 3500.0}
settings |= {"filterbank_channel_count": 7, "dct_coefficient_count": 5}
case("Mfcc", positive(2, 3, 33), 8000, custom_options=bytes(flexbuffers.Dumps(settings)))

corners = RNG.random((12, 2), np.float32) / 2
boxes = np.hstack([corners, corners + 0.5])
case("NON_MAX_SUPPRESSION_V4", fed(boxes), x(12), 9, 0.3, -1.0, to=["int32"] * 2)
case(
    "NON_MAX_SUPPRESSION_V5", fed(boxes), x(12), 2, 0.3, -1.0, 0.0, to=["int32", "float32", "int32"]
)
case("NON_MAX_SUPPRESSION_V4", fed(boxes), positive(12), 9, 0.7, 0.2, to=["int32"] * 2)
SCORED = ["int32", "float32", "int32"]
case("NON_MAX_SUPPRESSION_V5", fed(boxes), positive(12), 9, 0.6, 0.2, 0.4, to=SCORED)
# The first two overlap by exactly the threshold, and the last has exactly the least score.
touching, scores = fed([[0.0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]), fed([0.9, 0.8, 0.25])
case("NON_MAX_SUPPRESSION_V5", touching, scores, 3, 0.5, 0.25, 0.0, to=SCORED)


def detection(encodings, scores, anchors, **changes):
    settings = {"max_detections": 4, "max_classes_per_detection": 1, "num_classes": 3}
    settings |= {"nms_score_threshold": 0.25, "nms_iou_threshold": 0.4, "detections_per_class": 1}
    settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    options = {
        "to": ["float32"] * 4,
        "custom_options": bytes(flexbuffers.Dumps(settings | changes)),
    }
    case("TFLite_Detection_PostProcess", encodings, scores, anchors, **options)


apart = boxes * [3, 3, 1, 1]
detection(x(1, 12, 4), positive(1, 12, 4), apart)
detection(x(1, 12, 6), positive(1, 12, 3), apart, max_classes_per_detection=2)
for count in (1, 3):
    detection(
        x(1, 12, 4), positive(1, 12, 4), apart, use_regular_nms=True, detections_per_class=count
    )
# Fewer are found than there is room for. One has exactly the least score, and one has two classes.
scores = fed([[[0.25, 0, 0], [0, 0.2, 0], [0, 0.5, 0.7]]])
detection(x(1, 3, 4), scores, apart[:3] * [9, 9, 1, 1], use_regular_nms=True)
# As in a quantized SSD, where even the anchors are bytes.
scores = fed(RNG.permutation(256)[:48].reshape(1, 12, 4), "uint8", quantization=scaled(1 / 256))
anchors = constant(apart * 100, "uint8", quantization=scaled(0.01))
detection(codes(1, 12, 4, dtype="uint8", quantization=scaled(0.02, 140)), scores, anchors)
