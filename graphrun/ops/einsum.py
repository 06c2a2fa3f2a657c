"""Einsum, as a chain of matrix products."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

from graphrun.errors import GraphrunError, require
from graphrun.ir import Tensor
from graphrun.limits import check_deadline, reserve
from graphrun.ops.linalg import matmul
from graphrun.ops.registry import Trait, op

# One label for each axis: a letter, or `...1`, `...2` for those of an ellipsis, from its end.
Subscripts: TypeAlias = list[str]
# A NumPy array, or one of the compiler's.
Operand = TypeVar("Operand", bound=Any)

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@op("Einsum", Trait.SUMS, since=12, widen=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return contracted(operands, equation, matmul, _arranged)


def contracted(
    operands: Sequence[Operand],
    equation: str,
    multiply: Callable[[Operand, Operand], Operand],
    arranged: Callable[[Operand, Subscripts, Subscripts, Mapping[str, int]], Operand],
) -> Operand:
    """Compute Einsum by an engine's own MatMul, and its own form of `_arranged`."""
    terms, output = parse_equation(equation, [x.ndim for x in operands])
    sizes = _sizes(operands, terms)
    reserve([sizes[label] for label in output], operands[0].dtype.itemsize)

    def matrices(x: Operand, term: Subscripts, *groups: Subscripts) -> Operand:
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        shape = shape if groups[0] else shape[1:]
        return arranged(x, term, [*chain(*groups)], sizes).reshape(shape)

    pending = [_without_broadcasts(x, term, sizes) for x, term in zip(operands, terms, strict=True)]
    uses = Counter(output) + Counter(label for _, term in pending[1:] for label in term)
    y, labels = pending[0]
    for x, term in pending[1:]:
        check_deadline()
        uses -= Counter(term)
        batch, rows, summed, columns = _roles(labels, term, uses)
        left, right = (
            matrices(y, labels, batch, rows, summed),
            matrices(x, term, batch, summed, columns),
        )
        labels = batch + rows + columns
        y = multiply(left, right).reshape([sizes[label] for label in labels])
    return arranged(y, labels, output, sizes)


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Subscripts], Subscripts]:
    """The labels of each operand's axes, and of the output's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(
        len(texts) == len(ranks), f"its equation has {len(texts)} terms for {len(ranks)} inputs"
    )
    spans = [
        max(rank - len(text.replace("...", "")), 0) for text, rank in zip(texts, ranks, strict=True)
    ]
    terms = list(map(_labels, texts, spans))
    for text, term, rank in zip(texts, terms, ranks, strict=True):
        require(len(term) == rank, f"the term {text!r} does not fit an input of rank {rank}")
    if not arrow:
        once = [
            letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha()
        ]
        right = "..." + "".join(sorted(once))
    output = _labels(right, max(spans))
    require(len(set(output)) == len(output), f"the output term {right!r} repeats a letter")
    require(
        set(output) <= set().union(*terms), f"the output term {right!r} has a letter of its own"
    )
    return terms, output


def _labels(text: str, span: int) -> Subscripts:
    match = _TERM.fullmatch(text)
    if match is None:
        raise GraphrunError(f"the term {text!r} must be letters, with at most one '...'")
    head, ellipsis, tail = match.groups()
    return [*head, *(f"...{at}" for at in range(span, 0, -1) if ellipsis), *tail]


def _sizes(operands: Sequence[Operand], terms: Sequence[Subscripts]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, term in zip(operands, terms, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            require(size == x.shape[term.index(label)], f"the diagonal {label!r} is not square")
            if (known := sizes.setdefault(label, size)) != size:
                require(1 in (known, size), f"{label!r} is both {known} and {size}")
                sizes[label] = size if known == 1 else known
    return sizes


def _without_broadcasts(
    x: Operand, term: Subscripts, sizes: Mapping[str, int]
) -> tuple[Operand, Subscripts]:
    labels = [label for label, size in zip(term, x.shape, strict=True) if size == sizes[label]]
    return x.reshape([sizes[label] for label in labels]), labels


def _roles(a_term: Subscripts, b_term: Subscripts, keep: Collection[str]) -> list[Subscripts]:
    """The labels of a product's batch, rows, summed axes and columns. Those in `keep` stay."""
    shared = [label for label in dict.fromkeys(a_term) if label in b_term]
    batch = [label for label in shared if label in keep]
    summed = [label for label in shared if label not in keep]
    rows, columns = (
        [label for label in dict.fromkeys(term) if label in keep and label not in shared]
        for term in (a_term, b_term)
    )
    return [batch, rows, summed, columns]


def _arranged(x: Tensor, term: Subscripts, wanted: Subscripts, sizes: Mapping[str, int]) -> Tensor:
    """One operand with its diagonals taken, the unwanted axes summed and the rest in order."""
    reserve([sizes[label] for label in wanted], x.itemsize)
    return np.asarray(np.einsum(x, list(map(term.index, term)), list(map(term.index, wanted))))
