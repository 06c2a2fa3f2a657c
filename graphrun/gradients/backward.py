"""The backward pass: it walks the nodes in reverse, sums fan-out and undoes broadcasting."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, TypeAlias

from graphrun.errors import GraphrunError, located, require
from graphrun.gradients import rules  # noqa: F401 (fills the table)
from graphrun.gradients.activity import active_values, differentiable_inputs, is_discrete
from graphrun.gradients.registry import GradientRule, find_rule
from graphrun.gradients.tensors import unbroadcast
from graphrun.ir import Graph, Node, pruned
from graphrun.ir.builder import Builder, Var
from graphrun.ir.schemas import is_standard_op
from graphrun.limits import check_deadline
from graphrun.ops import BoundOp, is_random
from graphrun.ops.portable import filled
from graphrun.passes.decompose import decompose, has_decomposition
from graphrun.passes.upgrade import is_upgraded, upgrade_node
from graphrun.rewrite.driver import by_output

# Values by name, each with a part of its gradient. A name may come more than once.
PartialGradients: TypeAlias = Iterable[tuple[str, Var]]


def backward(
    b: Builder, nodes: Sequence[Node], seeds: PartialGradients, sources: Collection[str]
) -> dict[str, Var]:
    """Carry `seeds` back through `nodes`. Gives the gradient of each value that they reach."""
    active = active_values(b, nodes, sources)
    gradients: dict[str, Var] = {}

    def add(shares: PartialGradients) -> None:
        for name, share in shares:
            if name in active:
                gradients[name] = gradients[name] + share if name in gradients else share

    add(seeds)
    prefix = b.prefix
    for node in reversed(nodes):
        check_deadline()
        upstream = {name: gradients[name] for name in node.outputs if name in gradients}
        wanted = [name for name in differentiable_inputs(node) if name in active]
        if upstream and wanted:
            b.prefix = prefix or f"{node.label}/grad/"
            with located(f"cannot differentiate {node}"):
                add(_through(b, node, upstream, wanted))
    b.prefix = prefix
    return gradients


def or_zeros(b: Builder, gradients: Mapping[str, Var], names: Iterable[str]) -> list[Var]:
    return [gradients[name] if name in gradients else filled(b, b.var(name), 0) for name in names]


def _through(
    b: Builder, node: Node, upstream: dict[str, Var], wanted: list[str]
) -> PartialGradients:
    for name in wanted:
        require(
            not is_discrete(b.var(name)),
            f"its input {name!r} is quantized, and so has no gradient. Use the model in floats.",
        )
    if found := find_rule(node):
        return _by_rule(b, node, found, upstream, wanted)
    if node.full_op == "If":
        return _by_branch(b, node, upstream, wanted)
    return _by_parts(b, partial(_in_parts, b, node), upstream, wanted).items()


def _by_rule(
    b: Builder, node: Node, rule: GradientRule, upstream: dict[str, Var], wanted: list[str]
) -> PartialGradients:
    if rule.all_outputs:
        g = [upstream.get(name) for name in node.outputs]
        result = _call(rule.function, b, node, g, [b.var(name) for name in node.outputs])
    else:
        _check_covered(upstream, node.outputs[:1])
        result = _call(rule.function, b, node, upstream[node.outputs[0]], b.var(node.outputs[0]))
    results = [result] if isinstance(result, Var) else result
    shares = []
    for name, share in zip_longest(node.inputs, results[: len(node.inputs)]):
        if name in wanted:
            if share is None:
                raise GraphrunError(f"graphrun has no gradient rule for its input {name!r}.")
            shares.append((name, share))
    if not rule.broadcasts:
        return shares
    shapes = {name: b.var(name).shape for name in node.inputs if name}
    return [
        (name, unbroadcast(b, share, b.var(name), [shapes[n] for n in shapes if n != name]))
        for name, share in shares
    ]


def _check_covered(needed: Iterable[str], covered: Collection[str]) -> None:
    for name in needed:
        require(name in covered, f"graphrun has no gradient rule for its output {name!r}.")


def _call(function: Callable[..., Any], b: Builder, node: Node, *leading: Any) -> Any:
    inputs = [b.var(name) if name else None for name in node.inputs]
    bound = BoundOp(node).bind(function, leading=1 + len(leading))
    try:
        return bound(b, *leading, *inputs)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        given = ", ".join(f"{x.name!r} {x.type or '?'}" for x in inputs[:12] if x is not None)
        raise GraphrunError(f"its attributes do not fit its inputs, {given}: {error}.") from error


def _by_parts(
    b: Builder,
    build: Callable[[], Mapping[str, Var]],
    upstream: Mapping[str, Var],
    wanted: list[str],
) -> dict[str, Var]:
    """Differentiate the nodes with which `build` makes stand-ins for a node's outputs.

    The node itself stays. Of the new ones, only those that the gradient reads will be kept.
    """
    start = len(b.nodes)
    stand_ins = build()
    _check_covered(upstream, stand_ins)
    seeds = [(stand_ins[name].name, g) for name, g in upstream.items()]
    gradients = backward(b, b.nodes[start:], seeds, wanted)
    return {name: gradients[name] for name in wanted if name in gradients}


def _in_parts(b: Builder, node: Node) -> Mapping[str, Var]:
    if not is_upgraded(node) and (newer := upgrade_node(b, node)) is not None:
        if isinstance(newer, Node):
            outputs = tuple(filter(None, newer.outputs))
            return dict(zip(outputs, b.include(Graph((newer,), (), outputs)), strict=True))
        return by_output(node, newer)
    if not has_decomposition(node):
        is_standard = is_standard_op(node.domain, node.op)
        way_out = "Replace the op, or" if is_standard else "Give the op a lowering, or"
        raise GraphrunError(
            f"graphrun has no gradient rule for it. {way_out} take the gradient with respect to a "
            "value that comes after it."
        )
    return decompose(b, node)


def run_again(b: Builder, graph: Graph, given: Mapping[str, Var] | None = None) -> list[Var]:
    """The outputs of a copy of `graph`, which must come out as they did the first time."""
    for node in graph.nodes:
        require(
            node.subgraphs or "seed" in node.attributes or not is_random(node, graph.constants),
            f"{node} would have to run again, and would draw other random numbers. Give it a seed.",
        )
    return b.include(graph, given)


def _by_branch(
    b: Builder, node: Node, upstream: dict[str, Var], wanted: list[str]
) -> PartialGradients:
    """Differentiate an If with another, whose branches rerun their nodes and then go backward."""

    def gradients(branch: Graph) -> list[Var]:
        def build() -> dict[str, Var]:
            return dict(zip(node.outputs, run_again(b, branch), strict=False))

        return or_zeros(b, _by_parts(b, build, upstream, wanted), wanted)

    branches = {key: pruned(b.subgraph(partial(gradients, x))) for key, x in node.subgraphs.items()}
    return zip(wanted, b.If(b.var(node.inputs[0]), outputs=len(wanted), **branches), strict=True)
