import numpy as np

from tests.ops.cases.microsoft import MS, int32, real
from tests.ops.table import cases


@cases(MS + "GridSample")
def grid_sample(d):
    return d.case(
        *(real(d, 2, 2, 3, 4), real(d, 2, 2, 3, 2)),
        mode=d.choice(None, "bilinear", "nearest", "bicubic"),
        padding_mode=d.choice(None, "zeros", "border"),
        align_corners=d.flag(),
    )


@cases(MS + "Trilu")
def trilu(d):
    k = d.maybe(np.array(d.integer(-2, 2)))
    return d.case(real(d, *d.shape(2, 3, empty=False)), k, upper=d.maybe(d.flag()))


@cases(MS + "GatherND")
def gather_nd(d):
    indices = d.tensor((4, d.integer(1, 2)), d.choice(np.int32, np.int64), 0, 2)
    return d.case(real(d, 3, 3, 2), indices)


@cases(MS + "ExpandDims")
def expand_dims(d):
    return d.case(real(d, 2, 3), int32(d.integer(-3, 2)))


@cases(MS + "Pad")
def pad(d):
    pads, mode = np.array(d.integers(4, 0, 2)), d.choice(None, "reflect", "edge")
    return d.case(real(d, 3, 4), pads, d.maybe(real(d, 1)), mode=mode)


@cases(MS + "Range")
def arange(d):
    bounds = d.integer(-3, 3), d.integer(-3, 9), *d.choice((), (2,))
    return d.case(*(np.array(bound, d.dtype(among=[np.int32, np.int64])) for bound in bounds))


@cases(MS + "Unique")
def unique(d):
    return d.case(d.tensor((d.integer(1, 9),), np.int32).astype(np.float32), outputs=3)


@cases(MS + "TransposeMatMul")
def transpose_matmul(d):
    return d.case(real(d, 2, 3, 3), real(d, 3, 3), transA=d.flag(), transB=d.flag(), alpha=0.5)


@cases(MS + "CDist")
def distances(d):
    (first, second, depth), metric = d.integers(3, 1, 5), d.choice("euclidean", "sqeuclidean")
    return d.case(real(d, first, depth), real(d, second, depth) + 3, metric=metric)


@cases(MS + "Inverse")
def inverse(d):
    size = d.integer(1, 4)
    x = real(d, *d.shape(0, 2, empty=False), size, size)
    return d.case(x + 5 * np.eye(size, dtype=x.dtype))


@cases(MS + "MurmurHash3")
def murmur_hash(d):
    dtype = d.choice(np.int32, np.uint32, np.int64, np.float32, np.float64, object)
    return d.case(d.tensor(d.shape(1, 2, empty=False), dtype), positive=d.flag(), seed=d.maybe(7))
