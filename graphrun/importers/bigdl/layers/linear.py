"""Matrix products, distances and embeddings."""

import sys
from itertools import combinations
from typing import Any

import numpy as np

from graphrun.importers import arrays
from graphrun.importers.bigdl.network import Network, layer, table_layer
from graphrun.importers.converter import rank_of, sizes
from graphrun.importers.source import SourceNode
from graphrun.ir import Tensor
from graphrun.ir.builder import Var

_TINY = 1e-12


@layer("Linear")
def linear(b: Network, x: Var, *, parameters: list[Tensor], withBias: bool = True) -> Var:
    weight, bias = parameters[0], parameters[1] if withBias else None
    if rank_of(x) == 2:
        return b.Gemm(x, weight, bias, transB=1)
    return x @ weight.T if bias is None else x @ weight.T + bias


@layer("Maxout")
def maxout(b: Network, x: Var, *, layer: SourceNode) -> Var:
    return b.forward(layer, x)


@table_layer("Bilinear")
def bilinear(b: Network, x: Var, y: Var, *, parameters: list[Tensor], biasRes: bool) -> Var:
    product = b.Einsum(x, parameters[0], y, equation="ni,oij,nj->no")
    return product + parameters[1] if biasRes else product


@layer("Cosine")
def cosine(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    directions = parameters[0] / (np.linalg.norm(parameters[0], axis=1, keepdims=True) + _TINY)
    length = b.ReduceL2(x, [-1])
    # In a batch, BigDL gives NaN for a row of zeros.
    return x @ directions.T / (length + _TINY if rank_of(x) == 1 else length)


@layer("Euclidean")
def euclidean(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    return b.ReduceL2(b.Unsqueeze(x, [-1]) - parameters[0], [-2], keepdims=0)


@table_layer("MM", "InternalMM")
def matrix_product(b: Network, x: Var, y: Var, *, transA: bool, transB: bool) -> Var:
    return arrays.batch_matmul(b, x, y, transA, transB)


@table_layer("ops.BatchMatMul")
def batch_matmul(b: Network, x: Var, y: Var, *, adjX: bool, adjY: bool) -> Var:
    return arrays.batch_matmul(b, x, y, adjX, adjY)


@table_layer("MV")
def matrix_vector(b: Network, matrix: Var, vector: Var, *, trans: bool) -> Var:
    return b.Squeeze(arrays.batch_matmul(b, matrix, b.Unsqueeze(vector, [-1]), trans, False), [-1])


def _row_sums(b: Network, x: Var) -> Var:
    """Sum each row. A vector counts as a batch of one."""
    return b.ReduceSum(x, [-1], keepdims=rank_of(x) == 1)


@table_layer("DotProduct")
def dot_product(b: Network, x: Var, y: Var) -> Var:
    return _row_sums(b, x * y)


@table_layer("CrossProduct")
def cross_product(b: Network, *items: Var) -> Var:
    pairs = combinations(items, 2)
    return b.Concat(*(b.Unsqueeze(dot_product(b, x, y), [1]) for x, y in pairs), axis=1)


@table_layer("CosineDistance")
def cosine_distance(b: Network, x: Var, y: Var) -> Var:
    squares = (_row_sums(b, x * x) + _TINY) * (_row_sums(b, y * y) + _TINY)
    return _row_sums(b, x * y) / b.Sqrt(squares)


@table_layer("PairwiseDistance")
def pairwise_distance(b: Network, x: Var, y: Var, *, norm: int) -> Var:
    return _row_sums(b, abs(x - y) ** norm) ** (1 / norm)


@layer("LookupTable")
def lookup(
    b: Network,
    ids: Var,
    *,
    parameters: list[Tensor],
    paddingValue: float,
    maxNorm: float,
    normType: float,
    maskZero: bool = False,
) -> Var:
    table = parameters[0]
    if maxNorm < sys.float_info.max:
        norms = np.linalg.norm(table.astype(float), normType, axis=1, keepdims=True)
        table = table * np.where(norms > maxNorm, maxNorm / (norms + 1e-7), 1).astype(table.dtype)
    if maskZero and paddingValue:
        table = table.copy()
        table[int(paddingValue) - 1] = 0
    return b.Gather(table, _from_zero(b, ids, len(table)))


@table_layer("Index")
def index(b: Network, x: Var, ids: Var, *, dimension: int) -> Var:
    (count,) = sizes(b, x, [dimension - 1])
    return b.Gather(x, _from_zero(b, ids, count), axis=dimension - 1)


def _from_zero(b: Network, ids: Var, count: Any) -> Var:
    """Turn ids from 1 into indices from 0. An id below 1 is put out of range, so it fails."""
    whole = ids.astype(np.int64)
    return b.Where(whole > 0, whole - 1, count)


@layer("FeedForwardNetwork")
def feed_forward(b: Network, x: Var, *, parameters: list[Tensor]) -> Var:
    hidden = b.Relu(linear(b, x, parameters=parameters[:2]))
    return linear(b, hidden, parameters=parameters[2:])
