"""Ops that draw random numbers.

With a `seed`, a node draws the same numbers in every run, though others in each loop iteration.
In a session, it draws others in each run too: see `graphrun/seeds.py`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Node, Tensor, Value
from graphrun.ir.dtypes import FLOATS, DType, dtype_name, dtype_of_code
from graphrun.limits import check_deadline, reserve
from graphrun.ops.cast import cast_to
from graphrun.ops.common import Ints, scalar, sizes
from graphrun.ops.control_flow import current_iterations
from graphrun.ops.registry import Trait, has_trait, op
from graphrun.seeds import fresh_word, session_run

_GOLDEN = 0x9E3779B97F4A7C15
# Numbers are drawn this many at a time, which stay in the cache.
_PIECE = 1 << 14


def is_random(node: Node, constants: Mapping[str, Value] | None = None) -> bool:
    """Whether the node, or any in its subgraphs, may draw random numbers.

    Given the graph's `constants`, this can tell that a Dropout's training_mode is off.
    """
    known = constants or {}
    if node.full_op == "Dropout":
        return _may_train(node, known)
    for graph in node.subgraphs.values():
        inside = {name: known[name] for name in graph.captures if name in known}
        inside |= {k: v for k, v in graph.constants.items() if k not in graph.inputs}
        if any(is_random(inner, inside) for inner in graph.nodes):
            return True
    return has_trait(node, Trait.RANDOM)


def _may_train(dropout: Node, constants: Mapping[str, Value]) -> bool:
    if dropout.opset < 7:
        return not dropout.attributes.get("is_test", 0)
    mode = dropout.inputs[2] if len(dropout.inputs) > 2 else ""
    return bool(mode and np.any(constants.get(mode, True)))


def seed_word(seed: float) -> int:
    """A node's seed as an int64."""
    return int(np.float64(seed).view(np.int64))


def _mixed(words: Tensor) -> Tensor:
    """SplitMix64's hash of each uint64. `kernels/random.py` has the same, for equal numbers."""
    words = (words ^ words >> 30) * 0xBF58476D1CE4E5B9
    words = (words ^ words >> 27) * 0x94D049BB133111EB
    return words ^ words >> 31


def _fractions(bits: Tensor) -> Tensor:
    """Floats from 0 up to 1."""
    return (bits >> 12) * 2.0**-52


def _normals(bits: Tensor) -> Tensor:
    """Floats from the standard normal distribution, by Box and Muller's transform."""
    radius = np.sqrt(-2 * np.log(1 - _fractions(bits)))
    return radius * np.cos(2 * np.pi * _fractions(_mixed(bits + _GOLDEN)))


def _draws(
    shape: Ints,
    seed: float | None,
    transform: Callable[[Tensor], Tensor] = _fractions,
    is_dropout: bool = False,
) -> Tensor:
    """A float64 tensor in which each element is `transform` of a hash of a key and its index."""
    dims, run, key = sizes("shape", shape), session_run.get(), np.zeros(1, np.uint64)
    reserve(dims, np.dtype(np.float64).itemsize)
    if seed is None:
        words = [fresh_word(run.dropout if is_dropout else run.others), is_dropout]
    else:
        words = [seed_word(seed), run.number, *current_iterations()]
    for word in words:
        key = _mixed(key + _GOLDEN ^ word % 2**64)
    draws = np.empty(math.prod(dims))
    for start in range(0, len(draws), _PIECE):
        check_deadline()
        indices = np.arange(start, min(start + _PIECE, len(draws)), dtype=np.uint64)
        draws[start : start + _PIECE] = transform(_mixed(indices * _GOLDEN + key))
    return draws.reshape(dims)


def float_dtype(code: int | None, like: Any = None) -> DType:
    """The dtype of the floats that a node draws."""
    dtype = like.dtype if code is None and like is not None else dtype_of_code(code or 0)
    require(dtype in FLOATS, f"it draws floats, so its dtype cannot be {dtype_name(dtype)}")
    return dtype


