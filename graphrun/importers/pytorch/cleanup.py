"""What a converted program still needs: fewer nodes, plain names, and its newest op's opset."""

from collections import Counter
from dataclasses import replace

from graphrun.importers.pytorch import layers
from graphrun.importers.pytorch.assertions import ASSERTION_PREFIX
from graphrun.inference import Scope
from graphrun.ir import Graph, Node, Notes, Program
from graphrun.ops.binding import ASSERTS_KEY
from graphrun.passes.optimize import optimized
from graphrun.rewrite import rewrite


def cleaned(program: Program) -> Program:
    # PyTorch requires that the inputs' sizes of one name are equal, so these rules may assume it.
    graph = optimized(rewrite(program.graph, layers.BEFORE_OPTIMIZING, scope=Scope(nominal=True)))
    if (fused := rewrite(graph, layers.AFTER_OPTIMIZING, scope=Scope(nominal=True))) is not graph:
        graph = optimized(fused)
    modules = Counter(node.label.partition("/")[0] for node in graph.all_nodes())

    def finished(part: Graph) -> Graph:
        """A module's only node takes its name. No node stands in for another any more."""
        nodes = []
        for node in part.nodes:
            module = node.label.partition("/")[0]
            name = module if modules[module] == 1 else node.label
            nodes.append(replace(node, name=name, notes=_notes(node), origin=None))
        return replace(part, nodes=tuple(nodes))

    opset = max([program.opsets[""], *(node.opset for node in graph.all_nodes())])
    return replace(program, graph=graph.map_graphs(finished), opsets={"": opset})


def _notes(node: Node) -> Notes:
    """An assertion's last node says what it checks, so that its failure can be worded."""
    if node.op != "Gather" or not node.label.startswith(ASSERTION_PREFIX):
        return node.notes
    condition = node.label.removeprefix(ASSERTION_PREFIX).split("/Gather")[0]
    return Notes(metadata={ASSERTS_KEY: condition})
