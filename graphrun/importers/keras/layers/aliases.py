"""Other names for the ops in `ops/`, mostly those of TensorFlow's functions in Keras 2."""

from graphrun.importers.keras.layers.table import layer

_IN_MATH = """Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Negative Reciprocal Round Rsqrt Sigmoid
    Sign Sin Sinh Softplus Sqrt Square Tan Tanh"""
_BINARY_IN_MATH = "Greater Less Maximum Minimum Multiply Subtract"
_IN_NN = "Elu Gelu Relu Relu6 Selu Silu Softmax Softsign"
_REDUCTIONS = "All Any Logsumexp Max Mean Min Prod Std Sum"


def _add_aliases(names: dict[str, str], **keywords: str) -> None:
    """Give ops other names, separated by spaces. `keywords` maps their keywords to ours."""
    for op, aliases in names.items():
        target = op if "." in op else f"ops.{op}"
        for alias in aliases.split():
            layer.aliases[alias if alias.startswith("ops.") else f"tf.{alias}"] = target, keywords


_add_aliases(
    {
        **{op: f"math.{op.lower()}" for op in _IN_MATH.split()},
        **{f"Arc{op}": f"math.a{op}" for op in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
        **{op: f"nn.{op.lower()}" for op in _IN_NN.split()},
        **{op: f"math.reduce_{op.lower()}" for op in _REDUCTIONS.split()},
        "Absolute": "math.abs",
        "Argmax": "math.argmax",
        "Argmin": "math.argmin",
        "BroadcastTo": "broadcast_to",
        "Cast": "cast ops.ConvertToTensor",
        "Concatenate": "concat",
        "Copy": "identity stop_gradient ops.StopGradient",
        "Cumsum": "math.cumsum",
        "DepthToSpace": "nn.depth_to_space",
        "ExpandDims": "expand_dims",
        "Flip": "reverse",
        "Isfinite": "math.is_finite",
        "Isinf": "math.is_inf",
        "Isnan": "math.is_nan",
        "LogSigmoid": "math.log_sigmoid",
        "LogSoftmax": "nn.log_softmax",
        "LogicalNot": "math.logical_not",
        "Norm": "compat.v1.norm",
        "Normalize": "math.l2_normalize",
        "OnesLike": "ones_like",
        "Repeat": "repeat",
        "SpaceToDepth": "nn.space_to_depth",
        "Squeeze": "compat.v1.squeeze",
        "Stack": "stack",
        "Take": "compat.v1.gather",
        "TopK": "math.top_k",
        "Unstack": "unstack",
        "Var": "math.reduce_variance",
        "ZerosLike": "zeros_like",
        "tf.shape": "compat.v1.shape",
    }
)
_add_aliases({"Divide": "ops.TrueDivide"})
_add_aliases(
    {
        **{op: f"math.{op.lower()}" for op in _BINARY_IN_MATH.split()},
        "Add": "math.add __operators__.add",
        "Divide": "math.truediv",
        "DivideNoNan": "math.divide_no_nan",
        "Equal": "math.equal",
        "FloorDivide": "compat.v1.floor_div",
        "GreaterEqual": "math.greater_equal",
        "LessEqual": "math.less_equal",
        "LogicalAnd": "math.logical_and",
        "LogicalOr": "math.logical_or",
        "Matmul": "linalg.matmul",
        "Mod": "math.floormod",
        "NotEqual": "math.not_equal",
        "Power": "math.pow",
    },
    y="x2",
    b="x2",
)
_add_aliases({"Clip": "clip_by_value"}, clip_value_min="x_min", clip_value_max="x_max")
_add_aliases({"GetItem": "__operators__.getitem"}, slice_spec="key")
_add_aliases({"LeakyRelu": "nn.leaky_relu"}, alpha="negative_slope")
_add_aliases({"OneHot": "one_hot"}, depth="num_classes")
_add_aliases({"Pad": "compat.v1.pad"}, paddings="pad_width")
_add_aliases({"Reshape": "reshape"}, shape="newshape")
_add_aliases({"Resize": "image.resize"}, method="interpolation")
_add_aliases({"Split": "split"}, num_or_size_splits="indices_or_sections")
_add_aliases({"Tile": "tile"}, multiples="repeats")
_add_aliases({"Transpose": "compat.v1.transpose"}, perm="axes")
_add_aliases({"Where": "where"}, x="x1", y="x2")
