"""Counting n-grams."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from graphrun.errors import require
from graphrun.ir import Tensor
from graphrun.ir.dtypes import STRING
from graphrun.limits import check_deadline, reserve
from graphrun.ops.caching import Cache, once
from graphrun.ops.common import choose
from graphrun.ops.key_index import ABSENT, KeyIndex
from graphrun.ops.registry import op

# Whether an n-gram is counted each time that it occurs, and whether it is weighted.
MODES = {"TF": (True, False), "IDF": (False, True), "TFIDF": (True, True)}


class _Grams:
    """The pool's n-grams of one length, numbered from `first`, as a trie with a level per token."""

    def __init__(self, grams: Tensor, first: int, vocabulary: int) -> None:
        self.length, self.first, self._vocabulary = grams.shape[1], first, vocabulary
        self.tokens = grams
        self._levels: list[KeyIndex] = []
        prefixes = np.zeros(len(grams), np.int64)
        for tokens in grams.T:
            check_deadline()
            self._levels.append(KeyIndex(prefixes * vocabulary + tokens))
            prefixes = self._levels[-1].find(self._levels[-1].keys)

    def find(self, tokens: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        """The row and the number of each n-gram found, its tokens being `stride` apart."""
        starts = tokens.shape[1] - stride * (self.length - 1)
        rows, columns = np.nonzero(tokens[:, :starts] != ABSENT)
        prefixes = np.zeros(len(rows), np.int64)
        for depth, level in enumerate(self._levels):
            check_deadline()
            following = tokens[rows, columns + depth * stride]
            prefixes = level.find(prefixes * self._vocabulary + following)
            found = (following != ABSENT) & (prefixes != ABSENT)
            rows, columns, prefixes = rows[found], columns[found], prefixes[found]
        return rows, self.first + prefixes


@dataclass(frozen=True)
class NgramPool:
    """The n-grams to count. `columns` and `weights` are indexed by the n-grams' numbers."""

    tokens: KeyIndex
    grams: list[_Grams]
    columns: Tensor
    weights: Tensor


def ngram_pool(
    *,
    pool_int64s: Sequence[int] | None,
    pool_strings: Sequence[str] | None,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    weights: Sequence[float] | None,
) -> NgramPool:
    require(bool(pool_int64s) != bool(pool_strings), "it needs either pool_int64s or pool_strings")
    items = np.array(pool_strings, STRING) if pool_strings else np.array(pool_int64s, np.int64)
    index = KeyIndex(items)
    tokens, grams, count = index.find(items), [], 0
    for length, (start, end) in enumerate(pairwise((*ngram_counts, len(items))), start=1):
        is_whole = 0 <= start <= end and (end - start) % length == 0
        require(is_whole, f"its ngram_counts do not mark off whole {length}-grams")
        if start < end:
            grams.append(_Grams(tokens[start:end].reshape(-1, length), count, len(items)))
            count += (end - start) // length
    fits = len(ngram_indexes) == count > 0 and min(ngram_indexes) >= 0
    require(fits, f"it needs {count} ngram_indexes, one for each n-gram, and none negative")
    require(not weights or len(weights) == count, f"it needs {count} weights, one for each n-gram")
    factors = np.array(weights, np.float32) if weights else np.ones(count, np.float32)
    return NgramPool(index, grams, np.array(ngram_indexes, np.int64), factors)


def _occurrences(pool: NgramPool, tokens: Tensor, lengths: range, most_skips: int) -> Tensor:
    """row * n-grams + the n-gram's number, for each n-gram that occurs, as often as it does."""
    found, total = [np.zeros(0, np.int64)], 0
    for grams in (grams for grams in pool.grams if grams.length in lengths):
        # Skips make no new 1-grams, and longer n-grams must fit in the row.
        widest = (tokens.shape[1] - 1) // (grams.length - 1) if grams.length > 1 else 1
        for stride in range(1, min(most_skips + 1, widest) + 1):
            rows, numbers = grams.find(tokens, stride)
            found.append(rows * len(pool.columns) + numbers)
            total += len(rows)
            reserve((total,), 8)
    return np.concatenate(found)


@op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    mode: str,
    cache: Cache | None = None,
    **attributes: Any,
) -> Tensor:
    counted, weighted = choose("mode", mode, MODES)
    require(1 <= min_gram_length <= max_gram_length, "its gram lengths must be 1 <= min <= max")
    require(max_skip_count >= 0, "its max_skip_count cannot be negative")
    require(x.ndim in (1, 2), f"its input must have rank 1 or 2, not {x.ndim}")
    pool = once(cache, ngram_pool, **attributes)
    same_kind = (x.dtype == STRING) == (pool.tokens.keys.dtype == STRING)
    require(same_kind, "its input and its pool must both be strings, or both integers")
    tokens, width = pool.tokens.find(np.atleast_2d(x)), int(pool.columns.max()) + 1
    reserve((len(tokens), width), 4)

    lengths = range(min_gram_length, max_gram_length + 1)
    found, counts = np.unique(
        _occurrences(pool, tokens, lengths, max_skip_count), return_counts=True
    )
    rows, numbers = np.divmod(found, len(pool.columns))
    values = (counts if counted else 1) * (pool.weights[numbers] if weighted else 1)
    y = np.zeros((len(tokens), width), np.float32)
    np.add.at(y, (rows, pool.columns[numbers]), np.asarray(values, np.float32))
    return y.reshape(*x.shape[:-1], width)
