"""Which values vary smoothly with those that the gradient is taken with respect to."""

from collections.abc import Iterable, Sequence

from graphrun.ir import Node
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import FLOATS
from graphrun.ops import Trait, has_trait


def differentiable_inputs(node: Node) -> Sequence[str]:
    """The values through which a small change can reach the node's outputs."""
    if has_trait(node, Trait.STEPWISE, Trait.SHAPE_ONLY):
        return ()
    return node.inputs[:1] if has_trait(node, Trait.CONVERTS) else node.reads


def is_discrete(x: Var) -> bool:
    return x.dtype is not None and x.dtype not in FLOATS


def active_values(b: Builder, nodes: Sequence[Node], sources: Iterable[str]) -> set[str]:
    """`sources` and what follows from them, but for indices, masks and the like."""
    active = set(sources)
    for node in nodes:
        if inputs := [b.var(name) for name in differentiable_inputs(node) if name in active]:
            # Such integers stand for real numbers, so a gradient must not end at them unnoticed.
            encodes = has_trait(node, Trait.QUANTIZES) or node.op == "BitCast"
            encodes = encodes or any(map(is_discrete, inputs))
            outputs = filter(None, node.outputs)
            active.update(name for name in outputs if encodes or not is_discrete(b.var(name)))
    return active
