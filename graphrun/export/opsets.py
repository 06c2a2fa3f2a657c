"""Convert nodes between opsets, one version of their op at a time.

Most versions only add dtypes or optional attributes, and the schemas tell whether a node fits.
Those that change a meaning have an adapter. A node that the target lacks is decomposed.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from onnx import defs

from graphrun.errors import GraphrunError, LimitError, require, tolerating_failure
from graphrun.export.downgrades import DOWNGRADES
from graphrun.inference import Scope
from graphrun.ir import Graph, Node, OptionalType, SequenceType, TensorType, Type
from graphrun.ir.builder import Builder
from graphrun.ir.dtypes import schema_name
from graphrun.ir.schemas import formal_at, is_standard_op, schema_of
from graphrun.passes.decompose import decompose
from graphrun.passes.opsets.adapters import Adapted, Adapter, adapted
from graphrun.passes.opsets.upgrades import upgrades
from graphrun.rewrite import Replacement, node_rule, rewrite

# Opset 11 gave many ops negative axes and indices, which cannot be ruled out before running.
OLDEST_TARGET = 11


def newest_opset() -> int:
    return defs.onnx_opset_version()


def in_first_opsets(graph: Graph) -> Graph:
    """Move each op that a file uses before ONNX adopted it to its first standard opset."""

    def is_early(node: Node) -> bool:
        return is_standard_op(node.domain, node.op) and _schema(node, node.opset) is None

    def adopted(b: Builder, node: Node) -> Adapted:
        first, adapter = next(upgrades(node, newest_opset()))
        return adapter(b, node) if adapter else replace(node, opset=first)

    return rewrite(graph, [node_rule(is_early, adopted)], keep_values=True, scope=Scope())


def converted(graph: Graph, opsets: Mapping[str, int]) -> Graph:
    """`graph` with each node at its domain's opset. If all already are, `graph` itself."""

    def differs(node: Node) -> bool:
        own, wanted = _schema(node, node.opset), _schema(node, opsets.get(node.domain, node.opset))
        if own is None:
            return False
        return wanted is None or wanted.deprecated or wanted.since_version != own.since_version

    def restamped(part: Graph) -> Graph:
        nodes = (replace(node, opset=opsets.get(node.domain, node.opset)) for node in part.nodes)
        return replace(part, nodes=tuple(nodes))

    rule = node_rule(differs, partial(_convert, opsets))
    graph = rewrite(graph, [rule], keep_values=True, scope=Scope())
    is_done = all(node.opset == opsets.get(node.domain) for node in graph.all_nodes())
    return graph if is_done else graph.map_graphs(restamped)


def _schema(node: Node, opset: int) -> Any:
    return schema_of(node.domain, node.op, opset)


def _convert(opsets: Mapping[str, int], b: Builder, node: Node) -> Replacement:
    target = opsets[node.domain]
    try:
        return _adapted(b, node, target)
    except LimitError:
        raise
    except (GraphrunError, LookupError, ValueError) as error:  # The node itself may be faulty.
        if target >= OLDEST_TARGET:
            with tolerating_failure(), suppress(LookupError):
                return decompose(b, node)
        raise GraphrunError(
            f"{node} cannot be converted from opset {node.opset} to {target}: "
            f"{str(error).rstrip('.')}. Choose another opset."
        ) from None


def _adapted(b: Builder, node: Node, target: int) -> Adapted:
    if _schema(node, target) is None:
        first = next(v for v in range(target, node.opset + 1) if _schema(node, v))
        raise GraphrunError(f"the op exists only from opset {first}")
    result = adapted(b, node, chain(upgrades(node, target), _downgrades(node, target)))
    if not isinstance(result, Node):
        return result
    require(not _schema(node, target).deprecated, "the op is deprecated there")
    _check_types(b, result)
    return replace(result, opset=target)


def _downgrades(node: Node, target: int) -> Iterator[tuple[int, Adapter | None]]:
    for version in range(node.opset, target, -1):
        if _schema(node, version).since_version == version:
            is_safe = version > OLDEST_TARGET or node.op in ("Constant", "Identity")
            require(is_safe, f"graphrun converts it down to opset {OLDEST_TARGET} at most")
            yield version - 1, DOWNGRADES.get((node.full_op, version))


def _check_types(b: Builder, node: Node) -> None:
    schema = _schema(node, node.opset)
    for names, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for at, name in enumerate(names):
            kind, formal = b.var(name).type, formal_at(formals, at)
            if (spelt := _schema_type_name(kind)) and spelt not in formal.types:
                raise GraphrunError(f"there, its {formal.name} cannot be {kind}")


def _schema_type_name(kind: Type | None) -> str | None:
    """A type as schemas list it. None if it is not fully known, or is a map."""
    match kind:
        case TensorType(dtype) if dtype is not None:
            return f"tensor({schema_name(dtype)})"
        case SequenceType(element) | OptionalType(element) if inner := _schema_type_name(element):
            return f"{'seq' if isinstance(kind, SequenceType) else 'optional'}({inner})"
    return None
