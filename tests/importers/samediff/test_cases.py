"""Each op against NumPy that follows libnd4j's source, in graphrun and exported.

These values are not ND4J's own: it is published only for Maven, so no case was run beside it.
"""

import math
from itertools import product

import numpy as np
import pytest

from graphrun.importers.samediff.ops import TABLE
from tests.importers.checks import check_case, unchecked_ops
from tests.importers.samediff.files import node, saved
from tests.importers.stored import Case

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


X, Y, V, CUBE, IMAGES = normal(2, 3), normal(2, 3), normal(3), normal(2, 3, 4), normal(2, 4, 5, 6)
UNIT, IDS, HALVES = (
    abs(np.tanh(X)),
    np.array([2, 0]),
    np.float32([[-1.5, 0.5, 2.5, 0.48, -0.52, 1.7]]),
)
# Past every activation's thresholds, and with pairs that are equal, above and below.
WIDE = np.float32([[-7.5, -2.25, -0.75, 0], [0.3, 1.5, 2.75, 6.5]])
LEFT, RIGHT = np.float32([0.25, 1.5, 4, 2.5, 3]), np.float32([2, 1.5, -3, 0.75, 3])
ALL, LONG = 2**31 - 1, ["int64"]
erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


CASES = []


def add(name, nodes, x, constants, expected):
    """A result in float64 stands for one in float32."""
    expected = {key: np.asarray(y) for key, y in expected.items()}
    expected = {key: y.astype("f") if y.dtype == float else y for key, y in expected.items()}
    data = saved(nodes, {"x": (x.dtype, x.shape)}, constants)
    CASES.append(Case(f"{name}-{len(CASES)}", data, [({"x": x}, expected)]))


def case(ops, x, others, wanted, **arguments):
    """A model of one node for each of `ops`. A tuple stands for several results."""
    wanted = wanted if isinstance(wanted, tuple) else (wanted,)
    constants = {f"c{at}": value for at, value in enumerate(others)}
    expected = {f"y{at}": y for at, y in enumerate(wanted)}
    for op in ops.split():
        only = node(op, " ".join(["x", *constants]), " ".join(expected), **arguments)
        add(op, [only], x, constants, expected)


