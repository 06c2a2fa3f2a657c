"""Turns a Scan whose iterations do not depend on each other into nodes that do all at once.

scikit-learn's exporter writes each matrix of distances as such a Scan, with an iteration for each
training sample.
"""

from dataclasses import replace

import numpy as np

from graphrun.compiler.fusion.chains import FUSING_REDUCTIONS
from graphrun.inference import Scope
from graphrun.ir import Graph, Node
from graphrun.ir.builder import Builder, Var
from graphrun.passes.upgrade import is_upgraded
from graphrun.rewrite import Match, Op, changed, only_if, rewrite, rule

# Elementwise ops whose inputs all broadcast.
_BROADCASTING = frozenset("Abs Add Div Exp Log Max Min Mul Neg Pow Sqrt Sub".split())  # noqa: SIM905


def with_scans_vectorized(graph: Graph) -> Graph:
    """Replace each Scan that only maps rows through elementwise nodes and one reduction."""
    if not any(node.full_op == "Scan" for node in graph.all_nodes()):
        return graph
    return rewrite(graph, [vectorize_scan], scope=Scope())


@rule(Op("Scan", where=lambda node: node.opset >= 9))
def vectorize_scan(b: Builder, m: Match) -> list[Var]:
    """Give the body's nodes a first axis for the iterations. They fuse with the reduction, so the
    values that grow by it are never stored."""
    node, body = m.root, _without_copies(m.root.subgraphs["body"])
    only_if(node.attributes.get("num_scan_inputs") == 1, "it scans several inputs")
    layouts = (value for name, value in node.attributes.items() if name.startswith("scan_"))
    only_if(not any(map(any, layouts)), "it scans backward, or along another axis")
    is_stateless = body.outputs[:-1] == body.inputs[:-1] and len(body.inputs) == len(node.inputs)
    only_if(is_stateless and len(node.outputs) == len(node.inputs), "its state changes")
    *links, reduction = _chain_and_reduction(body)
    constants = {name: x for name, x in body.constants.items() if isinstance(x, np.ndarray)}
    fixed = {name: b.constant(tensor) for name, tensor in constants.items()}
    fixed |= {name: b.var(name) for name in body.captures}
    fixed |= dict(zip(body.inputs[:-1], map(b.var, node.inputs), strict=False))
    # The value that differs between iterations: its name in the body, all its rows, and their rank.
    row, rows = body.inputs[-1], b.var(node.inputs[-1])
    rank = len(m.shape(rows)) - 1
    only_if(rank >= 0, "it scans a scalar")
    for link in links:
        only_if(set(link.inputs) - fixed.keys() == {row}, "its body is no chain")
        ranks = [len(m.shape(fixed[name])) for name in link.inputs if name != row]
        if (added := max(ranks, default=0) - rank) > 0:
            rows, rank = b.Unsqueeze(rows, list(range(1, 1 + added))), rank + added
        rows, row = (
            _copied(b, link, *[fixed.get(name, rows) for name in link.inputs]),
            link.outputs[0],
        )
    source, listed = (*reduction.inputs, "")[:2]
    only_if(source == row and listed in fixed, "its reduction lists no axes")
    axes = constants[listed] if listed in constants else m.constant(listed)
    is_valid = axes.dtype == "i8" and axes.size and ((axes >= -rank) & (axes < rank)).all()
    only_if(is_valid, "its reduction's axes are out of range")
    return [*map(b.var, node.inputs[:-1]), _copied(b, reduction, rows, b.constant(axes % rank + 1))]


def _without_copies(body: Graph) -> Graph:
    """Read past each Identity, even one that gives an output."""
    sources: dict[str, str] = {}
    for node in body.nodes:
        if node.full_op == "Identity":
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
    nodes = tuple(node for node in body.nodes if node.full_op != "Identity")
    return replace(
        body,
        nodes=tuple(changed(node, *[sources.get(x, x) for x in node.inputs]) for node in nodes),
        outputs=tuple(sources.get(name, name) for name in body.outputs),
    )


def _chain_and_reduction(body: Graph) -> tuple[Node, ...]:
    """The body's nodes, if they are elementwise but for a reduction that gives the scan output."""
    only_if(len(body.nodes) > 1 and all(map(is_upgraded, body.nodes)), "its body is no chain")
    *links, last = body.nodes
    only_if(all(link.full_op in _BROADCASTING for link in links), "its body is not elementwise")
    is_reduction = last.full_op in FUSING_REDUCTIONS and last.outputs == body.outputs[-1:]
    only_if(is_reduction, "its body ends in no reduction")
    return body.nodes


def _copied(b: Builder, node: Node, *inputs: Var) -> Var:
    return b.add(replace(changed(node, *inputs), outputs=(b.fresh_name(node.outputs[0]),)))
