"""Replace nodes with simpler ones: by their op's decomposition, or else ONNX's function body."""

from collections.abc import Callable
from dataclasses import replace

import onnx

from graphrun.errors import GraphrunError, tolerating_failure
from graphrun.formats.onnx.reader import from_proto
from graphrun.formats.onnx.writer import node_proto, type_proto
from graphrun.inference import Scope
from graphrun.ir import Graph, Node, Program
from graphrun.ir.builder import OPSET, Builder, Var
from graphrun.ir.schemas import attribute_defaults, schema_of
from graphrun.ops.lowering import apply_lowering, find_decomposition
from graphrun.passes.inline import inlined
from graphrun.rewrite import node_rule, rewrite

_OWN_DOMAIN = "definition"


def decomposed(graph: Graph, wanted: Callable[[Node], bool], *, strict: bool = False) -> Graph:
    """Replace the `wanted` nodes with simpler ones, in a graph whose functions are inlined.

    Every value keeps its name. New ones are named after the node that they come from. Unless
    `strict`, a node that cannot be replaced stays.
    """

    def if_possible(b: Builder, node: Node) -> dict[str, Var] | None:
        with tolerating_failure():
            return decompose(b, node)
        return None

    rule = node_rule(wanted, decompose if strict else if_possible)
    return rewrite(graph, [rule], keep_values=True, scope=Scope())


def has_decomposition(node: Node) -> bool:
    if find_decomposition(node):
        return True
    schema = schema_of(node.domain, node.op, node.opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def decompose(b: Builder, node: Node) -> dict[str, Var]:
    """Build `node` from simpler ops. Gives the value that stands for each of its outputs."""
    if find_decomposition(node):
        return apply_lowering(b, node)
    if (body := _function_body(b, node)) is None:
        raise GraphrunError(f"{node} cannot be built from simpler ops.")
    return dict(zip(body.outputs, b.include(body), strict=True))


def _function_body(b: Builder, node: Node) -> Graph | None:
    """A graph that reads the inputs of `node` and computes its outputs, if ONNX has one."""
    proto = None if any(g.captures for g in node.subgraphs.values()) else _definition(b, node)
    if proto is None:
        return None
    proto.domain, proto.name = _OWN_DOMAIN, node.op
    # A definition may list optional outputs that it computes only when they are asked for.
    asked = [inner for inner, name in zip(proto.output, node.outputs, strict=False) if name]
    proto.output[:] = asked
    imports = [onnx.helper.make_opsetid("", OPSET if node.domain else node.opset)]
    model = onnx.ModelProto(graph=onnx.GraphProto(), functions=[proto], opset_import=imports)
    defaults = attribute_defaults(node.domain, node.op, node.opset)
    function = replace(from_proto(model).functions[0], attributes=defaults)
    outputs = tuple(filter(None, node.outputs))[: len(asked)]
    call = replace(node, domain=_OWN_DOMAIN, outputs=outputs)
    return inlined(Program(Graph((call,), (), outputs), {}, (function,)))


def _definition(b: Builder, node: Node) -> onnx.FunctionProto | None:
    schema = schema_of(node.domain, node.op, node.opset)
    if schema is None:
        return None
    if versions := schema.function_opset_versions:
        data = schema.get_function_with_opset_version(min(versions))
    elif versions := schema.context_dependent_function_opset_versions:
        types = [type_proto(b.var(name).type).SerializeToString() for name in node.inputs]
        defaults = attribute_defaults(node.domain, node.op, node.opset)
        stated = {name: value for name, value in defaults.items() if value is not None}
        node = replace(node, attributes={**stated, **node.attributes})
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                min(versions), node_proto(node).SerializeToString(), types
            )
        except (ValueError, RuntimeError):  # It needs a type that is not known.
            return None
    else:
        return None
    proto = onnx.FunctionProto.FromString(data)
    return proto if proto.node else None
