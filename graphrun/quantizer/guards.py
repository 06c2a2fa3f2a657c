"""Find the values that hold a model's own guards, which float16 would break.

A floor, such as the 1e-9 under a division, becomes zero in float16. A mask's large number becomes
infinite. Ordinary inputs show neither, so they are found from the graph alone.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from graphrun.ir import Graph, Node, Tensor
from graphrun.ops import Trait, has_trait
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.formats import LARGEST_FLOOR

FLOOR = "it applies a floor or an epsilon that is too fine for float16"
MASK = "it applies a mask, whose large number float16 may not hold"

# From here on, float16 holds only every eighth whole number. The usual mask is -10,000 or lower.
_SMALLEST_MASK = 8192
# These bring a guard's extreme number back to an ordinary size.
_END_GUARDS = frozenset("Acos Asin Atan Atanh Cos Erf Exp Log Sigmoid Sign Sin Tanh".split())  # noqa: SIM905
_NUMBER_ATTRIBUTES = ("value", "value_float", "min", "max")
_PRODUCTS = ("Conv", "Einsum", "FusedMatMul", "Gemm", "MatMul")
# The place of the additive mask among the inputs of each fused attention op.
_MASK_INPUTS = {
    "Attention": 3,
    "com.microsoft.Attention": 5,
    "com.microsoft.GroupQueryAttention": 10,
    "com.microsoft.MultiHeadAttention": 5,
}


def guarded_values(graph: Graph, nodes: Sequence[Node], calibration: Calibration) -> dict[str, str]:
    """The values that must stay in float32, each with the reason. `nodes` are all, in order."""
    producers = {name: node for node in nodes for name in node.outputs}
    constants = {name: x for part in graph.walk() for name, x in part.constants.items()}
    guards = {
        name: kind
        for name, value in constants.items()
        if isinstance(value, np.ndarray) and (kind := _kind_of(value))
    }
    fixed = set(constants)
    for node in nodes:
        if fixed.issuperset(node.reads):
            fixed.update(node.outputs)
    # A second pass carries the guards that enter a subgraph, or go around a loop.
    for node in [*nodes, *nodes] if any(node.subgraphs for node in nodes) else nodes:
        if kind := _passed_on(node, guards, fixed, calibration):
            inner = (name for body in node.subgraphs.values() for name in body.inputs)
            guards |= dict.fromkeys(filter(None, (*node.outputs, *inner)), kind)
    floored = [node for node in nodes if any(guards.get(x) == FLOOR for x in node.inputs)]
    statistics = (
        x for node in floored for name in node.inputs for x in _statistics(name, producers)
    )
    return (
        dict.fromkeys(statistics, FLOOR)
        | dict.fromkeys(_masked_scores(nodes, producers, fixed), MASK)
        | guards
    )


def _kind_of(constant: Tensor) -> str | None:
    """Whether a constant could be a floor or a mask."""
    if constant.dtype.kind not in "fi" or not constant.size:
        return None
    peak = max(abs(float(constant.min())), abs(float(constant.max())))
    if peak >= _SMALLEST_MASK:
        return MASK
    is_next_to_one = constant.size == 1 and peak != 1 and np.float16(peak) == 1
    return FLOOR if 0 < peak <= LARGEST_FLOOR or is_next_to_one else None


def _passed_on(
    node: Node, guards: dict[str, str], fixed: set[str], calibration: Calibration
) -> str | None:
    """The kind of guard that the node's outputs hold, if any."""
    if node.subgraphs:
        results = (name for body in node.subgraphs.values() for name in body.outputs)
        return next(filter(None, map(guards.get, (*node.inputs, *results))), None)
    passes = has_trait(node, Trait.ELEMENTWISE, Trait.MOVES, Trait.REDUCES, Trait.CONVERTS)
    if node.op in _END_GUARDS or not (passes or node.op == "Constant"):
        return None
    numbers = (node.attributes[key] for key in _NUMBER_ATTRIBUTES if key in node.attributes)
    kinds = {_kind_of(np.asarray(number)) for number in numbers}
    dtypes = calibration.dtypes.get(node, {})
    for name in filter(guards.__contains__, node.inputs):
        # Sizes and indices can be large too, but do not end up in the output.
        is_index = name in dtypes and dtypes[name] != dtypes.get(node.outputs[0])
        # Once data has been divided by a floored value, the floor has done its job.
        is_applied = node.op in ("Div", "Mul") and fixed.isdisjoint(node.inputs)
        if (node.op == "Cast" or not is_index) and not (is_applied and guards[name] == FLOOR):
            kinds.add(guards[name])
    return MASK if MASK in kinds else FLOOR if FLOOR in kinds else None


def _statistics(name: str, producers: dict[str, Node]) -> Iterator[str]:
    """The sums and squares that make a value. A floor shows that those can be very small."""
    while node := producers.get(name):
        is_square = node.op == "Mul" and node.inputs[0] == node.inputs[1]
        if not (is_square or node.op in ("Pow", "Sqrt") or has_trait(node, Trait.REDUCES)):
            break
        yield name
        name = node.inputs[0]


def _masked_scores(
    nodes: Sequence[Node], producers: dict[str, Node], fixed: set[str]
) -> Iterator[str]:
    """The values between attention's scores and its Softmax, if something else joins them there.

    That is a mask, even if it is an input or is made of ordinary numbers.
    """
    from_products: set[str] = set()
    for node in nodes:
        if node.op in _PRODUCTS or not from_products.isdisjoint(node.reads):
            from_products.update(node.outputs)
    for node in nodes:
        at = _MASK_INPUTS.get(node.full_op, len(node.inputs))
        yield from filter(None, node.inputs[at : at + 1])
        if node.op not in ("Softmax", "LogSoftmax"):
            continue
        chain, waiting, is_masked = set(), [node.inputs[0]], False
        while waiting:
            step = producers.get(name := waiting.pop())
            is_masked |= name not in fixed and name not in from_products
            if name not in chain and step and has_trait(step, Trait.ELEMENTWISE, Trait.MOVES):
                chain.add(name)
                is_pointwise = has_trait(step, Trait.ELEMENTWISE)
                waiting += filter(None, step.inputs if is_pointwise else step.inputs[:1])
        if is_masked:
            yield from chain
