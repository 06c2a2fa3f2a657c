"""Nodes that compute in float16, with a Cast wherever they meet one that does not."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from graphrun.ir import Graph, Node
from graphrun.ir.schemas import formal_at, schema_of
from graphrun.ops import Trait, has_trait
from graphrun.quantizer.arithmetic import Arithmetic, nodes_in_order
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.codes import FLOAT32, LARGEST_HALF, as_half
from graphrun.quantizer.rewriting import Rewriter
from graphrun.quantizer.storage import Stored

# Other inputs give other values, so half of the range is left free.
_LARGEST_SAFE = LARGEST_HALF / 2
# A mask's large negative number comes through these, as far as the Softmax that it is meant for.
_PASS_MASKS = frozenset(("Add", "Sub", "Mul", "Div", "Where", "Min", "Max", "Cast"))
# onnxruntime's own ops have no schema in ONNX. In these, all float tensors have one dtype.
_OF_ONE_DTYPE = frozenset(
    """Attention BiasGelu EmbedLayerNormalization FastGelu FusedMatMul Gelu GroupQueryAttention
    MultiHeadAttention QuickGelu RotaryEmbedding SimplifiedLayerNormalization
    SkipLayerNormalization SkipSimplifiedLayerNormalization""".split()  # noqa: SIM905
)


class Float16Arithmetic(Arithmetic):
    precision = "float16"

    def __init__(self, stored: Stored, calibration: Calibration) -> None:
        super().__init__(stored, calibration)
        # For each node, those of its values that change their dtype with it.
        self._halved: dict[Node, set[str]] = {}
        kept = {weight.name for weight, form in stored.formats.items() if form == FLOAT32}
        nodes = nodes_in_order(stored.graph)
        codes = set(stored.codes.values())
        lookups = (node for node in nodes if node.op == "Gather" and node.inputs[0] in codes)
        self._in_float16 = codes | {node.outputs[0] for node in lookups}
        for dtypes in calibration.dtypes.values():
            self._in_float16.update(name for name, dtype in dtypes.items() if dtype == np.float16)
        masks, data = self._masks(nodes), self._data(nodes)
        for node in nodes:
            values = self._halved_values(node) if node in calibration.dtypes else set()
            if values.isdisjoint(data):
                continue
            peak = max(map(calibration.peak, values))
            if not masks.isdisjoint(values):
                self.barred[node] = "it applies a mask that is beyond float16's range"
            elif peak > _LARGEST_SAFE:
                self.barred[node] = f"its values reach {peak:.2g}, and float16 ends at 65,504"
            elif not kept.isdisjoint(values):
                self.barred[node] = "its weight is kept"
            else:
                self._halved[node], self.costs[node] = values, 1

    def applied(self, nodes: Set[Node]) -> Graph:
        halved = {node: self._halved[node] for node in nodes}
        return _Halver(self.stored, halved, self._in_float16).result()

    def _masks(self, nodes: list[Node]) -> set[str]:
        """The values that can hold a mask's large number, even if these inputs mask nothing."""
        constants = self.stored.graph.constants
        masks = {name for name in constants if self.calibration.peak(name) > LARGEST_HALF}
        for node in nodes:
            passes = node.full_op in _PASS_MASKS or has_trait(node, Trait.MOVES)
            if passes and not masks.isdisjoint(node.inputs):
                masks.update(node.outputs)
        return masks

    def _data(self, nodes: list[Node]) -> set[str]:
        """The floats that come from float inputs or from weights.

        The others come from sizes, positions and masks. float16 counts no further than 2,048, and
        larger inputs than those at hand would show that.
        """
        graph = self.stored.graph
        data = {name for part in graph.walk() for name in part.inputs}
        data |= {weight.name for weight in self.stored.formats} | set(self.stored.codes.values())
        for node in nodes:
            dtypes = self.calibration.dtypes.get(node, {})
            floats = (name for name in node.reads if name not in dtypes or dtypes[name].kind == "f")
            if node.subgraphs or not data.isdisjoint(floats):
                data.update(node.outputs)
        return data

    def _halved_values(self, node: Node) -> set[str]:
        """None, unless each of its float32 outputs follows the dtype of an input."""
        dtypes = self.calibration.dtypes[node]
        are_tensors = all(name in dtypes for name in (*node.reads, *node.outputs) if name)
        if node.subgraphs or node.op == "Cast" or not are_tensors:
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


class _Halver(Rewriter):
    """A value keeps its name in float16, unless something needs it in float32 as well."""

    def __init__(self, stored: Stored, halved: dict[Node, set[str]], in_float16: set[str]) -> None:
        super().__init__(stored.graph, stored.opset)
        self._halved, self._in_float16 = halved, in_float16
        self._halves: dict[str, str] = {}
        self._casts = {n.outputs[0]: n for n in self.graph.all_nodes() if n.full_op == "Cast"}
        self._read = {name for values in halved.values() for name in values}
        self._needed = {name for part in self.graph.walk() for name in part.outputs}
        for node in self.graph.all_nodes():
            if node.full_op != "Cast":
                self._needed.update(set(node.inputs) - halved.get(node, set()))

    def rewrite(self, node: Node) -> None:
        values = self._halved.get(node, set())
        if node.full_op == "Cast" and (
            node.inputs[0] in self._halves or node.outputs[0] in self._read
        ):
            # A new node in any case, as `_converted` may need its input again.
            node = replace(node, inputs=(self._halves.get(node.inputs[0], node.inputs[0]),))
        elif values:
            inputs = tuple(self._half(name) if name in values else name for name in node.inputs)
            made = [name for name in node.outputs if name in values]
            renamed = {x: self.names.fresh(f"{x}/float16") for x in made if x in self._needed}
            outputs = tuple(renamed.get(name, name) for name in node.outputs)
            self.nodes.append(replace(node, inputs=inputs, outputs=outputs))
            self._halves |= {name: renamed.get(name, name) for name in made}
            for name, half in renamed.items():
                self.cast(half, np.float32, name)
            return
        self.keep(node)

    def _half(self, name: str) -> str:
        return self._halves.get(name) or self.once(name, lambda: self._converted(name))

    def _converted(self, name: str) -> str:
        """Never by a Cast of a Cast."""
        constant = self.constants.get(name)
        if isinstance(constant, np.ndarray) and name not in self.graph.inputs:
            return self.constant(f"{name}/float16", as_half(constant))
        source = self._casts[name].inputs[0] if name in self._casts else name
        if source in self._halves:
            return self._halves[source]
        return source if source in self._in_float16 else self.cast(source, np.float16)
