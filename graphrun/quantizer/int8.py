"""Products and convolutions that compute in int8, in the forms that runtimes fuse.

A product finds its input's range as it runs. A convolution has fixed ranges from the calibration,
so that the integers can flow from one convolution to the next.
"""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from graphrun.ir import Graph, Node, Tensor
from graphrun.ops import Trait, has_trait
from graphrun.quantizer.arithmetic import Arithmetic, nodes_in_order
from graphrun.quantizer.calibration import Calibration
from graphrun.quantizer.codes import INT8
from graphrun.quantizer.rewriting import Rewriter
from graphrun.quantizer.storage import Stored
from graphrun.quantizer.weights import Use, Weight

# What commonly lies between convolutions, and has integer kernels too.
_BETWEEN = frozenset(("Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool"))
_LARGEST_BIAS = 2**30  # The rest of int32 is for the sum.


class Int8Arithmetic(Arithmetic):
    precision = "int8"

    def __init__(self, stored: Stored, calibration: Calibration) -> None:
        super().__init__(stored, calibration)
        self.uses = {
            use.node: (weight, use)
            for weight, form in stored.formats.items()
            for use in weight.uses
            if form == INT8 and use.axis == weight.axis
        }
        parts = list(stored.graph.walk())
        self.outputs = {name for part in parts for name in part.outputs}
        # A Relu needs no node, as the range of its result starts at zero.
        self.relus = {
            name: node
            for part in parts
            for node in part.nodes
            for name in node.inputs
            if node.full_op == "Relu" and name not in self.outputs and name in part.producers
            if part.consumers[name] == [node]
        }
        self.nodes = [node for node in nodes_in_order(stored.graph) if node in calibration.dtypes]
        for node in self.nodes:
            kind = self.uses[node][1].kind if node in self.uses else None
            if kind == "product" or (kind == "convolution" and self._can_be_integer(node)):
                self.costs[node] = calibration.flops[node]

    def applied(self, nodes: Set[Node]) -> Graph:
        convolutions = {node for node in nodes if node.op == "Conv"}
        return _Quantizer(self, nodes, convolutions | self._between(convolutions)).result()

    def result_of(self, node: Node) -> str:
        name = node.outputs[0]
        return self.relus[name].outputs[0] if name in self.relus else name

    def grid(self, name: str) -> tuple[Tensor, Tensor]:
        """The scale and the zero point that map a value's range to uint8."""
        low, high = self.calibration.ranges[name]
        scale = max(high - low, 1e-20) / 255 if high > low else 1
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def bias_scales(self, conv: Node, input_scale: Tensor) -> Tensor:
        return input_scale * self.uses[conv][0].codes(INT8).scales.ravel()

    def _can_be_integer(self, conv: Node) -> bool:
        if self.result_of(conv) in self.outputs:
            return False
        if not (name := "".join(conv.inputs[2:])):
            return True
        bias, graph = self.stored.graph.constants.get(name), self.stored.graph
        if not isinstance(bias, np.ndarray) or name in graph.inputs:
            return False
        scales = self.bias_scales(conv, self.grid(conv.inputs[0])[0])
        return bool(np.all(np.abs(bias) < _LARGEST_BIAS * scales))

    def _between(self, convolutions: Set[Node]) -> set[Node]:
        """The nodes that get integers from one of these convolutions, and hand them to another."""
        wanted, feeding = {conv.inputs[0] for conv in convolutions}, set()
        for node in reversed(self.nodes):
            if node.full_op in _BETWEEN and self.result_of(node) in wanted - self.outputs:
                are_floats = (self.calibration.is_float32(node, x) for x in node.inputs)
                is_fixed = (name in self.stored.graph.constants for name in node.inputs)
                if all(are_floats) and not any(is_fixed) and len(node.outputs) == 1:
                    feeding.add(node)
                    wanted.update(node.inputs)
        made: set[str] = set()
        between = set()
        for node in self.nodes:
            if node in feeding and not made.isdisjoint(node.inputs):
                between.add(node)
            if node in between or node in convolutions:
                made.add(self.result_of(node))
        return between


