"""The compiled engine: fuse the graph once, plan it for each set of shapes, and run the plan."""

import warnings
from collections.abc import Sequence
from functools import cache

from graphrun.compiler.arrays import FLOAT, NATIVE
from graphrun.compiler.dequantized import BYTES, DEQUANTIZE
from graphrun.compiler.engine import CompiledEngine
from graphrun.compiler.planner import SMALL
from graphrun.compiler.recorder import Target
from graphrun.compiler.rules import ops_with_rules
from graphrun.compiler.rules.views import VIEW_OPS
from graphrun.compiler.terms import elementwise_ops
from graphrun.errors import GraphrunError
from graphrun.interpreter import Interpreter
from graphrun.ir import Graph, Node, Tensor
from graphrun.kernels.cpu import target_cpu
from graphrun.kernels.jit import jit_for
from graphrun.kernels.workers import usable_cpus
from graphrun.ops import Trait, find_op, has_trait
from graphrun.ops.lowering import has_lowering
from graphrun.ops.plugins import is_built_in
from graphrun.passes.simplify import simplified


def compiled_engine(
    graph: Graph, threads: int | None, exact: bool = False
) -> CompiledEngine | Interpreter:
    """An engine for a graph whose functions have been inlined."""
    cpu = target_cpu()
    try:
        jit_for(cpu)
    except (OSError, RuntimeError) as error:
        _warn_once(str(error))
        return Interpreter(graph)
    target, lowered = Target(cpu, threads or usable_cpus(), exact), _with_own_ops_lowered(graph)
    as_written = None if lowered is graph else graph
    return CompiledEngine(simplified(lowered, _should_fold), target, as_written)


def kernel_ops() -> frozenset[str]:
    """The ops that run as machine code, or as free views, at least in float32."""
    return ops_with_rules() | elementwise_ops()


def _with_own_ops_lowered(graph: Graph) -> Graph:
    """A plugin's op runs as its function, since nothing has shown that its lowering agrees."""

    def is_lowered(node: Node) -> bool:
        definition = find_op(node)
        if node.full_op in ops_with_rules() or has_trait(node, Trait.SPECIALIZED):
            return False
        return bool(definition and is_built_in(definition) and has_lowering(node))

    if not any(map(is_lowered, graph.all_nodes())):
        return graph
    from graphrun.passes.lower import lowered  # Brings in type inference.

    try:
        return lowered(graph, is_lowered)
    except GraphrunError:  # A lowering may need a rank that the file does not declare.
        return graph


def _should_fold(node: Node, inputs: Sequence[Tensor]) -> bool:
    """A view of a weight costs nothing, where folding it would hold the weight twice. And a
    product may be able to use a quantized weight as it is."""
    if not inputs or inputs[0].size <= SMALL:
        return True
    if node.full_op == DEQUANTIZE:
        return any(value.dtype not in (*BYTES, FLOAT) for value in inputs)
    return node.full_op not in VIEW_OPS or inputs[0].dtype not in NATIVE


@cache
def _warn_once(reason: str) -> None:
    message = f"machine code cannot run here ({reason}), so graphrun uses its slower numpy engine"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
