"""Infers one node's outputs: their shapes by its shape function, and the sizes that it computes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from graphrun.errors import GraphrunError
from graphrun.inference.dims import NamedSymbols
from graphrun.inference.facts import Fact
from graphrun.ir import Node
from graphrun.ir.sizes import LARGEST, Undecided
from graphrun.ops import BoundOp, Trait, find_op, has_trait
from graphrun.ops.common import Shape, joint_shape
from graphrun.ops.size_arithmetic import SIZE_OPS, SizeTensor, measured, on_sizes

# What a faulty node can raise. Whatever runs it will say how it is faulty.
_FAULTS = (GraphrunError, LookupError, TypeError, ValueError, ArithmeticError, AttributeError)


@dataclass(frozen=True, slots=True)
class _InferredInput:
    """An input as a shape function sees it. Whatever is not known raises `Undecided`."""

    fact: Fact
    invent: Callable[[], Any]

    @property
    def shape(self) -> Shape:
        if (shape := self.fact.shape) is None:
            raise Undecided
        return shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __iter__(self) -> Iterator[Any]:
        """Its elements, with a new symbol for each that is unknown."""
        if (value := self.fact.small_value) is not None:
            return iter(value.ravel().tolist())
        if not self.fact.is_small:
            raise Undecided
        elements = self.fact.sizes.elements if self.fact.sizes else np.full(self.shape, None)
        return (self.invent() if x is None else x for x in elements.ravel())


def output_shapes(node: Node, inputs: Sequence[Fact], symbols: NamedSymbols) -> list[Any] | None:
    """The shape of each output by the op's own shape function, if it has one that can tell."""
    count, invented = len(symbols.atoms), []

    def invent() -> Any:
        invented.append(symbols.unknown(low=-LARGEST))
        return invented[-1]

    try:
        pairs = zip(node.inputs, inputs, strict=True)
        shapes = _own_shapes(
            node, [_InferredInput(x, invent) if name else None for name, x in pairs]
        )
    except (Undecided, *_FAULTS):
        return None
    if not (shapes and invented):
        return shapes
    # The answer also serves other nodes, whose unknown elements are others.
    forget = partial(symbols.unless_new_unknown, count=count)
    return [shape and tuple(map(forget, shape)) for shape in shapes]


def _own_shapes(node: Node, operands: Sequence[Any]) -> list[Any] | None:
    if function := getattr(find_op(node), "output_shape", None):
        result = BoundOp(node).bind(function)(*operands)
    elif has_trait(node, Trait.KEEPS_SHAPE):
        result = operands[0].shape
    elif not node.domain and node.opset >= 7 and has_trait(node, Trait.ELEMENTWISE):
        result = reduce(joint_shape, (x.shape for x in operands if x))
    else:
        return None
    return result if isinstance(result, list) else [result] * len(node.outputs)


def output_sizes(node: Node, inputs: Sequence[Fact]) -> SizeTensor | None:
    """The elements of a node's one small output, if they are sizes or follow from sizes."""
    try:
        if node.full_op in ("Shape", "Size"):
            return None if inputs[0].shape is None else measured(node, inputs[0].shape)
        if node.full_op not in SIZE_OPS or all(x.sizes is None is x.value for x in inputs):
            return None
        given = [fact.size_tensor for fact in inputs]
        if any(name and not x for name, x in zip(node.inputs, given, strict=True)):
            return None
        bound = BoundOp(node)
        bound.check_dtypes(tuple(x and x.dtype for x in given))
        return on_sizes(bound, given)
    except _FAULTS:
        return None
