"""Ops that draw random numbers.

With a `seed`, a node draws the same numbers in every run, though others in each loop iteration.
In a session, it draws others in each run too: see `graphrun/seeds.py`.
"""

from collections.abc import Mapping

import numpy as np

from graphrun.concurrency import fork_guard
from graphrun.errors import require
from graphrun.ir import Node, Tensor, Value
from graphrun.ir.dtypes import FLOATS, DType, dtype_name, dtype_of_code
from graphrun.limits import reserve
from graphrun.ops.cast import cast_to
from graphrun.ops.common import Ints, scalar, sizes
from graphrun.ops.control_flow import current_iterations
from graphrun.ops.registry import Trait, has_trait, op
from graphrun.seeds import session_run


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


def _generator(shape: Ints, seed: float | None, is_dropout: bool = False) -> "np.random.Generator":
    """Return a generator from which to draw a float64 tensor of this shape."""
    reserve(sizes("shape", shape), np.dtype(np.float64).itemsize)
    with fork_guard():
        from numpy.random import SeedSequence, default_rng

    run = session_run.get()
    if seed is not None:
        entropy = int(np.float64(seed).view(np.uint64)) + (run.number << 64)
        return default_rng(SeedSequence(entropy, spawn_key=current_iterations()))
    if stream := run.dropout if is_dropout else run.others:
        return default_rng(SeedSequence(stream.seed, spawn_key=(is_dropout, next(stream.draws))))
    return default_rng()


def _float_dtype(code: int | None, like: Tensor | None = None) -> DType:
    dtype = like.dtype if code is None and like is not None else dtype_of_code(code or 0)
    require(dtype in FLOATS, f"it draws floats, so its dtype cannot be {dtype_name(dtype)}")
    return dtype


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
    draws = _generator(shape, seed).standard_normal(shape)
    return np.asarray(mean + scale * draws).astype(_float_dtype(dtype, like))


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
    require(low <= high, "its low cannot exceed its high")
    shape = shape if like is None else like.shape
    draws = _generator(shape, seed).uniform(low, high, shape).astype(_float_dtype(dtype, like))
    # Rounding can reach `high`, which is no part of the range.
    top, bottom = np.array([high, low], draws.dtype)
    return np.minimum(draws, np.nextafter(top, bottom))


@op("Bernoulli", Trait.STEPWISE, Trait.RANDOM, since=15)
def bernoulli(chances: Tensor, *, dtype: int | None, seed: float | None) -> Tensor:
    wide = chances.astype(np.float64)
    require(((wide >= 0) & (wide <= 1)).all(), "its probabilities must lie between 0 and 1")
    hits = np.asarray(_generator(wide.shape, seed).random(wide.shape) < wide)
    return cast_to(hits, chances.dtype if dtype is None else dtype_of_code(dtype))


@op("Multinomial", Trait.RANDOM, since=7, widen=True)
def multinomial(logits: Tensor, *, dtype: int, sample_size: int, seed: float | None) -> Tensor:
    require(logits.ndim == 2 and logits.shape[1], "its input must have the shape [batch, classes]")
    require(dtype_of_code(dtype) in (np.int32, np.int64), "its dtype must be int32 or int64")
    peaks = logits.max(1, keepdims=True)
    require(np.isfinite(peaks).all(), "each row's largest log-probability must be finite")
    shape = len(logits), sample_size
    draws = _generator(shape, seed).random(shape)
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
    kept = _generator(x.shape, seed, is_dropout=True).random(x.shape) >= share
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