UNARY = {
    **{
        name: getattr(np, name)
        for name in ["abs", "ceil", "cos", "cosh", "exp", "expm1", "floor", "sign", "sin"]
    },
    **{
        name: getattr(np, name)
        for name in ["sinh", "tan", "tanh", "square", "isnan", "isinf", "isfinite"]
    },
    "neg": np.negative,
    "erf": erf,
    "atan": np.arctan,
    "asinh": np.arcsinh,
    "sigmoid": sigmoid,
    "identity stop_gradient identity_n": lambda x: x,
    "Reciprocal": lambda x: 1 / x,
    "cube": lambda x: x**3,
    "oneminus": lambda x: 1 - x,
    "erfc": lambda x: 1 - erf(x),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "selu": lambda x: 1.0507010 * np.where(x > 0, x, 1.6732632 * np.expm1(x)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "lrelu": lambda x: np.maximum(x, x / 100),
    "hard_sigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hardtanh": lambda x: np.clip(x, -1, 1),
    "rectified_tanh": lambda x: np.tanh(x).clip(0),
    "logsigmoid": lambda x: np.log(sigmoid(x)),
    "swish": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * sigmoid(1.702 * x),
    "precise_gelu": lambda x: x / 2 * (1 + np.tanh(0.79788456 * (x + (0.044715 * x) ** 3))),
    "crelu": lambda x: np.hstack([x, -x]).clip(0),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
}
ON_UNIT = {"log": np.log, "log1p": np.log1p, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5}
ON_UNIT |= {"asin": np.arcsin, "acos": np.arccos, "atanh": np.arctanh}
# The op on two tensors, and on a tensor and a scalar.
BINARY = {
    ("add", "add_scalar"): np.add,
    ("subtract", "sub_scalar"): np.subtract,
    ("multiply", "mul_scalar"): np.multiply,
    ("divide realdiv", "div_scalar"): np.divide,
    ("reversesubtract", "rsub_scalar"): lambda x, y: y - x,
    ("reversedivide", "rdiv_scalar"): lambda x, y: y / x,
    ("Pow pow_pairwise", "pow"): np.power,
    ("maximum max_pairwise mergemax MergeMax", "max_scalar relu relu6"): np.maximum,
    ("minimum min_pairwise", "scalar_min"): np.minimum,
    ("squaredsubtract", "step"): lambda x, y: (x - y) ** 2 if np.ndim(y) else 1.0 * (x > y),
    ("floordiv", ""): np.floor_divide,
    ("floormod mod", ""): np.mod,
    ("fmod", "fmod_scalar"): np.fmod,
    ("equals", "equals_scalar"): np.equal,
    ("not_equals", "notequals_scalar"): np.not_equal,
    ("greater", "greaterthan_scalar"): np.greater,
    ("greater_equal", "greaterthanorequal_scalar"): np.greater_equal,
    ("less", "lessthan_scalar"): np.less,
    ("less_equal", "lessthanorequal_scalar"): np.less_equal,
    ("mergeadd mergesum add_n addn accumulaten accumulate_n", ""): np.add,
    ("mergeavg", ""): lambda x, y: (x + y) / 2,
    ("mergemaxindex MergeMaxIndex", ""): lambda x, y: np.int32(x < y),
}
REDUCTIONS = {
    **{f"reduce_{name}": getattr(np, name) for name in ("sum", "mean", "max", "min", "prod")},
    "reduce_norm1 asum": lambda x, axis: abs(x).sum(axis),
    "reduce_norm2": lambda x, axis: np.sqrt((x * x).sum(axis)),
    "reduce_sqnorm": lambda x, axis: (x * x).sum(axis),
    "reduce_normmax amax": lambda x, axis: abs(x).max(axis),
    "amin": lambda x, axis: abs(x).min(axis),
    "all": np.all,
    "any": np.any,
    "countNonZero": np.count_nonzero,
    "countZero": lambda x, axis: (x == 0).sum(axis),
}
SPARSE = CUBE * (CUBE < 0.5) * (abs(CUBE) > 0.3)
STANDARD = (CUBE - CUBE.mean(2, keepdims=True)) / CUBE.std(2, keepdims=True)
PADS = np.array([[1, 0], [1, 2]])
NEARBY = sum(np.pad(IMAGES**2, [(0, 0)] * 3 + [(1, 1)])[..., at : at + 6] for at in range(3))
BLOCKS = IMAGES.reshape(2, 2, 2, 1, 5, 6).transpose(0, 3, 4, 1, 5, 2).reshape(2, 1, 10, 12)

for ops, f in UNARY.items():
    with np.errstate(divide="ignore"):
        case(ops, WIDE, [], f(WIDE))
for ops, f in ON_UNIT.items():
    case(ops, UNIT, [], f(UNIT))
for (on_tensors, on_scalar), f in BINARY.items():
    case(on_tensors, LEFT, [RIGHT], f(LEFT, RIGHT))
    case(on_scalar, LEFT, [], f(LEFT, np.float32(1.5)), scalar=1.5)
for ops, f in REDUCTIONS.items():
    case(ops, SPARSE, [], f(SPARSE, axis=1), dimensions=[1])
case("acosh", UNIT + 1, [], np.arccosh(UNIT + 1))
case("round", HALVES, [], [[-2.0, 1, 3, 0, -1, 2]])
case("rint", HALVES, [], [[-2.0, 0, 2, 0, -1, 2]])
case("bool_not boolean_not", X > 0, [], X <= 0)
case("and boolean_and", X > 0, [Y > 0], (X > 0) & (Y > 0))
case("or boolean_or", X > 0, [Y > 0], (X > 0) | (Y > 0))
case("replace_nans", np.float32([1, np.nan]), [], [1.0, 2], scalar=2.0)
case("add", IDS, [np.float64(1.5)], [3, 1], types=LONG)
case("leakyrelu", X, [], np.maximum(X, X / 4), scalar=0.25)
case("thresholdedrelu", X, [], X * (X > 0.5), floats=[0.5])
case("prelu", CUBE, [V], np.where(CUBE > 0, CUBE, CUBE * V[:, None]), ints=[2])
case("clipbyvalue ClipByValue", X, [], X.clip(-0.5, 0.1), floats=[-0.5, 0.1])
case("log_softmax", X, [], X - np.log(np.exp(X).sum(0)), ints=[0])
case("cast", HALVES, [], np.int32([[-1, 0, 2, 0, 0, 1]]), ints=[9])
case("select Where", np.array([True, False]), [X, Y], [X[0], Y[1]])
case("Where", X > 0, [], np.argwhere(X > 0))
case("matmul mmul", X, [Y], X.T @ Y, ints=[1])
case("mmul", X, [Y], 2 * (X @ Y.T).T, ints=[0, 1, 1], floats=[2, 0])
case("xw_plus_b", X, [Y, V[:2]], X @ Y.T + V[:2], ints=[1])
case("relu_layer", X, [Y.T, V[:2]], (X @ Y.T + V[:2]).clip(0))
case("tensordot tensormmul", CUBE, [X], np.tensordot(CUBE, X, (1, 1)), ints=[1, 1, 1, 1])
case("mergemax_bp", X, [Y, UNIT], (UNIT * (X >= Y), UNIT * (X < Y)))
case("matrix_band_part band_part", CUBE, [], np.tril(CUBE, 1), ints=[-1, 1])
case("matrix_band_part", CUBE, [0, -1], np.triu(CUBE))
case("matrix_diag", V, [], np.diag(V))
case("matrix_diag_part", X, [], np.diag(X))
case("matrix_set_diag MatrixSetDiag", X * 0, [V[:2]], np.diag(V)[:2])
case("reduce_sum", CUBE, [], CUBE.sum(), dimensions=[ALL])
case("reduce_sum", CUBE, [IDS], CUBE.sum((0, 2))[None, :, None], dimensions=[ALL], bools=[1, 1])
case("reduce_sum", CUBE, [IDS[:0]], CUBE, dimensions=[ALL])
case("reduce_sum", CUBE, [], CUBE.sum(2, keepdims=True), ints=[-1], floats=[1])
case("reduce_logsumexp", X, [], np.log(np.exp(X).sum(1)), ints=[1])
case("reduce_variance", CUBE, [IDS], CUBE.var((0, 2), ddof=1), bools=[0, 1])
case("reduce_stdev", X, [], X.std())
case("var", X, [], X.var(1, keepdims=True, ddof=1), dimensions=[1], flags={"keepDims": 1})
case("std", X, [], X.std(0), dimensions=[0], flags={"biasCorrected": 0})
case("triu", X, [], np.triu(X, 1), ints=[1])
case("moments", X, [], (X.mean(1), X.var(1)), ints=[1])
case("argmax", CUBE, [1], CUBE.argmax(1), types=LONG)
case("argmin", CUBE, [], CUBE.argmin(), types=LONG)
case("cumsum", X, [], X[:, ::-1].cumsum(1)[:, ::-1] - X, ints=[1, 1, 1])
case("cumsum", X, [], X.cumsum().reshape(2, 3), ints=[0, 0])
case("top_k", X, [2], (-np.sort(-X)[:, :2], np.argsort(-X)[:, :2]), types=["float32", *LONG])
case("standardize", X * 0, [], X * 0, ints=[1])
case("layer_norm", CUBE, [V, -V], (STANDARD - 1) * V[:, None], ints=[2])
case("biasadd", CUBE, [V], CUBE + V[:, None], bools=[1])
case("batchnorm", X, [V, V * V, -V], (X - V) / np.sqrt(V * V + 1) - V, ints=[0, 1], floats=[1])
case("lrn", IMAGES, [], IMAGES / (2 + 0.5 * NEARBY) ** 0.7, ints=[1], floats=[2, 0.5, 0.7])
case("reshape", CUBE, [], CUBE.reshape((4, -1), order="F"), ints=[-102, 4, -1])
case("reshape", CUBE, [[4, 6]], CUBE.reshape(4, 6), ints=[-99])
case("flatten_2d", CUBE, [], CUBE.reshape(6, 4), ints=[2])
case("expand_dims", X, [-1], X[..., None])
case("squeeze", X[None, :, None], [], X[None], ints=[1, 2])
case("permute transpose", CUBE, [], CUBE.T)
case("permute", CUBE, [[1, 0, 2]], CUBE.swapaxes(0, 1))
case("concat", X, [Y, 1], np.hstack([X, Y]), ints=[0], bools=[1])
case("stack parallel_stack", X, [Y], np.stack([X, Y]))
case("unstack", X, [], tuple(X.T), ints=[1, 3])
case("split", CUBE, [-1], tuple(np.split(CUBE, 2, 2)), ints=[2])
case("split_v", X, [[1, 2]], (X[:, :1], X[:, 1:]), ints=[1])
case("slice", X, [], X[1:, :2], ints=[1, 0, -1, 2])
case("strided_slice stridedslice", X, [[1, 0], [0, 0], [1, -1]], X[1, ::-1], ints=[2, 0, 2, 0, 1])
case("strided_slice", V, [], V[::2], ints=[0, 0, 0, 0, 0, 0, 3, 2])
case("gather", X, [], X[:, IDS], ints=[1, 2, 0])
case("gather embedding_lookup", X.T, [IDS], X.T[IDS], ints=[0])
case("gather_nd", X, [[[1, 2]]], X[1, 2:])
case("scatter_nd_update", X, [[[1]], Y[1:]], [X[0], Y[1]])
case("reverse reverse_v2", X, [], X[:, ::-1], ints=[1])
case("tile", X, [[2, 1]], np.tile(X, [2, 1]))
case("assign", X, [V], [V, V])
case("broadcast_to", V, [[2, 3]], [V, V])
case("pad", X, [PADS], np.pad(X, PADS, constant_values=2), ints=[0], floats=[2])
case("pad", X, [PADS], np.pad(X, PADS, "reflect"), ints=[1])
case("mirror_pad", X, [PADS], np.pad(X, PADS, "symmetric"), ints=[1])
case("shape_of shape", X, [], [2, 3], types=LONG)
case("size", X, [], 6, types=LONG)
case("size_at", X, [], 3, ints=[-1])
case("rank", X, [], np.int32(2))
case("zeroslike zeros_like zeros_as", X, [], X * 0)
case("ones_as", X, [], X**0)
case("fill", IDS + 1, [], [[1.5]] * 3, floats=[1.5])
case("range", IDS[1:], [5, 2], [0, 2, 4], types=LONG)
case("onehot", IDS, [], np.eye(3)[IDS].T * 3 - 1, ints=[0, 3], floats=[2, -1])
case("upsampling2d", IMAGES, [], IMAGES.repeat(2, 2).repeat(3, 3), ints=[2, 3, 1])
case("resize_nearest_neighbor", IMAGES, [[8, 5]], IMAGES.repeat(2, 1))
case("resize_bilinear", IMAGES, [], IMAGES[:, ::3, ::2], ints=[2, 3], bools=[1])
case("depth_to_space", IMAGES, [], BLOCKS, ints=[2, 0])
case("space_to_depth", BLOCKS, [], IMAGES, ints=[2, 0])

# Defaults, optional inputs and the other ways in which a setting can come.
ODD, QUAD = np.float32([1, np.nan, np.inf, -np.inf]), normal(2, 3, 4, 5)
for name in ("isnan", "isinf", "isfinite"):
    case(name, ODD, [], getattr(np, name)(ODD))
case("relu", WIDE, [], WIDE.clip(0))
case("relu6", WIDE, [], WIDE.clip(0, 6))
case("elu", WIDE, [], np.where(WIDE > 0, WIDE, np.expm1(WIDE) / 2), floats=[0.5])
case("thresholdedrelu", WIDE, [], WIDE.clip(0))
case("crelu", CUBE, [], np.concatenate([CUBE, -CUBE], 2).clip(0))
case("softmax", CUBE, [], np.exp(CUBE) / np.exp(CUBE).sum(2, keepdims=True))
case("prelu", CUBE, [CUBE[0, 0]], np.where(CUBE > 0, CUBE, CUBE * CUBE[0, 0]), ints=[1])
case("prelu", CUBE, [V], np.where(CUBE > 0, CUBE, CUBE * V[:, None]), ints=[0])
case("less", IDS, [np.float64(1.5)], IDS < 1.5)
case("matmul", X, [Y.T], X @ Y.T)
case("matmul", V, [X], X @ V, ints=[1, 1])
case("relu_layer", X, [Y.T, V[:2]], (X @ Y.T + V[:2]).clip(0.25), floats=[0.25])
case("tensordot", CUBE, [QUAD], np.tensordot(CUBE, QUAD, ([2, 0], [2, 0])), ints=[2, 2, 0, 2, 2, 0])
case("tensordot", CUBE, [QUAD[0].T], np.tensordot(CUBE, QUAD[0].T, (1, 2)), ints=[1, 1, 1, 2])
case("triu", X, [], np.triu(X))
case("reduce_sum", CUBE, [], CUBE.sum(), dimensions=[])
case("reduce_sum", CUBE, [IDS[:0]], CUBE.sum())
case("reduce_logsumexp", X, [], np.log(np.exp(X).sum(1, keepdims=True)), ints=[1], bools=[1])
case("reduce_variance", X, [], X.var(ddof=1), bools=[0, 1])
case("moments", X, [], (X.mean(0)[None], X.var(0)[None]), ints=[0], bools=[1])
case("cumsum", X, [], X.cumsum(1) - X, ints=[1, 0, 1])
case("cumsum", V, [], V[::-1].cumsum()[::-1], ints=[0, 1])
case("top_k", X, [], (X.max(1)[:, None], X.argmax(1)[:, None]), types=["float32", *LONG])
case("standardize", CUBE, [], STANDARD, ints=[2])
case("layer_norm", CUBE, [CUBE[0, 0]], STANDARD * CUBE[0, 0], ints=[2], bools=[0])
case("biasadd", CUBE, [CUBE[:1, 0]], CUBE + CUBE[0, 0])
MEAN, SPREAD, GAIN, SHIFT = abs(normal(4, 3, 1))
for axes, operands in (([1], np.ravel), ([1, 2], lambda v: v.repeat(4, 1)[None])):
    given = [operands(v) for v in (MEAN, SPREAD, GAIN, SHIFT)]
    wanted = (CUBE - MEAN) / np.sqrt(SPREAD + 0.5) * GAIN
    case("batchnorm", CUBE, given, wanted + SHIFT, ints=[1, 1, *axes], floats=[0.5])
    case("batchnorm", CUBE, given[:3], wanted, ints=[1, 0, *axes], floats=[0.5])
LAST = abs(CUBE[0, 0])
case("batchnorm", CUBE, [LAST, LAST], (CUBE - LAST) / np.sqrt(LAST + 1), ints=[0, 0], floats=[1])
case("reshape", CUBE, [], CUBE.reshape(4, 6), ints=[-99, 4, 6])
case("reshape", CUBE, [], CUBE.reshape(4, 6), ints=[4, 6])
case("expand_dims", X, [], X[:, None], ints=[1])
case("squeeze", X[None, :, None], [], X)
case("squeeze", X[None], [], X[None], ints=[1])
case("concat", V, [V[:0, None], V[0]], np.append(V, V[0]), ints=[0])
axis_first = [node("split", "axis x", "a b c", ints=[3])]
add("split", axis_first, X, {"axis": 1}, dict(zip("abc", np.split(X, 3, 1), strict=True)))
for arguments in ({"ints": [1, 7, 2]}, {"floats": [1, 7, 2]}):
    nodes = [node("range", "", "steps", **arguments), node("add", "x steps")]
    add("range", nodes, V, {}, {"y": np.float32([1, 3, 5]) + V})
case("split", X, [], tuple(np.split(X, 2)), ints=[2])
case("split", X, [], tuple(np.split(X, 3, 1)), ints=[3, 1])
case("split_v", CUBE, [[1, 1]], (CUBE[:1], CUBE[1:]))
case("strided_slice", X, [[0, 1], [1, 3]], X[:1, 1:], ints=[0] * 5)
case("gather", X, [], X[:, 2], ints=[1, 2])
case("gather", X.T, [IDS], X.T[IDS])
case("tile", X, [[3, 3]], np.tile(X, [1, 2]), ints=[1, 2])
case("assign", X, [IDS[:1]], X * 0 + 2)
case("pad", X, [PADS], np.pad(X, PADS), ints=[0])
case("pad", X, [PADS, [1.5]], np.pad(X, PADS, constant_values=1.5), ints=[0])
case("pad", X, [PADS], np.pad(X, PADS, "symmetric"), ints=[2])
case("mirror_pad", V, [[2, 1]], np.pad(V, (2, 1), "reflect"), ints=[0])
case("fill", IDS + 1, [np.float32(2.5)], [[2.5]] * 3)
case("range", IDS[:1], [], [0, 1], types=LONG)
case("range", IDS[:1], [5], [2, 3, 4], types=LONG)
case("onehot", IDS[None], [3], np.eye(3)[IDS][None])
case("onehot", IDS[None], [], np.eye(3)[IDS].T[None], ints=[-2, 3])
case("upsampling2d", IMAGES, [], IMAGES.repeat(4, 1).repeat(2, 2), ints=[4, 2])
PIXELS = np.float32([0, 4]).reshape(1, 1, 2, 1)
for flags, row in (([], [0, 2, 4, 4]), ([0, 1], [0, 1, 3, 4]), ([1], [0, 4 / 3, 8 / 3, 4])):
    case("resize_bilinear", PIXELS, [[1, 4]], np.float32(row).reshape(1, 1, 4, 1), bools=flags)
case("depth_to_space", np.moveaxis(IMAGES, 1, 3), [], np.moveaxis(BLOCKS, 1, 3), ints=[2, 1])


def patches(x, kernel, strides, pads, dilations, mode, fill=0.0):
    """[batch, channels, *places, *kernel]. Mode 1 is SAME, and 2 is causal."""
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    widths = [(pad, pad) for pad in pads] if mode == 0 else [(span - 1, 0) for span in spans]
    if mode == 1:
        axes = zip(x.shape[2:], strides, spans, strict=True)
        totals = [(-(-size // step) - 1) * step + span - size for size, step, span in axes]
        widths = [(total // 2, total - total // 2) for total in totals]
    x = np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    return windows[..., *(slice(None, None, step) for step in (*strides, *dilations))]


def window(count, mode):
    return [2, 3, 2][:count], [2, 1, 1][:count], [1, 0, 1][:count], [2, 1, 1][:count], mode


def flat(settings):
    return [number for part in settings[:4] for number in part] + [settings[4]]


def laid_out(x, is_last):
    return np.moveaxis(x, 1, -1) if is_last else x


def stored(weight, layout):
    return [weight.transpose(*range(2, weight.ndim), 1, 0), weight, laid_out(weight, 1)][layout]


def convolved(x, weight, settings):
    inner = list(range(2 - weight.ndim, 0))
    return np.moveaxis(np.tensordot(patches(x, *settings), weight, ([1, *inner],) * 2), -1, 1)


CONVOLUTIONS = {1: "conv1d", 2: "conv2d", 3: "conv3dnew"}


def convolution_case(count, mode, is_last, layout):
    settings, x = window(count, mode), normal(2, 4, *[6, 5, 4][:count])
    weight = normal(3, 4, *settings[0])
    wanted = laid_out(convolved(x, weight, settings) + V.reshape(-1, *[1] * count), is_last)
    others, ints = (
        [stored(weight, layout), V[None] if layout else V],
        [*flat(settings), is_last, layout],
    )
    case(CONVOLUTIONS[count], laid_out(x, is_last), others, wanted, ints=ints)


def deconvolution_case(count, mode):
    """It is the transpose of a convolution."""
    settings, shape = window(count, mode), (2, *[6 if mode else 5, 4, 3][:count])
    weight, basis = normal(3, 2, *settings[0]), np.eye(math.prod(shape)).reshape(-1, *shape)
    matrix = convolved(basis, weight, settings)
    x = normal(1, *matrix.shape[1:])
    wanted = (matrix.reshape(len(basis), -1) @ x.ravel()).reshape(1, *shape)
    case(f"deconv{count}d", x, [stored(weight, 0)], wanted, ints=flat(settings))


def separable_convolution_case():
    settings, depth, point = window(2, 1), normal(2, 4, 2, 3), normal(3, 8, 1, 1)
    spread = np.einsum("nchwij,mcij->ncmhw", patches(IMAGES, *settings), depth).reshape(2, 8, 3, 6)
    case("depthwise_conv2d", IMAGES, [stored(depth, 0)], spread, ints=flat(settings))
    wanted = np.einsum("nchw,ocij->nohw", spread, point) + V[:, None, None]
    case("sconv2d", IMAGES, [stored(depth, 0), stored(point, 0), V], wanted, ints=flat(settings))


def pooling_case(count, mode, counts_padding):
    settings, x = (*window(count, mode)[:3], [1] * count, mode), normal(2, 3, *[5, 4, 3][:count])
    inner, suffix = tuple(range(-count, 0)), "2d" if count == 2 else "3dnew"
    ints, seen = [*flat(settings), counts_padding, mode], patches(x, *settings, fill=np.nan)
    mean = np.nanmean(np.nan_to_num(seen) if counts_padding else seen, inner)
    for op, wanted in (("maxpool", np.nanmax(seen, inner)), ("avgpool", mean)):
        case(op + suffix, laid_out(x, mode), [], laid_out(wanted, mode), ints=ints)


def lstm(x, weight, recurrence, bias, h, c, looks, times):
    """One sequence, over those `times`. Its candidate is 2 tanh(x / 2), and its clip is 0.8."""
    steps = np.zeros((len(x), len(h)))
    for t in times:
        i, f, g, o = np.split(x[t] @ weight + h @ recurrence + bias, 4)
        c = sigmoid(f + c * looks[2:4]) * c + sigmoid(i + c * looks[:2]) * 2 * np.tanh(g / 2)
        c = c.clip(-0.8, 0.8)
        steps[t] = h = sigmoid(o + c * looks[4:]) * np.tanh(c)
    return steps, h * bool(times), c * bool(times)


def lstm_case(layout, direction):
    x, lengths = normal(4, 3, 5), np.array([4, 2, 0])
    weight, recurrence, bias, looks = (normal(2, *shape) for shape in ([5, 8], [2, 8], [8], [6]))
    h, c = normal(2, 3, 2), normal(2, 3, 2)

    def one_way(side, times_of):
        runs = (
            lstm(
                x[:, n], *(v[side] for v in (weight, recurrence, bias, h[:, n], c[:, n], looks)), t
            )
            for n, t in enumerate(map(times_of, lengths))
        )
        steps, *last = zip(*runs, strict=True)
        return np.stack(steps, 1), *map(np.stack, last)

    operands = [weight, recurrence, bias, h, c, looks]
    if direction < 2:
        operands = [operand[0] for operand in operands]
        steps, *last = one_way(0, (lambda n: range(3, 3 - n, -1)) if direction else range)
    else:
        runs = one_way(0, range), one_way(1, lambda n: range(n - 1, -1, -1))
        both, *last = map(np.stack, zip(*runs, strict=True))
        steps = [both.sum(0), np.concatenate(both, 2), both.swapaxes(0, 1)][direction - 2]
    order = {1: (1, 0, 2), 2: (1, 2, 0)}.get(layout)
    x, steps = (v.transpose(order) if order else v for v in (x, steps))
    others = [*operands[:3], lengths, *operands[3:]]
    settings = {"ints": [layout, direction, 2, 6, 0], "floats": [0.8, 2, 0.5], "bools": [1] * 8}
    case("lstmLayer", x, others, (steps, *last), **settings)


# By code: the settings that an activation takes, and its function.
ACTIVATIONS = {
    0: ([], np.tanh),
    1: ([], lambda x: x.clip(0)),
    2: ([], sigmoid),
    3: ([0.5, 0.25], lambda x: x / 2 + 0.25),
    4: ([0.25], lambda x: np.maximum(x, x / 4)),
    5: ([0.25], lambda x: x * (x > 0.25)),
    7: ([], lambda x: np.clip(x / 5 + 0.5, 0, 1)),
    8: ([0.5], lambda x: np.where(x > 0, x, np.expm1(x) / 2)),
    9: ([], lambda x: x / (1 + abs(x))),
    10: ([], lambda x: np.log1p(np.exp(x))),
}


def bare_lstm_case(code):
    """With no optional input and no clip. Both directions are summed where the code is odd."""
    (settings, activation), sides = ACTIVATIONS[code], 1 + code % 2
    x, weight, recurrence = normal(4, 3, 5), normal(sides, 5, 8), normal(sides, 2, 8)
    steps = np.zeros((4, 3, 2))
    for side in range(sides):
        h = c = np.zeros((3, 2))
        for t in range(4)[:: 1 - 2 * side]:
            i, f, g, o = np.split(x[t] @ weight[side] + h @ recurrence[side], 4, 1)
            c = sigmoid(f) * c + sigmoid(i) * activation(g)
            steps[t] += (h := sigmoid(o) * np.tanh(c))
    weights = [weight, recurrence] if sides == 2 else [weight[0], recurrence[0]]
    arguments = {"ints": [0, 2 * (sides - 1), 2, code, 0], "floats": [0, *settings]}
    case("lstmLayer", x, weights, steps, bools=[0] * 5 + [1, 0, 0], **arguments)


def gru_case():
    start, weight, recurrence, bias = normal(3, 2), normal(4, 6), normal(2, 6), normal(6)
    states = [start]
    for x in CUBE:
        given, kept = x @ weight + bias, states[-1] @ recurrence
        reset, update = np.split(sigmoid(given + kept)[:, :4], 2, 1)
        candidate = np.tanh(given[:, 4:] + reset * kept[:, 4:])
        states.append(update * states[-1] + (1 - update) * candidate)
    case("gru", CUBE, [start, weight, recurrence, bias], np.stack(states[1:]))


def attention_case():
    def attended(queries, keys, values):
        powers = np.exp(np.einsum("nfk,nfq->nkq", keys, queries) / np.sqrt(keys.shape[1]))
        powers *= mask[..., None]
        return values @ (powers / powers.sum(1, keepdims=True))

    mask = np.float32([[1, 1, 1, 1, 0], [1, 0, 1, 0, 0]])
    inputs = [CUBE, normal(2, 3, 5), normal(2, 3, 5)]
    case("dot_product_attention", CUBE, [*inputs[1:], mask], attended(*inputs), ints=[1, 0])
    powers = np.exp(np.einsum("nfk,nfq->nkq", inputs[1], CUBE))
    plain = inputs[2] @ (powers / powers.sum(1, keepdims=True))
    case("dot_product_attention", CUBE, inputs[1:], plain, ints=[0, 0])
    into, out = normal(3, 2, 4, 3), normal(8, 6)
    heads = [attended(*map(np.matmul, into[:, head], inputs)) for head in range(2)]
    others, wanted = [*inputs[1:], *into, out, mask], out.T @ np.hstack(heads)
    case("multi_head_dot_product_attention", CUBE, others, wanted, ints=[1, 0])


def tensor_array_case(create, scatter, split, read, gather, concat, size, flow):
    """TensorFlow's reads name the last write as their `flow`. Java's merely come after it."""
    nodes = [
        node(create, "two", "list start"),
        node(scatter, "list order x start", "first"),
        node("tensorarraywritev3", "list two row first", "second"),
        node(concat, f"list {flow}", "joined"),
        node(gather, f"list every {flow}", "stacked"),
        node(gather, f"list order {flow}", "gathered"),
        node(read, f"list two {flow}", "last"),
        node(size, f"list {flow}", "size"),
        node(create, "two", "parts empty"),
        node(split, "parts row lengths empty", "cut"),
        node(read, "parts one cut", "tail"),
    ]
    constants = {"one": 1, "two": 2, "every": [-1], "order": [1, 0], "row": V, "lengths": [1, 2]}
    rows = np.vstack([X[::-1], V])
    expected = {"joined": rows.ravel(), "stacked": rows, "gathered": X, "last": V, "tail": V[1:]}
    add(create, nodes, X, constants, expected | {"size": np.int32(3)})


for settings in [
    (1, 2, 1, 0),
    (1, 0, 0, 1),
    (2, 0, 0, 0),
    (2, 1, 1, 2),
    (3, 1, 0, 1),
    (3, 0, 1, 0),
]:
    convolution_case(*settings)
for settings in product((2, 3), (0, 1)):
    deconvolution_case(*settings)
for settings in product((2, 3), (0, 1), (0, 1)):
    pooling_case(*settings)
for settings in [(0, 0), (1, 1), (2, 2), (1, 3), (3, 4)]:
    lstm_case(*settings)
separable_convolution_case()
for code in ACTIVATIONS:
    bare_lstm_case(code)
gru_case()
attention_case()
STEPS = ("", "scatter", "split", "read", "gather", "concat", "size")
tensor_array_case(*(f"tensorarray{step}v3" for step in STEPS), flow="second")
tensor_array_case(*(f"{s}_list" for s in ("create", *STEPS[1:5], "stack", "size")), flow="")


@pytest.mark.parametrize("one", CASES, ids=str)
def test_the_import_gives_what_the_source_computes(one):
    check_case(one)


def test_every_op_is_checked():
    assert unchecked_ops(TABLE, CASES) == []
