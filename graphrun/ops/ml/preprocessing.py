"""Ops that scale, fill in, select and join numeric features."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.limits import reserve
from graphrun.ops.common import Shaped, choose
from graphrun.ops.ml.scores import feature_rows
from graphrun.ops.registry import Trait, op

NORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "MAX": lambda x: x.max(-1, keepdims=True, initial=-np.inf),
    "L1": lambda x: np.abs(x).sum(-1, keepdims=True),
    "L2": lambda x: np.sqrt(np.square(x).sum(-1, keepdims=True)),
}


def per_feature(name: str, values: Sequence[float], x: Shaped, dtype: DTypeLike) -> Tensor:
    """An attribute with one value for all of the features of `x`, or one for each."""
    if len(values) == 1:
        return np.array(values[0], dtype)
    features = x.shape[-1] if x.ndim else 1
    require(len(values) == features, f"its {name} has {len(values)} items for {features} features")
    return np.array(values, dtype)


@op("ai.onnx.ml.Scaler", Trait.KEEPS_SHAPE)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    centred = x - per_feature("offset", offset, x, np.float32)
    centred *= per_feature("scale", scale, x, np.float32)
    return centred.astype(np.float32, copy=False)


@op("ai.onnx.ml.Normalizer", Trait.KEEPS_SHAPE)
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    rows = feature_rows(x).astype(np.float64)
    divisor = choose("norm", norm, NORMS)(rows)
    return (rows / np.where(divisor == 0, 1, divisor)).astype(np.float32).reshape(x.shape)


@op("ai.onnx.ml.Binarizer", Trait.EXACT)
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return (x > threshold).astype(x.dtype)


@op("ai.onnx.ml.Imputer", Trait.KEEPS_SHAPE, Trait.EXACT)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Tensor:
    if x.dtype.kind == "f":
        imputed = per_feature("imputed_value_floats", imputed_value_floats, x, x.dtype)
        missing = np.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    else:
        imputed = per_feature("imputed_value_int64s", imputed_value_int64s, x, x.dtype)
        missing = x == replaced_value_int64
    return np.where(missing, imputed, x)


@op("ai.onnx.ml.ArrayFeatureExtractor", Trait.MOVES)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    """A vector counts as one row, as converters expect."""
    require(x.ndim > 0, "its input cannot be a scalar")
    for index in indices[(indices < 0) | (indices >= x.shape[-1])][:1]:
        raise GraphrunError(f"the index {index} is out of range for {x.shape[-1]} features")
    reserve((*x.shape[:-1], indices.size), x.itemsize)
    return np.atleast_2d(x).take(indices.reshape(-1), axis=-1)


@op("ai.onnx.ml.FeatureVectorizer", Trait.MOVES)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int] | None = None) -> Tensor:
    """Each input is cut, or padded with zeros, to its width in `inputdimensions`."""
    parts = [feature_rows(x) for x in inputs]
    widths = inputdimensions or [part.shape[1] for part in parts]
    require(len(widths) == len(parts), f"it has {len(widths)} inputdimensions, not {len(parts)}")
    require(min(widths) >= 0, "its inputdimensions cannot be negative")
    require(len(set(map(len, parts))) == 1, "its inputs differ in their number of rows")
    reserve((len(parts[0]), sum(widths)), 4)
    joined, start = np.zeros((len(parts[0]), sum(widths)), np.float32), 0
    for part, width in zip(parts, widths, strict=True):
        joined[:, start : start + min(width, part.shape[1])] = part[:, :width]
        start += width
    return joined
