"""Matrix products."""

import string
from collections import Counter

from graphrun.errors import require
from graphrun.gradients.registry import Gradients, rule
from graphrun.gradients.tensors import Shape, fixed_size, size_vector, unbroadcast
from graphrun.ir.builder import Builder, Var
from graphrun.ops.portable import filled, rank_of, scaled, swapped


@rule("MatMul")
def matmul(b: Builder, g: Var, y: Var, left: Var, right: Var) -> Gradients:
    if rank_of(right) == 1:
        column = b.Unsqueeze(right, [1])
        to_left, to_column = _matrices(b, b.Unsqueeze(g, [-1]), left, column)
        return to_left, b.Squeeze(to_column, [1])
    return _matrices(b, g, left, right)


def _matrices(b: Builder, g: Var, left: Var, right: Var) -> tuple[Var, Var]:
    if right.rank == 2:  # One product over all rows, and none for each sample.
        rows, g_rows = b.Flatten(left, axis=-1), b.Flatten(g, axis=-1)
        return g @ b.Transpose(right), b.Transpose(rows) @ g_rows
    if rank_of(left) == 1:
        to_row, to_right = _matrices(b, b.Unsqueeze(g, [-2]), b.Unsqueeze(left, [0]), right)
        return b.Squeeze(to_row, [0]), to_right
    return (
        unbroadcast(b, g @ swapped(b, right), left, [_batch(right)]),
        unbroadcast(b, swapped(b, left) @ g, right, [_batch(left)]),
    )


def _batch(x: Var) -> Shape:
    return None if x.shape is None else (*x.shape[:-2], 1, 1)


@rule("Gemm", until=29)
def gemm(
    b: Builder,
    g: Var,
    y: Var,
    left: Var,
    right: Var,
    bias: Var | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Gradients:
    def product(first: Var, second: Var, *turned: int) -> Var:
        return b.Gemm(first, second, alpha=alpha, transA=turned[0], transB=turned[1])

    return (
        product(right, g, transB, 1) if transA else product(g, right, 0, not transB),
        product(g, left, 1, transA) if transB else product(left, g, not transA, 0),
        None if bias is None else unbroadcast(b, scaled(g, beta), bias, [y.shape]),
    )


@rule("AffineGrid")
def affine_grid(b: Builder, g: Var, y: Var, theta: Var, size: Var, *, align_corners: int) -> Var:
    """The grid is the product of `theta` and the points that the identity leaves in place."""
    identity = b.EyeLike(filled(b, g, 0, b.Shape(theta, start=1)))
    one_sample = [1, b.Slice(size, [1], b.Shape(size))]
    grid = b.AffineGrid(b.Unsqueeze(identity, [0]), one_sample, align_corners=align_corners)
    points = b.Pad(b.Flatten(grid, axis=-1), [0, 0, 0, 1], 1)
    rows = b.Reshape(g, [0, -1, size_vector(b, theta, 1)])
    return b.Transpose(rows, perm=[0, 2, 1]) @ points


@rule("Einsum")
def einsum(b: Builder, g: Var, y: Var, *operands: Var, equation: str) -> Gradients:
    terms, result = _spelt_out(equation, operands)
    factors = [*zip(terms, operands, strict=True), (result, g)]
    return [
        _einsum_operand(b, term, x, factors[:at] + factors[at + 1 :])
        for at, (term, x) in enumerate(factors[:-1])
    ]


def _einsum_operand(b: Builder, term: str, x: Var, others: list[tuple[str, Var]]) -> Var:
    """The product of the `others`, spread over the axes that only `x` has."""
    sizes = {
        letter: [fixed_size(z, at) for t, z in others for at, own in enumerate(t) if own == letter]
        for letter in term
    }
    shared = [at for at, letter in enumerate(term) if sizes[letter] and term.index(letter) == at]
    equation = ",".join(t for t, _ in others) + "->" + "".join(term[at] for at in shared)
    g = b.Einsum(*(z for _, z in others), equation=equation)
    if missing := [at for at in range(len(term)) if at not in shared]:
        g = b.Unsqueeze(g, missing)
    reached = tuple(1 if set(sizes[letter]) <= {1} else None for letter in term)
    g = unbroadcast(b, b.Expand(g, b.Shape(x)), x, [reached])
    for at, letter in enumerate(term):
        if (first := term.index(letter)) < at:  # A repeated letter reads only the diagonal.
            g = b.Where(b.Equal(_indices(b, x, first), _indices(b, x, at)), g, 0)
    return g


def _indices(b: Builder, x: Var, axis: int) -> Var:
    count = b.Squeeze(size_vector(b, x, axis))
    return b.Reshape(b.Range(0, count, 1), [-1] + [1] * (rank_of(x) - axis - 1))


def _spelt_out(equation: str, operands: tuple[Var, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with new ones in place of `...`."""
    inputs, arrow, result = "".join(equation.split()).partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(operands), f"its equation {equation!r} does not fit its inputs.")
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        result = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [
        rank_of(x) - len(term) + 3 if "..." in term else 0
        for term, x in zip(terms, operands, strict=True)
    ]
    batch = spare[: max(hidden)]
    terms = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", batch)
