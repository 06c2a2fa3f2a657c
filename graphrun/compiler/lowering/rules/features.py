"""Ops that prepare features: scalers, imputers, encoders and counts of n-grams."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrun.compiler.lowering.arrays import Array, apply, constant, empty
from graphrun.compiler.lowering.epilogues import Finish, no_finish
from graphrun.compiler.lowering.indexed import check_range
from graphrun.compiler.lowering.launches import FLOAT, launch, needs
from graphrun.compiler.lowering.rules.indexing import take
from graphrun.compiler.lowering.rules.registry import rule
from graphrun.compiler.lowering.scores import feature_matrix
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING, DType
from graphrun.ir.sizes import maximum, minimum
from graphrun.kernels import features as kernels
from graphrun.kernels import formulas
from graphrun.kernels.formulas import Formula, with_options
from graphrun.kernels.language import DOUBLE, INT, INT32
from graphrun.ops.key_index import ABSENT, KeyIndex
from graphrun.ops.ml.encoding import label_table
from graphrun.ops.ml.preprocessing import NORMS, per_feature
from graphrun.ops.ml.scores import label_list
from graphrun.ops.ngrams import MODES, NgramPool, ngram_pool

_NO_STRINGS = "kernels hold no strings"
_ELEMENTS_IN_A_BLOCK = 8192


@rule("ai.onnx.ml.Scaler")
def scaler(
    x: Array,
    *,
    offset: Sequence[float] = (0,),
    scale: Sequence[float] = (1,),
    finish: Finish = no_finish,
) -> Array:
    operands = per_feature("offset", offset, x, FLOAT), per_feature("scale", scale, x, FLOAT)
    return _applied(kernels.rescale, x, operands, FLOAT, finish)


@rule("ai.onnx.ml.Binarizer")
def binarizer(x: Array, *, threshold: float, finish: Finish = no_finish) -> Array:
    limit = np.array(threshold, x.dtype if x.dtype.kind == "f" else DOUBLE)
    return _applied(kernels.binarize, x, [limit], x.dtype, finish)


@rule("ai.onnx.ml.Imputer")
def imputer(
    x: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float,
    replaced_value_int64: int,
    finish: Finish = no_finish,
) -> Array:
    if x.dtype.kind == "f":
        imputed = per_feature("imputed_value_floats", imputed_value_floats, x, x.dtype)
        replaced = np.array(replaced_value_float, x.dtype)
    else:
        wide = per_feature("imputed_value_int64s", imputed_value_int64s, x, INT)
        imputed, replaced = wide.astype(x.dtype), np.array(replaced_value_int64, INT)
        needs(np.array_equal(imputed, wide))
    return _applied(kernels.impute, x, [imputed, replaced], x.dtype, finish)


def _applied(
    formula: Formula, x: Array, operands: Sequence[Tensor], dtype: DType, finish: Finish
) -> Array:
    """`formula(x, *operands)`, of `dtype`, in one pass with the elementwise nodes that follow."""
    epilogue = finish(x.shape, dtype).after(formula, *map(constant, operands))
    return epilogue(x)


@rule("ai.onnx.ml.Normalizer")
def normalizer(x: Array, *, norm: str, finish: Finish = no_finish) -> Array:
    needs(norm in NORMS)
    rows, epilogue = feature_matrix(x), finish(x.shape, FLOAT)
    out, width = empty(x.shape, epilogue.dtype), maximum(1, rows.shape[1])
    launch(
        kernels.normalize,
        [feature_matrix(out), *epilogue.viewed(x.shape, feature_matrix).inputs, rows],
        block=(maximum(1, _ELEMENTS_IN_A_BLOCK // (width + 32)), width),
        cycles=rows.shape[0] * (width // 2 + 20),
        norm=norm,
        formula=epilogue.formula,
    )
    return out


@rule("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Array, indices: Array) -> Array:
    needs(x.ndim > 0)
    rows, places = x if x.ndim > 1 else x[None], indices.reshape(indices.size).contiguous()
    if places.is_constant:
        listed = places.value.tolist()
        needs(not listed or (min(listed) >= 0 and max(listed) < x.shape[-1]))
        first = min(listed, default=0)
        if listed == list(range(first, first + len(listed))):
            return rows[..., first : first + len(listed)]
    else:  # Unlike Gather, it counts no index from the end.
        cause = "the index {} is out of range for {} features"
        check_range(places, 0, x.shape[-1], x.shape[-1], cause)
    return take(rows, places, rows.ndim - 1)


@rule("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int] | None = None) -> Array:
    parts = [feature_matrix(x) for x in inputs]
    rows, widths = parts[0].shape[0], inputdimensions or [part.shape[1] for part in parts]
    needs(len(widths) == len(parts) and all(width >= 0 for width in widths))
    needs(all(part.shape[0] == rows for part in parts))
    out, start = empty((rows, sum(widths))), 0
    for part, width in zip(parts, widths, strict=True):
        kept, cast = minimum(width, part.shape[1]), with_options(formulas.cast, 1, dtype=FLOAT)
        own = out.view((rows, kept), out.strides, start)
        apply(cast, part.view(own.shape, part.strides), out=own)
        out.view((rows, width - kept), out.strides, start + kept)[...] = constant(0, FLOAT)
        start += width
    return out


@rule("ai.onnx.ml.LabelEncoder")
def label_encoder(x: Array, **attributes: Any) -> Array:
    needs("classes_strings" not in attributes, _NO_STRINGS)
    table = label_table(**attributes)
    needs(table.values.dtype != STRING, _NO_STRINGS)
    needs(table.index.keys.dtype == x.dtype)
    return _looked_up(x, table.index, table.values, x.dtype)


@rule("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    x: Array,
    *,
    cats_int64s: Sequence[int] | None,
    cats_strings: Sequence[str] | None,
    zeros: int,
    finish: Finish = no_finish,
) -> Array:
    categories, is_float = label_list(cats_int64s, cats_strings), x.dtype.kind == "f"
    needs(categories.dtype != STRING, _NO_STRINGS)
    columns = np.arange(len(categories), dtype=INT32)
    positions = _looked_up(
        x,
        KeyIndex(categories),
        np.append(columns, np.int32(ABSENT)),
        DOUBLE if is_float else INT,
        truncates=is_float,
        is_strict=not zeros,
    )
    shape = (*x.shape, len(categories))
    epilogue = finish(shape, FLOAT).after(kernels.one_hot, constant(columns))
    return epilogue(positions[..., None], empty(shape, epilogue.dtype))


def _looked_up(
    x: Array,
    index: KeyIndex,
    values: Tensor,
    compared_as: DType,
    *,
    truncates: bool = False,
    is_strict: bool = False,
) -> Array:
    """Each element's value. `values` has one for each key, and then the default."""
    count = int((~np.isnan(index.sorted)).sum())
    for_nan = index.positions[-1] if count < len(index.sorted) else ABSENT
    out = empty(x.shape, values.dtype)
    launch(
        kernels.look_up,
        [out.reshape(1, x.size), x.reshape(1, x.size)],
        constant(np.append(index.sorted[:count], 0).astype(compared_as)),
        count,
        constant(values[[*index.positions[:count], ABSENT, for_nan]]),
        block=(1, 1024),
        cycles=x.size * (6 + 3 * count.bit_length()),
        may_trap=is_strict,
        truncates=truncates,
        is_strict=is_strict,
    )
    return out