def largest_draw(low: float, high: float, dtype: DType) -> Tensor:
    """The last float before `high`, which rounding could reach but is no part of the range."""
    require(low <= high, "its low cannot exceed its high")
    require(math.isfinite(high - low), "its low and high must be finite")
    return np.nextafter(*np.array([high, low], dtype))


@op("RandomNormal", Trait.RANDOM)
@op("RandomNormalLike", Trait.SHAPE_ONLY, Trait.RANDOM)
def random_normal(
    like: Tensor | None = None,
    *,
    shape: tuple[int, ...] = (),
    dtype: int | None,
    mean: float,
    scale: float,
    seed: float | None,
) -> Tensor:
    shape = shape if like is None else like.shape
    draws = _draws(shape, seed, _normals)
    return np.asarray(mean + scale * draws).astype(float_dtype(dtype, like))


@op("RandomUniform", Trait.RANDOM)
@op("RandomUniformLike", Trait.SHAPE_ONLY, Trait.RANDOM)
def random_uniform(
    like: Tensor | None = None,
    *,
    shape: tuple[int, ...] = (),
    dtype: int | None,
    low: float,
    high: float,
    seed: float | None,
) -> Tensor:
    top = largest_draw(low, high, float_dtype(dtype, like))
    draws = _draws(shape if like is None else like.shape, seed)
    return np.minimum(np.asarray(low + (high - low) * draws).astype(top.dtype), top)


@op("Bernoulli", Trait.STEPWISE, Trait.RANDOM, since=15)
def bernoulli(chances: Tensor, *, dtype: int | None, seed: float | None) -> Tensor:
    wide = chances.astype(np.float64)
    require(((wide >= 0) & (wide <= 1)).all(), "its probabilities must lie between 0 and 1")
    hits = np.asarray(_draws(wide.shape, seed) < wide)
    return cast_to(hits, chances.dtype if dtype is None else dtype_of_code(dtype))


@op("Multinomial", Trait.RANDOM, since=7, widen=True)
def multinomial(logits: Tensor, *, dtype: int, sample_size: int, seed: float | None) -> Tensor:
    require(logits.ndim == 2 and logits.shape[1], "its input must have the shape [batch, classes]")
    require(dtype_of_code(dtype) in (np.int32, np.int64), "its dtype must be int32 or int64")
    peaks = logits.max(1, keepdims=True)
    require(np.isfinite(peaks).all(), "each row's largest log-probability must be finite")
    draws = _draws((len(logits), sample_size), seed)
    bounds = np.exp(logits - peaks).cumsum(1, dtype=np.float64)
    # Complex numbers sort by their real part first, so one search serves all the rows.
    rows = np.arange(len(logits))[:, None]
    keys = (rows + 1j * (bounds / bounds[:, -1:])).ravel()
    found = np.searchsorted(keys, rows + 1j * draws, side="right")
    return (found % logits.shape[1]).astype(dtype_of_code(dtype))


@op("Dropout", Trait.RANDOM, since=12, widen=True)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if training is None or not scalar("training_mode", training):
        return x, np.broadcast_to(True, x.shape)
    share = 0.5 if ratio is None else scalar("ratio", ratio)
    require(0 <= share < 1, f"its ratio must be at least 0 and below 1, not {share}")
    kept = _draws(x.shape, seed, is_dropout=True) >= share
    return x * kept / (1 - share), kept


@op("Dropout", since=10)
def dropout_for_inference(x: Tensor, *, ratio: float) -> tuple[Tensor, Tensor]:
    """From opset 7 to 11, a graph has no way to say that it is training."""
    return dropout(x)


@op("Dropout", since=7)
def dropout_with_float_mask(x: Tensor, *, ratio: float) -> tuple[Tensor, Tensor]:
    return dropout_unless_testing(x, ratio=ratio, is_test=True)


@op("Dropout", widen=True)
def dropout_unless_testing(x: Tensor, *, ratio: float, is_test: int) -> tuple[Tensor, Tensor]:
    y, kept = dropout(x, np.array(ratio), np.array(not is_test))
    return y, kept.astype(x.dtype)
