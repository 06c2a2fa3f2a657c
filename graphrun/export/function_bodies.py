"""The graphs of simpler ops by which ONNX defines many of its own."""

from dataclasses import replace

import onnx

from graphrun.formats.onnx.reader import from_proto
from graphrun.formats.onnx.writer import node_proto, type_proto
from graphrun.ir import Graph, Node, Program
from graphrun.ir.builder import OPSET, Builder
from graphrun.ir.schemas import attribute_default, schema_of
from graphrun.passes.inline import inlined

_OWN_DOMAIN = "definition"


def function_body(b: Builder, node: Node) -> Graph | None:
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
    formals = schema_of(node.domain, node.op, node.opset).attributes
    defaults = {name: attribute_default(formal) for name, formal in formals.items()}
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
        stated = {name: attribute_default(formal) for name, formal in schema.attributes.items()}
        stated = {name: value for name, value in stated.items() if value is not None}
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
