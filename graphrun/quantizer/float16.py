"""Nodes that compute in float16, with a Cast wherever they meet one that does not."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from graphrun.ir import Graph, Node
from graphrun.ir.schemas import formal_at, schema_of
from graphrun.ops import is_random
from graphrun.quantizer.arithmetic import Arithmetic, nodes_in_order
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.formats import FLOAT16_MAX, FLOAT32, to_float16
from graphrun.quantizer.guards import guarded_values
from graphrun.quantizer.nodes import NodeWriter, replace_nodes
from graphrun.quantizer.storage import Stored
from graphrun.rewrite import Match

# Other inputs give other values, so half of the range is left free.
_LARGEST_SAFE = FLOAT16_MAX / 2
# onnxruntime's own ops have no schema in ONNX. In these, all float tensors have one dtype.
_OF_ONE_DTYPE = frozenset(
    """Attention BiasGelu EmbedLayerNormalization FastGelu FusedMatMul Gelu GroupQueryAttention
    MultiHeadAttention QuickGelu RotaryEmbedding SimplifiedLayerNormalization
    SkipLayerNormalization SkipSimplifiedLayerNormalization""".split()  # noqa: SIM905
)


class Float16Arithmetic(Arithmetic):
    """Runs nodes in float16, but for those that could overflow or that apply a guard."""

    precision = "float16"

    def __init__(self, stored: Stored, calibration: Calibration) -> None:
        super().__init__(stored, calibration)
        # For each node, those of its values that change their dtype with it.
        self._convertible: dict[Node, set[str]] = {}
        kept = {weight.name for weight, form in stored.formats.items() if form == FLOAT32}
        nodes = nodes_in_order(stored.graph)
        weights = set(stored.constants.values())
        lookups = (node for node in nodes if node.op == "Gather" and node.inputs[0] in weights)
        self._in_float16 = weights | {node.outputs[0] for node in lookups}
        for dtypes in calibration.dtypes.values():
            self._in_float16.update(name for name, dtype in dtypes.items() if dtype == np.float16)
        guards, data = guarded_values(stored.graph, nodes, calibration), self._data(nodes)
        for node in nodes:
            values = self._convertible_values(node) if node in calibration.dtypes else set()
            if values.isdisjoint(data):
                continue
            peak = max(map(calibration.peak, values))
            if reasons := sorted(guards[name] for name in values if name in guards):
                self.excluded[node] = reasons[0]
            elif peak > _LARGEST_SAFE:
                self.excluded[node] = f"its values reach {peak:.2g}, and float16 ends at 65,504"
            elif not kept.isdisjoint(values):
                self.excluded[node] = "its weight is kept"
            else:
                self._convertible[node], self.costs[node] = values, 1

    def applied(self, nodes: Set[Node]) -> Graph:
        graph, converted = self.stored.graph, {node: self._convertible[node] for node in nodes}
        converter = _Float16Rewriter(graph, converted, self._in_float16)
        return replace_nodes(graph, self.stored.opset, converter.nodes, converter.write)

    def _data(self, nodes: list[Node]) -> set[str]:
        """The floats that come from float inputs or from weights.

        The others come from sizes, positions and masks. float16 counts no further than 2,048, and
        larger inputs than those at hand would show that.
        """
        graph = self.stored.graph
        data = {name for part in graph.walk() for name in part.inputs}
        data |= {weight.name for weight in self.stored.formats} | set(
            self.stored.constants.values()
        )
        for node in nodes:
            dtypes = self.calibration.dtypes.get(node, {})
            floats = (name for name in node.reads if name not in dtypes or dtypes[name].kind == "f")
            if node.subgraphs or not data.isdisjoint(floats):
                data.update(node.outputs)
        return data

    def _convertible_values(self, node: Node) -> set[str]:
        """The values that become float16 with the node. Empty if its outputs would not follow."""
        dtypes = self.calibration.dtypes[node]
        are_tensors = all(name in dtypes for name in (*node.reads, *node.outputs) if name)
        if node.subgraphs or node.op == "Cast" or is_random(node) or not are_tensors:
            return set()
        floats = {name for name, dtype in dtypes.items() if dtype == np.float32}
        schema = schema_of(node.domain, node.op, node.opset)
        if schema is None or not node.is_standard:
            return floats if node.op in _OF_ONE_DTYPE else set()
        inputs = [(name, formal_at(schema.inputs, at)) for at, name in enumerate(node.inputs)]
        outputs = [(name, formal_at(schema.outputs, at)) for at, name in enumerate(node.outputs)]
        # The first float input decides. Others, such as a Resize's scales, may have to stay.
        formals = (formal for name, formal in inputs if name in floats)
        first = next(formals, None)
        if first is None or "tensor(float16)" not in first.types:
            return set()
        kinds = {first.type_str}
        if node.op in ("BatchNormalization", "Pow"):
            kinds |= {formal.type_str for formal in formals}
        changed = {
            name for name, x in (*inputs, *outputs) if name in floats and x.type_str in kinds
        }
        stays = {name for name, formal in (*inputs, *outputs) if formal.type_str not in kinds}
        is_sound = changed.isdisjoint(stays) and floats.intersection(node.outputs) <= changed
        return changed if is_sound else set()


class _Float16Rewriter:
    """Rewrites nodes in float16. A value keeps its name, unless it is needed in float32 as well.

    `converted` holds the nodes, each with the values that change their dtype.
    """

    def __init__(self, graph: Graph, converted: dict[Node, set[str]], in_float16: set[str]) -> None:
        self._graph, self._converted, self._in_float16 = graph, converted, in_float16
        self._twins: dict[str, str] = {}  # The float16 value that stands for each float32 one.
        self._casts = {n.outputs[0]: n for n in graph.all_nodes() if n.full_op == "Cast"}
        self._needed = {name for part in graph.walk() for name in part.outputs}
        for node in graph.all_nodes():
            if node.full_op != "Cast":
                self._needed.update(set(node.inputs) - converted.get(node, set()))
        touched = {name for values in converted.values() for name in values}
        casts = (x for x in self._casts.values() if not touched.isdisjoint((*x.inputs, *x.outputs)))
        self.nodes = {*converted, *casts}

    def write(self, writer: NodeWriter, m: Match) -> None:
        node, b = m.root, writer.builder
        if node not in self._converted:
            # A Cast. It is always written anew, so that a probe keeps its input for `_convert`.
            b.add(replace(node, inputs=(self._twins.get(node.inputs[0], node.inputs[0]),)))
            return

        def twin(name: str) -> str:
            return self._twins.get(name) or m.once(name, lambda: self._convert(writer, name))

        values = self._converted[node]
        inputs = tuple(twin(name) if name in values else name for name in node.inputs)
        made = [name for name in node.outputs if name in values]
        renamed = {name: b.fresh_name(f"{name}/float16") for name in made if name in self._needed}
        b.add(replace(node, inputs=inputs, outputs=tuple(renamed.get(x, x) for x in node.outputs)))
        self._twins |= {name: renamed.get(name, name) for name in made}
        for name, narrow in renamed.items():
            writer.cast(narrow, np.float32, name)

    def _convert(self, writer: NodeWriter, name: str) -> str:
        """Make a value's float16 twin, without ever casting the result of a Cast."""
        constant = self._graph.constants.get(name)
        if isinstance(constant, np.ndarray) and name not in self._graph.inputs:
            return writer.constant(f"{name}/float16", to_float16(constant))
        source = self._casts[name].inputs[0] if name in self._casts else name
        if source in self._twins:
            return self._twins[source]
        return source if source in self._in_float16 else writer.cast(source, np.float16)