@rule("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Array,
    *,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    mode: str,
    finish: Finish = no_finish,
    **attributes: Any,
) -> Array:
    needs(mode in MODES and 1 <= min_gram_length <= max_gram_length and max_skip_count >= 0)
    pool, rows, (is_counted, is_weighted) = ngram_pool(**attributes), feature_matrix(x), MODES[mode]
    needs(pool.tokens.keys.dtype != STRING, _NO_STRINGS)
    width, length = int(pool.columns.max()) + 1, rows.shape[1]
    needs(width < 1 << 31, "it has too many columns")
    tokens, first_children, numbers = _trie(pool, range(min_gram_length, max_gram_length + 1))
    columns = np.append(pool.columns, -1)[numbers]
    strides = minimum(min(max_skip_count, 1 << 31) + 1, length)
    shape = (*x.shape[:-1], width)
    epilogue = finish(shape, FLOAT)
    out = empty(shape, epilogue.dtype)
    launch(
        kernels.count_ngrams,
        [feature_matrix(out), *epilogue.viewed(shape, feature_matrix).inputs, rows],
        constant(tokens),
        constant(np.stack([first_children, columns], 1).astype(INT32)),
        constant(pool.weights[numbers] if is_weighted else np.ones(len(numbers), FLOAT)),
        len(numbers),
        length,
        strides,
        block=(16, width),
        cycles=rows.shape[0] * (width // 4 + length * (60 + 20 * strides)),
        scratch=4 * (2 * len(numbers) + width),
        is_counted=is_counted,
        formula=epilogue.formula,
    )
    return out


def _trie(pool: NgramPool, lengths: range) -> tuple[Tensor, Tensor, Tensor]:
    """The n-grams of those lengths as a trie, level by level, and one more node to end it.

    Gives each node's token, its first child, and the number of its n-gram or else -1.
    """
    groups = [grams for grams in pool.grams if grams.length in lengths]
    ends = [np.zeros(len(grams.tokens), np.int64) for grams in groups]
    edges, count = [np.array([[-1, 0]])], 1
    for depth in range(max((grams.length for grams in groups), default=0)):
        going = [at for at, grams in enumerate(groups) if grams.length > depth]
        steps = [
            np.stack([ends[at], pool.tokens.keys[groups[at].tokens[:, depth]]], 1) for at in going
        ]
        level, which = np.unique(np.concatenate(steps), axis=0, return_inverse=True)
        splits = np.cumsum([len(step) for step in steps])
        for at, reached in zip(going, np.split(count + which.ravel(), splits), strict=False):
            ends[at] = reached
        edges.append(level)
        count += len(level)
    parents, tokens = np.concatenate(edges).T
    numbers = np.full(count + 1, -1)
    for grams, nodes in zip(groups, ends, strict=True):
        np.maximum.at(numbers, nodes, grams.first + np.arange(len(nodes)))  # The last counts.
    return np.append(tokens, 0), parents.searchsorted(np.arange(count + 1)), numbers
