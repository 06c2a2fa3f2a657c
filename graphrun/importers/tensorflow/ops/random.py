"""Random numbers. With a seed they are TensorFlow's own, from its Philox-4x32-10 generator.

The generator's 32-bit words are held in uint64, where their products fit.
"""

import math

import ml_dtypes
import numpy as np

from graphrun.errors import require
from graphrun.importers import arrays, slicing
from graphrun.importers.converter import fixed
from graphrun.importers.slicing import int64, vector
from graphrun.importers.source import SourceNode
from graphrun.importers.tensorflow.ops.table import DT_FLOAT, tf_op
from graphrun.importers.tensorflow.schema import dtype_of
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS, DType
from graphrun.ops.portable import zeros

_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint64)
_ROUNDS, _WORDS_PER_BLOCK = 10, 4
# A stateful op moves its counter on by this much for each number that it draws.
_BLOCKS_PER_NUMBER = 256
# The key with which a stateless op scrambles its seed.
_SCRAMBLING_KEY = 0x02461E293EC8F720
_PHILOX, _AUTO_SELECT = 1, 3


def _low(b: Builder, x: Var, bits: int = 32) -> Var:
    return b.BitwiseAnd(x, (1 << bits) - 1)


def _high(b: Builder, x: Var) -> Var:
    return b.BitShift(x, 32, direction="RIGHT")


def _joined(b: Builder, words: Var) -> Var:
    """Join each two words into one number of 64 bits, with the low word first."""
    pairs = b.Reshape(words, [-1, 2])
    return b.Gather(pairs, 0, axis=1) + b.Gather(pairs, 1, axis=1) * (1 << 32)


def _philox(b: Builder, key: Var, counter: Var, count: Var) -> Var:
    """Generate `count` words or more. `key` is one uint64, and `counter` two, the low one first."""
    start = b.Gather(counter, 0)
    low = start + b.Range(0, (count + _WORDS_PER_BLOCK - 1) / _WORDS_PER_BLOCK, 1).astype(np.uint64)
    high = b.Gather(counter, 1) + (low < start).astype(np.uint64)
    # A block's words 0 and 2 are the rows of `even`, and its words 1 and 3 those of `odd`.
    halves = arrays.pack(b, [low, high], 0)
    even, odd = _low(b, halves), _high(b, halves)
    keys = b.Reshape(arrays.pack(b, [_low(b, key), _high(b, key)], 0), [2, 1])
    for step in range(_ROUNDS):
        products = b.Gather(even * _MULTIPLIERS, [1, 0])
        mixed = b.BitwiseXor(_high(b, products), odd)
        even, odd = b.BitwiseXor(mixed, _low(b, keys + _KEY_STEPS * step)), _low(b, products)
    return b.Reshape(b.Transpose(arrays.pack(b, [even, odd], 1), perm=[2, 0, 1]), [-1])


def _fractions(b: Builder, words: Var, dtype: DType) -> Var:
    """Numbers from 0 up to 1, whose digits are the lowest bits of one word, or of two."""
    digits = ml_dtypes.finfo(dtype).nmant
    if dtype == np.float64:
        words = _joined(b, b.Gather(b.Reshape(words, [-1, 2]), [1, 0], axis=1))
    return _low(b, words, digits).astype(np.result_type(dtype, np.float32)) * 2.0**-digits


def _normals(b: Builder, words: Var, dtype: DType) -> Var:
    """The Box-Muller transform, which makes two normal numbers of two uniform ones."""
    wide = np.result_type(dtype, np.float32)
    pairs = b.Reshape(_fractions(b, words, wide), [-1, 2])
    first, second = (b.Gather(pairs, [at], axis=1) for at in (0, 1))
    radius, angle = b.Sqrt(-2 * b.Log(b.Max(first, 1e-7))), second * (2 * math.pi)
    return b.Reshape(b.Concat(b.Sin(angle), b.Cos(angle), axis=1) * radius, [-1])


