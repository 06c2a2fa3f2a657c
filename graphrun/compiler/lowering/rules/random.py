"""Ops that draw random numbers."""

from collections.abc import Callable
from typing import Any

import xxhash

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.checks import refuse_any
from graphrun.compiler.lowering.launches import NATIVE, builder, launch, needs, needs_floats
from graphrun.compiler.lowering.rules.reductions import MAX, reduced
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.strides import Ints
from graphrun.ir.dtypes import DType, dtype_name, dtype_of_code
from graphrun.ir.sizes import maximum
from graphrun.kernels import random as kernels
from graphrun.kernels.formulas import Formula, Nested, cast, with_options
from graphrun.kernels.language import BOOL, DOUBLE, INT, INT32, Value
from graphrun.kernels.language.halves import HALVES
from graphrun.kernels.reductions import exp_below_peak
from graphrun.ops import BoundOp
from graphrun.ops.common import sizes
from graphrun.ops.random import float_dtype, largest_draw, seed_word
from graphrun.seeds import LENT_SEEDS


def _key_words(bound: BoundOp) -> Ints:
    """The words that this node's key is mixed from. With a seed, they are the numpy engine's."""
    entropy, dropout_entropy, run_number, lent_number = builder().random
    if (seed := bound.attributes.get("seed")) is not None:
        number = lent_number if LENT_SEEDS.start <= seed < LENT_SEEDS.stop else run_number
        return seed_word(seed), number, *builder().iterations
    own = xxhash.xxh3_64_intdigest(repr(bound.node.outputs).encode()) >> 1
    return dropout_entropy if bound.node.op == "Dropout" else entropy, own, *builder().iterations


def _drawn(bound: BoundOp, formula: Formula, shape: Ints, dtype: DType, *inputs: Array) -> Array:
    """`formula(random bits, *inputs)` for each element. An input has `shape`, or is a scalar."""
    needs(dtype in NATIVE | HALVES, f"it has no kernel for {dtype_name(dtype)}")
    out = empty(shape, dtype)
    launch(
        kernels.draw,
        [x.reshape(1, x.size).broadcast_to((1, out.size)) for x in (out, *inputs)],
        _key_words(bound),
        block=(1, 4096),
        cycles=4 * out.size,
        only_writes_output=True,
        formula=formula,
    )
    return out


def _floats(
    bound: BoundOp,
    function: Callable[..., Value],
    like: Array | None,
    dtype: DType,
    *numbers: float,
) -> Array:
    shape = tuple(sizes("shape", bound.attributes["shape"])) if like is None else like.shape
    formula = with_options(function, 1 + len(numbers), dtype=dtype)
    return _drawn(bound, formula, shape, dtype, *[constant(x, DOUBLE) for x in numbers])


@rule("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Array | None = None,
    *,
    bound: BoundOp,
    dtype: int | None,
    mean: float,
    scale: float,
    **_: Any,
) -> Array:
    return _floats(bound, kernels.normal, like, float_dtype(dtype, like), mean, scale)


@rule("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Array | None = None,
    *,
    bound: BoundOp,
    dtype: int | None,
    low: float,
    high: float,
    **_: Any,
) -> Array:
    wanted = float_dtype(dtype, like)
    top = float(largest_draw(low, high, wanted))
    return _floats(bound, kernels.uniform, like, wanted, low, high - low, top)


@rule("Bernoulli")
def bernoulli(chances: Array, *, bound: BoundOp, dtype: int | None, **_: Any) -> Array:
    wanted = chances.dtype if dtype is None else dtype_of_code(dtype)
    refuse_any(kernels.is_no_probability, "its probabilities must lie between 0 and 1", chances)
    formula = with_options(kernels.bernoulli, 2, dtype=wanted)
    return _drawn(bound, formula, chances.shape, wanted, chances)


@rule("Multinomial")
def multinomial(logits: Array, *, bound: BoundOp, dtype: int, sample_size: int, **_: Any) -> Array:
    needs_floats(logits, or_double=True)
    needs(logits.ndim == 2 and logits.shape[1] and sample_size >= 0)
    needs(dtype_of_code(dtype) in (INT32, INT))
    (rows, classes), peaks = logits.shape, reduced(MAX, [1], logits)
    refuse_any(kernels.is_not_finite, "each row's largest log-probability must be finite", peaks)
    out, weights = empty((rows, sample_size), dtype_of_code(dtype)), empty(logits.shape, DOUBLE)
    widen = with_options(cast, 1, dtype=DOUBLE)
    apply(Nested(exp_below_peak, 2, widen), logits, peaks, out=weights)
    each = 4 * classes + 100 * sample_size
    block = maximum(1, 16384 // each), max(1, sample_size)
    launch(
        kernels.multinomial,
        [out, weights],
        _key_words(bound),
        classes,
        block=block,
        cycles=rows * each,
    )
    return out


@rule("Dropout", outputs=2)
def dropout(
    x: Array, ratio: Array | None = None, training: Array | None = None, *, bound: BoundOp, **_: Any
) -> tuple[Array, Array]:
    needs(training is None or training.size == 1)
    if training is None or not training.value:
        return x, constant(True).broadcast_to(x.shape)
    needs(ratio is None or ratio.size == 1)
    share = constant(0.5) if ratio is None else ratio.reshape(())
    refuse_any(kernels.is_no_ratio, "its ratio must be at least 0 and below 1, not {}", share)
    kept = _drawn(bound, kernels.is_kept, x.shape, BOOL, share)
    return apply(kernels.dropped_out, x, kept, share), kept
