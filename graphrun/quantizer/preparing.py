"""The float32 model that the search starts from."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from graphrun.export import exported
from graphrun.inference import Scope
from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node, Program, Tensor
from graphrun.ir.builder import Builder
from graphrun.ir.dtypes import FLOATS
from graphrun.passes.inline import inlined
from graphrun.passes.optimize import folds_into_a_file, optimized
from graphrun.passes.scopes import with_hoisted_constants
from graphrun.passes.seeding import seeded
from graphrun.passes.widen import widened
from graphrun.rewrite import Match, Op, changed, rewrite, rule

_16_BIT_FLOATS = frozenset(dtype for dtype in FLOATS if dtype.itemsize == 2)
# The first with scales by channel.
_OPSET_FOR_INT8 = 13
# An input with a larger default is a weight that the exporter listed.
_LARGEST_DEFAULT = 1024


@dataclass(frozen=True)
class Prepared:
    """`is_16_bit` tells that the source stores its weights in float16 or bfloat16."""

    program: Program
    is_16_bit: bool


def prepared(program: Program, target: str, given: Container[str]) -> Prepared:
    """The program optimized and seeded, with its weights in memory and in the main graph.

    For an integer target, 16-bit floats are widened to float32, except at the inputs and outputs.
    """
    graph = seeded(inlined(program))
    is_16_bit = False
    sizes = {name: np.prod(value.shape) for name, value in graph.constants.items()}
    inputs = (x for x in graph.inputs if x in given or sizes.get(x, 0) < _LARGEST_DEFAULT)
    program = replace(program, graph=replace(graph, inputs=tuple(inputs)), functions=())
    program = _optimized(exported(program, portable=False))
    if target != "float16" and (wide := widened(program.graph)) is not program.graph:
        is_16_bit = any(map(_is_16_bit, with_hoisted_constants(wide).constants.values()))
        wide = rewrite(wide, [_cast_before_moving], scope=Scope())
        program = _optimized(exported(replace(program, graph=wide), portable=False), widen=True)
    if target == "int8" and program.opsets[""] < _OPSET_FOR_INT8:
        program = _optimized(exported(program, _OPSET_FOR_INT8, portable=False))
    graph = with_hoisted_constants(program.graph).map_graphs(_without_inner_types)
    constants = {name: loaded_constant(value) for name, value in graph.constants.items()}
    return Prepared(replace(program, graph=replace(graph, constants=constants)), is_16_bit)


@rule(Op("Cast", "x"))
def _cast_before_moving(b: Builder, m: Match) -> Node | None:
    """Widen a 16-bit table itself, in place of the rows that a Gather picks from it."""
    node = m.producer(m.x, "Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
    is_widening = m.root.attributes["to"] == TensorProto.FLOAT and m.x.dtype in _16_BIT_FLOATS
    if node is None or not is_widening:
        return None
    source = b.var(node.inputs[0])
    wide = m.once(source.name, lambda: b.Cast(source, to=np.float32, opset=node.opset).name)
    return changed(node, wide, *node.inputs[1:])


def _is_16_bit(constant: object) -> bool:
    return isinstance(constant, np.ndarray) and constant.dtype in _16_BIT_FLOATS


def _optimized(program: Program, widen: bool = False) -> Program:
    """The optimized program. With `widen`, its 16-bit constants become float32 ones.

    A table that the embedding and the last product share is not copied, as folding would do.
    """
    graph = program.graph
    readers = Counter(name for node in graph.all_nodes() for name in node.inputs)

    def should_fold(node: Node, inputs: Sequence[Tensor]) -> bool:
        is_shared = node.op == "Transpose" and readers[node.inputs[0]] > 1
        if widen and node.op == "Cast" and _is_16_bit(inputs[0]):
            return True
        return not is_shared and folds_into_a_file(node, inputs)

    return replace(program, graph=optimized(graph, should_fold))


def _without_inner_types(graph: Graph) -> Graph:
    """Keep only the types of the inputs and outputs, as quantizing changes the others."""
    types = {x: graph.types[x] for x in (*graph.inputs, *graph.outputs) if x in graph.types}
    return replace(graph, types=types)
