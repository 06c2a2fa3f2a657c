"""Lowers a graph to the blocks of a compiled program."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from graphrun.compiler.fusion.nodes import BoundedCache, BoundOps, FusionContext
from graphrun.compiler.fusion.pointwise import elementwise_ops
from graphrun.compiler.fusion.scans import with_scans_vectorized
from graphrun.compiler.lowering.examples import LiveRun
from graphrun.compiler.lowering.packing import PACKED_OPS, with_packed_sequences
from graphrun.compiler.lowering.rules import ops_with_rules, takes_epilogue
from graphrun.compiler.lowering.schedule import Schedule, with_unique_names
from graphrun.compiler.lowering.sensitivity import sensitive_nodes
from graphrun.compiler.lowering.size_operands import size_operands
from graphrun.compiler.lowering.walk import Walk
from graphrun.compiler.program.blocks import Block
from graphrun.compiler.program.weights import SMALL, WeightStore
from graphrun.compiler.runtime.registers import Registers
from graphrun.compiler.target import Target
from graphrun.ir import Graph, Node, Tensor
from graphrun.ir.names import Names
from graphrun.ir.sizes import Expression
from graphrun.kernels.compile_pool import CompilePool
from graphrun.ops import Trait, find_op, has_trait
from graphrun.ops.lowering import has_lowering
from graphrun.ops.plugins import is_built_in
from graphrun.passes.simplify import simplified
from graphrun.passes.upgrade import upgraded
from graphrun.passes.widen import widened
from graphrun.rewrite import declined_rules


class Compiler:
    """Compiles one program's blocks on demand, and holds the state that they share."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        weights: WeightStore,
        compile_pool: CompilePool | None = None,
    ) -> None:
        self.target, self.weights = target, weights
        self.compile_pool = compile_pool or CompilePool(1)
        weights.check_unchanged()
        simple = simplified(widened(_in_few_ops(graph), target.exact), _should_fold)
        simple = with_unique_names(with_scans_vectorized(simple))
        self.graph = with_packed_sequences(simple, _should_fold)
        self.outputs = dict.fromkeys(graph.outputs)
        bound, names = BoundOps(), Names(self.graph.all_names())
        self.context = FusionContext(
            dict(self.graph.constants), names, partial(takes_epilogue, bound), bound
        )
        self.context.size_operands = size_operands(self.graph)
        with declined_rules() as self._near_misses:
            self.schedule = Schedule(self.graph, self.context)
        self.sensitive = sensitive_nodes(self.schedule.steps)
        self.returned = self.schedule.sources_of(graph.outputs)
        self.prepared = BoundedCache[Hashable, Any]()
        self._pins: dict[Expression, set[int]] = {}

    def block(self, position: int, registers: Registers) -> Block:
        """Compile the block at `position`, for the values in `registers` and all like them."""
        self.weights.check_unchanged()
        return Walk(self, position, LiveRun(registers, self._pins)).block()

    def listing(self) -> Iterator[str]:
        yield from self.schedule.listing()
        yield from self._near_misses


def native_ops() -> frozenset[str]:
    return ops_with_rules() | elementwise_ops() | PACKED_OPS | {"Constant", "Shape", "Size"}


def _in_few_ops(graph: Graph) -> Graph:
    """Upgrade the graph, and decompose the built-in ops that have no kernel. A plugin's op runs as
    its function, since nothing has shown that its lowering agrees."""
    native = native_ops()

    def is_decomposed(node: Node) -> bool:
        is_better_whole = node.full_op in native or has_trait(node, Trait.SPECIALIZED)
        return not is_better_whole and _is_built_in(node) and has_lowering(node)

    graph = upgraded(graph)
    if any(map(is_decomposed, graph.all_nodes())):
        from graphrun.passes.decompose import decomposed  # Slow to import.

        graph = decomposed(graph, is_decomposed)
    return graph


def _is_built_in(node: Node) -> bool:
    definition = find_op(node)
    return definition is not None and is_built_in(definition)


def _should_fold(node: Node, inputs: Sequence[Tensor]) -> bool:
    """Fold small inputs only. Work on weights becomes a recipe, which a program can name."""
    if node.op == "DequantizeLinear" and inputs[0].ndim > 1:  # A product may take its integers.
        return False
    return all(tensor.size <= SMALL for tensor in inputs) and _is_built_in(node)