class _Quantizer(Rewriter):
    """A `static` node reads from DequantizeLinear nodes, and writes to a QuantizeLinear."""

    def __init__(self, arithmetic: Int8Arithmetic, lowered: Set[Node], static: Set[Node]) -> None:
        super().__init__(arithmetic.stored.graph, arithmetic.stored.opset)
        self._arithmetic, self._lowered, self._static = arithmetic, lowered, static
        self._producers = {name: node for node in arithmetic.nodes for name in node.outputs}
        self._absorbed = {arithmetic.relus.get(node.outputs[0]) for node in static}
        # The scale and the zero point of each value that is the output of a DequantizeLinear.
        self._grids: dict[str, tuple[str, str]] = {}

    def rewrite(self, node: Node) -> None:
        if node in self._static:
            self._rewrite_static(node)
        elif node in self._lowered:
            self.with_bias(node, lambda y: self._product(*self._arithmetic.uses[node], y))
        elif node not in self._absorbed:
            self.keep(node)

    def _product(self, weight: Weight, use: Use, output: str) -> str:
        x = use.node.inputs[0]
        codes = self._arithmetic.stored.codes[weight]
        if weight.axis == 0:
            codes = self.once(("transposed", weight), lambda: self.add("Transpose", codes))
        x_codes, x_scale, x_zero = self.once(("dynamic", x), lambda: self._dynamic(x))
        scales = self.add("Mul", x_scale, self._scales(weight))
        sums = self.add("MatMulInteger", x_codes, codes, x_zero, name=use.node.name)
        return self.add("Mul", self.cast(sums, np.float32), scales, to_value=output)

    def _dynamic(self, name: str) -> tuple[str, ...]:
        parts = tuple(self.names.fresh(f"{name}/{x}") for x in ("uint8", "scale", "zero_point"))
        self.nodes.append(Node("DynamicQuantizeLinear", (name,), parts, opset=self.opset))
        return parts

    def _scales(self, weight: Weight) -> str:
        scales = weight.codes(INT8).scales.ravel()
        return self.once(weight, lambda: self.constant(f"{weight.name}/scale", scales))

    def _rewrite_static(self, node: Node) -> None:
        if node.op == "Conv":
            x = self._rounded(node.inputs[0])
            inputs = (x, *self._parameters(node, np.asarray(self.constants[self._grids[x][0]])))
        else:
            inputs = tuple(map(self._rounded, node.inputs))
        result = self._arithmetic.result_of(node)
        raw = self.names.fresh(f"{result}/float32")
        self.nodes.append(replace(node, inputs=inputs, outputs=(raw,)))
        # With one grid on both sides, a MaxPool works on the codes themselves.
        only_picks = node.op == "MaxPool" and result == node.outputs[0]
        self._round(raw, self._grids[inputs[0]] if only_picks else self._grid(result), result)

    def _parameters(self, conv: Node, input_scale: Tensor) -> list[str]:
        weight = self._arithmetic.uses[conv][0]
        codes, scales = self._arithmetic.stored.codes[weight], self._scales(weight)
        zeros = self.constant(f"{weight.name}/zero_point", np.zeros(len(weight.array), np.int8))
        parameters = [self.add("DequantizeLinear", codes, scales, zeros, axis=0)]
        if name := "".join(conv.inputs[2:]):
            units = self._arithmetic.bias_scales(conv, input_scale)
            bias = self.constant(
                f"{name}/int32", np.rint(self.constants[name] / units).astype(np.int32)
            )
            scales = self.constant(f"{name}/scale", units)
            parameters.append(self.add("DequantizeLinear", bias, scales, axis=0))
        return parameters

    def _rounded(self, name: str) -> str:
        if name in self._grids:
            return name
        return self.once(
            ("static", name), lambda: self._round(self._fenced(name), self._grid(name))
        )

    def _fenced(self, name: str) -> str:
        """onnxruntime quantizes any product that it finds between DequantizeLinear and
        QuantizeLinear. A Min that changes nothing keeps it from undoing our choice."""
        node = self._producers.get(name)
        if node and node.op in ("Relu", "Clip"):
            node = self._producers.get(node.inputs[0])
        if not (node and has_trait(node, Trait.SUMS) and node.inputs[0] in self._grids):
            return name
        high = np.array(self._arithmetic.calibration.ranges[name][1], np.float32)
        return self.add("Min", name, self.constant(f"{name}/high", high))

    def _grid(self, name: str) -> tuple[str, str]:
        scale, zero = self._arithmetic.grid(name)
        return self.constant(f"{name}/scale", scale), self.constant(f"{name}/zero_point", zero)

    def _round(self, name: str, grid: tuple[str, str], to_value: str = "") -> str:
        codes = self.add("QuantizeLinear", name, *grid)
        result = self.add("DequantizeLinear", codes, *grid, to_value=to_value)
        self._grids[result] = grid
        return result
