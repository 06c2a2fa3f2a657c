"""From a graph to the graph of its gradients."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from graphrun.errors import GraphrunError
from graphrun.gradients.activity import is_discrete
from graphrun.gradients.backward import backward, or_zeros
from graphrun.inference import builder_for, inferred
from graphrun.inference.facts import constant_fact
from graphrun.ir import Graph, Node, TensorType, Type, pruned
from graphrun.ir.builder import Builder, Var
from graphrun.ir.dtypes import dtype_name
from graphrun.ir.names import Names
from graphrun.ops import is_random
from graphrun.ops.portable import filled, shaped_like
from graphrun.passes.interface import check_names
from graphrun.passes.lower import lowered
from graphrun.passes.upgrade import upgraded


@dataclass(frozen=True, slots=True)
class Derivative:
    """A gradient graph. `upstream` names the input for the gradient of `of`, if any. The
    `unreached` values get zeros."""

    graph: Graph
    upstream: str
    unreached: tuple[str, ...]


def differentiated(
    graph: Graph, of: str, wrt: Sequence[str], *, upstream: bool = False
) -> Derivative:
    """`graph`, whose functions have been inlined, with the outputs `of` and `NAME_grad`."""
    check_names(graph, [of, *wrt])
    graph = upgraded(pruned(_with_weights_as_inputs(graph, wrt), [of, *wrt]))
    seed, outputs = _new_names(graph, of, wrt)
    graph = with_dropout_masks(_with_names_freed(graph, [seed, *outputs]))
    known = inferred(graph).types
    if upstream:
        types = {**graph.types, seed: known.get(of, TensorType(None))}
        graph = replace(graph, inputs=(*graph.inputs, seed), types=types)
    # As outputs that nothing defines yet, the new names are kept from the builder's own.
    b = cautious_builder(replace(graph, outputs=tuple(outputs)), f"{of}/grad/")
    check_differentiable(b, of, wrt)
    g = shaped_like(b, b.var(seed), b.var(of)) if upstream else filled(b, b.var(of), 1)
    b.prefix = ""
    gradients = backward(b, graph.nodes, [(of, g)], wrt)
    nodes = finished(b, dict(zip(outputs, or_zeros(b, gradients, wrt), strict=True)))
    whole = pruned(replace(graph, nodes=(*graph.nodes, *nodes)), [of, *outputs])
    # A gradient has its value's type, which inference may not find again.
    pairs = [(x, g.name) for x, g in gradients.items()]
    pairs += zip((of, *wrt), whole.outputs, strict=True)
    types = {g: known[x] for x, g in pairs if x in known} | dict(graph.types)
    whole = replace(whole, types={x: kind for x, kind in types.items() if x in whole.defined})
    unreached = tuple(name for name in wrt if name not in gradients)
    return Derivative(lowered(whole), seed if upstream else "", unreached)


def cautious_builder(graph: Graph, prefix: str) -> Builder:
    """A builder that never takes two sizes of one name to be equal, as files reuse names."""
    numbers = map(str, count())

    def distinct(kind: Type) -> Type:
        if not isinstance(kind, TensorType) or kind.shape is None:
            return kind
        shape = tuple(dim if isinstance(dim, int) else next(numbers) for dim in kind.shape)
        return replace(kind, shape=shape)

    types = {name: distinct(kind) for name, kind in graph.types.items()}
    return builder_for(replace(graph, types=types), prefix)


def check_differentiable(b: Builder, of: str, wrt: Sequence[str]) -> None:
    for name in (of, *wrt):
        x = b.var(name)
        if is_discrete(x) or not isinstance(x.type, TensorType | None):
            kind = x.type if x.dtype is None else dtype_name(x.dtype)
            way_out = "that it is computed from" if name == of else "that is computed from it"
            raise GraphrunError(
                f"{name!r} is {kind}, but only tensors of floats have gradients. "
                f"Choose a float value, such as one {way_out}."
            )


def with_dropout_masks(graph: Graph) -> Graph:
    """Name each Dropout's mask, since the backward pass must drop the same elements."""
    names = Names(graph.all_names())

    def with_mask(node: Node) -> Node:
        if node.full_op != "Dropout" or not is_random(node) or any(node.outputs[1:]):
            return node
        return replace(node, outputs=(node.outputs[0], names.fresh(f"{node.label}/mask")))

    return replace(graph, nodes=tuple(map(with_mask, graph.nodes)))


def finished(b: Builder, results: Mapping[str, Var]) -> list[Node]:
    """The builder's nodes, with known sizes as constants and `results` under their names."""

    def folded(node: Node) -> Node:
        value = b.var(node.outputs[0]).constant
        # Floats stay as they are: they may come from a weight that is differentiated later.
        if value is None or value.dtype.kind not in "ib" or len(node.outputs) > 1:
            return node
        return Node("Constant", (), node.outputs, {"value": value})

    copies = (Node("Identity", (x.name,), (name,)) for name, x in results.items())
    return [*map(folded, b.nodes), *copies]


def _with_weights_as_inputs(graph: Graph, wrt: Sequence[str]) -> Graph:
    """Turn each weight in `wrt` into an input's default, so that training can feed it."""
    weights = [name for name in wrt if name in graph.constants and name not in graph.inputs]
    types = {name: kind for name in weights if (kind := constant_fact(graph.constants[name]).type)}
    return replace(graph, inputs=(*graph.inputs, *weights), types={**graph.types, **types})


def _new_names(graph: Graph, of: str, wrt: Sequence[str]) -> tuple[str, list[str]]:
    """Names for the upstream gradient and the outputs. No name that the user sees is reused."""
    taken = {of, *wrt, *graph.inputs}

    def suffixed(name: str, suffix: str) -> str:
        while name in taken:
            name += suffix
        taken.add(name)
        return name

    return suffixed(of, "_upstream"), [suffixed(name, "_grad") for name in wrt]


def _with_names_freed(graph: Graph, needed: Collection[str]) -> Graph:
    used = graph.all_names()
    names = Names([*used, *needed])
    clashes = {name: names.fresh(name) for name in needed if name in used}
    return graph.renamed(clashes) if clashes else graph