def _drawn(
    b: Builder, op: str, dims: Var, key: Var, counter: Var, dtype: DType, bounds: tuple[Var, ...]
) -> Var:
    """The numbers that `op` draws. `bounds` are the least integer and the one past the greatest."""
    count = _count(b, dims)
    words = _philox(b, key, counter, count * (2 if dtype.itemsize == 8 else 1))
    if bounds:
        least, limit = map(int64, bounds)
        words = _joined(b, words) if dtype.itemsize == 8 else words
        numbers = int64(words % (limit - least).astype(np.uint64)) + least
    else:
        require(dtype in FLOATS, "its dtype must be a float.")
        numbers = (_normals if "Normal" in op else _fractions)(b, words, dtype)
    return arrays.reshape(b, b.Slice(numbers, [0], [count]), dims).astype(dtype)


def _count(b: Builder, dims: Var) -> Var:
    return b.ReduceProd(b.Concat(vector(b, dims), [1], axis=0), keepdims=0)


def _unsigned(b: Builder, number: int) -> Var:
    return b.constant(np.array(number % (1 << 64), np.uint64))


@tf_op("RandomUniform", "RandomStandardNormal", "RandomUniformInt")
def stateful(
    b: Builder,
    dims: Var,
    *rest: Var,
    dtype: int = 0,
    Tout: int = 0,
    seed: int = 0,
    seed2: int = 0,
    node: SourceNode,
) -> Var | tuple[Var, Var]:
    """Draw random numbers.

    One with a seed takes its counter as a last input, and gives the next as a second output.
    """
    kind = dtype_of(dtype or Tout)
    if seed or seed2:
        *bounds, offset = rest
        counter = arrays.pack(b, [offset.astype(np.uint64), _unsigned(b, seed2)], 0)
        numbers = _drawn(b, node.op, dims, _unsigned(b, seed), counter, kind, tuple(bounds))
        return numbers, offset + _count(b, dims) * _BLOCKS_PER_NUMBER
    if rest:
        least, limit = map(int64, rest)
        shares = b.RandomUniformLike(zeros(b, vector(b, dims), np.float64))
        steps = int64(shares * (limit - least).astype(np.float64))
        return b.Min(least + steps, limit - 1).astype(kind)
    require(kind in FLOATS, "its dtype must be a float.")
    like = zeros(b, vector(b, dims), kind)
    return b.RandomUniformLike(like) if node.op == "RandomUniform" else b.RandomNormalLike(like)


@tf_op("StatelessRandomGetKeyCounter")
def key_and_counter(b: Builder, seed: Var) -> tuple[Var, Var]:
    """Scramble a seed of two integers into the generator's key and its first counter."""
    words = _philox(b, _unsigned(b, _SCRAMBLING_KEY), int64(seed).astype(np.uint64), b.constant(1))
    both = _joined(b, words)
    return b.Gather(both, [0]), both * [0, 1]


@tf_op("StatelessRandomGetAlg")
def algorithm_of_the_cpu(b: Builder) -> Var:
    return b.constant(_PHILOX, np.int32)


@tf_op("RngReadAndSkip")
def read_and_skip(b: Builder, state: Var, algorithm: Var, count: Var) -> tuple[Var, Var]:
    """Give a tf.random.Generator's state, and its next one. That is a counter, and then a key."""
    _require_philox(algorithm)
    low, high, key = slicing.unpack(b, state.astype(np.uint64), 0, 3)
    moved = low + count.astype(np.uint64) * _BLOCKS_PER_NUMBER
    return state, int64(arrays.pack(b, [moved, high + (moved < low).astype(np.uint64), key], 0))


def _require_philox(algorithm: Var) -> None:
    is_philox = fixed(algorithm, "algorithm").item() in (_PHILOX, _AUTO_SELECT)
    require(is_philox, "only the algorithm Philox is supported.")


@tf_op("StatelessRandomUniform", "StatelessRandomNormal", "StatelessRandomUniformInt")
def stateless(
    b: Builder, dims: Var, seed: Var, *bounds: Var, dtype: int = DT_FLOAT, node: SourceNode
) -> Var:
    return _drawn(b, node.op, dims, *key_and_counter(b, seed), dtype_of(dtype), bounds)


@tf_op("StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessRandomUniformIntV2")
def stateless_v2(
    b: Builder,
    dims: Var,
    key: Var,
    counter: Var,
    algorithm: Var,
    *bounds: Var,
    dtype: int = DT_FLOAT,
    node: SourceNode,
) -> Var:
    _require_philox(algorithm)
    return _drawn(b, node.op, dims, key, counter, dtype_of(dtype), bounds)
