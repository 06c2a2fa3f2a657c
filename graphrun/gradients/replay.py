"""Build again, on other values, what a graph computes."""

from collections.abc import Mapping

from graphrun.errors import require
from graphrun.interpreter import loaded_constant
from graphrun.ir import Graph, Node
from graphrun.ir.builder import Builder, Var
from graphrun.ops import Trait, has_trait


def replayed(b: Builder, graph: Graph, given: Mapping[str, Var]) -> list[Var]:
    """The outputs of a copy of `graph` in which `given` stands in for the values it names."""
    values = {name: b.constant(loaded_constant(x)) for name, x in graph.constants.items()}
    values.update(given)

    def value(name: str) -> Var:
        return values[name] if name in values else b.var(name)

    def reconnected(body: Graph) -> Graph:
        return body.renamed({name: value(name).name for name in body.captures})

    for node in graph.nodes:
        require(
            not _draws_anew(node),
            f"{node} would have to run again, and would draw other random numbers. Give it a seed.",
        )
        inputs = [value(name) if name else None for name in node.inputs]
        attributes = node.map_subgraphs(reconnected).attributes
        count = len(node.outputs)
        outputs = b.emit(node.full_op, *inputs, opset=node.opset, outputs=count, **attributes)
        values |= {n: x for n, x in zip(node.outputs, outputs, strict=True) if n not in given}
    return [value(name) for name in graph.outputs]


def _draws_anew(node: Node) -> bool:
    if not has_trait(node, Trait.RANDOM) or "seed" in node.attributes:
        return False
    return node.op != "Dropout" or may_train(node)


def may_train(dropout: Node) -> bool:
    if dropout.opset < 7:
        return not dropout.attributes.get("is_test")
    return any(dropout.inputs[2:])
